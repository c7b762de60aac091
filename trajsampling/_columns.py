"""A storage's entries as flat columns, read and written by slot."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from tensordict import (
    NestedKey,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
)

from . import _torchrl
from ._arrays import Array
from ._values import CPU, as_tensor, upload

Entries = dict[NestedKey, Any]
"""Leaves by full key: tensors, NumPy arrays, or object arrays for non-tensor data.

On the CPU, a write's entries become arrays at once and a batch's stay arrays until :func:`nest`:
with cold caches, a torch call costs several times a NumPy one.
"""

Groups = dict[tuple[str, ...], tuple[int, ...]]
"""The batch dimensions that nested TensorDicts have beyond their root's (agents, say)."""

_NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhHiIqLefd"}


def path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def under(prefix: str, key: NestedKey) -> NestedKey:
    return (prefix, *path(key))


def leaves(
    data: TensorDictBase, groups: Groups, prefix: tuple[str, ...] = (), ndim: int = -1
) -> Entries:
    found: Entries = {}
    ndim = ndim if prefix else len(data.batch_size)
    for name, value in _torchrl.children(data):
        if isinstance(value, torch.Tensor) or (
            type(value) is not TensorDict and is_non_tensor(value)
        ):
            found[(*prefix, name) if prefix else name] = value
        else:
            if len(value.batch_size) > ndim:
                groups[(*prefix, name)] = tuple(value.batch_size[ndim:])
            found.update(leaves(value, groups, (*prefix, name), ndim))
    return found


def _objects(value: Any, ndim: int) -> Array:
    """Non-tensor data as an object array, with its first ``ndim`` dimensions made one."""
    items = [value.tolist()]
    for _ in range(ndim):
        items = [item for row in items for item in row]
    return np.fromiter(items, object, len(items))


def _non_tensor(objects: Array) -> NonTensorStack:
    return NonTensorStack(*map(_non_tensor if objects.ndim > 1 else NonTensorData, objects))


def flatten(data: TensorDictBase) -> tuple[Entries, Groups]:
    """The leaves of a write, with one record per row."""
    groups: Groups = {}
    entries, ndim, count = leaves(data, groups), len(data.batch_size), data.batch_size.numel()
    for key, value in entries.items():
        if not isinstance(value, torch.Tensor):
            entries[key] = _objects(value, ndim)
            continue
        value = value.detach() if value.requires_grad else value
        if _in_numpy(value):
            value = value.numpy()
        entries[key] = value.reshape(count, *value.shape[ndim:])
    return entries, groups


def nest(
    entries: Entries, shape: tuple[int, ...], groups: Groups, device: Any, timed: bool = False
) -> TensorDict:
    """The TensorDict that has these leaves."""
    levels: dict[tuple[str, ...], dict[str, Any]] = {(): {}}
    for key, value in entries.items():
        if type(value) is np.ndarray:
            if value.dtype.hasobject:
                value = _non_tensor(value)
            else:
                value = torch.from_numpy(value)
        if type(key) is str:
            levels[()][key] = value
        elif key[:-1] in levels:
            levels[key[:-1]][key[-1]] = value
        else:
            for depth in range(1, len(key)):
                level = levels.setdefault(key[:depth], {})
            level[key[-1]] = value
    for prefix in reversed(levels):  # Children come after their parents.
        size = torch.Size(shape + groups.get(prefix, ()))
        names = [None, "time", *[None] * (len(size) - 2)] if timed else None
        data = _torchrl.assemble(levels[prefix], size, device, names)
        if prefix:
            levels[prefix[:-1]][prefix[-1]] = data
    return data


def is_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.hasobject


def tensors(entries: Entries) -> Entries:
    return {k: v if is_objects(v) else as_tensor(v) for k, v in entries.items()}


def fingerprint(contents: TensorDictBase) -> list[int]:
    """Changes when a leaf is added, replaced, or moved to shared memory."""
    marks = []
    for _, value in _torchrl.children(contents):
        if isinstance(value, torch.Tensor):
            marks.append(value.data_ptr())
        elif type(value) is TensorDict or not is_non_tensor(value):
            marks += fingerprint(value)
    return marks


