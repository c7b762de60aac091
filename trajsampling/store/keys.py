"""The keys that say which trajectory a record belongs to, and reading them from data."""

import hashlib
from collections.abc import Container
from functools import cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from tensordict import NestedKey

from ..index.arrays import Array, some
from ..index.labels import ANY_STEP_0, NEVER, NO_FLAGS, NO_INTS, SECOND_STEP_0, RawLabels
from .entries import Entries
from .values import all_set, flags, has_id, integers

TRAJ_KEY = ("collector", "traj_ids")
DONE_KEY = ("next", "done")
TERMINATED, TRUNCATED = ("next", "terminated"), ("next", "truncated")
ROOT_ENDS = ("done", "terminated", "truncated")  # False in any record: a step follows its state.
MASK_KEY = ("collector", "mask")
STEPS_KEYS = ("steps_to_next_obs", ("next", "steps_to_next_obs"))
STEP_COUNTS = ("step_count", ("next", "step_count"))
LAST_ROW = "last_row"
"""A group for what a data set's episode has beyond its last record. Batches leave it out."""
REPEATS = (LAST_ROW, "repeats")  # true where a terminal row's next observation is only its own
NO_SOURCE = -(2**63)
_FLAGS = ("done_key", "is_init")


def require_single_steps(reader: object, keys: list[NestedKey]) -> None:
    """Refuse records whose "next" entries and rewards already cover several steps."""
    if STEPS_KEYS[0] in keys or STEPS_KEYS[1] in keys:
        raise ValueError(
            f"{type(reader).__name__} needs records of one step each, but these have "
            "'steps_to_next_obs', so their rewards are already sums and their next observations "
            "lie further on. Write them without TorchRL's MultiStep or MultiStepTransform, and "
            "sample with ts.NStep."
        )


def is_of_last_row(key: NestedKey) -> bool:
    return type(key) is tuple and key[0] == LAST_ROW


def terminated_from(done: Any, truncated: Any | None) -> Any:
    """What stands in for a missing ``terminated``: done and not truncated, in done's shape."""
    return done != 0 if truncated is None else (done != 0) & (truncated.reshape(done.shape) == 0)


def terminal(entries: Entries, count: int) -> Array:
    """Which of so many records are terminated. A flag that they lack counts as false."""
    if TERMINATED in entries:
        return all_set(entries[TERMINATED])
    if DONE_KEY not in entries:
        return np.zeros(count, bool)
    truncated = all_set(entries[TRUNCATED]) if TRUNCATED in entries else None
    return terminated_from(all_set(entries[DONE_KEY]), truncated)


def source_number(source: Any) -> int:
    if source is None:
        return NO_SOURCE
    if type(source) is int and NO_SOURCE < source < 2**63:  # The checks below would slow a write.
        return source
    if isinstance(source, bool) or not isinstance(source, (str, Integral)):
        raise TypeError(f"source must be a string or an integer, not {source!r}.")
    if isinstance(source, Integral) and NO_SOURCE < int(source) < 2**63:
        return int(source)
    text = f"s{source}" if isinstance(source, str) else f"i{source}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


def _only_truncated(entries: Entries, done: Array) -> Array:
    """Which records are done because they are truncated and not terminated."""
    if TRUNCATED not in entries and TERMINATED not in entries:
        return NO_FLAGS
    if TRUNCATED in entries:
        done = done & all_set(entries[TRUNCATED])
    return done & ~terminal(entries, len(done))


class Keys(NamedTuple):
    traj: NestedKey | None
    step: Any  # a key, None, or ... for "step_count" if the data has it
    done: NestedKey | None
    source: NestedKey | None = None
    env: NestedKey | None = None
    join: Any = ...  # the keys whose values must chain, or ... to find them
    stock: bool = False  # in a stock buffer only (id, step) counts, and it is unique

    @property
    def reuse(self) -> int:
        if self.stock:
            return NEVER
        return ANY_STEP_0 if self.traj is None else SECOND_STEP_0

    def used(self, present: Container[NestedKey]) -> dict[str, NestedKey]:
        """The keys that label data with these entries, by the argument that names them."""
        return _used(self, "step_count" in present, "is_init" in present)

    def require(self, present: Entries) -> dict[str, NestedKey]:
        used = self.used(present)
        for argument, key in used.items():
            if key not in present:
                fix = f"or pass {argument}=None if the data has no such key"
                if self.stock:
                    fix = "or use ts.ReplayBuffer, which can do without it"
                raise KeyError(
                    f"The data has no {key!r}. Set {argument} to one of {list(present)}, {fix}."
                )
        return used

    def real(self, entries: Entries) -> Array | None:
        """Which records are not a collector's padding, or ``None`` if all are real."""
        real = flags(MASK_KEY, entries[MASK_KEY]) if MASK_KEY in entries else None
        if self.traj in entries:
            named = has_id(self.traj, entries[self.traj])
            real = named if real is None else real & named
        return None if real is None or some(real) == len(real) else real

    def raw(
        self, entries: Entries, slots: Array, envs: Array, source: int = NO_SOURCE
    ) -> RawLabels:
        found = {
            argument: (flags if argument in _FLAGS else integers)(key, entries[key])
            for argument, key in self.require(entries).items()
        }
        if "env_key" in found and some((envs := found["env_key"]) >> 31):
            raise ValueError(f"{self.env!r} must number the environments from 0 to below 2**31.")
        done = found.get("done_key", NO_FLAGS)
        return RawLabels(
            slots,
            found["source_key"] if "source_key" in found else np.full(len(slots), source),
            found.get("traj_key", envs),
            envs,
            done,
            found.get("step_key", NO_INTS),
            found.get("is_init", NO_FLAGS),
            _only_truncated(entries, done) if some(done) else NO_FLAGS,
        )


@cache
def _used(keys: Keys, has_step_count: bool, has_is_init: bool) -> dict[str, NestedKey]:
    step = ("step_count" if has_step_count else None) if keys.step is ... else keys.step
    names = {"traj_key": keys.traj, "step_key": step, "done_key": keys.done}
    names["source_key"], names["env_key"] = keys.source, keys.env
    names["is_init"] = "is_init" if has_is_init and not keys.stock else None
    return {argument: key for argument, key in names.items() if key is not None}
