"""A TensorDict as a flat mapping of its leaves, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import (
    NestedKey,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
)

from ..adapter import storages
from ..index.arrays import Array
from .values import as_tensor

Entries = dict[NestedKey, Any]
"""Leaves by full key: tensors, or object arrays for non-tensor data.

A write's leaves on the CPU are NumPy views, since a torch call costs several times a NumPy one.
"""

Groups = dict[tuple[str, ...], tuple[int, ...]]
"""The batch dimensions that nested TensorDicts have beyond their root's (agents, say)."""

_NUMPY_DTYPES = {
    *(torch.bool, torch.float16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}


def path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def under(prefix: str, key: NestedKey) -> NestedKey:
    return (prefix, *path(key))


def overlap(one: NestedKey, other: NestedKey) -> bool:
    """Whether two keys are equal, or one is a group around the other."""
    return all(a == b for a, b in zip(path(one), path(other), strict=False))


def named(names: Iterable[NestedKey], keys: list[NestedKey], *, strict: bool = True) -> list[Any]:
    """The keys that these names mean: a group stands for all that is in it."""
    found = []
    for name in names:
        group = (name,) if isinstance(name, str) else name
        meant = [name] if name in keys else [key for key in keys if key[: len(group)] == group]
        if strict and not meant:
            raise KeyError(f"The records have no {name!r}. Their keys are {keys}.")
        found += meant
    return found


def objects(value: Any, ndim: int) -> Array:
    """Non-tensor data as an object array, with its first ``ndim`` dimensions made one."""
    items = [value.tolist()]
    for _ in range(ndim):
        items = [item for row in items for item in row]
    return np.fromiter(items, object, len(items))


def _non_tensor(items: Array) -> NonTensorStack:
    return NonTensorStack(*map(_non_tensor if items.ndim > 1 else NonTensorData, items))


def flatten(data: TensorDictBase) -> tuple[Entries, Groups]:
    """The leaves of a write, with one record per row."""
    groups: Groups = {}
    entries, shape = storages.leaves(data, groups), data.batch_size
    rows, ndim = (shape.numel(),), len(shape)
    for key, value in entries.items():
        if not isinstance(value, torch.Tensor):
            entries[key] = objects(value, ndim)
            continue
        value = value.detach() if value.requires_grad else value
        if value.is_cpu and value.dtype in _NUMPY_DTYPES:
            value = value.resolve_neg().numpy()
        entries[key] = value.reshape(rows + value.shape[ndim:])
    return entries, groups


def nest(
    entries: Entries, shape: tuple[int, ...], groups: Groups, device: Any, timed: bool = False
) -> TensorDict:
    """The TensorDict that has these tensors and object arrays as its leaves."""
    root: dict[str, Any] = {}
    levels: Any = {(): root}
    for key, value in entries.items():
        if type(value) is np.ndarray:
            value = _non_tensor(value)
        if type(key) is str:
            root[key] = value
            continue
        if (level := levels.get(key[:-1])) is None:
            for depth in range(1, len(key)):
                level = levels.setdefault(key[:depth], {})
        level[key[-1]] = value
    for prefix in reversed(levels):  # Children come after their parents.
        size = torch.Size(shape + groups[prefix] if prefix in groups else shape)
        names = [None, "time", *[None] * (len(size) - 2)] if timed else None
        data = storages.assemble(levels[prefix], size, device, names)
        if prefix:
            levels[prefix[:-1]][prefix[-1]] = data
    return data


def is_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.hasobject


def tensors(entries: Entries) -> Entries:
    return {k: v if is_objects(v) else as_tensor(v) for k, v in entries.items()}


def in_numpy(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES


def bytes_of(rows: torch.Tensor) -> torch.Tensor:
    return rows.reshape(-1).contiguous().view(torch.uint8).view(len(rows), -1)


def equal_rows(first: torch.Tensor, second: torch.Tensor) -> Array:
    """Which rows have the same bytes. On a device, one flag for each row is all that comes back."""
    first, second = bytes_of(first), bytes_of(second)
    if first.is_cpu and second.is_cpu:  # Waking torch's threads costs more.
        return (first.numpy() == second.numpy()).all(1)
    return (first == second).all(1).numpy(force=True)
