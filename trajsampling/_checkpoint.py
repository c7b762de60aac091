"""Our part of a checkpoint. The format is described in ``docs/concepts/checkpoints.md``."""

from __future__ import annotations

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl.data import TensorStorage

from . import _torchrl
from ._arrays import Array
from ._columns import Columns
from ._records import Records

FORMAT = 1
HEADER, LABELS = "trajsampling.json", "trajsampling.npz"


class Checkpoint(NamedTuple):
    saved: _torchrl.Saved
    header: dict[str, Any] | None  # None in a checkpoint of a stock buffer
    arrays: dict[str, Array]


def describe(records: Records, sampler: object) -> dict[str, Any]:
    """The header, with the settings that a buffer must share to make sense of the data."""
    keys, frames = records.keys, records.frames
    settings = {
        "traj_key": keys.traj,
        "step_key": "step_count if present" if keys.step is ... else keys.step,
        "done_key": keys.done,
        "source_key": keys.source,
        "frames stored once (store_next=False)": frames.in_keys
        if frames and records.spares
        else None,
        "sampler": f"{type(sampler).__module__.partition('.')[0]}.{type(sampler).__name__}",
    }
    return json.loads(json.dumps({"format": FORMAT, "settings": settings}))


def arrays_of(records: Records) -> dict[str, Array]:
    arrays = records.layout.state()
    if records.priorities:
        arrays["priority"] = records.priorities.values.copy()
        arrays["highest_priority"] = records.priorities.highest.copy()
    return arrays | (records.spares.state() if records.spares else {})


def save(
    path: Path, header: dict[str, Any], arrays: dict[str, Any], dump: Callable[[Path], None]
) -> None:
    """Write a new folder beside the previous one, then point the header at it in one rename."""
    folder = path / f"trajsampling-{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    try:
        dump(folder)
        np.savez(folder / LABELS, **arrays)
        files = [file for file in folder.rglob("*") if file.is_file()]
        header = header | {
            "folder": folder.name,
            "sizes": {file.relative_to(folder).as_posix(): file.stat().st_size for file in files},
            "crc32": zlib.crc32((folder / LABELS).read_bytes()),
        }
        (folder / HEADER).write_text(json.dumps(header, indent=1))
    except BaseException:
        shutil.rmtree(folder)
        raise
    os.replace(folder / HEADER, path / HEADER)
    for old in path.glob("trajsampling-" + "[0-9a-f]" * 32):
        if old != folder:
            shutil.rmtree(old)


def refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint cannot be loaded, and the buffer is unchanged: {reason}")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise refusal(f"it is truncated or damaged ({error!r}). Use an earlier copy.") from error


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise refusal(
            f"it has format {version}, which is newer than the {FORMAT} that this release reads. "
            "Upgrade trajsampling."
        )


def read(path: Path) -> tuple[Path, Checkpoint]:
    """Read and verify a checkpoint; also return the folder that TorchRL's part is in."""
    if not (path / HEADER).exists():
        if not (path / "storage").exists():
            raise FileNotFoundError(
                f"There is no checkpoint in {path}. Pass the path given to dumps()."
            )
        with _reading():
            return path, Checkpoint(_torchrl.saved_in_folder(path), None, {})
    with _reading():
        header = json.loads((path / HEADER).read_text())
        version = header["format"]
    _check_format(version)
    with _reading():
        folder = path / header["folder"]
        for name, size in header["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{name} is not the {size} bytes that were saved")
        if zlib.crc32((folder / LABELS).read_bytes()) != header["crc32"]:
            raise ValueError(f"{LABELS} fails its checksum")
        with np.load(folder / LABELS, allow_pickle=False) as file:
            return folder, Checkpoint(_torchrl.saved_in_folder(folder), header, dict(file))


def to_dict(header: dict[str, Any], arrays: dict[str, Array]) -> dict[str, Any]:
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return {"trajsampling": header | {"arrays": tensors, "crc32": _checksum(arrays)}}


def from_dict(state: dict[str, Any]) -> Checkpoint:
    header, arrays = state.get("trajsampling"), {}
    if header is not None:
        _check_format(header["format"])
    with _reading():
        if header is not None:
            arrays = {name: tensor.numpy(force=True) for name, tensor in header["arrays"].items()}
            if _checksum(arrays) != header["crc32"]:
                raise ValueError("its arrays fail their checksum")
        return Checkpoint(_torchrl.saved_in_dict(state), header, arrays)


def _checksum(arrays: dict[str, Array]) -> int:
    return zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays)))


def check(records: Records, sampler: object, checkpoint: Checkpoint) -> dict[str, Array]:
    """Refuse a checkpoint that does not fit this buffer, or return the arrays to restore."""
    saved, header, arrays = checkpoint
    if header is not None:
        for name, ours in describe(records, sampler)["settings"].items():
            if header["settings"][name] != ours:
                raise refusal(
                    f"it was saved with {name} = {header['settings'][name]}, and this buffer has "
                    f"{ours}. Build the buffer as it was; set_sampler() can follow the load."
                )
    if saved.contents is None:
        return {}
    storage = records.storage
    if saved.contents.ndim != storage.ndim:
        raise refusal(f"its storage has ndim={saved.contents.ndim}. Build one like it.")
    theirs = Columns(saved.contents, storage.ndim)
    capacity = -(-storage.max_size // theirs.width) * theirs.width
    if theirs.capacity != capacity or (records.shared and capacity != records.layout.capacity):
        raise refusal(f"its storage holds {theirs.capacity} records. Build one of that size.")
    if records.allocated:
        ours, found = _schema(records.columns), _schema(theirs)
        if differing := [key for key in ours | found if ours.get(key) != found.get(key)]:
            raise refusal(
                f"its records differ from the stored ones in {differing}. Use a new buffer."
            )
    return arrays if header is not None else _index_stock(records, saved)


def _schema(columns: Columns) -> dict[Any, Any]:
    shapes = {key: (leaf.shape, leaf.dtype) for key, leaf in columns.tensors.items()}
    return {key: shapes.get(key, "non-tensor") for key in columns.keys}


def _newest(saved: _torchrl.Saved) -> int | None:
    return (
        (saved.cursor - 1) % len(saved.contents)
        if saved.contents is not None and saved.length
        else None
    )


def _index_stock(records: Records, saved: _torchrl.Saved) -> dict[str, Array]:
    """Label a stock buffer's data on the side, where a refusal harms nothing."""
    trial = Records(
        TensorStorage(saved.contents, ndim=records.storage.ndim), records.keys, records.frames
    )
    trial.attach()
    _torchrl.note_write(trial.storage, saved.length, _newest(saved))
    trial.rows_written = saved.rows_written
    trial.sync()
    arrays = arrays_of(trial)
    if saved.masses is not None and saved.masses[1] > 0:
        masses, alpha, eps = saved.masses
        priority = np.ones(trial.layout.capacity)
        priority[: saved.length] = masses[: saved.length].double().numpy() ** (1 / alpha) - eps
        arrays |= {"priority": priority.clip(0), "highest_priority": priority.max(keepdims=True)}
    return arrays


def restore(records: Records, saved: _torchrl.Saved, arrays: dict[str, Array]) -> None:
    """Install our part, once TorchRL has loaded its own."""
    records.attach()
    records.clear()
    if arrays:
        records.layout.restore(arrays)
        if records.priorities:
            records.priorities.values[:] = arrays.get("priority", 1)
            records.priorities.highest[:] = arrays.get("highest_priority", 1)
        if records.spares:
            records.spares.restore(arrays, records.columns)
    _torchrl.note_write(records.storage, saved.length, _newest(saved))
    records.accept()
