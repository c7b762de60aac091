"""A write: check, label, store, commit. All that can be refused comes before the first byte.

From that byte on, a write that is stopped is tried once more. If that fails too, or the process is
killed, :func:`.sync.sync` finds the slots marked, and makes them void.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from tensordict import NestedKey

from ..adapter import storages
from ..index.arrays import Array, changes
from ..index.labels import NO_FLAGS, NO_INTS, RawLabels
from ..index.priorities import set_priorities
from ..index.state import HEAD, SEEN_CURSOR, SIZE, WRITES
from . import joins, siblings
from .entries import Entries
from .incoming import Incoming
from .keys import terminal
from .records import Records
from .relabel import stored_labels, unchanged


def retry_then_raise(change: Callable[[], object]) -> None:
    """Make a change that can be made twice. If anything stops it, finish it and then raise."""
    try:
        change()
    except BaseException:
        with suppress(Exception):
            change()
        raise


def store_then_notify(
    records: Records, store: Callable[[], None], notify: Callable[[], Any]
) -> Any:
    """Call ``store``. If it has committed records, call ``notify``, even if ``store`` raises."""
    writes = records.index.state.counters.item(WRITES)
    try:
        store()
        return notify() if records.index.state.counters.item(WRITES) != writes else None
    except BaseException:
        if records.index.writes != writes:
            with suppress(Exception):
                notify()
        raise


def write(
    records: Records,
    incoming: Incoming,
    slots: Array,
    priorities: Array | None,
    *,
    span: slice | None = None,
    appending: bool = True,
) -> None:
    """The general way. ``span`` names the same slots, if they are one range."""
    index, keys = records.index, records.keys
    # Check.
    raw, kept = keys.raw(incoming.entries, slots, incoming.envs, incoming.source), None
    # An assignment may leave the flags out, so after one the host reads its copy again.
    on_host = records.allocated and records.columns.on_host
    ended = None if on_host or not appending else terminal(incoming.entries, len(slots))
    incoming.check(appending=appending)
    if not appending:
        raw, same = _replacing(records, incoming, raw)
        raw, kept = raw.select(~same), raw.select(same)
        incoming.conform(complete=len(raw.slot) > 0)  # A record that replaces itself may lack keys.
        raw = _without_past(records, raw)
    # Label.
    new = incoming if appending else incoming.select(np.flatnonzero(~same))
    checked, rows = new.label(raw, appending=appending)
    labels = checked.labels
    incoming.count_steps(labels, slots)
    frames = records.boundary_frames
    writes, revision = index.writes, index.seen_revision
    given = priorities is not None and index.prioritized

    def change() -> None:
        if index.writes == writes:
            # Store.
            incoming.make_room()
            if appending:
                records.columns.space.claim(index.head, len(slots))
            if frames:
                frames.rescue(records.columns, slots)
            if labels.late or not appending:
                index.rechecking = True
            index.begin(span or slots)
            records.columns.write(incoming.entries, slots, span)
            if frames:
                frames.write(records.columns, slots, labels, incoming.next_frames)
            if given:
                set_priorities(index.state, slots, priorities)
            # Commit.
            if kept is not None:
                index.amend(kept, renewed=True, given=given)
            index.commit(labels, slots, len(slots) * appending, given=given)
        _settle(records, appended=appending)
        if ended is not None and not records.columns.on_host:
            records.terminals.note(index, slots, ended, revision)
        if rows:
            records.rows.update(rows)
        if appending and len(storages.buffers_of(records.storage)) > 1:
            siblings.pass_on(records, checked, revision)

    retry_then_raise(change)
    if not appending:
        joins.recheck_assigned(records, slots)
    elif labels.late:
        joins.recheck(records, slots)
    if frames:
        frames.tidy(records.columns, slots)


def _settle(records: Records, *, appended: bool) -> None:
    """After a commit: bring the storage's own counters up to date, and end the change."""
    index, counter = records.index, records.index.state.counters.item
    head = counter(HEAD)
    newest = (head - 1) % index.capacity // records.columns.width if appended else None
    revision = storages.note_write(records.storage, counter(SIZE), newest)
    index.settle(revision, counter(SEEN_CURSOR) if newest is None else newest, head)


