"""The column that says which records may be anchors, copied to the host as it changes."""

import numpy as np
from tensordict import NestedKey

from ..index import runs
from ..index.arrays import Array
from .records import Records
from .values import flags


class Where:
    """Edits of a column that could be one are logged as writes are, so this reads only those."""

    def __init__(self, records: Records, key: NestedKey) -> None:
        self.records, self.key = records, key
        self._flags, self._version = np.zeros(records.index.capacity, bool), -1

    def __call__(self, slots: Array) -> Array:
        index = self.records.index
        if self._version != index.version:
            check_where(self.records, self.key)
            changed = None
            if self._version >= 0:
                changed = runs.disturbed(index.state, self._version, 0, 0, False)
            if changed is None:
                changed = np.flatnonzero(~index.is_void(slice(len(index))))
            (column,) = self.records.columns.gather([self.key], changed).values()
            self._flags[changed], self._version = flags(self.key, column), index.version
        return self._flags[slots]


def check_where(records: Records, key: NestedKey | None) -> None:
    if key is not None and len(records.index) and key not in records.columns.leaves:
        raise KeyError(f"The records have no {key!r}. Set where to one of {records.columns.keys}.")
