"""The fused way: a sample as a list of kernel calls that were bound once.

A batch that the general way has made shows the layout: its keys, shapes, dtypes and nesting. From
that, a program works out where each entry comes from, and binds kernels to arrays of its own. A
later sample only allocates the entries, calls the kernels in order, and wraps the result.
"""

from collections.abc import Callable
from functools import partial
from itertools import starmap
from operator import itemgetter
from struct import Struct
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict

from ..adapter import storages
from ..fields.at_start import AtStart
from ..fields.goal import Goal
from ..fields.n_step import NStep
from ..fields.offsets import Offsets
from ..fields.reader import Reader
from ..fields.return_to_go import ReturnToGo
from ..index.arrays import Array
from ..index.compiled import bind
from ..index.labels import NO_FLAGS, NO_INTS
from ..index.steps import Plan, edges
from ..store import gather
from ..store.entries import Entries, in_numpy, named, under
from ..store.keys import DONE_KEY, MASK_KEY, TERMINATED, TRUNCATED
from ..store.programs import NotFusable
from ..store.stacks import copy_stacks
from ..store.stamps import stamp_slots
from ..units.base import Transition
from ..units.sequence import Sequence
from . import general, kernels
from .bindings import MOST_POSITIONS, Bindings
from .fused_fields import LONGEST_SUM, bind_field

_FENCED = ("is_init", ("next", "is_init"), DONE_KEY, TERMINATED, TRUNCATED)


def plans_in_kernels(unit: Any) -> bool:
    """Whether kernels can compute this unit's windows. If not, a program is given its plan."""
    if type(unit) is Sequence:
        return unit.dilation == 1 and unit.rollout_boundary == "cross" and not unit.crosses_resets
    return type(unit) in (Transition, NStep, Offsets, AtStart, Goal, ReturnToGo)


