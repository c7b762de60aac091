"""Every use of a private attribute of TorchRL or TensorDict. Each has a test."""

from __future__ import annotations

import copy
import json
import math
import pickletools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torchrl.data import ReplayBuffer, RoundRobinWriter, TensorDictReplayBuffer, TensorStorage
from torchrl.data.replay_buffers.samplers import PrioritizedSampler, Sampler


def assemble(
    entries: dict[str, Any], shape: torch.Size, device: Any, names: list[str | None] | None
) -> TensorDict:
    """A TensorDict of entries that are known to fit, without the cost of checking them."""
    return TensorDict._new_unsafe(entries, shape, device, names, nested=False)


def children(data: TensorDictBase) -> Any:
    """The (name, value) pairs of one level, without the cost of ``items``."""
    return data._tensordict.items() if type(data) is TensorDict else data.items()


def contents(storage: TensorStorage) -> Any:
    """All that a storage has allocated, or ``None`` before its first write."""
    if not storage.initialized and getattr(storage, "shared_init", False):
        if storage._init_event.is_set():  # Another process has allocated it.
            storage._wait_for_init()
    return storage._storage if storage.initialized else None


def allocate(storage: TensorStorage, example: TensorDictBase) -> None:
    storage._init(example)


def settle_size(storage: TensorStorage, capacity: int) -> None:
    """A 2-D storage that is built on given tensors counts its rows, not its records."""
    if type(storage) is TensorStorage and storage.max_size != capacity:
        storage.max_size = storage._len = capacity


def share_storage(storage: TensorStorage) -> None:
    storage._share_memory_()


def revision(storage: TensorStorage) -> int:
    """A count of the changes made to a storage by any process."""
    return int(storage._mutation_revision)


def newest_row(storage: TensorStorage) -> int | None:
    """Where along its first dimension a storage was last extended."""
    return storage._last_cursor_index


def note_write(storage: TensorStorage, length: int, newest: int | None) -> None:
    """Do a storage's bookkeeping after its tensors were written directly."""
    storage._len = length
    if newest is not None:
        storage._set_last_cursor(newest)
    storage._bump_mutation_revision()


def buffers_of(storage: TensorStorage) -> list[Any]:
    return storage._attached_entities


def rows_written(storage: TensorStorage) -> int:
    """The largest write count among the buffers on a storage."""
    writers = (getattr(buffer, "_writer", None) for buffer in buffers_of(storage))
    return max((getattr(writer, "_write_count", 0) for writer in writers), default=0)


def advance(writer: RoundRobinWriter, to: int, rows: int) -> None:
    writer._cursor = to
    writer._write_count += rows


def bump_generations(writer: RoundRobinWriter, rows: torch.Tensor) -> None:
    writer._bump_generation(rows, None)


