"""Which trajectory and step each record of a write belongs to. Nothing here changes state."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from ._arrays import Array, changes, distinct, lengths, some, spans
from ._table import Table

Reuse = Literal["never", "second step 0", "any step 0"]
"""When an id starts a new trajectory, in data that has step numbers."""


class Facts(NamedTuple):
    """What the data says of each record, in order of arrival."""

    slot: Array
    source: Array
    id: Array
    lane: Array
    done: Array
    step: Array | None = None
    is_init: Array | None = None
    headless: Array | None = None  # if this opens a trajectory, its earlier steps were lost

    def select(self, which: Array) -> Facts:
        return Facts(*(None if column is None else column[which] for column in self))  # type: ignore[arg-type]


class Labels(NamedTuple):
    """A write, cut into one piece per trajectory."""

    slot: Array  # per record, by piece and then by step
    step: Array
    size: Array  # per piece from here on
    row: Array  # in the table, or -1 for a new trajectory
    source: Array
    id: Array
    lane: Array
    arrival: Array
    offset: Array
    named: Array
    done: Array  # the flag of its highest step
    superseded: Array  # rows whose id now means another trajectory


def duplicate(ident: int, step: int) -> ValueError:
    return ValueError(
        f"Step {step} of trajectory id {ident} would be stored twice. If several writers use "
        "the same ids, give each its own source= in ts.ReplayBuffer.extend (or a source_key). "
        "An id that is reused must send its step 0 first."
    )


def label(table: Table, facts: Facts, reuse: Reuse) -> Labels:
    slot, done, number, is_init = facts.slot, facts.done, facts.step, facts.is_init
    total, order = len(slot), None
    heads = changes(facts.id, facts.source).nonzero()[0]  # the first record of each id
    ids, sources = facts.id[heads], facts.source[heads]
    known = table.find(sources, ids)
    if _repeats(table, known, ids):  # Bring each id's records together, in order of arrival.
        by_id = np.lexsort((ids, sources))
        sizes = lengths(heads, total)[by_id]
        order, starts = spans(heads[by_id], sizes), changes(ids[by_id], sources[by_id])
        heads, known = (sizes.cumsum() - sizes)[starts], known[by_id[starts]]
        slot, done = slot[order], done[order]
        number, is_init = (
            None if column is None else column[order] for column in (number, is_init)
        )

    def arrival(at: Any) -> Any:
        return at if order is None else order[at]

    if number is not None:
        zero = number == 0 if is_init is None else (number == 0) | is_init
        opens = zero & (reuse != "never")
        if reuse == "second step 0" and len(zeros := zero.nonzero()[0]):
            group = heads.searchsorted(zeros, "right") - 1
            joins = changes(group) & ~table.started[known[group]]
            opens[zeros[joins]] = False
            late = zeros[
                joins & (number[zeros] != 0) & ((zeros > heads[group]) | (known[group] >= 0))
            ]
            if len(late):
                raise ValueError(
                    f"The is_init record of trajectory id {facts.id[arrival(late[0])]} has step "
                    f"number {number[late[0]]}, so it must arrive before that id's other steps. "
                    "Write it first, or pass a new source= if this is another writer."
                )
    elif is_init is not None:
        opens = is_init
    else:
        opens = np.concatenate([done[:1], done[:-1]])
        opens[heads] = table.finished[known]

    cut = opens.copy()
    cut[heads] = True
    first = cut.nonzero()[0]  # of each piece
    size, opened, arrived = lengths(first, total), opens[first], arrival(first)
    named = np.ones(len(first), bool)
    if len(first) > len(heads):
        group = heads.searchsorted(first, "right") - 1
        known, named[:-1] = known[group], group[1:] != group[:-1]
    row = np.where(opened, -1, known)
    offset = table.offset[row]

    if number is None:
        base = table.last[row] + 1
        # A trajectory that was joined half-way counts from 1, so that its past reads as missing.
        if is_init is not None:
            base[(row < 0) & ~opened] = 1
        elif facts.headless is not None:
            base[(row < 0) & facts.headless[arrived]] = 1
        step = np.arange(total) + (base - first).repeat(size)
    else:
        offset = np.where(zero[first], number[first], offset)
        step = number - offset.repeat(size) if some(offset) else number
        if some(top_bits := (step | number) >> 62):
            at = top_bits.nonzero()[0][0]
            raise ValueError(
                f"Trajectory id {facts.id[arrival(at)]} has step number {number[at]}, which is "
                "negative, before its is_init record, or 2**62 or more. Count steps up from 0."
            )
        if some(disorder := (step[1:] <= step[:-1]) > cut[1:]):
            mixed = distinct(first.searchsorted(disorder.nonzero()[0], "right") - 1)
            at, piece = spans(first[mixed], size[mixed]), mixed.repeat(size[mixed])
            by_step = at[np.lexsort((step[at], piece))]
            if order is None:  # These may still be the caller's arrays.
                slot, step, done = slot.copy(), step.copy(), done.copy()
            slot[at], step[at], done[at] = slot[by_step], step[by_step], done[by_step]
            if some(twice := ~changes(piece, step[at])):
                which = piece[twice][0]
                raise duplicate(facts.id[arrived[which]], step[at][twice][0] + offset[which])

    return Labels(
        slot,
        step,
        size,
        row,
        source=facts.source[arrived],
        id=facts.id[arrived],
        lane=facts.lane[arrived],
        arrival=arrived,
        offset=offset,
        named=named,
        done=done[first + size - 1],
        superseded=known[opened],
    )


def _repeats(table: Table, rows: Array, ids: Array) -> bool:
    """Whether an id may come up twice. Only the unknown ones need sorting to tell."""
    place, seen_at = np.arange(len(rows)), np.empty(len(table.id), np.int64)
    seen_at[rows] = place
    unknown = ids[rows < 0]
    if some((seen_at[rows] != place) & (rows >= 0)):
        return True
    return len(unknown) > 1 and len(distinct(unknown)) < len(unknown)
