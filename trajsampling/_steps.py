"""Units that give one row per anchor: transitions, n-step transitions and goals."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import NestedKey

from . import _checks
from ._columns import under
from ._tree import geometric
from ._units import Anchors, SampleUnit, Window
from ._values import upload


class Transition(SampleUnit):
    """The anchor alone, in a batch of shape ``[B]``. This is the default unit.

    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sample_unit=ts.Transition())
    >>> _ = rb.extend(ts.toy.episodes(5))
    >>> rb.sample(3).shape
    torch.Size([3])
    """

    def expand(self, anchors: Anchors) -> Window:
        return anchors._window(anchors._at.slot)


class NStep(SampleUnit):
    """N-step transitions, shape ``[B]``, which TorchRL's losses take unchanged.

    Root entries are the anchor's. ``"next"`` is that of the last step reached, ``m <= n`` steps
    on; ``m`` is smaller at the end of a run. Each ``"reward"`` under ``"next"`` becomes
    ``r[t] + gamma * r[t+1] + ... + gamma ** (m-1) * r[t+m-1]``, and ``steps_to_next_obs``,
    shaped ``[B, 1]``, is ``m``.

    Args:
        n: The most steps to look ahead.
        gamma: The discount. Give your loss the same one.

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

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma = _checks.integer("n", n, 1), _checks.number("gamma", gamma, 1)
        _checks.window(self.n)

    def expand(self, anchors: Anchors) -> Window:
        at, records = anchors._at, anchors._records
        keys = records.sample_keys()
        nexts = [key for key in keys if isinstance(key, tuple) and key[0] == "next"]
        rewards = [key for key in nexts if key[-1] == "reward"]
        if not rewards:
            raise KeyError(f'NStep needs ("next", "reward"), but the records have only {keys}.')
        last = np.minimum(at.after, self.n - 1)
        window = anchors._window(at.slot, [key for key in keys if key not in nexts])
        window._entries |= records.gather(at.along(last), [k for k in nexts if k not in rewards])
        window._put("steps_to_next_obs", last[:, None] + 1)

        ahead = np.arange(last.max() + 1)
        weights = self.gamma**ahead * (ahead <= last[:, None])
        for key, reward in records.read(
            at.along(np.minimum(ahead, last[:, None])), rewards
        ).items():
            reward = reward if reward.is_floating_point() else reward.float()
            shaped = weights.reshape(weights.shape + (1,) * (reward.ndim - 2))
            exact = shaped if reward.dtype == torch.float64 else shaped.astype(np.float32)
            window._entries[key] = (reward * upload(exact, reward.device)).sum(1).to(reward.dtype)
        return window


class Goal(SampleUnit):
    """The anchor with a goal from its own future, shape ``[B]``.

    Each anchor draws ``d >= 1`` with probability proportional to ``gamma ** (d - 1)``.
    ``("goal", key)`` is ``("next", key)`` of step ``t + d - 1``, and ``goal_offset`` is ``d``.

    Args:
        gamma: From 0 (always the next observation) to 1 (uniform over the future).
        keys: The entries that make a goal.
        p_current: Probability that the goal is the anchor's own root entry (offset 0).
        p_random: Probability that it is the root entry of any eligible anchor (offset -1).
        overflow: ``"renormalize"`` spreads the mass beyond the run's end over the rest.
            ``"clamp"`` gives it to the last step, if that finishes the trajectory.

    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sample_unit=ts.Goal(0.9))
    >>> _ = rb.extend(ts.toy.episodes(9))
    >>> batch = rb.sample(100)
    >>> ahead = batch["goal", "observation"][:, 1] - batch["observation"][:, 1]
    >>> bool((ahead == batch["goal_offset"]).all())
    True
    """

    def __init__(
        self,
        gamma: float,
        *,
        keys: Sequence[NestedKey] = ("observation",),
        p_current: float = 0.0,
        p_random: float = 0.0,
        overflow: str = "renormalize",
    ) -> None:
        self.gamma = _checks.number("gamma", gamma, 1)
        self.keys = _checks.keys("keys", keys)
        self.p_current = _checks.number("p_current", p_current, 1)
        self.p_random = _checks.number("p_random", p_random, 1)
        _checks.number("p_current + p_random", p_current + p_random, 1)
        self.overflow = _checks.choice("overflow", overflow, "renormalize", "clamp")

    def expand(self, anchors: Anchors) -> Window:
        at, records = anchors._at, anchors._records
        most = at.after.astype(np.float64)
        if self.overflow == "clamp":
            most[at.finishes()] = 2.0**62
        ahead = np.minimum(geometric(np, anchors.uniform(), self.gamma, most), at.after)
        goals = records.read(at.along(ahead), [under("next", key) for key in self.keys])
        window, offset = anchors._window(at.slot), ahead + 1

        if self.p_current or self.p_random:
            u = anchors.uniform()
            which = (u < self.p_current + self.p_random).nonzero()[0]
            random, slots = u[which] >= self.p_current, at.slot[which]
            offset[which] = np.where(random, -1, 0)
            if random.any():
                slots[random] = anchors._eligible.draw(int(random.sum())).slot
            for key, root in records.read(slots, list(self.keys) if len(which) else []).items():
                goal = goals[under("next", key)]
                goal[which if isinstance(goal, np.ndarray) else upload(which, goal.device)] = root

        window._entries |= {under("goal", key): goals[under("next", key)] for key in self.keys}
        window._put("goal_offset", offset)
        return window
