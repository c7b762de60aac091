"""Rebuilding frame stacks from the stored frames."""

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey

from ..index.arrays import Array
from ..index.compiled import LINE, Flags, Int32s, IntRows, Ints, inner, kernel, memcpy, prefetch
from ..index.labels import NO_FLAGS
from ..index.state import OUTSIDE
from ..index.steps import Steps
from .entries import Entries, in_numpy, under
from .records import Records
from .values import upload

_FRAMES, _NEXTS, _PADDING, _KEPT = range(4)


class Sources(NamedTuple):
    """Where the frames of one key lie. An array that is not needed is empty."""

    columns: IntRows  # the address and length of the frames, next frames, padding and kept frames
    width: int  # the bytes of one frame
    places: Int32s  # with store_next=False: each slot's place among the kept next frames


@inner
def _frame(sources: Sources, past: IntRows, valid: Flags, following: Ints, number: int) -> int:
    """A frame's address. ``number`` counts each record's stack, and then its next frame."""
    depth = past.shape[1]
    record, at = divmod(number, depth + 1)
    column, row = _NEXTS, following[record]
    if at < depth:
        padded = len(valid) and not valid[record * depth + at]
        column, row = (_PADDING, 0) if padded else (_FRAMES, past[record, at])
    elif len(sources.places) and sources.places[past[record, -1]] >= 0:
        column, row = _KEPT, sources.places[past[record, -1]]
    if not 0 <= row < sources.columns[column, 1]:
        raise IndexError(OUTSIDE)
    return sources.columns[column, 0] + row * sources.width


@kernel
def copy_stacks(
    sources: Sources, past: IntRows, valid: Flags, following: Ints, targets: Ints
) -> None:
    """Copy stacks to the first target, and next stacks to the second. 0 is no target.

    ``past`` has the rows of each record's stack, and ``following`` the row of its next frame. If
    ``valid`` is not empty, it is false where a stack has constant padding.
    """
    depth, width, total = past.shape[1], sources.width, past.size + len(past)
    source, in_lines = 0, width & -LINE
    for number in range(-1, total):
        upcoming = _frame(sources, past, valid, following, number + 1) if number + 1 < total else 0
        record, at = divmod(number, depth + 1)
        offset = (record * depth + at) * width
        in_stack = targets[0] + offset if source and targets[0] and at < depth else 0
        in_next_stack = targets[1] + offset - width if source and targets[1] and at else 0
        # A frame is read once for both stacks, while the following frame is fetched line by line.
        for line in range(0, in_lines, LINE):
            prefetch(upcoming + line)
            if in_stack:
                memcpy(in_stack + line, source + line, LINE)
            if in_next_stack:
                memcpy(in_next_stack + line, source + line, LINE)
        for target in (in_stack, in_next_stack):
            if target:
                memcpy(target + in_lines, source + in_lines, width - in_lines)
        source = upcoming


class Pair(NamedTuple):
    """A stack and its next stack that are plain copies of frames, one after another."""

    key: NestedKey  # of the frames
    sources: Sources
    shape: tuple[int, ...]  # of one stack
    arrays: list[Array]  # These keep the addresses valid.


