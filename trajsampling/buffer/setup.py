"""The parts of a buffer: checking them, swapping them, and sharing them with other processes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakSet

from tensordict import NestedKey
from torchrl.data import ImmutableDatasetWriter, RoundRobinWriter
from torchrl.data.replay_buffers import samplers as torchrl

from .. import _checks
from ..adapter import buffers
from ..adapter.locks import Locks
from ..adapter.samplers import start_afresh
from ..read.sampling import Sampling
from ..read.where import check_where
from ..samplers.base import AnchorSampler
from ..store.frames import FrameStack
from ..store.keys import Keys
from ..store.records import Records
from ..store.sync import sync
from ..store.write import retry_then_raise
from ..units.base import Transition, WindowUnit, check_unit
from . import overrides, priorities
from .append import Appender
from .stock_samplers import as_anchor_sampler


def checked_unit(unit: Any) -> WindowUnit | None:
    if unit is not None:
        check_unit(unit)
    return unit


def checked_keys(keys: Any) -> tuple[NestedKey, ...] | None:
    if isinstance(keys, tuple) and len(keys) > 1 and keys[0] == "next":
        raise TypeError(f"{keys} looks like one nested key, and keys takes a list. Pass [{keys}].")
    return None if keys is None else _checks.keys("keys", keys)


def check_whole(records: Records) -> None:
    """For code of TorchRL's, which takes every slot to hold a record."""
    if voids := records.index.voids:
        raise RuntimeError(
            f"A write did not finish or episodes were dropped, so {voids} slots hold no record, "
            "and TorchRL's code would read them. Use this package's samplers, or copy the records "
            "to another buffer with extend()."
        )


