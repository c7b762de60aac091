"""The compiled loops that only a fused write has.

If one returns true, the later ones do not run, and the write takes the general way.
"""

from typing import NamedTuple

from ..index.compiled import Flags, Int32s, IntRows, Ints, kernel, memcpy
from ..index.evidence import due_in_kernel
from ..index.labels import Pieces, RawLabels
from ..index.state import (
    CANDIDATES,
    CHAINING,
    CHECKED,
    HEAD,
    SEEN_CURSOR,
    SEEN_REVISION,
    SETTLED,
    SIZE,
    STAGE,
    STORING,
    TOUCHED,
    VACANCIES,
    SlotLabels,
)


class RecordFlags(NamedTuple):
    """Each is empty if the records lack it. ``real`` is false at padding."""

    real: Flags
    truncated: Flags
    terminated: Flags


@kernel
def is_outdated(counters: Ints, checksum: int, chaining: int, candidates: int) -> bool:
    """Whether the join keys have changed since the program was bound, or are due to be judged."""
    if counters[CANDIDATES] != checksum or counters[CHAINING] != chaining:
        return True
    return candidates > 0 and due_in_kernel(chaining, counters[CHECKED], candidates)


@kernel
def prepare(
    counters: Ints,
    capacity: int,
    raw: RawLabels,
    flags: RecordFlags,
    order: Ints,
    ring: Ints,
    cells: Int32s,
    prints: IntRows,
) -> bool:
    """Fill in the slots and the truncations, and blank the scratch. True if there is padding."""
    real, truncated, terminated = flags
    for at in range(len(ring)):
        slot = counters[HEAD] + at
        ring[at] = slot if slot < capacity else slot - capacity
    for record in range(len(ring)):
        if raw.id[record] == -1 or raw.env[record] >> 31 or (len(real) and not real[record]):
            return True
        raw.slot[record] = ring[order[record]]
    for record in range(len(raw.truncated)):
        cut_off = raw.done[record] and (not len(truncated) or truncated[record])
        raw.truncated[record] = cut_off and not (len(terminated) and terminated[record])
    for cell in range(len(cells)):
        cells[cell] = 0
    for record in range(prints.shape[1]):
        prints[0, record] = prints[1, record] = 0
    return False


@kernel
def store(
    counters: Ints,
    labels: SlotLabels,
    pieces: Pieces,
    piece_count: Ints,
    slots: Ints,
    columns: IntRows,
    sources: Ints,
) -> bool:
    """Mark the slots as being written, and then copy each stretch of consecutive ones.

    If the table of trajectories must grow first, this does nothing and returns true.
    """
    new = 0
    for piece in range(piece_count[0]):
        new += pieces[piece].trajectory < 0
    if new > counters[VACANCIES]:
        return True
    counters[STAGE] = STORING
    for slot in slots:
        labels[slot].rollout |= TOUCHED
    first = 0
    for end in range(1, len(slots) + 1):
        if end == len(slots) or slots[end] != slots[end - 1] + 1:
            for column, source in enumerate(sources):
                target, width = columns[column, 0], columns[column, 1]
                memcpy(target + slots[first] * width, source + first * width, (end - first) * width)
            first = end
    return False


@kernel
def settle(
    counters: Ints,
    ring: Ints,
    width: int,
    length: Int32s,
    newest_row: Ints,
    revision: Ints,
    cursor: Int32s,
    rows_written: Ints,
) -> None:
    """Copy the index's size and head to TorchRL's storage and writer, and end the change."""
    length[0], newest_row[0] = counters[SIZE], ring[-1] // width
    revision[0] += 1
    cursor[0] = counters[HEAD] // width
    rows_written[0] += len(ring) // width
    counters[SEEN_REVISION], counters[SEEN_CURSOR] = revision[0], newest_row[0]
    counters[STAGE] = SETTLED
