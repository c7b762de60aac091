"""Loading a checkpoint: every check first, and then the change."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torch.nn.parameter import is_lazy
from torchrl.data import TensorStorage

from ..adapter import buffers, storages
from ..adapter.samplers import forget_highest_priority, from_masses
from ..adapter.saved import sampler_in
from ..index.arrays import Array
from ..index.repair import from_arrays, to_arrays
from ..index.steps import steps_at
from ..samplers.base import AnchorSampler, restore, without_sampler_state
from ..samplers.epochs import share_of
from ..store import chaining, disk
from ..store.columns import Columns
from ..store.entries import nest, objects
from ..store.keys import ROOT_ENDS
from ..store.records import Records
from ..store.sync import accept, sync
from . import stock
from .files import SAME_HOOKS, UNPREFIXED, Checkpoint, Header, reading, refusal
from .saving import reading_checksum, settings


def install(buffer: Any, checkpoint: Checkpoint, stock_load: Callable[[Any], None]) -> None:
    """Load into a paused ``ts.ReplayBuffer``, which refuses all use until :func:`finish`."""
    records, storage, saved = buffer._records, buffer.storage, checkpoint.stock
    records.check_process_may_write()
    with reading():
        prefetched = buffers.prefetched_in(buffer, checkpoint.source)
    taking_prefetched = buffers.taking_prefetched(buffer, prefetched)
    records.attach()
    contents = _as_saved(records, checkpoint)
    _check_settings(buffer, checkpoint)
    arrays, target = {}, None
    if records.read_only or saved.checksum is not None:
        _check_data_set(records, saved.checksum)
        arrays = checkpoint.arrays or to_arrays(records.index)
    elif contents is not None:
        _check_records(records, contents)
        arrays = checkpoint.arrays or _index_stock(records, contents, saved)
        if not records.allocated:
            _allocate(records, contents, checkpoint)
        target = _room_for(records, contents, saved.length)

    records.index.loading = True
    forget_highest_priority(buffer.sampler)
    if target and target is not records.columns:
        storages.replace_contents(storage, target.contents)
    passed_over = [] if target and stock.has_own_methods(storage) else stock.STORAGE_METHODS
    with storages.replaced(storage, passed_over), taking_prefetched:
        without_sampler_state(stock_load, checkpoint.source)
    if target:
        _copy_records(target, contents, saved.length)
    _restore_index(records, checkpoint, arrays)
    if buffer._sampling:
        _restore_sampler(buffer._sampling.sampler, arrays)
    _take_up_prefetched(buffer, checkpoint.header)


def _take_up_prefetched(buffer: Any, header: Header) -> None:
    """Let the epoch take back the restored batches, and drop them if the settings differ now."""
    records, infos = buffer._records, [info for _, info in buffer._prefetched()]
    epochs = buffer._sampling and buffer._sampling.sampler._epochs
    # A rank's batches hold only its own share, from which the common queue cannot be rebuilt.
    if epochs and share_of(buffer.sampler)[1] == 1 and all("epoch" in info for info in infos):
        for info in reversed(infos):
            slots = np.array([*dict.fromkeys(records.slots(info["anchor_index"]).ravel())])
            epochs.note_earlier_draw(steps_at(records.index, slots).uid, int(info["epoch"]))
    ours = reading_checksum(buffer)
    if (header.get("reading", ours) if header else 0) != ours:  # Formats 1 and 2 do not say.
        buffer._drop_prefetched()


def finish(records: Records) -> None:
    """Disown the batches from before the load, and let every buffer on the storage work again."""
    for one in (records, *records.siblings()):
        one.stamps.renew()
        one.index.loading = False


def _as_saved(records: Records, checkpoint: Checkpoint) -> TensorDictBase | None:
    """The checkpoint's records, with objects put back, and what hooks made up left out."""
    if (contents := checkpoint.stock.contents) is None:
        return None
    shape = tuple(contents.batch_size)
    for key, items in checkpoint.header.get("objects", ()):
        column = np.fromiter(copy.deepcopy(items), object, len(items)).reshape(shape)
        contents.update(nest({key: column}, shape, {}, contents.device))
    if isinstance(checkpoint.source, dict) or stock.is_plain(records.storage.checkpointer):
        return contents
    wanted = [unravel_key(tuple(key)) for key in checkpoint.header.get("keys", ())]
    if not wanted and records.allocated:
        wanted = list(records.columns.leaves)
    made_up = [key for key in ROOT_ENDS if wanted and key not in wanted]
    return contents.exclude(*made_up) if made_up else contents


