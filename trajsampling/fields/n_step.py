"""N-step targets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from .. import _checks, _settings
from ..index.arrays import Array, some
from ..index.steps import Steps
from ..store.entries import named
from ..store.keys import (
    DONE_KEY,
    STEPS_KEYS,
    TERMINATED,
    TRUNCATED,
    require_single_steps,
    terminated_from,
)
from ..store.terminals import END_KEYS
from .base import Field
from .reader import Reader

_REWARD = ("next", "reward")


def stops(steps: Steps, read: Reader) -> Array:
    """The records at which a sum of rewards stops, even if their run goes on."""
    # A done that has no other flag beside it, and is followed by a step, ends nothing.
    says_why = TERMINATED in read.keys or TRUNCATED in read.keys
    return read.terminated(steps) if says_why else np.zeros(steps.shape, bool)


def _check_done_key(read: Reader) -> None:
    """Only entries under "next" come from the last step reached."""
    key = read.done_key
    if key and key[0] != "next" and not any(flag in read.keys for flag in END_KEYS):
        raise ValueError(
            f"NStep takes the entries under 'next' from the last step reached, but the only done "
            f"flag is {key!r}, so a loss would bootstrap through an episode's end. Store the flag "
            "as ('next', 'done'), with the reward and the next observation under 'next' too."
        )


@cache
def counted_rewards(rewards: tuple[NestedKey, ...]) -> dict[NestedKey, NestedKey]:
    """Each key that holds the number of steps, and the reward whose shape it takes."""
    counted = dict.fromkeys(STEPS_KEYS, _REWARD if _REWARD in rewards else rewards[0])
    for key in rewards:
        if key[0] == "next" and key[-1] == "reward":
            counted[(*key[:-1], "steps_to_next_obs")] = key
    return counted


class NStep(Field):
    """N-step transitions.

    Root entries are the record's. ``"next"`` is that of the last step reached, ``m <= n`` steps
    on; ``m`` is smaller at the end of a run, and at a step whose ``("next", "terminated")`` is
    true, such as a lost life. An agent's own flag does not shorten it. Each reward becomes
    ``r[t] + gamma * r[t+1] + ... + gamma ** (m-1) * r[t+m-1]``.

    ``steps_to_next_obs`` is ``m``, at the root and under ``"next"``. It has the shape of
    ``("next", "reward")``, or if that is not summed, of the first reward that is. A nested group
    with a reward of its own also gets ``m`` in that reward's shape, for example as
    ``("next", "agents", "steps_to_next_obs")``. Most of TorchRL's losses discount by
    ``gamma ** m``; :doc:`/concepts/losses` says what the others need.

    Records whose rewards TorchRL's ``MultiStep`` has already summed are refused.

    Args:
        n: The most steps to look ahead.
        gamma: The discount. Give your loss the same one.
        reward_keys: The full keys of what is summed; by default every ``"reward"`` under
            ``"next"``.

    >>> rb = ts.ReplayBuffer(
    ...     storage=LazyTensorStorage(9),
    ...     sampler=ts.SamplerWithoutReplacement(shuffle=False),
    ...     sample_unit=ts.NStep(2, 0.5),
    ... )
    >>> _ = rb.extend(ts.toy.episodes(3))  # rewards 1, 2, 3
    >>> batch = rb.sample(3)
    >>> batch["next", "reward"].flatten(), batch["steps_to_next_obs"].flatten()
    (tensor([2.0000, 3.5000, 3.0000]), tensor([2, 2, 1]))
    """

    out_keys = STEPS_KEYS
    _annealed = ("n", "gamma")
    _rules = {
        "n": _checks.length,
        "gamma": _settings.number(1),
        "reward_keys": _settings.optional(_checks.keys),
    }

    def __init__(
        self, n: int, gamma: float, *, reward_keys: Sequence[NestedKey] | None = None
    ) -> None:
        self.n, self.gamma, self.reward_keys = n, gamma, reward_keys

    def replaces(self, keys: list[NestedKey]) -> list[NestedKey]:
        nexts = [key for key in keys if isinstance(key, tuple) and key[0] == "next"]
        return nexts + named(self.reward_keys or (), keys, strict=False)

    def _rewards(self, keys: list[NestedKey]) -> list[NestedKey]:
        """Which of these stored entries are summed."""
        if self.reward_keys and "next" not in self.reward_keys:
            return named(self.reward_keys, keys)
        rewards = [key for key in self.replaces(keys) if key[-1] == "reward"]
        if self.reward_keys or not rewards:
            raise KeyError(
                f'NStep needs ("next", "reward"), or a list of full keys as reward_keys. The '
                f"records have {keys}."
            )
        return rewards

    def compute(self, steps: Steps, read: Reader, rng: np.random.Generator) -> dict[NestedKey, Any]:
        require_single_steps(self, read.keys)
        nexts, rewards = self.replaces(read.batch_keys), self._rewards(read.keys)
        _check_done_key(read)
        last = np.minimum(steps.after, self.n - 1)
        ahead, time = np.arange(last.max() + 1), len(steps.shape)
        window = steps.window(ahead).steps
        if some(early := stops(window, read) & (ahead < last[..., None])):
            last = np.where(early.any(-1), early.argmax(-1), last)
        entries = read.entries(steps.shift(last), [key for key in nexts if key not in rewards])
        if TERMINATED not in entries and {DONE_KEY, TRUNCATED} <= entries.keys():
            # Left without it, a loss would not bootstrap.
            entries[TERMINATED] = terminated_from(entries[DONE_KEY], entries[TRUNCATED])

        discounts = self.gamma**ahead * (ahead <= last[..., None])
        for key, reward in read.entries(window, rewards).items():
            reward = reward if reward.is_floating_point() else reward.float()
            exact = discounts.astype(np.float64 if reward.dtype == torch.float64 else np.float32)
            weights = read.upload(exact.reshape(exact.shape + (1,) * (reward.ndim - 1 - time)), key)
            # Unlike sum, cumsum adds in order, so the fused way gives the very same bits.
            sums = (reward.where(weights > 0, 0) * weights).cumsum(time)
            entries[key] = sums.select(time, -1).to(reward.dtype).contiguous()
        for key, reward_key in counted_rewards(tuple(rewards)).items():
            shape = entries[reward_key].shape
            entries[key] = (last + 1).repeat(shape.numel() // last.size).reshape(shape)
        return entries
