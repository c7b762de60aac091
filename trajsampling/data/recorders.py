"""The Gymnasium wrappers that ``recording`` returns."""

import copy
import secrets
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from ..buffer.replay_buffer import ReplayBuffer
from ..index.arrays import some
from ..store.values import as_array

_WRITTEN = frozenset("action collector done index next step_count terminated truncated".split())
_NOT_RESET = "Call reset() on this wrapper before the first step, and after each episode's end."


def wrap(env: Any, rb: ReplayBuffer) -> Any:
    if isinstance(env, VectorEnv):
        return VectorRecorder(env, rb)
    if isinstance(env, gymnasium.Env):
        return Recorder(env, rb)
    raise TypeError(
        f"recording wraps a gymnasium.Env or a gymnasium.vector.VectorEnv, not a "
        f"{type(env).__name__}. A TorchRL environment is written by its collector."
    )


def _copied(value: Any, *, of_a_space: bool = True, batched: bool = False) -> Any:
    """Environments and policies may reuse their arrays. A space's tuples become groups."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, (int, float, np.generic)):
        return value
    if isinstance(value, Mapping) and not (of_a_space or hasattr(value, "detach")):
        return {name: _copied(part, of_a_space=False) for name, part in value.items()}
    if batched and type(value) is tuple and all(isinstance(part, str) for part in value):
        return np.array(value, object)  # This is a Text space, with a string for each environment.
    if isinstance(value, (dict, tuple)) and of_a_space:
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {str(name): _copied(part, batched=batched) for name, part in parts}
    return value.detach().clone() if hasattr(value, "detach") else copy.deepcopy(value)


def _entries(observation: Any, *, batched: bool = False) -> dict[str, Any]:
    entries = _copied(observation, batched=batched)
    return entries if isinstance(observation, dict) else {"observation": entries}


def _put(entries: Any, row: int, values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, dict):
            _put(entries[name], row, value)
        else:
            entries[name][row] = value


class _Writer:
    """What both wrappers do with a step."""

    action_space: Any

    def _start(self, rb: ReplayBuffer, shape: tuple[int, ...]) -> None:
        self._rb, self._source = rb, secrets.randbits(62)  # Seeds play no part: twins must differ.
        self._seen: dict[str, Any] | None = None
        self._batched = bool(shape)
        self._false = np.zeros((*shape, 1), bool) if shape else False
        space = self.action_space
        self._action_dtype = space.dtype if isinstance(space, gymnasium.spaces.Box) else None

    def _see(self, observation: Any) -> None:
        self._seen = _entries(observation, batched=self._batched)
        if taken := self._seen.keys() & {*_WRITTEN, "reward"}:
            raise KeyError(
                f"The observation has the key {taken.pop()!r}, which a record needs for itself. "
                "Rename it with gymnasium.wrappers.TransformObservation."
            )

    def _begin(self, action: Any, more: dict[str, Any]) -> dict[str, Any]:
        """The record's root entries, before the environment can change any of them."""
        if self._seen is None:
            raise RuntimeError(_NOT_RESET)
        if self._action_dtype and not hasattr(action, "detach"):
            action = np.asarray(action, self._action_dtype)
        false, action = self._false, _copied(action, batched=self._batched)
        step = {"action": action, "done": false, "terminated": false, "truncated": false}
        if not more:
            return self._seen | step
        if taken := more.keys() & {*_WRITTEN, *self._seen}:
            raise KeyError(f"A record has {taken.pop()!r} already. Give that value another name.")
        return self._seen | step | _copied(more, of_a_space=False)


