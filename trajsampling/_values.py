"""Users' tensors as the index's arrays, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ._arrays import Array

CPU = torch.device("cpu")


def _per_record(name: object, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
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
    return array.astype(np.int64, copy=False)


def has_id(name: object, value: Any) -> Array:
    """Which ids are not -1, which marks a collector's padding."""
    return _per_record(name, value) != -1


def flags(name: object, value: Any) -> Array:
    """``[N]`` or ``[N, 1]`` flags of any dtype as bool."""
    array = _per_record(name, value)
    if array.dtype.kind != "b" and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{name!r} is a flag, but holds values other than 0 and 1.")
    return array.astype(bool, copy=False)


def as_tensor(value: Any) -> torch.Tensor:
    """Unlike ``torch.as_tensor``, this moves nothing to torch's default device."""
    return torch.from_numpy(value) if type(value) is np.ndarray else value


def upload(array: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """The array as a tensor on ``device``, without waiting for that device."""
    if isinstance(array, torch.Tensor):
        return array.to(device)
    tensor = torch.from_numpy(array)
    if device == CPU:
        return tensor
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def uniform(count: int, generator: torch.Generator | None) -> Array:
    """Doubles in [0, 1) on the host, from ``generator`` or else torch's global one."""
    if generator is not None and generator.device.type == "cuda":
        # Its seed and offset live on the host; reading its numbers back would synchronise.
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        return np.random.default_rng([generator.initial_seed(), offset]).random(count)
    numbers = np.empty(count)
    torch.from_numpy(numbers).uniform_(generator=generator)
    return numbers
