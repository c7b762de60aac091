"""The records of one write, and all that can be refused of them before they are labelled."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import LazyMemmapStorage

from ..adapter import storages
from ..index.arrays import Array
from ..index.labels import Labels, RawLabels
from ..index.state import UNCOUNTED
from . import chaining, fingerprints, joins
from .entries import Entries, flatten, is_objects, nest, tensors, under
from .frames import FrameStack
from .gather import ask_for_huge_pages
from .keys import MASK_KEY, ROOT_ENDS, STEP_COUNTS, is_of_last_row, source_number
from .records import Records
from .values import as_priorities, magnitudes, upload


class Incoming:
    """A write, flattened. Its ``rows`` of equal length are taken to be environments."""

    def __init__(
        self,
        records: Records,
        data: TensorDictBase,
        rows: int,
        source: Any,
        priority_key: NestedKey,
    ) -> None:
        records.check_writable()
        self.records, self.rows, self.priority_key = records, rows, priority_key
        self._uncounted: list[NestedKey] = []
        self.entries, self.groups = flatten(data)
        self.entries.pop("index", None)
        self.next_frames: Entries = {}  # with store_next=False
        self.source, self._source_name = source_number(source), source
        steps = data.batch_size.numel() // rows
        self.envs = np.arange(rows).repeat(steps) if steps > 1 else np.arange(rows)
        keys, storage, shared = records.keys, records.storage, records.many_writers
        if source is not None and keys.source is not None:
            raise ValueError("This buffer has a source_key, so do not pass source= as well.")
        if shared and keys.traj is None and keys.source is None and source is None:
            raise ValueError(
                "With traj_key=None, rows from different processes cannot be told apart. Pass "
                "source=, name a source_key, or keep the trajectory ids."
            )
        if shared or (storage.ndim == 2 and isinstance(storage, LazyMemmapStorage)):
            if objects := [key for key, value in self.entries.items() if is_objects(value)]:
                raise TypeError(
                    f"A shared or 2-D memmap storage cannot keep the non-tensor entries {objects}. "
                    "Encode them as tensors, or exclude them with an inverse transform."
                )

    def drop_padding(self) -> None:
        if (real := self.records.keys.real(self.entries)) is None:
            return
        if self.records.storage.ndim == 2:
            raise ValueError(
                "The write holds a collector's padding (mask false or id -1), which a 2-D storage "
                "cannot leave out. Use a storage with ndim=1, or split_trajs=False."
            )
        kept = self.select(real.nonzero()[0])
        self.entries, self.envs = kept.entries, kept.envs

    def label(self, raw: RawLabels, *, appending: bool) -> tuple[joins.Checked, dict[int, int]]:
        """Its labels; and where rows stand for ids, its number of rows by its source."""
        records, rows, refusal = self.records, {}, None
        if appending and records.keys.traj is None and records.keys.env is None:
            if (source := raw.source.item(0)) == raw.source.item(-1):
                rows = {source: self.rows}
                refusal = self._for_other_rows(source)
        keys, read = self._candidates(), partial(fingerprints.of_entries, self._with_next_frames())
        return joins.label(records, raw, keys, read, unless_chained=refusal), rows

    def _with_next_frames(self) -> Entries:
        return self.entries | {under("next", k): value for k, value in self.next_frames.items()}

    def _candidates(self) -> list[NestedKey]:
        """The entries that may show a break."""
        if self.records.allocated:
            return chaining.candidates(self.records)
        entries = self._with_next_frames()
        shapes = {key: value.shape[1:] for key, value in entries.items() if not is_objects(value)}
        keys = fingerprints.candidates(self.records.keys, shapes)
        chaining.review(self.records, keys)  # There is no record yet, so this only notes the keys.
        return keys

    def _for_other_rows(self, source: int) -> ValueError | None:
        if (before := self.records.rows.get(source, self.rows)) == self.rows:
            return None
        name = self._source_name if self.records.keys.source is None else source
        return ValueError(
            f"This write (source={name!r}) has {self.rows} rows, and the one before it had "
            f"{before}. With traj_key=None a row is an environment, and no observation shows which "
            "is which. Name an env_key, or give each writer its own source=."
        )

    def select(self, which: Array) -> "Incoming":
        """Only these of its records."""
        part = copy.copy(self)
        part.entries, part.next_frames = (
            {
                key: value[which if type(value) is np.ndarray else upload(which, value.device)]
                for key, value in entries.items()
            }
            for entries in (self.entries, self.next_frames)
        )
        part.envs = self.envs[which]
        return part

    def priorities(self, reduction: str = "max") -> Array | None:
        """Those that the records were written with."""
        if self.priority_key not in self.entries:
            return None
        return as_priorities(magnitudes(self.entries[self.priority_key], len(self.envs), reduction))

    def has_observations_of(self, slots: Array) -> Array:
        """Which records have the observations and next observations that their slots hold now."""
        keys, entries = fingerprints.surest(self._candidates()), self._with_next_frames()
        if not keys or not entries.keys() >= {*keys, *(under("next", key) for key in keys)}:
            return np.zeros(len(slots), bool)
        stored = fingerprints.of_slots(self.records, slots, keys)
        return (fingerprints.of_entries(entries, keys) == stored).all(0)

    def check(self, *, appending: bool) -> None:
        """Reduce the entries to what is stored, in the storage's shapes and dtypes."""
        records = self.records
        if records.index.prioritized and self.priority_key in self.entries:
            if not (records.allocated and self.priority_key in records.columns.leaves):
                del self.entries[self.priority_key]
        if records.frames:
            self.entries = tensors(self.entries)
            self._strip_frames(records.frames)
        for key in records.boundary_frames.keys if records.boundary_frames else ():
            root, following = self.entries[key], self.entries.pop(under("next", key))
            self.next_frames[key] = following
            alike = (root.shape, root.dtype) == (following.shape, following.dtype)
            if not (alike or records.allocated):
                raise ValueError(
                    'store_next=False needs frames of one shape and dtype, "next" included.'
                )
        if records.allocated or len(records.index):
            if appending and records.keys.step is ... and STEP_COUNTS[0] not in self.entries:
                lacking = records.columns.tensors.keys() - self.entries.keys()
                self._uncounted = [key for key in STEP_COUNTS if key in lacking]
            self.conform(complete=appending)

    def _strip_frames(self, frames: FrameStack) -> None:
        frames._strip(self.entries, self._starts)

    def _starts(self) -> Array:
        """The records that are known to be a step 0 before they are labelled."""
        raw = self.records.keys.raw(self.entries, self.envs, self.envs)
        if len(raw.is_init) or len(raw.step):
            return np.flatnonzero(raw.is_init if len(raw.is_init) else raw.step == 0)
        return np.arange(0 if len(self.records.index) or self.records.index.writes else 1)

    def count_steps(self, labels: Labels, slots: Array) -> None:
        """Give the step numbers that the index has found to a write that has none of its own."""
        if not self._uncounted:
            return
        self.records.index.state.counters[UNCOUNTED] = True
        steps = np.empty(len(slots), np.int64)
        numbers = labels.step + labels.pieces["offset"].repeat(labels.pieces["size"])
        steps[np.argsort(slots)] = numbers[np.argsort(labels.slot)]
        for key in self._uncounted:
            self.entries[key] = self.records.columns.fit(key, steps + (key != STEP_COUNTS[0]))

    def _check_new_keys(self) -> None:
        labelling = self.records.keys.used(self.entries).values()
        if late := [key for key in labelling if key not in self.records.columns.leaves]:
            raise KeyError(
                f"Earlier writes lacked {late}. Include it from the first write, or never."
            )
        columns = self.records.columns
        twins = [under("next", key) for key in fingerprints.observations(columns.shapes)]
        if late := [key for key in twins if key in self.entries and key not in columns.leaves]:
            raise KeyError(
                f"The stored records have no {late}, and zeros would pass for their next "
                "observations. Include it from the first write, or exclude it from this one."
            )

    def conform(self, *, complete: bool) -> None:
        """Fit the entries to their columns. ``complete`` records must have all stored keys."""
        records, columns = self.records, self.records.columns
        if not self.entries.keys() <= columns.leaves.keys():
            self._check_new_keys()
        optional = ["index", MASK_KEY, self.priority_key, *ROOT_ENDS, *self._uncounted]
        optional += filter(is_of_last_row, columns.leaves)
        grow = not records.many_writers
        self.entries = columns.conform(self.entries, optional if complete else None, grow=grow)
        self.next_frames = {key: columns.fit(key, value) for key, value in self.next_frames.items()}

    def make_room(self) -> None:
        """Allocate the storage, or the columns that it lacks."""
        records = self.records
        if not records.allocated:
            self._allocate()
        if not self.entries.keys() <= records.columns.leaves.keys():
            records.attach()  # An earlier try may have added some.
            records.columns.add(self.entries, self.groups)
            records.attach()
            self.entries = {k: records.columns.fit(k, value) for k, value in self.entries.items()}
        self.entries = records.columns.beside(self.entries)
        self.next_frames = records.columns.beside(self.next_frames)

    def _allocate(self) -> None:
        storage, entries = self.records.storage, tensors(self.entries)
        width = self.rows if storage.ndim == 2 else 1
        firsts = {k: v[[0] * width].contiguous() for k, v in entries.items() if torch.is_tensor(v)}
        device = next(value.device for value in firsts.values())
        example = nest(firsts, (width,), self.groups, None).to(device)
        for key in entries.keys() - firsts.keys():
            example.set_non_tensor(key, entries[key][0])
        if storages.contents(storage) is None:
            storages.allocate(storage, example if storage.ndim == 2 else example[0])
        self.records.attach()
        ask_for_huge_pages(self.records.columns.views.values())
        self.conform(complete=True)
