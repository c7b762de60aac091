"""Saving a buffer as it is at one moment: to a folder, to a dict, or to a pickle.

A ``buffer`` is a ``ts.ReplayBuffer``, which this folder must not import.
"""

import copy
import json
import re
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import MemoryMappedTensor

from .._checks import package_of, spelled_out
from ..adapter import storages
from ..adapter.locks import POSIX
from ..adapter.saved import tensors_in
from ..index.arrays import Array
from ..index.repair import to_arrays
from ..samplers.base import arrays_of, without_sampler_state
from ..samplers.self_indexing import SelfIndexingSampler
from ..store import disk
from ..store.entries import objects, path
from ..store.records import Records
from ..store.sync import sync
from . import files, stock

_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")  # In another process, a function has another one.


def to_folder(buffer: Any, destination: Path, stock_dumps: Callable[[Path], None]) -> None:
    """Samplers wait while all that they can change is saved. Only writers wait for the records."""

    def fill(folder: Path) -> tuple[files.Header, dict[str, Array]]:
        with ExitStack() as writers, ExitStack() as samplers:
            samplers.enter_context(buffer._paused(writers))
            records = buffer._records
            header, arrays = _our_part(buffer, unused_slots=False)
            storage, allocated = records.storage, records.allocated and not records.read_only
            with (
                storages.replaced(storage, ["dumps"] if allocated else []),
                disk.ClaimingNewFiles(),
            ):
                without_sampler_state(stock_dumps, folder)
            if POSIX or not buffer.shared:  # On Windows, processes have only one lock in common.
                samplers.close()
            header["plain"] = allocated and stock.dump_records(storage, records.columns, folder)
        return header, arrays

    files.save(destination, fill)


def to_dict(buffer: Any, stock_state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    with buffer._paused():
        header, arrays = _our_part(buffer, unused_slots=True)
        state, records, non_tensors = without_sampler_state(stock_state_dict), buffer._records, []
        if records.allocated and not records.read_only:
            columns, live = records.columns, tensors_in(state)
            disk.claim(columns.tensors.values(), writing=False)
            live.update({key: _in_memory(x) for key, x in live.items() if torch.is_tensor(x)})
            for key in columns.leaves:
                if key not in columns.tensors:  # A storage's state_dict leaves these out.
                    items = objects(columns.contents.get(key), columns.ndim).tolist()
                    non_tensors.append((key, copy.deepcopy(items)))
    return state | files.to_dict(header, arrays, non_tensors)


def _our_part(buffer: Any, *, unused_slots: bool) -> tuple[files.Header, dict[str, Array]]:
    """The header and the arrays, which share no memory with the buffer."""
    records, sampling = buffer._records, buffer._sampling
    sync(records)
    if sampling and buffer._prefetches:
        buffer._refresh()  # Batches from before an assignment must not be saved.
    buffer._align_writer()
    arrays = to_arrays(records.index, None if unused_slots else len(records.index))
    arrays["source_rows"] = np.array(list(records.rows.items()), np.int64).reshape(-1, 2)
    for name, array in (arrays_of(sampling.sampler) if sampling else {}).items():
        arrays[name if name in files.UNPREFIXED else f"sampler_{name}"] = array
    if records.boundary_frames:
        arrays |= records.boundary_frames.state()
    keys = [list(path(key)) for key in records.columns.leaves] if records.allocated else []
    header = {"format": files.FORMAT, "settings": settings(records, buffer.sampler), "keys": keys}
    return header | {"reading": reading_checksum(buffer)}, arrays


def reading_checksum(buffer: Any) -> int:
    """A checksum of the settings that shape its batches; 0 if they are plain stored records."""
    sampler = buffer.sampler if isinstance(buffer.sampler, SelfIndexingSampler) else None
    frames = buffer._frames and spelled_out(buffer._frames)
    parts = [buffer._given_unit, buffer._where, buffer._batch_keys, frames, sampler]
    if all(part is None for part in parts):
        return 0
    return zlib.crc32(_ADDRESS.sub("", repr(parts)).encode())


def settings(records: Records, sampler: object) -> dict[str, Any]:
    """Those that a buffer must share to make sense of a checkpoint, as JSON would give them."""
    keys, once = records.keys, records.boundary_frames
    named = {
        "traj_key": keys.traj,
        "step_key": "step_count if present" if keys.step is ... else keys.step,
        "done_key": keys.done,
        "source_key": keys.source,
        "env_key": keys.env,
        "frames stored once (store_next=False)": once and once.keys,
        "sampler": f"{package_of(type(sampler))}.{type(sampler).__name__}",
    }
    return json.loads(json.dumps(named))


def to_pickle(state: dict[str, Any], records: Records, tied: list[Any], kept: list[Any]) -> Any:
    """A buffer's state, copied if later writes could change the pickle. Call it under the lock.

    They could if there is another thread, or if the pickle would only name the storage's files.
    ``tied`` are the buffer's parts that a write changes. ``kept`` need no copy, the buffer first.
    """
    records.attach()
    leaves = records.columns.tensors.values() if records.allocated else ()
    mapped = any(isinstance(leaf, MemoryMappedTensor) for leaf in leaves)
    if not mapped and threading.active_count() == 1:
        return state
    storage, memo = records.storage, {id(part): part for part in kept}
    if not mapped and len(storages.buffers_of(storage)) > 1:
        # A copy would take the storage away from the other buffers in the same pickle.
        state.pop("_write_check", None)  # An unpickled buffer has one, which must not be first.
        return state | {"_write_check": _WriteCheck(records)}
    if records.read_only:  # No write changes it, and it may be too large to copy.
        return state
    if records.allocated:
        disk.claim(leaves, writing=False)
        memo[id(records.columns.contents)] = records.columns.contents.apply(_in_memory)
    memo[id(storages.buffers_of(storage))] = kept[:1]
    twin = copy.deepcopy(storage, memo)
    if mapped:
        twin.scratch_dir = None
    parts = {name: value for name, value in state.items() if any(value is part for part in tied)}
    return state | copy.deepcopy(parts, memo)


def _in_memory(leaf: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # The copy is written to later, in any mode.
        return leaf.detach().as_subclass(torch.Tensor).clone()


class _WriteCheck:
    """It is pickled last, and refuses if the storage was written to since it was made."""

    def __init__(self, records: Records) -> None:
        self.records, self.revision = records, storages.revision(records.storage)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.records.locks.threads:
            if storages.revision(self.records.storage) != self.revision:
                raise RuntimeError(
                    "The storage was written to while it was pickled. Pause the writers, or use "
                    "dumps() or state_dict(), which make them wait."
                )
        return tuple, ()
