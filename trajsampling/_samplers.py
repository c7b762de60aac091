"""The base of our samplers, and the uniform ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _checks, _torchrl
from ._arrays import Array
from ._dispatch import VARIANTS, Dispatch, check_replacement
from ._eligible import Eligible
from ._places import Places
from ._records import Records
from ._units import Anchors, SampleUnit, Window


class WindowSampler(_torchrl.SamplerBase, metaclass=Dispatch):
    """Draws anchors and has the unit expand them. ``ts.ReplayBuffer`` calls the private methods.

    Whatever is cached here can be derived from the records, and is neither pickled nor saved.
    """

    requires_shared_state = False
    _shapes_windows = False  # true if it leaves no part to a unit
    _epoch = 0  # counts from 1 in a sampler that has epochs
    _cache: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        sampler = super().__new__(cls)
        sampler._cache = {}
        return sampler

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": {}}

    def __repr__(self) -> str:
        return _checks.spelled_out(self)

    def _bind(self, records: Records) -> None:
        """Called when a buffer adopts this sampler."""

    def _eligible(self, records: Records, unit: SampleUnit) -> Eligible:
        eligible = self._cache.get("eligible")
        if eligible is None or eligible.layout is not records.layout or eligible.unit is not unit:
            eligible = self._cache["eligible"] = Eligible(records, unit)
        return eligible

    def _draw(self, eligible: Eligible, count: int) -> tuple[Places, dict[str, Array]]:
        """Anchors, and entries to repeat over their windows."""
        return eligible.draw(count), {}

    def _window(self, records: Records, unit: SampleUnit, count: int) -> Window:
        records.check_batch(count * unit._length)
        eligible = self._eligible(records, unit)
        at, extras = self._draw(eligible, count)
        window = unit.expand(Anchors(eligible, at))
        if not isinstance(window, Window):
            raise TypeError(f"{type(unit).__name__}.expand must return a result of anchors.read().")
        for key, values in extras.items():
            window._put(key, window._spread(values))
        return window

    def _can_draw(self, records: Records, unit: SampleUnit, count: int | None) -> bool:
        return self._eligible(records, unit).at_least(1)

    def _all_anchors(self, records: Records, unit: SampleUnit, count: int | None) -> Array:
        return self._eligible(records, unit).all()

    def _state(self) -> dict[str, Array]:
        return {}

    def _restore(self, state: dict[str, Array]) -> None:
        self._forget()

    # What a stock buffer calls.

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        raise TypeError(
            f"{type(self).__name__} needs ts.ReplayBuffer, which keeps the trajectory index. "
            "Build that in place of TorchRL's buffer, and sample it directly, not through a "
            "ReplayBufferEnsemble."
        )

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """``ts.ReplayBuffer`` saves and loads a sampler's state with its own."""

    def dumps(self, path: Any) -> None:
        """See :meth:`load_state_dict`."""

    def loads(self, path: Any) -> None:
        """See :meth:`load_state_dict`."""


class RandomSampler(WindowSampler):
    """Uniform over the eligible anchors. This is the default sampler.

    Args:
        replacement: If false, the call returns a :class:`SamplerWithoutReplacement`, built with
            the other arguments.

    >>> ts.RandomSampler(replacement=False, drop_last=True)
    SamplerWithoutReplacement(drop_last=True, shuffle=True)
    """

    def __init__(self, *, replacement: bool = True) -> None:
        check_replacement(type(self), replacement)


class SamplerWithoutReplacement(WindowSampler):
    """``for batch in rb`` is one epoch, with every eligible anchor exactly once.

    Anchors that are evicted during an epoch are left out, and new ones join the next. A loop
    over an epoch that is under way gives its remaining batches.

    Args:
        drop_last: Leave out a last batch that would be short.
        shuffle: If false, anchors come in the order of their slots.

    >>> rb = ts.ReplayBuffer(
    ...     storage=LazyTensorStorage(9), sampler=ts.SamplerWithoutReplacement(), batch_size=2
    ... )
    >>> _ = rb.extend(ts.toy.episodes(5))
    >>> [len(batch) for batch in rb]
    [2, 2, 1]
    >>> _ = rb.set_sampler(ts.SamplerWithoutReplacement(drop_last=True))
    >>> [len(batch) for batch in rb]
    [2, 2]
    """

    requires_shared_state = True

    def __init__(self, *, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self._owner: str | None = None
        self._forget()

    def _bind(self, records: Records) -> None:
        if self._owner not in (None, records.token):
            raise ValueError("This sampler keeps another buffer's epoch. Give each buffer its own.")
        self._owner = records.token

    def _forget(self) -> None:
        self._queue = np.empty((0, 2), np.int32)  # the epoch's remaining (slot, generation) pairs
        self._over = False

    @property
    def ran_out(self) -> bool:
        """Whether the last batch drawn ended its epoch."""
        return self._over

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        self._over = value

    def _has_batch(self, eligible: Eligible, count: int) -> bool:
        """Drop dead anchors until the queue starts with ``count`` live ones, or holds no more."""
        look = count
        while True:
            head = self._queue[:look]
            live = head[eligible.layout.generation[head[:, 0]] == head[:, 1]]
            live = live[eligible.test(live[:, 0].astype(np.int64))]
            self._queue = self._queue[len(head) - len(live) :]
            self._queue[: len(live)] = live
            if len(live) >= count or len(live) == len(self._queue):
                return len(live) >= (count if self.drop_last else 1)
            look *= 2

    def _continues(self, records: Records, unit: SampleUnit, count: int) -> bool:
        """Whether the current epoch has another batch."""
        return self._has_batch(self._eligible(records, unit), count)

    def _draw(self, eligible: Eligible, count: int) -> tuple[Places, dict[str, Array]]:
        if not self._has_batch(eligible, count):
            slots = eligible.all()
            if not len(slots):
                raise eligible.none()
            if self.drop_last and len(slots) < count:
                raise RuntimeError(
                    f"Only {len(slots)} anchors are eligible, and drop_last=True needs {count}. "
                    "Write more and wait for can_sample(), or use a smaller batch_size."
                )
            if self.shuffle:
                np.random.default_rng(int(eligible.records.uniform(1)[0] * 2**53)).shuffle(slots)
            self._queue = np.stack([slots, eligible.layout.generation[slots]], 1, dtype=np.int32)
            self._epoch += 1
        slots, self._queue = self._queue[:count, 0].astype(np.int64), self._queue[count:]
        self._over = not self._has_batch(eligible, count)
        if self._over:
            self._queue = self._queue[:0]
        _torchrl.limit_prefetch(self, len(self._queue) // count)
        return Places(eligible.layout, slots), {}

    def _can_draw(self, records: Records, unit: SampleUnit, count: int | None) -> bool:
        return self._eligible(records, unit).at_least(count if self.drop_last and count else 1)

    def _state(self) -> dict[str, Array]:
        return {"epoch_queue": self._queue.copy(), "epoch": np.array([self._epoch, self._over])}

    def _restore(self, state: dict[str, Array]) -> None:
        self._forget()
        if "epoch" in state:
            self._queue = state["epoch_queue"].copy()
            self._epoch, self._over = int(state["epoch"][0]), bool(state["epoch"][1])


VARIANTS[RandomSampler] = SamplerWithoutReplacement
