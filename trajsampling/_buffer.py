"""The replay buffer that joins index, sampler and unit."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensorclass, unravel_key
from torchrl.data import ImmutableDatasetWriter, RoundRobinWriter
from torchrl.data.replay_buffers import samplers as torchrl

from . import _checkpoint, _checks, _torchrl
from ._columns import leaves, nest
from ._eligible import no_anchor
from ._frames import FrameStack
from ._keys import DONE_KEY, TRAJ_KEY, Keys
from ._priorities import (
    PrioritizedSampler,
    as_priorities,
    check_slots,
    from_batch,
    largest,
    magnitudes,
)
from ._records import Records
from ._samplers import RandomSampler, SamplerWithoutReplacement, WindowSampler
from ._steps import Transition
from ._stock import Borrowed, drawer_for
from ._units import SampleUnit
from ._writes import Write, addressed, guard_frames

_INFO = (
    "index",
    "anchor_index",
    "index_generation",
    "validity_mask",
    "learning_mask",
    "priority_weight",
)


class ReplayBuffer(_torchrl.BufferBase):
    """TorchRL's ``TensorDictReplayBuffer``, with an index of which record follows which.

    Every sample carries ``index``, the slots read, and ``anchor_index``, the slot of the window's
    anchor. With a 2-D storage both end in a (time, environment) pair.

    Args:
        storage: A tensor, lazy tensor or lazy memmap storage with ``ndim`` 1 or 2. If it is
            already filled, it is indexed as it stands.
        sampler: Where windows start; by default a :class:`RandomSampler`.
        sample_unit: What a window holds; by default a :class:`Transition`.
        frames: A :class:`FrameStack`, to store single frames and sample stacks.
        batch_size: Anchors per batch.
        traj_key: The trajectory ids. With ``None``, each row of a write is one environment.
        step_key: The step numbers; if left out, ``"step_count"`` where the data has it. Without
            them, an id's records are numbered as they arrive.
        done_key: The flag that finishes a trajectory, or ``None``.
        source_key: An integer column that tells writers with colliding ids apart.
        **torchrl_options: As for TorchRL's buffer: ``transform``, ``prefetch``, ``generator``,
            ``shared``, ``priority_key`` and so on.

    >>> rb = ts.ReplayBuffer(
    ...     storage=LazyTensorStorage(100),
    ...     sample_unit=ts.Sequence(3, burn_in=1, layout="batch_time"),
    ...     batch_size=16,
    ... )
    >>> rb.can_sample()
    False
    >>> _ = rb.extend(ts.toy.environments([3, 5], [8]))
    >>> rb.sample().shape
    torch.Size([16, 4])
    """

    def __init__(
        self,
        *,
        storage: Any,
        sampler: Any = None,
        sample_unit: SampleUnit | None = None,
        frames: FrameStack | None = None,
        batch_size: int | None = None,
        traj_key: NestedKey | None = TRAJ_KEY,
        step_key: Any = ...,
        done_key: NestedKey | None = DONE_KEY,
        source_key: NestedKey | None = None,
        **torchrl_options: Any,
    ) -> None:
        if sample_unit is not None:
            if not isinstance(sample_unit, SampleUnit):
                raise TypeError(
                    f"sample_unit must be an instance of ts.SampleUnit, not {sample_unit!r}. In "
                    "place of TorchRL's units, use ts.Transition, ts.Sequence or ts.Goal."
                )
            _checks.window(
                sum(_checks.integer(n, getattr(sample_unit, n), 0) for n in ("history", "future"))
            )
        if frames is not None and not isinstance(frames, FrameStack):
            raise TypeError(f"frames must be a ts.FrameStack, not {frames!r}. See FrameStack.like.")
        if batch_size is not None:
            _checks.integer("batch_size", batch_size, 1)
        named = {
            "traj_key": traj_key,
            "step_key": step_key,
            "done_key": done_key,
            "source_key": source_key,
        }
        found: list[Any] = [
            k if k in (None, ...) else _checks.key(name, k) for name, k in named.items()
        ]
        self._keys, self._frames = Keys(*found), frames
        self._has_unit, self._unit = sample_unit is not None, sample_unit or Transition()
        sampler = RandomSampler() if sampler is None else sampler
        super().__init__(storage=storage, sampler=sampler, batch_size=batch_size, **torchrl_options)

    def _ready(self) -> None:
        self._adopt(self.storage, self.sampler, self.writer)

    def _adopt(self, storage: Any, sampler: Any, writer: Any) -> None:
        """Check these parts and make them ours, indexing the storage if it is new."""
        if not isinstance(writer, (RoundRobinWriter, ImmutableDatasetWriter)):
            raise TypeError(f"{type(writer).__name__} is not supported. Leave writer= out.")
        records = vars(self).get("_records")
        if records is None or records.storage is not storage:
            records = Records(storage, self._keys, self._frames)
        if self.dim_extend != storage.ndim - 1:
            raise ValueError(
                "Leave dim_extend out, and keep ndim: time is a write's last dimension."
            )
        drawer = drawer_for(sampler, unit=self._has_unit, frames=self._frames is not None)
        records.sync()
        if drawer:
            drawer._bind(records)
        if self.shared:
            records.share()
        self._records: Records = records
        self._drawer: WindowSampler | None = drawer
        anchors = drawer.sampler if isinstance(drawer, Borrowed) else drawer
        self._prioritized = isinstance(anchors, (PrioritizedSampler, torchrl.PrioritizedSampler))
        self._stamped = self._prioritized or writer.tracks_generations

    @contextmanager
    def _current(self) -> Iterator[Records]:
        with self._locked():
            self._records.sync()
            yield self._records

    def set_sampler(self, sampler: Any) -> Any:
        with self._dropping_prefetched(), self._locked():
            self._adopt(self.storage, sampler, self.writer)
        return super().set_sampler(sampler)

    def set_writer(self, writer: Any) -> Any:
        with self._locked():
            self._adopt(self.storage, self.sampler, writer)
        return super().set_writer(writer)

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        with self._dropping_prefetched(), self._locked():
            self._adopt(storage, self.sampler, self.writer)
            storage.attach(self)
            self.writer.register_storage(storage)
        return super().set_storage(storage, collate_fn)

    def share(self, shared: bool = True) -> ReplayBuffer:
        if shared and self.initialized:
            self._records.share()
        return self if shared and self.shared and self.initialized else super().share(shared)

    # Writing

    def extend(
        self,
        data: TensorDictBase,
        *,
        source: str | int | None = None,
        update_priority: bool | None = None,
    ) -> torch.Tensor:
        """Write ``[..., T]`` records, and return their index. A refused write changes nothing.

        Args:
            data: Steps along the last dimension, environments along the others. A collector's
                padding is left out.
            source: A name or number for this writer, if another's ids may collide with its own.
            update_priority: ``False`` ignores a ``td_error`` in the data.
        """
        return self._append(data, source, update_priority is not False, timed=True)

    def add(self, data: TensorDictBase, *, source: str | int | None = None) -> torch.Tensor:
        """Write one record, or one step of ``[E]`` environments, and return its index."""
        return self._append(data, source, True, timed=False)

    def _no_index(self) -> torch.Tensor:
        return torch.zeros((0, 2) if self.storage.ndim == 2 else 0, dtype=torch.long)

    def _incoming(self, data: Any) -> Any:
        if not isinstance(data, TensorDictBase):
            fix = ".to_tensordict()" if is_tensorclass(data) else "TensorDict(data, batch_size=...)"
            fix = "torch.stack(data)" if isinstance(data, list) else fix
            raise TypeError(
                f"A write must be a TensorDict, not a {type(data).__name__}. Use {fix}."
            )
        return self.transform.inv(data) if len(self.transform) else data

    def _append(self, data: Any, source: Any, use_priority: bool, *, timed: bool) -> torch.Tensor:
        data = self._incoming(data)
        if data is None or not data.batch_size.numel():
            return self._no_index()
        if isinstance(self.writer, ImmutableDatasetWriter):
            raise RuntimeError("This buffer's ImmutableDatasetWriter allows no writes.")
        shape = data.batch_size
        if timed and (not shape or (len(shape) > 1 and "time" in data.names[:-1])):
            raise ValueError(
                "extend() takes [..., T] data with time last. Use add() for a single step, and "
                "transpose data whose 'time' dimension comes earlier."
            )
        write = Write(
            self._records, data, (shape[:-1] if timed else shape).numel(), source, self.priority_key
        )
        errors = self._errors_for_torchrl(write) if use_priority else None
        with self._current() as records:
            slots, head, rows = write.append(use_priority=use_priority)
            if not rows:
                return self._no_index()
            _torchrl.advance(self.writer, head, rows)
            index = self._announce(slots)
            self.sampler.extend(index)
            if errors is not None:
                self.sampler.update_priority(
                    records.index(write.slots), errors, storage=self.storage
                )
        if self._drawer is None:
            self._wake_waiters()
        return index if shape else index[0]

    def _errors_for_torchrl(self, write: Write) -> torch.Tensor | None:
        if (
            isinstance(self.sampler, torchrl.PrioritizedSampler)
            and self.priority_key in write.entries
        ):
            errors, real = write.entries[self.priority_key], self._keys.real(write.entries)
            return torch.tensor(
                magnitudes(errors, len(errors), slice(None) if real is None else real)
            ).float()
        return None

    def _announce(self, slots: Any) -> torch.Tensor:
        index = self._records.index(slots)
        if self.writer.tracks_generations:
            _torchrl.bump_generations(
                self.writer, torch.tensor(np.unique(slots // self._records.columns.width))
            )
        for buffer in _torchrl.buffers_of(self.storage):
            if buffer is not self:
                buffer.mark_update(index)
            elif not isinstance(self.sampler, WindowSampler):
                self.sampler.mark_update(index, storage=self.storage)
        return index

    def mark_update(self, index: Any) -> None:
        with self._thread_lock():
            self._records.announce(index)
        super().mark_update(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str) or (isinstance(index, tuple) and isinstance(index[0], str)):
            self.set_(index, value)
        elif (value := self._incoming(value)) is not None and value.batch_size.numel():
            write = Write(
                self._records, value, value.batch_size[:-1].numel(), None, self.priority_key
            )
            with self._current() as records:
                slots = addressed(records, index).reshape(-1)
                if write.replace(slots):
                    self._announce(slots)

    @contextmanager
    def _editing(self, keys: list[NestedKey]) -> Iterator[None]:
        """Around an edit in place: unless it touches a label, spare the next sample a scan."""
        keys = [unravel_key(key) for key in keys]
        with self._current() as records:
            guard_frames(records, keys)
            labelling = records.keys.used(records.columns.leaves).values()
            yield
            if not any(key in labelling or key not in records.columns.leaves for key in keys):
                records.accept()

    def set_(self, key: NestedKey, value: Any) -> ReplayBuffer:
        with self._editing([key]):
            return super().set_(key, value)

    def set_at_(self, key: NestedKey, value: Any, index: Any) -> ReplayBuffer:
        with self._editing([key]):
            return super().set_at_(key, value, index)

    def update_(self, input_dict_or_td: Any, clone: bool = False, **kwargs: Any) -> ReplayBuffer:
        with self._editing(list(leaves(TensorDict(input_dict_or_td), {}))):
            return super().update_(input_dict_or_td, clone, **kwargs)

    def update_if_present(self, *, index: Any, generation: Any, patch: Any, **kwargs: Any) -> Any:
        if self._drawer and self.writer.tracks_generations:
            generation = self._writers_generation(index, generation)
        # TorchRL takes the process lock itself, and that one is not reentrant.
        with nullcontext() if self.shared else self._editing(list(leaves(TensorDict(patch), {}))):
            return super().update_if_present(
                index=index, generation=generation, patch=patch, **kwargs
            )

    def _writers_generation(self, index: Any, generation: Any) -> torch.Tensor:
        """Samples carry the index's generations. The writer counts only the writes that it saw."""
        with self._current() as records:
            slots = check_slots(records, records.slots(index).reshape(-1))
            given = torch.as_tensor(generation).numpy(force=True).reshape(-1)
            if len(given) != len(slots):
                raise ValueError(f"Got {len(given)} generations for {len(slots)} records.")
            live = (records.layout.generation[slots] == given) & (records.layout.row[slots] >= 0)
            rows = torch.from_numpy(slots // records.columns.width)
            _torchrl.bump_generations(self.writer, rows[self.writer.generations_of(rows) < 0])
            return self.writer.generations_of(rows).where(torch.from_numpy(live), -1)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop all records, all memory of ids, and any prefetched batches."""
        with self._dropping_prefetched():
            super().empty(empty_write_count)
            with self._current():
                if self._drawer:
                    self._drawer._forget()

    # Sampling

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        """Draw a batch of windows. ``wait=True`` blocks until an anchor is eligible."""
        self._ensure_ready()
        if self._drawer is None:
            return super().sample(batch_size, return_info, *args, **kwargs)
        if batch_size is not None:
            _checks.integer("batch_size", batch_size, 1)
        kwargs.pop("include_info", None)
        return self._sample_as_is(batch_size, return_info, **kwargs)

    def _own_sample(self, batch_size: int) -> tuple[TensorDict, dict[Any, Any]] | None:
        records, drawer = self._records, self._drawer
        if drawer is None:
            return None
        records.sync()
        if not len(records.layout):
            raise no_anchor(records, drawer, "")
        records.generator = _torchrl.generator_of(self)
        window = drawer._window(records, self._unit, batch_size)
        entries, slots, columns = window._entries, window._slots, records.columns
        window._put("index", records.pairs(slots))
        window._put("anchor_index", records.pairs(window._spread(window._anchors)))
        if self._stamped:
            where = slots.numpy(force=True) if isinstance(slots, torch.Tensor) else slots
            window._put("index_generation", records.layout.generation[where].astype(np.int64))
        timed = slots.ndim == 2
        batch = nest(entries, tuple(slots.shape), columns.groups, columns.contents.device, timed)
        info = {key: value for key, value in _torchrl.children(batch) if key in _INFO}
        if drawer._epoch:
            info["epoch"] = drawer._epoch
        return batch, info

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether :meth:`sample` has an eligible anchor to draw."""
        self._ensure_ready()
        if self._drawer is None:
            return super().can_sample(batch_size)
        with self._current() as records:
            count = batch_size or self.batch_size
            return len(records.layout) > 0 and self._drawer._can_draw(records, self._unit, count)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        self._ensure_ready()
        if self._drawer is None:
            return super().wait_until_sampleable(min_items, timeout, cancel_event)
        # Polling, because a process killed while it waits on a condition blocks all writers.
        deadline = (
            np.inf if timeout is None else time.monotonic() + _checks.number("timeout", timeout)
        )
        while not self.can_sample(min_items):
            if not self.is_alive:
                raise RuntimeError("The buffer was shut down before an anchor became eligible.")
            if time.monotonic() >= deadline or (cancel_event is not None and cancel_event.is_set()):
                return False
            time.sleep(0.002)
        return True

    def eligible_anchors(self) -> torch.Tensor:
        """The index of every record that can be an anchor, in slot order. This reads all slots."""
        with self._current() as records:
            if not len(records.layout):
                return self._no_index()
            drawer = self._drawer or RandomSampler()
            return records.index(drawer._all_anchors(records, self._unit, self.batch_size))

    def __iter__(self) -> Iterator[Any]:
        self._ensure_ready()
        drawer = self._drawer
        if not isinstance(drawer, SamplerWithoutReplacement) or self.batch_size is None:
            yield from super().__iter__()
            return
        while True:
            batch, info = self.sample(return_info=True)
            yield batch
            # Asked only now, since the rest of the epoch may have been evicted in the meantime.
            if (queued := self._next_prefetched()) is None:
                with self._current() as records:
                    more = drawer._continues(records, self._unit, self.batch_size)
            else:
                more = queued["epoch"] == info["epoch"]
            if not more:
                return

    # Priorities

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of these slots. A slot that is named twice takes the larger value."""
        sampler = self.sampler
        if not isinstance(sampler, PrioritizedSampler):
            return super().update_priority(index, priority)
        with self._current() as records:
            slots, values = records.slots(index).reshape(-1), as_priorities(priority).reshape(-1)
            if len(values) not in (1, len(slots)):
                raise ValueError(
                    f"Got {len(values)} priorities for {len(slots)} slots. Give one each."
                )
            if ((slots < 0) | (slots >= len(records.layout))).any():
                raise IndexError(f"An index lies outside the {len(records.layout)} stored records.")
            sampler._update(records, slots, np.broadcast_to(values, slots.shape))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set priorities from a sampled batch's ``abs(td_error)``, where ``learning_mask`` holds.

        Updates for records that have been overwritten since are dropped. With a sampler that has
        no priorities this does nothing.
        """
        sampler = self.sampler
        if isinstance(sampler, PrioritizedSampler):
            with self._current() as records:
                sampler._update(
                    records, *from_batch(records, data, self.priority_key, sampler.per, sampler.eta)
                )
        elif self._prioritized and isinstance(self._drawer, Borrowed) and self._drawer.conditioned:
            with self._current() as records:
                slots, values = largest(
                    *from_batch(records, data, self.priority_key, "sequence", 1)
                )
                if len(slots):
                    sampler.update_priority(
                        records.index(slots), torch.tensor(values).float(), storage=self.storage
                    )
        else:
            super().update_tensordict_priority(data)

    # Checkpoints

    def _our_part(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._records.sync()
        arrays = _checkpoint.arrays_of(self._records) | (
            self._drawer._state() if self._drawer else {}
        )
        return _checkpoint.describe(self._records, self.sampler), arrays

    def dumps(self, path: Any) -> None:
        """Save to a folder. If this fails half-way, its previous checkpoint stays whole."""
        with self._paused():
            _checkpoint.save(Path(path), *self._our_part(), super().dumps)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole buffer in memory, which later writes leave alone."""
        with self._paused():
            header, arrays = self._our_part()
            state = super().state_dict()
            _torchrl.detach_storage(state)
        return state | _checkpoint.to_dict(header, arrays)

    def loads(self, path: Any) -> None:
        """Load a folder saved by this class or by a stock buffer. A refusal changes nothing."""
        folder, checkpoint = _checkpoint.read(Path(path))
        load = super().loads
        self._load(
            checkpoint, lambda: load(folder), lambda sampler: sampler.loads(folder / "sampler")
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Like :meth:`loads`, for the result of ``state_dict()``."""
        load, checkpoint = super().load_state_dict, _checkpoint.from_dict(state_dict)
        self._load(
            checkpoint,
            lambda: load(state_dict),
            lambda sampler: sampler.load_state_dict(_torchrl.sampler_state(state_dict)),
        )

    def _load(
        self,
        checkpoint: _checkpoint.Checkpoint,
        load: Callable[[], None],
        try_on: Callable[[Any], None],
    ) -> None:
        with self._paused():
            records, contents = self._records, checkpoint.saved.contents
            records.attach()
            arrays = _checkpoint.check(records, self.sampler, checkpoint)
            if checkpoint.header is None and not isinstance(self.sampler, WindowSampler):
                try:
                    try_on(copy.deepcopy(self.sampler))
                except Exception as error:
                    raise _checkpoint.refusal(
                        f"its sampler is another ({error!r}). Use the same."
                    ) from error
            if contents is not None and not records.allocated:
                _torchrl.allocate(self.storage, contents[0].clone())
            load()
            _checkpoint.restore(records, checkpoint.saved, arrays)
            if self._drawer:
                self._drawer._restore(arrays)
        self._wake_waiters()
