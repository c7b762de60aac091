"""A write that comes as a nested dict of tensors, NumPy values and Python numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import (
    NestedKey,
    NonTensorData,
    TensorDictBase,
    is_non_tensor,
    is_tensorclass,
)

from .entries import Entries, nest, overlap, path
from .keys import DONE_KEY, ROOT_ENDS
from .records import Records

# A collector gives each of these a last dimension of 1, and TorchRL's losses count on that.
_ONE_NUMBER = ("reward", "is_init", "step_count", *ROOT_ENDS)


def as_tensordict(data: Any, records: Records, *, timed: bool) -> TensorDictBase:
    """Convert a dict to a TensorDict, whose batch shape is that of the done flag.

    The batch is ``[..., T]`` if ``timed``, and otherwise ``[]`` or ``[E]``.
    """
    if isinstance(data, TensorDictBase):
        return data
    if not isinstance(data, Mapping):
        fix = " Use .to_tensordict()." if is_tensorclass(data) else ""
        fix = " Use torch.stack(data)." if isinstance(data, list) else fix
        raise TypeError(
            f"A write must be a TensorDict or a dict, not a {type(data).__name__}.{fix}"
        )
    if "index" in data and "anchor_index" not in data:  # A sampled batch may be written again.
        raise KeyError(
            "The write has an entry 'index', which a sample would replace with its slots. Give "
            "the entry another name. If it came from a TorchRL buffer, leave it out."
        )
    entries: Entries = {}
    leaves = _leaves(data, ())
    for key, value in leaves:
        if taken := [other for other in entries if overlap(key, other)]:
            raise KeyError(f"The write has both {key!r} and {taken[0]!r}. Give each entry once.")
        stored = records.allocated and key in records.columns.tensors
        entries[key] = _as_leaf(key, value, stored=stored)
    shape = _batch_shape(entries, records.keys.done or DONE_KEY, timed=timed)
    for key, value in leaves if shape else ():
        if type(value) is tuple and any(getattr(part, "ndim", 0) for part in value):
            raise TypeError(
                f"{key!r} is a tuple of arrays, which is ambiguous. If each array belongs to one "
                "record, join them with np.stack. If they are the parts of a Tuple space, put "
                "them in a dict."
            )
    for key, value in entries.items():
        if tuple(value.shape[: len(shape)]) != shape:
            raise ValueError(
                f"{key!r} has shape {list(value.shape)}, but the done flag shows a batch of shape "
                f"{list(shape)}. Give every entry one value for each record."
            )
        if type(value) is np.ndarray:
            entries[key] = _non_tensor(value, shape)
        elif value.ndim == len(shape) and path(key)[-1] in _ONE_NUMBER:
            entries[key] = value[..., None]
    return nest(entries, shape, {}, None)


def _leaves(data: Any, prefix: tuple[str, ...]) -> list[tuple[NestedKey, Any]]:
    found: list[tuple[NestedKey, Any]] = []
    for name, value in data.items():
        parts = name if isinstance(name, tuple) else (name,)
        if not parts or not all(isinstance(part, str) for part in parts):
            raise TypeError(f"A key must be a string or a tuple of strings, not {name!r}.")
        key = (*prefix, *parts)
        if is_non_tensor(value):
            value = value.tolist()
        if isinstance(value, (Mapping, TensorDictBase)):
            found += _leaves(value, key)
        else:
            found.append((key if len(key) > 1 else key[0], value))
    return found


def _as_leaf(key: NestedKey, value: Any, *, stored: bool) -> Any:
    """A tensor, or an array of objects."""
    if isinstance(value, torch.Tensor):
        return value
    try:
        array = np.require(value, requirements=["C", "W", "E"])
    except ValueError as error:
        raise ValueError(f"{key!r} is no array of one shape ({error}). Pad its rows.") from None
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{key!r} is no array ({error}). Join tensors with torch.stack.") from None
    if array.dtype.kind not in "biufc":
        items, given = array.astype(object), np.array(value, object)
        # NumPy turns the numbers of a list into text, if the list also holds text.
        return given if array.dtype.kind in "SU" and (items != given).any() else items
    # Torch takes only this machine's byte order, and only one of NumPy's names for each size.
    plain = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    tensor = torch.from_numpy(array.astype(plain, copy=False).view(plain))
    # Python's numbers have no dtype of their own. A stored column casts them, with its checks.
    if not hasattr(value, "dtype") and not stored:
        if tensor.is_floating_point() or path(key)[-1] == "reward":
            return _as_default_float(key, tensor)
    return tensor


def _as_default_float(key: NestedKey, tensor: torch.Tensor) -> torch.Tensor:
    cast = tensor.to(torch.get_default_dtype())
    if not torch.equal(cast.isfinite(), tensor.isfinite()):
        raise ValueError(f"{key!r} is too large for {cast.dtype}. Pass it as np.float64.")
    return cast


def _non_tensor(items: Any, shape: tuple[int, ...]) -> Any:
    """One object for each record, which is a list where a record has several."""
    if not shape:
        return NonTensorData(items.tolist())
    rows = items.reshape(-1, *items.shape[len(shape) :]).tolist()
    return np.fromiter(rows, object, len(rows)).reshape(shape)


def _batch_shape(entries: Entries, done_key: NestedKey, *, timed: bool) -> tuple[int, ...]:
    if done_key not in entries:
        raise KeyError(
            f"A dict needs the flag {done_key!r}, whose shape shows which dimensions are the "
            f"batch's. Its keys are {list(entries)}. Add the flag, or pass a TensorDict."
        )
    shape = tuple(entries[done_key].shape)
    if shape[-1:] != (1,) or (timed and len(shape) == 1):
        return shape
    # A last 1 is a batch dimension or the flag's own. If any entry lacks it, it is the flag's own.
    shapes = [tuple(value.shape) for value in entries.values()]
    if any(other[: len(shape)] != shape for other in shapes) or (not timed and len(shape) > 1):
        return shape[:-1]
    if timed and shape[-2] > 1:
        raise ValueError(
            f"Every entry's shape starts with {list(shape)}, which may be {shape[-2]} steps or one "
            f"step of {shape[-2]} environments. For steps, give {done_key!r} the shape "
            f"{list(shape[:-1])}. For one step, use add()."
        )
    return shape if any(len(other) > len(shape) for other in shapes) else shape[:-1]
