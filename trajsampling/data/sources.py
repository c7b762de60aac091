"""Where a column's rows lie: an array, a tensor, Arrow's memory, or a file read by slices."""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, is_non_tensor, unravel_key

from .._checks import package_of
from ..index.arrays import Array, changes
from ..store.entries import objects, path
from ..store.values import as_array
from .hdf5 import Hdf5Rows

Sources = dict[NestedKey, Any]


def is_group(value: Any) -> bool:
    """Whether it holds columns by name, as a dict, an HDF5 or Zarr group, or a data frame does."""
    if isinstance(value, (Mapping, TensorDictBase)):
        return not is_non_tensor(value)
    return hasattr(value, "column_names") or (
        hasattr(value, "keys") and not hasattr(value, "dtype")
    )


def leaves(key: tuple[str, ...], value: Any) -> Sources:
    """The columns of an argument, by full key. None of them is read."""
    if not is_group(value):
        return {unravel_key(key): _as_source(value)}
    names = list(value.keys() if hasattr(value, "keys") else value.column_names)
    if unnamed := [name for name in names if not isinstance(name, (str, tuple))]:
        raise TypeError(
            f"A column's name must be a string, not {unnamed[0]!r}. If a data frame is one array, "
            "pass its to_numpy()."
        )
    pairs = value.items() if hasattr(value, "items") else ((name, value[name]) for name in names)
    parts = (leaves(key + path(name), part) for name, part in pairs)
    return {name: column for part in parts for name, column in part.items()}


def _as_source(value: Any) -> Any:
    if is_non_tensor(value):
        return objects(value, 1) if value.ndim else np.array(None)
    if torch.is_tensor(value):
        return value.detach()
    if package_of(type(value)) == "h5py" and hasattr(value, "file"):  # astype() gives one without.
        return Hdf5Rows(value)
    if package_of(type(value)) == "pyarrow":
        parts = [_from_arrow(chunk) for chunk in getattr(value, "chunks", [value]) if len(chunk)]
        if len({part.shape[1:] for part in parts}) > 1:  # Its rows differ in length.
            return np.fromiter(value.to_pylist(), object, len(value))
        return _Parts(parts) if len(parts) > 1 else parts[0] if parts else np.zeros(0)
    # A series has a shape and a dtype too, but its brackets may take labels in place of rows.
    lazy = hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "to_numpy")
    if lazy and not isinstance(value, np.ndarray):
        return value
    if isinstance(value, np.ndarray):
        return _stacked(value)
    try:
        return _stacked(np.asarray(value))
    except ValueError:  # Its rows differ in length.
        return np.fromiter(value, object, len(value))


def _stacked(array: Array) -> Array:
    """Pandas holds a list column as one object for each row. Rows of one shape become numbers."""
    rows = array
    while rows.dtype.hasobject and rows.size and isinstance(rows.flat[0], (list, np.ndarray)):
        try:
            rows = np.array(rows.tolist())
        except ValueError:
            return array
    if rows.dtype.hasobject and rows.size and isinstance(rows.flat[0], (int, float, np.number)):
        with suppress(ValueError):
            rows = np.array(rows.tolist())
    return rows if rows.dtype.kind in "biufc" else array


def _from_arrow(chunk: Any) -> Array:
    """Lists of one length become dimensions. Numbers stay in Arrow's memory."""
    # A tensor type may store its axes in another order.
    if getattr(chunk.type, "permutation", None):
        return chunk.to_numpy_ndarray()
    values, shape = getattr(chunk, "storage", chunk), [len(chunk)]
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().to_numpy(zero_copy_only=False)
        if values.null_count or not len(lengths) or (lengths != lengths[0]).any():
            return np.fromiter(chunk.to_pylist(), object, len(chunk))
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    shape[1:] = getattr(chunk.type, "shape", shape[1:])  # A tensor type knows its own.
    return values.to_numpy(zero_copy_only=False).reshape(shape)