def _check_settings(buffer: Any, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint of a buffer with other keys, another sampler or another transform."""
    source, saved, header, arrays = checkpoint
    sampler = buffer.sampler
    for name, ours in settings(buffer._records, sampler).items() if header else ():
        if (theirs := header["settings"].get(name)) != ours:
            raise refusal(
                f"it was saved with {name} = {theirs}, and this buffer has {ours}. Build the "
                "buffer as it was; set_sampler() can follow the load."
            )
    if "priority" in arrays:
        buffer._records.check_can_prioritize()
    if not isinstance(sampler, AnchorSampler):
        # Files that passed their checksums fit a sampler of their class, unless its size differs.
        resized = saved.masses and len(saved.masses[0]) != getattr(sampler, "max_size", None)
        with reading("its sampler is another", "Use the same."):
            if isinstance(source, dict):
                copy.deepcopy(sampler).load_state_dict(sampler_in(source))
            elif "crc32s" not in header or resized:
                forget_highest_priority(trial := copy.deepcopy(sampler))
                trial.loads(source / "sampler")
    if saved.transforms is not None and (saved.transforms or buffer._has_transforms()):
        if _shapes(saved.transforms) != _shapes(buffer.transform.state_dict()):
            with reading("its transform is another", "Use the same."):
                copy.deepcopy(buffer.transform).load_state_dict(saved.transforms)


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: None if is_lazy(x) else getattr(x, "shape", None) for name, x in state.items()}


def _check_data_set(records: Records, checksum: int | None) -> None:
    if checksum is None:
        raise refusal("it holds records, and an ArrayStorage is read-only. Use another storage.")
    if not records.read_only or records.storage.checksum() != checksum:
        raise refusal(
            "it was saved from an ArrayStorage with other records than this buffer's, and holds "
            "none itself. Build one on the same files, with the same arguments."
        )


def _check_records(records: Records, contents: TensorDictBase) -> None:
    if not contents.ndim:
        raise refusal(f"its records have lost their shape. {SAME_HOOKS}")
    storage = records.storage
    if contents.ndim != storage.ndim:
        raise refusal(f"its storage has ndim={contents.ndim}. Build one like it.")
    columns = Columns(contents, storage.ndim)
    capacity = -(-storage.max_size // columns.width) * columns.width
    fixed = records.many_writers and capacity != records.index.capacity
    if columns.capacity != capacity or fixed:
        raise refusal(f"its storage holds {columns.capacity} records. Build one of that size.")
    chaining.candidates_in(records, columns, records.keys)  # This refuses join_keys that it lacks.
    if records.allocated:
        ours, found = _schema(records.columns), _schema(columns)
        if differing := [key for key in ours | found if ours.get(key) != found.get(key)]:
            raise refusal(
                f"its records differ from the stored ones in {differing}. Use a new buffer."
            )


def _schema(columns: Columns) -> dict[Any, Any]:
    shapes = {key: (leaf.shape, leaf.dtype) for key, leaf in columns.tensors.items()}
    return {key: shapes.get(key, "non-tensor") for key in columns.keys}


def _index_stock(
    records: Records, contents: TensorDictBase, saved: stock.StockPart
) -> dict[str, Array]:
    """Label a stock buffer's data on the side, where a refusal harms nothing."""
    trial = Records(TensorStorage(contents, ndim=contents.ndim), records.keys, records.frames)
    trial.attach()
    storages.note_write(trial.storage, saved.length, saved.newest_row)
    sync(trial, saved.rows_written)
    arrays = to_arrays(trial.index)
    if saved.masses is not None and saved.masses[1] > 0:
        masses, alpha, eps = saved.masses
        priority = np.ones(trial.index.capacity)
        priority[: saved.length] = from_masses(masses[: saved.length], alpha, eps)
        arrays |= {"priority": priority, "highest_priority": priority.max(keepdims=True)}
    return arrays


def _allocate(records: Records, contents: TensorDictBase, checkpoint: Checkpoint) -> None:
    storage, folder = records.storage, checkpoint.source
    scratch = Path(getattr(storage, "scratch_dir", None) or ".").resolve()
    in_folder = isinstance(folder, Path)
    if in_folder and not checkpoint.header and scratch == (folder / "storage").resolve():
        storages.replace_contents(storage, contents)  # The user asked to go on in these files.
    else:
        if in_folder and scratch == (folder.parent / "storage").resolve():
            storage.existsok = True  # These are the live files of the buffer that saved it.
        storages.allocate(storage, contents[0])
    records.attach()


def _room_for(records: Records, contents: TensorDictBase, length: int) -> Columns | None:
    """The columns to copy the records to, with their space claimed, unless they are there already.

    A data set's files must not change, so other records go to temporary files instead.
    """
    columns = records.columns
    if records.came_filled and any(map(disk.in_a_file, columns.tensors.values())):
        if stock.holds(columns, contents, length):
            return None
        if records.locks.processes.passed_on:
            raise refusal(
                "its records differ from those of the data set that this buffer was built on. A "
                "load leaves a data set's files alone, and other processes may be reading them. "
                "Load before starting other processes, or into a buffer that has an empty storage."
            )
        columns = Columns(columns.contents.memmap_like(), columns.ndim)
    rows = None if stock.has_own_methods(records.storage) else length // columns.width
    disk.claim(columns.tensors.values(), rows, writing=True)
    return None if columns.contents is contents else columns


def _copy_records(columns: Columns, contents: Any, length: int) -> None:
    """Leave the unused slots alone, since touching a hole in a file can take space."""
    rows, tensors = length // columns.width, list(columns.tensors)
    with torch.inference_mode():  # Any tensor can be written to in this mode.
        columns.contents.select(*tensors)[:rows].update_(contents.select(*tensors)[:rows])
    for key in columns.leaves.keys() - tensors if length else ():
        columns.write({key: objects(contents.get(key)[:rows], columns.ndim)}, np.arange(length))


def _restore_index(records: Records, checkpoint: Checkpoint, arrays: dict[str, Array]) -> None:
    saved = checkpoint.stock
    records.attach()
    records.clear()
    if "priority" in arrays and checkpoint.header:  # A view may ask for the priorities later.
        records.prioritize()
    if arrays:
        from_arrays(records.index, arrays, saved.length)
    if "source_rows" in arrays:
        records.rows.update(arrays["source_rows"].tolist())
    if records.boundary_frames and "spare_slots" in arrays:
        records.boundary_frames.restore(arrays, records.columns)
    storages.note_write(records.storage, saved.length, saved.newest_row)
    accept(records)
    records.mark_loaded()
    if records.allocated:  # Joins that were made on trust, or under other keys, are checked now.
        chaining.candidates(records)


def _restore_sampler(sampler: AnchorSampler, arrays: dict[str, Array]) -> None:
    names = [name for name in arrays if name.startswith("sampler_") or name in UNPREFIXED]
    restore(sampler, {name.removeprefix("sampler_"): arrays[name] for name in names})
