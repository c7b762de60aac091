"""Which trajectory and step each record of a write belongs to. Nothing here changes state."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from ._arrays import Array, changes, lengths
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
    total = len(facts.id)
    head = changes(facts.id, facts.source)
    heads = head.nonzero()[0]
    order = None
    if not changes(np.sort(facts.id[heads])).all():
        order = np.lexsort((facts.id, facts.source))
        facts = facts.select(order)
        head = changes(facts.id, facts.source)
        heads = head.nonzero()[0]
    sizes = lengths(heads, total)
    known = table.find(facts.source[heads], facts.id[heads]).repeat(sizes)

    if facts.step is not None:
        zero = facts.step == 0 if facts.is_init is None else (facts.step == 0) | facts.is_init
        opens = zero & (reuse != "never")
        if reuse == "second step 0" and zero.any():
            earlier = zero.cumsum() - zero
            opens &= (earlier > earlier[heads].repeat(sizes)) | table.started[known]
            late = zero & ~opens & (facts.step != 0) & (~head | (known >= 0))
            if late.any():
                raise ValueError(
                    f"The is_init record of trajectory id {facts.id[late][0]} has step number "
                    f"{facts.step[late][0]}, so it must arrive before the other steps of that id. "
                    "Write it first, or pass a new source= if this is another writer."
                )
    elif facts.is_init is not None:
        opens = facts.is_init
    else:
        opens = np.concatenate([head[:1], facts.done[:-1]])
        opens[heads] = table.finished[known[heads]]

    cut = head | opens
    first = cut.nonzero()[0]
    count = lengths(first, total)
    opened = opens[first]
    row = np.where(opened, -1, known[first])
    slot, done, offset = facts.slot, facts.done, table.offset[row]

    if facts.step is None:
        base = table.last[row] + 1
        # A trajectory that was joined half-way counts from 1, so that its past reads as missing.
        if facts.is_init is not None:
            base[(row < 0) & ~opened] = 1
        elif facts.headless is not None:
            base[(row < 0) & facts.headless[first]] = 1
        step = np.arange(total) + (base - first).repeat(count)
    else:
        offset = np.where(zero[first], facts.step[first], offset)
        step = facts.step - offset.repeat(count)
        if min(step.min(), offset.min()) < 0 or facts.step.max() >= 2**62:
            at = ((step < 0) | (facts.step < 0) | (facts.step >= 2**62)).argmax()
            raise ValueError(
                f"Trajectory id {facts.id[at]} has step number {facts.step[at]}, which is "
                "negative, before its is_init record, or 2**62 or more. Count steps up from 0."
            )
        if not ((step[1:] > step[:-1]) | cut[1:]).all():
            by_step = np.lexsort((step, cut.cumsum()))
            slot, step, done = slot[by_step], step[by_step], done[by_step]
            twice = ~(cut | changes(step))
            if twice.any():
                raise duplicate(facts.id[twice][0], (step + offset.repeat(count))[twice][0])

    named = np.ones(len(first), bool)
    named[:-1] = head[first[1:]]
    return Labels(
        slot,
        step,
        count,
        row,
        source=facts.source[first],
        id=facts.id[first],
        lane=facts.lane[first],
        arrival=first if order is None else order[first],
        offset=offset,
        named=named,
        done=done[first + count - 1],
        superseded=known[opens],
    )
