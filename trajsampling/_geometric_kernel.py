"""The geometric draw: its tables, their upkeep, and one kernel for NumPy and torch.

A run with ``n`` steps that have their history offers ``max(n - k, 0)`` anchors for offset ``k``.
``n`` is kept at the slot of the run's first record, under a tree that has a row of sums for each
``k``. All shapes are fixed by the capacity, so a compiled kernel is never compiled again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ._arrays import Array, distinct, spans
from ._layout import COMPACTIONS, Layout
from ._places import Places, runs
from ._tree import FAN, geometric, level_sizes
from ._values import upload


class Tables(NamedTuple):
    """What the kernel reads: all NumPy arrays, or all tensors on one device."""

    offered: Any  # [blocks, width]: n at each run's first slot, else 0
    sums: tuple[Any, ...]  # each [offsets, nodes], from the blocks upwards
    most: Any  # [1]: the largest offset that some anchor allows
    position: Any
    step: Any
    pool: Any


def kernel(
    xp: Any, tables: Tables, u: Any, columns: Any, ratio: float, need: int
) -> tuple[Any, ...]:
    """Slots ``[B, T]``, their validity, and the offset ``[1]``.

    ``u`` is ``1 + B`` uniform numbers, ``columns`` the window's offsets from the anchor, and
    ``need`` the steps of history that an anchor must have.
    """
    k = geometric(xp, u[:1], ratio, tables.most)
    total = rows(xp, tables.sums[-1], k)[0].cumsum(0)
    node, rank = locate(xp, total, xp.asarray(u[1:] * total[-1:], dtype=xp.int64))
    for level in tables.sums[-2::-1]:
        children = rows(xp, level.reshape(-1, FAN), k * (level.shape[1] // FAN) + node)
        node, rank = descend(xp, children, node, rank)
    head, rank = descend(xp, xp.maximum(rows(xp, tables.offered, node), k) - k, node, rank)
    before = rank - 1 + need * (tables.step[head] > 0)
    inside = xp.maximum(xp.minimum(columns, k), -before[:, None])
    slots = tables.pool.take((tables.position[head] + before)[:, None] + inside)
    return xp.asarray(slots, dtype=xp.int64), inside == columns, k


def locate(xp: Any, total: Any, number: Any) -> tuple[Any, Any]:
    """Given running counts: who holds each numbered anchor, and its rank from that one's last."""
    holder = xp.searchsorted(total, number, side="right")
    return holder, total[holder] - number


def descend(xp: Any, children: Any, node: Any, rank: Any) -> tuple[Any, Any]:
    """From each node and a rank in it to a child and a rank in that, by the children's counts."""
    width, total = children.shape[1], children.reshape(-1).cumsum(0)
    child, rank = locate(xp, total, total[width - 1 :: width] - rank)
    return node * width + child % width, rank


def rows(xp: Any, table: Any, which: Any) -> Any:
    return table.take(which, 0) if xp is np else table.index_select(0, which)


class Counts:
    """Keeps the tables current on the host and, once asked for, on a device."""

    def __init__(self, layout: Layout, need: int, max_future: int) -> None:
        self.layout, self.need = layout, need
        self.rows = min(max_future, layout.capacity - 1) + 1
        # Wider blocks for more rows keep the memory per slot level.
        width = max(FAN, self.rows // 2)
        blocks = -(-layout.capacity // width)
        sums = tuple(np.zeros((self.rows, nodes), np.int32) for nodes in level_sizes(blocks))
        offered = np.zeros((blocks, width), np.int32)
        self.host = Tables(
            offered, sums, np.full(1, -1.0), layout.position, layout.step, layout.pool
        )
        self.device: Tables | None = None
        self._totals = np.zeros(self.rows, np.int32)
        self._version: int | None = None
        self._compactions = 0

    def refresh(self) -> None:
        layout, host = self.layout, self.host
        if self._version == layout.version:
            return
        slots = layout.disturbed(self._version)
        self._version = layout.version
        offered = host.offered.reshape(-1)
        if slots is None:
            at, former = runs(layout), offered.nonzero()[0]
        else:
            at, former = Places(layout, slots), slots[offered[slots] > 0]
        heads = at.along(-at.before)
        changed = distinct(np.concatenate([former, heads]))
        old = offered[changed]
        offered[former] = 0
        offered[heads] = np.maximum(at.before + at.after + 1 - self.need * (at.step > at.before), 0)
        cells = self._add(changed, old, offered[changed])

        if slots is None or self._compactions != layout.counters[COMPACTIONS]:
            self.device, self._compactions = None, int(layout.counters[COMPACTIONS])
        elif self.device is not None:
            self._send(self.device, slots, [changed, *cells])

    def _add(self, heads: Array, old: Array, new: Array) -> list[Array]:
        """Carry changes of ``n`` up the tree, and return each level's changed cells."""
        reach = np.minimum(np.maximum(old, new), self.rows)  # Larger offsets get nothing.
        k, cells = spans(np.zeros(len(reach), np.int64), reach), []
        gain = (np.maximum(new.repeat(reach), k) - np.maximum(old.repeat(reach), k)).astype(
            np.int32
        )
        nodes = heads // self.host.offered.shape[1]
        for level in self.host.sums:
            cells.append(k * level.shape[1] + nodes.repeat(reach))
            np.add.at(level.reshape(-1), cells[-1], gain)
            nodes = nodes // FAN
        np.add.at(self._totals, k, gain)
        self.host.most[0] = np.count_nonzero(self._totals) - 1
        return cells

    def on(self, device: torch.device) -> Tables:
        if self.device is None or self.device.pool.device != device:
            offered, sums, *rest = self.host
            copy = lambda array: upload(array.copy(), device)  # noqa: E731
            self.device = Tables(copy(offered), tuple(map(copy, sums)), *map(copy, rest))
        return self.device

    def _send(self, there: Tables, slots: Array, cells: list[Array]) -> None:
        """Copy just what has changed."""
        host, device = self.host, there.pool.device
        pairs = [
            *zip((there.offered, *there.sums), (host.offered, *host.sums), cells, strict=True),
            (there.most, host.most, np.arange(1)),
            (there.position, host.position, slots),
            (there.step, host.step, slots),
            (there.pool, host.pool, host.position[slots]),
        ]
        for target, source, where in pairs:
            target.view(-1)[upload(where, device)] = upload(source.take(where), device)
