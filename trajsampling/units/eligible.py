"""The anchors that a unit admits, and the one follower of the index's changes."""

from typing import Any

import numpy as np

from .. import _checks
from ..index import runs
from ..index.arrays import Array, some
from ..index.compiled import bind
from ..index.index import Index
from ..index.state import MOST_SLOTS
from ..index.steps import Scope, Steps, integers, steps_at, stored, whole_runs
from ..index.tree import Tree
from .base import WindowUnit
from .sequence import Sequence

_meet, _draw_meeting = bind(runs.meet), bind(runs.draw_meeting)

EMPTY = "The buffer is empty. Call extend() first, or wait for can_sample()."
_NOT_FOLLOWED: tuple[Any, ...] = (None, None, 0, None)


def too_few(message: str) -> RuntimeError:
    """An error that later writes may cure, so that a prefetched one is not worth keeping."""
    error = RuntimeError(message)
    vars(error)["passing"] = True
    return error


class Flags(Tree):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity, bool)

    def update(self, steps: Steps, eligible: Array) -> None:
        self.set(steps.slot, eligible)


def _reach(part: WindowUnit) -> tuple[int, int] | None:
    """An ``eligible`` that was assigned to the instance may look anywhere in the trajectory."""
    return None if "eligible" in vars(part) else part.reach


def _rule_edits(part: WindowUnit) -> int:
    """A number that changes with each assignment that could change what it admits."""
    if not (part._has_rules or "eligible" in vars(part)):
        return 0
    wrapped = [value for value in vars(part).values() if isinstance(value, WindowUnit)]
    return part._edits + sum(unit._edits for unit in wrapped)


def demands(unit: WindowUnit) -> list[Any]:
    """If any of this changes, what is known of the unit's eligibility is void."""
    parts = [
        (part, part.history, part.future, _reach(part), part.needs_end, _rule_edits(part))
        for part in (unit, *unit._fields)
    ]
    return [unit.crosses_resets, *parts]


def _needs_only_extent(part: WindowUnit) -> bool:
    """Whether its ``history`` and ``future``, and a field's ``needs_end``, are all its rules."""
    if "eligible" in vars(part):
        return False
    if type(part).eligible is Sequence.eligible and isinstance(part, Sequence):
        return part._pads_freely and part.history == part.burn_in
    return not part._has_rules


