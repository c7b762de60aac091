"""Which trajectory and step each record of a write belongs to. Nothing here changes the index."""

from typing import Annotated, Any, NamedTuple

import numba
import numpy as np

from . import truncations
from .arrays import Array, changes
from .compiled import Flags, Int32s, IntRows, Ints, inner, kernel, touch
from .pool import position_of
from .state import CHAINING, CUTTING, DISTINCT, State, rollout
from .table import ALIKE, BY_ENV, BY_ID, bucket, find

NEVER, SECOND_STEP_0, ANY_STEP_0 = range(3)
"""When an id starts a new trajectory, in data that has step numbers.

``ANY_STEP_0`` is the rule of data without ids, whose rows stand in for them.
"""

NO_INTS, NO_FLAGS = np.empty(0, np.int64), np.empty(0, bool)
# These bits say what is unusual about a write. The first two are faults.
_LATE_INIT, _OUT_OF_RANGE = 1, 2
_LATE = 4  # A step came after a higher one.
_SURPRISING = 8  # The data went against the belief that it chains, or that it does not.
_TRUNCATING = 16  # Some source truncates the end of each write.
_RECENT = 16  # writes for which a truncated end may go on, if the data cannot confirm that it does
_WIDEST = 8192  # records to look back for the previous one of an environment

PIECE = np.dtype(
    [(name, "i8") for name in ("source", "id", "offset", "last", "tail")]
    + [(name, "i4") for name in ("env", "trajectory", "size", "end")]
    + [(name, "?") for name in ("started", "finished", "named", "waiting", "late")]
    + [(name, "?") for name in ("broken", "truncated", "cutting", "loaded")],
    align=True,
)
"""One trajectory's part of a write, with the values that its entry in the table will have.

``trajectory`` is -1 for a new one. A piece without records is a trajectory that loses its id.
"""

Pieces = Annotated[Array, numba.from_dtype(PIECE)[::1]]


class RawLabels(NamedTuple):
    """What the data says of each record, in order of arrival. A column that it lacks is empty."""

    slot: Ints
    source: Ints
    id: Ints
    env: Ints
    done: Flags = NO_FLAGS
    step: Ints = NO_INTS
    is_init: Flags = NO_FLAGS
    truncated: Flags = NO_FLAGS  # done, but not terminated
    headless: Flags = NO_FLAGS  # if this opens a trajectory, its earlier steps were lost

    def select(self, which: Array | slice) -> "RawLabels":
        return RawLabels(*(column[which] if len(column) else column for column in self))


NO_PRINTS = np.empty((2, 0), np.int64)
"""Fingerprints are two rows: of each record's observations, and of its next observations."""


class Labels(NamedTuple):
    """A write, piece by piece and then step by step."""

    pieces: Array
    slot: Array
    step: Array
    late: bool  # whether a step came after a higher one, so that its joins were not compared
    surprising: bool  # whether the data went against the belief that it chains, or that it does not
    settled: Array = NO_INTS  # the slots of earlier truncations that turn out to be real ends
    disorder: int = 0  # why the order of these records is unknown, if it is


@inner
def _flag(flags: Flags, record: int) -> bool:
    return len(flags) > 0 and flags[record]


@inner
def _open(piece: Any, raw: RawLabels, record: int) -> None:
    piece.source, piece.id, piece.env = raw.source[record], raw.id[record], raw.env[record]
    piece.trajectory = piece.last = -1
    piece.offset = piece.size = piece.tail = 0
    piece.started = piece.finished = piece.late = piece.waiting = False
    piece.broken = piece.truncated = piece.cutting = piece.loaded = False
    piece.named = True


@inner
def _may_go_on(state: State, entry: Any) -> bool:
    """Whether a truncated end may yet turn out to be only the end of a write."""
    if not entry.truncated or not entry.finished or state.counters[DISTINCT]:
        return entry.truncated
    age = rollout(state) - state.labels[state.pool[entry.stop - 1]].rollout
    return age < _RECENT and not entry.loaded


