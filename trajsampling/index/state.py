"""The arrays that an index consists of, and its log of changes."""

from typing import Annotated, NamedTuple

import numba
import numpy as np

from .arrays import Array
from .compiled import Floats, Int32Rows, Int32s, Ints, inner

MOST_SLOTS = 2**29
OUTSIDE = "A slot lies outside the storage. Use only the Steps you were given."

VOID = -2
"""In place of a trajectory: a write to this slot did not finish, so it holds no record."""

TOUCHED = -(2**31)
"""The sign bit of a label's rollout is set while its slot is being written."""

SETTLED, STORING, COMMITTED, REBUILDING = range(4)
"""The stages of a change. Whoever finds one that is not settled repairs the index first."""

MISORDERED, WRAPPED, UNSTORED = 1, 2, 3
"""Why the order of some records is unknown. ``store/joins.py`` explains each to the user."""

LABEL = np.dtype([("step", "i8"), ("trajectory", "i4"), ("rollout", "i4"), ("generation", "i4")])

TRAJECTORY = np.dtype(
    [
        ("source", "i8"),
        ("id", "i8"),
        ("offset", "i8"),  # the data's own number for step 0
        ("last", "i8"),  # the highest step ever written; -1 in a vacant entry
        ("first", "i8"),  # the lowest step stored
        ("tail", "i8"),  # the fingerprint of the last step's next observations
        ("start", "i4"),  # its slots are pool[start:stop],
        ("stop", "i4"),
        ("floor", "i4"),  # and may grow to pool[floor:limit]
        ("limit", "i4"),
        ("moved", "i4"),  # the last rollout that shifted any of them
        ("env", "i4"),  # the row of the write in which it first appeared
        ("previous", "i4"),  # its neighbours in that environment
        ("following", "i4"),
        ("older", "i4"),  # its neighbours among the idle
        ("newer", "i4"),
        ("piece", "i4"),  # scratch: its place among the pieces of the write that is being labelled
        ("started", "?"),  # it has had its step 0
        ("finished", "?"),
        ("holed", "?"),
        ("named", "?"),  # its id still means this trajectory
        ("waiting", "?"),  # another has its id now, but a record that chains may continue it
        ("broken", "?"),  # it began at a break
        ("truncated", "?"),  # its last step is done, but not terminated
        ("cutting", "?"),  # its source truncates the end of each write
        ("loaded", "?"),  # its next record may be another writer's, as after a load
        ("newest", "?"),  # the latest to appear in its environment
        ("idle", "?"),  # wholly evicted, but it may yet resume
        ("receiving", "?"),  # the write under way adds to it
    ]
)

COUNTERS = (
    SIZE,  # slots in use, the void ones included
    VOIDS,  # how many of the slots in use hold no record
    STAGE,
    LOADING,  # whether a load has begun and not finished
    HEAD,  # the slot that the ring writes next; the storage's and the writer's cursors copy this
    WRITES,
    LOGGED,  # how many changes have been logged, which serves as the index's version
    TOP,  # where the pool's unused cells begin
    COMPACTIONS,
    VACANT,  # the first vacant entry of the table
    VACANCIES,
    OLDEST_IDLE,
    NEWEST_IDLE,
    IDLE,
    SEEN_REVISION,  # of the storage, when it was last indexed
    SEEN_CURSOR,
    CANDIDATES,  # a checksum of the list of keys that may show a break
    CHAINING,  # one bit for each of those keys that does chain; 0 lets the labels decide
    DISTINCT,  # whether their values seldom repeat, so that a match identifies one step
    CHECKED,  # the writes since the index was last emptied
    CUTTING,  # whether any source has been seen to truncate the end of its writes
    DISORDER,  # why the order of some records is unknown, or 0
    DISORDERED_WRITE,  # the newest write that holds such records
    RECHECKING,  # whether stored joins are being compared, which must be finished before any read
    UNCOUNTED,  # whether a write has lacked the step numbers that the storage has a column for
) = tuple(range(25))

OF_JOINS = slice(CANDIDATES, RECHECKING)
"""The counters that describe the records, and so are saved and emptied with them."""


SlotLabels = Annotated[Array, numba.from_dtype(LABEL)[::1]]


class State(NamedTuple):
    labels: SlotLabels  # by slot
    table: Annotated[Array, numba.from_dtype(TRAJECTORY)[::1]]  # by trajectory
    buckets: Int32Rows  # two hash maps into the table
    chains: Int32Rows
    pool: Int32s  # each trajectory's slots, in step order
    priorities: Floats  # by slot, then the highest so far; empty if there are none
    log: Int32s  # a ring of the slots that have changed
    counters: Ints


@inner
def note(state: State, slot: int) -> None:
    """Log a slot that was written or lost a neighbour, or ``~slot`` for a new priority."""
    state.log[state.counters[LOGGED] & (len(state.log) - 1)] = slot
    state.counters[LOGGED] += 1


@inner
def rollout(state: State) -> int:
    return state.counters[WRITES] & 0x7FFFFFFF
