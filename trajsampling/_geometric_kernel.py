"""The geometric draw: its tables, their upkeep, and one kernel for NumPy and torch.

A run with ``n`` steps that have their history offers ``max(n - k, 0)`` anchors for offset ``k``.
``n`` is kept at the slot of the run's first record, under a tree that has a row of sums for each
``k``. All shapes are fixed by the capacity, so a compiled kernel is never compiled again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from ._arrays import Array, distinct
from ._layout import COMPACTIONS, Layout
from ._places import Places
from ._tree import FAN, geometric, level_sizes, pick, pick_many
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
    """Slots ``[B, T]``, their validity, anchors ``[B]`` and the offset ``[1]``.

    ``u`` is ``[len(sums) + 3, B]`` uniform numbers, ``columns`` the window's offsets from the
    anchor, and ``need`` the steps of history that an anchor must have.
    """
    k = geometric(xp, u[0, :1], ratio, tables.most)
    node = pick_many(xp, rows(xp, tables.sums[-1], k)[0], u[1])
    for depth in range(len(tables.sums) - 1):
        level = tables.sums[-2 - depth]
        children = rows(xp, level.reshape(-1, FAN), k * (level.shape[1] // FAN) + node)
        node = node * FAN + pick(xp, children, u[2 + depth])
    offered = xp.maximum(rows(xp, tables.offered, node), k) - k
    head = node * offered.shape[1] + pick(xp, offered, u[-2])
    count = tables.offered.take(head) - k
    before = xp.asarray(u[-1] * count, dtype=xp.int64) + need * (tables.step[head] > 0)
    anchor = tables.position[head] + before
    inside = xp.maximum(xp.minimum(columns, k), -before[:, None])
    slots = xp.asarray(tables.pool.take(anchor[:, None] + inside), dtype=xp.int64)
    return slots, inside == columns, xp.asarray(tables.pool[anchor], dtype=xp.int64), k


def rows(xp: Any, table: Any, which: Any) -> Any:
    return table.take(which, 0) if xp is np else table.index_select(0, which)


class Counts:
    """Keeps the tables current on the host and, once asked for, on a device."""

    def __init__(self, layout: Layout, need: int, max_future: int) -> None:
        self.layout, self.need = layout, need
        self.rows = min(max_future, layout.capacity - 1) + 1
        width = max(
            FAN, self.rows // 2
        )  # Wider blocks for more rows keep the memory per slot level.
        blocks = -(-layout.capacity // width)
        sums = tuple(np.zeros((self.rows, nodes), np.int32) for nodes in level_sizes(blocks))
        offered = np.zeros((blocks, width), np.int32)
        self.host = Tables(
            offered, sums, np.full(1, -1.0), layout.position, layout.step, layout.pool
        )
        self.device: Tables | None = None
        self._version: int | None = None
        self._compactions = 0

    def refresh(self) -> None:
        layout, host = self.layout, self.host
        if self._version == layout.version:
            return
        slots = layout.disturbed(self._version)
        self._version = layout.version
        offered, width = host.offered.reshape(-1), host.offered.shape[1]
        at = Places(layout, np.arange(len(layout)) if slots is None else slots)
        heads = at.along(-at.before)
        offered[slice(None) if slots is None else slots] = 0
        offered[heads] = np.maximum(at.before + at.after + 1 - self.need * (at.step > at.before), 0)
        if slots is None:
            touched = [np.arange(len(host.offered))]
        else:
            touched = [distinct(np.concatenate([slots, heads]) // width)]
        host.sums[0][:, touched[0]] = self._block_sums(host.offered[touched[0]]).T
        for child, parent in zip(host.sums, host.sums[1:], strict=False):
            touched.append(distinct(touched[-1] // FAN))
            parent[:, touched[-1]] = child.reshape(self.rows, -1, FAN)[:, touched[-1]].sum(2)
        host.most[0] = np.count_nonzero(host.sums[-1].any(1)) - 1

        if slots is None or self._compactions != layout.counters[COMPACTIONS]:
            self.device, self._compactions = None, int(layout.counters[COMPACTIONS])
        elif self.device is not None:
            self._send(self.device, slots, touched)

    def _block_sums(self, blocks: Array) -> Array:
        """``max(blocks - k, 0).sum(1)`` for every ``k``, by way of a histogram."""
        bins = np.minimum(blocks, self.rows - 1) + self.rows * np.arange(len(blocks))[:, None]
        counts = np.bincount(bins.reshape(-1), minlength=self.rows * len(blocks))
        above = blocks.shape[1] - counts.reshape(-1, self.rows).cumsum(1)
        return blocks.sum(1)[:, None] - above.cumsum(1) + above

    def on(self, device: torch.device) -> Tables:
        if self.device is None or self.device.pool.device != device:
            offered, sums, *rest = self.host
            copy = lambda array: upload(array.copy(), device)  # noqa: E731
            self.device = Tables(copy(offered), tuple(map(copy, sums)), *map(copy, rest))
        return self.device

    def _send(self, there: Tables, slots: Array, touched: list[Array]) -> None:
        """Copy just what has changed."""
        host, device = self.host, there.pool.device
        pairs = [(there.offered, host.offered, touched[0]), (there.most, host.most, np.arange(1))]
        pairs += [(there.position, host.position, slots), (there.step, host.step, slots)]
        pairs += [(there.pool, host.pool, host.position[slots])]
        pairs += [
            (t.T, h.T, nodes) for t, h, nodes in zip(there.sums, host.sums, touched, strict=True)
        ]
        for target, source, where in pairs:
            target[upload(where, device)] = upload(source[where], device)
