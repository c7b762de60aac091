"""Joining the batches of a Mix's members, and taking the result apart again."""

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from ..store.entries import Entries, Groups, nest, objects, path
from ..store.internals import leaves
from ..store.keys import MASK_KEY

_INDICES = ("index", "anchor_index")
_MASKS = ("validity_mask", "burn_in_mask", "learning_mask", "bootstrap_mask", MASK_KEY)
ROUTING = (*_INDICES, "index_generation", "validity_mask", "learning_mask")


class Part:
    """One member's batch, as leaves."""

    def __init__(self, batch: TensorDictBase) -> None:
        if not isinstance(batch, TensorDictBase) or "index" not in batch.keys():
            raise TypeError("A member of a Mix must give TensorDicts that have an 'index'.")
        self.groups: Groups = {}
        self.shape, self.device = tuple(batch.batch_size), batch.device
        self.entries: Entries = leaves(batch, self.groups)
        for key, value in self.entries.items():
            if not isinstance(value, torch.Tensor):
                self.entries[key] = objects(value, batch.ndim).reshape(self.shape)
        index = self.entries["index"]
        self.entries.setdefault("anchor_index", index)  # TorchRL's samplers give neither.
        if "index_generation" not in self.entries:
            self.entries["index_generation"] = index.new_full(self.shape, -1)

    def pad(self, length: int) -> None:
        """Lengthen its windows as a Sequence would have: masked, and fenced if it has fences."""
        last, entries = self.shape[1] - 1, self.entries
        if last + 1 == length:
            return
        columns = np.arange(length).clip(max=last).tolist()
        entries.update({key: value[:, columns] for key, value in entries.items()})
        self.shape = self.shape[0], length
        for key, value in entries.items():
            *group, name = path(key)
            if key in _MASKS:
                value[:, last + 1 :] = False
            elif "learning_mask" in entries and group[:1] == ["next"] and name == "done":
                value[:, last:] = True
                truncated, ended = (entries[(*group, flag)] for flag in ("truncated", "terminated"))
                truncated[:, last:].logical_or_(ended.reshape(truncated.shape)[:, last:] == 0)


def _shared_keys(known: list[list[NestedKey]]) -> list[NestedKey]:
    shared = [key for key in known[0] if all(key in keys for keys in known)]
    dropped = {key for keys in known for key in keys}.difference(shared)
    if "validity_mask" in dropped:
        raise ValueError(
            "Only some members of the Mix give a validity_mask, so padding would pass for data. "
            "Give them units of one kind."
        )
    if "steps_to_next_obs" in dropped:
        warnings.warn(
            "Only some members of the Mix give steps_to_next_obs, so a loss would discount every "
            "row as one step. Give each member an NStep; n may be 1.",
            stacklevel=4,
        )
    return shared


def _concatenate(key: NestedKey, values: list[Any], ndim: int) -> Any:
    if all(type(value) is np.ndarray for value in values):
        return np.concatenate(values)
    if not all(map(torch.is_tensor, values)):
        raise TypeError(f"{key!r} is a tensor in only some members of the Mix. Make them alike.")
    if len({(value.shape[ndim:], value.dtype, value.device) for value in values}) == 1:
        return torch.cat(values)
    if {value.dtype for value in values if not value.is_floating_point()} == {torch.uint8} and any(
        value.is_floating_point() and value.ndim > ndim + 1 for value in values
    ):
        raise TypeError(
            f"{key!r} is uint8 in some members of the Mix and float in others, so its scale may "
            "differ. Make them alike with a transform."
        )
    row = max((value.shape[ndim:] for value in values), key=len)
    if key in _INDICES and row:  # Beside (time, environment) pairs, a slot is (slot, -1).
        values = [v if v.ndim > ndim else torch.stack([v, v * 0 - 1], -1) for v in values]
    if len({tuple(n for n in value.shape[ndim:] if n != 1) for value in values}) > 1:
        raise ValueError(
            f"The members of the Mix give {key!r} the shapes "
            f"{[list(value.shape[ndim:]) for value in values]}. Make them alike with a transform."
        )
    return torch.cat(
        [value.reshape(value.shape[:ndim] + row).to(values[0].device) for value in values]
    )


def join(numbered: list[tuple[int, Part]], known: list[list[NestedKey]]) -> TensorDict:
    """``known`` has the keys of each member, whether or not it has a part this time."""
    keys, parts = _shared_keys(known), [part for _, part in numbered]
    first, shapes = parts[0], [list(part.shape) for part in parts]
    if "validity_mask" in keys and all(len(shape) == 2 for shape in shapes):
        for part in parts:
            part.pad(max(shape[1] for shape in shapes))
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            f"The members of the Mix give batches of the shapes {shapes}. Give them one layout."
        )
    weighted = any("priority_weight" in member for member in known)
    for number, part in numbered:
        index = part.entries["index"]
        part.entries["buffer_index"] = index.new_full(part.shape, number)
        if weighted and "priority_weight" not in part.entries:
            part.entries["priority_weight"] = index.new_ones(part.shape, dtype=torch.float32)
    entries = {
        key: _concatenate(key, [part.entries[key] for part in parts], len(first.shape))
        for key in dict.fromkeys([*keys, "buffer_index", *["priority_weight"] * weighted])
    }
    shape = tuple(entries["buffer_index"].shape)
    return nest(entries, shape, first.groups, first.device, len(shape) == 2)


def split(batch: TensorDictBase) -> dict[int, TensorDictBase]:
    """Each member's positions, with its own kind of index; as whole rows, if they still are."""
    if (owner := batch.get("buffer_index", None)) is None:
        raise KeyError("The batch has no 'buffer_index'. Pass a batch from the Mix's sample().")
    if not batch.ndim:
        return split(batch.unsqueeze(0))
    if batch.ndim > 1 and not (owner.flatten(1) == owner.flatten(1)[:, :1]).all():
        return split(batch.reshape(-1))
    parts, rows = {}, (owner.flatten(1)[:, 0] if owner.ndim > 1 else owner).cpu()
    for number in rows.unique().tolist():
        part = parts[number] = batch[(rows == number).nonzero()[:, 0]]
        for key in set(_INDICES).intersection(part.keys()):
            if (index := part[key]).ndim > part.ndim and (index[..., -1] < 0).all():
                part[key] = index[..., 0]
    return parts
