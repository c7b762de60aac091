"""A storage together with its index."""

import os
import uuid
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torchrl.data import TensorStorage

from ..adapter import moves, storages
from ..adapter.locks import Locks
from ..adapter.read_only import ReadOnlyStorage
from ..index.arrays import Array
from ..index.index import Index
from ..index.repair import evict_all
from .boundary_frames import BoundaryFrames
from .columns import Columns
from .frames import FrameStack
from .keys import Keys
from .stamps import Stamps
from .terminals import Terminals
from .values import as_array


def _to_shared(array: Array) -> torch.Tensor:
    moves.share_for_good(handle := torch.from_numpy(array))
    return handle


class Records:
    """Callers hold its ``locks``, and call :func:`.sync.sync` before anything else."""

    def __init__(self, storage: Any, keys: Keys, frames: FrameStack | None = None) -> None:
        if not isinstance(storage, TensorStorage):
            raise TypeError(
                f"{type(storage).__name__} is not supported. Use a TensorStorage, "
                "LazyTensorStorage, LazyMemmapStorage or ts.ArrayStorage."
            )
        if storage.ndim not in (1, 2):
            raise ValueError(f"A storage with ndim={storage.ndim} is not supported. Use 1 or 2.")
        self.storage, self.keys, self.frames = storage, keys, frames
        if frames:
            frames._bind()
        self.token = uuid.uuid4().hex
        self.allocated = False
        self.came_filled: bool = len(storage) > 0 and all(s.came_filled for s in self.siblings())
        self.index = Index(storage.max_size)
        self.boundary_frames = self._no_boundary_frames(self.index)
        self.locks: Locks = next((other.locks for other in self.siblings()), None) or Locks()
        self.terminals = Terminals()
        self.watch: storages.Watch | None = None
        self.stamps = Stamps()
        self.many_writers = False  # whether other processes may write, and not only read
        self.rows: dict[int, int] = {}  # in each source's last write, where they stand for ids
        # The id of the process that built the buffer. Others can write only with many_writers.
        self.home: int = next((s.home for s in self.siblings() if not s.keys.stock), os.getpid())
        # If a fork has copied the records and not shared them: how far they had been written then.
        self.copied_at: Any = next((other.copied_at for other in self.siblings()), None)
        _ALL_RECORDS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k != "columns"}
        if not get_spawning_popen():  # This makes another buffer, whose home is where it is loaded.
            self.check_copy_is_current()
            state |= {"home": None, "copied_at": None}
        elif self.home == os.getpid():  # Torch shares the tensors with a process that it spawns.
            state["copied_at"] = None
        return state | {"allocated": False, "watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, home=state["home"] or os.getpid())
        _ALL_RECORDS.add(self)

    def before_fork(self) -> None:
        if self.home == os.getpid() and not (self.read_only or self.keys.stock):
            shared = storages.survives_a_fork(self.storage)
            self.copied_at = None if shared else storages.progress(self.storage)

    def check_copy_is_current(self) -> None:
        """A fork always shares TorchRL's counters, which may count records that a copy lacks."""
        if self.copied_at and self.home != os.getpid():
            if self.copied_at != storages.progress(self.storage):
                raise RuntimeError(
                    "This process was forked with a copy of the records, and cannot see later "
                    "writes. Build the buffer with shared=True, or give a DataLoader "
                    "rb.as_dataset(). Either way, encode non-tensor entries as tensors."
                )

    def check_process_may_write(self) -> None:
        if self.home == os.getpid():
            return
        if not any(one.many_writers for one in (self, *self.siblings())):
            raise RuntimeError(
                "Only the process that built this buffer can write to it. Build it with "
                "shared=True. If only this process uses the buffer, build it and its storage here."
            )
        if self.copied_at:
            raise RuntimeError(
                "This process was forked before the storage had any shared tensors. Write a first "
                "batch before starting other processes, or build the storage with shared_init=True."
            )

    @property
    def read_only(self) -> bool:
        return isinstance(self.storage, ReadOnlyStorage)

    def check_writable(self) -> None:
        if self.read_only:
            self.storage.refuse()
        self.check_process_may_write()

    def siblings(self) -> list["Records"]:
        """Those of the other buffers on this storage. Each has an index of its own."""
        found = (vars(buffer).get("_records") for buffer in storages.buffers_of(self.storage))
        return [
            other
            for other in found
            if other and other is not self and other.storage is self.storage
        ]

    def thread_locks(self) -> list[Any]:
        """What a move of the storage's memory waits for. A stock buffer takes its own first."""
        return [*storages.thread_locks(self.storage), self.locks.writers[0], self.locks.threads]

    def _no_boundary_frames(self, index: Index) -> BoundaryFrames | None:
        if self.frames is None or self.frames.store_next:
            return None
        return BoundaryFrames(index, tuple(self.frames.in_keys))

    def resize(self, capacity: int) -> None:
        """A 2-D storage learns its true size from the first write."""
        if capacity != self.index.capacity:
            if self.many_writers:
                raise ValueError(
                    f"A shared storage that is still empty needs a size that its environments "
                    f"divide. Use {capacity}, not {self.index.capacity}."
                )
            index = Index(capacity, prioritized=self.index.prioritized)
            index.loading = self.index.loading
            if self.index.shared:
                index.share(_to_shared)
            self.index, self.boundary_frames = index, self._no_boundary_frames(index)

    def share(self, *, many_writers: bool) -> None:
        """Let the processes that are started from now on see every write."""
        if many_writers:
            self.check_process_may_write()
        if self.boundary_frames and many_writers:
            raise ValueError("A buffer shared between processes needs FrameStack(store_next=True).")
        self.many_writers |= many_writers
        self.locks.share()
        self.stamps.share()
        storages.share_storage(self.storage)
        storages.unlock_counters(self.storage)
        if not self.boundary_frames:  # Without them, a reader must refuse what it has not seen.
            self.index.share(_to_shared)

    def check_can_prioritize(self) -> None:
        if not self.index.prioritized and self.many_writers and self.locks.processes.passed_on:
            raise RuntimeError(
                "This shared buffer has no priorities, and the processes that are already running "
                "could not give their records any. Give the buffer or its view a "
                "PrioritizedSampler before starting other processes."
            )

    def prioritize(self) -> None:
        self.check_can_prioritize()
        self.index.prioritize()
        if self.index.shared:
            self.index.share(_to_shared)

    def mark_loaded(self) -> None:
        """The next writer may be a new one that reuses ids, so order of arrival joins nothing."""
        self.index.state.table["loaded"] = self.keys.join != ()

    def clear(self, *, keep_ends: bool = False) -> None:
        """With ``keep_ends``, remember how the unfinished trajectories ended."""
        if keep_ends:
            evict_all(self.index, by_row=self.keys.traj is None)
        else:
            self.index.clear()
        self.boundary_frames, self.rows = self._no_boundary_frames(self.index), {}

    @cached_property
    def columns(self) -> Columns:
        """:meth:`attach` sets this."""
        raise RuntimeError(
            "The storage has no tensors in this process. Write a first batch before starting "
            "other processes, or build the storage with shared_init=True."
        )

    def attach(self) -> None:
        """Look again at which tensors the storage has."""
        if (contents := storages.contents(self.storage)) is None or (
            self.allocated
            and self.columns.contents is contents
            and self.columns.fingerprint == storages.fingerprint(contents)
        ):
            return
        if self.index.shared:
            storages.share_storage(self.storage)
        moves.guard(self, contents)
        if self.read_only:
            columns = self.storage.columns(contents)
        else:
            columns = Columns(contents, self.storage.ndim)
        self.resize(columns.capacity)
        storages.settle_size(self.storage, columns.capacity)
        labelling = [k for k in self.keys.used(columns.leaves).values() if k in columns.in_place]
        watch = storages.Watch(self.storage, [columns.tensors[key] for key in labelling])
        self.columns, self.allocated, self.watch = columns, True, watch

    def labels_edited(self) -> bool:
        return self.watch is not None and self.watch.labels_edited()

    def slots(self, index: Any) -> Array:
        """TorchRL's indices, which for a 2-D storage are (time, environment) pairs, as slots."""
        if not isinstance(index, torch.Tensor):
            index = as_array(index)  # A range that is too long is refused here.
            index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
        if index.dtype.is_floating_point or index.dtype == torch.bool:
            raise TypeError(f"An index must hold integers, not {index.dtype}.")
        slots = index.numpy(force=True).astype(np.int64, copy=False)
        if self.storage.ndim == 1:
            return slots
        if slots.shape[-1:] != (2,) or (slots[..., 1] // self.columns.width).any():
            raise IndexError("An index into a 2-D storage must end in a (time, environment) pair.")
        return np.asarray(slots[..., 0] * self.columns.width + slots[..., 1])

    def no_index(self) -> torch.Tensor:
        return torch.zeros((0, 2) if self.storage.ndim == 2 else 0, dtype=torch.long)

    def torchrl_index(self, slots: Any) -> torch.Tensor:
        """The inverse of :meth:`slots`, for an array or a tensor."""
        if self.storage.ndim == 2:
            xp: Any = torch if isinstance(slots, torch.Tensor) else np
            slots = xp.stack([slots // self.columns.width, slots % self.columns.width], -1)
        return self.columns.upload(slots) if type(slots) is np.ndarray else slots


def _before_fork() -> None:
    for records in list(_ALL_RECORDS):
        records.before_fork()


_ALL_RECORDS: WeakSet[Records] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
