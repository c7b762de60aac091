"""The boundary between torch and NumPy: users' tensors as the index's arrays, and back."""

from typing import Any

import numpy as np
import torch

from ..index.arrays import Array, check_size
from ..index.priorities import BAD_PRIORITY, TOO_LARGE

CPU = torch.device("cpu")


def as_array(value: Any) -> Any:
    if type(value) is range:  # NumPy and torch would first make a Python integer of each item.
        check_size(len(value), 0)
        return np.arange(value.start, value.stop, value.step)
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def _per_record(name: object, value: Any) -> Array:
    value = value if type(value) is np.ndarray else as_array(value)
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        raise TypeError(f"{name!r} must hold a tensor of numbers, not non-tensor data.")
    if value.size != len(value):
        raise ValueError(
            f"{name!r} must hold one value per record, but each has shape {list(value.shape[1:])}. "
            "Name a key that describes the whole record."
        )
    return value.reshape(-1)


def integers(name: object, value: Any) -> Array:
    """``[N]`` or ``[N, 1]`` integers of any dtype as int64. The largest uint64 values wrap."""
    array = _per_record(name, value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name!r} must hold integers, not {value.dtype}. Convert it with .long().")
    return np.ascontiguousarray(array, np.int64)


def has_id(name: object, value: Any) -> Array:
    """Which ids are not -1, which marks a collector's padding."""
    return _per_record(name, value) != -1


def flags(name: object, value: Any) -> Array:
    """``[N]`` or ``[N, 1]`` flags of any dtype as bool."""
    array = _per_record(name, value)
    if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name!r} is a flag, but holds values other than 0 and 1.")
    return np.ascontiguousarray(array, bool)


def all_set(value: Any) -> Array:
    """One flag for each record, which is true if all of the record's values are."""
    rows = as_array(value).astype(bool, copy=False).reshape(len(value), -1)
    return rows[:, 0] if rows.shape[1] == 1 else rows.all(1)


def as_tensor(value: Any) -> torch.Tensor:
    """Unlike ``torch.as_tensor``, this moves nothing to torch's default device."""
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def upload(array: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """The array as a tensor on ``device``. Copying a NumPy array does not wait for CUDA."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if device == CPU and tensor is not array:
        return tensor
    if device.type == "cuda" and tensor is not array:
        return tensor.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and tensor.dtype is torch.float64:  # MPS has no float64.
        tensor = tensor.float()
    return tensor.to(device)


def as_priorities(values: Any) -> Array:
    priorities = torch.as_tensor(as_array(values), dtype=torch.float64, device=CPU).numpy()
    if priorities.size and not (priorities.min() >= 0 and priorities.max() < TOO_LARGE):
        raise ValueError(BAD_PRIORITY)
    return priorities


def magnitudes(errors: Any, count: int, reduction: str = "max") -> Array:
    """One absolute error for each of ``count`` records, reduced where a record has several."""
    rows = np.abs(as_array(errors), dtype=np.float64).reshape(count, -1)
    if rows.shape[1] == 1:
        return rows.ravel()
    if reduction == "median":  # The lower of two middle values, as in torch.
        return np.quantile(rows, 0.5, axis=1, method="lower")
    return getattr(rows, reduction)(1)
