"""Labelling records from what the storage holds, when we did not see them written."""

import warnings

import numpy as np

from ..index.arrays import Array, changes
from ..index.labels import RawLabels
from ..index.repair import void_touched
from . import internals, siblings
from .continuity import continues, observation_keys
from .keys import MASK_KEY
from .records import Records


def unchanged(records: Records, raw: RawLabels) -> Array:
    keys = records.keys
    return records.index.holds(raw, ids=keys.traj is not None, sources=keys.source is not None)


def stored_labels(records: Records, slots: Array) -> RawLabels:
    columns, keys = records.columns, records.keys
    names = [*keys.require(columns.leaves).values(), *[MASK_KEY] * (MASK_KEY in columns.leaves)]
    entries = columns.gather(names, slots)
    if keys.real(entries) is not None:
        raise ValueError(
            "The storage holds a collector's padding (mask false or id -1). Write the data "
            "through ts.ReplayBuffer.extend with a 1-D storage, which leaves padding out."
        )
    return keys.raw(entries, slots, slots % columns.width)


def catch_up(
    records: Records, newest: int | None, rows_written: int, *, afresh: bool
) -> int | None:
    """Make the index right for the storage. Returns the row that was written last, if known."""
    index, size = records.index, len(records.storage)
    if not size:
        records.clear()
        return newest
    void = siblings.void_slots(records)
    edited = size == len(index) and index.seen_cursor == (-1 if newest is None else newest)
    numbered = "step_key" in records.keys.used(records.columns.leaves)
    moved = not numbered and newest is not None and newest != index.seen_cursor
    same = np.zeros(1, bool)
    if not (afresh or moved) and 0 < len(index) <= size:
        same = unchanged(records, raw := _in_order(records, newest, void, edited=edited))
    if records.boundary_frames and not same.all():
        raise ValueError(
            "With store_next=False every record must be written through this buffer. For a "
            "storage that is filled in another way, use store_next=True."
        )
    if not (same.all() or edited):
        siblings.warn_if_unstored(records)
    if not same.any():
        if size == index.capacity and (newest is None or edited or not len(index)):
            newest = _ask_writers(records, newest)
        raw = _in_order(records, newest, void, edited=edited)
        raw = _doubted(records, raw, newest, rows_written)
        records.clear()
        index.commit(index.label(raw, records.keys.reuse))
    else:
        if not same.all():
            index.commit(index.label(raw.select(~same), records.keys.reuse))
        index.amend(raw.select(same), renewed=False)
    if not index.is_void(void).all():
        index.begin(void)
        void_touched(index, size)
    return newest


def _in_order(records: Records, newest: int | None, void: Array, *, edited: bool) -> RawLabels:
    """Oldest first. A record that was ``edited`` in place keeps the labels that are not stored."""
    index, keys, size = records.index, records.keys, len(records.storage)
    wrapped = newest is not None and size == index.capacity
    slots = np.roll(np.arange(size), -(newest + 1) * records.columns.width if wrapped else 0)  # type: ignore[operator]
    raw = stored_labels(records, slots[~np.isin(slots, void)] if len(void) else slots)
    if edited:
        owners = index.state.labels["trajectory"][raw.slot].clip(0)
        if keys.source is None:
            raw = raw._replace(source=index.state.table["source"][owners])
        if keys.env is None:
            envs = index.state.table["env"][owners].astype(np.int64)
            raw = raw._replace(env=envs, id=envs if keys.traj is None else raw.id)
    return raw


def _ask_writers(records: Records, newest: int | None) -> int | None:
    """A load restores the writer's cursor, and leaves the storage's as it was."""
    rows = records.index.capacity // records.columns.width
    writers = sorted(internals.writers_of(records.storage))
    if (known := [(cursor - 1) % rows for _, cursor in writers]) and newest not in known:
        internals.set_newest_row(records.storage, newest := known[-1])
    return newest


def _doubted(records: Records, raw: RawLabels, newest: int | None, rows_written: int) -> RawLabels:
    """A ring may have wrapped, and evicted some records, before we saw it."""
    storage, width = records.storage, records.columns.width
    if len(storage) < records.index.capacity or not len(raw.slot):
        return raw
    if newest is None and len(raw.slot) == len(storage) and _shows_a_wrap(records, raw):
        warnings.warn(
            "This storage's first record goes on from its last, so it is a ring that has wrapped, "
            "and nothing says where: a window may join its newest record to its oldest, and a "
            "write may evict the newest. Pass the writer= that filled it, load its checkpoint with "
            "ts.ReplayBuffer.loads, or roll the data so that the oldest record is first.",
            stacklevel=2,
        )
    written = max(rows_written, internals.rows_written(storage)) * width
    return _without_heads(raw) if raw.slot[0] or written > len(storage) else raw


def _shows_a_wrap(records: Records, raw: RawLabels) -> bool:
    columns, slots, width = records.columns, raw.slot, records.columns.width
    goes_on = ~raw.done if len(raw.done) else np.ones(len(slots), bool)
    joins = (raw.id[:width] == raw.id[-width:]) & goes_on[-width:]
    if len(raw.is_init):
        joins &= ~raw.is_init[:width]
    if len(raw.step):
        return bool((joins & (raw.step[:width] == raw.step[-width:] + 1)).any())
    if not joins.any():
        return False
    if keys := observation_keys(columns):
        if not (joins & continues(columns, keys, slots[-width:], slots[:width])).any():
            return False
        seams = ~continues(columns, keys, slots[:-width], slots[width:])
        return bool((seams if records.keys.traj else seams & goes_on[:-width]).any())
    ids = raw.id.reshape(-1, width).T[joins]  # Only the first id comes in two blocks.
    return any(changes(row).sum() == len(np.unique(row)) + 1 for row in ids)


def _without_heads(raw: RawLabels) -> RawLabels:
    """Mark the episodes that may have lost their start."""
    if len(raw.step) or len(raw.is_init):
        return raw
    order = np.argsort(raw.env, kind="stable")
    oldest, opens = changes(raw.env[order]), changes(raw.id[order])
    headless = np.empty(len(order), bool)
    headless[order] = oldest
    if (opens > oldest | (np.roll(raw.done[order], 1) if len(raw.done) else False)).any():
        warnings.warn(
            "This ring has wrapped, and its interleaved records have neither step numbers nor "
            "is_init, so no stored record can be trusted to be a step 0. Windows that reach an "
            "episode's start are not drawn from them. StepCounter or InitTracker keeps them.",
            stacklevel=2,
        )
        headless[:] = True
    return raw._replace(headless=headless)
