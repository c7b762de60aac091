"""Slices with the conventions of TorchRL's ``SliceSampler``, from any write order."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from . import _checks
from ._arrays import Array, spans
from ._dispatch import VARIANTS, check_replacement
from ._eligible import Eligible
from ._fences import TERMINATED, TRUNCATED, raise_flag
from ._keys import DONE_KEY, TRAJ_KEY
from ._places import Places
from ._records import Records
from ._samplers import SamplerWithoutReplacement
from ._stock import PortableSampler
from ._units import Anchors, SampleUnit, Window


class _Slice(SampleUnit):
    """With ``per_run``, each run's first window stands in for all of them."""

    def __init__(self, length: int, strict: bool, per_run: bool) -> None:
        _checks.window(length)
        self._length, self._strict, self._per_run, self.future = length, strict, per_run, length - 1

    def _needs(self, frames: int) -> str:
        stacking = f", after {frames} more for stacking" if frames else ""
        return f"{self._length if self._strict else 1} consecutive stored steps{stacking}"

    def _admits(self, at: Places, frames: int) -> Array:
        fits, leads = super()._admits(at, frames), at.leads(frames)
        admitted = fits if self._strict else fits | leads
        return admitted & leads if self._per_run else admitted

    def expand(self, anchors: Anchors) -> Window:
        at = anchors._at
        sizes = np.minimum(at.after + 1, self._length)
        window = anchors._window(at.layout.pool[spans(at.position, sizes)].astype(np.int64))
        window._sizes = sizes
        closes = np.zeros(len(window._slots), bool)
        closes[sizes.cumsum() - 1] = True
        if "is_init" in window._entries:
            raise_flag(window, "is_init", np.roll(closes, 1))
        for key, where in ((TERMINATED, closes & False), (TRUNCATED, closes), (DONE_KEY, closes)):
            raise_flag(window, key, where, like=DONE_KEY)
        return window


class SliceSampler(PortableSampler):
    """Slices of consecutive steps, as TorchRL's class of this name gives, from any write order.

    ``batch_size`` counts records, and the batch is flat. A slice's last record is ``truncated``
    and ``done``, and its first is ``is_init`` if the data has that key. It also works in TorchRL's
    own buffers, where both keys must be stored and each (id, step) must be unique.

    Args:
        slice_len: Records in a slice. Give this or ``num_slices``.
        num_slices: Slices in a batch.
        traj_key: Where a stock buffer has its ids. :class:`ReplayBuffer` uses its own keys.
        step_key: Where a stock buffer has its step numbers.
        strict_length: If false, a run that is too short gives one short slice.
        weighting: ``"trajectory"`` draws a run first and then a window in it, so short episodes
            weigh as much as long ones. ``"window"`` is uniform over windows.
        replacement: If false, the call returns a :class:`SliceSamplerWithoutReplacement`.

    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sampler=ts.SliceSampler(slice_len=3))
    >>> _ = rb.extend(ts.toy.episodes(2, 3))
    >>> print(ts.toy.spell(rb.sample(6)))
    b0 b1 b2 b0 b1 b2
    """

    _overrides = ("is_init", DONE_KEY, TERMINATED, TRUNCATED)

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: NestedKey = TRAJ_KEY,
        step_key: NestedKey = "step_count",
        strict_length: bool = True,
        weighting: str = "trajectory",
        replacement: bool = True,
    ) -> None:
        check_replacement(type(self), replacement)
        if (slice_len is None) == (num_slices is None):
            raise TypeError("Give exactly one of slice_len and num_slices.")
        self.slice_len = None if slice_len is None else _checks.integer("slice_len", slice_len, 1)
        self.num_slices = (
            None if num_slices is None else _checks.integer("num_slices", num_slices, 1)
        )
        self._set_keys(traj_key, step_key)
        self.strict_length = strict_length
        self.weighting = _checks.choice("weighting", weighting, "trajectory", "window")
        self._per_run = weighting == "trajectory"

    def _shape(self, batch_size: int | None, *, per_run: bool) -> tuple[_Slice, int]:
        """The unit and the number of slices for a batch of so many records."""
        given = self.slice_len or self.num_slices
        assert given
        batch_size = batch_size or self.slice_len
        if batch_size is None or batch_size % given:
            raise ValueError(
                f"batch_size counts records: make it a multiple of {given}, not {batch_size}."
            )
        length = self.slice_len or batch_size // given
        unit = self._cache.setdefault(
            f"unit {length} {per_run}", _Slice(length, self.strict_length, per_run)
        )
        return unit, batch_size // length

    def _window(self, records: Records, unit: SampleUnit, count: int) -> Window:
        return super()._window(records, *self._shape(count, per_run=self._per_run))

    def _draw(self, eligible: Eligible, count: int) -> tuple[Places, dict[str, Array]]:
        at, extras = super()._draw(eligible, count)
        if self._per_run:
            windows = np.maximum(at.after - eligible.unit.future, 0) + 1
            at = Places(
                at.layout, at.along((eligible.records.uniform(count) * windows).astype(np.int64))
            )
        return at, extras

    def _can_draw(self, records: Records, unit: SampleUnit, count: int | None) -> bool:
        return super()._can_draw(records, *self._shape(count, per_run=self._per_run))

    def _all_anchors(self, records: Records, unit: SampleUnit, count: int | None) -> Array:
        return Eligible(records, self._shape(count, per_run=False)[0]).all()


