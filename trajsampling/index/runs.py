"""Loops along runs: how far one goes around a record, and which slots lie on it."""

from typing import Any

import numpy as np

from .arrays import Array
from .compiled import FlagRows, Flags, Floats, IntRows, Ints, bind, inner, kernel, touch
from .pool import position_of
from .state import LOGGED, SIZE, VOIDS, State

EDGE, MISSING, CUT = -1, -2, -3
"""What ends a walk: an episode's end or the write head, a lost step, or another rollout."""

BACK, ON = np.array([-1, 1])
_FAR = 2**62


@inner
def _unbroken(state: State, position: int, step: int, direction: int, high: int) -> int:
    """Bisect for the farthest record whose step is as far away as its place in the pool."""
    low = 0
    while low < high:
        middle = (low + high + 1) >> 1
        slot = state.pool[position + direction * middle]
        if state.labels[slot].step == step + direction * middle:
            low = middle
        else:
            high = middle - 1
    return low


@inner
def place(state: State, slot: int) -> tuple[int, int, int, int, int]:
    """A record's trajectory, step and position, and its run's steps before and after it."""
    if not 0 <= slot < len(state.labels) or state.labels[slot].trajectory < 0:
        raise IndexError("A slot holds no record. Use only the Steps that you were given.")
    step, trajectory = state.labels[slot].step, state.labels[slot].trajectory
    entry = state.table[trajectory]
    position = position_of(state, entry, step)
    before, after = position - entry.start, entry.stop - position - 1
    if entry.holed:
        before = _unbroken(state, position, step, BACK, before)
        after = _unbroken(state, position, step, ON, after)
    return trajectory, step, position, before, after


@inner
def _beyond(state: State, trajectory: int, step: int, direction: int, across: bool) -> int:
    """From the step that ends a run: the nearest slot of the next episode, or why there is none."""
    entry = state.table[trajectory]
    if step != (entry.last if direction > 0 else 0):
        return MISSING
    neighbour = entry.following if direction > 0 else entry.previous
    if not across or neighbour < 0 or state.table[neighbour].idle:
        return EDGE
    entry = state.table[neighbour]
    slot = state.pool[entry.start if direction > 0 else entry.stop - 1]
    return slot if state.labels[slot].step == (0 if direction > 0 else entry.last) else MISSING


@inner
def warm(state: State, slots: Ints) -> None:
    """Ask for the labels of a small batch, then its entries, so that the cache misses overlap."""
    for slot in slots[:512]:
        touch(state.labels, slot)
    for slot in slots[:512]:
        if 0 <= slot < len(state.labels):
            touch(state.table, state.labels[slot].trajectory)


@kernel
def locate(state: State, slots: Ints, out: IntRows) -> None:
    warm(state, slots)
    for record, slot in enumerate(slots):
        touch(state.labels, slots[min(record + 512, len(slots) - 1)])
        trajectory, step, position, before, after = place(state, slot)
        entry = state.table[trajectory]
        out[0, record], out[1, record], out[2, record] = step, before, after
        out[3, record], out[4, record] = entry.finished and step + after == entry.last, position


@inner
def _meets(state: State, slot: int, past: int, future: int, needs_end: bool) -> bool:
    """Whether a slot holds a record with so many steps before it, or all, and so many after it."""
    if state.labels[slot].trajectory < 0:
        return False
    trajectory, step, _, before, after = place(state, slot)
    entry = state.table[trajectory]
    finishes = entry.finished and step + after == entry.last
    return before >= min(step, past) and after >= future and (finishes or not needs_end)


@kernel
def meet(state: State, past: int, future: int, needs_end: bool, slots: Ints, out: Flags) -> None:
    warm(state, slots)
    for record, slot in enumerate(slots):
        out[record] = 0 <= slot < len(state.labels) and _meets(state, slot, past, future, needs_end)


@kernel
def draw_meeting(
    state: State, past: int, future: int, needs_end: bool, uniform: Floats, slots: Ints, most: int
) -> int:
    """Turn uniform numbers into slots, and keep the first that meet this. Returns how many."""
    for draw, number in enumerate(uniform):
        slots[draw] = int(number * state.counters[SIZE])
    if not (past or future or needs_end or state.counters[VOIDS]):
        return most
    warm(state, slots)
    count = 0
    for slot in slots:
        if count < most and _meets(state, slot, past, future, needs_end):
            slots[count] = slot
            count += 1
    return count


@kernel
def generations(state: State, slots: Ints, out: Ints) -> None:
    for record, slot in enumerate(slots):
        touch(state.labels, slots[min(record + 48, len(slots) - 1)])
        out[record] = state.labels[slot].generation if 0 <= slot < len(state.labels) else -1


@kernel
def walk(
    state: State, slots: Ints, most: int, across: bool, cuts: bool, out: Ints, why: FlagRows
) -> None:
    """How many of ``most`` steps can be taken from each slot, and what stops the rest."""
    direction = ON if most > 0 else BACK
    warm(state, slots)
    for record, slot in enumerate(slots):
        left, end = abs(most), 0
        while not end:
            trajectory, step, position, before, after = place(state, slot)
            rollout = state.labels[slots[record]].rollout
            taken = room = min(after if most > 0 else before, left)
            for distance in range(room if cuts else 0):
                neighbour = state.pool[position + direction * (distance + 1)]
                if state.labels[neighbour].rollout != rollout:
                    taken, end = distance, CUT
                    break
            left -= taken
            if end or not left:
                break
            slot = _beyond(state, trajectory, step + direction * taken, direction, across)
            if slot < 0 or (cuts and state.labels[slot].rollout != rollout):
                end = slot if slot < 0 else CUT
            else:
                left -= 1
        out[record], why[0, record], why[1, record] = abs(most) - left, end == CUT, end == MISSING


