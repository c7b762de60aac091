"""A wide tree over the slots, to draw them in proportion to their values.

A node is always recomputed from its children, so rounding never accumulates and a tree is a pure
function of its leaves.
"""

from typing import Any

import numpy as np

from .arrays import Array
from .compiled import Flags, FloatRows, Floats, Ints, inner, kernel, touch

_BITS = 4
_FAN = 1 << _BITS


@kernel
def _recompute(leaves: Floats | Flags, nodes: FloatRows, starts: Ints, slots: Ints) -> None:
    sums, minima = nodes[0], nodes[1]
    # A node's children lie in up to three cache lines. Ask for them early, so that misses overlap.
    for at in range(3 * min(len(slots), 512)):
        slot, child = slots[at // 3], at % 3 * (_FAN - 1) // 2
        touch(leaves, (slot & -_FAN) + child)
        touch(sums, (slot >> _BITS & -_FAN) + child)
        touch(minima, (slot >> _BITS & -_FAN) + child)
    for level in range(len(starts) - 1):
        previous = -1
        for slot in slots:
            node = slot >> (_BITS * (level + 1))
            if node == previous:
                continue
            total, least, previous = 0.0, np.inf, node
            if level:
                first = starts[level - 1] + node * _FAN
                for child in range(first, first + _FAN):
                    total, least = total + sums[child], min(least, minima[child])
            else:
                for leaf in leaves[node * _FAN : (node + 1) * _FAN]:
                    total, least = total + leaf, min(least, leaf if leaf > 0 else np.inf)
            sums[starts[level] + node], minima[starts[level] + node] = total, least


@inner
def _pick(children: Any, mass: float) -> tuple[int, float]:
    """The child in which this much mass ends, and how far into it. Never one that has none."""
    chosen = 0
    for child, value in enumerate(children):
        if value > 0:
            chosen = child
            if mass < value:
                break
            mass -= value
    return chosen, mass


@kernel
def _descend(leaves: Floats | Flags, sums: Floats, starts: Ints, mass: Floats, out: Ints) -> None:
    for level in range(len(starts) - 3, -2, -1):  # Level by level, so that cache misses overlap.
        for draw, node in enumerate(out):
            if level >= 0:
                first = starts[level] + node * _FAN
                child, mass[draw] = _pick(sums[first : first + _FAN], mass[draw])
            else:
                child, _ = _pick(leaves[node * _FAN : (node + 1) * _FAN], mass[draw])
            out[draw] = node * _FAN + child
            for below in range(out[draw] * _FAN, (out[draw] + 1) * _FAN + 1, _FAN // 2):
                if level > 0:
                    touch(sums, starts[level - 1] + below)
                elif level == 0:
                    touch(leaves, below)


class Tree:
    """One value for each slot, a float or a flag, with their sum and their least above 0."""

    def __init__(self, size: int, dtype: Any) -> None:
        self.leaves, widths = np.zeros(size, dtype), [0]
        while size > 1 or len(widths) == 1:
            size = -(-size // _FAN)
            widths.append(-(-size // _FAN) * _FAN)
        self._starts = np.cumsum(widths)  # of each level, from the leaves' parents to the root
        self._nodes = np.zeros((2, self._starts[-1]))
        self._nodes[1] = np.inf

    @property
    def total(self) -> float:
        return self._nodes.item(0, -_FAN)

    @property
    def least(self) -> float:
        return self._nodes.item(1, -_FAN)

    def set(self, slots: Array, values: Array) -> None:
        self.leaves[slots] = values
        _recompute(self.leaves, self._nodes, self._starts, slots)

    def draw(self, u: Array) -> Array:
        """A slot for each uniform number. The total must be above 0."""
        slots = np.zeros(len(u), np.int64)
        _descend(self.leaves, self._nodes[0], self._starts, u * self.total, slots)
        return slots
