"""Labels claim which steps are joined, and the data decides. Every record enters through here.

The index compares fingerprints as it labels, under the keys that are believed to chain. That
belief is tested on the first writes, and again whenever a write goes against it. What labelling
cannot compare, such as a step that comes late, is compared afterwards, in the storage.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from tensordict import NestedKey

from ..index.arrays import Array
from ..index.evidence import ENOUGH, due
from ..index.labels import NO_INTS, NO_PRINTS, Labels, RawLabels
from ..index.state import CHAINING, CHECKED, DISORDER, DISTINCT, MISORDERED, UNSTORED, WRAPPED
from ..index.steps import steps_at
from . import chaining, fingerprints
from .records import Records

_FEWEST, _MOST = 256, 2**14  # stored records that are judged along with a write
_WHILE_DISORDERED = 16  # Every write is a surprise then, so only one in so many is judged.


class Checked(NamedTuple):
    """A write that has been labelled, and what another index needs to label it alike."""

    labels: Labels
    raw: RawLabels
    prints: Array


def check_order(records: Records) -> None:
    """Refuse to read along joins while records are stored whose order is unknown."""
    if (cause := records.index.disorder()) == MISORDERED:
        raise RuntimeError(
            "Most records do not start where the step before them ended, so they were written in "
            "another order than their labels say: time-major rows, shuffled rows, or one step of "
            "several environments given to extend(). Only single transitions can be drawn. Call "
            "empty(), then write [environments, time] batches, use add() for one step, or name an "
            "env_key. If the labels are right as they are, pass join_keys=()."
        )
    if cause == WRAPPED:
        raise RuntimeError(
            "This storage's first record goes on from its last, so it is a ring that has wrapped, "
            "and nothing says where. Only single transitions can be drawn. Pass the writer= that "
            "filled it, load its checkpoint with ts.ReplayBuffer.loads, or roll the data so that "
            "the oldest record is first."
        )
    if cause == UNSTORED:
        raise RuntimeError(
            "Some records were not written through this buffer. The storage does not hold the "
            "source= or the row that they came in, and their observations do not show it. Only "
            "single transitions can be drawn. Give every buffer on the storage the same keys, call "
            "share() before starting other processes, or store a source_key or env_key."
        )


def label(
    records: Records,
    raw: RawLabels,
    keys: list[NestedKey],
    read: chaining.Read,
    *,
    unless_chained: ValueError | None = None,
    overwritten: Array = NO_INTS,
) -> Checked:
    """Label a write, or refuse it. ``keys`` are the candidates among its entries.

    Args:
        unless_chained: The error to raise if the labels alone have to decide.
        overwritten: Slots that no longer hold the records that the index has for them.
    """
    index, reuse, counters = records.index, records.keys.reuse, records.index.state.counters
    if not (keys and len(raw.slot)):
        if unless_chained:
            raise unless_chained
        return Checked(index.label(raw, reuse), raw, NO_PRINTS)

    # Usually the belief holds, and one pass compares and labels.
    believed, writes = counters.item(CHAINING), counters.item(CHECKED)
    if not (unless_chained or due(believed, writes, len(keys))):
        prints = read(chaining.compared(records, keys), 0)
        try:
            labels = index.label(raw, reuse, prints)
        except ValueError:
            # If the values no longer repeat, the write may go on from an older trajectory.
            if not believed or counters.item(DISTINCT):
                raise
        else:
            if not labels.surprising or (counters.item(DISORDER) and writes % _WHILE_DISORDERED):
                return Checked(labels, raw, prints)

    # Otherwise judge first.
    earlier = _newest(records, min(max(3 * len(raw.slot), _FEWEST), _MOST))
    earlier = earlier[~np.isin(earlier, overwritten)]
    verdict = chaining.judge(records, raw, np.full(len(raw.slot), -1), keys, read, earlier)
    was_distinct = counters.item(DISTINCT)
    index.rechecking = verdict.conclusive and verdict.chaining != believed
    try:
        if verdict.conclusive:
            chaining.believe(records, keys, verdict.chaining, verdict.distinct)
        if verdict.chaining and not believed:  # The joins so far were made on trust.
            breaks = chaining.breaks(records, keys, earlier)
            # If only this write chains, and many earlier joins fail, those records are noise.
            if verdict.whole or len(breaks) < ENOUGH:
                chaining.cut(records, keys, breaks)
        if unless_chained and not index.chains:
            raise unless_chained
        prints = read(chaining.compared(records, keys), 0)
        raw = _with_moved_rows(records, raw, prints)
        labels = index.label(raw, reuse, prints)
    except ValueError:
        chaining.believe(records, keys, believed, was_distinct)
        index.rechecking = False
        raise
    index.rechecking = False
    return Checked(labels._replace(disorder=MISORDERED * verdict.disordered), raw, prints)


def _newest(records: Records, most: int) -> Array:
    """The slots of so many of the newest records, in the order that they were written."""
    index = records.index
    slots = (index.head - np.arange(min(most, len(index)), 0, -1)) % index.capacity
    return slots[index.state.labels["trajectory"][slots] >= 0]


def _with_moved_rows(records: Records, raw: RawLabels, prints: Array) -> RawLabels:
    """A record that continues another row is no step 0, even if its own row has just ended."""
    state = records.index.state
    if records.keys.traj is not None or len(raw.headless) or not state.counters.item(DISTINCT):
        return raw
    ongoing = state.table["named"] & ~state.table["finished"] & (state.table["last"] >= 0)
    return raw._replace(headless=np.isin(prints[0], state.table["tail"][ongoing]))


def label_stored(records: Records, raw: RawLabels) -> Labels:
    """Label records that are in the storage already."""
    read = partial(fingerprints.of_slots, records, raw.slot)
    return label(records, raw, chaining.candidates(records), read, overwritten=raw.slot).labels


def commit_stored(records: Records, labels: Labels) -> None:
    records.index.rechecking = labels.late
    records.index.commit(labels)
    if labels.late:
        recheck(records, labels.slot)


def recheck(records: Records, slots: Array) -> None:
    """Compare the joins on both sides of these stored records, which labelling could not do.

    Set ``index.rechecking`` before their commit. If this is then never reached, the next call
    reviews all records.
    """
    index, keys = records.index, chaining.candidates(records)
    # If much has changed, other keys may chain now, so the records are judged again.
    if 2 * len(slots) > max(len(index), 2 * ENOUGH):
        return chaining.review(records, keys)
    near = np.union1d(slots, steps_at(index, slots).shift(1).slot) if index.chains else NO_INTS
    if len(breaks := chaining.breaks(records, keys, near)) >= ENOUGH:
        return chaining.review(records, keys)
    chaining.cut(records, keys, breaks)
    index.rechecking = False


def recheck_assigned(records: Records, slots: Array) -> None:
    """Like :func:`recheck`, for records that may have replaced a trajectory's last step."""
    if keys := chaining.candidates(records):
        chaining.renew_tails(records, keys, np.intersect1d(records.index.open_ends(), slots))
    recheck(records, slots)
