"""Observations as 64-bit numbers, so that the index can compare them without holding them.

A fingerprint is the sum of a row's words, each times a fixed odd weight. Equal rows always have
equal fingerprints. Checkpoints hold some, so the way to compute them is part of the format.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any

import numba
import numpy as np
import torch
from tensordict import NestedKey
from tqdm import tqdm

from ..index.arrays import Array
from ..index.compiled import IntRows, Ints, bind, inner, kernel
from ..index.steps import steps_at
from .entries import Entries, path, under
from .keys import ROOT_ENDS, STEPS_KEYS, Keys
from .records import Records
from .values import as_array, as_tensor

Words = Annotated[Array, numba.uint32[::1]]

_MOST_KEYS = 63  # The index has one bit for each.
_CHUNK_BYTES = 2**22
_FEW_CHUNKS, _PATIENCE = 8, 2  # Reading more chunks, for more seconds, shows a progress bar.
_NOT_OBSERVED = {"reward", "is_init", "step_count", *ROOT_ENDS}
_NAN = 0x7FF80000


class _Progress(tqdm):
    monitor_interval = 0  # Otherwise it leaves a thread running, which makes a later fork unsafe.


def candidates(keys: Keys, shapes: Mapping[NestedKey, Sequence[int]]) -> list[NestedKey]:
    """The keys that may show a break, in records whose tensors have these shapes."""
    sizes = {key: math.prod(shape) for key, shape in shapes.items()}
    twins = [key for key, size in sizes.items() if size and sizes.get(under("next", key)) == size]
    if keys.join is not ...:
        for key in keys.join:
            if key not in twins:
                raise KeyError(
                    f"The data has no tensor {key!r} of one size at the root and under 'next'. "
                    f"Choose join_keys among {twins}, or leave the argument out."
                )
        return list(keys.join[:_MOST_KEYS])
    if shapes.keys() & STEPS_KEYS:  # "next" is then several steps on.
        return []
    twins = [key for key in twins if path(key)[-1] not in _NOT_OBSERVED and key not in keys]
    return sorted(twins, key=lambda key: (not _is_named_observation(key), path(key)))[:_MOST_KEYS]


def observations(keys: Iterable[NestedKey]) -> list[NestedKey]:
    """Those that are observations, going by their names."""
    return list(filter(_is_named_observation, keys))


def surest(keys: list[NestedKey]) -> list[NestedKey]:
    """The keys to compare in stored records, whose recurrent states may have been refreshed."""
    return observations(keys) or keys


def _is_named_observation(key: NestedKey) -> bool:
    return any("obs" in part or "pixels" in part for part in path(key))


@inner
def _number(words: Words, at: int, float_bytes: int) -> Any:
    """The bits of one number. Adding 0 turns -0 into 0, and every NaN counts as the same one."""
    if float_bytes == 4:
        single = np.uint32(words[at]).view(np.float32) + np.float32(0)
        return np.int64(np.float32(single).view(np.uint32) if single == single else np.uint32(_NAN))
    if float_bytes == 8:
        bits = np.int64(words[at + at]) | np.int64(words[at + at + np.uint64(1)]) << 32
        double = np.int64(bits).view(np.float64) + 0.0
        bits = np.float64(double).view(np.int64) if double == double else np.int64(_NAN << 32)
        return bits ^ (bits >> 32 & 0xFFFFFFFF)  # Round numbers differ only in their high bits.
    return np.int64(words[at])


@inner
def _add_rows(roots: Words, nexts: Words, float_bytes: int, weights: Ints, out: IntRows) -> None:
    width = np.uint64(len(weights))
    for record in range(out.shape[1]):
        start = end = 0
        for column in range(width):
            at = np.uint64(record) * width + column
            start += _number(roots, at, float_bytes) * weights[column]
            end += _number(nexts, at, float_bytes) * weights[column]
        out[0, record] += start
        out[1, record] += end


@kernel
def _add(roots: Words, nexts: Words, float_bytes: int, weights: Ints, out: IntRows) -> None:
    """``float_bytes`` is 4 or 8 for floats, and 0 for integers of any size."""
    if not len(roots) == len(nexts) == len(weights) * out.shape[1] * (1 + (float_bytes == 8)):
        raise ValueError('An entry differs in size from its twin under "next".')
    if float_bytes == 4:  # With a constant, each call is compiled to a loop that has no branch.
        _add_rows(roots, nexts, np.int64(4), weights, out)
    elif float_bytes == 8:
        _add_rows(roots, nexts, np.int64(8), weights, out)
    else:
        _add_rows(roots, nexts, np.int64(0), weights, out)


@lru_cache(maxsize=256)
def _weights(key: NestedKey, count: int) -> Array:
    """Each key has its own, so that the fingerprints of several keys can simply be added."""
    bits = np.arange(count, dtype=np.uint64) + (zlib.crc32("/".join(path(key)).encode()) << 32)
    for _ in range(3):
        bits = (bits ^ (bits >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    return (bits ^ (bits >> 32) | 1).view(np.int64)


def _comparable(root: Any, following: Any) -> list[Array]:
    """Both on the host, in the narrower of their dtypes, with rows of whole words."""
    pair = [as_tensor(root), as_tensor(following)]
    dtype = min((value.dtype for value in pair), key=lambda dtype: dtype.itemsize)
    pair = [value.to(dtype) for value in pair]
    arrays = [as_array(torch.view_as_real(v) if v.is_complex() else v) for v in pair]
    if arrays[0].dtype == np.float16 or arrays[0][:1].nbytes % 4:
        return [array.astype(np.float32) for array in arrays]
    return arrays


def _are_words(root: Any, following: Any) -> bool:
    """Whether both can be read as they are."""
    plain = type(root) is type(following) is np.ndarray and root.dtype == following.dtype
    return plain and root.dtype.char != "e" and not root.nbytes // len(root) % 4


def _arguments(key: NestedKey, root: Array, following: Array) -> tuple[Any, ...]:
    float_bytes = root.itemsize if root.dtype.kind == "f" else 0
    weights = _weights(key, root.nbytes // len(root) // (float_bytes or 4))
    return root.ravel().view(np.uint32), following.ravel().view(np.uint32), float_bytes, weights


def of_entries(entries: Entries, keys: list[NestedKey], first: int = 0) -> Array:
    """Two rows: the fingerprints of the records from ``first`` on, and of what followed each."""
    out = np.zeros((2, len(entries[keys[0]]) - first), np.int64)
    for key in keys:
        root, following = entries[key], entries[under("next", key)]
        if first:
            root, following = root[first:], following[first:]
        if not _are_words(root, following):
            root, following = _comparable(root, following)
        _add(*_arguments(key, root, following), out)
    return out


def bound(arrays: Entries, key: NestedKey, out: Array) -> Callable[[], Any]:
    """A call that adds to ``out`` the fingerprints of whatever these arrays hold then."""
    root, following = arrays[key], arrays[under("next", key)]
    if not _are_words(root, following):
        return lambda: np.copyto(out, out + of_entries(arrays, [key]))
    return bind(_add, *_arguments(key, root, following), out)


def of_slots(records: Records, slots: Array, keys: list[NestedKey], first: int = 0) -> Array:
    """Like :func:`of_entries`, for stored records."""
    columns, frames = records.columns, records.boundary_frames
    once = [key for key in keys if frames and key in frames.keys]
    names = keys + [under("next", key) for key in keys if key not in once]
    chunk, parts = max(1, _CHUNK_BYTES // columns.record_bytes), [np.empty((2, 0), np.int64)]
    starts: Any = range(first, len(slots), chunk)
    if len(starts) > _FEW_CHUNKS:
        starts = _Progress(
            starts, "Checking joins", delay=_PATIENCE, unit=" records", unit_scale=chunk
        )
    for at in starts:
        entries = columns.gather(names, part := slots[at : at + chunk])
        if frames:
            steps = steps_at(records.index, part)
            entries |= {under("next", key): frames.gather(columns, key, steps) for key in once}
        parts.append(of_entries(entries, keys))
    return np.concatenate(parts, 1)
