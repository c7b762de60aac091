"""Flat columns seen as records. ``from_arrays`` copies them, and ``ArrayStorage`` reads them.

Nothing is kept for each record but two flags. Every entry is a source and a way to find a
record's row in it, so an observation and the previous step's next observation are the same row.
"""

import zlib
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from ..index.arrays import Array, counting
from ..index.compiled import IntRows, Ints, kernel
from ..store.columns import WAYS
from ..store.entries import Entries, overlap, path, under
from ..store.keys import DONE_KEY, LAST_ROW, REPEATS, ROOT_ENDS, TERMINATED, TRAJ_KEY, TRUNCATED
from ..store.values import as_array
from . import boundaries, sources
from .sources import Source, Sources

SLOT, ROW, NEXT_ROW, EPISODE, STEP, ENDING = range(WAYS)
"""Ways to find a record in a source. ``ENDING`` is 1 + its episode at the last step, else 0."""

_BLOCK = 6  # A table gives the episode of every 2 ** _BLOCK-th slot, so that a search is short.
_ADDED_TO_BATCHES = (
    "index anchor_index index_generation priority_weight anchor_probability validity_mask "
    "burn_in_mask learning_mask bootstrap_mask"
).split()


def is_description(name: str) -> bool:
    """Such an argument is left out, unless it has a row for each step."""
    return name.partition("/")[0] in ("metadata", "meta")


@kernel
def find_rows(episodes: IntRows, blocks: Ints, slots: Ints, out: IntRows) -> None:
    """Fill in a row of ``out`` for each way but ``SLOT``.

    ``episodes`` has each one's first slot, its first row, and whether its last row is its own next.
    """
    for at, slot in enumerate(slots):
        if not 0 <= slot < episodes[-1, 0]:
            raise IndexError("A slot lies outside the data set.")
        episode = blocks[slot >> _BLOCK]
        while episodes[episode + 1, 0] <= slot:
            episode += 1
        step, last = slot - episodes[episode, 0], slot + 1 == episodes[episode + 1, 0]
        out[ROW, at] = row = episodes[episode, 1] + step
        out[NEXT_ROW, at] = row + 1 - last * episodes[episode, 2]
        out[EPISODE, at], out[STEP, at], out[ENDING, at] = episode, step, last * (episode + 1)


class Column:
    """One entry of the records. Its ``example`` is a row in the shape and dtype of a batch's."""

    def __init__(
        self, source: Source, way: int, *, own: bool = False, floats: bool = False
    ) -> None:
        """A column that is not our ``own`` gets a collector's shape where it has one number."""
        self.source, self.way, self._floats = source, way, floats
        self._shape: tuple[int, ...] | None = None
        self.example = self.convert(sources.take(source.value, np.arange(min(1, self.rows))))
        if not own and torch.is_tensor(self.example) and self.example.shape[1:] in ((), (1,)):
            self._shape = (1,) if self.example.is_floating_point() else ()
            self.example = self.convert(self.example)

    @property
    def rows(self) -> int:
        return self.source.value.shape[0]

    def convert(self, values: Any) -> Any:
        """Rows of the source as a tensor, or as an array of objects."""
        if type(values) is np.ndarray:
            if values.dtype.kind not in "biufc":
                return np.fromiter(values.tolist(), object, len(values))
            values = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
        values = values.float() if self._floats and not values.is_floating_point() else values
        return values if self._shape is None else values.reshape(len(values), *self._shape)

    def view(self) -> Array | None:
        """The source, if compiled loops can copy its rows as they are."""
        source, example = self.source.value, self.example
        if not (isinstance(source, np.ndarray) and torch.is_tensor(example)):
            return None
        if not source.flags.c_contiguous or source.dtype != example.numpy().dtype:
            return None  # Such rows are converted as they are read.
        # Numba and torch take no array that is marked read-only, though they only read this one.
        interface = source.__array_interface__ | {"data": (source.ctypes.data, False)}
        unmarked = np.asarray(SimpleNamespace(__array_interface__=interface, owner=source))
        return unmarked.reshape(len(source), *example.shape[1:])


