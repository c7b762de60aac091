"""A storage's entries as flat columns, read and written by slot."""

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from ..adapter.storages import edits_in_place, fingerprint, has_lazy_stack, leaves
from ..index.arrays import Array
from .disk import SpaceAhead
from .entries import Entries, Groups, in_numpy, is_objects, nest, objects, overlap, path, tensors
from .gather import Gather
from .keys import DONE_KEY, MASK_KEY, ROOT_ENDS, TERMINATED, TRUNCATED, terminated_from
from .values import CPU, as_tensor, upload

WAYS = 6  # to find a record's row, which data/data_set.py lists
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_ON_HOST = torch.empty(0, device=CPU)
FLAGS = ("is_init", *ROOT_ENDS)


def _flagged_groups(flags: list[NestedKey]) -> tuple[list[Any], list[Any]]:
    """The nested groups that have an ``is_init``, and those under "next" that have an end flag."""
    nested = [key for key in flags if isinstance(key, tuple)]
    opening = [key[:-1] for key in nested if key[0] != "next" and key[-1] == "is_init"]
    closing = [key[:-1] for key in nested if key[0] == "next" and key[-1] != "is_init"]
    return opening, [group for group in dict.fromkeys(closing) if len(group) > 1]


def keeps_values(cast: torch.Tensor, value: torch.Tensor) -> bool:
    """A float may be rounded, but not to infinity. An integer must stay the same integer."""
    if value.is_complex() and not cast.is_complex():
        return False
    if all(x.is_floating_point() or x.is_complex() for x in (cast, value)):
        return torch.equal(cast.isfinite(), value.isfinite())
    if not torch.equal(cast.real.to(value.dtype), value):
        return False
    # Casting back hides a change of sign, as from int8 -1 to uint8 255.
    signed = [x.real for x in (cast, value) if x.dtype.is_signed]
    return len(signed) != 1 or not (signed[0] < 0).any()


def _viewable(leaf: torch.Tensor) -> bool:
    return in_numpy(leaf) and leaf.is_contiguous() and not leaf.requires_grad


