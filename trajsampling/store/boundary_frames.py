"""With ``store_next=False``: the next frames that no stored record shows at its root."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey

from ..index import runs
from ..index.arrays import Array
from ..index.compiled import Int32s, IntRows, Ints, bind, differ, inner, kernel, memcpy
from ..index.index import Index
from ..index.labels import Labels
from ..index.state import State
from ..index.steps import Steps, steps_at
from .columns import Columns
from .entries import Entries, bytes_of, equal_rows, in_numpy, under
from .programs import NotFusable
from .values import upload

# The kernels get a table with a row for each key. Its columns are the addresses of the stored
# frames, the write's next frames and the kept frames, and then the bytes of one frame.
_ROOTS, _STAGED, _KEPT, _WIDTH = range(4)


class _Places(NamedTuple):
    of_slot: Int32s  # -1 where no frame is kept
    free: Int32s  # a stack
    free_count: Ints


@kernel
def _needs_rescue(state: State, places: _Places, ring: Ints) -> bool:
    """Whether a write to these consecutive slots would evict a remaining step's next frame."""
    for slot in ring:
        if state.labels[slot].trajectory >= 0:
            _, _, position, before, _ = runs.place(state, slot)
            previous = state.pool[position - 1] if before else slot
            if (previous - ring[0]) % len(state.labels) >= len(ring):
                if places.of_slot[previous] < 0:
                    return True
    return False


@inner
def _equals_roots(columns: IntRows, slot: int, source: int, row: int) -> bool:
    """Whether the root frames in a slot equal that row of staged or kept next frames."""
    for key in range(len(columns)):
        width = columns[key, _WIDTH]
        if differ(columns[key, _ROOTS] + slot * width, columns[key, source] + row * width, width):
            return False
    return True


@inner
def _release(places: _Places, slot: int) -> None:
    if places.of_slot[slot] >= 0:
        places.free[places.free_count[0]], places.of_slot[slot] = places.of_slot[slot], -1
        places.free_count[0] += 1


@kernel
def _update_kept(state: State, places: _Places, slots: Ints, columns: IntRows) -> None:
    """After a commit: keep each next frame that the following step does not show, and no other.

    There must be a free place for each of the slots.
    """
    for slot in slots:
        _release(places, slot)
    for record, slot in enumerate(slots):
        _, _, position, before, after = runs.place(state, slot)
        if before:
            previous = np.int64(state.pool[position - 1])
            kept = np.int64(places.of_slot[previous])
            if kept >= 0 and _equals_roots(columns, slot, np.int64(_KEPT), kept):
                _release(places, previous)
        following = np.int64(state.pool[position + 1]) if after else -1
        if following < 0 or not _equals_roots(columns, following, np.int64(_STAGED), record):
            places.free_count[0] -= 1
            place = places.of_slot[slot] = places.free[places.free_count[0]]
            for key in range(len(columns)):
                width = columns[key, _WIDTH]
                source = columns[key, _STAGED] + record * width
                memcpy(columns[key, _KEPT] + place * width, source, width)


