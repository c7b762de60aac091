"""The index as an object: its size, its ring's head, its changes, and sharing it."""

from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from . import commit, runs, table
from .arrays import Array, some
from .labels import NO_FLAGS, NO_PRINTS, Labels, RawLabels, label
from .pool import pool_size
from .state import (
    CHAINING,
    COMMITTED,
    COMPACTIONS,
    COUNTERS,
    DISORDER,
    DISORDERED_WRITE,
    HEAD,
    LABEL,
    LOADING,
    LOGGED,
    MOST_SLOTS,
    OF_JOINS,
    OLDEST_IDLE,
    REBUILDING,
    RECHECKING,
    SEEN_CURSOR,
    SEEN_REVISION,
    SETTLED,
    SIZE,
    STAGE,
    STORING,
    TOP,
    TOUCHED,
    TRAJECTORY,
    UNCOUNTED,
    VACANCIES,
    VOID,
    VOIDS,
    WRITES,
    State,
)


class _Counter:
    """One of the index's counters as an attribute. ``state.py`` says what each one means."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __get__(self, index: "Index", owner: type) -> int:
        return index.state.counters.item(self.number)

    def __set__(self, index: "Index", value: int) -> None:
        index.state.counters[self.number] = value


class Index:
    """Everything but the labels and the table can be rebuilt from them."""

    version, writes = _Counter(LOGGED), _Counter(WRITES)
    head, voids = _Counter(HEAD), _Counter(VOIDS)
    stage, loading, rechecking = _Counter(STAGE), _Counter(LOADING), _Counter(RECHECKING)
    seen_revision, seen_cursor = _Counter(SEEN_REVISION), _Counter(SEEN_CURSOR)

    def __init__(self, capacity: int, *, prioritized: bool = False) -> None:
        if capacity > MOST_SLOTS:
            raise ValueError(
                f"A capacity of {capacity:,} is over the limit of {MOST_SLOTS:,} records."
            )
        labels = np.zeros(capacity, LABEL)
        labels["trajectory"] = labels["generation"] = -1
        self.capacity = capacity
        self.shared: dict[str, tuple[Any, Any]] = {}  # each array's shared bytes, and its dtype
        self.state = State(
            labels,
            *_blank_table(16),
            pool=np.zeros(pool_size(capacity), np.int32),
            priorities=np.ones(capacity + 1 if prioritized else 0),
            log=np.zeros(1024 << (capacity >> 13).bit_length(), np.int32),
            counters=np.zeros(len(COUNTERS), np.int64),
        )
        self.clear()
        self.settle(-1, -1, 0)

    def __len__(self) -> int:
        return self.state.counters.item(SIZE)

    @property
    def chains(self) -> bool:
        """Whether the data decides which steps are joined, and not the labels alone."""
        return bool(self.state.counters.item(CHAINING))

    def disorder(self) -> int:
        """Why the order of some stored records is unknown; 0 once they have all been evicted."""
        counters, labels = self.state.counters, self.state.labels
        if counters.item(DISORDER):
            if not some(labels["rollout"][labels["trajectory"] >= 0] <= counters[DISORDERED_WRITE]):
                counters[DISORDER] = 0
        return counters.item(DISORDER)

    def is_void(self, slots: Array | slice) -> Array:
        return self.state.labels["trajectory"][slots] == VOID

    def settle(self, revision: int, cursor: int, head: int, stage: int = SETTLED) -> None:
        """Note which state of the storage has been indexed, and move the ring's head."""
        counters = self.state.counters
        counters[SEEN_REVISION], counters[SEEN_CURSOR] = revision, cursor
        counters[HEAD], counters[STAGE] = head % self.capacity, stage

    @property
    def prioritized(self) -> bool:
        return len(self.state.priorities) > 0

    def prioritize(self) -> None:
        if not self.prioritized:
            self.state = self.state._replace(priorities=np.ones(self.capacity + 1))

    def generations(self, slots: Array) -> Array:
        """How often each slot has been written before."""
        out = np.empty(slots.shape, np.int64)
        runs.generations(self.state, slots.ravel(), out.ravel())
        return out

    def label(self, raw: RawLabels, reuse: int, prints: Array = NO_PRINTS) -> Labels:
        """Label a write and make room for it, or refuse it. Nothing shows until :meth:`commit`."""
        labels = label(self.state, raw, prints, reuse)
        if len(labels.pieces) > self.state.counters.item(VACANCIES):
            self.reserve(int(some(labels.pieces["trajectory"] < 0)))
        return labels

    def reserve(self, entries: int) -> None:
        if (lacking := entries - self.state.counters.item(VACANCIES)) > 0:
            self.grow(len(self.state.table) * 9 // 8 + lacking)

    def split(self, slots: Array, tails: Array) -> None:
        """Put a break before each of these records. ``tails`` are those of the steps before."""
        self.reserve(len(slots))
        order = np.argsort(self.state.labels["step"][slots])
        commit.split(self.state, slots[order], tails[order])

    def open_ends(self) -> Array:
        """The slots of the last steps that a later record may be compared with."""
        entries = self.state.table
        listed = (entries["named"] | entries["waiting"]) & (entries["start"] < entries["stop"])
        entries = entries[listed & (~entries["finished"] | entries["truncated"])]
        entries = entries[entries["last"] >= 0]
        slots = self.state.pool[entries["stop"] - 1].astype(np.int64)
        return slots[self.state.labels["step"][slots] == entries["last"]]

    def set_tails(self, slots: Array, tails: Array) -> None:
        """Note the next observations of :meth:`open_ends`, which may have changed."""
        self.state.table["tail"][self.state.labels["trajectory"][slots]] = tails
        table.relist(self.state, self.idle())

    def begin(self, slots: Array | slice) -> None:
        """These slots are about to be written. Unless a commit follows, they become void."""
        self.state.counters[STAGE] = STORING
        if type(slots) is slice:  # Only appending gives one, and the old labels go either way.
            self.state.labels["rollout"][slots] = TOUCHED
        else:
            self.state.labels["rollout"][slots] |= TOUCHED

    def end(self, slots: Array) -> None:
        """In place of a commit, if these slots still hold the same records."""
        self.state.counters[STAGE] = COMMITTED
        self.state.labels["rollout"][slots] &= ~TOUCHED

    def commit(
        self, labels: Labels, begun: Array | None = None, advance: int = -1, *, given: bool = False
    ) -> None:
        """After :meth:`begin`, pass its slots, and how far the ring's head moves.

        ``given`` says that the records' priorities have been set already.
        """
        state, scratch = self.state, np.empty((2, len(labels.slot)), np.int64)
        touched = labels.slot if begun is None else begun
        prioritize = len(state.priorities) > 0 and not given
        if labels.disorder:
            state.counters[[DISORDER, DISORDERED_WRITE]] = labels.disorder, self.writes + 1
        if len(labels.settled):
            self.edited(labels.settled)
            state.table["finished"][state.labels["trajectory"][labels.settled]] = True
        pieces = labels.pieces, np.array([len(labels.pieces)])
        commit.commit(
            state, *pieces, labels.slot, labels.step, scratch, touched, advance, prioritize
        )

    def amend(self, raw: RawLabels, *, renewed: bool, given: bool = False) -> None:
        prioritize = renewed and self.prioritized and not given
        commit.amend(self.state, raw.slot, raw.done, raw.truncated, renewed, prioritize)

    def edited(self, slots: Array) -> None:
        """Show these records to every follower again."""
        commit.amend(self.state, slots, NO_FLAGS, NO_FLAGS, False, False)

    def holds(self, raw: RawLabels, *, ids: bool, sources: bool) -> Array:
        """Which records claim to be the very step that is labelled in their slot."""
        labels = self.state.labels[raw.slot]
        column = lambda name: self.state.table[name][labels["trajectory"]]  # noqa: E731
        same, zero = labels["trajectory"] >= 0, labels["step"] == 0
        if ids:
            same &= column("id") == raw.id
        if sources:
            same &= column("source") == raw.source
        if len(raw.step):
            same &= labels["step"] + column("offset") == raw.step
        if len(raw.is_init):
            same &= ~raw.is_init | zero if len(raw.step) else raw.is_init == zero
        return same

    def idle(self) -> Array:
        """The wholly evicted trajectories that are remembered, oldest first."""
        found, newer = [self.state.counters[OLDEST_IDLE]], self.state.table["newer"]
        while found[-1] >= 0 and len(found) <= len(newer):  # A kill can leave a loop.
            found.append(newer[found[-1]])
        return np.array(found[:-1], np.int64)

    def grow(self, entries: int) -> None:
        """Enlarge the table, but no further than one-step episodes need."""
        entries, old = min(entries, self.capacity + 2 * table.REMEMBERED + 1), self.state.table
        if entries > len(old):
            new, buckets, chains = _blank_table(entries)
            new.view(np.uint8)[: old.nbytes] = old.view(np.uint8)
            counters = self.state.counters.copy()  # The old state stays whole until the last line.
            state = self.state._replace(
                table=new, buckets=buckets, chains=chains, counters=counters
            )
            table.relist(state, self.idle())
            self.state = state

    def clear(self) -> None:
        state = self.state
        state.counters[STAGE] = REBUILDING
        if len(self) or state.counters[LOGGED]:
            state.labels["generation"] += state.labels["trajectory"] >= 0
            state.labels["trajectory"], state.labels["rollout"] = -1, 0
        state.table.view(np.uint8)[:] = 0
        state.table["last"], state.priorities[-1:] = -1, 1
        state.counters[[SIZE, VOIDS, HEAD, TOP, COMPACTIONS, RECHECKING, UNCOUNTED]] = 0
        state.counters[OF_JOINS] = 0
        state.counters[LOGGED] += len(state.log) + 1  # Every follower starts afresh.
        table.relist(state, np.empty(0, np.int64))
        state.counters[STAGE] = SETTLED

    def share(self, to_shared: Callable[[Array], Any]) -> None:
        """Move to memory that other processes see, through handles that have ``numpy()``."""
        self.grow(2**62)  # Shared arrays cannot grow.
        for name, array in self.state._asdict().items():
            if name not in self.shared and array.size:
                self.shared[name] = to_shared(array.view(np.uint8)), array.dtype
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:  # A copy, which shares nothing.
            return vars(self) | {"shared": {}}
        blanks: dict[str, Any] = dict.fromkeys(self.shared)
        return vars(self) | {"state": self.state._replace(**blanks)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        views = {name: handle.numpy().view(dtype) for name, (handle, dtype) in self.shared.items()}
        self.state = self.state._replace(**views)


def _blank_table(entries: int) -> tuple[Array, Array, Array]:
    blank = np.zeros(entries, TRAJECTORY)
    blank["last"] = -1
    return blank, np.empty((2, entries), np.int32), np.empty((2, entries), np.int32)
