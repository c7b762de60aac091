"""For samplers that count anchors run by run, when ``where`` admits only some of a run."""

from collections.abc import Callable

import numpy as np

from ..index.arrays import Array
from ..index.steps import Steps
from ..index.tree import Tree
from ..units.eligible import EligibleAnchors


class ByRun(Tree):
    """A value for each anchor that depends on its whole run, which a change has read again."""

    def __init__(
        self, capacity: int, eligible: EligibleAnchors, value: Callable[[Steps, Array], Array]
    ) -> None:
        """``value`` gets the records, and how many anchors each one's run has."""
        super().__init__(capacity, float)
        self._eligible, self._value = eligible, value

    def update(self, steps: Steps, eligible: Array) -> None:
        if not len(steps):
            return
        _, once = np.unique((firsts := steps.shift(-steps.before)).slot, return_index=True)
        sizes = (firsts := firsts[once]).after + 1
        admitted = self._eligible.admits(steps := firsts.span(sizes).steps)
        anchors = np.add.reduceat(admitted, sizes.cumsum() - sizes, dtype=np.int64).repeat(sizes)
        self.set(steps.slot, admitted * self._value(steps, anchors))


def share_of_run(steps: Steps, anchors: Array) -> Array:
    return 1 / anchors.clip(1)


def nearness_of_end(steps: Steps, anchors: Array) -> Array:
    return 1 / (steps.after + 1)
