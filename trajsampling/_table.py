"""The table of known trajectories, and the hash maps that find a row by id or by lane."""

from __future__ import annotations

import numpy as np

from ._arrays import Array, Shareable, changes, distinct

REMEMBERED = 8192
"""So many wholly evicted, unfinished ids are always remembered: the latest ones."""

_GOLDEN = np.int64(-7046029254386353131)  # 2**64 / golden ratio: spreads consecutive ids evenly.

# Name: (dtype, value in a blank row). These are saved; the index derives the rest.
SAVED = {
    "source": (np.int64, 0),
    "id": (np.int64, 0),
    "lane": (np.int32, 0),  # the row of the write in which it first appeared
    "last": (np.int64, -1),  # highest step ever written
    "offset": (np.int64, 0),  # the data's own number for step 0
    "started": (np.bool_, False),  # has had its step 0
    "finished": (np.bool_, False),
    "named": (np.bool_, False),  # its id still means this trajectory
    "newest": (np.bool_, False),  # the latest to appear in its lane
    "previous": (np.int32, -1),  # its neighbours in the lane
    "following": (np.int32, -1),
    "idle": (np.int64, 0),  # 0 while it has records, else its rank in the order of eviction
}
_COLUMNS = SAVED | {
    "start": (np.int64, 0),  # its slots are pool[start:stop], with room up to limit
    "stop": (np.int64, 0),
    "limit": (np.int64, 0),
    "holed": (np.bool_, False),
}


