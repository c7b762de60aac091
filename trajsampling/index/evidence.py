"""Judging which entries chain, and whether records came in the order that their labels say."""

from typing import NamedTuple

import numpy as np

from .arrays import Array, changes, some
from .compiled import inner
from .labels import RawLabels

ENOUGH = 8
"""From so many joins on, what they have in common is no accident."""

_TO_BEGIN, _TO_KEEP = 0.5, 0.15  # the share of joins at which a key must chain
_PROBES, _LONGEST_LAG = 64, 4096
_FIRST_WRITES = 64  # So many are all judged, unless they have already shown which keys chain.


@inner
def due_in_kernel(believed: int, writes: int, candidates: int) -> bool:
    """Whether to judge a write that is no surprise: the first ones, then ever more seldom."""
    if writes & (writes - 1):  # It is no power of two.
        return writes < _FIRST_WRITES and not believed
    return writes < _FIRST_WRITES or believed != (1 << candidates) - 1


due = due_in_kernel.py_func  # type: ignore[attr-defined]


class Verdict(NamedTuple):
    chaining: int  # one bit for each key that chains
    distinct: bool  # whether values seldom repeat
    disordered: bool  # whether most of the records follow another than the labels say
    failures: int  # how many joins the data contradicts, under any key
    whole: bool  # whether the records before the newest write were judged too

    @property
    def conclusive(self) -> bool:
        """A few failures do not show that nothing chains."""
        return bool(self.chaining) or self.failures >= ENOUGH


class _Joins(NamedTuple):
    """For each record that should have a predecessor among the records."""

    later: Array
    earlier: Array  # the record of its id that arrived before it
    claimed: Array  # whether the labels say that the two are consecutive steps


def _joins(raw: RawLabels) -> _Joins:
    order = np.lexsort((raw.id, raw.source))
    inside = ~changes(raw.source[order], raw.id[order])
    later, earlier = order[inside], np.roll(order, 1)[inside]
    opens = np.zeros(len(later), bool)
    if len(raw.step):
        opens |= raw.step[later] == 0
    if len(raw.is_init):
        opens |= raw.is_init[later]
    if len(raw.done) and not (len(raw.step) or len(raw.is_init)):
        opens |= raw.done[earlier]
    later, earlier = later[~opens], earlier[~opens]
    claimed = raw.step[later] == raw.step[earlier] + 1 if len(raw.step) else later >= 0
    return _Joins(later, earlier, claimed)


def _predecessors(starts: Array, ends: Array) -> Array:
    """For each record, the only one that ends where only it starts; or -1."""
    values, which = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    start, end = np.split(which, 2)
    once = [np.bincount(side, minlength=len(values)) == 1 for side in (start, end)]
    ender = np.full(len(values), -1)
    ender[end[start != end]] = np.flatnonzero(start != end)
    return np.where((once[0] & once[1])[start], ender[start], -1)


def _agreement(ends: Array, starts: Array) -> float:
    """How often these pairs agree, from 0 for as often as by luck to 1 for always."""
    if (ends == starts).all():
        return 1.0
    which = np.unique(np.concatenate([ends, starts]), return_inverse=True)[1]
    shares = [np.bincount(side, minlength=len(which)) / len(side) for side in np.split(which, 2)]
    luck = (shares[0] * shares[1]).sum()
    return float(((ends == starts).mean() - luck) / (1 - luck))


def _chains_at_a_lag(starts: Array, ends: Array, done: Array) -> bool:
    """Time-major rows do, which shows even where every value repeats."""
    probes = np.flatnonzero((starts != ends) > (done if len(done) else False))[:_PROBES]
    if len(probes) < _PROBES:
        return False
    lags = np.arange(2, min(len(starts) - probes[-1], _LONGEST_LAG + 1))
    return bool(((starts[probes[:, None] + lags] == ends[probes, None]).mean(0) > 0.8).any())


def _chains(prints: Array, joins: _Joins, done: Array, share: float) -> bool | None:
    """Whether an entry chains at this share of the joins, in the labels' order or in another.

    ``None`` is for an entry that agrees only because it does not change, such as a goal.
    """
    starts, ends = prints
    later, earlier = joins.later[joins.claimed], joins.earlier[joins.claimed]
    moves = starts[earlier] != ends[earlier]
    if moves.any() and _agreement(ends[earlier[moves]], starts[later[moves]]) >= share:
        return True
    if len(later) and not moves.any() and (ends[earlier] == starts[later]).mean() >= share:
        return None
    if len(joins.later) and (_predecessors(starts, ends)[joins.later] >= 0).mean() >= share:
        return True
    return _chains_at_a_lag(starts, ends, done)


def judge(
    raw: RawLabels, writes: Array, prints: list[Array], *, named: bool, believed: int
) -> Verdict:
    """``writes`` numbers each record's write, and ``prints`` has the fingerprints of each key.

    The newest write is judged alone if it has enough joins, since data can stop chaining. Keys
    that the user has ``named`` count as chaining whatever they do. Those that were ``believed``
    to chain need less evidence, so that many breaks in a row do not pass for noise.
    """
    joins = _joins(raw)
    newest = writes[joins.later] == writes[-1]
    whole = some(newest & (writes[joins.earlier] == writes[-1])) < ENOUGH
    later, earlier, claimed = joins = joins if whole else _Joins(*(x[newest] for x in joins))

    shares = [_TO_KEEP if believed >> n & 1 else _TO_BEGIN for n in range(len(prints))]
    found = [named or _chains(p, joins, raw.done, s) for p, s in zip(prints, shares, strict=True)]
    chosen = [n for n, chains in enumerate(found) if chains is not False and any(found)]
    starts, ends = np.sum([prints[n] for n in chosen] or prints, axis=0)
    fails = claimed & (ends[earlier] != starts[later])
    disordered = False
    if chosen and some(fails) >= ENOUGH:
        # Writers that take turns fail between writes, and each is then joined to its own steps.
        within = some(fails & (writes[earlier] == writes[later]))
        true = _predecessors(starts, ends)[later]
        misplaced = some(fails & (true >= 0) & ((true > later) | (raw.id[true] != raw.id[later])))
        disordered = bool(2 * within > len(later) or 4 * misplaced > len(later))
    distinct = bool(chosen) and len(np.unique(ends)) >= 0.8 * len(ends)
    return Verdict(sum(1 << n for n in chosen), distinct, disordered, int(some(fails)), bool(whole))
