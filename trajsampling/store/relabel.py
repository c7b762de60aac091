"""Labelling records from what the storage holds, when we did not see them written."""

import warnings

import numpy as np

from ..adapter import storages
from ..index.arrays import Array, changes
from ..index.labels import Labels, RawLabels
from ..index.repair import void_touched
from ..index.state import UNCOUNTED, UNSTORED, WRAPPED
from ..index.steps import stored
from . import chaining, fingerprints, joins, siblings
from .keys import MASK_KEY, TERMINATED, TRUNCATED
from .records import Records


def unchanged(records: Records, raw: RawLabels) -> Array:
    keys = records.keys
    return records.index.holds(raw, ids=keys.traj is not None, sources=keys.source is not None)


def stored_labels(records: Records, slots: Array) -> RawLabels:
    columns, keys = records.columns, records.keys
    flags = [key for key in (MASK_KEY, TERMINATED, TRUNCATED) if key in columns.leaves]
    entries = columns.gather(dict.fromkeys([*keys.require(columns.leaves).values(), *flags]), slots)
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
        # If writes have neither step numbers nor is_init, only a chain shows that one goes on.
        used = records.keys.used(records.columns.leaves) if records.allocated else {}
        counted = used.keys() & {"step_key", "is_init"} and not index.state.counters[UNCOUNTED]
        records.clear(keep_ends=index.chains and not counted)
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
    everyone = (records, *records.siblings())
    unstored = not edited and any(siblings.unstored(records, one.index) for one in everyone)
    if len(same) and not same.any():
        if size == index.capacity and (newest is None or edited or not len(index)):
            newest = _ask_writers(records, newest)
        raw = _in_order(records, newest, void, edited=edited)
        if edited or size < index.capacity:  # No record was evicted, so a missing past stays so.
            old = stored(index)
            heads = old.slot[(old.before == 0) & (old.step > 0)]
            raw = raw._replace(headless=np.isin(raw.slot, heads)) if len(heads) else raw
        records.clear()
        _commit(records, _label_ring(records, raw, newest, rows_written), unstored)
    else:
        if not same.all():
            _commit(records, joins.label_stored(records, raw.select(~same)), unstored)
        index.amend(raw.select(same), renewed=False)
        # Their observations may have changed. A stock buffer's writes always change the labels.
        index.rechecking = not records.keys.stock
    if not index.is_void(void).all():
        index.begin(void)
        void_touched(index, size)
    return newest


def _commit(records: Records, labels: Labels, unstored: bool) -> None:
    """``unstored``: what told these records' trajectories apart is not in the storage."""
    if unstored and not records.index.chains:
        labels = labels._replace(disorder=UNSTORED)
    joins.commit_stored(records, labels)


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
    writers = sorted(storages.writers_of(records.storage))
    if (known := [(cursor - 1) % rows for _, cursor in writers]) and newest not in known:
        storages.set_newest_row(records.storage, newest := known[-1])
    return newest


def _label_ring(records: Records, raw: RawLabels, newest: int | None, rows_written: int) -> Labels:
    """A ring may have wrapped, and evicted some records, before we saw it."""
    storage = records.storage
    # With step numbers or is_init, a record says for itself whether it is a step 0.
    if len(storage) < records.index.capacity or len(raw.step) or len(raw.is_init):
        return joins.label_stored(records, raw)
    written = max(rows_written, storages.rows_written(storage)) * records.columns.width
    if len(raw.slot) and (raw.slot[0] or written > len(storage)):
        return joins.label_stored(records, _without_heads(raw, seams=0))
    labels = joins.label_stored(records, raw)
    if newest is not None or len(raw.slot) < len(storage) or not _shows_a_wrap(records, raw):
        return labels
    if not records.index.chains:
        return labels._replace(disorder=WRAPPED)
    return joins.label_stored(records, _without_heads(raw, seams=records.columns.width))


def _shows_a_wrap(records: Records, raw: RawLabels) -> bool:
    """Whether the first record of some row goes on from that row's last."""
    slots, width = raw.slot, records.columns.width
    goes_on = raw.id[:width] == raw.id[-width:]
    if len(raw.done):
        goes_on &= ~raw.done[-width:]
    if records.index.chains:
        rows = np.concatenate([slots[:width], slots[-width:]])
        keys = chaining.compared(records, chaining.candidates(records))
        starts, ends = fingerprints.of_slots(records, rows, keys)
        return bool((goes_on & (starts[:width] == ends[width:])).any())
    ids = raw.id.reshape(-1, width).T[goes_on]  # Only the first id comes in two blocks.
    return any(changes(row).sum() == len(np.unique(row)) + 1 for row in ids)


def _without_heads(raw: RawLabels, *, seams: int) -> RawLabels:
    """Mark the episodes that may have lost their start.

    ``seams`` counts the places, beside each row's first slot, where a row's oldest record may be.
    """
    order = np.argsort(raw.env, kind="stable")
    oldest, opens = changes(raw.env[order]), changes(raw.id[order])
    unannounced = opens > oldest | (np.roll(raw.done[order], 1) if len(raw.done) else False)
    headless = np.empty(len(order), bool)
    headless[order] = oldest | unannounced
    if unannounced.sum() > seams:
        warnings.warn(
            "This ring has wrapped, and its interleaved records have neither step numbers nor "
            "is_init, so no stored record can be trusted to be a step 0. Windows that reach an "
            "episode's start are not drawn from them. StepCounter or InitTracker keeps them.",
            stacklevel=2,
        )
        headless[:] = True
    return raw._replace(headless=headless)