def _in_numpy(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES


def _viewable(leaf: torch.Tensor) -> bool:
    return _in_numpy(leaf) and leaf.is_contiguous() and not leaf.requires_grad


class Columns:
    """Slot ``t * width + e`` is environment ``e`` at time ``t``; a 1-D storage has width 1.

    Where it can, this works on NumPy views, which cost less per call than torch does. The views
    dangle once a tensor's memory moves, so check :func:`fingerprint` before each use.
    """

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
        self.on_cpu = self.device == CPU
        self.record_bytes = sum(v.nbytes for v in self.tensors.values()) // self.capacity
        self.shapes = {key: tuple(leaf.shape[ndim:]) for key, leaf in self.tensors.items()}
        self.views = {
            key: leaf.numpy().reshape(self.capacity, *self.shapes[key])
            for key, leaf in self.tensors.items()
            if _viewable(leaf)
        }
        # For columns that no cache holds: each row's first element, and its last if pages apart.
        self._edges = {
            key: [rows[:, 0]] + [rows[:, -1]] * (rows.strides[0] > 2048)
            for key, view in self.views.items()
            if (rows := view.reshape(self.capacity, -1)).nbytes > 2**19
        }

    def coordinates(self, slots: Array, device: torch.device) -> tuple[torch.Tensor, ...]:
        parts = (slots // self.width, slots % self.width) if self.ndim == 2 else (slots,)
        return tuple(upload(part, device) for part in parts)

    def read(self, keys: list[NestedKey], slots: Array) -> Entries:
        """Like :meth:`gather`, as tensors."""
        return tensors(self.gather(keys, slots))

    def gather(self, keys: list[NestedKey], slots: Array) -> Entries:
        entries: Entries = {}
        where: dict[torch.device, tuple[torch.Tensor, ...]] = {}
        every = slots.ravel()
        sparse = slots[..., ::8].ravel() if len(every) >= 256 else None
        for key in keys:
            if (view := self.views.get(key)) is not None:
                # A copy waits for one cache miss after another. These reads overlap them: first
                # for the pages of many windows at once, then for each wide row.
                for edge in self._edges.get(key, ()):
                    if sparse is not None:
                        edge[sparse]
                    if view.strides[0] >= 16:
                        edge[every]
                entries[key] = view.take(slots, 0)
            elif (leaf := self.tensors.get(key)) is not None:
                if leaf.device not in where:
                    where[leaf.device] = self.coordinates(slots, leaf.device)
                entries[key] = leaf[where[leaf.device]]
            elif key in self.leaves:
                at = self.coordinates(every, CPU)
                entries[key] = _objects(self.contents.get(key)[at], 1).reshape(slots.shape)
            else:
                raise KeyError(f"The records have no {key!r}. Their keys are {self.keys}.")
        return entries

    def conform(self, entries: Entries, optional: set[NestedKey], *, grow: bool) -> Entries:
        """The entries in the stored shapes and dtypes, or an error. Nothing is changed."""
        fitted = {}
        for key, value in entries.items():
            if key in self.leaves:
                fitted[key] = self.fit(key, value)
            elif grow and not self.contents.is_locked:
                fitted[key] = value
            else:
                warnings.warn(
                    f"{key!r} is not stored: the first write lacked it, and a shared or "
                    "memory-mapped storage cannot gain a key. Include it from the first write.",
                    stacklevel=2,
                )
        if missing := [key for key in self.leaves if key not in fitted]:
            if required := [key for key in missing if key not in optional]:
                raise KeyError(
                    f"The write lacks {required}, which the storage holds. Write the same keys "
                    f"each time; this write has {list(entries)}."
                )
            count = len(next(iter(entries.values())))
            fitted |= {k: self.tensors[k].new_zeros(count, *self.shapes[k]) for k in missing}
        return fitted

    def fit(self, key: NestedKey, value: Any) -> Any:
        view = self.views.get(key)
        if view is not None and value.dtype is view.dtype and value.shape[1:] == view.shape[1:]:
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
        if value.dtype != leaf.dtype:
            cast = value.to(leaf.dtype)
            if not leaf.is_floating_point() and not torch.equal(cast.to(value.dtype), value):
                raise ValueError(
                    f"{key!r} is stored as {leaf.dtype}, which cannot hold these {value.dtype} "
                    "values. Use the wider dtype from the first write on."
                )
            value = cast
        return value if value.device == leaf.device else value.to(leaf.device)

    def write(self, entries: Entries, slots: Array, *, ascending: bool) -> None:
        """Store conforming entries. ``ascending`` promises that the slots are one range."""
        where = slice(slots[0], slots[-1] + 1) if ascending else slots
        for key, value in entries.items():
            if (view := self.views.get(key)) is not None:
                view[where] = value if type(value) is np.ndarray else value.numpy()
            elif (leaf := self.tensors.get(key)) is not None:
                leaf[self.coordinates(slots, leaf.device)] = value
            else:  # Non-tensor data, or a new key, which TensorDict allocates as zeros.
                at = self.coordinates(slots, CPU)
                self.contents[at] = nest({key: value}, slots.shape, self.groups, None)
