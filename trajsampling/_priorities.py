"""Prioritized sampling of anchors, and turning a batch's errors into priorities."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from . import _checks
from ._arrays import Array, changes, lengths
from ._eligible import Eligible
from ._places import Places
from ._records import Priorities, Records
from ._samplers import WindowSampler
from ._tree import Tree
from ._values import as_tensor


def as_priorities(values: Any) -> Array:
    tensor = torch.as_tensor(values, dtype=torch.float64)
    priorities = tensor.numpy(force=True)
    if priorities.size and not (priorities.min() >= 0 and priorities.max() < 1e100):
        raise ValueError(
            "A priority is NaN, infinite (1e100 or more) or negative, so nothing was changed. "
            "Priorities are error magnitudes: check that the loss has not diverged."
        )
    return priorities


def magnitudes(errors: Any, count: int, which: Array | slice = slice(None)) -> Array:
    """One absolute error for each of ``count`` records: the largest, where a record has several."""
    rows = as_tensor(errors).double().numpy(force=True).reshape(count, -1)[which]
    return as_priorities(np.abs(rows[:, 0]) if rows.shape[1] == 1 else np.abs(rows).max(1))


def from_batch(
    records: Records, batch: TensorDictBase, key: NestedKey, per: str, eta: float
) -> tuple[Array, Array]:
    """The slots whose priority a batch sets, and the values. Overwritten slots are left out."""
    for needed in (key, "index", "anchor_index"):
        if batch.get(needed, None) is None:
            raise KeyError(
                f"The batch has no {needed!r}. Pass a batch from sample(), after your loss has "
                f"written {key!r} into it."
            )
    count, mask = batch.batch_size.numel(), batch.get("learning_mask", None)
    used = np.arange(count) if mask is None else np.flatnonzero(mask.numpy(force=True))
    if not len(used):
        return used, np.zeros(0)
    errors = magnitudes(batch.get(key), count, used)
    slots = check_slots(records, records.slots(batch.get("index")).reshape(-1)[used])
    stale = np.zeros(len(used), bool)
    if (generation := batch.get("index_generation", None)) is not None:
        stale = records.layout.generation[slots] != generation.numpy(force=True).reshape(-1)[used]
    if per == "transition":
        return slots[~stale], errors[~stale]

    anchors = check_slots(records, records.slots(batch.get("anchor_index")).reshape(-1)[used])
    own = slots == anchors
    if per == "anchor":
        return anchors[own & ~stale], errors[own & ~stale]
    opens = changes(used // batch.shape[-1]) if batch.ndim > 1 else own | changes(anchors)
    first = opens.nonzero()[0]
    mean = np.add.reduceat(errors, first) / lengths(first, len(used))
    values = eta * np.maximum.reduceat(errors, first) + (1 - eta) * mean
    # A window that lacks its anchor's row can only be judged by the rows it has.
    has_anchor = np.logical_or.reduceat(own, first).repeat(lengths(first, len(used)))
    fresh = ~np.logical_or.reduceat(stale & (own | ~has_anchor), first)
    return anchors[first][fresh], values[fresh]


def largest(slots: Array, values: Array) -> tuple[Array, Array]:
    """Each slot once, with the largest of its values."""
    order = np.lexsort((-values, slots))
    order = order[changes(slots[order])]
    return slots[order], values[order]


def check_slots(records: Records, slots: Array) -> Array:
    # After empty(), a batch in flight names slots past the end; its generations are stale.
    if slots.min(initial=0) < 0 or slots.max(initial=0) >= records.layout.capacity:
        raise IndexError(f"An index lies outside the storage's {records.layout.capacity} slots.")
    return slots


class PrioritizedSampler(WindowSampler):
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
        self.alpha = _checks.number("alpha", alpha)
        self.beta = _checks.number("beta", beta)
        self.eps = _checks.number("eps", eps)
        self.per = _checks.choice("per", per, "anchor", "sequence", "transition")
        self.eta = _checks.number("eta", eta, 1)
        self.normalize = _checks.choice("normalize", normalize, "buffer", "batch")

    def _bind(self, records: Records) -> None:
        records.priorities = records.priorities or Priorities(records.layout.capacity)

    def _masses(self, eligible: Eligible) -> _Masses:
        law = eligible, _checks.number("alpha", float(self.alpha)), self.eps
        masses = self._cache.get("masses")
        if masses is None or masses.law != law:
            masses = self._cache["masses"] = _Masses(*law)
        masses.refresh()
        return masses

    def _draw(self, eligible: Eligible, count: int) -> tuple[Places, dict[str, Array]]:
        masses = self._masses(eligible)
        total = masses.sums.root()
        if not 0 < total < np.inf:
            if not masses.admitted.any():
                raise eligible.none()
            raise RuntimeError(
                f"Priorities to the power alpha sum to {total}. Use eps > 0 and a smaller alpha."
            )
        levels = len(masses.sums.levels)
        slots = masses.sums.draw(eligible.records.uniform(levels * count).reshape(levels, count))
        mass = masses.sums.leaves[slots]
        least = mass.min() if self.normalize == "batch" else masses.least.root()
        weight = (least / mass) ** _checks.number("beta", float(self.beta))
        extras = {"anchor_probability": mass / total, "priority_weight": weight}
        return Places(eligible.layout, slots), {k: v.astype(np.float32) for k, v in extras.items()}

    def _update(self, records: Records, slots: Array, values: Array) -> None:
        assert records.priorities
        slots, values = largest(slots, values)
        records.priorities.set(slots, values)
        if (masses := self._cache.get("masses")) and masses.law[0].layout is records.layout:
            masses.set(slots)

    def _state(self) -> dict[str, Array]:
        return {"exponents": np.array([self.alpha, self.beta], float)}

    def _restore(self, state: dict[str, Array]) -> None:
        if "exponents" in state:
            self.alpha, self.beta = state["exponents"].tolist()


class _Masses:
    """Trees of the sum and the least of the eligible anchors' ``(priority + eps) ** alpha``."""

    def __init__(self, eligible: Eligible, alpha: float, eps: float) -> None:
        capacity = eligible.layout.capacity
        self.law = eligible, alpha, eps
        self.admitted = np.zeros(capacity, bool)
        self.sums = Tree(capacity, np.float64)
        self.least = Tree(capacity, np.float64, reduce=np.minimum, blank=np.inf)
        self._version: int | None = None

    def refresh(self) -> None:
        eligible = self.law[0]
        if self._version != eligible.layout.version:
            slots, admitted = eligible.changes(self._version)
            if slots is None:
                self.admitted[: len(admitted)], self.admitted[len(admitted) :] = admitted, False
                mass = self._mass(slice(None))
                self.sums.reset(mass)
                self.least.reset(np.where(mass > 0, mass, np.inf))
            else:
                self.admitted[slots] = admitted
                self.set(slots)
            self._version = eligible.layout.version

    def set(self, slots: Array) -> None:
        mass = self._mass(slots)
        self.sums.set(slots, mass)
        self.least.set(slots, np.where(mass > 0, mass, np.inf))

    def _mass(self, slots: Array | slice) -> Array:
        eligible, alpha, eps = self.law
        assert eligible.records.priorities
        mass = (eligible.records.priorities.values[slots] + eps) ** alpha
        return np.where(self.admitted[slots], mass, 0.0)
