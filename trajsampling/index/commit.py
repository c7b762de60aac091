"""Entering a labelled write into the index, in one call that only a kill can interrupt."""

import numpy as np

from .compiled import Flags, IntRows, Ints, inner, kernel, touch
from .labels import Pieces
from .pool import close_gaps, insert, position_of
from .state import (
    CHECKED,
    COMMITTED,
    CUTTING,
    HEAD,
    SETTLED,
    SIZE,
    STAGE,
    STORING,
    TOUCHED,
    VOID,
    VOIDS,
    WRITES,
    State,
    note,
    rollout,
)
from .table import create, delist, enlist, forget, retire, take, wake


@inner
def _note_end(state: State, trajectory: int, front: bool) -> None:
    if trajectory >= 0 and state.table[trajectory].start < state.table[trajectory].stop:
        entry = state.table[trajectory]
        note(state, np.int64(state.pool[entry.start if front else entry.stop - 1]))


@inner
def _evict(state: State, slots: Ints, losers: Ints, gaps: Ints) -> None:
    count = 0
    for number, slot in enumerate(slots):
        touch(state.table, state.labels[slots[min(number + 16, len(slots) - 1)]].trajectory)
        label = state.labels[slot]
        label.rollout |= TOUCHED
        if label.trajectory == VOID:
            state.counters[SIZE] -= 1
            state.counters[VOIDS] -= 1
        if label.trajectory < 0:
            continue
        state.counters[SIZE] -= 1
        entry, gap = state.table[label.trajectory], -1
        if label.step == entry.first and not entry.holed:  # as a ring evicts
            entry.start += 1
            entry.first += 1
            touch(state.pool, entry.start)
        else:
            gap = position_of(state, entry, label.step)
        if gap >= 0 or not count or losers[count - 1] != label.trajectory:
            losers[count], gaps[count] = label.trajectory, gap
            count += 1

    for gap in gaps[:count]:  # Only now, since a search needs every cell.
        if gap >= 0:
            state.pool[gap] = -1
    for number in range(count):
        entry = state.table[losers[number]]
        while entry.start < entry.stop and state.pool[entry.start] < 0:
            entry.start += 1
        if gaps[number] >= 0:
            close_gaps(state, entry, gaps[number])
    for trajectory in losers[:count]:
        entry = state.table[trajectory]
        if entry.start < entry.stop:
            note(state, np.int64(state.pool[entry.start]))
        elif entry.last >= 0 and not entry.idle:
            _note_end(state, entry.previous, np.bool_(False))
            _note_end(state, entry.following, np.bool_(True))
            if not entry.receiving:
                retire(state, trajectory)


@kernel
def commit(
    state: State,
    pieces: Pieces,
    piece_count: Ints,
    slots: Ints,
    steps: Ints,
    scratch: IntRows,
    touched: Ints,
    advance: int,
    prioritize: bool,
) -> None:
    """The table must have a vacant entry for each new trajectory.

    ``piece_count`` holds how many of the pieces are filled in. The ring's head moves on by
    ``advance`` slots. Pass -1 if the storage already counts these records, and nothing is left to
    settle.
    """
    pieces = pieces[: piece_count[0]]
    state.counters[STAGE] = STORING
    state.counters[WRITES] += 1
    state.counters[CHECKED] += 1
    for piece in pieces:
        trajectory = np.int64(piece.trajectory)
        if trajectory < 0:
            continue
        entry = state.table[trajectory]
        if not (piece.named and entry.named):
            delist(state, trajectory)
        if piece.size:
            wake(state, trajectory)
            entry.receiving = True
            touch(state.pool, entry.stop)
        else:
            enlist(state, trajectory, np.bool_(False), piece.waiting)
            if not entry.waiting:
                forget(state, trajectory)
    _evict(state, slots, scratch[0], scratch[1])

    for piece in pieces:
        if not piece.size:
            continue
        trajectory = np.int64(piece.trajectory)
        if trajectory < 0:
            trajectory = create(state, piece.source, piece.id, np.int64(piece.env))
        entry = state.table[trajectory]
        entry.offset, entry.last, entry.receiving = piece.offset, piece.last, False
        entry.started, entry.finished, entry.tail = piece.started, piece.finished, piece.tail
        entry.broken, entry.truncated, entry.loaded = piece.broken, piece.truncated, False
        entry.cutting = piece.cutting
        state.counters[CUTTING] |= piece.cutting
        if not entry.named:
            enlist(state, trajectory, piece.named, piece.waiting)
        for record in range(piece.end - piece.size, piece.end):
            label = state.labels[slots[record]]
            label.trajectory, label.step = trajectory, steps[record]
            label.rollout = rollout(state) | TOUCHED
            label.generation += 1
            if prioritize:
                state.priorities[slots[record]] = state.priorities[-1]
            note(state, slots[record])
        insert(state, trajectory, slots[piece.end - piece.size : piece.end], piece.late)
    state.counters[SIZE] += len(slots)

    if advance >= 0:
        state.counters[HEAD] = (state.counters[HEAD] + advance) % len(state.labels)
        state.counters[STAGE] = COMMITTED
    for slot in touched:
        state.labels[slot].rollout &= ~TOUCHED
    if advance < 0:
        state.counters[STAGE] = SETTLED


@kernel
def amend(
    state: State, slots: Ints, done: Flags, truncated: Flags, renewed: bool, prioritize: bool
) -> None:
    """These slots hold the same steps as before, with other values; as new records if renewed."""
    for record, slot in enumerate(slots):
        label = state.labels[slot]
        if len(done) and label.step == state.table[label.trajectory].last:
            entry, cut = state.table[label.trajectory], len(truncated) > 0 and truncated[record]
            if not (cut and entry.truncated):  # Only the source's next write settles such an end.
                entry.finished, entry.truncated = done[record], cut
        label.generation += renewed
        if prioritize:
            state.priorities[slot] = state.priorities[-1]
        note(state, slot)


@kernel
def split(state: State, slots: Ints, tails: Ints) -> None:
    """Put a break before each of these records, which are in step order.

    The steps before the break become a trajectory of their own, which waits with the given tail.
    The table must have a vacant entry for each.
    """
    state.counters[STAGE] = STORING
    for number, slot in enumerate(slots):
        trajectory, step = state.labels[slot].trajectory, state.labels[slot].step
        earlier = take(state)
        after, before = state.table[trajectory], state.table[earlier]
        position = position_of(state, after, step)
        state.table[earlier] = after
        before.named = before.waiting = before.newest = before.finished = before.truncated = False
        before.last, before.tail = step - 1, tails[number]
        before.stop = before.limit = after.start = after.floor = position
        before.following, after.previous = trajectory, earlier
        after.first, after.broken = step, True
        if before.previous >= 0:
            state.table[before.previous].following = earlier
        for moved in state.pool[before.start : position]:
            state.labels[moved].trajectory = earlier
        enlist(state, earlier, np.bool_(False), np.bool_(True))
        note(state, np.int64(state.pool[position - 1]))
        note(state, slot)
    state.counters[STAGE] = SETTLED
