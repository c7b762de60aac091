"""Questions to the layout: how far a run goes around a record, and what lies along it."""

from __future__ import annotations

import numpy as np

from ._arrays import Array, changes, spans
from ._layout import Layout


class Places:
    """Stored records, each with the number of steps that its run holds before and after it."""

    __slots__ = ("after", "before", "layout", "position", "row", "slot", "step")

    def __init__(self, layout: Layout, slots: Array) -> None:
        table = layout.table
        self.layout = layout
        self.slot = slots
        self.step = layout.step[slots]
        self.row = layout.row[slots].astype(np.int64)
        self.position = layout.position[slots].astype(np.int64)
        self.before = self.position - table.start[self.row]
        self.after = table.stop[self.row] - self.position - 1
        holed = table.holed[self.row].nonzero()[0]
        if len(holed):
            self.before[holed] = self._until_hole(holed, self.before[holed], -1)
            self.after[holed] = self._until_hole(holed, self.after[holed], 1)

    def _until_hole(self, which: Array, high: Array, direction: int) -> Array:
        """Bisect for the farthest record whose step is as far away as its place in the pool."""
        position, step, low = self.position[which], self.step[which], np.zeros_like(high)
        while (low < high).any():
            middle = (low + high + 1) >> 1
            found = self.layout.step[self.layout.pool[position + direction * middle]]
            joined = found == step + direction * middle
            low, high = np.where(joined, middle, low), np.where(joined, high, middle - 1)
        return low

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, which: Array | slice) -> Places:
        part = object.__new__(Places)
        part.layout, part.slot, part.step = self.layout, self.slot[which], self.step[which]
        part.row, part.position = self.row[which], self.position[which]
        part.before, part.after = self.before[which], self.after[which]
        return part

    def has_past(self, steps: int | Array) -> Array:
        """Whether the ``steps`` before each record are stored, as far as they ever existed."""
        return self.before >= np.minimum(self.step, steps)

    def leads(self, steps: int) -> Array:
        """Whether each record is the first of its run for which :meth:`has_past` holds."""
        return self.before == np.where(self.step == self.before, 0, steps)

    def at_tail(self) -> Array:
        """Whether each run goes up to the highest step that its trajectory has had."""
        return self.step + self.after == self.layout.table.last[self.row]

    def finishes(self) -> Array:
        """Whether each run holds the end of a finished trajectory."""
        return self.at_tail() & self.layout.table.finished[self.row]

    def along(self, offsets: Array | int) -> Array:
        """Slots ``offsets`` steps on (``[B]``, or ``[B, T]``). They must lie within the runs."""
        position = self.position[:, None] if getattr(offsets, "ndim", 0) == 2 else self.position
        return self.layout.pool.take(position + offsets).astype(np.int64)

    def clamp(self, offsets: Array) -> Array:
        """``[T]`` or ``[B, T]`` offsets, each moved to the nearest that lies within its run."""
        return np.minimum(np.maximum(offsets, -self.before[:, None]), self.after[:, None])

    def walk(self, direction: int, reach: int, *, across: bool) -> tuple[Array, Array]:
        """Slots 0 to ``reach`` steps away, -1 past the end; and where a missing step ended it.

        With ``across``, the walk goes on into the lane's neighbouring episodes.
        """
        layout, table = self.layout, self.layout.table
        line = np.full((len(self), reach + 1), -1)
        blocked = np.zeros(len(self), bool)
        at, who, filled = self, np.arange(len(self)), np.zeros(len(self), np.int64)
        while len(who):
            count = np.minimum((at.after if direction > 0 else at.before) + 1, reach + 1 - filled)
            position = direction * spans(direction * at.position, count)
            line.reshape(-1)[spans(who * (reach + 1) + filled, count)] = layout.pool[position]
            filled = filled + count
            edge = at.at_tail() if direction > 0 else at.step == at.before
            blocked[who] = (filled <= reach) & ~edge
            if not across:
                break
            rows = (table.following if direction > 0 else table.previous)[at.row]
            on = (filled <= reach) & edge & (table.stop[rows] > table.start[rows])
            who, filled, rows = who[on], filled[on], rows[on]
            slots = layout.pool[table.start[rows] if direction > 0 else table.stop[rows] - 1]
            joins = layout.step[slots] == (0 if direction > 0 else table.last[rows])
            blocked[who] = ~joins
            at, who, filled = Places(layout, slots[joins]), who[joins], filled[joins]
        return line, blocked


def runs(layout: Layout) -> Places:
    """The first record of every run. This reads all slots."""
    everyone = Places(layout, np.flatnonzero(layout.row >= 0))
    return everyone[everyone.before == 0]


def surroundings(layout: Layout, slots: Array, back: int, ahead: int, *, across: bool) -> Array:
    """These slots, those within reach of them, and the first of each trajectory among them."""
    table = layout.table
    position = np.sort(layout.position[slots]).astype(np.int64)
    rows = layout.row[layout.pool[position]].astype(np.int64)
    first = changes(rows)
    first[1:] |= position[1:] - position[:-1] > back + ahead + 1
    rows, low, high = rows[first], position[first] - back, position[np.append(first[1:], True)]
    high = high + ahead + 1
    start, stop = table.start[rows], table.stop[rows]
    begin = np.maximum(low, start)
    found = [start, spans(begin, np.minimum(high, stop) - begin)]
    for links, left in ((table.previous, start - low), (table.following, high - stop)):
        near = rows
        while across and len(near):
            near = links[near]
            size = table.stop[near] - table.start[near]
            on = (left > 0) & (size > 0)
            near, count = near[on], np.minimum(left, size)[on]
            begin = table.start[near] if links is table.following else table.stop[near] - count
            found.append(spans(begin, count))
            left = left[on] - count
    return layout.pool[np.concatenate(found)].astype(np.int64)
