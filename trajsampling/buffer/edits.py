"""Changing stored records in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict

from ..adapter.buffers import bump_generations
from ..adapter.storages import leaves
from ..index.arrays import Array, some
from ..index.state import TOUCHED
from ..read.drawings import still_stored
from ..store.entries import named
from ..store.records import Records
from ..store.sync import accept, sync
from ..store.values import as_array
from ..store.write import guard_frames, log_edit, retry_then_raise


def addressed(records: Records, index: Any) -> Array:
    """The slots that ``rb[index]`` means. A 2-D buffer is indexed ``[environment, time]``."""
    if not (size := len(records.index)):
        raise IndexError("The buffer is empty, so there is no record to replace. Use extend().")
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(p.numpy(force=True) if isinstance(p, torch.Tensor) else p for p in parts)
    if records.storage.ndim == 2:
        width = records.columns.width
        env, time = np.broadcast_arrays(np.arange(width)[:, None], np.arange(size // width))
        return np.ravel(time[parts] * width + env[parts])
    which = np.asarray(parts[0])
    if len(parts) > 1 or which.dtype.kind not in "iu":
        return np.ravel(np.arange(size)[parts])
    if ((which < -size) | (which >= size)).any():
        raise IndexError(f"The buffer holds {size} records, so an index must be below that.")
    return np.ravel(which.astype(np.int64) % size)


def in_rows(records: Records, index: Any) -> Array | None:
    """Slots that include all that this index into the storage means. ``None`` is all of them."""
    first, width = index[0] if isinstance(index, tuple) else index, records.columns.width
    count = max(len(records.index) // width, 1)
    rows = np.arange(*first.indices(count)) if isinstance(first, slice) else as_array(first)
    if (rows := np.asarray(rows)).dtype == bool and rows.ndim:
        rows = rows.nonzero()[0]
    if (rows := np.ravel(rows)).dtype.kind not in "iu":
        return None
    return np.ravel(rows.astype(np.int64)[:, None] % count * width + np.arange(width))


def for_update(stored: TensorDict, update: Any, only: Any) -> dict[NestedKey, Any]:
    """The leaves that ``update_`` is meant to store, once they are known to fit.

    TensorDict would skip unknown keys, and may refuse one column after it has stored others.
    """
    given, columns = leaves(TensorDict(update), {}), leaves(stored, {})
    if only is not None:
        given = {key: given[key] for key in named(only, list(given), strict=False)}
    if unknown := [key for key in given if key not in columns]:
        raise KeyError(f"The records have no {unknown}. Add a column with rb[key] = values.")
    for key, value in given.items():
        if torch.is_tensor(column := columns[key]) and torch.is_tensor(value):
            try:
                value.expand(column.shape)
            except RuntimeError:
                raise ValueError(
                    f"{key!r} is stored with shape {list(column.shape)}, and cannot take values "
                    f"of shape {list(value.shape)}. Give one value for each record."
                ) from None
    return given


def edit(records: Records, given: Any, slots: Array | None, change: Callable[[], object]) -> None:
    """Change columns in place. Unless one is a label, spare the next sample a scan.

    ``given`` maps their keys to the values that ``change`` will store.
    """
    records.check_writable()
    values = leaves(TensorDict(given), {})
    for key in values.keys() & records.columns.tensors.keys():
        if torch.is_tensor(values[key]):
            records.columns.cast(key, values[key])
    keys = list(values)
    guard_frames(records, keys)
    labelling = records.keys.used(records.columns.leaves).values()
    log_edit(records, slots)
    index, slots = records.index, np.arange(len(records.index)) if slots is None else slots

    def unmark() -> None:
        index.state.labels["rollout"][slots] &= ~TOUCHED
        index.settle(index.seen_revision, index.seen_cursor, index.head)

    def marked() -> None:
        index.begin(slots)  # After a kill these slots are void, and not half changed.
        try:
            change()
        except Exception:  # TensorDict has refused the values, before it stored any.
            unmark()
            raise
        unmark()

    retry_then_raise(marked)
    if not any(key in labelling or key not in records.columns.leaves for key in keys):
        accept(records)


def drop_trajectories(records: Records, slots: Array) -> None:
    """Make all slots of these records' trajectories void, as those of an unfinished write are."""
    index = records.index
    if some((slots < 0) | (slots >= len(index))):
        raise IndexError(f"An index lies outside the {len(index)} stored records.")
    owners = index.state.labels["trajectory"][: len(index)]
    dropped = np.flatnonzero(np.isin(owners, owners[slots]) & (owners >= 0))
    if len(dropped):
        index.begin(dropped)
        sync(records)  # It finds the slots marked. If this is interrupted, the next call does.


def writers_generation(records: Records, writer: Any, index: Any, generation: Any) -> torch.Tensor:
    """Samples carry the index's generations. The writer counts only the writes that it saw."""
    slots, given = records.slots(index).ravel(), torch.as_tensor(generation).numpy(force=True)
    if ((slots < 0) | (slots >= records.index.capacity)).any():
        raise IndexError(f"An index lies outside the storage's {records.index.capacity} slots.")
    if given.size != len(slots):
        raise ValueError(f"Got {given.size} generations for {len(slots)} records.")
    live = still_stored(records, slots, given.ravel().astype(np.int64))
    rows = torch.from_numpy(slots // records.columns.width)
    bump_generations(writer, rows[writer.generations_of(rows) < 0])
    return writer.generations_of(rows).where(torch.from_numpy(live), -1)


def conditionally(
    records: Records, update: Callable[..., Any], index: Any, patch: Any, options: dict[str, Any]
) -> Any:
    """TorchRL's ``update_if_present``, which takes a flat index, for one of any shape."""
    slots, results = records.slots(index), []
    options = options | {"index": records.torchrl_index(slots.ravel()), "patch": patch}
    if (version := options.get("version")) is not None and torch.as_tensor(version).ndim:
        options["version"] = torch.as_tensor(version).reshape(-1)
    given = leaves(TensorDict(patch), {})
    if version is not None and (version_key := options.get("version_key")):
        given[version_key] = version
    edit(
        records,
        given,
        slots.ravel().clip(0, records.index.capacity - 1),
        lambda: results.append(update(**options)),
    )
    return results[0].reshape(slots.shape) if slots.ndim > 1 else results[0]
