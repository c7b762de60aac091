"""What TorchRL's ``state_dict`` and its saved samplers hold, under keys that are private."""

import copy
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase


class StockPart(NamedTuple):
    contents: TensorDictBase | None
    length: int
    cursor: int
    rows_written: int
    masses: tuple[torch.Tensor, float, float] | None  # its PrioritizedSampler's; alpha; eps
    transforms: dict[str, Any] | None
    checksum: int | None = None  # of a read-only storage, whose records are not saved

    @property
    def newest_row(self) -> int | None:
        if self.contents is None or not self.length:
            return None
        return (self.cursor - 1) % len(self.contents)


def _nested(flat: Any, keys: list[list[str]]) -> TensorDict:
    """A ``state_dict`` joins names with dots, so only ``keys`` show a dot that is in a name."""
    if not any("." in name for key in keys for name in key):
        found = TensorDict().load_state_dict(copy.copy(flat), strict=False)
        return found.filter_empty_()  # That is all that is left of a non-tensor entry.
    found = TensorDict(batch_size=flat._metadata[""]["batch_size"])
    for key in keys:
        if torch.is_tensor(leaf := flat.get(".".join(key))):
            found[tuple(key)] = leaf
            for depth in range(1, len(key)):
                level = flat._metadata[".".join(key[:depth])]
                found[tuple(key[:depth])].batch_size = level["batch_size"]
    return found


def read_dict(state: dict[str, Any], keys: list[list[str]]) -> StockPart:
    """``keys`` are those of the records, or none if the checkpoint does not list them."""
    storage, writer, sampler = state["_storage"], state["_writer"], state["_sampler"]
    found, masses = None, None
    if state.get("_rng") is not None:
        generator, device = state["_rng"]
        torch.Generator(device).set_state(generator)
    if storage["initialized"]:
        found = _nested(storage["_storage"], keys)
    if "_sum_tree" in sampler:
        tree = torch.as_tensor(sampler["_sum_tree"][torch.arange(storage["_len"])])
        masses = tree, *exponent_and_floor(sampler)
    cursor, written = writer.get("_cursor", 0), writer.get("_write_count", 0)
    length, transforms = storage["_len"], state["_transforms"]
    return StockPart(found, length, cursor, written, masses, transforms, storage.get("checksum"))


def exponent_and_floor(sampler: dict[str, Any]) -> tuple[float, float]:
    return sampler["_alpha"], sampler["_eps"]


def sampler_in(state: dict[str, Any]) -> dict[str, Any]:
    return state["_sampler"]


def tensors_in(state: dict[str, Any]) -> dict[str, Any]:
    """These are the storage's own tensors, and not copies."""
    return state["_storage"]["_storage"]
