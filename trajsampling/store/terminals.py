"""Which records are terminal. For a storage on a device, the host keeps a copy of that."""

import numpy as np

from ..index.arrays import Array
from ..index.index import Index
from .columns import Columns
from .keys import DONE_KEY, TERMINATED, TRUNCATED, terminal

END_KEYS = (DONE_KEY, TERMINATED, TRUNCATED)


def _read(columns: Columns, slots: Array) -> Array:
    if (view := columns.views.get(TERMINATED)) is not None:
        return terminal({TERMINATED: view.take(slots, 0)}, len(slots))
    keys = [TERMINATED] if TERMINATED in columns.leaves else [DONE_KEY, TRUNCATED]
    return terminal(
        columns.gather([key for key in keys if key in columns.leaves], slots), len(slots)
    )


class Terminals:
    def __init__(self) -> None:
        self._copy, self._revision = np.zeros(0, bool), -2
        self._edits = 0

    def note(self, index: Index, slots: Array, ended: Array, revision: int) -> None:
        """After a write, which found the storage at that revision."""
        if len(slots) == len(index):
            self._copy, self._revision = np.zeros(index.capacity, bool), revision
        if self._revision == revision:
            self._copy[slots] = ended
            self._revision = index.seen_revision

    def at(self, index: Index, columns: Columns, slots: Array) -> Array:
        if columns.on_host:
            return _read(columns, slots.ravel()).reshape(slots.shape)
        edits = columns.edits(END_KEYS)
        if self._revision != index.seen_revision or self._edits != edits:
            # This waits for the device.
            self._copy = _read(columns, np.arange(index.capacity))
            self._revision, self._edits = index.seen_revision, edits
        return self._copy[slots]
