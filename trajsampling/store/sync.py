"""Keeping the index right after a write that did not finish, or that others made."""

from contextlib import suppress
from typing import Any

import numpy as np

from ..adapter import storages
from ..index import repair
from ..index.arrays import changes
from ..index.state import COMMITTED, LOADING, REBUILDING, RECHECKING, SEEN_REVISION, STAGE
from . import chaining, joins, siblings
from .records import Records
from .relabel import catch_up, stored_labels


def sync(records: Records, rows_written: int = 0) -> bool:
    """Returns whether all was as the last call left it, with no other buffer on the storage.

    ``rows_written`` is the count of a writer that is no longer attached to the storage.
    """
    counter = records.index.state.counters.item
    if records.watch and records.watch.quiet(counter(SEEN_REVISION)):
        if not (counter(STAGE) or counter(LOADING) or counter(RECHECKING)):
            return True
    records.attach()
    index, storage = records.index, records.storage
    if index.stage or index.loading or len(storages.buffers_of(storage)) > 1:
        for one in (records, *records.siblings()):
            _recover(one)
            _notice_edits(one)
    _notice_edits(records)
    attempt = 0
    while (revision := storages.revision(storage)) != index.seen_revision:
        records.check_copy_is_current()
        if attempt == 8:
            raise RuntimeError(
                "The storage keeps changing while it is indexed. Write through the buffer, "
                "which holds the lock, not to the storage."
            )
        for other in records.siblings():  # One that has known the storage for longer goes first.
            if not len(index) and len(other.index):
                with suppress(ValueError):
                    sync(other)
        newest = storages.newest_row(storage)
        try:
            if not siblings.copy_labels(records):
                newest = catch_up(records, newest, rows_written, afresh=attempt > 0)
        except ValueError:  # A write between two reads can look like a duplicate.
            if revision == storages.revision(storage):
                raise
        _note(records, revision, newest)
        attempt += 1
    if index.rechecking and records.allocated:
        chaining.review(records, chaining.candidates(records))
    return False


def _notice_edits(records: Records) -> None:
    """Count an edit of labels in place as a write, so that every buffer looks at them again."""
    storage = records.storage
    if records.labels_edited() and storages.revision(storage) == records.index.seen_revision:
        storages.note_write(storage, len(storage), None)


def _recover(records: Records) -> None:
    """This can itself be stopped at any line, and run again."""
    if records.index.loading:
        raise RuntimeError(
            "A load did not finish, so the buffer holds parts of two states. Load a checkpoint "
            "again, or call empty()."
        )
    if not (stage := records.index.stage):
        return
    records.attach()
    index, storage = records.index, records.storage
    if stage == REBUILDING:
        index.settle(-1, -1, 0, stage)
        records.clear()
    elif stage == COMMITTED:
        repair.untouch(index)
        newest = (index.head - 1) % index.capacity // records.columns.width
        storages.note_write(storage, len(index), newest)
        accept(records)
    else:
        repair.void_touched(index, len(storage))
        if storages.revision(storage) == index.seen_revision:
            storages.note_write(storage, len(storage), None)  # So that other buffers look.
            accept(records)
        else:
            index.settle(-1, index.seen_cursor, index.head)


def accept(records: Records) -> None:
    """Take the index to be right for the storage as it is now."""
    _note(records, storages.revision(records.storage), storages.newest_row(records.storage))


def _note(records: Records, revision: int, newest: int | None) -> None:
    index, newest = records.index, -1 if newest is None else newest
    records.labels_edited()  # Whatever was edited until now has been indexed.
    full = len(index) == index.capacity
    index.settle(revision, newest, (newest + 1) * records.columns.width if full else len(index))


def announce(records: Records, written: Any) -> None:
    """Label what another writer has just appended. In any doubt, leave it to :func:`sync`."""
    storage, index = records.storage, records.index
    alone = storages.revision(storage) == index.seen_revision + 1
    if (
        not alone
        or not records.allocated
        or records.boundary_frames
        or index.stage
        or index.loading
        or index.rechecking
    ):
        return
    if any(siblings.unstored(records, other.index) for other in siblings.current(records)):
        return
    records.attach()
    slots = records.slots(written).ravel()
    appended = len(slots) and slots[-1] // records.columns.width == storages.newest_row(storage)
    if appended and changes(np.sort(slots)).all():
        with suppress(ValueError):  # The next sample reports it; this write is not ours.
            joins.commit_stored(records, joins.label_stored(records, stored_labels(records, slots)))
            accept(records)