class DataSet:
    """The arguments are those of :func:`from_arrays`, by name."""

    def __init__(self, further: dict[str, Any], **named: Any) -> None:
        arguments = {name: value for name, value in (named | further).items() if value is not None}
        for name, synonyms in boundaries.SYNONYMS.items():
            if name not in arguments and (used := [s for s in synonyms if s in arguments]):
                arguments[name] = arguments.pop(used[0])
        wants_next = arguments.get("next_observations") is not False
        if not wants_next:
            del arguments["next_observations"]
        given, count = _with_one_length(arguments)
        seen, later = given.pop("observations"), given.pop("next_observations", None)
        if later is not None and later.keys() != seen.keys():
            raise KeyError(
                f"observations has the keys {list(seen)}, and next_observations {list(later)}. "
                "Give both the same ones."
            )
        marks = {
            name: given.pop(name)[name]
            for name in (*boundaries.BY_ROW, *boundaries.BY_EPISODE)
            if name in given
        }
        more = {name: given[name][name] for name in given if name in given[name]}
        found = boundaries.read(
            count,
            marks,
            more,
            goes_on=partial(_goes_on, seen, later) if later else None,
            like_ogbench=wants_next and "rewards" not in given,
        )
        self.columns: dict[NestedKey, Column] = {}
        self.derives_next = wants_next and later is None
        last_rows = self._lay_out(found)

        for key, value in seen.items():
            self._put("observations", key, Column(source := Source(value), ROW))
            if wants_next:
                following = Column(Source(later[key]), ROW) if later else Column(source, NEXT_ROW)
                self._put("next_observations", under("next", key), following)
        for name, columns in given.items():
            for key, value in columns.items():
                self._put(name, key, column := Column(Source(value), ROW, floats=name == "rewards"))
                if name != "actions" and (last_rows >= 0).any() and _is_one_number(column.example):
                    rows = Source(sources.SomeRows(value, last_rows))
                    last = Column(rows, ENDING, floats=name == "rewards")
                    self._put(name, under(LAST_ROW, key), last)

    def __len__(self) -> int:
        return self.episodes.item(-1, 0)

    def _lay_out(self, found: boundaries.Boundaries) -> Array:
        """Decide which rows are records, and make the entries that label them.

        Returns, by ``ENDING``, the last row of each episode if that is a step but no record.
        """
        lasts, firsts = found.ends - 1, np.append(0, found.ends)[:-1]
        finished = np.arange(len(lasts)) < len(lasts) - (not found.finished)
        extra, terminal = finished & found.extra_row, finished & found.terminals[lasts]
        dropped = extra | (self.derives_next & ~terminal)
        repeats = self.derives_next & ~dropped
        truncated = finished & (dropped | found.timeouts[lasts] | ~terminal)
        last_rows = np.where(finished & dropped & ~extra, lasts, -1)
        sizes = found.ends - firsts - dropped

        kept = sizes > 0
        ids = np.arange(kept.sum()) if found.ids is None else found.ids[kept]
        starts = np.append(0, (sizes := sizes[kept]).cumsum())
        self.episodes = np.stack(
            [starts, np.append(firsts[kept], 0), np.append(repeats[kept], 0)], 1
        )
        self.blocks = starts.searchsorted(np.arange(0, len(self), 1 << _BLOCK), "right") - 1

        terminated = found.terminals[firsts[kept].repeat(sizes) + counting(sizes)]
        done = terminated.copy()
        done[starts[1:] - 1] = finished[kept]
        steps = np.arange(sizes.max(initial=0) + 1)[:, None]

        def by_ending(flags: Array) -> tuple[Array, int]:
            return np.append(False, flags[kept])[:, None], ENDING

        labels: dict[NestedKey, tuple[Array, int]] = {
            TRAJ_KEY: (ids, EPISODE),
            "step_count": (steps[:-1], STEP),
            ("next", "step_count"): (steps[1:], STEP),
            **dict.fromkeys(ROOT_ENDS, by_ending(np.zeros_like(kept))),
            DONE_KEY: (done[:, None], SLOT),
            TERMINATED: (terminated[:, None], SLOT),
            TRUNCATED: by_ending(truncated),
        }
        if repeats.any():
            labels[REPEATS] = by_ending(repeats)
        for key, (values, way) in labels.items():
            self.columns[key] = Column(Source(values), way, own=True)
        return np.append(-1, last_rows[kept])

    def _put(self, argument: str, key: NestedKey, column: Column) -> None:
        if path(key)[0] in _ADDED_TO_BATCHES:
            raise KeyError(
                f"{argument} gives {key!r}, but a batch has an entry of that name, which would "
                "hide it. Rename it, or leave it out."
            )
        if taken := [other for other in self.columns if overlap(key, other)]:
            raise KeyError(
                f"{argument} gives {key!r}, but the records have {taken[0]!r}. Rename it."
            )
        self.columns[key] = column

    def rows(self, slots: Array) -> list[Array]:
        """For each way, where these records are."""
        found = np.empty((WAYS, len(slots)), np.int64)
        find_rows(self.episodes, self.blocks, slots, found)
        return [slots, *found[1:]]

    def read(self, keys: Iterable[NestedKey], rows: list[Array]) -> Entries:
        """Copies of these entries, each in memory of its own."""
        entries: Entries = {}
        by_source: dict[Source, list[NestedKey]] = {}
        for key in keys:
            by_source.setdefault(self.columns[key].source, []).append(key)
        for source, sharing in by_source.items():
            wanted, values = [rows[self.columns[key].way] for key in sharing], source.value
            if len(wanted) > 1 and not isinstance(values, (np.ndarray, torch.Tensor)):
                # A row that is one step's observation and another's next is read from a file once.
                distinct = np.union1d(*wanted)
                values, wanted = (
                    sources.take(values, distinct),
                    [*map(distinct.searchsorted, wanted)],
                )
            for key, its_rows in zip(sharing, wanted, strict=True):
                entries[key] = self.columns[key].convert(sources.take(values, its_rows))
        return entries

    def checksum(self) -> int:
        """Tells this data set from others, by its episodes, its entries and a few actions."""
        kinds = {key: (c.example.shape[1:], c.example.dtype) for key, c in self.columns.items()}
        actions = [key for key in self.columns if path(key)[0] == "action"]
        probes = self.read(actions, self.rows(np.linspace(0, len(self) - 1, 16).astype(np.int64)))
        text = repr(sorted(map(repr, [*kinds.items(), *(v.tolist() for v in probes.values())])))
        return zlib.crc32(self.episodes.tobytes() + text.encode())


