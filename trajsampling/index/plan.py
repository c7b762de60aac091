"""A batch before any of it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array
from .compiled import FlagRows, Flags, Ints, kernel
from .labels import NO_INTS

if TYPE_CHECKING:
    from .steps import Steps


@kernel
def _edges(
    valid: Flags, windows: int, sizes: Ints, flat: bool, burn_in: int, ahead: int, out: FlagRows
) -> None:
    """Where each window opens and closes, and its masks."""
    begin = 0
    for number in range(windows):
        size = sizes[number] if len(sizes) else len(valid) // windows
        window, first, last = valid[begin : begin + size], 0, size - 1
        while first < last and not window[first]:
            first += 1
        while last > first and not window[last]:
            last -= 1
        first = first if flat or first else -1
        last = last if flat or last < size - 1 else size
        end = begin + size
        out[0, begin : begin + first + 1] = out[1, begin + last : end] = True
        for row, low, high in (
            (2, 0, burn_in),
            (3, burn_in, size - ahead),
            (4, size - ahead, size),
        ):
            for column in range(max(low, 0), min(high, size)):
                out[row, begin + column] = window[column]
        begin += size


@dataclass(slots=True)
class Plan:
    """Which record goes where in a batch. :meth:`Steps.window` and :meth:`Steps.span` make one."""

    anchors: Steps
    """One for each window."""
    steps: Steps
    """The record at each position, in the shape of the batch."""
    valid: Array | None = None
    """False at padding. It becomes ``validity_mask``."""
    sizes: Array | None = None
    """The length of each window, where they differ."""
    entries: dict[Any, Any] = field(default_factory=dict)
    """Arrays or tensors to add to the batch, by key. Their shapes start with the batch's."""
    opens: Array | None = None
    """Where a recurrent state must restart."""
    closes: Array | None = None
    """The positions that nothing follows."""
    masks: Array | None = None
    """The burn-in, learning, bootstrap and collector masks, along a first dimension."""
    across_resets: bool = False
    """Whether a window may hold several episodes."""
    as_slices: bool = False
    """Whether flags follow TorchRL's ``SliceSampler``, which marks a terminal step truncated."""

    def fenced(self, *, burn_in: int = 0, bootstrap: int = 0, flat: bool = False) -> Plan:
        """This plan with the masks and flags of a :class:`Sequence`.

        The learning region lies between the first ``burn_in`` columns and the last ``bootstrap``.
        With ``flat``, the windows are concatenated, and the two ends of each are fenced.
        """
        steps, sizes = self.steps, self.sizes
        valid = np.ones(steps.shape, bool) if self.valid is None else self.valid
        if sizes is not None and (sizes.min() < 0 or sizes.sum() != valid.size):
            raise ValueError("The plan's sizes do not add up to its steps. Use Steps.span.")
        windows = len(self.anchors if sizes is None else sizes)
        flat, out = flat or valid.ndim == 1, np.zeros((6, valid.size), bool)
        _edges(
            valid.ravel(),
            windows,
            NO_INTS if sizes is None else sizes,
            flat,
            burn_in,
            bootstrap,
            out,
        )
        out[5] = out[3]
        if self.across_resets:  # Also at a reset that dilation skips, or no done flag marks.
            opens, closes = out[:2].reshape(2, *steps.shape)
            resets = np.diff(steps.trajectory) != 0
            opens |= steps.step == 0
            opens[..., 1:] |= resets
            closes[..., :-1] |= resets
        entries = self.entries
        if flat and valid.ndim > 1:
            entries = {k: v.reshape(valid.size, *v.shape[valid.ndim :]) for k, v in entries.items()}
            steps, valid = steps.reshape(-1), valid.ravel()
        out = out.reshape(6, *valid.shape)
        marks = out[0], out[1], out[2:]
        return Plan(self.anchors, steps, valid, self.sizes, entries, *marks, self.across_resets)

    def spread(self, values: Any) -> Any:
        """One value for each anchor, repeated over its window."""
        shape, sizes = self.steps.slot.shape, self.sizes
        times: Any = math.prod(shape) // len(values) if sizes is None else sizes
        if type(values) is np.ndarray:
            return values.repeat(times, 0).reshape(shape + values.shape[1:])
        if sizes is not None:
            return values[np.arange(len(values)).repeat(sizes)]
        return values.repeat_interleave(times, 0).reshape(shape + values.shape[1:])
