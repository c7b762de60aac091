"""Copying another buffer's records, with the labels that its index has for them."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import PrioritizedSampler

from ..adapter.samplers import exponent_and_floor, from_masses, priority_masses
from ..index.arrays import Array
from ..index.copies import Copier
from ..index.labels import NO_PRINTS, RawLabels
from ..index.steps import steps_at, stored
from ..store import chaining, joins
from ..store.entries import Entries, nest, under
from ..store.frames import FrameStack
from ..store.incoming import Incoming
from ..store.keys import source_number
from ..store.records import Records
from .view import View

_BYTES_AT_A_TIME = 2**26


class _Copied(Incoming):
    """A part of the records, whose labels are those that they have in the other buffer."""

    copier: Copier
    origins: Array  # their slots there
    single_frames: bool  # whether the other buffer has already reduced stacks to single frames

    def label(self, raw: RawLabels, *, appending: bool) -> tuple[joins.Checked, dict[int, int]]:
        self._candidates()  # This refuses join_keys that the records lack.
        labels = self.copier.label(self.records.index, self.origins, raw.slot)
        return joins.Checked(labels, raw, NO_PRINTS), {}

    def _strip_frames(self, frames: FrameStack) -> None:
        if not self.single_frames:
            super()._strip_frames(frames)


def copy_records(buffer: Any, other: Any, source: Any, with_priorities: bool) -> torch.Tensor:
    """Append the other's records to the buffer, a part at a time, and return their index."""
    other._ensure_ready()
    _check_pair(buffer, other)
    with ExitStack() as locks:
        # Two threads that copy in opposite directions take the locks in the same order.
        for one in sorted((buffer, other), key=lambda one: one._records.token):
            locks.enter_context(one._changing() if one is buffer else one._current())
        ours, theirs = buffer._records, other._records
        if not len(origins := _newest_that_fit(ours, theirs)):
            return ours.no_index()
        width = theirs.columns.width if ours.storage.ndim == 2 else 1
        count = max(_BYTES_AT_A_TIME // theirs.columns.record_bytes // width, 1) * width
        parts = [origins[at : at + count] for at in range(0, len(origins), count)]
        _check_dtypes(ours, theirs, parts)
        copier = Copier(theirs.index, None if source is None else source_number(source))

        written = []
        for part in parts:
            part = part.reshape(-1, width).T.ravel()  # A write lists one row after another.
            incoming = _Copied(ours, _read(theirs, part), width, source, buffer.priority_key)
            incoming.copier, incoming.origins = copier, part
            incoming.single_frames = theirs.frames is not None
            priorities = _priorities(other, part) if with_priorities else None
            slots, _ = buffer._appender.store(buffer, incoming, priorities)
            copier.finish(ours.index, part, slots)
            written.append(slots.reshape(width, -1).T.ravel())

        # This buffer may compare other entries, or have trusted labels until now.
        chaining.review(ours, chaining.candidates(ours))
    buffer._wake_waiters()
    return ours.torchrl_index(np.concatenate(written))


def _check_pair(buffer: Any, other: Any) -> None:
    ours, theirs = buffer._records, other._records
    ours.check_writable()
    if buffer._read_only:
        raise RuntimeError("This buffer's ImmutableDatasetWriter allows no writes.")
    if isinstance(other, View):
        raise TypeError("A view has no records of its own. Pass the buffer that it was made from.")
    if ours.storage is theirs.storage:
        raise ValueError("Both buffers have the same storage, so the records are there already.")
    if ours.keys._replace(join=...) != theirs.keys._replace(join=...):
        raise ValueError(
            "The two buffers label records by different keys. Give both the same traj_key, "
            "step_key, done_key, source_key and env_key."
        )


def _newest_that_fit(ours: Records, theirs: Records) -> Array:
    """Their slots, oldest first."""
    steps, capacity = stored(theirs.index), ours.index.capacity
    if ours.storage.ndim == 2 and len(steps):
        if theirs.storage.ndim != 2 or theirs.index.voids:
            raise ValueError(
                "A 2-D storage takes whole rows of environments, and the other buffer has none, or "
                "has gaps in them. Use a storage with ndim=1."
            )
        capacity = -(-capacity // theirs.columns.width) * theirs.columns.width
    return steps.slot[np.argsort(-steps.age)][-capacity:]


def _check_dtypes(ours: Records, theirs: Records, parts: list[Array]) -> None:
    """Refuse a value that does not fit before the first part is written."""
    leaves = ours.columns.tensors if ours.allocated else {}
    differing = [
        key
        for key, leaf in theirs.columns.tensors.items()
        if key in leaves and leaves[key].dtype != leaf.dtype
    ]
    for part in parts if differing else ():
        for key, value in theirs.columns.gather(differing, part).items():
            ours.columns.cast(key, value)


def _read(records: Records, slots: Array) -> TensorDict:
    columns, once = records.columns, records.boundary_frames
    entries: Entries = columns.gather(columns.keys, slots)
    for key in once.keys if once else ():
        entries[under("next", key)] = once.gather(columns, key, steps_at(records.index, slots))  # type: ignore[union-attr]
    return nest(entries, slots.shape, columns.groups, None)


def _priorities(other: Any, slots: Array) -> Array | None:
    sampler, index = other.sampler, other._records.index
    if isinstance(sampler, PrioritizedSampler) and sampler.alpha > 0:
        masses = priority_masses(sampler, torch.from_numpy(slots))
        return from_masses(masses, *exponent_and_floor(sampler))
    return index.state.priorities[slots] if index.prioritized else None
