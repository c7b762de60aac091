"""What a buffer and its views both do: sample, set priorities, and write entries back."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key

from .. import _checks
from ..adapter.samplers import draw_from
from ..adapter.storages import entry, picked
from ..index.arrays import Array
from ..index.priorities import set_priorities
from ..read import drawings
from ..read.sampling import Sampling
from ..samplers.prioritized import PrioritizedSampler
from ..samplers.uniform import RandomSampler
from ..store.entries import Entries
from ..store.sync import sync
from ..store.values import as_array
from ..store.write import patch
from ..units.eligible import EMPTY
from . import priorities, queries, write_back
from .setup import BufferSetup, check_whole
from .stock_samplers import StockAnchorSampler
from .write_back import KeysToWrite

_INFO = "index anchor_index index_generation validity_mask learning_mask priority_weight".split()


class BufferReader(BufferSetup):
    def sample(
        self, batch_size: int | None = None, return_info: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        """Draw a batch of windows.

        Args:
            batch_size: How many anchors to draw; by default the buffer's own ``batch_size``.
            return_info: Also return TorchRL's dict with the index and the masks.
            wait: Block until an anchor is eligible, as a learner must while its collectors start.
            timeout: With ``wait=True``, the most seconds to wait. Then ``TimeoutError`` is raised.
        """
        self._ensure_ready()
        if self._sampling is None:
            return super().sample(batch_size, return_info, *args, **kwargs)
        if batch_size is not None:
            _checks.integer("batch_size", batch_size, 1)
        kwargs.pop("include_info", None)
        if self._prefetches:
            self._refresh()
        return self._sample_as_is(batch_size, return_info, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        self._ensure_ready()
        self._records.check_copy_is_current()
        return super().__getitem__(index)

    def _refresh(self) -> dict[Any, Any] | None:
        """Drop prefetched batches that are out of date. Returns the info of the next one."""
        if self._edits() != self._edits_seen:
            self._drop_prefetched()
        return self._next_prefetched()

    def _own_sample(self, batch_size: int) -> tuple[TensorDict, dict[Any, Any]] | None:
        if self._sampling is None:
            return None
        sync(self._records)
        if self._forked_at is not None and self._forked_at != self._records.index.version:
            raise RuntimeError(
                "A DataLoader's worker cannot see the non-tensor entries of later writes. Encode "
                "them as tensors, or write only between passes, with persistent_workers=False."
            )
        generator = self._generator()
        if type(self._sampling.sampler) is StockAnchorSampler:
            # TorchRL gives its sampler the generator only in set_rng, so not in a view or later.
            draw_from(self.sampler, generator)
        batch = self._sampling.sample(batch_size, generator, self._transformed_keys())
        info = picked(batch, _INFO)
        if epochs := self._sampling.sampler._epochs:
            info["epoch"] = epochs.number
        return batch, info

    def _stamp(self) -> int:
        """What marks a batch as this buffer's, and as drawn with this reader's settings now."""
        return self._indexed().stamp(self._transformed_keys())

    def _claim_prefetched(self) -> None:
        for batch, info in self._prefetched() if self._sampling else ():
            drawings.restamp(info, self)
            if isinstance(batch, TensorDictBase):
                with batch.unlock_():
                    drawings.restamp(batch, self)

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether :meth:`sample` has an eligible anchor to draw."""
        self._ensure_ready()
        with self._current() as records:
            if self._sampling is None:
                with self._lock_held():
                    return super().can_sample(batch_size) and not records.index.voids
            return self._sampling.can_sample(batch_size or self.batch_size)

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        self._ensure_ready()
        if self._sampling is None and not self.shared:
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
            if not len(records.index):
                return self._records.no_index()
            return records.torchrl_index(
                self._indexed().eligible_and_count(self.batch_size)[0].all().slot
            )

    def _indexed(self) -> Sampling:
        return self._sampling or Sampling(self._records, RandomSampler(), self._unit)

    def windows(self, anchors: Any) -> Any:
        """The batch on these anchors, in order. One that is not eligible is refused.

        ``anchors`` is like :meth:`eligible_anchors`. Nothing is drawn, so the batch has no
        ``priority_weight`` and no epoch moves on. Fields and transforms apply. The random generator
        moves on only for a :class:`Goal`, or a unit or field of your own. Otherwise, looking at
        windows does not change what a seeded run samples.

        >>> unit = ts.Sequence(2, layout="batch_time")
        >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sample_unit=unit)
        >>> _ = rb.extend(ts.toy.episodes(3))
        >>> print(ts.toy.spell(rb.windows([2, 0])))
        a2 (a2)
        a0 a1
        """
        with self._current() as records:
            if not len(records.index):
                raise RuntimeError(EMPTY)
            if not (isinstance(anchors, tuple) and any(map(torch.is_tensor, anchors))):
                anchors = np.array(as_array(anchors))
                if anchors.dtype.hasobject:
                    raise TypeError("windows() takes a list or tensor of indices, not a slice.")
            if not np.size(anchors) or records.slots(anchors).ndim > 1:
                raise ValueError(
                    "windows() takes one index for each window, and at least one. Of a [B, T] "
                    'batch, pass batch["anchor_index"][:, 0].'
                )
            slots, transforms = records.slots(anchors).ravel(), self._transformed_keys()
            batch = self._indexed().sample(self.batch_size, self._generator(), transforms, slots)
        return self._finished(batch, picked(batch, _INFO))[0]

    def write_back(self, batch: TensorDictBase, keys: KeysToWrite) -> None:
        """Store these entries of a sampled batch in the records that they came from.

        Padding is skipped, and so are slots that have been overwritten since. A batch of another
        buffer, or from before a :meth:`loads`, changes nothing. A record that is in the batch twice
        takes its last value. No inverse transform is applied.

        Args:
            batch: From :meth:`sample` or :meth:`windows` of this buffer or of one of its views, or
                a slice of that.
            keys: Stored entries, such as recurrent states. Those that label records are refused,
                and those that a field, ``frames`` or a ``Transform`` rebuilt when the batch was
                drawn. For the latter, put new values under another key, and pass
                ``{stored_key: that_key}``.

        >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sample_unit=ts.Sequence(3))
        >>> _ = rb.extend(ts.toy.episodes(3).set("latent", torch.zeros(3)))
        >>> batch = rb.windows([1])  # a1 a2 (a2)
        >>> rb.write_back(batch.set("latent", torch.tensor([7.0, 8.0, 9.0])), ["latent"])
        >>> rb["latent"]
        tensor([0., 7., 8.])
        """
        with self._changing() as records:
            entries, slots = self._to_write_back(batch, keys)
            if len(slots):
                patch(records, entries, slots)

    def _to_write_back(self, batch: TensorDictBase, keys: KeysToWrite) -> tuple[Entries, Array]:
        """Every check of :meth:`write_back`, and what it would store. The caller holds the lock."""
        leaves = write_back.sources(batch, keys)
        self._records.check_writable()
        if not self._writable():
            raise RuntimeError("This buffer's ImmutableDatasetWriter allows no writes.")
        self._check_unmixed(batch, "write_back")
        return write_back.prepare(self._records, batch, leaves)

    def _check_unmixed(self, batch: TensorDictBase, method: str) -> None:
        if (owner := entry(batch, "buffer_index")) is None or not self._records.allocated:
            return
        if len(owner.unique()) > 1 and "buffer_index" not in self._records.columns.keys:
            raise ValueError(
                f"This batch has rows of several buffers. Call {method}() on the Mix that drew it."
            )

    def _writable(self) -> bool:
        return not self._read_only

    def __iter__(self) -> Iterator[Any]:
        self._ensure_ready()
        info = None
        # The loop's body may assign a unit or set another sampler, so look at them each time.
        while (sampling := self._sampling) and sampling.sampler._epochs and self.batch_size:
            if info is not None and not self._epoch_goes_on(sampling, info["epoch"]):
                return
            batch, info = self.sample(return_info=True)
            yield batch
        yield from super().__iter__()

    def _epoch_goes_on(self, sampling: Sampling, number: int) -> bool:
        """This is asked as late as possible, since the rest of the epoch may have been evicted."""
        if (queued := self._refresh()) is not None:
            return queued["epoch"] == number
        with self._current():
            eligible, count = sampling.eligible_and_count(self.batch_size)
            return sampling.sampler._epochs.continues(sampling.sampler, eligible, count)

    def episodes(self) -> TensorDict:
        """One row for each stored trajectory, oldest first. This reads all rewards.

        ``length`` counts its stored records, and ``return`` sums their rewards, if they have any.
        ``finished`` says that it has ended, and ``whole`` that all of its steps are stored too.
        ``source`` is its writer: -1 for none, and a checksum for a string. ``id`` is the one that
        it was written with, and ``index`` is that of its first stored record.

        >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(4))
        >>> for lengths in ([3], [2]):  # Rewards count from 1, and the oldest record is evicted.
        ...     _ = rb.extend(ts.toy.episodes(*lengths))
        ...
        >>> episodes = rb.episodes()
        >>> episodes["return"].tolist(), episodes["whole"].tolist()
        ([5.0, 3.0], [False, True])
        """
        with self._current() as records:
            return queries.episodes(records)

    def query(self, predicate: Any = None, *, trajectory_key: NestedKey | None = None) -> list[Any]:
        with self._current() as records:
            if trajectory_key is None or unravel_key(trajectory_key) == self._keys.traj:
                return queries.query(records, self.transform, predicate)
            check_whole(records)
            return super().query(predicate, trajectory_key=trajectory_key)

    def export(self, exporter: Any, /, **keys: Any) -> Any:
        with self._paused(), self._lock_held():
            sync(self._records)
            check_whole(self._records)
            return super().export(exporter, **keys)

    # Priorities

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of these slots. A slot that is named twice takes the larger value."""
        if not isinstance(self.sampler, PrioritizedSampler):
            return super().update_priority(index, priority)
        with self._current() as records:
            set_priorities(records.index.state, *priorities.given(records, index, priority))

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set priorities from a sampled batch's ``abs(td_error)``, where ``learning_mask`` holds.

        In a batch without that mask, every error counts but those at padding.

        The ``per`` and ``eta`` are those of the sampler that drew the batch, or this reader's if
        that sampler had none. Updates for records that have been overwritten since are dropped. A
        batch of another buffer, or from before a :meth:`loads`, changes nothing. If neither sampler
        has priorities, this does nothing.
        """
        self._ensure_ready()
        sampler, theirs = self.sampler, self._their_priorities
        rule, reduction = None, "max"
        if isinstance(sampler, PrioritizedSampler):
            rule = sampler._priority_rule
        elif theirs:
            rule, reduction = ("sequence", 1.0), sampler.reduction
        elif not self._records.index.prioritized:
            return
        if rule:
            self._check_unmixed(data, "update_tensordict_priority")
        if theirs and self._given_unit is None and not self._frames and "validity_mask" not in data:
            with self._current() as records:
                data = priorities.still_stored(records, data)
            if data.batch_size.numel():
                super().update_tensordict_priority(data)
            return
        hooked = rule and "update_priority" in self._hooks
        records, (threads, processes) = self._records, self._locks()
        with threads, processes:  # This is _current(), without the cost of a generator.
            sync(records)
            slots, values = priorities.from_batch(records, data, self.priority_key, rule, reduction)
            if theirs and not hooked:
                priorities.update_torchrl_sampler(records, sampler, slots, values)
            elif not hooked:
                set_priorities(records.index.state, slots, values)
        if hooked and len(slots):
            self.update_priority(records.torchrl_index(slots), torch.from_numpy(values))
