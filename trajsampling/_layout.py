"""Where each trajectory's slots are kept, and how a write changes that.

Each trajectory owns a segment of one pool, holding its slots in step order; a hole takes no
room. A ring write trims segments at the front and extends others at the back. A segment that
outgrows its room moves and doubles, and a full pool is compacted, so the amortised cost is that
of the write. Anything else (a late step, an overwrite in the middle) lays out again just the
trajectories it touches.
"""

from __future__ import annotations

import numpy as np

from ._arrays import Array, Shareable, changes, distinct, some, spans
from ._labels import Facts, Labels, Reuse, duplicate, label
from ._table import Table

_COUNTERS = SIZE, TOP, LOGGED, WRITES, COMPACTIONS = range(5)
_SLOT_LABELS = ("row", "step", "rollout", "generation")


class Layout(Shareable):
    """The labels of all slots, the pool, and a log of the slots that writes have disturbed."""

    def __init__(self, capacity: int) -> None:
        if capacity > 2**29:
            raise ValueError(f"A capacity of {capacity:,} is over the limit of {2**29:,} records.")
        self.capacity = capacity
        self.table = Table()
        self.row = np.full(capacity, -1, np.int32)
        self.step = np.zeros(capacity, np.int64)
        self.rollout = np.zeros(capacity, np.int32)
        self.generation = np.full(capacity, -1, np.int32)
        self.position = np.zeros(capacity, np.int32)
        # Compacted it needs 1 x capacity, and one write may move all of that to double the room.
        self.pool = np.zeros(3 * capacity, np.int32)
        self.log = np.zeros(max(1024, capacity // 4), np.int32)
        self.counters = np.zeros(len(_COUNTERS), np.int64)

    def __len__(self) -> int:
        return int(self.counters[SIZE])

    def members(self, rows: Array) -> tuple[Array, Array]:
        """The slots of these trajectories, concatenated, and how many each has."""
        start = self.table.start[rows]
        count = self.table.stop[rows] - start
        return self.pool[spans(start, count)].astype(np.int64), count

    def plan(self, facts: Facts, reuse: Reuse) -> Labels:
        """Label a write, or refuse it. Nothing changes until :meth:`commit`."""
        labels = label(self.table, facts, reuse)
        late = self._late(labels)
        if some(late):
            stored, count = self.members(labels.row[late])
            stays = ~np.isin(stored, labels.slot)
            piece, step, _ = self._merge(labels, late.nonzero()[0].repeat(count), stored, stays)
            twice = ~changes(piece, step)
            if twice.any():
                at = piece[twice][0]
                raise duplicate(labels.id[at], step[twice][0] + labels.offset[at])
        return labels

    def _late(self, labels: Labels) -> Array:
        """Pieces that do not simply come after everything their trajectory has had."""
        return labels.step[labels.size.cumsum() - labels.size] <= self.table.last[labels.row]

    def _merge(
        self, labels: Labels, piece: Array, stored: Array, stays: Array | slice = slice(None)
    ) -> tuple[Array, Array, Array]:
        piece = np.concatenate([np.arange(len(labels.row)).repeat(labels.size), piece[stays]])
        step = np.concatenate([labels.step, self.step[stored[stays]]])
        order = np.lexsort((step, piece))
        return piece[order], step[order], np.concatenate([labels.slot, stored[stays]])[order]

    def commit(self, labels: Labels) -> None:
        table, slots, count = self.table, labels.slot, labels.size
        late = self._late(labels)
        table.named[labels.superseded] = False
        if len(self):
            self._evict(slots, labels.row)

        rows, new = labels.row.copy(), labels.row < 0
        if some(new):
            fields = labels.source, labels.id, labels.lane, labels.named, labels.arrival
            rows[new] = table.create(*(field[new] for field in fields))
        ends = count.cumsum()
        highest, last = labels.step[ends - 1], table.last[rows]
        table.finished[rows] = np.where(highest >= last, labels.done, table.finished[rows])
        table.last[rows] = np.maximum(highest, last)
        table.started[rows[labels.step[ends - count] == 0]] = True
        table.offset[rows] = labels.offset
        table.idle[rows] = 0

        self.counters[WRITES] += 1
        self.counters[SIZE] += len(slots)
        self.row[slots] = rows.repeat(count)
        self.step[slots] = labels.step
        self.rollout[slots] = self.counters[WRITES] & 0x7FFFFFFF
        self.generation[slots] += 1

        if some(late):
            stored, held = self.members(rows[late])
            table.stop[rows[late]] = table.start[rows[late]]
            piece, _, slots = self._merge(labels, late.nonzero()[0].repeat(held), stored)
            count = np.bincount(piece)
        self._append(rows, count, slots, whole=new & labels.done)
        if some(irregular := late | (highest - last != labels.size)):
            self._find_holes(rows[irregular])

    def amend(self, slots: Array, done: Array) -> None:
        """Note that records were rewritten in place, each as the same step of its trajectory."""
        rows = self.row[slots]
        last = self.step[slots] == self.table.last[rows]
        self.table.finished[rows[last]] = done[last]
        self._note(slots)

    def _evict(self, slots: Array, receiving: Array) -> None:
        table = self.table
        rows = self.row[slots].astype(np.int64)
        if some(rows < 0):
            slots, rows = slots[rows >= 0], rows[rows >= 0]
            if not len(rows):
                return
        self.counters[SIZE] -= len(slots)
        position = self.position[slots]
        np.add.at(table.start, rows, 1)
        start = table.start[rows]
        if some(position >= start):  # Not all from the front: close the gaps.
            broken = distinct(rows[position >= start])
            np.subtract.at(table.start, rows[np.isin(rows, broken)], 1)
            self.row[slots] = -1
            members, count = self.members(broken)
            stays = self.row[members] >= 0
            table.stop[broken] = table.start[broken]
            self._place(broken, np.add.reduceat(stays, count.cumsum() - count), members[stays])
            self._find_holes(broken)
            start = table.start[rows]
        front = position == start - 1
        trimmed, start = rows[front], start[front]
        empty = start == table.stop[trimmed]
        if some(empty):
            emptied, trimmed, start = trimmed[empty], trimmed[~empty], start[~empty]
            before, after = table.previous[emptied], table.following[emptied]
            self._note(self.pool[table.stop[before][table.stop[before] > table.start[before]] - 1])
            self._note(self.pool[table.start[after][table.stop[after] > table.start[after]]])
            table.retire(emptied, receiving)
        self._note(self.pool[start])
        if some(table.holed[trimmed]):
            self._find_holes(trimmed)

    def _append(self, rows: Array, count: Array, slots: Array, whole: Array) -> None:
        table = self.table
        stop = table.stop[rows]
        moves = stop + count > table.limit[rows]
        if some(moves):
            need = stop - table.start[rows] + count
            # A new trajectory gets room to be as long as its lane's last, which saves most moves.
            previous = table.previous[rows]
            likely = (table.stop[previous] - table.start[previous]) * (need == count)
            room = np.where(whole, need, np.maximum(2 * need + 8, likely))[moves]
            if self.counters[TOP] + room.sum() > len(self.pool):
                everyone = np.flatnonzero(table.last >= 0)
                self.counters[TOP] = 0
                self.counters[COMPACTIONS] += 1
                self._move(everyone, table.stop[everyone] - table.start[everyone])
                moves, room = need > 0, np.where(whole, need, 2 * need)
            self._note(self._move(rows[moves], room))
        self._place(rows, count, slots)

    def _move(self, rows: Array, room: Array) -> Array:
        table = self.table
        members, count = self.members(rows)
        limit = self.counters[TOP] + room.cumsum()
        self.counters[TOP] = limit[-1]
        start = limit - room
        table.start[rows], table.stop[rows], table.limit[rows] = start, start + count, limit
        position = spans(start, count)
        self.pool[position], self.position[members] = members, position
        return members

    def _place(self, rows: Array, count: Array, slots: Array) -> None:
        stop = self.table.stop[rows]
        position = spans(stop, count)
        self.pool[position], self.position[slots] = slots, position
        self.table.stop[rows] = stop + count
        self._note(slots)

    def _find_holes(self, rows: Array) -> None:
        """A trajectory is holed unless it has all steps from its first stored to its highest."""
        table, start = self.table, self.table.start[rows]
        table.holed[rows] = (
            table.last[rows] - self.step[self.pool[start]] >= table.stop[rows] - start
        )

    def _note(self, slots: Array) -> None:
        size, at = len(self.log), int(self.counters[LOGGED]) % len(self.log)
        if at + len(slots) <= size:
            self.log[at : at + len(slots)] = slots
        elif len(slots) <= size:
            self.log[at:], self.log[: at + len(slots) - size] = np.split(slots, [size - at])
        self.counters[LOGGED] += len(slots)

    @property
    def version(self) -> int:
        return int(self.counters[LOGGED])

    def disturbed(self, since: int | None) -> Array | None:
        """Slots written since that version, or beside a removal; ``None`` if too many to tell."""
        if since is None or self.version - since > len(self.log):
            return None
        return self.log[np.arange(since, self.version) % len(self.log)].astype(np.int64)

    def clear(self) -> None:
        self.table.clear()
        if len(self):
            self.generation += self.row >= 0
            self.row[:] = -1
        self.counters[[SIZE, TOP]] = 0
        self.counters[LOGGED] += len(self.log) + 1

    def share(self) -> None:
        self.table.share(self.capacity)
        self._share()

    def state(self) -> dict[str, Array]:
        """The labels alone: everything else is a function of them."""
        table, number = self.table.state()
        state = {name: getattr(self, name).copy() for name in _SLOT_LABELS}
        state["row"] = number[self.row]
        state["writes"] = self.counters[WRITES : WRITES + 1].copy()
        return state | {f"trajectory_{name}": column for name, column in table.items()}

    def restore(self, state: dict[str, Array]) -> None:
        self.clear()
        number = self.table.restore({k.removeprefix("trajectory_"): v for k, v in state.items()})
        for name in _SLOT_LABELS:
            getattr(self, name)[:] = number[state[name]] if name == "row" else state[name]
        slots = np.flatnonzero(self.row >= 0)
        self.counters[[SIZE, WRITES]] = len(slots), state["writes"][0]
        if len(slots):
            slots = slots[np.lexsort((self.step[slots], self.row[slots]))]
            rows, count = np.unique(self.row[slots], return_counts=True)
            self._append(rows, count, slots, whole=np.ones(len(rows), bool))
            self._find_holes(rows)
