"""A write at the ring's head, from top to bottom: in the fused way or the general one."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import ImmutableDatasetWriter, PrioritizedSampler

from ..adapter import buffers, storages
from ..index.arrays import Array
from ..index.labels import NO_INTS
from ..store import write
from ..store.dicts import as_tensordict
from ..store.fused import WriteProgram, cache_key
from ..store.incoming import Incoming
from ..store.programs import Programs
from ..store.records import Records
from ..store.sync import sync
from . import priorities


class Call(NamedTuple):
    """How a write was asked for."""

    is_add: bool
    timed: bool  # whether the data's last dimension is time
    uses_priority: bool = True
    ndim: int | None = None  # the data's ndim before inverse transforms; None if there are none


ADD, EXTEND = Call(is_add=True, timed=False), Call(is_add=False, timed=True)


def _shaped(slots: Array, unbatched: bool) -> Array:
    """A single record without a batch dimension gets an index without one."""
    return slots.reshape(()) if unbatched and len(slots) == 1 else slots


class Appender:
    """Writes records, and tells TorchRL's writer and samplers of them."""

    def __init__(self, records: Records, sampler: Any, writer: Any, overridden: set[str]) -> None:
        """``overridden`` names the buffer's methods that a subclass wants to have called."""
        self.records, self.sampler, self.writer = records, sampler, writer
        self._overridden, self.programs = overridden, Programs()

    def append(self, buffer: Any, data: Any, source: Any, call: Call) -> torch.Tensor:
        """Write a TensorDict or a dict, after any inverse transforms. Returns its index."""
        schema, values = storages.unpack(data)
        kind, index = (call, source is None, buffer.priority_key, *schema), None

        # The fused way, if a program has been bound to this kind of write and accepts this one.
        # The lookup needs the locks, because another thread may be replacing the programs.
        if self.programs:
            records = self.records
            writing_threads, writing_processes, threads, processes = buffer._write_locks()
            with writing_threads, writing_processes, threads, processes:
                program, slots = self.programs.get(kind) or (None, NO_INTS)
                # sync() is true if the index needed no repair.
                if program and sync(records) and program.stage(values, source):
                    notify = partial(self._notify, buffer, slots, call)
                    index = write.store_then_notify(records, program.run, notify)

        if index is None:
            index = self._append_generally(buffer, data, source, call, kind, schema)
        if buffer._sampling is None:  # Only TorchRL's samplers wait to be woken.
            buffer._wake_waiters()
        return index

    def _append_generally(
        self,
        buffer: Any,
        data: Any,
        source: Any,
        call: Call,
        kind: tuple[Any, ...],
        schema: list[Any],
    ) -> torch.Tensor:
        # Check.
        records, key = self.records, buffer.priority_key
        data = as_tensordict(data, records, timed=call.timed)
        if not (count := data.batch_size.numel()):
            return records.no_index()
        if not call.is_add and (not data.ndim or "time" in data.names[:-1]):
            raise ValueError(
                "extend() takes [..., T] data with time last. Use add() for a single step, and "
                "transpose data whose 'time' dimension comes earlier."
            )
        if isinstance(self.writer, ImmutableDatasetWriter):
            raise RuntimeError("This buffer's ImmutableDatasetWriter allows no writes.")
        rows = count // data.shape[-1] if call.timed else count
        given_ndim = data.ndim if call.ndim is None else call.ndim
        unbatched = call.is_add and given_ndim == 0
        incoming = Incoming(records, data, rows, source, key)
        incoming.drop_padding()
        if not len(incoming.envs):
            return records.no_index()

        # Priorities that come with the records go to a subclass's update_priority, to TorchRL's
        # PrioritizedSampler, or into our own trajectory index.
        torchrl_prioritized, written_priorities = isinstance(self.sampler, PrioritizedSampler), None
        if call.uses_priority and (torchrl_prioritized or records.index.prioritized):
            written_priorities = incoming.priorities(
                self.sampler.reduction if torchrl_prioritized else "max"
            )
        calls_override = written_priorities is not None and "update_priority" in self._overridden
        priorities_to_store = None if calls_override else written_priorities

        writing_threads, writing_processes, threads, processes = buffer._write_locks()
        with writing_threads, writing_processes, threads, processes:
            undisturbed = sync(records)
            slots, index = self.store(buffer, incoming, priorities_to_store, call, unbatched)
            if undisturbed and written_priorities is None:
                self.programs.renew(cache_key(records))
                make = partial(WriteProgram, records, self.writer, schema, rows, count, key)
                self.programs.offer(kind, lambda: (one := make(), _shaped(one.in_order, unbatched)))
        if calls_override:
            buffer.update_priority(
                records.torchrl_index(slots), torch.as_tensor(written_priorities)
            )
        return index

    def store(
        self,
        buffer: Any,
        incoming: Incoming,
        given_priorities: Array | None,
        call: Call = EXTEND,
        unbatched: bool = False,
    ) -> tuple[Array, torch.Tensor]:
        """Write records in the general way. The caller has the locks.

        Returns their slots in the data's order, and their index. The index is in the storage's
        order, which for a 2-D storage is not the data's.
        """
        records, written = self.records, buffers.written(self.writer)
        slots, in_order, span = write.next_slots(records, incoming)

        # write.write gives each record its trajectory and step (label), copies the tensors (store),
        # and then lets samplers see the records (commit).
        store = partial(write.write, records, incoming, slots, given_priorities, span=span)

        def notify() -> torch.Tensor:
            width = records.columns.width
            buffers.advance(self.writer, records.index.head // width, written + len(slots) // width)
            index = self._notify(buffer, _shaped(in_order, unbatched), call)
            if given_priorities is not None and isinstance(self.sampler, PrioritizedSampler):
                priorities.update_torchrl_sampler(records, self.sampler, slots, given_priorities)
            return index

        return slots, write.store_then_notify(records, store, notify)

    def _notify(self, buffer: Any, in_order: Array, call: Call) -> torch.Tensor:
        storages.copy_newest_row(self.records.storage)
        index = self.announce(buffer, in_order.copy())
        (self.sampler.add if call.is_add else self.sampler.extend)(index)
        return index

    def announce(self, buffer: Any, slots: Array) -> torch.Tensor:
        """Tell every buffer on the storage that these slots hold new records."""
        records, index = self.records, self.records.torchrl_index(slots)
        if self.writer.tracks_generations:
            rows = np.unique(slots // records.columns.width)
            buffers.bump_generations(self.writer, torch.tensor(rows))
        for other in storages.buffers_of(records.storage):
            if other is not buffer or "mark_update" in self._overridden:
                other.mark_update(index)
            else:
                self.sampler.mark_update(index, storage=records.storage)
        return index