@inner
def _ends_surely(state: State, raw: RawLabels, record: int) -> bool:
    """Whether a truncation is final, in data that cannot confirm that its id goes on.

    It is if its row goes on with another id, in a write that was not itself cut off.
    """
    if state.counters[DISTINCT] or raw.done[-1]:
        return False
    return raw.env[record + 1] == raw.env[record] and raw.id[record + 1] != raw.id[record]


@inner
def _resume(piece: Any, state: State, trajectory: int) -> None:
    piece.trajectory = trajectory
    if trajectory >= 0:
        entry = state.table[trajectory]
        piece.offset, piece.last, piece.tail = entry.offset, entry.last, entry.tail
        piece.started, piece.finished, piece.broken = entry.started, entry.finished, entry.broken
        piece.truncated, piece.loaded = _may_go_on(state, entry), entry.loaded


@inner
def _fetch_ahead(state: State, raw: RawLabels, record: int) -> None:
    """Start loading the entry of a later record. An entry is longer than a line of the cache."""
    soon = min(record + 8, len(raw.slot) - 1)
    trajectory = state.buckets[BY_ID, bucket(raw.source[soon], raw.id[soon], len(state.table))]
    touch(state.table, trajectory)
    touch(state.table, trajectory + 1)


@inner
def _cell_of(source: int, ident: int, pieces: Pieces, cells: Int32s) -> int:
    """The cell that names the piece which holds this id, or else the empty cell for it."""
    cell = bucket(source, ident, len(cells))
    while cells[cell]:
        held = cells[cell]
        if held > 0 and pieces[held - 1].id == ident and pieces[held - 1].source == source:
            break
        cell = cell + 1 if cell + 1 < len(cells) else 0
    return cell


@inner
def _awaits(one: Any, raw: RawLabels, record: int, start: int) -> bool:
    """Whether this piece, or this entry of the table, is waiting for just this record."""
    if not one.waiting or one.tail != start:
        return False
    if len(raw.step) and raw.step[record] != one.offset + one.last + 1:
        return False
    return one.id == raw.id[record] and one.source == raw.source[record]


@inner
def _set_aside(pieces: Pieces, number: int, cells: Int32s) -> None:
    """Let a piece wait. Its cell is negative, and is free again once it no longer waits."""
    piece = pieces[number]
    cell = bucket(piece.source, piece.id ^ piece.tail, len(cells))
    for _ in range(ALIKE):
        if not cells[cell] or (cells[cell] < 0 and not pieces[~cells[cell]].waiting):
            cells[cell], piece.waiting = ~number, True
            return
        cell = cell + 1 if cell + 1 < len(cells) else 0


@inner
def _waiting(
    state: State, raw: RawLabels, record: int, start: int, pieces: Pieces, count: int, cells: Int32s
) -> int:
    """The waiting piece that this record chains from, or -1. ``count`` is one from the table."""
    source, key = raw.source[record], raw.id[record] ^ start
    cell = bucket(source, key, len(cells))
    while cells[cell]:
        if cells[cell] < 0 and _awaits(pieces[~cells[cell]], raw, record, start):
            return ~cells[cell]
        cell = cell + 1 if cell + 1 < len(cells) else 0
    trajectory = state.buckets[BY_ID, bucket(source, key, len(state.table))]
    while trajectory >= 0:
        entry = state.table[trajectory]
        if _awaits(entry, raw, record, start) and (not entry.finished or _may_go_on(state, entry)):
            if not (0 <= entry.piece < count and pieces[entry.piece].trajectory == trajectory):
                _open(pieces[count], raw, record)
                _resume(pieces[count], state, np.int64(trajectory))
                entry.piece = count
                return count
        trajectory = state.chains[BY_ID, trajectory]
    return -1


@inner
def _follows_an_end(state: State, raw: RawLabels, record: int) -> bool:
    """Whether the previous record of its environment ended an episode."""
    for other in range(record - 1, max(record - _WIDEST, -1), -1):
        if raw.env[other] == raw.env[record] and raw.source[other] == raw.source[record]:
            cut_off = state.counters[CUTTING] and _flag(raw.truncated, other)
            return _flag(raw.done, other) and not cut_off
    newest = find(state, BY_ENV, raw.source[record], raw.env[record])
    return newest >= 0 and state.table[newest].finished


