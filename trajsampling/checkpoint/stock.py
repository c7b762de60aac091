"""TorchRL's part of a checkpoint: writing its records, and reading it without loading it."""

import json
import math
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import H5StorageCheckpointer, LazyTensorStorage, TensorStorageCheckpointer

from .._checks import package_of
from ..adapter import read_only, saved, storages
from ..adapter.buffers import hooks_of, with_hooks
from ..adapter.saved import StockPart
from ..store import disk
from ..store.columns import Columns
from ..store.entries import objects, path
from ..store.keys import DONE_KEY

STORAGE_METHODS = ["dumps", "loads", "load_state_dict"]
_RESERVED = {"shape", "device", "_type"}  # TensorDict's meta.json has entries of these names.
_BYTES_AT_A_TIME = 2**24


def is_plain(checkpointer: Any) -> bool:
    return type(checkpointer) is TensorStorageCheckpointer and not any(hooks_of(checkpointer))


def has_own_methods(storage: Any) -> bool:
    """Whether a user's subclass of a storage saves or loads in a way of its own."""
    return not all(_is_torchrls(getattr(type(storage), name)) for name in STORAGE_METHODS)


def _is_torchrls(function: Any) -> bool:
    return package_of(function) == "torchrl"


def dump_records(storage: Any, columns: Columns, folder: Path) -> bool:
    """Returns whether the storage's checkpointer had to be set aside for the plain format."""
    checkpointer = storage.checkpointer
    if lost := [key for key in columns.keys if _RESERVED.intersection(path(key))]:
        raise ValueError(
            f"TensorDict's files use the names {sorted(_RESERVED)} themselves, and would lose "
            f"{lost}, so nothing is saved. Give the entries other names, or save state_dict()."
        )
    if is_plain(checkpointer) and not has_own_methods(storage):
        _dump_plain(storage, columns, folder / "storage")
        return False
    disk.claim(columns.tensors.values(), writing=False)  # Hooks are given the unused slots too.
    if isinstance(checkpointer, H5StorageCheckpointer):  # HDF5 crashes on a full disk.
        disk.check_free_space(str(folder), _hdf5_size(columns))
    with disk.ClaimingNewFiles():
        storage.dumps(folder / "storage")
    # TorchRL's hooks take each record's "next" from the slot after it, so they must be checked.
    # A user's hooks may be meant to lose something, so the check leaves them out.
    hooks = hooks_of(checkpointer)
    saving, loading = (list(filter(_is_torchrls, part)) for part in hooks)
    if not saving or not len(storage):
        return False
    if (saving, loading) != hooks:
        with TemporaryDirectory(dir=folder) as trial, disk.ClaimingNewFiles():
            checkpointer = with_hooks(checkpointer, saving, loading)
            checkpointer.dumps(storage, Path(trial, "storage"))
            if _comes_back(storage, columns, checkpointer, Path(trial)):
                return False
        raise ValueError(
            "TorchRL's save hooks would not give these records back as they are, so nothing is "
            "saved. Register your hooks on the default checkpointer."
        )
    if _comes_back(storage, columns, checkpointer, folder):
        return False
    warnings.warn(
        f"{type(checkpointer).__name__} would not give these records back as they are, so "
        "they are saved in the plain format. It needs each episode's steps in adjacent slots.",
        stacklevel=2,
    )
    shutil.rmtree(folder / "storage")
    _dump_plain(storage, columns, folder / "storage")
    return True


def _dump_plain(storage: Any, columns: Columns, folder: Path) -> None:
    """Write the files of TorchRL's default checkpointer, with holes for the unused slots."""
    if storages.has_lazy_stack(columns.contents):  # Each member of the stack has its own files.
        with disk.ClaimingNewFiles():
            return TensorStorageCheckpointer().dumps(storage, folder)
    rows = len(storage) // columns.width
    disk.claim(columns.tensors.values(), rows, writing=False)
    blank = columns.contents.memmap_like(folder)
    for key, leaf in columns.tensors.items():
        if leaf.nbytes:
            with open(blank[key].filename, "r+b") as file:
                file.writelines(piece.numpy().data for piece in _in_pieces(leaf[:rows]))
    metadata = {"metadata": {}, "is_pytree": False, "len": len(storage)}
    (folder / "storage_metadata.json").write_text(json.dumps(metadata))


