"""Saving a buffer, and loading one."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from ..samplers.base import AnchorSampler
from ..store.sync import sync
from . import checkpoint, checkpoint_files, checkpointers, stock_checkpoint
from .checkpoint_files import Checkpoint, refusal
from .parts import Parts


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: None if is_lazy(x) else getattr(x, "shape", None) for name, x in state.items()}


def _rehearse(name: str, load: Callable[[Any], Any], part: Any) -> None:
    try:
        load(copy.deepcopy(part))
    except Exception as error:
        raise refusal(f"its {name} is another ({error!r}). Use the same.") from error


class Saving(Parts):
    def _our_part(self) -> tuple[dict[str, Any], dict[str, Any]]:
        sync(records := self._records)
        self._align_writer()
        return checkpoint.describe(records, self.sampler), checkpoint.arrays_of(
            records, self._sampling
        )

    def dumps(self, path: Any) -> None:
        """Save to a folder. However this ends, the folder holds a whole checkpoint."""
        dump = super().dumps
        with self._paused():
            checkpoint_files.save(
                Path(path),
                *self._our_part(),
                lambda folder: checkpointers.dump_whole(self._records, folder, dump),
            )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the whole buffer in memory, which later writes leave alone."""
        with self._paused():
            header, arrays = self._our_part()
            state, objects = super().state_dict(), checkpoint.objects_of(self._records)
            stock_checkpoint.detach_storage(state)
        return state | checkpoint_files.to_dict(header, arrays, objects)

    def loads(self, path: Any) -> None:
        """Load a folder saved by this class or by a stock buffer. A refusal changes nothing."""
        load = super().loads
        with self._paused(), checkpoint_files.opened(Path(path), self.storage) as found:
            folder: Any = found.folder
            self._check_prefetch_state(folder)
            self._load(found, lambda: load(folder), lambda other: other.loads(folder / "sampler"))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Like :meth:`loads`, for the result of ``state_dict()``."""
        load, found = super().load_state_dict, checkpoint_files.from_dict(state_dict)
        state = stock_checkpoint.sampler_state(state_dict)
        with self._paused():
            self._check_prefetch_state(state_dict)
            self._load(found, lambda: load(state_dict), lambda other: other.load_state_dict(state))

    def _load(
        self, found: Checkpoint, load: Callable[[], None], try_on: Callable[..., Any]
    ) -> None:
        records, storage = self._records, self.storage
        records.attach()
        found = checkpoint.completed(records, found)
        arrays = checkpoint.check(records, self.sampler, found)
        if not isinstance(self.sampler, AnchorSampler):
            _rehearse("sampler", try_on, self.sampler)
        if (saved := found.saved.transforms) is not None and (saved or self._has_transforms()):
            if _shapes(saved) != _shapes(self.transform.state_dict()):
                _rehearse("transform", lambda other: other.load_state_dict(saved), self.transform)
        checkpoint.make_room(records, found)
        given = checkpointers.Given(found.saved.contents, found.saved.length)
        hooked = not checkpointers.is_plain(storage.checkpointer)

        records.index.loading = True
        with checkpointers.using(storage, given) if hooked else nullcontext():
            load()
        checkpoint.restore(records, self._sampling, found, arrays)
        self._edits_seen = self._sampling.edits if self._sampling else 0
        self._era += 1
        for one in (records, *records.siblings()):
            one.index.loading = False
        self._wake_waiters()
