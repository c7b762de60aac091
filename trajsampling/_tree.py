"""Wide trees over the slots, and the two laws that samplers draw from.

A node is always recomputed from its children, so rounding never accumulates and a tree is a pure
function of its leaves.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ._arrays import Array, distinct

FAN = 32
TOP = 1024


def level_sizes(size: int) -> list[int]:
    """Widths of the levels from ``size`` nodes upwards, each padded to whole parents."""
    if size <= TOP:
        return [size]
    parents = -(-size // FAN)
    return [parents * FAN, *level_sizes(parents)]


def pick(weights: Array, u: Array) -> Array:
    """One column of each row, with probability proportional to its weight; never a zero."""
    total = weights.astype(np.float64, copy=False).cumsum(-1)
    return (total > u[:, None] * total[:, -1:]).argmax(-1)


def pick_many(weights: Array, u: Array) -> Array:
    """Like :func:`pick`, with one row of weights for all draws."""
    total = weights.astype(np.float64, copy=False).cumsum()
    return total.searchsorted(u * total[-1], side="right")


def geometric(xp: Any, u: Any, ratio: float, most: Any) -> Any:
    """Invert the CDF of P(k) ~ ``ratio ** k`` on ``0 .. most`` (a float array) at ``u``.

    ``xp`` is NumPy or torch, whichever the arrays belong to.
    """
    if ratio == 1:
        k = u * (most + 1)
    else:
        log = math.log(ratio) if ratio else -math.inf
        k = xp.log1p(u * xp.expm1((most + 1) * log)) / log
    return xp.asarray(xp.minimum(k, most), dtype=xp.int64)


class Tree:
    """Sums (or minima) of one value per slot, with batched logarithmic updates and draws."""

    def __init__(self, size: int, dtype: Any, *, reduce: np.ufunc = np.add, blank: float = 0):
        self._reduce, self._blank = reduce, blank
        inner = np.float64 if dtype == np.float64 else np.int64
        sizes = level_sizes(size)
        self.levels = [np.full(n, blank, inner if i else dtype) for i, n in enumerate(sizes)]
        self.leaves = self.levels[0]

    def root(self) -> Any:
        return self._reduce.reduce(self.levels[-1])

    def reset(self, values: Array) -> None:
        self.leaves[: len(values)], self.leaves[len(values) :] = values, self._blank
        for child, parent in zip(self.levels, self.levels[1:], strict=False):
            parent[: len(child) // FAN] = self._reduce.reduce(child.reshape(-1, FAN), 1)

    def set(self, nodes: Array, values: Array) -> None:
        self.leaves[nodes] = values
        for child, parent in zip(self.levels, self.levels[1:], strict=False):
            nodes = distinct(nodes // FAN) if len(nodes) > 64 else nodes // FAN
            parent[nodes] = self._reduce.reduce(child.reshape(-1, FAN).take(nodes, 0), 1)

    def draw(self, u: Array) -> Array:
        """Slots in proportion to their values, from one row of uniform numbers per level."""
        node = pick_many(self.levels[-1], u[0])
        for level, row in zip(self.levels[-2::-1], u[1:], strict=True):
            node = node * FAN + pick(level.reshape(-1, FAN).take(node, 0), row)
        return node
