"""The fused way to append: check, label, store and commit as kernel calls that were bound once.

A program copies a write into arrays of its own, so that every kernel's arguments stay the same.
From the first stored byte to the last kernel no Python runs, so only a kill can split a write.

A program handles only a write that goes as expected. Any other, such as one with padding, a late
step or a break, it hands back untouched, and :mod:`.write` judges it.
"""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from ..adapter import storages
from ..index.arrays import Array
from ..index.commit import commit
from ..index.compiled import bind, in_turn
from ..index.labels import NO_FLAGS, NO_INTS, NO_PRINTS, PIECE, RawLabels, cut
from ..index.state import CANDIDATES, CHAINING, HEAD
from . import chaining, fingerprints, gather, kernels
from .entries import under
from .frames import FrameStack
from .keys import MASK_KEY, NO_SOURCE, TERMINATED, TRUNCATED, source_number
from .programs import NotFusable
from .records import Records

_MOST_BYTES = 2**20  # Beyond this, copying a write twice costs more than the general way does.


def cache_key(records: Records) -> tuple[Any, ...]:
    """The write programs of these records are void once this changes."""
    compared = records.index.state.counters[[CANDIDATES, CHAINING]].tolist()
    return records.columns, id(records.index.state), compared, _frames_key(records)


def _frames_key(records: Records) -> tuple[Any, ...] | None:
    frames, kept = records.frames, records.boundary_frames
    return (frames._edits, frames._inspected, kept and kept.allocation) if frames else None


def _largest_safe(kind: type, dtype: np.dtype[Any]) -> float | None:
    """The largest magnitude of a ``kind`` number that a ``dtype`` column takes without a check.

    ``None`` means any magnitude. If every value needs the check, this raises ``NotFusable``.
    """
    floats = (float, np.float32, np.float64)
    if kind in (bool, np.bool_) or (kind in floats and dtype == np.float64):
        return None
    if kind in floats and dtype == np.float32:
        return float(np.finfo(dtype).max)
    if kind is int and dtype.kind in "if":
        return np.iinfo(dtype).max if dtype.kind == "i" else 2 ** np.finfo(dtype).nmant
    raise NotFusable


