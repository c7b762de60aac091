"""Records from flat arrays, and from a list of episodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..store.entries import nest, path
from . import boundaries, sources
from .data_set import DataSet, is_description


def from_arrays(
    observations: Any,
    actions: Any,
    rewards: Any = None,
    terminals: Any = None,
    timeouts: Any = None,
    *,
    next_observations: Any = None,
    episode_ids: Any = None,
    episode_starts: Any = None,
    episode_ends: Any = None,
    episode_lengths: Any = None,
    **more: Any,
) -> TensorDict:
    """Flat arrays, with one row for each step, as records with a collector's keys.

    The records get ids and step numbers. A column is a tensor or anything that NumPy can read,
    list columns of Arrow and pandas included. It is copied in its own dtype; :class:`ArrayStorage`
    gives the same records without a copy. A column with one number for each row may be ``[N]`` or
    ``[N, 1]``. As from a collector, floats and flags become ``[N, 1]``, and other columns ``[N]``.
    Rewards that are no floats become ``float32``.

    Episodes end at ``terminals`` and ``timeouts``, and rows after the last end are an unfinished
    episode. If one of the ``episode_`` arguments is given, it alone says where episodes end, and
    ``terminals`` only stop returns. Terminals also only stop returns if they come in streaks and
    there are timeouts, as in AntMaze. :doc:`/concepts/data_sets` has all rules.

    Args:
        observations: An array. A dict of them gives one root entry for each of its keys.
        actions: An array, or a dict of them.
        rewards: Left out, the records have no reward.
        terminals: 1 where a step reaches a terminal state.
        timeouts: 1 where an episode is cut off.
        next_observations: Left out, a row's next observation is the following row's, and a
            terminal last row repeats its own. Any other last row has no successor, so it is no
            record: it gives the next observation of the step before it, and its reward counts in
            :class:`ReturnToGo`. ``False`` says that the learner needs no next observations, and
            then every row is a record.
        episode_ids: An id for each row. The rows of an episode must be adjacent.
        episode_starts: 1 on each episode's first row.
        episode_ends: For each episode, the number of the row after its last.
        episode_lengths: For each episode, its number of rows.
        **more: Further columns, by key.

    >>> data = ts.from_arrays(
    ...     [10, 11, 20, 21, 22], [0] * 5, [1] * 5, [0, 1, 0, 0, 0], [0, 0, 0, 0, 1]
    ... )
    >>> data["observation"].tolist(), data["next", "observation"].tolist()
    ([10, 11, 20, 21], [11, 11, 21, 22])
    >>> data["next", "truncated"].flatten().tolist()
    [False, False, False, True]
    >>> data = ts.from_arrays(range(5), [0] * 5, episode_lengths=[2, 3], next_observations=False)
    >>> data["step_count"].flatten().tolist()
    [0, 1, 0, 1, 2]
    >>> by_id = ts.from_arrays(range(5), [0] * 5, episode_ids=[0, 0, 1, 1, 1])
    >>> by_flag = ts.from_arrays(range(5), [0] * 5, episode_starts=[1, 0, 1, 0, 0])
    >>> by_id["observation"].tolist(), by_flag["observation"].tolist()
    ([0, 2, 3], [0, 2, 3])
    """
    data = DataSet(
        more,
        observations=observations,
        actions=actions,
        rewards=rewards,
        terminals=terminals,
        timeouts=timeouts,
        next_observations=next_observations,
        episode_ids=episode_ids,
        episode_starts=episode_starts,
        episode_ends=episode_ends,
        episode_lengths=episode_lengths,
    )
    return nest(data.read(data.columns, data.rows(np.arange(len(data)))), (len(data),), {}, None)


def from_episodes(episodes: Iterable[Mapping[str, Any]]) -> TensorDict:
    """Like :func:`from_arrays`, but takes one dict of its arguments for each episode.

    Each dict counts as a finished episode, whatever its flags say, and ``terminals`` only stop
    returns. An episode of ``T`` actions has ``T`` observations, or ``T + 1`` if it holds the final
    one. Further columns may then have ``T + 1`` rows too, of which the last is discarded.

    >>> first = {"observations": [10, 11, 12], "actions": [0, 1], "terminals": [0, 1]}
    >>> second = {"observations": [20, 21], "actions": [1], "terminals": [0]}
    >>> data = ts.from_episodes([first, second])
    >>> data["observation"].tolist(), data["next", "observation"].tolist()
    ([10, 11, 20], [11, 12, 21])
    >>> data["next", "truncated"].flatten().tolist()
    [False, False, True]
    """
    if sources.is_group(episodes):
        raise TypeError("from_episodes takes a list of dicts. For one episode, pass [episode].")
    parts = [_as_rows(number, episode) for number, episode in enumerate(episodes)]
    if not parts:
        raise ValueError("from_episodes was given no episode.")
    filled = {number: part for number, part in enumerate(parts) if _steps(part)} or {0: parts[0]}
    first, parts = min(filled), list(filled.values())
    in_all = set(parts[0]).intersection(*parts)
    for part in parts:
        for key in part.keys() - in_all:
            if is_description(path(key)[0]):
                del part[key]
    for number, part in filled.items():
        if differing := part.keys() ^ parts[0].keys():
            raise KeyError(
                f"Episodes {first} and {number} differ in {sorted(differing, key=str)}. Give all "
                "episodes the same keys, and either T or T + 1 observations."
            )
    arguments: dict[str, Any] = {"episode_lengths": [_steps(part) for part in parts]}
    for key in list(parts[0]):
        name, *rest = path(key)
        column = _joined(key, [part.pop(key) for part in parts])
        if rest:
            arguments.setdefault(name, {})[tuple(rest)] = column
        else:
            arguments[name] = column
    return from_arrays(**arguments)


def _under(name: str, columns: sources.Sources) -> sources.Sources:
    return {key: value for key, value in columns.items() if path(key)[0] == name}


def _steps(columns: sources.Sources) -> int:
    return len(next(iter(_under("actions", columns).values())))


def _as_rows(number: int, episode: Mapping[str, Any]) -> sources.Sources:
    """An episode's columns by full key, in memory, with one row for each step."""
    if not sources.is_group(episode) or not {"observations", "actions"} <= set(episode.keys()):
        raise TypeError(f"Episode {number} must be a dict that has 'observations' and 'actions'.")
    columns: sources.Sources = {}
    for name in episode.keys():
        if name.startswith("episode_") and name in (*boundaries.BY_ROW, *boundaries.BY_EPISODE):
            raise TypeError(f"Each dict is one episode, so leave {name} out.")
        if episode[name] is not None and not (
            name == "next_observations" and episode[name] is False
        ):
            columns |= sources.leaves((name,), episode[name])
    columns = {k: v if torch.is_tensor(v) else sources.whole(v) for k, v in columns.items()}
    boundaries.check_terminals_are_given(columns.keys(), columns)  # before a last row is discarded
    steps, seen = _steps(columns), _under("observations", columns)
    has_final = all(value.shape[:1] == (steps + 1,) for value in seen.values())
    for key, value in list(columns.items()):
        name = path(key)[0]
        may_be_longer = has_final and name not in ("actions", "rewards", *boundaries.SYNONYMS)
        if value.shape[:1] not in ((steps,), (steps + may_be_longer,)):
            if is_description(name):
                del columns[key]
                continue
            raise ValueError(
                f"Episode {number} has {steps} actions, but {key!r} has shape {list(value.shape)}. "
                "Give every column one row for each action. Observations may have one more."
            )
        columns[key] = value[:steps]
    if episode.get("next_observations", None) is False:
        columns["next_observations"] = False
    elif has_final and not _under("next_observations", columns):
        for key, value in seen.items():
            columns[("next_observations", *path(key)[1:])] = value[1:]
    return columns


def _joined(key: Any, parts: list[Any]) -> Any:
    if all(part is False for part in parts):
        return False
    if len(shapes := {np.shape(part)[1:] if part is not False else None for part in parts}) > 1:
        raise ValueError(f"{key!r} has rows of several shapes: {shapes}. Give all episodes one.")
    return torch.cat(parts) if all(map(torch.is_tensor, parts)) else np.concatenate(parts)
