"""Storing entries of a sampled batch in the records that they came from."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from tensordict import NestedKey, TensorDictBase, unravel_key
from torchrl import data as rl
from torchrl.envs import Transform

from .. import _checks
from ..fields.base import named
from ..index.arrays import Array
from ..samplers.slices import SliceSampler
from ..store import write
from ..store.entries import Entries, flatten, path, under
from ..store.internals import leaves
from ..store.keys import MASK_KEY
from ..store.records import Records
from ..store.values import as_array, upload
from ..units.base import WindowUnit
from .borrowed import has_own_unit

KeysToWrite = Iterable[NestedKey] | Mapping[NestedKey, NestedKey]


def sources(batch: TensorDictBase, keys: KeysToWrite) -> dict[NestedKey, NestedKey]:
    """For each leaf that is to be written, the leaf of the batch that holds its values."""
    if not isinstance(batch, TensorDictBase):
        raise TypeError(f"write_back takes a batch from sample(), not a {type(batch).__name__}.")
    targets = _checks.keys("keys", keys)
    given = _checks.keys("keys", list(keys.values())) if isinstance(keys, Mapping) else targets
    present, found = list(leaves(batch, {})), {}
    if (
        isinstance(keys, tuple)
        and len(keys) > 1
        and named([unravel_key(keys)], present, strict=False)
    ):
        raise TypeError(f"{keys} is one nested key, and keys takes several. Pass [{keys}].")
    for target, source in zip(targets, given, strict=True):
        if not (meant := named([source], present, strict=False)):
            raise KeyError(f"The batch has no {source!r}. Its keys are {present}.")
        for leaf in meant:
            found[unravel_key((*path(target), *path(leaf)[len(path(source)) :]))] = leaf
    return found


def rebuilt(records: Records, unit: Any, transforms: Any) -> dict[NestedKey, str]:
    """The entries that a batch does not show as they are stored, and what changes each."""
    stored, found = records.columns.keys, dict[NestedKey, str]()
    for transform in transforms.modules():
        if isinstance(transform, Transform):
            keys = named(transform.out_keys or (), stored, strict=False)
            found |= dict.fromkeys(keys, type(transform).__name__)
    for field in getattr(unit, "_fields", ()):
        keys = [*field.replaces(stored), *named(field.out_keys, stored, strict=False)]
        found |= dict.fromkeys(keys, type(field).__name__)
    for key in records.frames.out_keys if records.frames else ():
        found |= dict.fromkeys([key, under("next", key)], "FrameStack")
    return found


def _check(records: Records, keys: dict[NestedKey, NestedKey], made: dict[NestedKey, str]) -> None:
    columns = records.columns
    labels = [*records.keys.used(columns.leaves).values(), *columns.flags, MASK_KEY]
    for target, source in keys.items():
        if target in labels:
            raise ValueError(
                f"{target!r} labels records or fences windows, so it cannot be written back. To "
                "change it, assign whole records: rb[index] = records."
            )
        if source in made:
            raise ValueError(
                f"{made[source]} has rebuilt {source!r}, so the batch does not hold each record's "
                f"own. Put new values under another key, and pass {{{target!r}: that_key}}."
            )
        if target not in columns.keys:
            raise KeyError(
                f"The records have no {target!r} to write back to. Include it from the first "
                "write, as zeros if need be."
            )
    write.guard_frames(records, list(keys))


def check_mask(batch: TensorDictBase, sampler: Any, unit: Any) -> None:
    """Padding repeats a real record's slot, so only the mask tells the two apart."""
    if has_own_unit(sampler):
        pads = not isinstance(sampler, (SliceSampler, rl.SliceSampler))
    else:
        pads = getattr(type(unit), "plan", None) is not WindowUnit.plan
    if pads and "validity_mask" not in batch.keys():
        raise KeyError(
            "The batch has no 'validity_mask', so padding would be written over real records. "
            "Keep it; or if there is no padding, set it to true."
        )


def _live(records: Records, batch: TensorDictBase) -> tuple[Array, Array]:
    """Which positions to write, and their slots. Of a record's positions, the last counts."""
    index, generation = batch.get("index", None), batch.get("index_generation", None)
    if index is None or generation is None or (as_array(generation) < 0).any():
        raise KeyError(
            "The batch has no 'index' or no 'index_generation', which say where it came from. "
            "Keep both, and draw it with one of this package's samplers."
        )
    slots, generation = records.slots(index).ravel(), as_array(generation).ravel()
    valid = batch.get("validity_mask", None)
    valid = np.ones(len(slots), bool) if valid is None else as_array(valid).ravel() != 0
    if not len(slots) == len(generation) == len(valid) == batch.batch_size.numel():
        raise ValueError("An index or mask lacks the shape of the batch. Slice the batch whole.")
    if (slots.view(np.uint64) >= records.index.capacity).any():
        raise IndexError("An index lies outside the storage. Pass a batch from this buffer.")
    live = valid & (records.index.generations(slots) == generation) & (slots < len(records.index))
    positions = np.flatnonzero(live & ~records.index.is_void(slots))[::-1]
    slots, last = np.unique(slots[positions], return_index=True)
    return positions[last], slots


def write_back(
    records: Records,
    batch: TensorDictBase,
    keys: dict[NestedKey, NestedKey],
    made: dict[NestedKey, str],
) -> None:
    _check(records, keys, made)
    positions, slots = _live(records, batch)
    values, _ = flatten(batch.select(*keys.values()))
    entries: Entries = {}
    for target, source in keys.items():
        value = values[source]
        rows = positions if type(value) is np.ndarray else upload(positions, value.device)
        entries[target] = records.columns.fit(target, value[rows])
    if len(slots):
        write.patch(records, entries, slots)