def _in_pieces(leaf: torch.Tensor) -> Iterator[torch.Tensor]:
    """Its bytes, a few rows at a time, so that a leaf on a device is never on the host whole."""
    for piece in leaf.detach().split(max(1, _BYTES_AT_A_TIME // max(leaf[:1].nbytes, 1))):
        flat = piece.cpu().contiguous()  # A single number is contiguous whatever its stride.
        yield flat.as_strided([flat.numel()], [1]).view(torch.uint8)


def _hdf5_size(columns: Columns) -> int:
    """An upper bound. Each entry of each episode is a data set, with some 500 bytes of its own."""
    done = columns.tensors.get(DONE_KEY)
    ends = columns.capacity if done is None else int(done.count_nonzero())
    episodes = ends + 2 * columns.width
    return columns.record_bytes * columns.capacity + episodes * len(columns.leaves) * 2**10 + 2**16


def _comes_back(storage: Any, columns: Columns, checkpointer: Any, folder: Path) -> bool:
    try:
        contents, _ = _read_through(checkpointer, storage, folder)
        return holds(columns, contents, len(storage))
    except OSError:  # A full disk says nothing about the checkpointer.
        raise
    except Exception:
        return False


def holds(columns: Columns, contents: TensorDictBase, length: int) -> bool:
    """Whether the columns have the first ``length`` records of these contents, bit for bit."""
    rows, found = length // columns.width, storages.leaves(contents, {})
    return all(_same(columns.leaves[key][:rows], found[key][:rows]) for key in columns.keys)


def _same(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, torch.Tensor):
        pairs = zip(objects(ours, ours.ndim), objects(theirs, ours.ndim), strict=True)
        return all(isinstance(a, (str, bytes, int, float, type(None))) and a == b for a, b in pairs)
    pieces = zip(_in_pieces(ours), _in_pieces(theirs), strict=True)
    return all(torch.equal(a, b) for a, b in pieces)


def _read_through(checkpointer: Any, storage: Any, folder: Path) -> tuple[Any, int]:
    """The records and their number, as the checkpointer loads them into a storage like this."""
    trial = LazyTensorStorage(storage.max_size, ndim=storage.ndim)
    with disk.ClaimingNewFiles():
        checkpointer.loads(trial, folder / "storage")
    return storages.contents(trial), len(trial)


def read_folder(folder: Path, hooked: Any = None) -> StockPart:
    """``hooked`` is the storage, if its own checkpointer must read the records."""

    def read(name: str) -> Any:
        return json.loads((folder / name).read_text())

    for meta in folder.rglob("meta.json"):  # Mapping a short file would extend it.
        # In a file's name, TensorDict percent-encodes a key's spaces, slashes and the like.
        by_key = {unquote(file.stem): file for file in meta.parent.glob("*.memmap")}
        for name, leaf in json.loads(meta.read_text()).items():
            file = by_key.get(name, meta.parent / f"{name}.memmap")
            if isinstance(leaf, dict) and "dtype" in leaf and not leaf.get("is_nested"):
                size = math.prod(leaf["shape"]) * getattr(torch, leaf["dtype"][6:]).itemsize
                if size and file.stat().st_size < size:
                    raise ValueError(f"{file.name} is truncated")
    read("buffer_metadata.json")
    writer = read("writer/metadata.json") if (folder / "writer").exists() else {}
    if (folder / "rng_state").exists():
        generator = TensorDict.load_memmap(folder / "rng_state")
        torch.Generator(generator.device).set_state(generator["rng_state"])
    transforms = torch.load(folder / "transform.t") if (folder / "transform.t").exists() else None
    masses = None
    if (folder / "sampler/sumtree.memmap").exists():
        sampler = read("sampler/sampler_metadata.json")
        tree = torch.from_numpy(np.fromfile(folder / "sampler/sumtree.memmap"))
        masses = tree, *saved.exponent_and_floor(sampler)
    if elsewhere := read_only.saved_in(folder / "storage"):
        length, checksum = elsewhere
        return StockPart(None, length, 0, 0, masses, transforms, checksum)
    if hooked is not None:
        found, length = _read_through(hooked.checkpointer, hooked, folder)
    else:
        length = read("storage/storage_metadata.json")["len"]
        found = TensorDict.load_memmap(folder / "storage", allow_pickle=True)
    cursor, written = writer.get("cursor", 0), writer.get("write_count", 0)
    return StockPart(found, length, cursor, written, masses, transforms)