def _is_one_number(example: Any) -> bool:
    return torch.is_tensor(example) and example.numel() == 1 and example.dtype != torch.bool


def _with_one_length(arguments: dict[str, Any]) -> tuple[dict[str, Sources], int]:
    """Each argument's columns by key, and the number of rows that all of them have."""
    if missing := [name for name in ("observations", "actions") if name not in arguments]:
        raise TypeError(f"A data set needs {missing[0]}. This one has {list(arguments)}.")
    given: dict[str, Sources] = {}
    for name, value in arguments.items():
        key: tuple[str, ...] = {"actions": ("action",), "rewards": ("next", "reward")}.get(
            name, (name,)
        )
        if name in ("observations", "next_observations"):
            key = () if sources.is_group(value) else ("observation",)
        elif name in ("rewards", *boundaries.BY_ROW) and sources.is_group(value):
            raise TypeError(f"{name} must be one array. Pass further kinds by name, as cost=...")
        given[name] = sources.leaves(key, value)
    if not given["observations"]:
        raise KeyError("observations is an empty dict. Give it at least one column.")

    lengths = {
        name if len(columns) == 1 else f"{name}[{key!r}]": column.shape[:1]
        for name, columns in given.items()
        for key, column in columns.items()
        if name not in boundaries.BY_EPISODE and not is_description(name)
    }
    if len(distinct := set(map(tuple, lengths.values()))) != 1 or () in distinct:
        found = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in lengths.items())
        raise ValueError(f"Every column needs one row for each step, but {found}.")
    (count,) = distinct.pop()
    for name in [name for name in given if is_description(name)]:
        given[name] = {key: v for key, v in given[name].items() if v.shape[:1] == (count,)}
    return given, int(count)


def _goes_on(seen: Sources, later: Sources, rows: Array) -> bool:
    """Whether most of these rows end where the following row starts."""
    same = np.ones(len(rows), bool)
    for key, column in seen.items():
        ends, starts = sources.take(later[key], rows), sources.take(column, rows + 1)
        same &= (
            as_array(ends).reshape(len(rows), -1) == as_array(starts).reshape(len(rows), -1)
        ).all(1)
    return bool(same.mean() > 0.5)