@kernel
def shift(
    state: State,
    slots: Ints,
    sizes: Ints,
    offsets: Ints,
    limits: IntRows,
    across: bool,
    out: IntRows,
    valid: Flags,
) -> tuple[int, bool]:
    """The slots and steps at each record's share of the offsets, clamped to its run and limits.

    ``sizes`` and ``offsets`` start again when they run out. Returns the farthest offset that met
    the start of a run, and whether any met a step that was lost.
    """
    at, turn, farthest, lost = 0, 0, 0, False
    warm(state, slots)
    for slot in slots[:512]:
        position = place(state, slot)[2]
        for cell in range(-16, 48, 16):
            touch(state.pool, position + cell)
    for record, slot in enumerate(slots):
        trajectory, step, position, before, after = place(state, slot)
        origin = 0  # the offset of the record that these five describe
        low, high = (limits[0, record], limits[1, record]) if limits.shape[1] else (-_FAR, _FAR)
        size = sizes[record if len(sizes) > 1 else 0]
        if (
            not across and size == len(offsets) and not turn
        ):  # The usual case needs no loop in the loop.
            least, most, lowest = max(low, -before), min(high, after), 0
            if least <= most:
                for column in range(size):
                    offset = min(max(offsets[column], least), most)
                    source, target = np.uint64(position + offset), np.uint64(at + column)
                    out[0, target], out[1, target] = state.pool[source], step + offset
                    valid[target], lowest = offset == offsets[column], min(lowest, offsets[column])
                lowest = max(lowest, low)
                if lowest < -before:
                    farthest, lost = min(farthest, lowest), lost or step != before
                at += size
                continue
        for _ in range(size):
            offset = min(max(offsets[turn], low), high)
            while not origin - before <= offset <= origin + after:
                direction, end = (ON, after) if offset > origin else (BACK, -before)
                slot = _beyond(state, trajectory, step + end, direction, across)
                if slot < 0:
                    if direction < 0:
                        farthest, lost = min(farthest, offset), lost or slot == MISSING
                    offset = origin + end
                else:
                    origin += end + direction
                    trajectory, step, position, before, after = place(state, slot)
            out[0, at], out[1, at] = state.pool[position + offset - origin], step + offset - origin
            valid[at] = offset == offsets[turn]
            at, turn = at + 1, turn + 1 if turn + 1 < len(offsets) else 0
    return farthest, lost


@inner
def _emit(state: State, low: int, high: int, out: Ints, count: int) -> int:
    for at in range(min(high - low, len(out) - count)):
        out[count + at] = state.pool[low + at]
    return count + high - low


@inner
def _emit_around(
    state: State, entry: Any, low: int, high: int, across: bool, out: Ints, count: int
) -> int:
    start, stop = np.int64(entry.start), np.int64(entry.stop)
    if low > start:  # Whether a trajectory is whole shows at its first record.
        count = _emit(state, start, start + 1, out, count)
    count = _emit(state, max(low, start), min(high, stop), out, count)
    for direction, left in ((BACK, start - low), (ON, high - stop)):
        near = entry
        while across and left > 0:
            neighbour = near.following if direction > 0 else near.previous
            if neighbour < 0 or state.table[neighbour].idle:
                break
            near = state.table[neighbour]
            size = min(left, near.stop - near.start)
            begin = near.start if direction > 0 else near.stop - size
            count, left = _emit(state, begin, begin + size, out, count), left - size
    return count


@kernel
def _disturbed(state: State, since: int, back: int, ahead: int, across: bool, out: Ints) -> int:
    """The slots logged since that version, and those around them. Returns how many there are."""
    zero: Any = np.int64(0)  # With a literal 0, Numba would compile each callee twice.
    count, pending, low, high, end = zero, -1, zero, zero, state.counters[LOGGED]
    for version in range(since, end + 1):
        slot, trajectory, position = state.log[version & (len(state.log) - 1)], -1, 0
        if version < end:
            label = state.labels[max(slot, ~slot)]
            if label.trajectory < 0:
                continue
            if slot < 0:
                if count < len(out):
                    out[count] = ~slot
                count += 1
                continue
            trajectory = label.trajectory
            position = position_of(state, state.table[trajectory], label.step)
        if trajectory != pending or position - back > high or position + ahead < low:
            if pending >= 0:
                count = _emit_around(state, state.table[pending], low, high, across, out, count)
            pending, low, high = trajectory, position, position
        low, high = min(low, position - back), max(high, position + ahead + 1)
        if count > max(len(out), len(state.labels)):
            break
    return count


_list_disturbed = bind(_disturbed)


def disturbed(state: State, since: int, back: int, ahead: int, across: bool) -> Array | None:
    """``None`` if the log does not go back so far, or it is as cheap to look at every slot."""
    if (logged := state.counters.item(LOGGED) - since) > len(state.log):
        return None
    out = np.empty(2 * logged + 1024, np.int64)
    if (count := _list_disturbed(state, since, back, ahead, across, out)) > len(out):
        if count > len(state.labels):
            return None
        _list_disturbed(state, since, back, ahead, across, out := np.empty(count, np.int64))
    return out[:count]
