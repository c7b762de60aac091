"""Our samplers in TorchRL's buffers, and TorchRL's samplers in ours."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torchrl.data.replay_buffers import samplers as torchrl

from . import _checks, _torchrl
from ._arrays import Array
from ._columns import tensors
from ._eligible import Eligible, no_anchor
from ._keys import Keys
from ._places import Places
from ._records import Records
from ._samplers import SamplerWithoutReplacement, WindowSampler
from ._steps import Transition
from ._tree import pick_many

_NO_UNIT = Transition()


class PortableSampler(WindowSampler):
    """A sampler that shapes its own windows, and in a stock buffer keeps an index of its own."""

    _shapes_windows = True
    _overrides: tuple[NestedKey, ...] = ()  # stored entries that it changes in a sample

    def _set_keys(self, traj_key: NestedKey, step_key: NestedKey) -> None:
        self.traj_key = _checks.key("traj_key", traj_key)
        self.step_key = _checks.key("step_key", step_key)

    def _follow(self, storage: Any) -> Records:
        records = self._cache.get("records")
        if records is None or records.storage is not storage:
            records = Records(storage, Keys(self.traj_key, self.step_key, None, stock=True))
            records.only = self._overrides
            self._cache["records"] = records
        records.generator = _torchrl.generator_of(self)
        records.sync()
        return records

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        records = self._follow(storage)
        if not len(records.layout):
            raise no_anchor(records, self, "")
        window = self._window(records, _NO_UNIT, _checks.integer("batch_size", batch_size, 1))
        index = records.columns.coordinates(window._slots, records.columns.device)
        window._entries["anchor_index"] = records.index(window._spread(window._anchors))
        return index if storage.ndim == 2 else index[0], tensors(window._entries)

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        records = self._follow(storage)
        return len(records.layout) > 0 and self._can_draw(records, _NO_UNIT, batch_size)

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        records = self._cache.get("records")
        if records is not None and records.storage is storage:
            records.announce(index)


class Borrowed(WindowSampler):
    """One of TorchRL's anchor samplers, conditioned on eligibility by rejection."""

    def __init__(self, sampler: torchrl.Sampler, *, conditioned: bool) -> None:
        self.sampler, self.conditioned = sampler, conditioned

    def _propose(self, records: Records, count: int) -> tuple[Array, dict[str, Array]]:
        index, info = self.sampler.sample(records.storage, count)
        return records.slots(index).reshape(-1), {k: v.numpy(force=True) for k, v in info.items()}

    def _draw(self, eligible: Eligible, count: int) -> tuple[Places, dict[str, Array]]:
        records = eligible.records
        if not self.conditioned:
            slots, info = self._propose(records, count)
            return Places(eligible.layout, slots), info
        for factor in (2, 16, 128):
            slots, info = self._propose(records, count * factor)
            if len(kept := eligible.test(slots).nonzero()[0][:count]) == count:
                return Places(eligible.layout, slots[kept]), {k: v[kept] for k, v in info.items()}
        if not isinstance(self.sampler, torchrl.PrioritizedSampler):
            return eligible.draw(count), {}
        # Nearly all the priority lies on ineligible records: read the eligible ones' instead.
        if not len(anchors := eligible.all()):
            raise eligible.none()
        mass = _torchrl.priority_masses(self.sampler, torch.arange(len(eligible.layout))).numpy()
        slots = anchors[pick_many(mass[anchors], records.uniform(count))]
        weight = (mass[slots] / mass.min()) ** -self.sampler.beta
        return Places(eligible.layout, slots), {"priority_weight": weight.astype(np.float32)}

    def _can_draw(self, records: Records, unit: Any, count: int | None) -> bool:
        if not self.conditioned:
            return self.sampler.can_sample(records.storage, count or 1)
        return super()._can_draw(records, unit, count)


class BorrowedEpochs(SamplerWithoutReplacement):
    """Epochs of eligible anchors, with the settings and ``ran_out`` of TorchRL's sampler."""

    def __init__(self, sampler: torchrl.SamplerWithoutReplacement) -> None:
        super().__init__(drop_last=sampler.drop_last, shuffle=sampler.shuffle)
        self.sampler = sampler

    def _draw(self, eligible: Eligible, count: int) -> tuple[Places, dict[str, Array]]:
        drawn = super()._draw(eligible, count)
        self.sampler.ran_out = self.ran_out
        _torchrl.limit_prefetch(self.sampler, len(self._queue) // count)
        return drawn


def drawer_for(sampler: torchrl.Sampler, *, unit: bool, frames: bool) -> WindowSampler | None:
    """What draws our windows for this sampler; ``None`` leaves sampling to TorchRL altogether."""
    name, conditioned = type(sampler).__name__, unit or frames
    if isinstance(sampler, WindowSampler):
        if sampler._shapes_windows and unit:
            raise ValueError(
                f"{name} shapes its own windows, so it takes no sample_unit. Drop the unit, or use "
                "ts.RandomSampler or ts.PrioritizedSampler with it."
            )
        return sampler
    if isinstance(sampler, torchrl.ConsumingSampler):
        raise ValueError("Consuming records is not supported. Use ts.SamplerWithoutReplacement.")
    if not isinstance(sampler, torchrl.SliceSampler):
        if isinstance(sampler, torchrl.SamplerWithoutReplacement) and conditioned:
            return BorrowedEpochs(sampler)
        kinds = torchrl.RandomSampler, torchrl.PrioritizedSampler, torchrl.SamplerWithoutReplacement
        if isinstance(sampler, kinds):
            return Borrowed(sampler, conditioned=conditioned)
    if conditioned:
        raise ValueError(
            f"TorchRL's {name} cannot be combined with a sample_unit or frames. Use "
            "ts.SliceSampler, or ts.Sequence with ts.RandomSampler or ts.PrioritizedSampler."
        )
    return None
