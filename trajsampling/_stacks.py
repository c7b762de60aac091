"""Rebuilding frame stacks from the stored frames."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from ._arrays import Array
from ._columns import Columns, Entries, under
from ._frames import FrameStack
from ._places import Places
from ._spares import Spares
from ._values import as_tensor, upload


class Stacks:
    """Works on NumPy arrays or on tensors, whichever the gather gives."""

    def __init__(self, frames: FrameStack, columns: Columns) -> None:
        self.frames, self.columns = frames, columns
        self.offsets = np.arange(1 - frames.N, 1)
        # The entries that are not read as stored: their frames' key, whether next, whether stacked.
        self.keys: dict[NestedKey, tuple[NestedKey, bool, bool]] = {}
        for key, out in zip(frames.in_keys, frames.out_keys, strict=True):
            if not frames.store_next:
                self.keys[under("next", key)] = key, True, False
            if not frames.store_next or under("next", key) in columns.leaves:
                self.keys[under("next", out)] = key, True, True
            self.keys[out] = key, False, True
        self.sample_keys = list(dict.fromkeys([*columns.keys, *self.keys]))

    def gather(
        self, names: list[NestedKey], at: Places, shape: tuple[int, ...], spares: Spares | None
    ) -> Entries:
        inside = at.clamp(self.offsets)
        entries: Entries = {}
        pasts: Entries = {}
        for name in names:
            key, is_next, stacked = self.keys[name]
            if stacked and key not in pasts:
                past = self.columns.gather([key], at.along(inside))[key]
                pasts[key] = self._pad(self._convert(past), inside)
            if not is_next:
                entries[name] = self._join(pasts[key], shape)
                continue
            if spares:
                newest = spares.gather(self.columns, key, at)
            else:
                (newest,) = self.columns.gather([under("next", key)], at.slot).values()
            if stacked:
                xp: Any = np if isinstance(pasts[key], np.ndarray) else torch
                stack = xp.concatenate([pasts[key][:, 1:], self._convert(newest[:, None])], 1)
                entries[name] = self._join(stack, shape)
            else:
                entries[name] = newest.reshape(*shape, *newest.shape[1:])
        return entries

    def _convert(self, frames: Any) -> Any:
        return self.frames._convert(as_tensor(frames)) if self.frames.transform else frames

    def _pad(self, frames: Any, inside: Array) -> Any:
        if self.frames.padding == "same":
            return frames
        absent = inside != self.offsets
        if isinstance(frames, np.ndarray):
            frames[absent] = self.frames.padding_value
            return frames
        mask = upload(absent.reshape(absent.shape + (1,) * (frames.ndim - 2)), frames.device)
        return frames.masked_fill(mask, self.frames.padding_value)

    def _join(self, frames: Any, shape: tuple[int, ...]) -> Any:
        """Concatenate ``[n, N, ...]`` frames along ``dim``, and give the batch this shape."""
        frame, dim = list(frames.shape[2:]), self.frames.dim
        frame[dim] *= self.frames.N
        if len(frame) > -dim:
            frames = as_tensor(frames).movedim(1, dim - 1)
        return frames.reshape(*shape, *frame)