class _Parts:
    """Arrays that follow one another, such as the chunks of an Arrow column."""

    def __init__(self, parts: list[Array]) -> None:
        self.parts, self.edges = parts, np.cumsum([0, *map(len, parts)])
        self.shape = (int(self.edges[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*{part.dtype for part in parts})

    def take(self, rows: Array) -> Array:
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        places = np.argsort(rows)
        cuts = rows[places].searchsorted(self.edges)
        for number in np.flatnonzero(np.diff(cuts)):
            inside = places[cuts[number] : cuts[number + 1]]
            out[inside] = self.parts[number][rows[inside] - self.edges[number]]
        return out


class SomeRows:
    """Chosen rows of a source, read on demand. Row -1 stands for zeros."""

    def __init__(self, source: Any, rows: Array) -> None:
        self.source, self.rows, self.shape = Source(source), rows, (len(rows), *source.shape[1:])

    def take(self, numbers: Array) -> Array:
        rows = self.rows[numbers]
        values = as_array(take(self.source.value, np.append(0, rows[rows >= 0])))
        return np.where(rows >= 0, values.ravel()[(rows >= 0).cumsum()], values.dtype.type(0))


def take(source: Any, rows: Array) -> Any:
    """A copy of these rows, as an array or a tensor. A file gives each distinct row once."""
    if isinstance(source, np.ndarray):
        return np.asarray(source)[rows]
    if torch.is_tensor(source):
        return source[torch.from_numpy(rows).to(source.device)]
    if isinstance(source, Hdf5Rows):
        source.check_open()
    if not len(rows):
        return take(source, np.zeros(1, int))[:0] if source.shape[0] else np.asarray(source[:0])
    if isinstance(source, (_Parts, SomeRows)):
        return source.take(rows)
    if hasattr(source, "oindex"):  # Zarr then decodes each chunk only once.
        distinct, order = np.unique(rows, return_inverse=True)
        return source.oindex[distinct].take(order, 0)
    return _by_slices(source, rows)


def _by_slices(source: Any, rows: Array) -> Array:
    """Every kind of file takes a slice, and HDF5 takes it much faster than a list of rows."""
    distinct, places, which = np.unique(rows, return_index=True, return_inverse=True)
    # Rows make one slice while they are consecutive both in the file and in the result.
    blocks, numbers = isinstance(source, Hdf5Rows) and source.blocks, np.arange(len(distinct))
    apart = [distinct - numbers, places - numbers, *([distinct // blocks[0]] if blocks else [])]
    edges = np.append(np.flatnonzero(changes(*apart)), len(distinct))
    slices = np.stack([distinct[edges[:-1]], places[edges[:-1]], edges[1:] - edges[:-1]], 1)
    out = source.read(slices, len(rows)) if blocks else _from_slices(source, slices, len(rows))
    repeats = np.flatnonzero(places[which] != np.arange(len(rows)))
    out[repeats] = out[places[which[repeats]]]
    return out


def _from_slices(source: Any, slices: Array, count: int) -> Array:
    """Each slice is its first row in the source, its first in the result, and its length."""
    out = None
    for first, place, length in slices.tolist():
        part = np.asarray(as_array(source[first : first + length]))
        if out is None:
            out = np.empty((count, *part.shape[1:]), part.dtype)
        out[place : place + length] = part
    assert out is not None
    return out


def whole(source: Any) -> Any:
    """All rows of a small column, such as a flag."""
    if isinstance(source, np.ndarray):
        return np.asarray(source)
    if not len(source.shape):
        return np.asarray(source[()])
    return as_array(take(source, np.arange(source.shape[0])))


class Source:
    """Holds a column. A memory map is pickled as the way to map its file again."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        value = mapping = self.value
        while isinstance(getattr(mapping, "base", None), np.ndarray):
            mapping = mapping.base
        if isinstance(mapping, np.memmap) and isinstance(mapping.base, mmap.mmap):
            if mapping.filename and mapping.mode != "c":  # With "c", edits are not in the file.
                offset = mapping.offset + value.ctypes.data - mapping.ctypes.data
                return _map, (mapping.filename, value.shape, value.dtype, offset, value.strides)
        return Source, (value,)


def _map(filename: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Source:
    return Source(np.ndarray(shape, dtype, np.memmap(filename, mode="r"), offset, strides))
