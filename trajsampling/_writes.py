"""Writes to a buffer. Everything that can be refused is checked before anything changes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import LazyMemmapStorage

from . import _torchrl
from ._arrays import Array, changes
from ._columns import Entries, flatten, is_objects, nest, tensors, under
from ._keys import MASK_KEY, source_number
from ._priorities import magnitudes
from ._records import Records
from ._values import upload


class Write:
    """The records of one call, flattened. ``rows`` of equal length are taken to be environments."""

    def __init__(
        self,
        records: Records,
        data: TensorDictBase,
        rows: int,
        source: Any,
        priority_key: NestedKey,
    ) -> None:
        self.records, self.rows, self.priority_key = records, rows, priority_key
        self.entries, self.groups = flatten(data)
        self.entries.pop("index", None)
        self.source = source_number(source)
        keys = records.keys
        if source is not None and keys.source is not None:
            raise ValueError("This buffer has a source_key, so do not pass source= as well.")
        if records.shared and keys.traj is None and keys.source is None and source is None:
            raise ValueError(
                "With traj_key=None, rows from different processes cannot be told apart. Pass "
                "source=, name a source_key, or keep the trajectory ids."
            )
        mapped_2d = records.storage.ndim == 2 and isinstance(records.storage, LazyMemmapStorage)
        if records.shared or mapped_2d:
            if objects := [key for key, value in self.entries.items() if is_objects(value)]:
                raise TypeError(
                    f"A shared or 2-D memmap storage cannot keep the non-tensor entries {objects}. "
                    "Encode them as tensors, or exclude them with an inverse transform."
                )
        self.lanes = np.arange(rows).repeat(data.batch_size.numel() // rows)

    def append(self, *, use_priority: bool) -> tuple[Array, int, int]:
        """Write at the ring's head. Returns the slots, the new head, and how far it moved."""
        records, storage = self.records, self.records.storage
        self._drop_padding()
        count, width = len(self.lanes), self.rows if storage.ndim == 2 else 1
        if not count:
            return self.lanes, 0, 0
        if not records.allocated:
            records.resize(-(-storage.max_size // width) * width)
        elif width != records.columns.width:
            raise ValueError(
                f"The storage holds {records.columns.width} environments, but the write has "
                f"{width}. Write [environments, time] batches, or use a storage with ndim=1."
            )
        capacity, size = records.layout.capacity, len(records.layout)
        if count > capacity:
            raise ValueError(
                f"A write of {count:,} records is larger than the storage, which holds "
                f"{capacity:,}. Enlarge the storage or split the write."
            )
        length, steps, head = capacity // width, count // width, size // width
        if size == capacity:
            newest = _torchrl.newest_row(storage)
            head = 0 if newest is None else (newest + 1) % length
        slots = np.arange(head, head + steps)
        if head + steps > length:
            slots %= length
        if width > 1:
            slots = (slots * width + np.arange(width)[:, None]).reshape(-1)
        self.slots = slots
        ascending = head + steps <= length and 1 in (width, steps)
        self._store(slots, width, use_priority, replacing=False, ascending=ascending)
        head = (head + steps) % length
        _torchrl.note_write(storage, len(records.layout), (head - 1) % length)
        records.accept()
        return slots.reshape(width, -1).T.reshape(-1), head, steps

    def replace(self, slots: Array) -> bool:
        """Write over these slots. Returns false if it only updated columns that label nothing."""
        records, columns = self.records, self.records.columns
        if len(slots) != len(self.lanes) or not changes(np.sort(slots)).all():
            raise ValueError(
                f"The index names {len(slots)} slots for {len(self.lanes)} records. Give each "
                "record a slot of its own."
            )
        labelling = records.keys.used(columns.leaves).values()
        whole = any(key in self.entries for key in labelling)
        if whole:
            records.keys.require(self.entries)
            if records.keys.real(self.entries) is not None:
                raise ValueError("A collector's padding cannot replace a record. Leave it out.")
            self.lanes = -1 - self.lanes  # These rows continue no environment.
            self._store(slots, columns.width, True, replacing=True, ascending=False)
        else:
            guard_frames(records, list(self.entries))
            columns.read(list(self.entries), slots[:1])
            fitted = {key: columns.fit(key, value) for key, value in self.entries.items()}
            columns.write(fitted, slots, ascending=False)
        _torchrl.note_write(records.storage, len(records.layout), None)
        records.accept()
        return whole

    def _drop_padding(self) -> None:
        real = self.records.keys.real(self.entries)
        if real is None:
            return
        if self.records.storage.ndim == 2:
            raise ValueError(
                "The write holds a collector's padding (mask false or id -1), which a 2-D storage "
                "cannot leave out. Use a storage with ndim=1, or split_trajs=False."
            )
        kept = real.nonzero()[0]
        self.lanes = self.lanes[kept]
        for key, value in self.entries.items():
            self.entries[key] = value[
                kept if type(value) is np.ndarray else upload(kept, value.device)
            ]

    def _store(
        self, slots: Array, width: int, use_priority: bool, *, replacing: bool, ascending: bool
    ) -> None:
        records, layout, entries = self.records, self.records.layout, self.entries
        facts = records.keys.facts(entries, slots, self.lanes, self.source)
        # The data may be a view of the very slots that are about to change.
        step = None if facts.step is None else facts.step.copy()
        facts, priority = facts._replace(step=step, done=facts.done.copy()), None
        if records.priorities and self.priority_key in entries:
            errors = entries.pop(self.priority_key)
            priority = magnitudes(errors, len(slots)) if use_priority else None
        if records.frames:
            entries = tensors(entries)
            records.frames._strip(entries)
        nexts = (
            {k: entries.pop(under("next", k)) for k in records.spares.keys}
            if records.spares
            else {}
        )
        if records.allocated:
            entries = self._conform(entries)
            nexts = {key: records.columns.fit(key, value) for key, value in nexts.items()}
        elif len(layout):
            records.columns  # noqa: B018  (raises: another process holds the only copy)
        elif any(
            (v.shape, v.dtype) != (entries[k].shape, entries[k].dtype) for k, v in nexts.items()
        ):
            raise ValueError(
                'store_next=False needs frames of one shape and dtype, "next" included.'
            )

        same = None
        if replacing and records.keys.traj is not None:
            same = records.unchanged(facts)
        fresh = facts if same is None else facts.select(~same)
        labels = layout.plan(fresh, records.keys.reuse) if len(fresh.slot) else None
        if not records.allocated:
            self._allocate(entries, width)
            entries = self._conform(entries)
            nexts = {key: records.columns.fit(key, value) for key, value in nexts.items()}

        if records.spares:
            records.spares.before_write(layout, records.columns, slots)
        records.columns.write(entries, slots, ascending=ascending)
        if same is not None:
            layout.amend(slots[same], facts.done[same])
            layout.generation[slots[same]] += 1
        if labels:
            layout.commit(labels)
        if records.priorities:
            records.priorities.set(slots, priority)
        if records.spares:
            records.spares.after_write(layout, records.columns, slots, nexts)

    def _conform(self, entries: Entries) -> Entries:
        records, columns = self.records, self.records.columns
        if late := [k for k in records.keys.used(entries).values() if k not in columns.leaves]:
            raise KeyError(
                f"Earlier writes lacked {late}. Include it from the first write, or never."
            )
        columns.groups.update({k: v for k, v in self.groups.items() if k not in columns.groups})
        return columns.conform(
            entries, {"index", MASK_KEY, self.priority_key}, grow=not records.shared
        )

    def _allocate(self, entries: Entries, width: int) -> None:
        records, entries = self.records, tensors(entries)
        firsts = {k: v[[0] * width].contiguous() for k, v in entries.items() if torch.is_tensor(v)}
        device = next(value.device for value in firsts.values())
        example = nest(firsts, (width,), self.groups, None).to(device)
        for key in entries.keys() - firsts.keys():
            example.set_non_tensor(key, entries[key][0])
        _torchrl.allocate(records.storage, example if records.storage.ndim == 2 else example[0])
        if records.shared:
            _torchrl.share_storage(records.storage)
        records.attach()


def guard_frames(records: Records, keys: list[NestedKey]) -> None:
    """Refuse an edit in place of frames that also serve as their previous step's next frame."""
    if records.spares and (edited := [key for key in keys if key in records.spares.keys]):
        raise ValueError(
            f"With store_next=False, {edited} cannot be changed on its own. Assign whole records."
        )


def addressed(records: Records, index: Any) -> Array:
    """The slots that ``rb[index]`` means. A 2-D buffer is indexed ``[environment, time]``."""
    size = len(records.layout)
    if not size:
        raise IndexError("The buffer is empty, so there is no record to replace. Use extend().")
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(p.numpy(force=True) if isinstance(p, torch.Tensor) else p for p in parts)
    if records.storage.ndim == 2:
        width = records.columns.width
        env, time = np.broadcast_arrays(np.arange(width)[:, None], np.arange(size // width))
        return np.asarray(time[parts] * width + env[parts])
    which = np.asarray(parts[0])
    if len(parts) > 1 or which.dtype.kind not in "iu":
        return np.asarray(np.arange(size)[parts])
    if ((which < -size) | (which >= size)).any():
        raise IndexError(f"The buffer holds {size} records, so an index must be below that.")
    return np.asarray(which.astype(np.int64) % size)