class BufferSetup(buffers.BufferBase):
    _keys: Keys
    _frames: FrameStack | None
    _given_unit: WindowUnit | None
    _where: NestedKey | None = None
    _batch_keys: tuple[NestedKey, ...] | None = None
    _records: Records
    _sampling: Sampling | None  # None leaves sampling to TorchRL
    _forked_at: int | None = None  # in a DataLoader's worker: the index's version at its start

    frames, prefetch, pin_memory, collate_fn, where = (overrides.Fixed() for _ in range(5))
    traj_key, step_key, done_key, source_key, env_key = (overrides.Fixed() for _ in range(5))
    join_keys, keys = overrides.Fixed(), overrides.Fixed()

    def _ready(self) -> None:
        self._adopt(self.storage, self.sampler, self.writer, self._given_unit)

    def _locks_in_use(self) -> Locks:
        return self._records.locks

    def _take_locks(self, *, sharing: bool = False) -> None:
        """A reader does this when it is made or unpickled, so here it joins the others."""
        super()._take_locks(sharing=sharing)
        self._readers.add(self)
        self._records.stamps.readers = self._readers

    @cached_property
    def _readers(self) -> WeakSet[BufferSetup]:
        """The buffer and its views."""
        return WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_readers"}

    def _check_read_by_torchrl(self) -> None:
        settings = self._given_unit, self._frames, self._where, self._batch_keys
        if any(setting is not None for setting in settings):
            raise TypeError(
                "A ReplayBufferEnsemble reads its members' storages itself, so it applies no "
                "sample_unit, frames, where or keys. Use ts.Mix."
            )
        with self._current() as records:
            check_whole(records)

    def _adopt(self, storage: Any, sampler: Any, writer: Any, unit: WindowUnit | None) -> None:
        """Check these parts and make them ours, indexing the storage if it is new."""
        if not isinstance(writer, (RoundRobinWriter, ImmutableDatasetWriter)):
            raise TypeError(f"{type(writer).__name__} is not supported. Leave writer= out.")
        records = known = vars(self).get("_records")
        if records is None or records.storage is not storage:
            records = Records(storage, self._keys, self._frames)
            records.token = known.token if known else records.token
            if known and known.index.prioritized:  # A view may be the one that needs priorities.
                records.prioritize()
        if self.dim_extend != storage.ndim - 1:
            raise ValueError(
                "Leave dim_extend out, and keep ndim: time is a write's last dimension."
            )
        narrowed = self._frames is not None or self._where is not None
        anchors = as_anchor_sampler(sampler, unit=unit is not None, narrowed=narrowed)
        if anchors and anchors._epochs and (old := vars(self).get("_sampling")):
            if getattr(old.sampler, "sampler", None) is sampler and old.sampler._epochs:
                anchors._epochs = old.sampler._epochs  # TorchRL's sampler keeps its place.
        if anchors is None and self._batch_keys is not None:
            raise ValueError(
                f"TorchRL's {type(sampler).__name__} reads whole records, so it cannot be combined "
                "with keys. Use one of this package's samplers, such as ts.SliceSampler."
            )
        overrides.check(self, storage, sampler, writer, gathers=anchors is not None)
        with records.locks.threads, records.locks.processes:
            sync(records)
            if records is not known and not records.siblings() and not records.index.shared:
                records.mark_loaded()
            check_where(records, self._where)
            if anchors:
                anchors._bind(records)
        self._records, self._given_unit, self._unit = records, unit, unit or Transition()
        self._sampling = None
        if anchors:
            self._sampling = Sampling(records, anchors, self._unit, self._where, self._batch_keys)
        self._note_edits()
        self._their_priorities = isinstance(sampler, torchrl.PrioritizedSampler)
        self._hooks = {
            h for h in ("update_priority", "mark_update") if overrides.overrides(self, h)
        }
        self._appender = Appender(records, sampler, writer, self._hooks)
        self._read_only = isinstance(writer, ImmutableDatasetWriter)
        self._take_locks()
        if self.shared or records.index.shared:
            self._share(many_writers=self.shared)

    @contextmanager
    def _current(self) -> Iterator[Records]:
        threads, processes = self._locks()
        with threads, processes:
            sync(self._records)
            yield self._records

    @contextmanager
    def _changing(self) -> Iterator[Records]:
        """Like :meth:`_current`, for a change to the records, which must wait for a save."""
        writing_threads, writing_processes, threads, processes = self._write_locks()
        with writing_threads, writing_processes, threads, processes:
            sync(self._records)
            yield self._records

    @contextmanager
    def _without_prefetched(self) -> Iterator[None]:
        """Drop the prefetched batches, give their anchors back to the epoch, and draw no more."""
        self._ensure_ready()
        with self._dropping_prefetched() as drawn, self._locks()[0]:
            if self._sampling and (epochs := (sampler := self._sampling.sampler)._epochs):
                epochs.undo(getattr(sampler, "sampler", sampler), drawn)
            self._note_edits()
            yield

    def _drop_prefetched(self) -> None:
        with self._without_prefetched():
            pass

    def _note_edits(self) -> None:
        """Any batch that is prefetched from now on has the present settings."""
        self._edits_seen = self._edits()

    def _edits(self) -> tuple[Any, ...]:
        """This changes when a setting is assigned, or a transform is added."""
        return self._sampling and self._sampling.edits, self._transformed_keys()

    @property
    def sample_unit(self) -> WindowUnit:
        """What a window holds. One that is assigned holds from the next sample on."""
        self._ensure_ready()
        return self._unit

    @sample_unit.setter
    def sample_unit(self, unit: WindowUnit | None) -> None:
        if "_records" not in vars(self):
            self._given_unit = checked_unit(unit)
            return
        with self._without_prefetched():
            self._adopt(self.storage, self.sampler, self.writer, checked_unit(unit))

    def set_sampler(self, sampler: Any) -> Any:
        previous, install = self.sampler, super().set_sampler

        def change() -> None:
            with self._without_prefetched():
                self._adopt(self.storage, sampler, self.writer, self._given_unit)
                with self._current() as records:
                    priorities.hand_over(records, self.sampler, sampler)
            install(sampler)

        retry_then_raise(change)
        return previous

    def set_writer(self, writer: Any) -> Any:
        with self._without_prefetched():
            self._adopt(self.storage, self.sampler, writer, self._given_unit)
        previous = super().set_writer(writer)
        self._align_writer()
        self._take_locks(sharing=self.shared)  # The new writer's counters have locks of their own.
        return previous

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        with self._without_prefetched():
            self._adopt(storage, self.sampler, self.writer, self._given_unit)
            if storage is not self.storage:
                self._leave(self.storage)
                storage.attach(self)
                self.writer.register_storage(storage)
                self._reset_samplers(own=True)
        previous = super().set_storage(storage, collate_fn)
        self._align_writer()
        return previous

    def _reset_samplers(self, *, own: bool) -> None:
        """Tell the views' samplers, and perhaps the buffer's, that all records were replaced."""
        for reader in list(self._readers):
            if reader.sampler is self.sampler and not own:
                continue
            if isinstance(reader.sampler, (AnchorSampler, torchrl.SamplerWithoutReplacement)):
                start_afresh(reader.sampler)
            if reader._sampling and reader._sampling.sampler is not reader.sampler:
                reader._sampling.sampler.reset()

    def _align_writer(self) -> None:
        """The index has the ring's head. Checkpoints, and other buffers, read the writer's copy."""
        records, writer = self._records, self.writer
        if not self._read_only:
            width = records.columns.width if records.allocated else 1
            buffers.advance(writer, records.index.head // width, buffers.written(writer))

    def _share(self, *, many_writers: bool) -> None:
        self._records.share(many_writers=many_writers)
        self._take_locks(sharing=many_writers)

    def share(self, shared: bool = True) -> Any:
        if "_records" not in vars(self):
            return super().share(shared)
        if shared:
            with self._writers_held_off():  # A save that is under way could not stop new processes.
                self._records.share(many_writers=True)
        if shared != self.shared:
            super().share(shared)
        self._take_locks(sharing=shared)
        return self

    def as_dataset(self, *, num_batches: int | None = None) -> Any:
        dataset = super().as_dataset(num_batches=num_batches)
        self._share(many_writers=False)
        return dataset

    def _in_worker(self) -> None:
        columns = self._records.columns if self._records.allocated else None
        if self._forked_at is None and columns and len(columns.tensors) < len(columns.leaves):
            self._forked_at = self._records.index.version
