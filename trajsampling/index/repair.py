"""Making an index whole from its labels and its table, after a load or a loss of records."""

import numpy as np

from .arrays import Array
from .index import Index
from .state import (
    COMPACTIONS,
    DISTINCT,
    LOGGED,
    OF_JOINS,
    REBUILDING,
    SETTLED,
    SIZE,
    STAGE,
    STORING,
    TOP,
    TOUCHED,
    VOID,
    VOIDS,
    WRITES,
)
from .table import REMEMBERED, relist

_LABELS = {"step": "step", "rollout": "rollout", "generation": "generation"}
_ENTRIES = {"trajectory_lane": "env"} | {
    f"trajectory_{name}": name
    for name in ("source", "id", "last", "offset", "started", "finished", "named", "newest")
}
_SINCE_FORMAT_3 = {
    f"trajectory_{name}": name
    for name in ("tail", "waiting", "broken", "truncated", "cutting", "loaded")
}
_LINKS = {"trajectory_previous": "previous", "trajectory_following": "following"}


def to_arrays(index: Index, size: int | None = None) -> dict[str, Array]:
    """With a ``size``, the arrays that go by slot stop there."""
    state, idle, labels = index.state, index.idle(), index.state.labels[:size]
    used = np.flatnonzero(state.table["last"] >= 0)
    number = np.full(len(state.table) + 1, -1, np.int32)  # from 0 and without gaps; -1 stays
    number[used] = np.arange(len(used))
    rank = np.zeros(len(used), np.int64)
    rank[number[idle]] = 1 + np.arange(len(idle))
    arrays = {name: labels[column].copy() for name, column in _LABELS.items()}
    if size is not None:  # A slot that has been emptied still counts how often it was written.
        stop = np.flatnonzero(state.labels["generation"] != -1).max(initial=-1) + 1
        arrays["generation"] = state.labels["generation"][:stop].copy()
    for name, column in (_ENTRIES | _SINCE_FORMAT_3).items():
        arrays[name] = state.table[column][used]
    arrays |= {name: number[state.table[column][used]] for name, column in _LINKS.items()}
    arrays |= {
        "row": number[labels["trajectory"].clip(-1)],
        "writes": state.counters[[WRITES]],
        "joins": state.counters[OF_JOINS].copy(),
        "trajectory_idle": rank,
    }
    if index.prioritized:
        arrays["priority"] = state.priorities[: len(labels)].copy()
        arrays["highest_priority"] = state.priorities[-1:].copy()
    return arrays


def from_arrays(index: Index, arrays: dict[str, Array], size: int) -> None:
    """Fill an empty index. Of the first ``size`` slots, those without a label are void."""
    index.grow(count := len(arrays["trajectory_id"]))
    state = index.state
    labels, table = state.labels[: len(arrays["row"])], state.table[:count]
    state.counters[STAGE] = REBUILDING
    number = np.append(np.arange(count), -1)  # Indexing it refuses an entry that does not exist.
    state.labels["generation"] = -1
    for name, column in _LABELS.items():
        state.labels[column][: len(arrays[name])] = arrays[name]
    for name, column in _ENTRIES.items():
        table[column] = arrays[name]
    for name, column in _SINCE_FORMAT_3.items():
        table[column] = arrays.get(name, 0)
    for name, column in _LINKS.items():
        table[column] = number[arrays[name]]
    labels["trajectory"] = number[arrays["row"]]
    if index.prioritized:
        state.priorities[: len(labels)] = arrays.get("priority", 1)
        state.priorities[-1:] = arrays.get("highest_priority", 1)
    state.counters[WRITES], state.counters[OF_JOINS] = arrays["writes"][0], arrays.get("joins", 0)
    rebuild(index, size, np.argsort(arrays["trajectory_idle"], kind="stable"))
    state.counters[STAGE] = SETTLED


def rebuild(index: Index, size: int, by_age: Array) -> None:
    """``by_age`` lists entries of the table; those that have no records, oldest first."""
    state = index.state
    labels, table, owner = state.labels, state.table, state.labels["trajectory"]
    slots = np.flatnonzero(owner >= 0)
    slots = slots[np.lexsort((labels["step"][slots], owner[slots]))]
    sizes = np.bincount(owner[slots], minlength=len(table))
    state.pool[: len(slots)] = slots
    table["stop"] = table["limit"] = sizes.cumsum()
    table["start"] = table["floor"] = table["stop"] - sizes
    table["first"] = labels["step"][state.pool[table["start"]]]
    table["holed"] = labels["step"][state.pool[table["stop"] - 1]] - table["first"] >= sizes
    table["idle"] = table["receiving"] = False
    owner[:size][owner[:size] < 0] = VOID
    state.counters[[SIZE, VOIDS, TOP, COMPACTIONS]] = size, size - len(slots), len(slots), 0
    state.counters[LOGGED] += len(state.log) + 1  # Every follower starts afresh.
    relist(state, by_age[(sizes[by_age] == 0) & (table["last"][by_age] >= 0)])


def void_touched(index: Index, size: int) -> None:
    """Evict the records whose slots were being written. It may have stopped in mid-commit."""
    labels, table = index.state.labels, index.state.table
    touched = labels["rollout"] < 0
    touched[size:] |= labels["trajectory"][size:] != -1  # The storage was emptied since.
    labels["generation"] += touched
    labels["trajectory"][touched] = -1

    owner = labels["trajectory"]
    empty = np.bincount(owner[owner >= 0], minlength=len(table)) == 0
    rank, idle = np.full(len(table), len(table)), index.idle()
    rank[idle] = np.arange(len(idle))
    by_age = np.argsort(rank, kind="stable")
    may_resume = empty & (table["named"] | table["waiting"]) & ~table["finished"]
    may_resume &= table["last"] >= 0
    empty[by_age[may_resume[by_age]][-REMEMBERED:]] = False
    table["last"][empty] = -1
    for link, back in (("previous", "following"), ("following", "previous")):
        neighbour = table[link]
        mutual = table[back][neighbour] == np.arange(len(table))
        neighbour[~mutual | empty[neighbour]] = -1
    rebuild(index, size, by_age)
    untouch(index)


def evict_all(index: Index, *, by_row: bool) -> None:
    """Like ``clear``, but a record that chains from an unfinished trajectory will be no step 0.

    What is known of which keys chain stays too. ``by_row`` says that rows stand in for ids. This
    can be stopped at any line, and run again.
    """
    state, table = index.state, index.state.table
    state.counters[STAGE] = STORING
    if not by_row:  # An id may go on from a truncation.
        table["finished"] &= ~table["truncated"]
    distinct = state.counters[DISTINCT]
    if len(index) and not distinct:  # The more old ends are kept, the more match by chance.
        table["waiting"] &= ~table["idle"]
    # A waiting trajectory leaves its id free for another. But where values repeat, a record without
    # an id is compared only with the trajectory that holds its row, so that one must keep the row.
    if distinct or not by_row:
        table["waiting"] |= table["named"]
        table["named"] = False
    void_touched(index, 0)
    state.priorities[-1:] = 1


def untouch(index: Index) -> None:
    index.state.labels["rollout"] &= ~TOUCHED