class WriteProgram:
    """For writes of one schema, with ``rows`` environments and ``count`` records.

    The general way has just accepted a write with these keys, shapes and dtypes, so the program
    does not check them again.
    """

    def __init__(
        self,
        records: Records,
        writer: Any,
        schema: list[Any],
        rows: int,
        count: int,
        priority_key: NestedKey,
    ) -> None:
        columns, frames, self._state = records.columns, records.frames, records.index.state
        leaves = storages.leaves_in(schema)
        keys = [key for key in leaves if not (frames and key in frames._unstored())]
        # With store_next=False a write also has next frames, shaped as the stored frames.
        kept = self._boundary_frames = records.boundary_frames
        column_of = {key: key for key in columns.leaves}
        column_of |= {under("next", key): key for key in (kept.keys if kept else ())}
        if set(keys) != column_of.keys() or columns.leaves.keys() != columns.in_place.keys():
            raise NotFusable
        if "index" in keys or (records.index.prioritized and priority_key in keys):
            raise NotFusable
        if frames and not frames._inspected:
            raise NotFusable
        if count * columns.record_bytes > _MOST_BYTES:
            raise NotFusable
        if (torchrl_counters := storages.counters(records.storage, writer)) is None:
            raise NotFusable
        self._records, self._columns = records, columns
        self._frames_key = _frames_key(records)
        self._rows = rows if records.keys.traj is None and records.keys.env is None else None
        self._staged = {key: np.zeros_like(columns.views[column_of[key]][:count]) for key in keys}
        self._calls: list[Callable[[], Any]] = []
        self.in_order = np.zeros(count, np.int64)
        """The slots of the latest write, in the ring's order."""
        self._bind_staging(leaves)
        self._bind_labelling(rows, count)
        self._bind_storing(count)
        self._call(
            kernels.settle, self._state.counters, self.in_order, columns.width, *torchrl_counters
        )
        self.run = in_turn(self._calls)
        """Label, store and commit the staged write; or change nothing, if it is unusual."""

    def _call(self, kernel: Any, *arguments: Any) -> None:
        self._calls.append(bind(kernel, *arguments))

    def _bind_staging(self, leaves: dict[NestedKey, Any]) -> None:
        """Tensors are copied by their addresses, in one call, and other values by NumPy."""
        self._arrays, self._limits, self._tensors, by_address = [], [], [], []
        frames = self._records.frames
        for at, (key, (kind, dtype, shape)) in enumerate(leaves.items()):
            if (staged := self._staged.get(key)) is None:
                continue
            if frames and key in frames._stacked():
                staged = self._stacks_for(staged, shape, frames)
            if math.prod(shape) != staged.size:
                raise NotFusable
            if kind is torch.Tensor and dtype == torch.from_numpy(staged).dtype:
                self._tensors.append(at)
                by_address.append(staged[None])
                continue
            if not (kind is staged.dtype.type or (kind is np.ndarray and dtype == staged.dtype)):
                if (largest := _largest_safe(kind, staged.dtype)) is not None:
                    self._limits.append((at, largest))
            self._arrays.append((at, staged.reshape(shape)))
        if by_address:
            targets, sizes = gather.addresses(by_address).T.copy()
            self._addresses = np.zeros_like(targets)
            self._copy_tensors = bind(gather.copy_whole, self._addresses, sizes, targets)

    def _stacks_for(self, staged: Array, shape: tuple[int, ...], frames: FrameStack) -> Array:
        """An array for stacks of this shape, whose newest frames are then copied to ``staged``."""
        if not shape:  # A list, or a tensor on a device, shows no shape in the schema.
            raise NotFusable
        stacks = np.zeros(shape, staged.dtype)
        newest = np.split(stacks, frames.N, frames.dim)[-1]
        if newest.size != staged.size:
            raise NotFusable
        self._calls.append(partial(np.copyto, staged.reshape(newest.shape), newest))
        return stacks

    def _staged_labels(self, key: NestedKey | None, absent: Array) -> Array:
        """The staged values of a key that labels records, in the dtype of ``absent``."""
        if key not in self._staged:
            return absent
        if (staged := self._staged[key]).size != len(staged):
            raise NotFusable
        if staged.dtype == absent.dtype:
            return staged.ravel()
        if absent.dtype == bool or staged.dtype.kind != "i":
            raise NotFusable
        widened = np.zeros(len(staged), np.int64)
        self._calls.append(partial(np.copyto, widened, staged.ravel()))
        return widened

    def _bind_labelling(self, rows: int, count: int) -> None:
        records, state, label = self._records, self._state, self._staged_labels
        used, width = records.keys.used(self._staged).get, records.columns.width
        if records.keys.traj is None and records.keys.env is None and records.keys.source:
            raise NotFusable
        envs = label(used("env_key"), np.arange(rows).repeat(count // rows))
        done = label(used("done_key"), NO_FLAGS)
        why = [label(key, NO_FLAGS) for key in (TRUNCATED, TERMINATED)]
        self._source: int | None = NO_SOURCE
        self._raw = raw = RawLabels(
            np.zeros(count, np.int64),
            label(used("source_key"), np.full(count, NO_SOURCE)),
            label(used("traj_key"), envs),
            envs,
            done,
            label(used("step_key"), NO_INTS),
            label(used("is_init"), NO_FLAGS),
            np.zeros_like(done) if any(map(len, why)) else NO_FLAGS,
        )

        candidates, counters = chaining.candidates(records), state.counters
        compared = counters[[CANDIDATES, CHAINING]].tolist()
        self._call(kernels.is_outdated, counters, *compared, len(candidates))
        prints = np.zeros((2, count), np.int64) if candidates else NO_PRINTS
        cells = np.zeros(4 * count, np.int32)
        order = np.arange(count).reshape(-1, width).T.flatten()
        flags = kernels.RecordFlags(label(MASK_KEY, NO_FLAGS), *why)
        filled = self.in_order, cells, prints
        self._call(kernels.prepare, counters, len(state.labels), raw, flags, order, *filled)
        for key in chaining.compared(records, candidates):
            self._calls.append(fingerprints.bound(self._staged, key, prints))
        self._pieces, self._piece_count = np.zeros(2 * count, PIECE), np.zeros(1, np.int64)
        self._labels = np.zeros((4, count), np.int64)
        found = self._pieces, cells, self._labels, self._piece_count
        self._call(cut, state, raw, prints, records.keys.reuse, *found)

    def _bind_storing(self, count: int) -> None:
        state, columns, slots = self._state, self._columns, self._raw.slot
        if self._boundary_frames:
            needs_rescue, update_kept = self._boundary_frames.bound(
                columns, self._staged, self.in_order, slots
            )
            self._calls.append(needs_rescue)
        if columns.space.needed:
            self._calls.append(lambda: columns.space.claim(state.counters.item(HEAD), count))
        sources = gather.addresses(self._staged[key] for key in columns.views)[:, 0].copy()
        targets = gather.addresses(columns.views.values())
        pieces = self._pieces, self._piece_count
        self._call(kernels.store, state.counters, state.labels, *pieces, slots, targets, sources)
        scratch, prioritized = np.zeros((2, count), np.int64), len(state.priorities) > 0
        self._call(commit, state, *pieces, *self._labels[2:], scratch, slots, count, prioritized)
        if self._boundary_frames:
            self._calls.append(update_kept)

    def stage(self, values: list[Any], source: Any) -> bool:
        """Copy a write into the program's arrays. If this is false, take the general way."""
        records = self._records
        if records.columns is not self._columns or records.index.state is not self._state:
            return False
        if not records.many_writers and records.home != os.getpid():
            return False
        if self._boundary_frames:
            self._boundary_frames.reserve(len(self.in_order), self._boundary_frames.frames)
        if records.frames and _frames_key(records) != self._frames_key:
            return False
        number = NO_SOURCE if source is None else source_number(source)
        if self._rows and records.rows.get(number) != self._rows:
            return False
        if number != self._source and records.keys.source is None:
            self._source = None  # After Ctrl-C in the next line, the next write fills it again.
            self._raw.source[:], self._source = number, number

        for at, largest in self._limits:
            if not -largest <= values[at] <= largest:
                return False
        for at, staged in self._arrays:
            staged[...] = values[at]
        if self._tensors:
            tensors = [*map(torch.Tensor.contiguous, map(values.__getitem__, self._tensors))]
            addresses = [*map(torch.Tensor.data_ptr, tensors)]
            if 0 in addresses or any(map(torch.Tensor.is_neg, tensors)):  # These need torch.
                return False
            self._addresses[:] = addresses
            self._copy_tensors()
        return True