class ReadProgram(Bindings):
    """It holds addresses, so it is void once the columns or the index's arrays are replaced."""

    def __init__(self, read: Reader, plan: Plan, weights: Entries, batch: TensorDict) -> None:
        super().__init__(read)
        self._example, unit = storages.leaves(batch, {}), read.anchors.unit
        tensors = all(type(v) is torch.Tensor and in_numpy(v) for v in self._example.values())
        if not all(type(values) is np.ndarray for values in weights.values()):
            raise NotFusable
        if not tensors or plan.sizes is not None or plan.steps.slot.size > MOST_POSITIONS:
            raise NotFusable
        self._fence: list[Callable[[], Any]] = []
        self._discounted_for: tuple[int, float] | None = None

        self._bind_plan(plan, weights)
        for key in read.batch_keys:
            if key not in self.made and key not in self.rows:
                self.take(key, key, self.slots)
        for field in unit._fields:
            bind_field(self, field, plan)
        if plan.opens is not None:
            self._bind_fences(plan.as_slices)
        self._bind_outputs(batch)

    def follow_annealing(self) -> bool:
        """Take up the ``NStep``'s present settings. False if its ``n`` needs the general way."""
        assert self.n_step
        n, gamma = self.n_step.n, self.n_step.gamma  # Another thread may assign them at any time.
        if n <= LONGEST_SUM and (n, gamma) != self._discounted_for:
            self._discounted_for, self.discounts[n:] = None, -1
            self.discounts[:n] = (gamma ** np.arange(n)).astype(np.float32)
            self._discounted_for = n, gamma
        return n <= LONGEST_SUM

    def run(
        self, anchors: Array, plan: Plan | None, weights: Entries, stamp: int, rng: Any
    ) -> TensorDict:
        """``plan`` is needed only for a unit that does not plan in kernels."""
        self.anchors[:], self.rng = anchors, rng
        for key, values in weights.items():
            self._weights[key][...] = values
        if plan is not None:
            self._load(plan)

        # Allocate, then run the kernels.
        out: list[Any] = [*map(torch.from_numpy, starmap(np.empty, self._allocations))]
        self._set_targets(
            *self._in_target_order([*map(torch.Tensor.data_ptr, out), *self._fixed_addresses])
        )
        for call in self.calls:
            call()
        self._stamp_slots(stamp, self._generations)
        self._emit()
        for copy, number in self._on_threads:
            copy(out[number])

        # Wrap.
        for number, shape in self._expansions:
            out[number] = out[number].expand(shape)
        if self.computed:
            out += self._compute(rng)
        return storages.assemble_levels(self._levels, out)

    # The plan

    def _bind_plan(self, plan: Plan, weights: Entries) -> None:
        unit, count, size = self.read.anchors.unit, len(plan.anchors), plan.steps.slot.size
        self.anchors, self.shape = np.zeros(count, np.int64), plan.steps.shape
        self._marks = np.zeros((6, size), bool)  # where windows open and close, then the masks
        self._entries = {key: np.array(value) for key, value in plan.entries.items()}
        if not plans_in_kernels(unit):
            (self.slots, self._steps), self._valid = (
                np.zeros((2, size), np.int64),
                np.ones(size, bool),
            )
        elif type(unit) is Sequence:
            self.slots, self._steps, self._valid = self.shifted(self.anchors, unit._offsets)
            regions = unit.layout == "flat", unit.burn_in, unit.bootstrap
            self.call(edges, self._valid, count, NO_INTS, *regions, self._marks)
        else:
            self.slots = self.anchors

        self.made |= self._entries
        if plan.valid is not None:
            self.made["validity_mask"] = self.made[MASK_KEY] = self._valid
        if plan.masks is not None:
            self.made.update(zip(general.MASKS, self._marks[2:], strict=True))
        self._generations = self.made["index_generation"] = np.zeros(size, np.int64)
        self._stamp_slots = bind(stamp_slots, self.state, self.slots)
        self.made["index"] = self._as_index(self.slots)

        window_of = np.arange(count).repeat(size // count)
        self._weights = {key: np.array(values, order="C") for key, values in weights.items()}
        for key, values in (self._weights | {"anchor_index": self._as_index(self.anchors)}).items():
            if size == count:
                self.made[key] = values
            else:
                self.rows[key] = values, window_of

    def _load(self, plan: Any) -> None:
        self.slots[:] = plan.steps.slot.ravel()
        if plan.valid is not None:
            self._valid[:] = plan.valid.ravel()
        for key, value in plan.entries.items():
            self._entries[key][...] = value
        if plan.masks is not None:
            self._steps[:], self._marks[2:] = plan.steps.step.ravel(), plan.masks.reshape(4, -1)
        if plan.opens is not None:
            self._marks[0], self._marks[1] = plan.opens.ravel(), plan.closes.ravel()

    def _as_index(self, slots: Array) -> Array:
        if self.read._columns.ndim == 1:
            return slots
        pairs = np.zeros((len(slots), 2), np.int64)
        self.calls.append(partial(np.divmod, slots, self.read._columns.width, *pairs.T))
        return pairs

    # The fences

    def _bind_fences(self, as_slices: bool) -> None:
        """The flags are gathered into an array of the program's own, and fenced there."""
        size, columns = len(self.slots), self.read._columns
        if any(columns.flagged_groups) or DONE_KEY not in self.rows:
            raise NotFusable
        flags, stored = np.zeros((5, size), bool), np.array([key in self.rows for key in _FENCED])
        for key, row in zip(_FENCED, flags, strict=True):
            if key not in self._example:  # Slices have is_init only if the records do.
                continue
            if (self._example[key].dtype, self._example[key].numel()) != (torch.bool, size):
                raise NotFusable
            self.made[key] = row
        self._fence = [bind(kernels.fence, self._marks, self._steps, stored, as_slices, flags)]

    def _compute(self, rng: np.random.Generator) -> list[Any]:
        anchors = self.read.anchors._steps(self.anchors)
        plan = Plan(anchors, self.read.anchors._steps(self.slots.reshape(self.shape)))
        outputs: Entries = {}
        for field in self.computed:
            outputs |= general.compute(field, plan, self.read, rng)
        return [outputs[key] for key in self._computed_keys]

    # The outputs

    def _bind_outputs(self, batch: TensorDict) -> None:
        example = self._example
        bound = {*self.rows, *self.stacks, *self.goals, *self.made}
        keys = [key for key in example if key in bound]
        self._computed_keys = [key for key in example if key not in keys]
        if len(keys) != len(bound):
            raise NotFusable
        declared = [key for field in self.computed for key in field.out_keys]
        if set(self._computed_keys) != set(named(declared, list(example), strict=False)):
            raise NotFusable
        self._allocations, self._expansions = [], []
        for number, key in enumerate(keys):
            shape = list(example[key].shape)
            if key in self.repeated:
                self._expansions.append((number, tuple(shape)))
                shape[1] = 1
            self._allocations.append((tuple(shape), example[key].numpy().dtype))
        self._bind_copies({key: number for number, key in enumerate(keys)})
        self._levels = storages.levels_of(batch, keys + self._computed_keys)
        del self._example

    def _bind_copies(self, numbers: dict[NestedKey, int]) -> None:
        """One call for each array of slots. Each is given the addresses of its outputs."""
        # The addresses are the outputs', then those of the flags that the fence kernel edits, and
        # last a 0, which tells a kernel to skip an output.
        flags = [key for key in _FENCED if self._fence and key in self.rows]
        self._fixed_addresses = [self.made[key].ctypes.data for key in flags] + [0]
        gathered_to = numbers | {key: len(numbers) + at for at, key in enumerate(flags)}
        targets, order = np.zeros(2 * len(numbers), np.int64), list[int]()

        def targets_of(keys: list[Any], places: dict[NestedKey, int] = gathered_to) -> Array:
            order.extend(places.get(key, -1) for key in keys)
            return targets[len(order) - len(keys) : len(order)]

        self._on_threads = []
        groups: dict[tuple[int, int], list[NestedKey]] = {}
        for key, (column, slots) in self.rows.items():
            self._check_size(numbers[key], column[:1].nbytes * len(slots))
            if gather.threads_pay(column, len(slots)):
                self._on_threads.append((gather.on_threads(column, slots), numbers[key]))
            else:
                groups.setdefault((id(slots), len(column)), []).append(key)
        for (_, capacity), keys in groups.items():
            slots, columns = self.rows[keys[0]][1], [self.rows[key][0] for key in keys]
            scratch = np.zeros((2, len(slots) + 1), np.int64)
            sources = gather.addresses(columns)
            self.call(gather.copy_rows, slots, capacity, sources, targets_of(keys), scratch)

        for key, (which, (column, rows), (other, other_rows)) in self.goals.items():
            self._check_size(numbers[key], column[:1].nbytes * len(rows))
            sources = gather.addresses([column, other])
            self.call(gather.copy_either, which, rows, other_rows, sources, targets_of([key]))

        stacks = self.read._stacks
        for names, pair in stacks.pairs.items() if stacks else ():
            wanted = {key: self.stacks[key] for key in names if key in self.stacks}
            for slots in {id(slots): slots for slots in wanted.values()}.values():
                keys = [key if wanted.get(key) is slots else None for key in names]
                rows = self._frame_rows(pair.key, slots)
                for key in filter(None, keys):
                    self._check_size(numbers[key], pair.sources.width * rows[0].size)
                self.call(copy_stacks, pair.sources, *rows, targets_of(keys))

        self.calls += self._fence
        for key, array in self.made.items():
            self._check_size(numbers[key], array.nbytes)
        sources, sizes = gather.addresses(array[None] for array in self.made.values()).T.copy()
        self._emit = bind(gather.copy_whole, sources, sizes, targets_of(list(self.made), numbers))
        self._in_target_order = itemgetter(*order)
        self._set_targets = partial(Struct(f"{len(order)}q").pack_into, targets.data, 0)

    def _frame_rows(self, key: NestedKey, slots: Array) -> tuple[Array, Array, Array]:
        """For these records, the ``past``, ``valid`` and ``following`` of ``copy_stacks``."""
        frames: Any = self.read._records.frames
        past, _, valid = self.shifted(slots, range(1 - frames.N, 1))
        if frames.store_next:
            following = self.source(under("next", key), slots)[1]
        else:
            following = self.shifted(slots, [1])[0]
        valid = valid if frames.padding == "constant" else NO_FLAGS
        return self.source(key, past)[1].reshape(-1, frames.N), valid, following

    def _check_size(self, number: int, size: int) -> None:
        """Kernels write to bare addresses, so each output must have just the size of its source."""
        shape, dtype = self._allocations[number]
        if np.prod(shape) * dtype.itemsize != size:
            raise NotFusable