class Stacks:
    def __init__(self, records: Records) -> None:
        assert records.frames
        self.records, self.frames = records, records.frames
        self.offsets = np.arange(1 - self.frames.N, 1)
        # The entries that are not read as stored: their frames' key, whether next, whether stacked.
        self.keys: dict[NestedKey, tuple[NestedKey, bool, bool]] = {}
        self.pairs: dict[tuple[NestedKey, NestedKey], Pair] = {}
        for key, out in zip(self.frames.in_keys, self.frames.out_keys, strict=True):
            if not self.frames.store_next:
                self.keys[under("next", key)] = key, True, False
            if not self.frames.store_next or under("next", key) in records.columns.leaves:
                self.keys[under("next", out)] = key, True, True
            self.keys[out] = key, False, True
            self._pair(key, out)
            if not self.frames._inspected and len(records.index):
                self._inspect(key)

    def _inspect(self, key: NestedKey) -> None:
        """A storage that came filled, or was loaded, holds frames that no write has checked."""
        columns = self.records.columns
        names = [name for name in (key, under("next", key)) if name in columns.leaves]
        slots = np.arange(min(len(self.records.index), 64))
        self.frames._inspect(key, columns.gather(names, slots))

    def _pair(self, key: NestedKey, out: NestedKey) -> None:
        """Note a pair, if the kernel can copy these stacks."""
        frames, columns, once = self.frames, self.records.columns, self.records.boundary_frames
        names = key, key if once else under("next", key)
        if frames.transform or not all(name in columns.sources for name in names):
            return
        roots, nexts = (columns.sources[name][0] for name in names)
        kept = once.on_host(columns, key) if once else roots[:0]
        if kept is None or (roots.dtype, roots.shape[1:]) != (nexts.dtype, nexts.shape[1:]):
            return
        if roots.ndim - 1 == -frames.dim:
            padding = torch.from_numpy(np.zeros_like(roots[:1]))
            if frames.padding == "constant":
                padding.fill_(frames.padding_value)
            arrays = [roots, nexts, padding.numpy(), kept]
            table = np.array([(array.ctypes.data, len(array)) for array in arrays], np.int64)
            sources = Sources(
                table, roots[:1].nbytes, once.place if once else np.zeros(0, np.int32)
            )
            shape = (roots.shape[1] * frames.N, *roots.shape[2:])
            self.pairs[out, under("next", out)] = Pair(key, sources, shape, arrays)

    def _copy(self, pair: Pair, steps: Steps, past: Any, shape: tuple[int, ...]) -> list[Any]:
        columns, dtype = self.records.columns, pair.arrays[0].dtype
        if self.frames.store_next:
            following = columns.rows(under("next", pair.key), steps.slot.ravel())
        else:
            following = steps.shift(1).slot
        rows = columns.rows(pair.key, past.steps.slot)
        valid = past.valid.ravel() if self.frames.padding == "constant" else NO_FLAGS
        out = [torch.from_numpy(np.empty(shape + pair.shape, dtype)) for _ in range(2)]
        copy_stacks(pair.sources, rows, valid, following, np.array([one.data_ptr() for one in out]))
        return out

    def gather(self, names: list[NestedKey], steps: Steps) -> Entries:
        columns, boundary_frames = self.records.columns, self.records.boundary_frames
        shape = steps.shape
        if len(shape) != 1:
            steps = steps.reshape(-1)
        past = steps._reading(self.frames.N - 1).window(self.offsets)
        entries: Entries = {}
        pasts: Entries = {}
        for keys, pair in self.pairs.items():
            if keys[0] in names and keys[1] in names:
                entries.update(zip(keys, self._copy(pair, steps, past, shape), strict=True))
        for name in names:
            if name in entries:
                continue
            key, is_next, stacked = self.keys[name]
            if stacked and key not in pasts:
                frames = self.frames._convert(columns.gather([key], past.steps.slot)[key])
                pasts[key] = self._pad(frames, past.valid)
            if not is_next:
                entries[name] = self._join(pasts[key], shape)
                continue
            if boundary_frames:
                newest = boundary_frames.gather(columns, key, steps)
            else:
                (newest,) = columns.gather([under("next", key)], steps.slot).values()
            if stacked:
                entries[name] = self._join(self._advance(pasts[key], newest), shape)
            else:
                entries[name] = newest.unflatten(0, shape)
        return entries

    def _advance(self, past: torch.Tensor, newest: torch.Tensor) -> torch.Tensor:
        if in_numpy(past) and not self.frames.transform:  # Waking torch's threads costs more.
            return torch.from_numpy(
                np.concatenate([past.numpy()[:, 1:], newest.numpy()[:, None]], 1)
            )
        return torch.cat([past[:, 1:], self.frames._convert(newest[:, None])], 1)

    def _pad(self, frames: torch.Tensor, valid: Array | None) -> torch.Tensor:
        if self.frames.padding == "same" or valid is None or valid.all():
            return frames
        absent = upload(~valid.reshape(valid.shape + (1,) * (frames.ndim - 2)), frames.device)
        return torch.where(absent, frames.new_full((), self.frames.padding_value), frames)

    def _join(self, frames: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """Concatenate ``[n, N, ...]`` frames along ``dim``, and give the batch this shape."""
        frame, dim = list(frames.shape[2:]), self.frames.dim
        frame[dim] *= self.frames.N
        if len(frame) > -dim:
            frames = frames.movedim(1, dim - 1)
        return frames.reshape(*shape, *frame)
