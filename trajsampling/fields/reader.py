"""Reading records as a batch shows them: stored entries, and frames as stacks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, unravel_key

from ..index.arrays import Array, check_size
from ..index.steps import Steps
from ..store.entries import Entries, named, path
from ..store.keys import MASK_KEY, is_of_last_row, require_single_steps
from ..store.records import Records
from ..store.stacks import Stacks
from ..store.values import upload
from ..units.eligible import EligibleAnchors


class Reader:
    """What a field reads records through. ``read(steps, key)`` gives one entry of each.

    The result is a new tensor whose shape starts with that of ``steps``, with frames stacked.
    Non-tensor data comes as a NumPy array of objects.
    """

    keys: list[NestedKey]
    """The entries that a record has."""

    batch_keys: list[NestedKey]
    """Those of :attr:`keys` that the batch holds: all, unless the buffer was given ``keys=``."""

    done_key: NestedKey | None
    """The buffer's ``done_key``."""

    anchors: EligibleAnchors
    """The unit's eligible anchors, for a field that draws some of its own."""

    def __init__(
        self, records: Records, anchors: EligibleAnchors, wanted: Sequence[NestedKey] | None
    ) -> None:
        self._records, self._columns, self.anchors = records, records.columns, anchors
        anchors._read, self.done_key = self, records.keys.done
        self._stacks = Stacks(records) if records.frames else None
        self.keys = list(dict.fromkeys([*self._columns.keys, *getattr(self._stacks, "keys", ())]))
        self._record_bytes = self._columns.record_bytes * getattr(records.frames, "N", 1)
        self.batch_keys = [key for key in self.keys if not is_of_last_row(key)]
        if wanted is not None:
            kept = {*named(wanted, self.keys), *self._columns.flags, records.keys.done, MASK_KEY}
            self.batch_keys = [key for key in self.keys if key in kept]
        if any(self.history(key) for key in self.keys if key[0] == "next"):
            require_single_steps(records.frames, self.keys)

    def __call__(self, steps: Steps, key: NestedKey) -> Any:
        (value,) = self.entries(steps, [key]).values()
        return value

    def entries(self, steps: Steps, keys: Iterable[NestedKey]) -> Entries:
        """Several entries at once, by key."""
        if not isinstance(steps, Steps):
            raise TypeError(f"read takes Steps, not a {type(steps).__name__}. A plan has .steps.")
        keys, leaves = [unravel_key(key) for key in keys], self._columns.tensors
        size = sum(leaves[key].nbytes for key in keys if key in leaves) // self._columns.capacity
        check_size(steps.slot.size, size)
        return self._gather(steps, keys)

    def terminated(self, steps: Steps) -> Array:
        """A NumPy array of which records are ``terminated``.

        Where the data has no such flag, it is ``done`` and not ``truncated``. For a storage on a
        device, the host keeps a copy. The call waits for the device only to renew that copy: after
        a load, an edit, or a write by another buffer.
        """
        return self._records.terminals.at(steps._index(), self._columns, steps.slot)

    def edits(self, keys: Iterable[NestedKey]) -> int | None:
        """A number that changes with each ``rb[key][slots] = values`` on one of these entries.

        :meth:`EligibleAnchors.follow` does not see such an edit, so a field that keeps values
        between samples must ask. Only torch's edits in this process count. The result is ``None``
        for tensors that were made in inference mode, whose edits torch does not count.
        """
        keys, stored = [unravel_key(key) for key in keys], self._columns.tensors
        if any(stored[key].is_inference() for key in keys if key in stored):
            return None
        return self._columns.edits(keys)

    def history(self, key: NestedKey) -> int:
        """How many earlier steps must be stored to read this entry: for a stack, ``N - 1``."""
        stacks, key = self._stacks, unravel_key(key)
        return stacks.frames.N - 1 if stacks and key in stacks.keys else 0

    def group_shape(self, key: NestedKey) -> tuple[int, ...]:
        """The batch dimensions that the entry's group has of its own, such as its agents."""
        return self._columns.groups.get(path(unravel_key(key))[:-1], ())

    def upload(self, array: Array, key: NestedKey | None = None) -> torch.Tensor:
        """An array as a tensor beside this entry.

        The copy does not wait for a CUDA device. On Apple's MPS, float64 becomes float32.
        """
        columns = self._columns
        beside = columns if columns.on_host else columns.tensors.get(key, columns)
        return upload(np.asarray(array), beside.device)

    def _gather(self, steps: Steps, keys: list[NestedKey]) -> Entries:
        steps._index()
        if self._stacks is None:
            return self._columns.gather(keys, steps.slot)
        made = self._stacks.keys
        entries = self._columns.gather([key for key in keys if key not in made], steps.slot)
        wanted = [key for key in keys if key in made]
        return entries | self._stacks.gather(wanted, steps) if wanted else entries
