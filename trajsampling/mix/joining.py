"""Joining the batches of a Mix's members."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict

from ..read.general import MASKS
from ..store.columns import FLAGS, keeps_values
from ..store.entries import Entries, Groups, in_numpy, nest, path
from ..store.keys import DONE_KEY, MASK_KEY, STEPS_KEYS, TERMINATED, terminated_from
from ..store.values import upload

INDICES = ("index", "anchor_index")
_MASKS = ("validity_mask", *MASKS)
_STEPS = "steps_to_next_obs"


def _kind(value: Any, ndim: int) -> Any:
    """The shape for one record, the dtype and the device; or ``None`` for non-tensor data."""
    return None if type(value) is np.ndarray else (value.shape[ndim:], value.dtype, value.device)


@dataclass
class MemberBatch:
    """The rows that one member has drawn, as leaves."""

    entries: Entries
    shape: tuple[int, ...]
    groups: Groups
    device: Any
    setup: Any  # The member's layout holds for as long as this stays the same.

    @cached_property
    def layout(self) -> dict[NestedKey, Any]:
        """The kind of each entry, before any is filled in."""
        ndim = len(self.shape)
        return {key: _kind(value, ndim) for key, value in self.entries.items()}

    def without_rows(self) -> "MemberBatch":
        """A batch that adds no row, but has its say in the keys, shapes and dtypes."""
        shape, entries = (0, *[1] * (len(self.shape) - 1)), Entries()
        for key, kind in self.layout.items():
            if kind is None:
                entries[key] = np.empty(shape, object)
            else:
                entries[key] = torch.empty(shape + kind[0], dtype=kind[1], device=kind[2])
        return replace(self, entries=entries, shape=shape)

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


def _beside(key: NestedKey, name: str) -> NestedKey:
    return name if isinstance(key, str) else (*key[:-1], name)


def _by_meaning(batch: MemberBatch, key: NestedKey) -> torch.Tensor | None:
    """What a loss takes an entry that this batch lacks to be; ``None`` if that cannot be said."""
    entries, name = batch.entries, path(key)[-1]
    index = entries["index"]
    if key == "priority_weight":
        return index.new_ones(batch.shape, dtype=torch.float32)
    if key in _MASKS:
        valid = entries.get("validity_mask")
        if valid is None:
            return index.new_ones(batch.shape, dtype=torch.bool) if key == MASK_KEY else None
        learning = entries["learning_mask"] if "learning_mask" in entries else valid
        return learning.clone() if key in ("learning_mask", MASK_KEY) else torch.zeros_like(valid)
    if name == "terminated" and (done := entries.get(_beside(key, "done"))) is not None:
        return terminated_from(done, entries.get(_beside(key, "truncated")))
    if key in STEPS_KEYS or (name == _STEPS and _beside(key, "reward") in entries):
        # TorchRL's MultiStep stores the number at the root only.
        steps = next((entries[other] for other in STEPS_KEYS if other in entries), None)
        return index.new_ones(batch.shape) if steps is None else steps
    return None


def _fill_in(batches: list[MemberBatch], promised: Iterable[NestedKey]) -> None:
    """Give each batch the entries that others have, where their meaning says what they hold."""
    wanted = dict.fromkeys(key for batch in batches for key in batch.entries)
    wanted |= dict.fromkeys(promised)
    if DONE_KEY in wanted:
        wanted[TERMINATED] = None
    for batch in batches:
        for key in wanted:
            if key not in batch.entries and (value := _by_meaning(batch, key)) is not None:
                batch.entries[key] = value
    for key in wanted:
        if _STEPS in (key, key[-1]) and all(key in batch.entries for batch in batches):
            _shape_as_reward(batches, key)


def _shape_as_reward(batches: list[MemberBatch], key: NestedKey) -> None:
    """``gamma ** steps`` must broadcast with the reward, whichever member's shape that takes."""
    ndim = len(batches[0].shape)

    def widest(key: NestedKey) -> torch.Size:
        rows = (batch.entries[key].shape[ndim:] for batch in batches)
        return max(rows, key=lambda row: (row.numel(), len(row)))

    row, reward = widest(key), ("next", "reward") if key == _STEPS else _beside(key, "reward")
    rewarded = all(reward in batch.entries for batch in batches)
    if rewarded and row.numel() in (1, widest(reward).numel()):
        row = widest(reward)
    for batch in batches:
        if (steps := batch.entries[key]).shape[ndim:] != row:
            flat = steps.reshape(*batch.shape, steps.shape[ndim:].numel())
            if flat.shape[-1] != row.numel():  # One number stands for all of a record's rewards.
                flat = flat[..., :1].expand(*batch.shape, row.numel())
            batch.entries[key] = flat.reshape(batch.shape + row)


