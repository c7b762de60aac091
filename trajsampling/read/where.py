"""The column that says which records may be anchors, copied to the host as it changes."""

import numpy as np
from tensordict import NestedKey

from ..index import runs
from ..index.arrays import Array
from ..store.records import Records
from ..store.values import flags


class Where:
    """Edits of a column that could be one are logged as writes are, so this reads only those."""

    def __init__(self, records: Records, key: NestedKey) -> None:
        self.records, self.key = records, key
        self._flags, self._version = np.zeros(records.index.capacity, bool), -1
        self._edits = 0

    def notice_edits(self) -> None:
        """Log what ``rb[key][slots] = flags`` has changed, which no method of ours has seen."""
        index, columns = self.records.index, self.records.columns
        edits = columns.edits([self.key])
        if edits != self._edits and self._version >= 0:
            stored = np.flatnonzero(~index.is_void(slice(len(index))))
            if len(slots := stored[self._read(stored) != self(stored)]):
                index.edited(slots)
        self._edits = edits

    def __call__(self, slots: Array) -> Array:
        index = self.records.index
        if self._version != index.version:
            check_where(self.records, self.key)
            changed = None
            if self._version >= 0:
                changed = runs.disturbed(index.state, self._version, 0, 0, False)
            if changed is None:
                changed = np.flatnonzero(~index.is_void(slice(len(index))))
            self._flags[changed], self._version = self._read(changed), index.version
        return self._flags[slots]

    def _read(self, slots: Array) -> Array:
        return flags(self.key, self.records.columns.gather([self.key], slots)[self.key])


def check_where(records: Records, key: NestedKey | None) -> None:
    if key is not None and len(records.index) and key not in records.columns.leaves:
        raise KeyError(f"The records have no {key!r}. Set where to one of {records.columns.keys}.")
