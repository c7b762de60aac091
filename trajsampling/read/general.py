"""The general way from a plan to a batch's entries: gather, fields, fences.

It serves any unit, field and device. The fused way takes its layout from this one, and the tests
hold the two equal.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, unravel_key

from ..fields.base import Field, clash
from ..fields.reader import Reader
from ..index.steps import Plan
from ..store.columns import Columns
from ..store.entries import Entries, overlap
from ..store.keys import MASK_KEY
from ..store.values import upload
from .fences import fence

MASKS = ("burn_in_mask", "learning_mask", "bootstrap_mask", MASK_KEY)
_ADDED_LAST = ("index", "anchor_index", "index_generation")


def read_entries(
    read: Reader, plan: Plan, weights: Entries, rng: np.random.Generator, keys: list[NestedKey]
) -> Entries:
    """``weights`` has one value for each anchor. Of the stored entries, ``keys`` are read."""
    columns, fields = read._columns, read.anchors.unit._fields
    # Gather.
    for field in fields:
        replaced = field.replaces(read.keys)
        keys = [key for key in keys if key not in replaced]
    entries = read._gather(plan.steps, keys)
    for key, value in plan.entries.items():
        entries[unravel_key(key)] = _as_entry(key, value, plan, columns)
    if plan.valid is not None:
        entries["validity_mask"] = columns.upload(plan.valid)
    if plan.masks is not None:
        entries.update(zip(MASKS, map(columns.upload, plan.masks), strict=True))
    elif plan.valid is not None:  # Without this mask, TorchRL's losses learn from padding.
        entries[MASK_KEY] = entries["validity_mask"].clone()
    for key, values in weights.items():
        entries[unravel_key(key)] = _as_entry(key, plan.spread(values), plan, columns)

    # Fields.
    writers: dict[NestedKey, Field] = {}
    for field in fields:
        outputs = compute(field, plan, read, rng)
        _check_keys(field, outputs, entries, writers)
        _check_flags(field, outputs, plan, columns)
        entries |= outputs
        writers |= dict.fromkeys(outputs, field)

    # Fences.
    fence(entries, plan, read._records.keys.done, columns)
    entries["anchor_index"] = read._records.torchrl_index(plan.spread(plan.anchors.slot))
    return entries


def compute(field: Field, plan: Plan, read: Reader, rng: np.random.Generator) -> Entries:
    own = replace(plan, steps=plan.steps._reading(field.history))
    if not isinstance(outputs := field.compute_windows(own, read, rng), dict):
        raise TypeError(f"{type(field).__name__}.compute must return a dict of tensors by key.")
    return {
        unravel_key(k): _as_entry(k, value, plan, read._columns) for k, value in outputs.items()
    }


def _as_entry(key: NestedKey, value: Any, plan: Plan, columns: Columns) -> Any:
    """A tensor on the storage's device, or an array of objects."""
    shape = tuple(plan.steps.slot.shape)
    if not hasattr(value, "shape") or value.shape[: len(shape)] != shape:
        found = list(value.shape) if hasattr(value, "shape") else f"a {type(value).__name__}'s"
        raise ValueError(
            f"{key!r} has shape {found}, which must start with the batch's {list(shape)}."
        )
    for group, own in columns.groups.items():
        if overlap(group, key) and value.shape[len(shape) :][: len(own)] != own:
            raise ValueError(
                f"{key!r} has shape {list(value.shape)}, but entries of the group {group} start "
                f"with {list(shape + own)}. Give it a key outside that group."
            )
    if isinstance(value, torch.Tensor):
        return upload(value, columns.device)
    return value if value.dtype.hasobject else columns.upload(value.copy())


def _check_keys(
    field: Field, outputs: Entries, entries: Entries, writers: dict[NestedKey, Field]
) -> None:
    if found := _first_overlap(tuple(outputs), tuple(entries)):
        key, hidden = found
        if hidden in writers:
            raise clash(writers[hidden], field, key)
        raise ValueError(
            f"{type(field).__name__} writes {key!r}, which would hide the batch's {hidden!r}. "
            "Give it another out_key. A field of your own that is meant to replace a stored "
            "entry must list that entry in replaces()."
        )


def _check_flags(field: Field, outputs: Entries, plan: Plan, columns: Columns) -> None:
    for key in outputs.keys() & columns.flags if plan.opens is not None else ():
        flag, shape = outputs[key], plan.steps.shape
        repeats = len(shape) == 2 and shape[1] > 1 and not flag.stride(1)
        if repeats or flag.numel() != math.prod(shape + columns.shapes[key]):
            raise ValueError(
                f"{type(field).__name__} rebuilds the flag {key!r}, which fences a window's "
                "padding. Give it an out_key, or leave the flag out."
            )


@lru_cache(256)
def _first_overlap(
    new: tuple[NestedKey, ...], present: tuple[NestedKey, ...]
) -> tuple[NestedKey, NestedKey] | None:
    for number, key in enumerate(new):
        for other in (*present, *_ADDED_LAST, *new[:number]):
            if overlap(key, other):
                return key, other
    return None
