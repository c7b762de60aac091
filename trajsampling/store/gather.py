"""The gather on the CPU: one compiled call that copies the rows of all columns."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from ..index.arrays import Array
from ..index.compiled import LINE, IntRows, Ints, inner, kernel, memcpy, prefetch
from ..index.state import OUTSIDE

_LEAD = 8  # stretches to ask for before they are copied, so that cache misses overlap
_MOST = 2048  # Beyond so many bytes of a stretch, the processor asks by itself.
_WIDE, _LARGE = 2**10, 2**21  # bytes of a row, and of all, from which torch's threads pay


@inner
def _copy_each(slots: Ints, source: int, target: int, width: int) -> None:
    for at, slot in enumerate(slots):
        prefetch(source + slots[min(at + 32, len(slots) - 1)] * width)
        memcpy(target + at * width, source + slot * width, width)


@inner
def _ask(address: int, size: int) -> None:
    address, end = address & -LINE, address + min(size, _MOST)
    while address < end:
        prefetch(address)
        address += LINE


@inner
def _copy_each_wide(slots: Ints, source: int, target: int, width: int) -> None:
    for soon in range(len(slots) + 2 * _LEAD):
        if soon < len(slots):
            _ask(source + slots[soon] * width, width)
        at = soon - 2 * _LEAD
        if at >= 0:
            memcpy(target + at * width, source + slots[at] * width, width)


@inner
def _repeat(address: int, filled: int, size: int) -> None:
    while filled < size:
        memcpy(address + filled, address, min(filled, size - filled))
        filled *= 2


@kernel
def copy_rows(
    slots: Ints, capacity: int, columns: IntRows, targets: Ints, scratch: IntRows
) -> None:
    """``columns`` has each one's address and row width. ``targets`` is used up; 0 is no target.

    A stretch is consecutive slots, which are copied at once, and then any repeats of the last.
    """
    starts, distinct, stretches = scratch[0], scratch[1], 0
    for at, slot in enumerate(slots):
        if not 0 <= slot < capacity:
            raise IndexError(OUTSIDE)
        if at and slot == slots[at - 1]:
            continue
        if (
            at
            and slot == slots[at - 1] + 1
            and starts[stretches - 1] + distinct[stretches - 1] == at
        ):
            distinct[stretches - 1] += 1
        else:
            starts[stretches], distinct[stretches] = at, 1
            stretches += 1
    starts[stretches] = len(slots)

    for column, target in enumerate(targets):  # Alone, an item of a constant width is one move.
        source, width = columns[column, 0], columns[column, 1]
        if target and 2 * stretches > len(slots) and width <= 4 * LINE:
            if width == 1:
                _copy_each(slots, source, target, 1)
            elif width == 4:
                _copy_each(slots, source, target, 4)
            elif width == 8:
                _copy_each(slots, source, target, 8)
            else:
                _copy_each_wide(slots, source, target, width)
            targets[column] = 0

    for stretch in range(-_LEAD, stretches):
        for column, target in enumerate(targets):
            source, width, soon = columns[column, 0], columns[column, 1], stretch + _LEAD
            if target and soon < stretches:
                _ask(source + slots[starts[soon]] * width, distinct[soon] * width)
            if target and stretch >= 0:
                at, count = starts[stretch], distinct[stretch]
                memcpy(target + at * width, source + slots[at] * width, count * width)
                last = at + count - 1
                _repeat(target + last * width, width, (starts[stretch + 1] - last) * width)


@inner
def _either(which: Ints, rows: Ints, other_rows: Ints, columns: IntRows, at: int) -> int:
    if which[at]:
        return columns[1, 0] + other_rows[at] * columns[0, 1]
    return columns[0, 0] + rows[at] * columns[0, 1]


@kernel
def copy_either(which: Ints, rows: Ints, other_rows: Ints, columns: IntRows, targets: Ints) -> None:
    """Each record from the first column where ``which`` is 0, and otherwise from the second.

    The caller must know that the rows exist.
    """
    width, lead = columns[0, 1], 2 * _LEAD
    for soon in range(len(which) + lead):
        if soon < len(which):
            _ask(_either(which, rows, other_rows, columns, soon), width)
        if soon >= lead:
            source = _either(which, rows, other_rows, columns, soon - lead)
            memcpy(targets[0] + (soon - lead) * width, source, width)


@kernel
def copy_whole(sources: Ints, sizes: Ints, targets: Ints) -> None:
    """Copy so many bytes from each address to the other."""
    for number, target in enumerate(targets):
        memcpy(target, sources[number], sizes[number])


def addresses(views: Iterable[Array]) -> Array:
    """Each column's address, and the bytes of one of its rows."""
    return np.array([(view.ctypes.data, view[:1].nbytes) for view in views], np.int64)


def threads_pay(view: Array, rows: int) -> bool:
    """Whether so many rows of this column are copied faster by :func:`on_threads`."""
    return view[:1].nbytes >= _WIDE and view[:1].nbytes * rows >= _LARGE


def on_threads(view: Array, slots: Array) -> Callable[[torch.Tensor], Any]:
    """A function that fills a tensor with the rows that ``slots`` names at the time of its call."""
    column = torch.from_numpy(view.reshape(len(view), -1).view(np.uint8))
    index, count = torch.from_numpy(slots), len(slots)
    return lambda out: torch.index_select(
        column, 0, index, out=out.view(count, -1).view(torch.uint8)
    )


def ask_for_huge_pages(columns: Iterable[Array]) -> None:
    """Random reads then miss the TLB less. NumPy does the same for its own large arrays."""
    for column in columns:
        if sys.platform == "linux" and column.nbytes >= 2**22:
            start = ctypes.c_void_p(column.ctypes.data & -mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(column.nbytes), mmap.MADV_HUGEPAGE)


class Gather:
    """Reads C-contiguous columns of one length. Each result is a tensor with its own memory."""

    def __init__(self, views: dict[NestedKey, Array]) -> None:
        self.views = views
        self._capacity = min(map(len, views.values()), default=0)
        self._rows = [(view.shape[1:], view.dtype) for view in views.values()]
        self._columns = addresses(views.values())
        self._wide = {n: view for n, view in enumerate(views.values()) if threads_pay(view, _LARGE)}

    def __call__(self, slots: Array) -> dict[NestedKey, torch.Tensor]:
        shape, slots = slots.shape, slots.ravel()
        out = [torch.from_numpy(np.empty(shape + row, dtype)) for row, dtype in self._rows]
        targets = np.fromiter(map(torch.Tensor.data_ptr, out), np.int64, len(out))
        large = [number for number, view in self._wide.items() if threads_pay(view, len(slots))]
        for number in large:
            targets[number] = 0  # The loop leaves it out.
        scratch = np.empty((2, len(slots) + 1), np.int64)
        copy_rows(slots, self._capacity, self._columns, targets, scratch)
        for number in large:
            on_threads(self._wide[number], slots)(out[number])
        return dict(zip(self.views, out, strict=True))
