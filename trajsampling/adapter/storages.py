"""Every use of a private attribute of a TensorDict or a storage. Each has a test."""

import ctypes
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from multiprocessing.sharedctypes import RawValue, Synchronized
from operator import attrgetter, is_
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    MemoryMappedTensor,
    NestedKey,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    unravel_key,
)
from torch import Tensor
from torchrl.data import LazyMemmapStorage, RoundRobinWriter, TensorStorage

from ..index.arrays import Array
from .moves import cpu_leaves, share_for_good

_NESTED, _ARRAY = (dict, TensorDict), np.ndarray


def assemble(
    entries: dict[str, Any], shape: torch.Size, device: Any, names: list[str | None] | None
) -> TensorDict:
    """A TensorDict of entries that are known to fit, without the cost of checking them."""
    data = object.__new__(TensorDict)
    data._tensordict, data._batch_size, data._device = entries, shape, device
    data._td_dim_names = names
    return data


Level = tuple[tuple[str, ...], list[int], torch.Size, Any, list[str | None] | None]
"""A nested TensorDict's names, the numbers of their values, and its shape, device and names."""


def levels_of(example: TensorDict, keys: list[NestedKey]) -> list[Level]:
    """How to nest values that come in the order of ``keys`` as this example does."""
    numbers, levels = {key: number for number, key in enumerate(keys)}, list[Level]()

    def visit(data: TensorDict, prefix: tuple[str, ...]) -> int:
        found = [
            visit(value, (*prefix, name))
            if type(value) is TensorDict
            else numbers[(*prefix, name) if prefix else name]
            for name, value in data._tensordict.items()
        ]
        names = data._td_dim_names and list(data._td_dim_names)
        levels.append((tuple(data._tensordict), found, data.batch_size, data.device, names))
        return len(keys) + len(levels) - 1

    visit(example, ())
    return levels


def assemble_levels(levels: list[Level], values: list[Any]) -> TensorDict:
    """Inner levels come first. Each is appended to ``values``, where its parent finds it."""
    for keys, numbers, shape, device, names in levels:
        data = object.__new__(TensorDict)
        data._tensordict = dict(zip(keys, map(values.__getitem__, numbers)))  # noqa: B905
        data._batch_size, data._device, data._td_dim_names = shape, device, names and names[:]
        values.append(data)
    return data


def entry(data: TensorDictBase, key: NestedKey) -> Any:
    """``data.get(key, None)``, which is quick for a root entry of a plain TensorDict."""
    if type(data) is TensorDict and type(key) is str:
        return data._tensordict.get(key)
    return data.get(key, None)


def picked(data: TensorDict, names: Iterable[str]) -> dict[Any, Any]:
    """Those of these root entries that it has."""
    entries = data._tensordict
    return {name: entries[name] for name in names if name in entries}


def leaves(
    data: TensorDictBase, groups: dict[Any, Any], prefix: tuple[str, ...] = (), ndim: int = -1
) -> dict[NestedKey, Any]:
    """The leaves by full key. ``groups`` gets the batch dimensions that nested levels add."""
    found = {}
    ndim = ndim if prefix else len(data.batch_size)
    if type(data) is not TensorDict and isinstance(data, LazyStackedTensorDict):
        _check_alike(data, prefix)
    for name, value in (data._tensordict if type(data) is TensorDict else data).items():
        if type(value) is not TensorDict and (isinstance(value, Tensor) or is_non_tensor(value)):
            found[(*prefix, name) if prefix else name] = value
        else:
            if len(value.batch_size) > ndim:
                groups[(*prefix, name)] = tuple(value.batch_size[ndim:])
            found |= leaves(value, groups, (*prefix, name), ndim)
    return found


