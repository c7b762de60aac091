"""NumPy building blocks of the index."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Array = npt.NDArray[Any]

some = np.count_nonzero
"""``some(flags)`` is ``flags.any()`` at a fifth of the cost, which shows on small writes."""


def spans(start: Array, count: Array) -> Array:
    """Concatenate the ranges ``start[i] .. start[i] + count[i] - 1``."""
    if len(count) == some(count == 1):
        return start.astype(np.int64)
    shift = (start + count - count.cumsum()).repeat(count)
    shift += np.arange(len(shift))
    return shift


def changes(*columns: Array) -> Array:
    """Flag the first row, and each row that differs from the one before in any column."""
    flags = np.empty(len(columns[0]), dtype=bool)
    flags[:1] = True
    np.not_equal(columns[0][1:], columns[0][:-1], out=flags[1:])
    for column in columns[1:]:
        flags[1:] |= column[1:] != column[:-1]
    return flags


def lengths(starts: Array, total: int) -> Array:
    """Sizes of the pieces of a sequence of ``total`` items that is cut at ``starts``."""
    sizes = np.empty_like(starts)
    sizes[:-1] = starts[1:]
    sizes[-1:] = total
    return sizes - starts


def distinct(values: Array) -> Array:
    """Sorted unique values; several times as fast as ``np.unique`` on small arrays."""
    values = np.sort(values)
    return values[changes(values)]


class Shareable:
    """An object whose array attributes can move to memory that child processes see.

    After :meth:`_share` the arrays must be changed in place, never replaced.
    """

    _shared: dict[str, torch.Tensor] | None = None

    def _share(self) -> None:
        if self._shared is None:
            arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
            self._shared = {k: torch.from_numpy(v).share_memory_() for k, v in arrays.items()}
            self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in (self._shared or ())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update({k: v.numpy() for k, v in (self._shared or {}).items()})