@kernel
def cut(
    state: State,
    raw: RawLabels,
    prints: IntRows,
    reuse: int,
    pieces: Pieces,
    cells: Int32s,
    out: IntRows,
    result: Ints,
) -> int:
    """Returns 0 for an ordinary write, and otherwise bits such as ``_LATE``.

    ``result`` gets the number of pieces, or after a fault the number of the record at fault.
    ``cells`` is a hash map to the piece that holds each id, and to the pieces that wait.
    """
    piece_of, steps, sorted_slots, sorted_steps = out[0], out[1], out[2], out[3]
    numbered, rows, printed = len(raw.step) > 0, reuse == ANY_STEP_0, prints.shape[1] > 0
    checking = printed and state.counters[CHAINING] != 0
    # Where values repeat, many of a row's old trajectories would match by chance.
    searching = checking and (not rows or state.counters[DISTINCT] != 0)
    flagged = numbered or len(raw.is_init) > 0  # Then a done flag opens nothing.
    count, cell, late, surprises, cutting = 0, 0, False, 0, state.counters[CUTTING] != 0
    for record in range(len(raw.slot)):
        # Find the piece that holds the record's id.
        source, ident = raw.source[record], raw.id[record]
        if not record or ident != raw.id[record - 1] or source != raw.source[record - 1]:
            _fetch_ahead(state, raw, record)
            cell = _cell_of(source, ident, pieces, cells)
            if not cells[cell]:
                _open(pieces[count], raw, record)
                _resume(pieces[count], state, find(state, BY_ID, source, ident))
                cells[cell] = count = count + 1
        piece = pieces[cells[cell] - 1]

        # What do the labels claim?
        zero = _flag(raw.is_init, record) or (numbered and raw.step[record] == 0)
        over = piece.finished and not (piece.truncated and (flagged or not rows))
        if numbered:
            opens = zero and (rows or (reuse == SECOND_STEP_0 and piece.started))
            follows = not zero and raw.step[record] == piece.offset + piece.last + 1
        else:
            opens = zero if flagged else over
            follows = not opens
        claimed = follows and piece.last >= 0

        # What does the data show?
        start, end = (prints[0, record], prints[1, record]) if printed else (0, 0)
        chains = claimed and printed and start == piece.tail
        fails = claimed and (not chains if checking else piece.loaded and not numbered)
        other = -1
        if searching and not zero and not chains:
            other = _waiting(state, raw, record, start, pieces, count, cells)
            count += other == count
        if not checking:
            surprises += 1 if chains and start != end else -1 if claimed and not chains else 0
        elif fails and not piece.finished and (other < 0 or piece.size):
            surprises += 1

        # Hand the id to another trajectory, if the record belongs to one.
        ended = piece.finished or piece.last < 0
        if other >= 0 or (piece.last >= 0 and (opens or fails)):
            previous, number = piece, cells[cell] - 1
            cells[cell] = 1 + (count if other < 0 else other)
            piece = pieces[cells[cell] - 1]
            if other < 0:
                count += 1
                _open(piece, raw, record)
                ended = ended or (not flagged and _follows_an_end(state, raw, record))
                piece.broken = fails and (flagged or not ended)
                if fails and numbered:
                    piece.offset, piece.started = previous.offset, previous.started
            previous.named, piece.named, piece.waiting = False, True, False
            if printed and previous.last >= 0 and not over:
                _set_aside(pieces, number, cells)

        # Number the record.
        step = piece.last + 1
        if numbered:
            if zero and raw.step[record] and piece.last >= 0:
                result[0] = record
                return _LATE_INIT
            if zero:
                piece.offset = raw.step[record]
            step = raw.step[record] - piece.offset
            if (step | raw.step[record]) >> 62:
                result[0] = record
                return _OUT_OF_RANGE
        elif step == 0 and not zero and (flagged or not ended or _flag(raw.headless, record)):
            step = 1  # It was joined half-way, so its past must read as missing.

        if step <= piece.last:
            piece.late = late = True
        if piece.truncated and step == piece.last + 1:
            piece.cutting = cutting = True
        if step >= piece.last:
            piece.last, piece.tail, piece.finished = step, end, _flag(raw.done, record)
            piece.truncated = _flag(raw.truncated, record) and not _ends_surely(state, raw, record)
        piece.started |= step == 0
        piece.loaded = False
        piece.size += 1
        piece_of[record], steps[record] = cells[cell] - 1, step

    end = 0
    for piece in pieces[:count]:
        piece.end = end
        end += piece.size
    for record in range(len(raw.slot)):
        piece = pieces[piece_of[record]]
        sorted_slots[piece.end], sorted_steps[piece.end] = raw.slot[record], steps[record]
        piece.end += 1
    result[0] = count
    return _LATE * late | _SURPRISING * (surprises > 0) | _TRUNCATING * cutting