def unpack(data: Any) -> tuple[list[Any], list[Any]]:
    """A write's schema, and its leaves in the same order, whether it is a dict or a TensorDict.

    The schema is a flat list, which is quick to make and to compare. First comes the batch's shape.
    Then come each entry's name, type, dtype and shape, level by level. Four Nones end a level.
    """
    values: list[Any] = []
    schema: list[Any] = [
        type(data) is TensorDict and (data._batch_size, *(data._td_dim_names or ()))
    ]
    levels: list[Any] = [data] if type(data) in _NESTED else []
    for level in levels:
        for name, value in (level if type(level) is dict else level._tensordict).items():
            if (kind := type(value)) is _ARRAY or (kind is Tensor and value.is_cpu):
                schema += name, kind, value.dtype, value.shape
            elif kind is dict or kind is TensorDict:
                schema += name, dict, None, ()
                levels.append(value)
                continue
            else:
                schema += name, kind, None, ()
            values.append(value)
        schema += None, None, None, None  # The level ends here.
    return schema, values


def leaves_in(schema: list[Any]) -> dict[NestedKey, tuple[type, Any, tuple[int, ...]]]:
    """Each leaf's type, dtype and shape, by its full key."""
    found, prefixes = {}, list[tuple[Any, ...]]([()])
    for at in range(1, len(schema), 4):
        name, kind, dtype, shape = schema[at : at + 4]
        if kind is None:
            prefixes.pop(0)
        elif kind is dict:
            prefixes.append((*prefixes[0], name))
        else:
            found[unravel_key((*prefixes[0], name))] = kind, dtype, shape
    return found


def _check_alike(stack: LazyStackedTensorDict, prefix: tuple[str, ...]) -> None:
    """A lazy stack shows only the keys that all of its members have."""
    first, *others = [
        {key: getattr(value, "shape", ()) for key, value in leaves(member, {}).items()}
        for member in stack.tensordicts
    ]
    if keys := {key for other in others for key, _ in first.items() ^ other.items()}:
        raise ValueError(
            f"The lazy stack at {prefix or 'the root'} has members that differ in "
            f"{sorted(keys, key=str)}, and a record has one shape. Give unlike agents groups of "
            "their own, or pad them to the same keys and shapes."
        )


def has_lazy_stack(contents: TensorDictBase) -> bool:
    """If so, some of its leaves are copies, which are made anew for each reader."""
    levels = (value for value in contents.values(True) if not is_non_tensor(value))
    return any(isinstance(level, LazyStackedTensorDict) for level in (contents, *levels))


def fingerprint(contents: TensorDictBase) -> list[int]:
    """Changes when a leaf is added, replaced, or moved to shared memory."""
    marks, levels = [], [contents]
    for level in levels:
        for value in (level._tensordict if type(level) is TensorDict else level).values():
            if type(value) is not TensorDict and isinstance(value, Tensor):
                marks.append(value.data_ptr())
            elif type(value) is TensorDict or not is_non_tensor(value):
                levels.append(value)
            else:
                marks.append(0)
    return marks


class Watch:
    """Tells, at a small fixed cost, that nothing has touched a storage since it was last synced."""

    def __init__(self, storage: TensorStorage, labels: list[Tensor]) -> None:
        self._storage, self._contents = storage, storage._storage
        buffers_of(storage)  # TorchRL makes the list of them at first use.
        levels = [self._contents, *self._contents.values(True)]
        # These are live views of the levels' dicts. A None ends both lists, so that the comparison
        # in quiet() fails if an entry is added or removed.
        self._levels: list[Any] = [
            level._tensordict.values() for level in levels if type(level) is TensorDict
        ]
        self._values = [*chain(*self._levels)]
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        # Lazy stacks and non-tensor entries can change in ways that this would not see.
        plain = len(self._levels) + len(self._tensors) == len(self._values) + 1
        self._revision = None
        if plain and not storage._compilable:
            self._revision = storage._mutation_revision_value._obj
        self._levels.append([None])
        self._values.append(None)
        self._labels = [label for label in labels if not label.is_inference()]
        self._addresses = [*map(_address, self._tensors)]
        self._edits = [*map(_version, self._labels)]

    def labels_edited(self) -> bool:
        """Whether torch has written to an id, a step or a flag since the last call.

        That happens without any call of ours in ``rb[key][slots] = values``.
        """
        before, self._edits = self._edits, [*map(_version, self._labels)]
        return before != self._edits

    def quiet(self, revision: int) -> bool:
        """Whether it is at this revision, has one buffer, and no tensor was moved or replaced."""
        storage = self._storage
        return (
            self._revision is not None
            and self._revision.value == revision
            and storage._storage is self._contents
            and len(storage._attached_entities_list) == 1
            and [*map(_version, self._labels)] == self._edits
            and all(map(is_, chain(*self._levels), self._values))
            and [*map(_address, self._tensors)] == self._addresses
        )


