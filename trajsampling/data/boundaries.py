"""Where a data set's episodes end, from whichever flags, ids or lengths it has."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ..index.arrays import Array, changes
from ..store.values import flags, integers
from . import sources

BY_ROW = ("terminals", "timeouts", "episode_ids", "episode_starts")
BY_EPISODE = ("episode_ends", "episode_lengths")
SYNONYMS = {"terminals": ("terminations", "terminated"), "timeouts": ("truncations", "truncated")}

_ENDS = "terminals= where it marks terminal states, and as timeouts= where it marks cut-offs"
_WELL_KNOWN = {
    **dict.fromkeys(
        "episode episode_id episode_idx episode_index ep_idx traj_id traj_ids traj_index "
        "trajectory_id".split(),
        "episode_ids=",
    ),
    **dict.fromkeys(["is_first", "is_init", "episode_start", "firsts"], "episode_starts="),
    **dict.fromkeys(["frame_index", "step_index"], "episode_starts=(column == 0)"),
    **dict.fromkeys(["done", "dones", "dones_float", "next.done", "is_last"], _ENDS),
    **dict.fromkeys(["terminal", "is_terminal"], "terminals="),
    "timeout": "timeouts=",
    "masks": "terminals=(masks == 0)",
}
_FIXED_LENGTH = 100  # Shorter episodes may well all reach a terminal state after as many steps.


class Boundaries(NamedTuple):
    ends: Array  # for each episode, the row after its last
    finished: bool  # whether the last episode ends where the rows do, as all others do
    terminals: Array  # by row: whether a return stops there
    timeouts: Array  # by row
    ids: Array | None = None  # the data's own, for each episode
    extra_row: bool = False  # whether the last row of each finished episode is never a step


GoesOn = Callable[[Array], bool] | None
"""Whether the next observations show that episodes go on after these rows, if there are any."""


def read(
    count: int, given: dict[str, Any], more: sources.Sources, *, goes_on: GoesOn, like_ogbench: bool
) -> Boundaries:
    """``given`` has the arguments for boundaries, and ``more`` has the further columns.

    Data is ``like_ogbench`` if it has no rewards, and its learner needs next observations.
    """
    none = np.zeros(count, bool)
    terminals, timeouts = (
        flags(name, sources.whole(given[name])) if name in given else none for name in SYNONYMS
    )
    if len(named := [name for name in given if name not in SYNONYMS]) > 1:
        raise TypeError(f"{' and '.join(named)} both say where episodes end. Pass only one.")
    if named:
        check_terminals_are_given(given.keys(), more)
        ends, ids = _named_ends(named[0], sources.whole(given[named[0]]), count)
        _check_cut_offs("timeouts", timeouts, ends - 1, named[0])
        return _with_tail(ends, count, terminals, timeouts)._replace(ids=ids)

    # OGBench's terminals are cut-offs. Its own columns give it away, if the data has them.
    valids, masks = (_one_flag_a_row(more, name) for name in ("valids", "masks"))
    extra_row = valids is not None and not valids.all()
    cuts = "timeouts"
    if (extra_row or masks is not None) and "terminals" in given and "timeouts" not in given:
        cuts, timeouts, terminals = "terminals", terminals, none if masks is None else ~masks
    if valids is not None and extra_row:
        lasts = np.flatnonzero(~valids)
        _check_cut_offs(cuts, timeouts, np.append(lasts, lasts - 1), "valids")
    elif cuts == "terminals" or _held(terminals, timeouts, goes_on):
        lasts = np.flatnonzero(timeouts)
    else:
        lasts = np.flatnonzero(terminals | timeouts)
        if "timeouts" not in given and like_ogbench:
            _check_lengths_differ(np.diff(lasts, prepend=-1))
    _check_nothing_overlooked(more, lasts, terminals)
    return _with_tail(lasts + 1, count, terminals, timeouts)._replace(extra_row=extra_row)


def _with_tail(ends: Array, count: int, terminals: Array, timeouts: Array) -> Boundaries:
    """Rows after the last end are an unfinished episode."""
    finished = ends.max(initial=0) == count
    return Boundaries(ends if finished else np.append(ends, count), finished, terminals, timeouts)


def _named_ends(name: str, values: Array, count: int) -> tuple[Array, Array | None]:
    if name == "episode_ids":
        return _ends_of_ids(values)
    if name == "episode_starts":
        if not (starts := flags(name, values))[:1].all():
            raise ValueError(
                "episode_starts is false on row 0, so the first episode has lost its start. Leave "
                "out the rows before the first start, or flag row 0."
            )
        return np.flatnonzero(np.roll(starts, -1)) + 1, None
    if not values.ndim:
        raise TypeError(f"{name} takes one number for each episode, not a single number.")
    numbers = integers(name, values) if len(values) else np.zeros(0, int)
    ends = numbers.cumsum() if name == "episode_lengths" else numbers
    if (np.diff(ends, prepend=0) < 0).any():
        raise ValueError(f"{name} gives an episode a negative length. Ends must count upwards.")
    left = count - ends.max(initial=0)
    # One row too few is the sign of ends that name each episode's last row.
    if left < 0 or left == 1 or (left and name == "episode_lengths"):
        raise ValueError(
            f"{name} covers {count - left} rows, but the columns have {count}. An episode's length "
            "is its number of rows, and its end is the number of the row after its last."
        )
    return np.unique(ends[ends > 0]), None


def _ends_of_ids(ids: Array) -> tuple[Array, Array | None]:
    if ids.size != len(ids):
        raise ValueError(f"episode_ids must hold one id for each row, not {list(ids.shape[1:])}.")
    opens = changes(ids := ids.ravel())
    if len(set((own := ids[opens]).tolist())) < len(own):
        raise ValueError(
            "An id in episode_ids comes back after another. If episodes are interleaved, reorder "
            "every column by np.argsort(ids, kind='stable'). If ids are reused, as in data sets "
            "that were joined, pass episode_starts instead."
        )
    usable = own.dtype.kind in "iu" and (own.astype(np.int64) >= 0).all()
    return np.flatnonzero(np.roll(opens, -1)) + 1, own.astype(np.int64) if usable else None


def _check_cut_offs(name: str, cut_offs: Array, lasts: Array, authority: str) -> None:
    if len(inside := np.setdiff1d(np.flatnonzero(cut_offs), lasts)):
        raise ValueError(
            f"{name} cuts an episode off at row {inside[0]}, but by {authority} it goes on. Leave "
            "out the one that is wrong."
        )


def _one_flag_a_row(more: sources.Sources, name: str) -> Array | None:
    if name not in more or more[name].shape[1:] not in ((), (1,)):
        return None
    values = sources.whole(more[name]).ravel()
    return values != 0 if np.isin(values, (0, 1)).all() else None


def _held(terminals: Array, timeouts: Array, goes_on: GoesOn) -> bool:
    """Whether terminals stay true while an episode goes on to its timeout, as in AntMaze."""
    streaks = terminals[:-1] & terminals[1:] & ~timeouts[:-1]
    in_a_streak = np.append(streaks, False) | np.append(False, streaks)
    if not timeouts.any() or 2 * in_a_streak.sum() <= terminals.sum():
        return False
    # Episodes of one step make streaks too. The observations tell, or else the time limit does.
    if goes_on:
        return goes_on(np.flatnonzero(streaks)[:256])
    lasts = np.flatnonzero(terminals | timeouts)
    lengths, spacing = np.diff(lasts, prepend=-1), np.diff(np.flatnonzero(timeouts), prepend=-1)
    at_one_limit = len(spacing) > 1 and (lengths[timeouts[lasts]] == lengths.max()).all()
    return not at_one_limit or (spacing == spacing[0]).all()


def _check_lengths_differ(lengths: Array) -> None:
    if len(lengths) > 1 and lengths.min() == lengths.max() >= _FIXED_LENGTH:
        raise ValueError(
            f"terminals ends every episode after exactly {lengths[0]} rows, and there are no "
            "rewards. That is how OGBench marks cut-offs, so pass it as timeouts=. If these are "
            "terminal states, pass timeouts=np.zeros_like(terminals) as well."
        )


def check_terminals_are_given(arguments: Collection[Any], columns: sources.Sources) -> None:
    """Refuse a further column of terminal states. Boundaries alone would make them cut-offs."""
    if not any(name in arguments for name in ("terminals", *SYNONYMS["terminals"])):
        for name in columns.keys() & {"terminal", "is_terminal"}:
            if sources.whole(columns[name]).any():
                raise ValueError(
                    f"The column {name!r} marks terminal states, but further columns are only "
                    "stored, so a learner would bootstrap through them. Pass terminals= too, true "
                    "at each step that reaches such a state."
                )


def _check_nothing_overlooked(more: sources.Sources, lasts: Array, terminals: Array) -> None:
    """Refuse a further column that, going by its name, marks ends which no argument gives."""
    for name, column in more.items():
        if name not in _WELL_KNOWN or column.shape[1:] not in ((), (1,)):
            continue
        values, argument = sources.whole(column).ravel(), _WELL_KNOWN[name]
        if argument == "episode_ids=":
            marked = changes(values)[1:]
        elif argument.startswith("episode_starts"):
            marked = (values != 0 if argument == "episode_starts=" else values == 0)[1:]
        else:
            marked = (values == 0 if name == "masks" else values != 0) & ~terminals
        if len(missed := np.setdiff1d(np.flatnonzero(marked), lasts)):
            raise ValueError(
                f"The column {name!r} shows that an episode ends at row {missed[0]}, but further "
                f"columns are only stored. Pass it as {argument}."
            )