class _Lookup(Shareable):
    """Open addressing from (source, ``key``) to the table row that has ``flag`` set.

    Cells hold only row numbers and are checked against the table, so clearing the flag deletes.
    """

    def __init__(self, key: str, flag: str) -> None:
        self.key, self.flag = key, flag
        self.cells = np.full(64, -1, np.int32)
        self.filled = np.zeros(1, np.int64)

    def _home(self, source: Array, key: Array) -> Array:
        bits = len(self.cells).bit_length() - 1
        return (((source * _GOLDEN + key) * _GOLDEN) >> (64 - bits)) & (len(self.cells) - 1)

    def find(self, table: Table, source: Array, key: Array, cell: Array | None = None) -> Array:
        """Rows, or -1 for unknown keys."""
        cell = self._home(source, key) if cell is None else cell
        row = self.cells[cell].astype(np.int64)
        hit = getattr(table, self.flag)[row]
        hit &= (getattr(table, self.key)[row] == key) & (table.source[row] == source)
        todo = (~hit & (row >= 0)).nonzero()[0]
        if len(todo):
            onward = (cell[todo] + 1) & (len(self.cells) - 1)
            row[todo] = self.find(table, source[todo], key[todo], onward)
        return row

    def add(self, table: Table, rows: Array, *, room: int = 0) -> None:
        """Make ``rows`` the holders of their keys, which no other row may hold."""
        live = getattr(table, self.flag)
        live[rows] = True
        self.filled += len(rows)
        if room or 2 * self.filled[0] > len(self.cells):
            rows = distinct(np.concatenate([self.cells[live[self.cells]], rows]))
            if self._shared is None:
                self.cells = np.empty(64 << (max(room, len(rows)) // 20).bit_length(), np.int32)
            self.cells[:] = -1
            self.filled[0] = len(rows)
        cell = self._home(table.source[rows], getattr(table, self.key)[rows])
        while len(rows):
            vacant = ~live[self.cells[cell]]
            self.cells[cell[vacant]] = rows[vacant]
            lost = self.cells[cell] != rows
            rows, cell = rows[lost], (cell[lost] + 1) & (len(self.cells) - 1)


class Table(Shareable):
    """One row per trajectory, in columns. The last row stays blank, so row -1 reads as "none"."""

    source: Array
    id: Array
    lane: Array
    last: Array
    offset: Array
    started: Array
    finished: Array
    named: Array
    newest: Array
    previous: Array
    following: Array
    idle: Array
    start: Array
    stop: Array
    limit: Array
    holed: Array

    def __init__(self) -> None:
        for name, (dtype, blank) in _COLUMNS.items():
            setattr(self, name, np.full(1, blank, dtype))
        self._free = np.empty(0, np.int32)  # a stack of blank rows
        self._height = np.zeros(1, np.int64)
        self._evictions = np.zeros(2, np.int64)  # in all, and at the last sweep
        self._ids = _Lookup("id", "named")
        self._lanes = _Lookup("lane", "newest")

    def find(self, source: Array, ids: Array) -> Array:
        return self._ids.find(self, source, ids)

    def create(self, source: Array, ids: Array, lane: Array, named: Array, order: Array) -> Array:
        """Open rows for new trajectories, and chain each lane's in the given order of arrival."""
        rows = self._take(len(ids))
        self.source[rows], self.id[rows], self.lane[rows] = source, ids, lane
        self._ids.add(self, rows[named])

        by_lane = np.lexsort((order, lane, source))
        chain, source, lane = rows[by_lane], source[by_lane], lane[by_lane]
        first = changes(source, lane)
        previous = np.concatenate([chain[:1], chain[:-1]])
        previous[first] = self._lanes.find(self, source[first], lane[first])
        self.previous[chain] = previous
        self.following[previous] = chain
        self.following[-1] = -1
        self.newest[previous] = False
        self._lanes.add(self, chain[np.append(first[1:], True)])
        return rows

    def retire(self, emptied: Array, kept: Array) -> None:
        """Forget trajectories that have lost their last record, unless they may yet resume."""
        self.idle[emptied] = 1
        self.idle[kept] = 0
        emptied = emptied[self.idle[emptied] > 0]
        waiting = self.named[emptied] & ~self.finished[emptied]
        self._release(emptied[~waiting])
        count = int(waiting.sum())
        self.idle[emptied[waiting]] = self._evictions[0] + 1 + np.arange(count)
        self._evictions[0] += count
        if self._evictions[0] - self._evictions[1] > REMEMBERED:
            self._evictions[1] = self._evictions[0]
            idle = self.idle.nonzero()[0]
            self._release(idle[np.argsort(self.idle[idle] * self.named[idle])[:-REMEMBERED]])

    def _take(self, count: int) -> Array:
        if count > self._height[0]:
            size = len(self._free)
            self._grow(max(size + count, size + size // 4 + 16))
        self._height -= count
        return self._free[self._height[0] : self._height[0] + count].astype(np.int64)

    def _release(self, rows: Array) -> None:
        if len(rows):
            self.following[self.previous[rows]] = -1
            self.previous[self.following[rows]] = -1
            for name, (_, blank) in _COLUMNS.items():
                getattr(self, name)[rows] = blank
            self._free[self._height[0] : self._height[0] + len(rows)] = rows
            self._height += len(rows)

    def _grow(self, size: int) -> None:
        old = len(self._free)
        if size > old:
            for name, (dtype, blank) in _COLUMNS.items():
                more: Array = np.full(size - old, blank, dtype)
                setattr(self, name, np.concatenate([getattr(self, name), more]))
            self._free = np.concatenate([np.arange(old, size, dtype=np.int32), self._free])
            self._height += size - old

    def share(self, capacity: int) -> None:
        """Shared arrays cannot grow, so reserve room for one-step episodes first."""
        if self._shared is None:
            self._grow(capacity + 2 * REMEMBERED)
            for lookup in (self._ids, self._lanes):
                lookup.add(self, np.empty(0, np.int64), room=len(self._free))
                lookup._share()
            self._share()

    def clear(self) -> None:
        self._release(np.flatnonzero(self.last >= 0))
        self._evictions[:] = 0

    def state(self) -> tuple[dict[str, Array], Array]:
        """The rows in use, renumbered from 0, and the map from old numbers to new."""
        used = np.flatnonzero(self.last >= 0)
        number = np.full(len(self.last), -1, np.int32)
        number[used] = np.arange(len(used))
        state = {name: getattr(self, name)[used] for name in SAVED}
        state.update({link: number[state[link]] for link in ("previous", "following")})
        return state | {"evictions": self._evictions.copy()}, number

    def restore(self, state: dict[str, Array]) -> Array:
        """Fill an empty table from :meth:`state`; return the map from saved numbers to rows."""
        rows = self._take(len(state["id"]))
        number = np.append(rows, -1)
        for name in SAVED.keys() - {"named", "newest"}:
            linked = name in ("previous", "following")
            getattr(self, name)[rows] = number[state[name]] if linked else state[name]
        self._evictions[:] = state["evictions"]
        self._ids.add(self, rows[state["named"]])
        self._lanes.add(self, rows[state["newest"]])
        return number
