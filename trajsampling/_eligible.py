"""The anchors that a unit admits, kept up to date at the cost of the writes."""

from __future__ import annotations

import numpy as np

from ._arrays import Array
from ._places import Places, runs, surroundings
from ._records import Records
from ._tree import Tree
from ._units import SampleUnit


def no_anchor(records: Records, who: object, needs: str) -> RuntimeError:
    if not len(records.layout):
        return RuntimeError("The buffer is empty. Call extend() first, or wait for can_sample().")
    return RuntimeError(
        f"No anchor is eligible: {type(who).__name__.lstrip('_')} needs {needs}, and the "
        f"longest run has {runs(records.layout).after.max() + 1} steps. Write more and wait for "
        "can_sample(), or ask for a shorter window."
    )


class Eligible:
    """Draws depend only on the labels and the random numbers, not on how the index came about."""

    def __init__(self, records: Records, unit: SampleUnit) -> None:
        self.records, self.layout, self.unit = records, records.layout, unit
        self._tree: Tree | None = None
        self._version: int | None = None

    def test(self, slots: Array) -> Array:
        chunk = min(2**16, max(1, 2**23 // (sum(self.unit._reach()) + 1)))
        if len(slots) <= chunk:
            return self.unit._admits(Places(self.layout, slots), self.records.history)
        return np.concatenate(
            [self.test(slots[i : i + chunk]) for i in range(0, len(slots), chunk)]
        )

    def changes(self, since: int | None) -> tuple[Array | None, Array]:
        """Slots whose eligibility may have changed (``None``: all), and their eligibility now."""
        slots = self.layout.disturbed(since)
        if slots is None:
            return None, self.test(np.arange(len(self.layout)))
        history, future = self.unit._reach()
        ahead = history + self.records.history + 1
        slots = surroundings(self.layout, slots, future + 1, ahead, across=self.unit._across)
        return slots, self.test(slots)

    def _current(self) -> Tree:
        self._tree = self._tree or Tree(self.layout.capacity, bool)
        if self._version != self.layout.version:
            slots, admitted = self.changes(self._version)
            self._tree.reset(admitted) if slots is None else self._tree.set(slots, admitted)
            self._version = self.layout.version
        return self._tree

    def all(self) -> Array:
        return np.flatnonzero(self._current().leaves)

    def at_least(self, count: int) -> bool:
        size = len(self.layout)
        probe = np.arange(0, size, max(1, size // (2 * count + 30)))
        return bool(self.test(probe).sum() >= count or self._current().root() >= count)

    def none(self) -> RuntimeError:
        return no_anchor(self.records, self.unit, self.unit._needs(self.records.history))

    def draw(self, count: int) -> Places:
        """Uniformly: by rejection, which needs no upkeep, or else through the tree."""
        slots = (self.records.uniform(count + count // 2 + 8) * len(self.layout)).astype(np.int64)
        at = Places(self.layout, slots)
        kept = self.unit._admits(at, self.records.history).nonzero()[0]
        if len(kept) >= count:
            return at[slice(count) if kept[count - 1] < count else kept[:count]]
        tree = self._current()
        if not tree.root():
            raise self.none()
        u = self.records.uniform(len(tree.levels) * (count - len(kept)))
        rest = tree.draw(u.reshape(len(tree.levels), -1))
        return Places(self.layout, np.concatenate([slots[kept], rest]))