class EligibleAnchors:
    """The records on which the unit can build a window. A sampler draws from these.

    Draws depend only on the stored records and the random numbers, not on how the index came about.
    """

    _read: Any  # the Reader of these records

    where: Any
    """The key that must be true in an anchor, or ``None``."""

    def __init__(self, index: Index, unit: Any, frames: int, where: Any = None) -> None:
        self.unit, self._index, self._demands = unit, index, demands(unit)
        self.where, self._where = where and where.key, where
        fields = unit._fields
        self._parts = [unit, *(field for field in fields if field is not unit)]
        for part in self._parts:
            _checks.extent(part)
        for field in self._parts[1:]:
            field._check_exact_on(unit)
        self._lookback = frames + max((field.history for field in fields), default=0)
        reaches = [_reach(part) or (MOST_SLOTS, MOST_SLOTS) for part in self._parts]
        self._back, self._ahead = map(max, zip((unit.history, unit.future), *reaches, strict=True))
        self._chunk = min(2**16, max(2**9, 2**23 // (self._back + self._ahead + 1)))
        self._across = bool(unit.crosses_resets)
        # Usually an anchor needs only a past, a future and perhaps an end, which a kernel tests.
        self._extent: tuple[int, int, bool] | None = None
        if all(map(_needs_only_extent, self._parts)):
            alone = bool(fields) and fields[0] is unit  # Then its history is in the lookback.
            self._extent = (
                int(self._lookback + (0 if alone else unit.history)),
                int(max(part.future for part in self._parts)),
                any(field.needs_end for field in fields),
            )
        needs_nothing = self._extent == (0, 0, False)
        self._needs_nothing = needs_nothing and not where
        transitions = not (fields or _checks.overrides(unit, WindowUnit.plan))
        self._follows_joins = not (transitions and needs_nothing)
        self._followed: dict[tuple[type, Any], tuple[Any, ...]] = {}
        self._drawn: Steps | None = None

    def __len__(self) -> int:
        return int(self.follow(Flags).total)

    @property
    def _admits_all(self) -> bool:
        return self._needs_nothing and not self._index.voids

    def _steps(self, slots: Array, *, testing: bool = False) -> Steps:
        index, history = self._index, None if testing else self.unit.history
        return Steps(Scope(index, index.version, self._lookback, history, 0, testing), slots)

    def _as_drawn(self, slots: Array) -> Steps:
        self._drawn = self._steps(slots)
        return self._drawn

    def _test(self, slots: Array) -> Array:
        if self._extent:
            verdict = np.empty(len(slots), bool)
            _meet(self._index.state, *self._extent, np.ascontiguousarray(slots, np.int64), verdict)
        elif len(slots) > (chunk := self._chunk):
            parts = range(0, len(slots), chunk)
            return np.concatenate([self._test(slots[at : at + chunk]) for at in parts])
        elif self._index.voids and some(void := self._index.is_void(slots)):
            verdict = ~void
            verdict[~void] = self._test(slots[~void])
        else:
            verdict = self._fits(self._steps(slots, testing=True))
        return verdict & self._where(slots) if self._where else verdict

    def _fits(self, steps: Steps) -> Array:
        verdict: Any = None
        for part in self._parts:
            flags = part.eligible(steps)
            if getattr(flags, "dtype", None) != np.bool_ or flags.shape != steps.slot.shape:
                raise TypeError(
                    f"{type(part).__name__}.eligible must return a NumPy array with one boolean "
                    "for each record."
                )
            verdict = flags if verdict is None else verdict & flags
        return verdict & steps.has_past() if self._lookback else verdict

    def at(self, slots: Any) -> Steps:
        """The records in these slots."""
        slots = np.array(integers("slots", slots))
        if some(slots.view(np.uint64) >= len(self._index)):
            raise IndexError("A slot holds no record. Use only the Steps that you were given.")
        return self._steps(slots)

    def admits(self, steps: Steps) -> Array:
        """Which of these records are eligible."""
        steps._index()
        return self._test(steps.slot.ravel()).reshape(steps.shape)

    def all(self) -> Steps:
        """Every eligible anchor, in slot order. This reads all slots."""
        return self._steps(np.flatnonzero(self.follow(Flags).leaves))

    def at_least(self, count: int) -> bool:
        """Whether there are so many. Unlike ``len``, this seldom has to count."""
        size = len(self._index)
        probe = np.arange(0, size, max(1, size // (2 * count + 30)))
        return bool(some(self._test(probe)) >= count or len(self) >= count)

    def uniform(self, count: int, rng: np.random.Generator) -> Steps:
        """So many anchors, drawn uniformly and with replacement."""
        return self._as_drawn(self._uniform_slots(int(count), rng))

    def _uniform_slots(self, count: int, rng: np.random.Generator) -> Array:
        """By rejection, which needs no upkeep; and if that falls short, through a tree."""
        uniform = rng.random(count if self._needs_nothing else count + count // 4 + 8)
        if self._extent and not self._where:
            slots = np.empty(len(uniform), np.int64)
            slots = slots[: _draw_meeting(self._index.state, *self._extent, uniform, slots, count)]
        else:
            slots = (uniform * len(self._index)).astype(np.int64)
            slots = slots[self._test(slots)][:count]
        if len(slots) < count:
            if not (flags := self.follow(Flags)).total:
                raise self.none()
            slots = np.concatenate([slots, flags.draw(rng.random(count - len(slots)))])
        return slots

    def newest(self, count: int) -> Steps:
        """The eligible anchors that were appended last, newest first: so many, or all there are."""
        index, look = self._index, 2 * _checks.integer("count", count, 0)
        while True:
            slots = (index.head - 1 - np.arange(min(look, len(index)))) % index.capacity
            if len(slots := slots[self._test(slots)]) >= count or look >= len(index):
                break
            look *= 4
        if count and not len(slots):
            raise self.none()
        return self._as_drawn(slots[:count])

    def find(self, uids: Any) -> Steps:
        """Of the records that had these :attr:`~Steps.uid`, those still stored and eligible."""
        generation, slots = np.divmod(integers("uids", uids).ravel(), MOST_SLOTS)
        inside = slots < len(self._index)
        slots = slots[inside]
        slots = slots[self._index.generations(slots) == generation[inside]]
        return self._as_drawn(slots[self._test(slots)])

    def follow(self, kind: type, *settings: Any, name: Any = None) -> Any:
        """A summary of the records, kept up to date at the cost of the writes.

        It is made as ``kind(capacity, *settings)``. Its ``update(steps, eligible)`` is given every
        record at first. Later it is given those whose slot, entries, next step, eligibility or
        priority may have changed. A record may come twice. New settings, ``empty`` and ``loads``
        start a new summary. To keep several of one kind, give each a ``name``.
        """
        index, slots = self._index, None
        summary, made_with, version, finishes = self._followed.pop((kind, name), _NOT_FOLLOWED)
        if made_with != settings or version != index.version:
            if made_with == settings:
                back, ahead = self._ahead + 1, self._back + self._lookback + 1
                slots = runs.disturbed(index.state, version, back, ahead, self._across)
            if slots is None:
                summary, slots = kind(index.capacity, *settings), np.arange(len(index))
                slots = slots[~index.is_void(slots)] if index.voids else slots
                if any(part.needs_end for part in self._parts):
                    finishes = np.zeros(index.capacity, bool)
                    finishes[slots] = steps_at(index, slots).finishes
            elif finishes is not None:
                slots = _with_changed_runs(steps_at(index, slots), finishes)
            # A summary is told of every eviction, so it may look back as far as it likes.
            steps = Steps(Scope(index, index.version, self._lookback), slots)
            summary.update(steps, self._test(slots))
        self._followed[kind, name] = summary, settings, index.version, finishes
        return summary

    def none(self) -> RuntimeError:
        """The error to raise when there is no anchor. It says what the unit needs."""
        if len(self._index) == self._index.voids:
            return too_few(EMPTY)
        needs = self.unit._needs(self._lookback)
        ending = [part for part in self._parts if part.needs_end]
        if ending:
            needs += f", in a run that finishes its trajectory (for {type(ending[0]).__name__})"
        own = [part for part in self._parts if _narrows(part, self.unit) and part not in ending]
        if own:
            needs += f", as far as the rules of {' and '.join(type(p).__name__ for p in own)} allow"
        if self._where:
            needs += f", on a record whose {self.where!r} is true"
        return too_few(
            f"No anchor is eligible: {type(self.unit).__name__.lstrip('_')} needs {needs}, and the "
            f"longest run has {stored(self._index).after.max() + 1} steps. Write more and wait for "
            "can_sample(), or ask for a shorter window."
        )

    def _check_drawn(self, anchors: Any, count: int, sampler: object) -> None:
        if isinstance(anchors, Steps) and anchors.slot.ndim == 1 and 0 < anchors.slot.size <= count:
            anchors._index()
            if anchors is self._drawn or self._admits_all:
                return
            if some(self._test(anchors.slot.ravel())) == len(anchors):
                return
        if not self.at_least(1):
            raise self.none()
        raise ValueError(
            f"{type(sampler).__name__}.draw must return Steps of 1 to {count} eligible anchors. "
            "Take them from its argument, and filter any others with eligible.admits()."
        )


def _with_changed_runs(changed: Steps, finishes: Array) -> Array:
    """These records' slots, and those of each run that has gained or lost its trajectory's end.

    ``finishes`` holds :attr:`Steps.finishes` by slot as it was, and is brought up to date.
    """
    finishes[changed.slot] = changed.finishes
    outdated = finishes[changed.shift(-1).slot] != changed.finishes
    if not some(outdated):
        return changed.slot
    records = whole_runs(changed[outdated])
    finishes[records.slot] = records.finishes
    return np.concatenate([changed.slot, records.slot])


def _narrows(part: WindowUnit, unit: WindowUnit) -> bool:
    return _reach(part) is None or (part is not unit and part.future > 0)