class Recorder(_Writer, gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env[Any, Any], rb: ReplayBuffer) -> None:
        super().__init__(env)
        self._start(rb, ())
        self._id, self._step, self._resetting = -1, 0, False
        while isinstance(env, gymnasium.Wrapper) and not isinstance(
            env, gymnasium.wrappers.Autoreset
        ):
            env = env.env
        self._autoresets = isinstance(env, gymnasium.wrappers.Autoreset)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._seen = None
        result = self.env.reset(seed=seed, options=options)
        self._open(result[0])
        return result

    def _open(self, observation: Any) -> None:
        self._id, self._step, self._resetting = self._id + 1, 0, False
        self._see(observation)

    def step(self, action: Any, **more: Any) -> Any:
        if self._resetting:
            self._open((result := self.env.step(action))[0])
            return result
        record, self._seen = self._begin(action, more), None  # If the step fails, a reset is due.
        result = observation, reward, terminated, truncated, _ = self.env.step(action)
        following, done, step = _entries(observation), bool(terminated or truncated), self._step
        self._seen, self._step = None if done else following, step + 1
        self._resetting = done and self._autoresets

        record["collector"], record["step_count"] = {"traj_ids": self._id}, step
        record["next"] = following | {
            "reward": np.float32(reward),
            "done": done,
            "terminated": bool(terminated),
            "truncated": bool(truncated),
            "step_count": step + 1,
        }
        self._rb.add(record, source=self._source)
        return result


class VectorRecorder(_Writer, VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], rb: ReplayBuffer) -> None:
        super().__init__(env)
        # Environments of one class share their metadata, so the attribute is the surer source.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        if mode is None:
            raise ValueError(
                "This vector environment does not say when it resets. Set its "
                'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self._mode = AutoresetMode(mode)
        if self._mode is AutoresetMode.NEXT_STEP and rb.storage.ndim == 2:
            raise ValueError(
                "These environments skip a step when they reset, and a 2-D storage cannot leave "
                "one out. Use a storage with ndim=1, or AutoresetMode.SAME_STEP."
            )
        self._start(rb, (self.num_envs,))
        self._ids = np.arange(-self.num_envs, 0)  # An environment's ids are num_envs apart.
        self._steps, self._ended = np.zeros((self.num_envs, 1), int), np.ones(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        which = (options or {}).get("reset_mask")  # The environment removes it from the options.
        if which is not None and not hasattr(self.env.unwrapped, "autoreset_mode"):
            which = None  # Only Gymnasium's sync and async classes are known to heed it.
        result = self.env.reset(seed=seed, options=options)
        self._open(np.ones(self.num_envs, bool) if which is None else which)
        self._see(result[0])
        return result

    def _open(self, which: Any) -> None:
        self._ids = self._ids + self.num_envs * which
        self._steps, self._ended = self._steps * ~which[:, None], self._ended & ~which

    def step(self, actions: Any, **more: Any) -> Any:
        record, resetting = self._begin(actions, more), self._ended
        if (resets := some(resetting)) and self._mode is not AutoresetMode.NEXT_STEP:
            raise RuntimeError(_NOT_RESET)
        self._seen = None  # If the step fails, a reset is due.
        result = observation, rewards, terminated, truncated, info = self.env.step(actions)
        following = seen = _entries(observation, batched=True)
        terminated, truncated = as_array(terminated), as_array(truncated)
        self._ended = done = np.logical_or(terminated, truncated)

        # A row with the id -1 is padding, which the buffer leaves out.
        record["collector"] = {
            "traj_ids": np.where(resetting, -1, self._ids) if resets else self._ids
        }
        record["step_count"], self._steps = self._steps, self._steps + 1
        outcome = {
            "reward": np.asarray(as_array(rewards), np.float32),
            "done": done[:, None],
            "terminated": np.asarray(terminated, bool),
            "truncated": np.asarray(truncated, bool),
            "step_count": self._steps,
        }
        if resets:
            self._open(resetting)
        if self._mode is AutoresetMode.SAME_STEP and some(done):
            following = _copied(seen)
            for row in np.flatnonzero(done).tolist():
                # Gymnasium's DictInfoToList gives one dict for each environment.
                final = info[row]["final_obs"] if isinstance(info, list) else info["final_obs"][row]
                _put(following, row, _entries(final))
            self._open(done)
        record["next"], self._seen = following | outcome, seen
        self._rb.add(record, source=self._source)
        return result
