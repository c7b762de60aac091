"""A storage together with its index: reading records, and following changes to them."""

from __future__ import annotations

import uuid
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
import torch
from tensordict import NestedKey
from torchrl.data import TensorStorage

from . import _torchrl
from ._arrays import Array, Shareable, changes
from ._columns import Columns, Entries, fingerprint, tensors
from ._frames import FrameStack
from ._keys import MASK_KEY, Keys
from ._labels import Facts, Labels
from ._layout import Layout
from ._places import Places
from ._spares import Spares
from ._stacks import Stacks
from ._values import uniform, upload

BATCH_BYTES = psutil.virtual_memory().total // 2


class Priorities(Shareable):
    """One priority per slot, set when the record is written, by whichever process writes it."""

    def __init__(self, capacity: int) -> None:
        self.values = np.ones(capacity)
        self.highest = np.ones(1)

    def set(self, slots: Array, values: Array | None) -> None:
        self.values[slots] = self.highest if values is None else values
        if values is not None and len(values):
            self.highest[0] = max(self.highest[0], values.max())


class Records(Shareable):
    """Callers hold the buffer's locks, and call :meth:`sync` before anything else."""

    def __init__(self, storage: Any, keys: Keys, frames: FrameStack | None = None) -> None:
        if not isinstance(storage, TensorStorage):
            raise TypeError(
                f"{type(storage).__name__} is not supported. Use a TensorStorage, "
                "LazyTensorStorage or LazyMemmapStorage."
            )
        if storage.ndim not in (1, 2):
            raise ValueError(f"A storage with ndim={storage.ndim} is not supported. Use 1 or 2.")
        self.storage, self.keys, self.frames = storage, keys, frames
        self.token = uuid.uuid4().hex
        self.history = frames.N - 1 if frames else 0
        self.generator: torch.Generator | None = None
        self.only: tuple[NestedKey, ...] | None = None  # if set, what `read` reads by default
        self.priorities: Priorities | None = None
        self.rows_written = 0  # by a writer that is no longer attached
        self._columns: Columns | None = None
        self._stacks: Stacks | None = None
        self._seen = np.full(2, -1)  # the storage's revision and newest row, when last indexed
        self.layout = Layout(storage.max_size)
        self.spares = self._new_spares()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_columns": None, "_stacks": None, "generator": None}

    def _new_spares(self) -> Spares | None:
        if self.frames is None or self.frames.store_next:
            return None
        return Spares(self.layout.capacity, self.frames.in_keys)

    def resize(self, capacity: int) -> None:
        """A 2-D storage learns its true size from the first write."""
        if capacity != self.layout.capacity:
            if self.shared:
                raise ValueError(
                    f"A shared storage that is still empty needs a size that its environments "
                    f"divide. Use {capacity}, not {self.layout.capacity}."
                )
            self.layout = Layout(capacity)
            self.spares = self._new_spares()
            self.priorities = self.priorities and Priorities(capacity)

    @property
    def shared(self) -> bool:
        return self._shared is not None

    def share(self) -> None:
        if self.spares:
            raise ValueError("A buffer shared between processes needs FrameStack(store_next=True).")
        _torchrl.share_storage(self.storage)
        self.layout.share()
        if self.priorities:
            self.priorities._share()
        self._share()

    def clear(self) -> None:
        self.layout.clear()
        self.spares = self._new_spares()
        if self.priorities:
            self.priorities.highest[0] = 1

    def uniform(self, count: int) -> Array:
        return uniform(count, self.generator)

    @property
    def allocated(self) -> bool:
        return self._columns is not None

    @property
    def columns(self) -> Columns:
        if self._columns is None:
            raise RuntimeError(
                "The storage has no tensors in this process. Write a first batch before starting "
                "other processes, or build the storage with shared_init=True."
            )
        return self._columns

    def attach(self) -> None:
        """Look again at which tensors the storage has."""
        contents, known = _torchrl.contents(self.storage), self._columns
        if contents is not None and (
            known is None
            or known.contents is not contents
            or known.fingerprint != fingerprint(contents)
        ):
            self._columns = Columns(contents, self.storage.ndim)
            self._stacks = Stacks(self.frames, self._columns) if self.frames else None
            self.resize(self._columns.capacity)
            _torchrl.settle_size(self.storage, self._columns.capacity)

    def accept(self) -> None:
        """Take the index to be right for the storage as it is now."""
        newest = _torchrl.newest_row(self.storage)
        self._seen[:] = _torchrl.revision(self.storage), -1 if newest is None else newest

    def sync(self) -> None:
        """Catch up with changes that were made to the storage behind our back."""
        self.attach()
        attempt = 0
        while (revision := _torchrl.revision(self.storage)) != self._seen[0]:
            if attempt == 8:
                raise RuntimeError(
                    "The storage keeps changing while it is indexed. Write through the buffer, "
                    "which holds the lock, not to the storage."
                )
            newest = _torchrl.newest_row(self.storage)
            try:
                self._catch_up(newest, afresh=attempt > 0)
            except ValueError:  # A write between two reads can look like a duplicate.
                if revision == _torchrl.revision(self.storage):
                    raise
            self._seen[:] = revision, -1 if newest is None else newest
            attempt += 1

    def announce(self, index: Any) -> None:
        """Label what another writer has just appended. In any doubt, leave it to :meth:`sync`."""
        if (
            _torchrl.revision(self.storage) != self._seen[0] + 1
            or not self.allocated
            or self.spares
        ):
            return
        self.attach()
        slots = self.slots(index).reshape(-1)
        appended = len(slots) and slots[-1] // self.columns.width == _torchrl.newest_row(
            self.storage
        )
        if appended and len(slots) <= self.layout.capacity:
            with suppress(ValueError):  # The next sample reports it; this write is not ours.
                self.commit(self.layout.plan(self._stored_facts(slots), self.keys.reuse))
                self.accept()

    def commit(self, labels: Labels) -> None:
        self.layout.commit(labels)
        if self.priorities:
            self.priorities.set(labels.slot, None)

    def _stored_facts(self, slots: Array) -> Facts:
        columns = self.columns
        keys = list(self.keys.require(columns.leaves).values())
        entries = columns.read(keys + [MASK_KEY] * (MASK_KEY in columns.leaves), slots)
        if self.keys.real(entries) is not None:
            raise ValueError(
                "The storage holds a collector's padding (mask false or id -1). Write the data "
                "through ts.ReplayBuffer.extend with a 1-D storage, which leaves padding out."
            )
        return self.keys.facts(
            entries,
            slots,
            slots % columns.width if columns.width > 1 else np.zeros(len(slots), np.int32),
        )

    def _catch_up(self, newest: int | None, afresh: bool) -> None:
        size = len(self.storage)
        if not size:
            return self.clear()
        oldest = 0 if newest is None or size < self.layout.capacity else newest + 1
        slots = np.arange(size)
        facts = self._stored_facts(
            np.roll(slots, -oldest * self.columns.width) if oldest else slots
        )
        moved = facts.step is None and newest is not None and newest != self._seen[1]
        if afresh or moved or not 0 < len(self.layout) <= size:
            same = np.zeros(size, bool)
        else:
            same = self.unchanged(facts)
        if self.spares and not same.all():
            raise ValueError(
                "With store_next=False every record must be written through this buffer. For a "
                "storage that is filled in another way, use store_next=True."
            )
        if not same.any():
            self.clear()
            wrapped = oldest % (self.layout.capacity // self.columns.width) > 0
            written = max(self.rows_written, _torchrl.rows_written(self.storage))
            if wrapped or written * self.columns.width > size:
                facts = without_heads(facts)
            return self.commit(self.layout.plan(facts, self.keys.reuse))
        if not same.all():
            self.commit(self.layout.plan(facts.select(~same), self.keys.reuse))
        if self.keys.done is not None:
            self.layout.amend(facts.slot[same], facts.done[same])

    def unchanged(self, facts: Facts) -> Array:
        """Which records claim to be the very step that the index has in their slot."""
        table, rows, step = (
            self.layout.table,
            self.layout.row[facts.slot],
            self.layout.step[facts.slot],
        )
        same = rows >= 0
        if self.keys.traj is not None:
            same &= table.id[rows] == facts.id
        if self.keys.source is not None:
            same &= table.source[rows] == facts.source
        if facts.step is not None:
            same &= step + table.offset[rows] == facts.step
        if facts.is_init is not None:
            same &= (
                facts.is_init == (step == 0) if facts.step is None else ~facts.is_init | (step == 0)
            )
        return same

    def slots(self, index: Any) -> Array:
        """TorchRL's indices, which for a 2-D storage are (time, environment) pairs, as slots."""
        index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
        if index.is_floating_point() or index.dtype == torch.bool:
            raise TypeError(f"An index must hold integers, not {index.dtype}.")
        slots = index.numpy(force=True).astype(np.int64, copy=False)
        if self.storage.ndim == 1:
            return slots
        if slots.shape[-1:] != (2,) or (slots[..., 1] // self.columns.width).any():
            raise IndexError("An index into a 2-D storage must end in a (time, environment) pair.")
        return np.asarray(slots[..., 0] * self.columns.width + slots[..., 1])

    def pairs(self, slots: Any) -> Any:
        """The inverse of :meth:`slots`, for an array or a tensor."""
        if self.storage.ndim == 1:
            return slots
        xp: Any = torch if isinstance(slots, torch.Tensor) else np
        return xp.stack([slots // self.columns.width, slots % self.columns.width], -1)

    def index(self, slots: Any) -> torch.Tensor:
        return upload(self.pairs(slots), self.columns.device)

    def check_batch(self, positions: int) -> None:
        size = positions * (self.columns.record_bytes * (self.history + 1) + 64)
        if size > BATCH_BYTES:
            raise ValueError(
                f"A batch of {positions:,} records would take {size / 2**30:,.1f} GiB, and the "
                f"limit is {BATCH_BYTES / 2**30:.1f} GiB (half of this machine's memory). "
                "Use a smaller batch_size or a shorter window."
            )

    def sample_keys(self) -> list[NestedKey]:
        """The keys that a record has when it is sampled."""
        keys = self.columns.keys
        if self.only is not None:
            return [key for key in self.only if key in keys]
        return keys if self._stacks is None else self._stacks.sample_keys

    def read(self, slots: Array, keys: list[NestedKey]) -> Entries:
        """Like :meth:`gather`, as tensors."""
        return tensors(self.gather(slots, keys))

    def gather(
        self, slots: Array, keys: list[NestedKey] | None = None, at: Places | None = None
    ) -> Entries:
        """These entries of these records, with frames stacked. ``at`` is theirs, if it is known."""
        keys = self.sample_keys() if keys is None else keys
        if self._stacks is None:
            return self.columns.gather(keys, slots)
        made = [key for key in keys if key in self._stacks.keys]
        entries = self.columns.gather([key for key in keys if key not in made], slots)
        if made:
            at = Places(self.layout, slots.reshape(-1)) if at is None else at
            entries |= self._stacks.gather(made, at, slots.shape, self.spares)
        return entries


def without_heads(facts: Facts) -> Facts:
    """For a ring that wrapped before we saw it: mark episodes that may have lost their start."""
    if facts.step is not None or facts.is_init is not None:
        return facts
    order = np.argsort(facts.lane, kind="stable")
    oldest, opens = changes(facts.lane[order]), changes(facts.id[order])
    headless = np.empty(len(order), bool)
    headless[order] = oldest
    if (opens & ~oldest & ~np.roll(facts.done[order], 1)).any():
        warnings.warn(
            "This ring has wrapped, and its interleaved records have neither step numbers nor "
            "is_init, so no stored record can be trusted to be a step 0. Windows that reach an "
            "episode's start are not drawn from them. StepCounter or InitTracker keeps them.",
            stacklevel=2,
        )
        headless[:] = True
    return facts._replace(headless=headless)