def dropped(batches: list[MemberBatch]) -> set[NestedKey]:
    """The keys that only some of the batches have."""
    keys = [batch.entries.keys() for batch in batches]
    return set().union(*keys) - set(keys[0]).intersection(*keys)


def _concatenate(values: list[Any]) -> Any:
    """Join values that differ only in their numbers of rows."""
    if type(values[0]) is np.ndarray:
        return np.concatenate(values)
    # Torch wakes its threads for a large entry, which costs more than the copy does.
    large = values[0].numel() * len(values) >= 2**14
    if large and in_numpy(values[0]) and not any(value.requires_grad for value in values):
        return torch.from_numpy(np.concatenate([value.numpy() for value in values])).contiguous()
    return torch.cat(values)


def _made_alike(key: NestedKey, values: list[Any], ndim: int) -> list[Any]:
    """The members' values of one entry, with one shape for a record, one dtype and one device."""
    kinds = {_kind(value, ndim) for value in values}
    if len(kinds) == 1:
        return values
    if None in kinds:
        raise TypeError(f"{key!r} is a tensor in only some members of the Mix. Make them alike.")
    if {value.dtype for value in values if not value.is_floating_point()} == {torch.uint8} and any(
        value.is_floating_point() and value.ndim > ndim + 1 for value in values
    ):
        raise TypeError(
            f"{key!r} is uint8 in some members of the Mix and float in others, so its scale may "
            "differ. Make them alike with a transform."
        )
    if path(key)[-1] in FLAGS and any(value.dtype == torch.bool for value in values):
        values = [value != 0 for value in values]  # Losses negate flags, which takes booleans.
    row = max((value.shape[ndim:] for value in values), key=len)
    if key in INDICES and row:  # Beside (time, environment) pairs, a slot is (slot, -1).
        values = [v if v.ndim > ndim else torch.stack([v, v * 0 - 1], -1) for v in values]
    if len({tuple(n for n in value.shape[ndim:] if n != 1) for value in values}) > 1:
        raise ValueError(
            f"The members of the Mix give {key!r} the shapes "
            f"{[list(value.shape[ndim:]) for value in values]}. Make them alike with a transform."
        )
    dtype = reduce(torch.promote_types, (value.dtype for value in values))
    if any(value.dtype != dtype and not keeps_values(value.to(dtype), value) for value in values):
        raise ValueError(
            f"The members of the Mix give {key!r} as {[value.dtype for value in values]}, and "
            f"{dtype} cannot hold all of their values. Give them one dtype, with a transform."
        )
    return [value.reshape(value.shape[:ndim] + row).to(values[0].device, dtype) for value in values]


def _align(batches: list[MemberBatch]) -> None:
    """Give the batches one shape, but for their numbers of rows."""
    if 0 < sum("validity_mask" in batch.entries for batch in batches) < len(batches):
        raise ValueError(
            "Only some members of the Mix give a validity_mask, so padding would pass for data. "
            "Give them units of one kind."
        )
    shapes = [list(batch.shape) for batch in batches]
    if all(len(shape) == 2 for shape in shapes):
        longest = max(length for _, length in shapes)
        for batch in batches:
            if "validity_mask" in batch.entries or not batch.shape[0]:
                batch.pad(longest)
    if len({batch.shape[1:] for batch in batches}) > 1:
        raise ValueError(
            f"The members of the Mix give batches of the shapes {shapes}. Give them one layout."
        )


def join(
    batches: list[MemberBatch],
    owners: list[int],
    promised: Iterable[NestedKey],
    dtypes: dict[NestedKey, torch.dtype],
) -> TensorDict:
    """Concatenate the batches. ``owners`` holds the number of the member that drew each.

    The ``promised`` keys are filled in even if no batch has them. An entry gets the dtype that
    ``dtypes`` has for it, and a new entry's dtype is added there.
    """
    first = batches[0]
    alike = all(batch.layout == first.layout for batch in batches)
    _align(batches)
    _fill_in(batches, promised)
    entries, left_out = {}, dropped(batches)
    for key in [key for key in first.entries if key not in left_out]:
        values = [batch.entries[key] for batch in batches]
        value = _concatenate(values if alike else _made_alike(key, values, len(first.shape)))
        entries[key] = value
        if type(value) is not np.ndarray and dtypes.setdefault(key, value.dtype) != value.dtype:
            entries[key] = value.to(dtypes[key])
            if not keeps_values(entries[key], value):
                raise ValueError(
                    f"The Mix has given {key!r} as {dtypes[key]} so far, which cannot hold the "
                    f"{value.dtype} values of a member that was empty then. Give the members one "
                    "dtype, with a transform."
                )
    owner = np.repeat(owners, [math.prod(batch.shape) for batch in batches])
    shape = (sum(batch.shape[0] for batch in batches), *first.shape[1:])
    entries["buffer_index"] = upload(owner.reshape(shape), entries["index"].device)
    return nest(entries, shape, first.groups, first.device, len(shape) == 2)
