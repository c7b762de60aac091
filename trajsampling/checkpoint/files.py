"""Checkpoints as files and dicts. ``docs/concepts/checkpoints.md`` describes the format."""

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

from ..adapter.locks import POSIX, folder_locked
from ..adapter.saved import read_dict
from ..index.arrays import Array
from ..store.disk import crc32
from . import stock

FORMAT = 3
UNPREFIXED = ("epoch_queue", "epoch", "exponents")  # the arrays of the built-in samplers
HEADER, LABELS = "trajsampling.json", "trajsampling.npz"
SAME_HOOKS = "Give this buffer the checkpointer that saved it, and a load hook for each save hook."

Header = dict[str, Any]


class Checkpoint(NamedTuple):
    source: Any  # what TorchRL loads: the folder of its part, or the state_dict
    stock: stock.StockPart
    header: Header  # empty in a checkpoint of a stock buffer
    arrays: dict[str, Array]


def _signed(header: Header) -> bytes:
    """The header's file, whose last entry is the checksum of the others."""
    rest = {name: value for name, value in header.items() if name != "header_crc32"}
    checksum = zlib.crc32(json.dumps(rest).encode())
    return json.dumps(rest | {"header_crc32": checksum}, indent=1).encode()


def _to_disk(*paths: Path) -> None:
    for path in paths if POSIX else filter(Path.is_file, paths):
        handle = os.open(path, os.O_RDONLY if POSIX else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def save(path: Path, fill: Callable[[Path], tuple[Header, dict[str, Any]]]) -> None:
    """Write a new folder beside the previous one, then point the header at it in one rename.

    ``fill`` writes TorchRL's part to the folder, and returns our header and arrays.
    """
    created = [folder for folder in (path, *path.absolute().parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    with folder_locked(path, writing=True):
        _remove_unused(path)
        folder = path / f"trajsampling-{uuid.uuid4().hex}"
        try:
            header, arrays = fill(folder)
            np.savez(folder / LABELS, **arrays)
            files = {f.relative_to(folder).as_posix(): f for f in folder.rglob("*") if f.is_file()}
            header |= {
                "folder": folder.name,
                "sizes": {name: file.stat().st_size for name, file in files.items()},
                "crc32s": {name: crc32(file) for name, file in files.items()},
            }
            (folder / HEADER).write_bytes(_signed(header))
            _to_disk(*folder.rglob("*"), folder, path)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        os.replace(folder / HEADER, path / HEADER)
        _to_disk(path, *(new.absolute().parent for new in created))
        _remove_unused(path)


def _remove_unused(path: Path) -> None:
    """Remove the folders that the header does not name: earlier saves, and those of killed ones."""
    try:
        header = json.loads(text := (path / HEADER).read_bytes())
        if "header_crc32" in header and _signed(header) != text:
            return
        current = header["folder"]
    except FileNotFoundError:
        current = None
    except (ValueError, KeyError, TypeError):
        return  # The header is damaged, so any folder may be the last whole save.
    folders = path.glob("trajsampling-" + "[0-9a-f]" * 32)
    if unused := [folder for folder in folders if folder.name != current]:
        _to_disk(path)  # A killed save may have renamed its header without waiting for the disk.
        for folder in unused:
            shutil.rmtree(folder)


def refusal(reason: str) -> ValueError:
    return ValueError(f"The checkpoint cannot be loaded, and the buffer is unchanged: {reason}")


@contextmanager
def reading(
    cause: str = "it is truncated or damaged", fix: str = "Use an earlier copy."
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise refusal(f"{cause} ({error!r}). {fix}") from error


def _check_format(version: int) -> None:
    if version > FORMAT:
        raise refusal(
            f"it has format {version}, which is newer than the {FORMAT} that this release reads. "
            "Upgrade trajsampling."
        )


@contextmanager
def opened(path: Path, storage: Any) -> Iterator[Checkpoint]:
    """Read and verify a checkpoint, and keep savers from deleting it meanwhile."""
    if not (path / HEADER).exists() and not (path / "storage").exists():
        raise FileNotFoundError(
            f"There is no checkpoint in {path}. Pass the path given to dumps()."
        )
    with folder_locked(path, writing=False):
        header, arrays = _verified(path) if (path / HEADER).exists() else ({}, {})
        folder = path / header.get("folder", "")
        if stock.is_plain(storage.checkpointer) or header.get("plain"):
            with reading():
                part = stock.read_folder(folder)
        else:
            with reading("this buffer's checkpointer cannot read it", SAME_HOOKS):
                part = stock.read_folder(folder, storage)
        yield Checkpoint(folder, part, header, arrays)


def _verified(path: Path) -> tuple[Header, dict[str, Array]]:
    with reading():
        header = json.loads(text := (path / HEADER).read_bytes())
        version = int(header["format"])
    _check_format(version)
    with reading():
        if (version > 1 or "header_crc32" in header) and _signed(header) != text:
            raise ValueError(f"{HEADER} fails its checksum")
        folder = path / header["folder"]
        for name, size in header["sizes"].items():
            if (folder / name).stat().st_size != size:
                raise ValueError(f"{name} is not the {size} bytes that were saved")
        for name, saved in (header["crc32s"] if version > 1 else {LABELS: header["crc32"]}).items():
            if crc32(folder / name) != saved:
                raise ValueError(f"{name} fails its checksum")
        with np.load(folder / LABELS, allow_pickle=False) as file:
            return header, dict(file)


def to_dict(header: Header, arrays: dict[str, Array], objects: Any) -> dict[str, Any]:
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    added = {"arrays": tensors, "crc32": _checksum(arrays), "objects": objects}
    return {"trajsampling": header | added}


def from_dict(state: dict[str, Any]) -> Checkpoint:
    header, arrays = state.get("trajsampling", {}), {}
    if header:
        _check_format(header["format"])
    with reading():
        if header:
            arrays = {name: tensor.numpy(force=True) for name, tensor in header["arrays"].items()}
            if _checksum(arrays) != header["crc32"]:
                raise ValueError("its arrays fail their checksum")
        return Checkpoint(state, read_dict(state, header.get("keys", [])), header, arrays)


def _checksum(arrays: dict[str, Array]) -> int:
    return zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays)))