class Columns:
    """Slot ``t * width + e`` is environment ``e`` at time ``t``; a 1-D storage has width 1.

    Where it can, this works on NumPy views, which cost less per call than torch does. The views
    dangle once a tensor's memory moves, so check :func:`fingerprint` before each use.
    """

    chained: Container[NestedKey] = ()
    """Keys whose next entry is the following step's by construction, so that none need be read."""

    find_rows: Callable[[Array, Array], None]
    """Only where a source's way is not 0: fills in each way's rows for some slots."""

    def __init__(self, contents: TensorDictBase, ndim: int) -> None:
        if not isinstance(contents, TensorDictBase) or contents.ndim != ndim:
            raise TypeError(
                f"The storage has ndim={ndim}, so it must hold a TensorDict with {ndim} batch "
                f"dimension(s), not a {type(contents).__name__} of shape "
                f"{list(getattr(contents, 'shape', []))}. Flatten the data or change ndim."
            )
        self.contents, self.ndim = contents, ndim
        self.fingerprint = fingerprint(contents)
        self.capacity = contents.batch_size.numel()
        self.width = contents.shape[1] if ndim == 2 else 1
        self.groups: Groups = {}
        self.leaves = leaves(contents, self.groups)
        self.keys = [key for key in self.leaves if key != "index"]  # Samples carry their own.
        self.tensors = {k: v for k, v in self.leaves.items() if isinstance(v, torch.Tensor)}
        self.device = next(iter(self.tensors.values())).device
        self.on_host = all(leaf.is_cpu for leaf in self.tensors.values())
        self.record_bytes = sum(v.nbytes for v in self.tensors.values()) // self.capacity
        self.shapes = {key: tuple(leaf.shape[ndim:]) for key, leaf in self.tensors.items()}
        self.views = {
            key: leaf.numpy().reshape(self.capacity, *self.shapes[key])
            for key, leaf in self.tensors.items()
            if _viewable(leaf)
        }
        # For compiled loops: an array, and the way to a record's row in it. Way 0 is its slot.
        self.sources = {key: (view, 0) for key, view in self.views.items()}
        self.flags = [key for key in self.tensors if path(key)[-1] in FLAGS]
        self.flagged_groups = _flagged_groups(self.flags)
        self._stacked = has_lazy_stack(contents)
        self.in_place = {} if self._stacked else self.views  # These are written through NumPy.
        self._rows = {key: (view.dtype, view.shape[1:]) for key, view in self.views.items()}
        # Arrays become tensors here, and nowhere else in a sample.
        self.upload = (
            torch.from_numpy if self.device == CPU else partial(upload, device=self.device)
        )
        self.space = SpaceAhead(self.tensors.values(), self.capacity)
        self._gathers: dict[tuple[NestedKey, ...], Gather] = {}
        self.join_keys: tuple[list[NestedKey], int] | None = None  # cached by chaining.py

    def coordinates(self, slots: Array, device: torch.device) -> tuple[torch.Tensor, ...]:
        parts = (slots // self.width, slots % self.width) if self.ndim == 2 else (slots,)
        return tuple(upload(part, device) for part in parts)

    def require(self, keys: Iterable[NestedKey]) -> None:
        if missing := [key for key in keys if key not in self.leaves]:
            raise KeyError(f"The records have no {missing[0]!r}. Their keys are {self.keys}.")

    def rows(self, key: NestedKey, slots: Array) -> Array:
        """Where these records are in the array that ``sources`` has for this key."""
        if not (way := self.sources[key][1]):
            return slots
        self.find_rows(slots.ravel(), found := np.empty((WAYS, slots.size), np.int64))
        return found[way].reshape(slots.shape)

    def gather(self, keys: Iterable[NestedKey], slots: Any) -> Entries:
        """These entries of these records. ``slots`` is a tensor only if nothing is on the host."""
        keys = tuple(keys)
        if (copy := self._gathers.get(keys)) is None:
            self.require(keys)
            copy = self._gathers[keys] = Gather({k: self.views[k] for k in keys if k in self.views})
        entries: Entries = copy(slots) if copy.views else {}
        where: dict[torch.device, tuple[torch.Tensor, ...]] = {}
        for key in keys if len(entries) < len(keys) else ():
            if (leaf := self.tensors.get(key)) is None:
                at = self.coordinates(slots.reshape(-1), CPU)
                entries[key] = objects(self.contents.get(key)[at], 1).reshape(slots.shape)
            elif key not in entries:
                if leaf.device not in where:
                    where[leaf.device] = self.coordinates(slots, leaf.device)
                entries[key] = leaf[where[leaf.device]]
        return entries

    def edits(self, keys: Iterable[NestedKey]) -> int:
        """How often torch has written to these columns in this process, :meth:`write` aside."""
        return sum(edits_in_place(self.tensors[key]) for key in keys if key in self.tensors)

    def conform(
        self, entries: Entries, optional: Container[NestedKey] | None, *, grow: bool
    ) -> Entries:
        """The entries in the stored shapes and dtypes, or an error. New ones need :meth:`add`.

        Those that are ``optional`` are filled in. With ``None``, any may be left out.
        """
        rows = {key: (value.dtype, value.shape[1:]) for key, value in entries.items()}
        if len(rows) == len(self.leaves) and rows == self._rows:
            return entries
        fitted = {}
        for key, value in entries.items():
            if key in self.leaves:
                fitted[key] = self.fit(key, value)
            elif grow and not self.contents.is_locked:
                fitted[key] = value
            elif key != MASK_KEY:  # Every record that is stored is real.
                raise KeyError(
                    f"The records have no {key!r}, and a shared or memory-mapped storage cannot "
                    "gain a key. Include it from the first write, or exclude it from this one."
                )
        if optional is not None and (missing := [k for k in self.leaves if k not in fitted]):
            if required := [key for key in missing if key not in optional]:
                raise KeyError(
                    f"The write lacks {required}, which the storage holds. Write the same keys "
                    f"each time; this write has {list(entries)}."
                )
            count = len(next(iter(entries.values())))
            for key in missing:
                fitted[key] = self.tensors[key].new_full(
                    (count, *self.shapes[key]), key == MASK_KEY
                )
        return fitted

    def add(self, entries: Entries, groups: Groups) -> None:
        """Make columns for the entries that have none. If one cannot be made, none is."""
        shape, made = tuple(self.contents.batch_size), {}
        with torch.inference_mode(False):
            for key in [key for key in entries if key not in self.leaves]:
                for other in self.leaves:
                    if overlap(key, other):
                        raise KeyError(f"{key!r} cannot be stored beside {other!r}. Rename it.")
                made[key] = self._blank(key, entries[key], shape)
            groups = groups | self.groups
            self.contents.update(nest(made, shape, groups, self.contents.device))

    def _blank(self, key: NestedKey, value: Any, shape: tuple[int, ...]) -> Any:
        """What the earlier records hold under a new key."""
        if is_objects(value):
            return np.full(shape, None)
        value = as_tensor(value)
        column = torch.zeros(shape + value.shape[1:], dtype=value.dtype, device=self.device)
        if key == MASK_KEY:
            column.fill_(1)
        elif key == TERMINATED and DONE_KEY in self.leaves:
            ended = terminated_from(self.tensors[DONE_KEY], self.tensors.get(TRUNCATED))
            column.copy_(ended.reshape(column.shape))
        return column

    def fit(self, key: NestedKey, value: Any) -> Any:
        if self._rows.get(key) == (value.dtype, value.shape[1:]):
            return value
        leaf = self.tensors.get(key)
        if (leaf is None) != is_objects(value):
            raise TypeError(f"{key!r} is a tensor in some writes and not in others. Keep to one.")
        if leaf is None:
            return value
        value, shape = as_tensor(value), self.shapes[key]
        if value.shape[1:] != shape:
            if [n for n in value.shape[1:] if n != 1] != [n for n in shape if n != 1]:
                raise ValueError(
                    f"{key!r} has shape {list(value.shape[1:])} per record, but the storage holds "
                    f"{list(shape)}. Write the same shapes each time."
                )
            value = value.reshape(len(value), *shape)
        value = self.cast(key, value)
        return value.cpu() if leaf.is_cpu else value

    def cast(self, key: NestedKey, value: torch.Tensor) -> torch.Tensor:
        """The values in the stored dtype, or an error if that would make other numbers of them."""
        if value.dtype == (dtype := self.tensors[key].dtype):
            return value
        if not keeps_values(cast := value.to(dtype), value):
            raise ValueError(
                f"{key!r} is stored as {dtype}, which cannot hold these {value.dtype} values. Use "
                "the wider dtype from the first write on."
            )
        return cast

    def beside(self, entries: Entries) -> Entries:
        """Entries that fit, each on the device of its column."""
        if self.on_host:
            return entries
        moved = {
            key: as_tensor(value).to(leaf.device)
            for key, value in entries.items()
            if not (leaf := self.tensors.get(key, _ON_HOST)).is_cpu
        }
        return entries | moved

    def write(self, entries: Entries, slots: Array, span: slice | None = None) -> None:
        """Store conforming entries. ``span`` names the same slots, if they are one range."""
        where = span or slots
        for key, value in entries.items():
            if (view := self.in_place.get(key)) is not None:
                view[where] = value if type(value) is np.ndarray else value.numpy()
            elif (leaf := self.tensors.get(key)) is not None and not self._stacked:
                kind = _SIGNED.get(leaf.dtype, leaf.dtype)  # Torch cannot scatter the unsigned.
                with torch.inference_mode():  # Any tensor can be written to in this mode.
                    at = self.coordinates(slots, leaf.device)
                    # Torch does not count a write through .data, so edits() does not either.
                    leaf.data.view(kind)[at] = value.view(kind)
            else:
                at = self.coordinates(slots, CPU)
                self.contents[at] = nest(tensors({key: value}), slots.shape, self.groups, None)
