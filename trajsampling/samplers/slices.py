"""Slices with the conventions of TorchRL's ``SliceSampler``, from any write order."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from .. import _settings
from ..index.arrays import Array
from ..index.steps import Steps, steps_at
from ..read.sampling import Sampling
from ..store.keys import TRAJ_KEY
from ..units.base import WindowUnit
from ..units.eligible import EligibleAnchors, Flags
from ..units.slice import Slice
from .base import VARIANTS, check_replacement
from .by_run import ByRun, share_of_run
from .epochs import Epochs
from .self_indexing import STEP_KEY, SelfIndexingSampler
from .uniform import EPOCH_RULES, SamplerWithoutReplacement


class _FirstWindows(Flags):
    def update(self, steps: Steps, eligible: Array) -> None:
        self.set(steps.slot, eligible & steps.leads)


class SliceSampler(SelfIndexingSampler):
    """Slices of consecutive steps, as TorchRL's class of this name gives, from any write order.

    ``batch_size`` counts records, and the batch is flat. A slice's last record is ``truncated``
    and ``done``, and its first is ``is_init`` if the data has that key. It also works in TorchRL's
    own buffers, where both keys must be stored and each (id, step) must be unique.

    Args:
        slice_len: Records in a slice. Give this or ``num_slices``.
        num_slices: Slices in a batch.
        traj_key: Where a stock buffer has its ids. :class:`ReplayBuffer` uses its own keys, and
            refuses a sampler that was given different ones.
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

    _fences = True
    _rules = {
        **SelfIndexingSampler._rules,
        **dict.fromkeys(["slice_len", "num_slices"], _settings.optional(_settings.integer(1))),
        "strict_length": _settings.unchecked,
        "weighting": _settings.choice("trajectory", "window"),
    }

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: NestedKey = TRAJ_KEY,
        step_key: NestedKey = STEP_KEY,
        strict_length: bool = True,
        weighting: str = "trajectory",
        replacement: bool = True,
    ) -> None:
        check_replacement(type(self), replacement)
        self.slice_len, self.num_slices = slice_len, num_slices
        self.traj_key, self.step_key = traj_key, step_key
        self.strict_length, self.weighting = strict_length, weighting
        self._settle()

    def _derive(self) -> None:
        if (self.slice_len is None) == (self.num_slices is None):
            raise TypeError("Give exactly one of slice_len and num_slices.")

    def own_unit(self, batch_size: int | None) -> tuple[Slice, int]:
        given = self.slice_len or self.num_slices
        assert given
        batch_size = batch_size or self.slice_len
        if batch_size is None or batch_size % given:
            raise ValueError(
                f"batch_size counts records: make it a multiple of {given}, not {batch_size}."
            )
        length = self.slice_len or batch_size // given
        return Slice(length, self.strict_length), batch_size // length

    def _pads(self, unit: WindowUnit) -> bool:
        return False

    def draw(self, eligible: EligibleAnchors, count: int, rng: np.random.Generator) -> Steps:
        if self._epochs or self.weighting == "window":
            return super().draw(eligible, count, rng)
        whole_runs = eligible.where is None
        kind: Any = (_FirstWindows,) if whole_runs else (ByRun, eligible, share_of_run)
        if not (tree := eligible.follow(*kind)).total:
            raise eligible.none()
        first = eligible.at(tree.draw(rng.random(count)))
        if not whole_runs:
            return first
        windows = np.maximum(first.after + 2 - eligible.unit.length, 1)
        return first.shift(rng.integers(windows))


@SamplerWithoutReplacement.register
class SliceSamplerWithoutReplacement(SliceSampler):
    """A :class:`SliceSampler` whose epoch is every window once, under either ``weighting``.

    ``drop_last`` and ``shuffle`` are as for :class:`SamplerWithoutReplacement`.

    >>> sampler = ts.SliceSamplerWithoutReplacement(slice_len=2, shuffle=False)
    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, batch_size=4)
    >>> _ = rb.extend(ts.toy.episodes(2, 3))
    >>> [ts.toy.spell(batch) for batch in rb]
    ['a0 a1 b0 b1', 'b1 b2']
    """

    requires_shared_state = True
    _epochs: Epochs
    _rules = {**SliceSampler._rules, **EPOCH_RULES}

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: NestedKey = TRAJ_KEY,
        step_key: NestedKey = STEP_KEY,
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
        self.drop_last, self.shuffle, self._epochs = drop_last, shuffle, Epochs()
        self._loaded: Array | None = None

    # In a stock buffer a load rebuilds the index, so the queue is kept as slots, not as uids.

    @contextmanager
    def _following(self, storage: Any) -> Iterator[Sampling]:
        with super()._following(storage) as sampling:
            if self._loaded is not None:
                index = sampling.records.index
                slots = self._loaded[self._loaded[:, 0] < len(index), 0].astype(np.int64)
                self._epochs.queue, self._loaded = steps_at(index, slots).uid, None
            yield sampling

    def reset(self) -> None:
        super().reset()
        self._loaded = None

    def _remaining(self) -> Array:
        pairs = self._epochs.get_state()["epoch_queue"] if self._loaded is None else self._loaded
        if self._sampling is not None and self._loaded is None:
            pairs = pairs[
                self._sampling.records.index.generations(pairs[:, 0].astype(np.int64))
                == pairs[:, 1]
            ]
        return pairs.copy()

    def state_dict(self) -> dict[str, Any]:
        if self._buffer_keys:
            return super().state_dict()
        return {"queue": torch.from_numpy(self._remaining())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "queue" not in state_dict:
            return super().load_state_dict(state_dict)
        self._loaded = state_dict["queue"].numpy().copy()
        self._epochs.set_state(self._loaded, [self._epochs.number, False])

    def dumps(self, path: Any) -> None:
        if self._buffer_keys:
            return super().dumps(path)
        Path(path).mkdir(exist_ok=True)
        np.save(Path(path, "queue.npy"), self._remaining())

    def loads(self, path: Any) -> None:
        if Path(path, "queue.npy").exists():
            self.load_state_dict({"queue": torch.from_numpy(np.load(Path(path, "queue.npy")))})
        elif self._buffer_keys:
            super().loads(path)

    def __getstate__(self) -> dict[str, Any]:
        pairs = self._loaded if self._sampling is None else self._remaining()
        return super().__getstate__() | {"_loaded": pairs}


VARIANTS[SliceSampler] = SliceSamplerWithoutReplacement
