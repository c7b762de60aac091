"""Storing entries of a sampled batch in the records that they came from."""

from collections.abc import Iterable, Mapping

import numpy as np
from tensordict import NestedKey, TensorDictBase, unravel_key

from .. import _checks
from ..adapter.storages import leaves
from ..index.arrays import Array
from ..index.labels import NO_INTS
from ..read import drawings
from ..store import write
from ..store.entries import Entries, flatten, named, path
from ..store.keys import MASK_KEY
from ..store.records import Records
from ..store.stamps import Drawing
from ..store.values import as_array, upload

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


def _check_targets(records: Records, targets: list[NestedKey]) -> None:
    columns = records.columns
    labels = [*records.keys.used(columns.leaves).values(), *columns.flags, MASK_KEY]
    for target in targets:
        if target in labels:
            raise ValueError(
                f"{target!r} labels records or fences windows, so it cannot be written back. To "
                "change it, assign whole records: rb[index] = records."
            )
        if target not in columns.keys:
            raise KeyError(
                f"The records have no {target!r} to write back to. Include it from the first "
                "write, as zeros if need be."
            )


def _check_drawing(
    drawing: Drawing | None, batch: TensorDictBase, keys: dict[NestedKey, NestedKey]
) -> None:
    if drawing is None:
        raise ValueError(
            "This batch was drawn in another process, with settings that the buffer has not had "
            "in this process, so its entries may have been rebuilt. Call write_back() where the "
            "batch was drawn, or on a view that has the same sampler, unit and transforms."
        )
    if drawing.pads and "validity_mask" not in batch.keys():
        # Padding repeats a real record's slot, so only the mask tells the two apart.
        raise KeyError(
            "The batch has no 'validity_mask', so padding would be written over real records. "
            "Keep it; or if there is no padding, set it to true."
        )
    rebuilt = dict(drawing.rebuilt)
    for target, source in keys.items():
        if source in rebuilt:
            raise ValueError(
                f"{rebuilt[source]} has rebuilt {source!r}, so the batch does not hold each "
                "record's own. Put new values under another key, and pass "
                f"{{{target!r}: that_key}}."
            )


def _live(records: Records, batch: TensorDictBase, stamped: Array) -> tuple[Array, Array]:
    """Which positions to write, and their slots. Of a record's positions, the last counts."""
    slots, valid = records.slots(batch.get("index")).ravel(), batch.get("validity_mask", None)
    valid = np.ones(len(slots), bool) if valid is None else as_array(valid).ravel() != 0
    if not len(slots) == len(stamped) == len(valid):
        raise ValueError("An index or mask lacks the shape of the batch. Slice the batch whole.")
    positions = np.flatnonzero(valid & drawings.still_stored(records, slots, stamped))[::-1]
    positions = positions[~records.index.is_void(slots[positions])]
    slots, last = np.unique(slots[positions], return_index=True)
    return positions[last], slots


def prepare(
    records: Records, batch: TensorDictBase, keys: dict[NestedKey, NestedKey]
) -> tuple[Entries, Array]:
    """The entries to store and their slots, or a refusal. Nothing is changed."""
    stamped = drawings.stamps_of(batch)
    if (
        stamped is None
        or "index" not in batch.keys()
        or 0 in (numbers := records.stamps.split(stamped))
    ):
        raise KeyError(
            "The batch lacks the 'index' or the 'index_generation' that it was sampled with, which "
            "say where it came from. Keep both, and draw it with one of this package's samplers."
        )
    if not numbers:
        return {}, NO_INTS
    _check_targets(records, list(keys))
    for number in numbers:
        _check_drawing(drawings.look_up(records, number), batch, keys)
    write.guard_frames(records, list(keys))
    positions, slots = _live(records, batch, stamped)
    values, _ = flatten(batch.select(*keys.values()))
    entries: Entries = {}
    for target, source in keys.items():
        value = values[source]
        rows = positions if type(value) is np.ndarray else upload(positions, value.device)
        entries[target] = records.columns.fit(target, value[rows])
    return entries, slots
