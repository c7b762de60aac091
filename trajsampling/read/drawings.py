"""Noting how a reader draws its batches, and looking that up when a batch comes back."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase

from ..adapter.storages import entry
from ..index.arrays import Array
from ..store.entries import named, under
from ..store.records import Records
from ..store.stamps import COUNT, DRAWING, IDENTITY, Drawing, is_stamped
from ..units.base import WindowUnit

Transformed = list[tuple[str, tuple[NestedKey, ...]]]
"""The name of each transform, and the keys that it writes."""


def describe(records: Records, sampler: Any, unit: WindowUnit, transforms: Transformed) -> Drawing:
    stored, rebuilt = records.columns.keys, dict[NestedKey, str]()
    for name, keys in transforms:
        rebuilt |= dict.fromkeys(named(keys, stored, strict=False), name)
    for field in unit._fields:
        written = [*field.replaces(stored), *named(field.out_keys, stored, strict=False)]
        rebuilt |= dict.fromkeys(written, type(field).__name__)
    for key in records.frames.out_keys if records.frames else ():
        rebuilt |= dict.fromkeys([key, under("next", key)], "FrameStack")
    in_order = tuple(sorted(rebuilt.items(), key=str))
    return Drawing(in_order, sampler._pads(unit), sampler._priority_rule)


def look_up(records: Records, number: int) -> Drawing | None:
    """``None`` if no reader of the buffer in this process draws, or has drawn, in that way."""
    stamps = records.stamps
    if number not in stamps.drawings:  # A reader's copy in a worker process may have drawn it.
        for reader in list(stamps.readers):
            reader._stamp()
    return stamps.drawings.get(number)


def stamps_of(batch: TensorDictBase) -> Array | None:
    """The batch's ``index_generation``, flattened."""
    if (stamped := entry(batch, "index_generation")) is None:
        return None
    if stamped.dtype != torch.int64:
        raise TypeError(
            f"'index_generation' was cast to {stamped.dtype}, so it no longer says where the "
            "batch came from. Keep it as torch.int64."
        )
    if stamped.numel() != batch.batch_size.numel():
        raise ValueError("An index or mask lacks the shape of the batch. Slice the batch whole.")
    return stamped.numpy(force=True).ravel()


def still_stored(records: Records, slots: Array, stamped: Array) -> Array:
    """Which positions of a batch were read from the very records that these slots hold now."""
    counts = records.index.generations(slots)
    ours = (stamped & ~DRAWING) == ((counts & COUNT) | records.stamps.identity)
    return (ours | (stamped == counts)) & (counts >= 0) & (slots < len(records.index))


def restamp(prefetched: Any, reader: Any) -> None:
    """Make a restored batch, or its info, this reader's. How it was drawn stays the same."""
    if (old := prefetched.get("index_generation", None)) is None or old.dtype != torch.int64:
        return
    if not is_stamped(old).all():  # The checkpoint does not say how it was drawn.
        old = (old & COUNT) | reader._stamp()
    prefetched["index_generation"] = (old & ~IDENTITY) | reader._records.stamps.identity