_version, _address = attrgetter("_version"), Tensor.data_ptr


def edits_in_place(leaf: Tensor) -> int:
    """Torch's count of this process's writes to a tensor and its views. NumPy's do not count."""
    return 0 if leaf.is_inference() else leaf._version


def contents(storage: TensorStorage) -> Any:
    """All that a storage has allocated, or ``None`` before its first write."""
    if not storage.initialized and getattr(storage, "shared_init", False):
        if storage._init_event.is_set():  # Another process has allocated it.
            storage._wait_for_init()
    return storage._storage if storage.initialized else None


def replace_contents(storage: TensorStorage, contents: TensorDictBase) -> None:
    storage._storage, storage.initialized = contents, True
    storage.max_size = contents.batch_size.numel()


@contextmanager
def replaced(owner: object, methods: list[str], result: Any = None) -> Iterator[None]:
    """Meanwhile these methods do nothing but return the result, so TorchRL passes over a step."""
    try:
        vars(owner).update(dict.fromkeys(methods, lambda argument: result))
        yield
    finally:
        for name in methods:
            vars(owner).pop(name, None)


def allocate(storage: TensorStorage, example: TensorDictBase) -> None:
    in_files = isinstance(storage, LazyMemmapStorage) or getattr(storage, "shared_init", False)
    if in_files and storage.device != "auto":
        # It clones the example. With a device, that adds 0 to each leaf, which uint16 cannot do.
        example = example.copy().clear_device_()
    with torch.inference_mode(False):  # It is written to later, in any mode.
        if not isinstance(getattr(storage, "_init_event", None), _Flag):
            return storage._init(example)
        # The caller holds the buffer's lock, so any files here are from an attempt that failed.
        if (folder := Path(storage._init_directory)).name.startswith("torchrl_storage_init_"):
            shutil.rmtree(folder, ignore_errors=True)  # A scratch_dir of the user's is left alone.
            folder.mkdir(mode=0o700)
        storage._init_coordinator(example)
        storage._init_event.set()
        storage.initialized = True


def settle_size(storage: TensorStorage, capacity: int) -> None:
    """A 2-D storage that is built on given tensors counts its rows, not its records."""
    if type(storage) is TensorStorage and storage.max_size != capacity:
        storage.max_size = storage._len = capacity


def survives_a_fork(storage: TensorStorage) -> bool:
    """Whether a process that is forked now would have the same entries, and not a copy."""
    if not storage.initialized:
        return getattr(storage, "shared_init", False)
    if any(map(is_non_tensor, storage._storage.values(True))):
        return False
    tensors = cpu_leaves(storage._storage)
    return all(isinstance(leaf, MemoryMappedTensor) or leaf.is_shared() for leaf in tensors)


def progress(storage: TensorStorage) -> tuple[int, int | None, int]:
    """It changes when any process appends records or empties the storage, and not at an edit."""
    return len(storage), newest_row(storage), rows_written(storage)


