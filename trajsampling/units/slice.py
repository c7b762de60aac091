"""The window of the slice samplers."""

from dataclasses import dataclass, replace

import numpy as np

from .. import _checks
from ..index.arrays import Array
from ..index.steps import Plan, Steps
from .base import WindowUnit


@dataclass(unsafe_hash=True)
class Slice(WindowUnit):
    length: int
    strict: bool

    # One is made for each sample, and never changed.
    __setattr__ = object.__setattr__  # type: ignore[assignment]

    def __post_init__(self) -> None:
        _checks.window(self.length)

    @property
    def reach(self) -> tuple[int, int]:
        return 0, self.length

    def eligible(self, steps: Steps) -> Array:
        fits = steps.after >= self.length - 1
        return fits if self.strict else fits | steps.leads

    def _needs(self, lookback: int) -> str:
        stacking = f", after {lookback} more for stacking" if lookback else ""
        return f"{self.length if self.strict else 1} consecutive stored steps{stacking}"

    def plan(self, anchors: Steps, rng: np.random.Generator) -> Plan:
        sizes = np.minimum(anchors.after + 1, self.length)
        if self.strict:  # Without sizes, all batches have one layout, so a program can be bound.
            plan = Plan(anchors, anchors.window(np.arange(self.length)).steps.reshape(-1))
        else:
            plan = anchors.span(sizes)
        opens, closes = np.zeros((2, len(plan.steps)), bool)
        ends = sizes.cumsum()
        opens[ends - sizes] = closes[ends - 1] = True
        return replace(plan, valid=None, opens=opens, closes=closes, as_slices=True)
