"""Prioritized sampling of anchors."""

from typing import Any

import numpy as np

from .. import _settings
from ..index.arrays import Array
from ..index.compiled import Flags, Float32Rows, Floats, kernel
from ..index.priorities import PER
from ..index.steps import Steps
from ..index.tree import Tree
from ..store.records import Records
from ..units.eligible import EligibleAnchors
from .base import AnchorSampler


@kernel
def _to_masses(priorities: Floats, eligible: Flags, alpha: float, eps: float) -> None:
    for at, priority in enumerate(priorities):
        priorities[at] = (priority + eps) ** alpha if eligible[at] else 0.0


@kernel
def _weigh(masses: Floats, total: float, least: float, beta: float, out: Float32Rows) -> None:
    for at, mass in enumerate(masses):
        out[0, at], out[1, at] = mass / total, (least / mass) ** beta


class _Masses(Tree):
    def __init__(self, capacity: int, alpha: float, eps: float) -> None:
        super().__init__(capacity, float)
        self.alpha, self.eps = alpha, eps

    def update(self, steps: Steps, eligible: Array) -> None:
        masses = steps.priority
        _to_masses(masses, eligible, self.alpha, float(self.eps))
        self.set(steps.slot, masses)


class PrioritizedSampler(AnchorSampler):
    """Eligible anchors, with ``P(i)`` proportional to ``(priority[i] + eps) ** alpha``.

    A new record gets the magnitude of its ``td_error`` if it is written with one, else the
    highest priority seen so far (1 at first). Samples carry ``anchor_probability`` and
    ``priority_weight = (P(i) / smallest eligible P) ** -beta``, repeated over the window.
    ``alpha`` and ``beta`` are attributes that you may anneal; a new ``alpha`` costs one pass over
    the buffer.

    Args:
        alpha: How strongly priorities count; 0 is uniform.
        beta: How fully the weights undo the bias; 1 is fully.
        eps: Added to every priority, so that none is 0.
        per: What :meth:`ReplayBuffer.update_tensordict_priority` sets. ``"anchor"``: the
            anchor's priority, from its own error. ``"sequence"``: the anchor's, from
            ``eta * max + (1 - eta) * mean`` of its window's errors. ``"transition"``: each
            learning record's, from its own error.
        eta: See ``per``.
        normalize: ``"batch"`` divides the weights by the largest in the batch.

    >>> sampler = ts.PrioritizedSampler(alpha=1.0, beta=1.0)
    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    >>> index = rb.extend(ts.toy.episodes(2))
    >>> rb.update_priority(index, [1.0, 3.0])
    >>> batch = rb.sample(100)
    >>> batch["anchor_probability"].unique(), batch["priority_weight"].unique()
    (tensor([0.2500, 0.7500]), tensor([0.3333, 1.0000]))
    """

    requires_shared_state = True
    _draws_only_eligible = True
    _annealed = ("alpha", "beta", "eps")
    _rules = {
        **dict.fromkeys(["alpha", "beta", "eps"], _settings.number()),
        "per": _settings.choice(*PER),
        "eta": _settings.number(1),
        "normalize": _settings.choice("buffer", "batch"),
    }

    def __init__(
        self,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        per: str = "sequence",
        eta: float = 0.9,
        normalize: str = "buffer",
    ) -> None:
        self.alpha, self.beta, self.eps = alpha, beta, eps
        self.per, self.eta, self.normalize = per, eta, normalize

    @property
    def _priority_rule(self) -> tuple[str, float]:
        return self.per, self.eta

    def _bind(self, records: Records) -> None:
        records.prioritize()

    def draw(self, eligible: EligibleAnchors, count: int, rng: np.random.Generator) -> Any:
        masses = eligible.follow(_Masses, float(self.alpha), self.eps)
        if not 0 < (total := masses.total) < np.inf:
            if not eligible.at_least(1):
                raise eligible.none()
            raise RuntimeError(
                f"Priorities to the power alpha sum to {total}. Use eps > 0 and a smaller alpha."
            )
        slots = masses.draw(rng.random(count))
        mass = masses.leaves[slots]
        least = mass.min() if self.normalize == "batch" else masses.least
        _weigh(mass, total, least, float(self.beta), out := np.empty((2, count), np.float32))
        return eligible.at(slots), {"anchor_probability": out[0], "priority_weight": out[1]}

    def get_state(self) -> dict[str, Any]:
        return {"exponents": np.array([self.alpha, self.beta], float)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.alpha, self.beta = state.pop("exponents").tolist()
        super().set_state(state)