class SliceSamplerWithoutReplacement(SliceSampler, SamplerWithoutReplacement):
    """A :class:`SliceSampler` whose epoch is every window once, under either ``weighting``.

    ``drop_last`` and ``shuffle`` are as for :class:`SamplerWithoutReplacement`.

    >>> sampler = ts.SliceSamplerWithoutReplacement(slice_len=2, shuffle=False)
    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, batch_size=4)
    >>> _ = rb.extend(ts.toy.episodes(2, 3))
    >>> [ts.toy.spell(batch) for batch in rb]
    ['a0 a1 b0 b1', 'b1 b2']
    """

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: NestedKey = TRAJ_KEY,
        step_key: NestedKey = "step_count",
        strict_length: bool = True,
        weighting: str = "trajectory",
        drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        super().__init__(
            slice_len=slice_len,
            num_slices=num_slices,
            traj_key=traj_key,
            step_key=step_key,
            strict_length=strict_length,
            weighting=weighting,
            replacement=False,
        )
        SamplerWithoutReplacement.__init__(self, drop_last=drop_last, shuffle=shuffle)
        self._per_run = False
        self._adrift = False  # whether the queue's generations come from an index that is gone

    def _continues(self, records: Records, unit: SampleUnit, count: int) -> bool:
        return super()._continues(records, *self._shape(count, per_run=False))

    # In a stock buffer a load rebuilds the index, and with it the generations in the queue.

    def _follow(self, storage: Any) -> Records:
        records = super()._follow(storage)
        if self._adrift:
            self._queue = self._queue[self._queue[:, 0] < len(records.layout)]
            self._queue[:, 1] = records.layout.generation[self._queue[:, 0]]
            self._adrift = False
        return records

    def state_dict(self) -> dict[str, Any]:
        queue, records = self._queue, self._cache.get("records")
        if records is not None and not self._adrift:
            queue = queue[records.layout.generation[queue[:, 0]] == queue[:, 1]]
        return {"queue": torch.from_numpy(queue.copy())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "queue" in state_dict:
            self._queue, self._adrift = state_dict["queue"].numpy().copy(), True

    def dumps(self, path: Any) -> None:
        Path(path).mkdir(exist_ok=True)
        np.save(Path(path, "queue.npy"), self.state_dict()["queue"].numpy())

    def loads(self, path: Any) -> None:
        if Path(path, "queue.npy").exists():
            self.load_state_dict({"queue": torch.from_numpy(np.load(Path(path, "queue.npy")))})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_queue": self.state_dict()["queue"].numpy(),
            "_adrift": True,
        }


VARIANTS[SliceSampler] = SliceSamplerWithoutReplacement
