"""What a Mix asks of one member. Each function runs where the buffer is: here, or in its actor."""

import copy
import re
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl import data as rl

from ..adapter import buffers
from ..adapter.storages import leaves
from ..buffer.reader import BufferReader
from ..fields.n_step import NStep
from ..read.sampling import Sampling
from ..samplers.prioritized import PrioritizedSampler
from ..store.entries import Entries, Groups, in_numpy, objects
from . import meanings
from .joining import MemberBatch

_ANNEALED = re.compile(r"\b(n|gamma)=[\d.]+")  # These change often, and never change a layout.


class PackedEntries(Entries):
    """Leaves that are pickled as plain bytes. Torch would save and load a file for each tensor."""

    def __reduce__(self) -> tuple[Any, ...]:
        packed = dict(self)
        for key, value in self.items():
            # Torch's own way sends a repeated value, such as AtStart's, only once.
            if type(value) is torch.Tensor and in_numpy(value) and value.is_contiguous():
                array = value.numpy(force=True)
                packed[key] = array.shape, array.dtype.str, bytearray(array.data)
        return _unpack, (packed,)


def _unpack(packed: Entries) -> Entries:
    return {
        key: torch.from_numpy(np.ndarray(*value)) if type(value) is tuple else value
        for key, value in packed.items()
    }


class PackedRows(NamedTuple):
    """Rows on their way to an actor, which unpickles them as a TensorDict."""

    rows: TensorDictBase

    def __reduce__(self) -> tuple[Any, ...]:
        rows = self.rows.detach().cpu()
        return TensorDict, (PackedEntries(leaves(rows, {})), rows.batch_size, None, rows.names)


def _setting(buffer: Any, name: str) -> Any:
    return getattr(buffer.sampler, name, None)


def _size(buffer: Any) -> int:
    if not isinstance(buffer, BufferReader):
        return len(buffer)
    with buffer._current():
        return buffer._indexed().count_matching_where()


def _unit_and_keys(buffer: Any) -> tuple[Any, list[NestedKey]]:
    """The unit and the stored keys of one of our buffers. A stock buffer gives neither."""
    if not isinstance(buffer, BufferReader):
        return None, []
    buffer._ensure_ready()
    records = buffer._records
    unit = buffer._sampling.unit_in_use if buffer._sampling else buffer.sample_unit
    return unit, records.columns.keys if records.allocated else []


class Description:
    """How a member is set up."""

    def __init__(self, buffer: Any, with_size: bool = False) -> None:
        unit, stored = _unit_and_keys(buffer)
        fields = getattr(unit, "_fields", ())
        self.size = _size(buffer) if with_size else 0
        self.slice_len = _setting(buffer, "slice_len")
        self.num_slices = _setting(buffer, "num_slices")
        self.priority_key = getattr(buffer, "priority_key", "td_error")
        self.meanings = meanings.of_fields(fields, stored) if stored else {}
        # Its batches will have the promised entries, even if it is still empty.
        self.promised: list[NestedKey] = []
        if isinstance(buffer.sampler, (PrioritizedSampler, rl.PrioritizedSampler)):
            self.promised.append("priority_weight")
        if any(isinstance(field, NStep) for field in fields):
            self.promised += NStep.out_keys


def draw(
    buffer: Any, count: int, example: MemberBatch | None
) -> tuple[Description, list[MemberBatch]]:
    """With a count of 0, this gives a batch without rows: the example, if that is up to date."""
    if count:
        batches = _sample(buffer, count)
    elif example and example.setup == _setup(buffer):
        batches = [example.without_rows()]
    else:
        batches = _trial(buffer)
    return Description(buffer), batches


def _setup(buffer: Any) -> tuple[Any, ...]:
    """What decides the entries of its batches."""
    unit, stored = _unit_and_keys(buffer)
    frames = buffer._frames if isinstance(buffer, BufferReader) else None
    settings = _ANNEALED.sub("", repr(unit)), frames and frames._edits
    return type(buffer.sampler).__name__, settings, stored, len(buffer.transform)


def _sample_once(buffer: Any, count: int) -> MemberBatch:
    batch = buffer.sample(count)
    if not isinstance(batch, TensorDictBase) or "index" not in batch.keys():
        raise TypeError("A member of a Mix must give TensorDicts that have an 'index'.")
    groups: Groups = {}
    entries, shape = PackedEntries(leaves(batch, groups)), tuple(batch.batch_size)
    for key, value in entries.items():
        if not isinstance(value, torch.Tensor):
            entries[key] = objects(value, batch.ndim).reshape(shape)
    # TorchRL's samplers give neither of the next two entries.
    entries.setdefault("anchor_index", entries["index"])
    if "index_generation" not in entries:
        entries["index_generation"] = entries["index"].new_full(shape, -1)
    return MemberBatch(entries, shape, groups, batch.device, _setup(buffer))


def _sample(buffer: Any, count: int) -> list[MemberBatch]:
    """An epoch's short last batch is filled up from the next epoch."""
    buffers.allow_batch_size(buffer, count)
    batch = _sample_once(buffer, count)
    uneven = _setting(buffer, "num_slices") or _setting(buffer, "strict_length") is False
    if uneven or _setting(buffer, "drop_last") is not False:
        return [batch]
    flat_windows = "validity_mask" in batch.entries and len(batch.shape) == 1
    if flat_windows and not _setting(buffer, "slice_len"):
        # Within an epoch, each window has another anchor.
        missing = count - len(batch.entries["anchor_index"].unique(dim=0))
    else:
        missing = count - batch.shape[0]
    return [batch, *_sample(buffer, missing)] if missing > 0 else [batch]


def _trial(buffer: Any) -> list[MemberBatch]:
    """Draw a small batch from a copy of the sampler, only to see what it holds."""
    count = _setting(buffer, "slice_len") or _setting(buffer, "num_slices") or 1
    if not len(buffer) or not buffer.can_sample(count):
        return []
    twin = buffers.stand_in(buffer)
    if isinstance(buffer, BufferReader) and (sampling := buffer._sampling):
        records = sampling.records
        with buffer._current():
            memo = {id(records): records, id(buffer.sampler): twin.sampler}
            sampler = copy.deepcopy(sampling.sampler, memo)
        twin._sampling = Sampling(records, sampler, sampling.unit, sampling.where, sampling.keys)
    return [_sample_once(twin, count).without_rows()]


def check_write_back(buffer: Any, rows: TensorDictBase, keys: dict[NestedKey, NestedKey]) -> None:
    if not isinstance(buffer, BufferReader):
        raise TypeError(f"A {type(buffer).__name__} has no write_back. Use ts.ReplayBuffer.")
    with buffer._current():
        buffer._to_write_back(rows, keys)