def _replacing(records: Records, incoming: Incoming, raw: RawLabels) -> tuple[RawLabels, Array]:
    """Assigned records' labels, and which replace their own step and so keep their place."""
    keys, same = records.keys, unchanged(records, raw)
    if keys.traj is None or keys.env is None:
        # An assigned record is in no environment's stream, so it gets a row that no write uses.
        apart = -1 - raw.env
        raw = raw._replace(env=apart, id=apart if keys.traj is None else raw.id)
    if keys.traj is not None:
        return raw, same
    # Without ids, a step is known by its observations, or else by an assignment to all slots.
    whole = 1 < len(same) == len(records.index) and same.all()
    if not (whole and (stored_labels(records, raw.slot).done == raw.done).all()):
        same &= incoming.has_observations_of(raw.slot)
    return raw, same


def _without_past(records: Records, raw: RawLabels) -> RawLabels:
    """Mark the assigned records that must not pass for a step 0 just because they come first.

    A record stays unmarked if its id is new, or if this assignment ends an episode in the slot
    before the record.
    """
    table = records.index.state.table
    gaps = raw.slot - np.arange(len(raw.slot)) * records.columns.width
    headless = changes(raw.env, gaps) | (~np.roll(raw.done, 1) if len(raw.done) else True)
    if records.keys.traj is None:
        # All assignments share their rows, so their order alone must not join them.
        table["loaded"][table["env"] < 0] = records.keys.join != ()
    else:
        headless &= np.isin(raw.id, table["id"][table["last"] >= 0])
    return raw._replace(headless=headless)


def next_slots(records: Records, incoming: Incoming) -> tuple[Array, Array, slice | None]:
    """The slots at the ring's head: in the write's order, in the ring's, and as a range if one."""
    count, width = len(incoming.envs), incoming.rows if records.storage.ndim == 2 else 1
    if not records.allocated:
        records.resize(-(-records.storage.max_size // width) * width)
    elif width != records.columns.width:
        raise ValueError(
            f"The storage holds {records.columns.width} environments, but the write has "
            f"{width}. Write [environments, time] batches, or use a storage with ndim=1."
        )
    index = records.index
    if count > index.capacity:
        raise ValueError(
            f"A write of {count:,} records is larger than the storage, which holds "
            f"{index.capacity:,}. Enlarge the storage or split the write."
        )
    head = index.head
    slots = ring = np.arange(head, head + count)
    span: slice | None = slice(head, head + count)
    if head + count > index.capacity:
        ring %= index.capacity
        span = None
    if 1 < width < count:
        slots, span = ring.reshape(-1, width).T.ravel(), None
    return slots, ring, span


def replace(records: Records, incoming: Incoming, slots: Array) -> None:
    """Write over these slots: whole records, or only columns that label nothing."""
    columns, entries, index = records.columns, incoming.entries, records.index
    if len(slots) != len(incoming.envs) or not changes(np.sort(slots)).all():
        raise ValueError(
            f"The index names {len(slots)} slots for {len(incoming.envs)} records. Give each "
            "record a slot of its own."
        )
    if any(key in entries for key in records.keys.used(columns.leaves).values()):
        records.keys.require(entries)
        if records.keys.real(entries) is not None:
            raise ValueError("A collector's padding cannot replace a record. Leave it out.")
        if index.is_void(slots).any():  # What was read from them must not come back as a record.
            raise ValueError(
                "A write did not finish or an episode was dropped, so some of these slots hold no "
                "record to replace. Fill them with extend() first."
            )
        priorities = incoming.priorities() if index.prioritized else None
        return write(records, incoming, slots, priorities, appending=False)
    guard_frames(records, list(entries))
    incoming.conform(complete=False)
    retry_then_raise(incoming.make_room)
    patch(records, incoming.entries, slots)


def patch(records: Records, entries: Entries, slots: Array) -> None:
    """Change columns that exist and label nothing. The entries conform, and the slots differ."""
    index, revision = records.index, records.index.seen_revision
    entries = records.columns.beside(entries)

    def change() -> None:
        log_edit(records, slots)
        index.begin(slots)
        records.columns.write(entries, slots)
        index.end(slots)
        _settle(records, appended=False)

    retry_then_raise(change)
    if not any(key in records.columns.flags for key in entries):
        records.terminals.note(index, NO_INTS, NO_FLAGS, revision)


def log_edit(records: Records, slots: Array | None) -> None:
    """Any column may be some reader's ``where``, or the reward that its ``ReturnToGo`` sums."""
    records.index.edited(np.arange(len(records.index)) if slots is None else slots)


def guard_frames(records: Records, keys: list[NestedKey]) -> None:
    """Refuse an edit in place of frames that also serve as their previous step's next frame."""
    once = records.boundary_frames.keys if records.boundary_frames else ()
    if edited := [key for key in keys if key in once]:
        raise ValueError(
            f"With store_next=False, {edited} cannot be changed on its own. Assign whole records."
        )