def priority_masses(sampler: PrioritizedSampler, slots: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(sampler._sum_tree[slots.to(sampler.device)]).cpu().double()


def limit_prefetch(sampler: Sampler, batches: int) -> None:
    sampler._remaining_batches = batches


def rehearse(buffer: ReplayBuffer, batch_size: int) -> Iterator[tuple[Any, Any]]:
    """Samples and their info, before transforms, from a copy of the buffer's sampler."""
    twin = object.__new__(type(buffer))
    vars(twin).update(vars(buffer), _transform=None, _collate_fn=lambda data: data)
    samplers = {k: v for k, v in vars(buffer).items() if k in ("_sampler", "_drawer")}
    with buffer._replay_lock:
        vars(twin).update(copy.deepcopy(samplers))
    twin._sampler._rng = buffer._rng
    while True:
        yield twin._sample(batch_size)


def generator_of(owner: ReplayBuffer | Sampler) -> torch.Generator | None:
    return owner._rng


def unit_of(buffer: ReplayBuffer) -> Any:
    return buffer._sample_unit


class Saved(NamedTuple):
    """TorchRL's part of a checkpoint."""

    contents: TensorDictBase | None
    length: int
    cursor: int
    rows_written: int
    masses: (
        tuple[torch.Tensor, float, float] | None
    )  # of its PrioritizedSampler, with alpha and eps


def saved_in_folder(folder: Path) -> Saved:
    def read(name: str) -> Any:
        return json.loads((folder / name).read_text())

    for meta in (folder / "storage").rglob("meta.json"):  # Mapping a short file would extend it.
        for name, leaf in json.loads(meta.read_text()).items():
            file = meta.with_name(f"{name}.memmap")
            if isinstance(leaf, dict) and "dtype" in leaf and not leaf.get("is_nested"):
                size = math.prod(leaf["shape"]) * getattr(torch, leaf["dtype"][6:]).itemsize
                if size and file.stat().st_size < size:
                    raise ValueError(f"{file.name} is truncated")
    read("buffer_metadata.json")
    if (prefetch := folder / "prefetch.pkl").exists():
        list(pickletools.genops(prefetch.read_bytes()))  # Parses it without running it.
    writer = read("writer/metadata.json") if (folder / "writer").exists() else {}
    length, masses = read("storage/storage_metadata.json")["len"], None
    if (folder / "sampler/sumtree.memmap").exists():
        sampler = read("sampler/sampler_metadata.json")
        tree = torch.from_numpy(np.fromfile(folder / "sampler/sumtree.memmap"))
        masses = tree, sampler["_alpha"], sampler["_eps"]
    found = TensorDict.load_memmap(folder / "storage", allow_pickle=True)
    return Saved(found, length, writer.get("cursor", 0), writer.get("write_count", 0), masses)


def saved_in_dict(state: dict[str, Any]) -> Saved:
    storage, writer, sampler = state["_storage"], state["_writer"], state["_sampler"]
    found, masses = None, None
    if storage["initialized"]:
        found = TensorDict().load_state_dict(copy.copy(storage["_storage"]), strict=False)
    if "_sum_tree" in sampler:
        tree = torch.as_tensor(sampler["_sum_tree"][torch.arange(storage["_len"])])
        masses = tree, sampler["_alpha"], sampler["_eps"]
    cursor, written = writer.get("_cursor", 0), writer.get("_write_count", 0)
    return Saved(found, storage["_len"], cursor, written, masses)


def detach_storage(state: dict[str, Any]) -> None:
    """A storage's state aliases its live tensors, which later writes would change."""
    tensors = state["_storage"]["_storage"]
    for key, value in tensors.items():
        if isinstance(value, torch.Tensor):
            tensors[key] = value.as_subclass(torch.Tensor).clone()


def sampler_state(state: dict[str, Any]) -> dict[str, Any]:
    return state["_sampler"]


class SamplerBase(Sampler):
    """TorchRL's sampler, with its private hooks under names of our own."""

    _names_time = False

    def _forget(self) -> None:
        """Drop what was learned of the storage."""

    def _empty(self) -> None:
        self._forget()

    def _set_sample_names(self, data: Any) -> Any:
        if self._names_time and isinstance(data, TensorDictBase):
            data.names = [None, "time"]
        return data


class BufferBase(TensorDictReplayBuffer):
    """TorchRL's buffer, with its private hooks and locks under names of our own."""

    _sample_call_count_value: Any
    _sampled_item_count_value: Any

    def _ready(self) -> None:
        """Called once the storage, sampler and writer exist."""

    def _own_sample(self, batch_size: int) -> tuple[TensorDict, dict[Any, Any]] | None:
        """Draw a batch under the locks, or return ``None`` to leave it to TorchRL."""
        raise NotImplementedError

    def _init(self) -> None:
        if not self._initialized:
            super()._init()
            self._serialize_prefetch()
            self._ready()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._serialize_prefetch()

    def _serialize_prefetch(self) -> None:
        # With one thread batches are queued in the order drawn, which epochs and resuming need.
        if self._prefetch_cap:
            self._prefetch_executor = ThreadPoolExecutor(max_workers=1)

    def _ensure_ready(self) -> None:
        if not self._initialized:
            self._init()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Exclude other threads and, if shared, other processes. Not reentrant when shared."""
        self._ensure_ready()
        with self._replay_lock, self._write_lock:
            yield

    def _thread_lock(self) -> Any:
        self._ensure_ready()
        return self._replay_lock

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Like :meth:`_locked`, once prefetching has come to rest."""
        # In TorchRL's order: its loading notifies the condition, which waiters take first.
        with self._futures_lock:
            self.synchronize()
            with self._readiness_condition, self._locked():
                yield

    @contextmanager
    def _dropping_prefetched(self) -> Iterator[None]:
        with self._futures_lock:
            self._clear_prefetch_queue_locked()
            yield

    def _next_prefetched(self) -> dict[Any, Any] | None:
        """The info of the batch that ``sample`` will return next, if it is already drawn."""
        with self._futures_lock:
            return self._prefetch_queue[0].result()[1] if self._prefetch_queue else None

    def _wake_waiters(self) -> None:
        self._notify_replay_state_change()

    def _sample_as_is(self, batch_size: int | None, return_info: bool, **options: Any) -> Any:
        """``sample`` without the copying of info into the batch."""
        size = batch_size or self._batch_size
        unusual = options or self._prefetch or self._sample_dependency or self._service_shutdown
        if unusual or self.shared or size is None or self._batch_size not in (None, size):
            return ReplayBuffer.sample(self, batch_size, return_info, **options)
        # TorchRL's bookkeeping for the plain case would add a tenth to the cost of a sample.
        data, info = self._sample(size)
        with self._readiness_condition:
            self._sample_call_count_value += 1
            self._sampled_item_count_value += info["index"].numel() // self._storage.ndim
        return (data, info) if return_info else data

    def _sample(self, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        with self._replay_lock, self._write_lock:
            drawn = self._own_sample(batch_size)
        if drawn is None:
            return super()._sample(batch_size)
        data = self._collate_fn(drawn[0])
        if self._transform is not None and len(self._transform):
            with _set_dispatch_td_nn_modules(True):
                data = self._transform(data)
        return data.pin_memory() if self._pin_memory else data, drawn[1]
