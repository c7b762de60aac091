"""Drawing one batch from several buffers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tensordict import NestedKey, TensorDictBase
from torchrl.data import RayReplayBuffer, ReplayBuffer

from .. import _checks, _settings
from . import internals, joining
from .write_back import KeysToWrite, sources

_GOLDEN = (math.sqrt(5) - 1) / 2


def _member(buffer: Any) -> Any:
    """A buffer of this process, or the client of one in a Ray actor."""
    member = buffer.client() if isinstance(buffer, RayReplayBuffer) else buffer
    if not (hasattr(member, "can_sample") and hasattr(member, "__len__")):
        raise TypeError(
            "A Mix takes a list of replay buffers, views, or Ray buffers with the default "
            f"transport, not a {type(buffer).__name__}."
        )
    return member


def _weights(name: str, values: Any) -> tuple[float, ...]:
    if not isinstance(values, Iterable) or isinstance(values, Mapping):
        raise TypeError(f"{name} must be a list with one number for each buffer, not {values!r}.")
    return tuple(_checks.number("A weight", value) for value in values)


class Mix(_settings.Settings):
    """One batch from several buffers or views: offline with online data, or shards in Ray actors.

    Each member draws its share with its own sampler, unit and transforms; Ray actors are asked at
    the same time. The batch has the keys that all members give, ``buffer_index``, and
    ``priority_weight`` if any member gives it (1 for the others). Rows come member by member.

    Args:
        buffers: The members. Their own ``batch_size`` plays no part.
        weights: Their shares, in any scale; by default their lengths. A share that is no whole
            number is rounded up and down in turn, so that its mean is exact.
        batch_size: Anchors per batch, over all members.

    >>> offline, online = (ts.ReplayBuffer(storage=LazyTensorStorage(9)) for _ in range(2))
    >>> _ = offline.extend(ts.toy.episodes(1)), online.extend(ts.toy.episodes(1, first_id=1))
    >>> batch = ts.Mix([offline, online], [3, 1], batch_size=4).sample()
    >>> ts.toy.spell(batch), batch["buffer_index"].tolist()
    ('a0 a0 a0 b0', [0, 0, 0, 1])
    """

    _rules = {
        "buffers": lambda name, given: tuple(map(_member, given)),
        "weights": _settings.optional(_weights),
        "batch_size": _settings.integer(1),
    }

    def __init__(
        self, buffers: Sequence[Any], weights: Sequence[float] | None = None, *, batch_size: int
    ) -> None:
        if isinstance(buffers, ReplayBuffer):
            raise TypeError("A Mix takes a list of buffers: Mix([first, second], batch_size=...).")
        self.buffers, self.weights, self.batch_size = buffers, weights, batch_size
        self._draws = 0
        self._keys: dict[int, list[NestedKey]] = {}  # of each member's last batch, by its id
        self._settle()

    def _derive(self) -> None:
        weights = [1] * len(self.buffers) if self.weights is None else self.weights
        if len(weights) != len(self.buffers) or not any(weights):
            raise ValueError(
                f"Got {len(self.buffers)} buffers and the weights {list(weights)}. Give at least "
                "one buffer, and one weight for each, not all 0."
            )

    def __repr__(self) -> str:
        size = self.batch_size
        return f"Mix({len(self.buffers)} buffers, weights={self.weights}, batch_size={size})"

    def _ask(self, call: Callable[[Any, Any], Any], asked: dict[int, Any]) -> dict[int, Any]:
        """Call these members, each with its argument. Those of this process go in order."""

        def one(number: int) -> Any:
            return call(self.buffers[number], asked[number])

        remote = [number for number in asked if not isinstance(self.buffers[number], ReplayBuffer)]
        if not remote or len(asked) == 1:
            return {number: one(number) for number in asked}
        with ThreadPoolExecutor(len(remote)) as pool:
            waiting = {number: pool.submit(one, number) for number in remote}
            here = {number: one(number) for number in asked if number not in waiting}
            return {n: here[n] if n in here else waiting[n].result() for n in asked}

    def _shares(self, batch_size: int | None) -> tuple[Any, int]:
        """Each member's mean number of anchors; or of slices, with the records of one."""
        size = _checks.integer(
            "batch_size", self.batch_size if batch_size is None else batch_size, 1
        )
        weights: Any = self.weights
        if weights is None:
            everyone = dict.fromkeys(range(len(self.buffers)))
            weights = list(self._ask(lambda member, _: len(member), everyone).values())
        grain = math.lcm(*(_setting(member, "slice_len") or 1 for member in self.buffers))
        if size % grain:
            raise ValueError(
                f"batch_size counts records: make it a multiple of {grain}, not {size}."
            )
        shares = np.array(weights) * (size // grain) / (sum(weights) or 1)
        if any(_setting(member, "num_slices") for member in self.buffers) and (
            self.weights is None or len(set(weights)) > 1 or size % len(weights)
        ):
            raise ValueError(
                "With num_slices, a member's share would set the length of its slices. Give the "
                "samplers slice_len."
            )
        return shares, grain

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether every member that has a share can draw it."""
        shares, grain = self._shares(batch_size)
        counts = enumerate(np.ceil(shares.round(9)).astype(int).tolist())
        asked = {number: count * grain for number, count in counts if count}
        able = self._ask(lambda member, count: member.can_sample(count), asked)
        return bool(asked) and all(able.values())

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        """Draw each member's share, and concatenate them."""
        shares, grain = self._shares(batch_size)
        if not (ends := shares.cumsum().round(9))[-1]:
            raise RuntimeError("Every buffer of the Mix is empty. Wait for can_sample().")
        self._draws += 1
        counts = np.diff((ends + self._draws * _GOLDEN % 1).astype(int), prepend=0).tolist()
        # A member whose share rounds to 0 still decides the keys, so each is asked at least once.
        sharing = {n: id(self.buffers[n]) for n in np.flatnonzero(shares).tolist()}
        asked = {n: grain * max(counts[n], one not in self._keys) for n, one in sharing.items()}
        drawn = self._ask(_draw, {number: count for number, count in asked.items() if count})
        self._keys |= {sharing[n]: list(parts[0].entries) for n, parts in drawn.items()}
        kept = [(n, part) for n, parts in drawn.items() if counts[n] for part in parts]
        return joining.join(kept, [self._keys[one] for one in sharing.values()])

    def _split(self, batch: TensorDictBase) -> dict[int, TensorDictBase]:
        parts = joining.split(batch)
        if outside := [number for number in parts if not 0 <= number < len(self.buffers)]:
            raise IndexError(f"buffer_index {outside[0]} names no member. Pass this Mix's batch.")
        return parts

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Give each member the errors of its own rows."""

        def update(member: Any, part: TensorDictBase) -> None:
            member.update_tensordict_priority(_only(member, part, [internals.priority_key(member)]))

        self._ask(update, self._split(data))

    def write_back(self, batch: TensorDictBase, keys: KeysToWrite) -> None:
        """Call each member's :meth:`~ReplayBuffer.write_back` with its own rows."""
        leaves = sources(batch, keys)
        if stock := [member for member in self.buffers if not hasattr(member, "write_back")]:
            raise TypeError(f"A {type(stock[0]).__name__} has no write_back. Use ts.ReplayBuffer.")

        def write(member: Any, part: TensorDictBase) -> None:
            member.write_back(_only(member, part, leaves.values()), leaves)

        self._ask(write, self._split(batch))


def _setting(member: Any, name: str) -> Any:
    """Of its sampler, which only a buffer of this process shows."""
    return getattr(member.sampler, name, None) if isinstance(member, ReplayBuffer) else None


def _draw(member: Any, count: int) -> list[joining.Part]:
    """An epoch's short last batch is filled up from the next epoch."""
    if isinstance(member, ReplayBuffer):
        internals.allow_batch_size(member, count)
    part = joining.Part(member.sample(count))
    uneven = _setting(member, "num_slices") or _setting(member, "strict_length") is False
    if uneven or _setting(member, "drop_last") is not False:
        return [part]
    anchors = part.entries["anchor_index"]
    if _setting(member, "slice_len") or "validity_mask" not in part.entries or len(part.shape) > 1:
        missing = count - part.shape[0]
    else:  # Flat windows, and within an epoch each has another anchor.
        missing = count - len(anchors.unique(dim=0))
    return [part, *_draw(member, missing)] if missing > 0 else [part]


def _only(member: Any, part: TensorDictBase, keys: Iterable[NestedKey]) -> TensorDictBase:
    """An actor is sent just what it needs."""
    if isinstance(member, ReplayBuffer):
        return part
    return part.select(*joining.ROUTING, *keys, strict=False).detach().cpu()
