"""The replay buffer that joins index, sampler and unit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key

from .. import _checks
from ..adapter import storages
from ..checkpoint import files, loading, saving
from ..samplers.uniform import RandomSampler
from ..store import write
from ..store.dicts import as_tensordict
from ..store.frames import FrameStack
from ..store.incoming import Incoming
from ..store.keys import DONE_KEY, TRAJ_KEY, Keys
from ..store.sync import announce, sync
from ..store.values import as_array
from ..units.base import WindowUnit
from . import copying, edits
from .append import ADD, EXTEND
from .reader import BufferReader
from .setup import checked_keys, checked_unit
from .view import View


class ReplayBuffer(BufferReader):
    """TorchRL's ``TensorDictReplayBuffer``, with an index of which record follows which.

    Every sample carries ``index``, the slots read, and ``anchor_index``, the slot of the window's
    anchor. With a 2-D storage both end in a (time, environment) pair. ``index_generation`` lets
    the buffer recognise the batch when it comes back: pass it on unchanged.

    Args:
        storage: A tensor, lazy tensor or lazy memmap storage with ``ndim`` 1 or 2, or an
            :class:`ArrayStorage`. If it is already filled, it is indexed as it stands.
        sampler: Where windows start; by default a :class:`RandomSampler`.
        sample_unit: What a window holds; by default a :class:`Transition`.
        frames: A :class:`FrameStack`, to store single frames and sample stacks.
        batch_size: Anchors per batch.
        traj_key: The trajectory ids. With ``None``, each row of a write is one environment.
        step_key: The step numbers; if left out, ``"step_count"`` where the data has it. Without
            them, an id's records are numbered as they arrive.
        done_key: The flag that finishes a trajectory, or ``None``.
        source_key: An integer column that names each record's writer. Ids of different writers
            never join, even where no observation tells them apart.
        env_key: An integer column that says which environment a record is from. It takes the
            place of the row, so a write may hold any environments in any order.
        join_keys: The entries that must chain. Two steps are joined only if the later one's
            entries equal the earlier one's under ``"next"``. Left out, they are the observations
            that are stored under ``"next"`` too, and do chain as a rule. ``()`` trusts the labels.
        where: A boolean column. Only records where it is true are anchors or random goals.
        keys: The stored entries that a batch holds; by default all. A group stands for all of its
            entries. The others are not read, unless a field asks for them. Masks, flags and
            indices are always there.
        priority_key: The entry that priorities are read from, in a batch that is given to
            :meth:`update_tensordict_priority` and in a write. By default it is ``"td_error"``.
        **torchrl_options: As for TorchRL's buffer: ``transform``, ``prefetch``, ``generator``,
            ``shared`` and so on.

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
        sample_unit: WindowUnit | None = None,
        frames: FrameStack | None = None,
        batch_size: int | None = None,
        traj_key: NestedKey | None = TRAJ_KEY,
        step_key: Any = ...,
        done_key: NestedKey | None = DONE_KEY,
        source_key: NestedKey | None = None,
        env_key: NestedKey | None = None,
        join_keys: Any = ...,
        where: NestedKey | None = None,
        keys: Sequence[NestedKey] | None = None,
        **torchrl_options: Any,
    ) -> None:
        self._given_unit = checked_unit(sample_unit)
        if frames is not None and not isinstance(frames, FrameStack):
            raise TypeError(f"frames must be a ts.FrameStack, not {frames!r}. See FrameStack.like.")
        if batch_size is not None:
            _checks.integer("batch_size", batch_size, 1)
        named = {
            "traj_key": traj_key,
            "step_key": step_key,
            "done_key": done_key,
            "source_key": source_key,
            "env_key": env_key,
        }
        found: list[Any] = [
            k if k in (None, ...) else _checks.key(name, k) for name, k in named.items()
        ]
        if join_keys is not ...:
            empty = isinstance(join_keys, (list, tuple)) and not join_keys
            join_keys = () if empty else _checks.keys("join_keys", join_keys)
        self._keys, self._frames = Keys(*found, join_keys), frames  # type: ignore[call-arg]
        self._where = None if where is None else _checks.key("where", where)
        self._batch_keys = checked_keys(keys)
        sampler = RandomSampler() if sampler is None else sampler
        super().__init__(storage=storage, sampler=sampler, batch_size=batch_size, **torchrl_options)

    def view(
        self,
        *,
        sampler: Any = None,
        sample_unit: WindowUnit | None = None,
        batch_size: int | None = None,
        where: NestedKey | None = None,
        keys: Sequence[NestedKey] | None = None,
        transform: Any = None,
    ) -> View:
        """A second reader of the same records. What is left out is as in this buffer now.

        It shares the storage, index, frames, priorities, generator and lock, copies no record, and
        sees every write. It has the buffer's sampling, priority and write-back methods, and does
        not prefetch. A checkpoint holds no view, and views stay valid after :meth:`loads`.

        Args:
            sampler: By default a fresh copy of the buffer's. If that shapes its own windows and
                the view has a unit, a :class:`RandomSampler`.
            sample_unit: By default the buffer's, unless the view's sampler shapes its own.
            batch_size: Anchors per batch.
            where: A boolean column, in place of the buffer's.
            keys: The stored entries that its batches hold, in place of the buffer's.
            transform: In place of the buffer's.

        >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), batch_size=4)
        >>> sequences = rb.view(sample_unit=ts.Sequence(3, layout="batch_time"), batch_size=2)
        >>> _ = rb.extend(ts.toy.episodes(5))
        >>> rb.sample().shape, sequences.sample().shape
        (torch.Size([4]), torch.Size([2, 3]))
        """
        if hasattr(self, "__ray_ready__"):
            raise TypeError(
                "A view cannot leave a Ray actor: it would be a copy that sees no write. Give the "
                "actor's buffer the unit that you need, or start another actor."
            )
        self._ensure_ready()
        return View(self, sampler, sample_unit, batch_size, where, keys, transform)

    # Writing

    def extend(
        self,
        data: TensorDictBase | Mapping[Any, Any] | ReplayBuffer,
        *,
        source: str | int | None = None,
        update_priority: bool | None = None,
    ) -> torch.Tensor:
        """Write ``[..., T]`` records, and return their index. A refused write changes nothing.

        ``data`` may also be another buffer with the same keys: that is how a buffer grows, shrinks
        or is merged. Its records are copied as they are stored, without transforms, oldest first,
        and as many of the newest as fit. They keep their trajectories, steps and priorities, and
        are never joined to records that are here already.

        Args:
            data: Steps along the last dimension, environments along the others. A collector's
                padding is left out. It may be a nested dict, as for :meth:`add`.
            source: A name or number for this writer, if another's ids may collide with its own.
            update_priority: ``False`` ignores a ``td_error`` in the data, or the priorities of
                another buffer.

        >>> small = ts.ReplayBuffer(storage=LazyTensorStorage(4))
        >>> _ = small.extend(ts.toy.episodes(3)), small.extend(ts.toy.episodes(1, 2)[1:])
        >>> large = ts.ReplayBuffer(storage=LazyTensorStorage(100))
        >>> _ = large.extend(small)
        >>> ts.toy.spell(small[:]), ts.toy.spell(large[:])
        ('b1 a1 a2 b0', 'a1 a2 b0 b1')
        """
        self._ensure_ready()
        if isinstance(data, BufferReader):
            return copying.copy_records(self, data, source, update_priority is not False)
        if self._has_transforms():
            data = self.transform.inv(as_tensordict(data, self._records, timed=True))
            if data is None:
                return self._records.no_index()
        call = EXTEND._replace(uses_priority=False) if update_priority is False else EXTEND
        return self._appender.append(self, data, source, call)

    def add(
        self, data: TensorDictBase | Mapping[Any, Any], *, source: str | int | None = None
    ) -> torch.Tensor:
        """Write one record, or one step of ``[E]`` environments, and return its index.

        ``data`` is a TensorDict, or a nested dict of tensors, NumPy values and Python numbers. A
        dict's done flag shows which dimensions are the batch's. Python's floats are stored in
        torch's default dtype. A reward, flag or step count of one number gains a last dimension
        of 1, as from a collector.

        >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), traj_key=None)
        >>> following = {"observation": [0.5, 1.0], "reward": 1, "done": False}
        >>> rb.add({"observation": [0.0, 1.0], "action": 1, "next": following})
        tensor(0)
        >>> rb.sample(2)["next", "reward"]
        tensor([[1.],
                [1.]])
        """
        self._ensure_ready()
        if not self._has_transforms():
            return self._appender.append(self, data, source, ADD)
        step = as_tensordict(data, self._records, timed=False)
        # Transforms take the last dimension to be time.
        if (data := self.transform.inv(step.unsqueeze(-1))) is None:
            return self._records.no_index()
        call = ADD._replace(timed=data.ndim > step.ndim, ndim=step.ndim)
        return self._appender.append(self, data, source, call)

    def mark_update(self, index: Any) -> None:
        with self._locks()[0]:
            announce(self._records, index)
        super().mark_update(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str) or (isinstance(index, tuple) and isinstance(index[0], str)):
            self._assign_column(unravel_key(index), value)
        else:
            self._ensure_ready()
            value = as_tensordict(value, self._records, timed=False)
            self._assign(index, self.transform.inv(value) if self._has_transforms() else value)

    def _assign(self, index: Any, value: Any) -> None:
        if value is not None and value.batch_size.numel():
            rows = value.batch_size[:-1].numel()
            incoming = Incoming(self._records, value, rows, None, self.priority_key)
            with self._changing() as records:
                slots = edits.addressed(records, index)
                store = partial(write.replace, records, incoming, slots)
                write.store_then_notify(
                    records, store, partial(self._appender.announce, self, slots)
                )

    def _assign_column(self, key: NestedKey, value: Any) -> None:
        """``rb[key]`` is ``[environment, time]``, where ``set_`` takes the storage's layout."""
        with self._current() as records:
            records.check_writable()
            size, columns = len(edits.addressed(records, slice(None))), records.columns
        shape = (columns.width, size // columns.width)[-columns.ndim :]
        column = TensorDict(batch_size=shape).set(key, value)
        if key in columns.contents.keys(True):
            self.set_(key, (column.transpose(0, 1) if columns.ndim == 2 else column).get(key))
        else:
            self._assign(slice(None), column)

    def _edit(self, given: Any, change: Callable[[], Any], index: Any = ...) -> Any:
        with self._changing() as records:
            edits.edit(records, given, edits.in_rows(records, index), change)
        return self

    def set_(self, key: NestedKey, value: Any) -> Any:
        return self._edit({key: value}, partial(super().set_, key, value))

    def set_at_(self, key: NestedKey, value: Any, index: Any) -> Any:
        return self._edit({key: value}, partial(super().set_at_, key, value, index), index)

    def update_(self, input_dict_or_td: Any, clone: bool = False, **kwargs: Any) -> Any:
        self._ensure_ready()
        self._records.check_writable()
        given = edits.for_update(self.storage[:], input_dict_or_td, kwargs.get("keys_to_update"))
        return self._edit(given, partial(super().update_, input_dict_or_td, clone, **kwargs))

    def update_if_present(self, *, index: Any, generation: Any, patch: Any, **kwargs: Any) -> Any:
        update = super().update_if_present
        if not self.writer.tracks_generations:  # TorchRL says what is needed.
            return update(index=index, generation=generation, patch=patch, **kwargs)
        with self._changing() as records, self._lock_held():
            if self._sampling:
                generation = edits.writers_generation(records, self.writer, index, generation)
            options = kwargs | {"generation": generation}
            return edits.conditionally(records, update, index, patch, options)

    def drop_episodes(self, index: Any) -> None:
        """Take the trajectories of these records out of every sample, for good.

        ``index`` may name any of a trajectory's records, as the ``index`` of :meth:`episodes`
        does. This holds for views and for other buffers on the storage too, and a checkpoint keeps
        it. The slots stay taken until the ring comes round to them, so ``len(rb)`` and ``rb[:]`` do
        not change. A step that is written later is kept, even if its trajectory was dropped.

        >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9))
        >>> _ = rb.extend(ts.toy.episodes(3, 1, 2))
        >>> episodes = rb.episodes()
        >>> rb.drop_episodes(episodes["index"][episodes["length"] < 2])
        >>> ts.toy.spell(rb.windows(rb.eligible_anchors()))
        'a0 a1 a2 c0 c1'
        """
        with self._changing() as records:
            if np.size(index := as_array(index)):
                edits.drop_trajectories(records, records.slots(index).ravel())
        self._drop_prefetched_of_storage(own=True)

    def _drop_prefetched_of_storage(self, *, own: bool) -> None:
        """Any buffer on the storage may have prefetched records that are gone now."""
        for buffer in list(storages.buffers_of(self.storage)):
            if isinstance(buffer, BufferReader) and (own or buffer is not self):
                buffer._drop_prefetched()

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop all records and any prefetched batches, and free all ids for new trajectories.

        A record that continues an episode from before this call is not taken for a step 0, if its
        step number, ``is_init`` or observations show that.
        """
        empty = super().empty
        self._ensure_ready()
        self._records.check_writable()

        def change() -> None:
            empty(empty_write_count)
            for records in (self._records, *self._records.siblings()):
                records.index.loading = False
            sync(self._records)
            self._reset_samplers(own=True)

        self._wait_for_save()
        with self._dropping_prefetched(), self._all_locked(), self._lock_held():
            write.retry_then_raise(change)
        self._drop_prefetched_of_storage(own=False)

    # Saving

    def dumps(self, path: Any) -> None:
        """Save to a folder. However this ends, the folder holds a whole checkpoint.

        It costs what is stored. Writers wait for it, while samplers and priority updates go on.
        """
        saving.to_folder(self, Path(path), super().dumps)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole buffer in memory, which later writes leave alone."""
        return saving.to_dict(self, super().state_dict)

    def loads(self, path: Any) -> None:
        """Load a folder saved by this class or by a stock buffer. A refusal changes nothing.

        If the buffer was built on a memory-mapped data set, its files are never written to.
        """
        with files.opened(Path(path), self.storage) as checkpoint:
            self._load(checkpoint, super().loads)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Like :meth:`loads`, for the result of ``state_dict()``."""
        self._load(files.from_dict(state_dict), super().load_state_dict)

    def _load(self, checkpoint: files.Checkpoint, stock_load: Callable[[Any], None]) -> None:
        with self._paused() as failed_prefetches:
            loading.install(self, checkpoint, stock_load)
            self._note_edits()
            self._reset_samplers(own=False)  # The checkpoint has set this buffer's sampler.
            loading.finish(self._records)
            self._claim_prefetched()
            self._wake_waiters()
            failed_prefetches.clear()
        self._drop_prefetched_of_storage(own=False)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():  # The new process shares the records, and needs no copy.
            return super().__getstate__()
        with self._paused():
            state = super().__getstate__()
            tied = [self.storage, self.writer, self._records, self._sampling, self._appender]
            kept = [self, self.sampler, self._unit, self._frames]
            return state if self._read_only else saving.to_pickle(state, self._records, tied, kept)