def share_storage(storage: TensorStorage) -> None:
    if storage.initialized:
        share_for_good(storage._storage)
    if getattr(storage, "shared_init", False) and not isinstance(storage._init_event, _Flag):
        storage._init_event = _Flag(storage._init_event.is_set())


class _Flag:
    """Says that a ``shared_init`` storage is allocated. An event has a lock that a kill keeps."""

    def __init__(self, value: bool) -> None:
        self.shared = RawValue(ctypes.c_bool, value)

    def is_set(self) -> bool:
        return self.shared.value

    def set(self) -> None:
        self.shared.value = True

    def wait(self) -> None:
        while not self.is_set():
            time.sleep(0.01)


class _NoLock(nullcontext[None]):
    def acquire(self) -> None:
        pass

    release = acquire


def unlock_counters(owner: object) -> None:
    """Take its shared numbers out of their locks, which a killed process would keep."""
    for name, value in vars(owner).items():
        if isinstance(value, Synchronized):
            vars(owner)[name] = Synchronized(value.get_obj(), _NoLock())  # type: ignore[arg-type]


def revision(storage: TensorStorage) -> int:
    """A count of the changes made to a storage by any process."""
    if storage._compilable:
        return int(storage._mutation_revision)
    return storage._mutation_revision_value._obj.value


def newest_row(storage: TensorStorage) -> int | None:
    """Where along its first dimension a storage was last extended."""
    return storage._last_cursor_index


def set_newest_row(storage: TensorStorage, newest: int) -> None:
    storage._set_last_cursor(newest)


def note_write(storage: TensorStorage, length: int, newest: int | None) -> int:
    """Do a storage's bookkeeping after its tensors were written directly. Returns its revision."""
    if not storage._compilable:  # Its properties would add a tenth to a small write.
        storage._len_value._obj.value = length
        if newest is not None:
            storage._last_cursor = storage._last_cursor_index_value._obj.value = newest
        counter = storage._mutation_revision_value._obj
        counter.value += 1
        return counter.value
    storage._len = length
    if newest is not None:
        storage._set_last_cursor(newest)
    storage._bump_mutation_revision()
    return revision(storage)


def counters(storage: TensorStorage, writer: RoundRobinWriter) -> list[Array] | None:
    """Writable views of TorchRL's counters, for the last kernel of a fused write.

    They are the storage's length, newest row and revision, and the writer's cursor and count. A
    storage or writer that is ``compilable`` has no such memory, and then the result is ``None``.
    """
    if storage._compilable or writer._compilable:
        return None
    shared = [
        storage._len_value,
        storage._last_cursor_index_value,
        storage._mutation_revision_value,
    ]
    shared += writer._cursor_value, writer._write_count_value
    return [np.frombuffer(value._obj, f"i{ctypes.sizeof(value._obj)}") for value in shared]


def copy_newest_row(storage: TensorStorage) -> None:
    """TorchRL keeps the newest row twice. A kernel can set only the one that processes share."""
    if not storage._compilable:
        storage._last_cursor = storage._last_cursor_index_value._obj.value


def buffers_of(storage: TensorStorage) -> list[Any]:
    return vars(storage).get("_attached_entities_list") or storage._attached_entities


def thread_locks(storage: TensorStorage) -> list[Any]:
    """The lock among threads of each buffer on a storage, stock buffers included."""
    return [rb._replay_lock for rb in buffers_of(storage) if hasattr(rb, "_replay_lock")]


def writers_of(storage: TensorStorage) -> list[tuple[int, int]]:
    """For each round-robin writer that has written to it: how many rows, and its cursor."""
    writers = (getattr(buffer, "_writer", None) for buffer in buffers_of(storage))
    return [
        (w._write_count, w._cursor)
        for w in writers
        if isinstance(w, RoundRobinWriter) and w._write_count
    ]


def rows_written(storage: TensorStorage) -> int:
    """The largest write count among the buffers on a storage."""
    return max(writers_of(storage), default=(0, 0))[0]