@kernel
def _holders(state: State, pieces: Pieces, steps: Ints, out: Ints) -> None:
    """The slot that already holds each of these steps, where one does."""
    for piece in pieces:
        if piece.late and piece.trajectory >= 0:
            entry = state.table[piece.trajectory]
            for record in range(piece.end - piece.size, piece.end):
                at = position_of(state, entry, steps[record])
                if at < entry.stop and state.labels[state.pool[at]].step == steps[record]:
                    out[record] = state.pool[at]


def label(state: State, raw: RawLabels, prints: Array, reuse: int) -> Labels:
    """Label a write, or refuse it. Its slots must be distinct, and within the capacity."""
    total = len(raw.slot)
    pieces, out = np.empty(2 * total, PIECE), np.empty((4, total), np.int64)
    cells, result = np.zeros(4 * total, np.int32), np.zeros(1, np.int64)
    unusual = cut(state, raw, prints, reuse, pieces, cells, out, result)
    at, late = result.item(), bool(unusual & _LATE)
    if unusual == _LATE_INIT:
        raise ValueError(
            f"The is_init record of trajectory id {raw.id[at]} has step "
            f"number {raw.step[at]}, so it must arrive before that id's other steps. "
            "Write it first, or pass a new source= if this is another writer."
        )
    if unusual == _OUT_OF_RANGE:
        raise ValueError(
            f"Trajectory id {raw.id[at]} has step number {raw.step[at]}, which is "
            "negative, before its is_init record, or 2**62 or more. Count steps up from 0."
        )
    if late:
        order = np.lexsort((out[1], out[0]))
        out[2], out[3] = raw.slot[order], out[1][order]
    labels = Labels(pieces[: result.item()], out[2], out[3], late, bool(unusual & _SURPRISING))
    if late:
        _refuse_duplicates(state, labels, by_row=reuse == ANY_STEP_0)
    if unusual & _TRUNCATING:
        return labels._replace(settled=truncations.hold(state, labels.pieces, labels.step))
    return labels


def _refuse_duplicates(state: State, labels: Labels, *, by_row: bool) -> None:
    pieces, holders = labels.pieces, np.full(len(labels.slot), -1)
    piece_of = np.arange(len(pieces)).repeat(pieces["size"])
    _holders(state, labels.pieces, labels.step, holders)
    twice = ~changes(piece_of, labels.step)
    if (held := holders >= 0).any():
        twice |= held & ~np.isin(holders, labels.slot)
    if twice.any():
        piece = pieces[piece_of[twice][0]]
        lost_start = (
            " With traj_key=None, an episode whose step 0 was never written also looks like this. "
            "To keep such episodes, store trajectory ids."
        )
        raise ValueError(
            f"Step {labels.step[twice][0] + piece['offset']} of trajectory id {piece['id']} would "
            "be stored twice, and its observations continue no other trajectory of that id. Write "
            "each step once. If this is another writer with the same ids, give it its own source= "
            "in ts.ReplayBuffer.extend." + lost_start * by_row
        )
