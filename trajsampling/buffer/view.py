"""A second reader of a buffer's records."""

from __future__ import annotations

import copy
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

import torch
from tensordict import NestedKey
from torchrl.data import ImmutableDatasetWriter, LazyTensorStorage, PrioritizedSampler

from .. import _checks
from ..adapter import buffers
from ..samplers import prioritized
from ..samplers.base import AnchorSampler
from ..samplers.uniform import RandomSampler
from ..store.records import Records
from ..units.base import WindowUnit
from .reader import BufferReader
from .setup import checked_keys, checked_unit
from .stock_samplers import as_anchor_sampler, has_own_unit

_THE_BUFFERS = """extend add __setitem__ set_ set_at_ update_ update_if_present write_all empty
    submit_update_if_present dumps dump save loads load state_dict load_state_dict set_storage
    set_writer register_save_hook register_load_hook view drop_episodes""".split()


def _can_be_shared(sampler: Any) -> bool:
    """An epoch belongs to one reader, and so may any state of TorchRL's samplers."""
    return isinstance(sampler, AnchorSampler) and not sampler._epochs


def _like(sampler: Any) -> Any:
    """A sampler with the same settings, that has drawn nothing yet."""
    if not isinstance(sampler, AnchorSampler):
        return buffers.fresh_copy(sampler)
    twin = copy.deepcopy(sampler)
    twin.reset()
    if twin._epochs:
        twin._epochs = type(twin._epochs)()
    return twin


class View(BufferReader):
    """It is not attached to the storage, so no write hears of it: it follows the index's log."""

    _in_a_worker = False

    def __init__(
        self,
        buffer: BufferReader,
        sampler: Any,
        unit: WindowUnit | None,
        batch_size: int | None,
        where: NestedKey | None,
        keys: Any,
        transform: Any,
    ) -> None:
        self._buffer = buffer
        self._keys, self._frames = buffer._keys, buffer._frames
        if sampler is None and unit is not None and has_own_unit(buffer.sampler):
            sampler = RandomSampler()
        elif sampler is None or (sampler is buffer.sampler and not _can_be_shared(sampler)):
            self._check_sampler(buffer.sampler)
            sampler = _like(buffer.sampler)
        inherits = unit is None and not has_own_unit(sampler)
        self._given_unit = buffer._given_unit if inherits else checked_unit(unit)
        self._where = buffer._where if where is None else _checks.key("where", where)
        self._batch_keys = buffer._batch_keys if keys is None else checked_keys(keys)
        if batch_size is not None:
            _checks.integer("batch_size", batch_size, 1)
        with buffer._locks()[0]:
            super().__init__(
                storage=buffer.storage,
                sampler=sampler,
                writer=ImmutableDatasetWriter(),
                batch_size=batch_size or buffer.batch_size,
                transform=buffer.transform.clone() if transform is None else transform,
                **buffers.reading_options(buffer),
            )

    def _check_sampler(self, sampler: Any) -> None:
        theirs = isinstance(self._buffer.sampler, PrioritizedSampler)
        if isinstance(sampler, PrioritizedSampler) or (
            theirs and isinstance(sampler, prioritized.PrioritizedSampler)
        ):
            raise ValueError(
                "TorchRL's prioritized samplers keep their priorities to themselves, so a view "
                "cannot share them. Give the buffer and its views ts.PrioritizedSampler."
            )
        if as_anchor_sampler(sampler, unit=False, narrowed=False) is None:
            raise ValueError(
                f"A view cannot use TorchRL's {type(sampler).__name__}, which must hear of every "
                "write. Pass one of this package's as sampler=, such as ts.SliceSampler."
            )

    def _ready(self) -> None:
        self._leave(self.storage)
        self._records = self._buffer._records
        super()._ready()

    def _adopt(self, storage: Any, sampler: Any, writer: Any, unit: WindowUnit | None) -> None:
        self._check_sampler(sampler)
        if getattr(sampler, "_epochs", None) and sampler is not vars(self).get("_adopted"):
            sampler._epochs.bind("")  # This refuses one that another reader has.
        super()._adopt(storage, sampler, writer, unit)
        self._adopted = sampler

    def _ensure_ready(self) -> None:
        """Take up the buffer's records, after unpickling or if it was given another storage."""
        buffer = self._buffer
        if (before := self._records) is not buffer._records:
            with buffer._records.locks.threads:
                try:
                    self._records = buffer._records
                    buffers.read_from(self, buffer.storage)
                    self._adopt(buffer.storage, self.sampler, self.writer, self._given_unit)
                except BaseException:
                    self._records = before  # The next call must not read the old storage either.
                    raise

    @property
    def _readers(self) -> WeakSet[Any]:
        return self._buffer._readers

    def __getstate__(self) -> dict[str, Any]:
        """The buffer brings the records, and may copy them. They are taken from it at first use."""
        if get_spawning_popen():
            return super().__getstate__()
        blank = Records(LazyTensorStorage(1), self._keys)
        state = buffers.on_storage(super().__getstate__(), blank.storage)
        return state | {"_records": blank, "_sampling": None, "_appender": None}

    @property
    def storage(self) -> Any:
        return self._buffer.storage

    def _locks(self) -> tuple[Any, Any]:
        self._ensure_ready()
        return super()._locks()[0], self._buffer._locks()[1]

    def __len__(self) -> int:
        self._ensure_ready()
        return super().__len__()

    def _generator(self) -> torch.Generator | None:
        # A DataLoader seeds torch's global one for each worker. The buffer's would be a copy.
        return super()._generator() or (None if self._in_a_worker else self._buffer._generator())

    def set_rng(self, generator: torch.Generator | None) -> None:
        buffers.seed_alone(self, generator)

    def _in_worker(self) -> None:
        self._ensure_ready()
        super()._in_worker()
        self._in_a_worker = True

    def _writable(self) -> bool:
        return self._buffer._writable()

    def share(self, shared: bool = True) -> Any:
        if "_records" in vars(self):
            _refusal("share")()
        return super().share(shared)


def _refusal(name: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise TypeError(f"A view only samples. Call {name}() on the buffer that it was made from.")

    return refuse


for _name in _THE_BUFFERS:
    setattr(View, _name, _refusal(_name))