class BoundaryFrames:
    """A record's next frame is kept here unless it equals the root frame of the following step.

    That leaves terminal steps, write heads and the steps before holes. Whichever line of a change
    is the last to run, every stored record keeps its next frame.
    """

    def __init__(self, index: Index, keys: tuple[NestedKey, ...]) -> None:
        self.index, self.keys = index, list(keys)
        self.place = np.full(index.capacity, -1, np.int32)
        self.frames: Entries = {}
        self.free, self.free_count = np.empty(0, np.int32), np.zeros(1, np.int64)
        self.allocation = object()
        """Replaced whenever the kept frames move, so that programs on them are dropped."""

    def __getstate__(self) -> dict[str, Any]:
        """Frames on the CPU go as bytes. Sending a tensor to a process would move its memory."""
        frames = {
            key: (kept.view(torch.uint8).numpy() if kept.is_cpu else kept, kept.dtype)
            for key, kept in self.frames.items()
        }
        return vars(self) | {"frames": frames}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, frames={})
        for key, (kept, dtype) in state["frames"].items():
            kept = torch.from_numpy(kept.copy()) if type(kept) is np.ndarray else kept
            self.frames[key] = kept.view(dtype)

    def on_host(self, columns: Columns, key: NestedKey) -> Array | None:
        """The kept frames, if contiguous, on the CPU, and of the column's dtype and shape."""
        kept, roots = self.frames.get(key), columns.views.get(key)
        if kept is None or roots is None or not (in_numpy(kept) and kept.is_contiguous()):
            return None
        array = kept.numpy()
        return array if (array.dtype, array.shape[1:]) == (roots.dtype, roots.shape[1:]) else None

    def bound(
        self, columns: Columns, staged: Entries, ring: Array, slots: Array
    ) -> tuple[Callable[[], bool], Callable[[], None]]:
        """``_needs_rescue`` and ``_update_kept``, bound to a write program's arrays.

        Both are valid until ``allocation`` changes. Call :meth:`reserve` before each write.
        """
        table = []
        for key in self.keys:
            if (kept := self.on_host(columns, key)) is None:
                raise NotFusable
            arrays = columns.views[key], staged[under("next", key)], kept
            table.append([*(array.ctypes.data for array in arrays), arrays[0][:1].nbytes])
        given = self.index.state, _Places(self.place, self.free, self.free_count)
        return bind(_needs_rescue, *given, ring), bind(_update_kept, *given, slots, np.array(table))

    def rescue(self, columns: Columns, slots: Array) -> None:
        """Keep the frames that are about to be overwritten while their previous step stays."""
        stored = slots[slots < len(self.index)]
        leaving = steps_at(self.index, stored[~self.index.is_void(stored)])
        leaving = leaving[leaving.before > 0]
        previous = leaving.shift(-1).slot
        stays = ~np.isin(previous, slots)
        self.keep_for(columns, previous[stays], leaving.slot[stays])

    def keep_for(self, columns: Columns, previous: Array, slots: Array) -> None:
        """These records will no longer follow the previous ones, whose next frames they show."""
        needy = self.place[previous] < 0
        self._keep(previous[needy], columns.gather(self.keys, slots[needy]))

    def write(self, columns: Columns, slots: Array, labels: Labels, nexts: Entries) -> None:
        """Before the commit: keep each next frame that the same write does not show."""
        self._drop(slots[self.place[slots] >= 0])
        joined = np.diff(labels.step) == 1
        joined[labels.pieces["end"][labels.pieces["size"] > 0][:-1] - 1] = False
        order, following = np.argsort(slots), np.full(len(slots), -1)
        rows = order[np.searchsorted(slots, labels.slot[:-1][joined], sorter=order)]
        following[rows] = labels.slot[1:][joined]
        hidden = following < 0
        if not hidden.all():
            hidden |= ~self._shown(columns, np.where(hidden, slots, following), nexts)
        which = upload(hidden.nonzero()[0], columns.device)
        self._keep(slots[hidden], {key: value[which] for key, value in nexts.items()})

    def tidy(self, columns: Columns, slots: Array) -> None:
        """After the commit: drop the kept frames that this write has made needless."""
        near = np.concatenate([slots, steps_at(self.index, slots).shift(-1).slot])
        steps = steps_at(self.index, np.unique(near[self.place[near] >= 0]))
        if len(steps := steps[steps.after > 0]):
            kept = {key: self._take(key, self.place[steps.slot]) for key in self.keys}
            self._drop(steps.slot[self._shown(columns, steps.shift(1).slot, kept)])

    def gather(self, columns: Columns, key: NestedKey, steps: Steps) -> torch.Tensor:
        frames, place = columns.gather([key], steps.shift(1).slot)[key], self.place[steps.slot]
        if len(which := (place >= 0).nonzero()[0]):
            frames[upload(which, frames.device)] = self._take(key, place[which])
        return frames

    def _take(self, key: NestedKey, places: Array) -> torch.Tensor:
        return self.frames[key][upload(places, self.frames[key].device)]

    def _shown(self, columns: Columns, slots: Array, frames: Entries) -> Array:
        """Whether each of these frames is the root frame of that slot, under every key."""
        stored = columns.gather(self.keys, slots)
        return np.all([equal_rows(stored[key], frames[key]) for key in stored], axis=0)

    def _drop(self, slots: Array) -> None:
        places, self.place[slots] = self.place[slots], -1
        end = self.free_count.item() + len(places)
        self.free[end - len(places) : end], self.free_count[0] = places, end

    def reserve(self, count: int, like: Entries) -> None:
        """Grow until ``count`` places are free. ``like`` gives each key's dtype and shape."""
        if (spare := self.free_count.item()) >= count:
            return
        size = len(self.frames.get(self.keys[0], ()))
        more, self.allocation = max(count - spare, size // 4), object()
        rooms = {key: value.new_empty(more, *value.shape[1:]) for key, value in like.items()}
        self.frames = {k: torch.cat([self.frames.get(k, v[:0]), v]) for k, v in rooms.items()}
        free = np.empty(spare + size + more, np.int32)
        free[:spare], free[spare : spare + more] = self.free[:spare], np.arange(size, size + more)
        self.free, self.free_count[0] = free, spare + more

    def _keep(self, slots: Array, frames: Entries) -> None:
        if not len(slots):
            return
        self.reserve(len(slots), frames)
        self.free_count[0] -= len(slots)
        places = self.free[self.free_count.item() :][: len(slots)].copy()
        with torch.inference_mode():  # Any tensor can be written to in this mode.
            for key, value in frames.items():
                self.frames[key][upload(places, value.device)] = value
        self.place[slots] = places

    def state(self) -> dict[str, Array]:
        """The slots whose next frame is kept, and each key's frames as raw bytes."""
        slots = np.flatnonzero(self.place >= 0)
        state = {"spare_slots": slots}
        for number, key in enumerate(self.keys if len(slots) else ()):
            frames = self._take(key, self.place[slots])
            state[f"spare_frames_{number}"] = bytes_of(frames).numpy(force=True)
        return state

    def restore(self, state: dict[str, Array], columns: Columns) -> None:
        frames = {}
        for number, key in enumerate(self.keys if len(state["spare_slots"]) else ()):
            raw = torch.tensor(state[f"spare_frames_{number}"], device=columns.device)
            frames[key] = raw.view(columns.tensors[key].dtype).reshape(-1, *columns.shapes[key])
        self._keep(state["spare_slots"], frames)
