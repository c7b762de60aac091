"""A sample, from top to bottom: draw, plan, and then read in the fused way or the general one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict

from .._checks import is_ours
from .._settings import Settings
from ..fields.goal import Goal
from ..fields.offsets import Offsets
from ..fields.reader import Reader
from ..index.arrays import Array, check_size, some
from ..index.state import DISORDER, SIZE
from ..index.steps import Plan, Steps
from ..store.entries import Entries, nest
from ..store.joins import check_order
from ..store.programs import Programs
from ..store.records import Records
from ..store.stamps import COUNT, Drawing, stamp_slots
from ..units.base import Transition, WindowUnit
from ..units.eligible import EMPTY, EligibleAnchors, demands, too_few
from .drawings import Transformed, describe
from .fused import ReadProgram, plans_in_kernels
from .general import read_entries
from .seeding import Seeder
from .where import Where


def _is_built_in(part: object) -> bool:
    """Whether its class is one of ours, and no method has been replaced on the instance."""
    kind = type(part)
    return is_ours(kind) and not any(callable(getattr(kind, name, None)) for name in vars(part))


class Sampling:
    """Draws batches from the records. Callers hold the buffer's locks, and first call ``sync``.

    Whatever it caches can be derived from the records, and is neither pickled nor saved.
    """

    # These are set by _decide.
    _reader: Reader
    _anchor_count: Any  # for one batch; None leaves the number to the sampler
    _built_in: bool  # whether the sampler, the unit and its fields are all ours
    _draws_uniformly: bool  # whether the draw can be made without calling the sampler
    _unit_may_draw: bool  # whether the unit or one of its fields may use random numbers
    _plans_in_kernels: bool  # whether a program can plan the windows without calling the unit

    def __init__(
        self,
        records: Records,
        sampler: Any,
        unit: WindowUnit,
        where: NestedKey | None = None,
        keys: Sequence[NestedKey] | None = None,
    ) -> None:
        self.records, self.sampler, self.unit = records, sampler, unit
        self.where, self.keys = where, keys
        self._seeder = Seeder()
        self._eligible: EligibleAnchors | None = None
        self._matching_where: EligibleAnchors | None = None
        self._frame_edits = 0
        self._decided_for: tuple[Any, Any] = None, None  # a cache key and a batch size
        self.programs = Programs()
        # How the last batch was drawn: the settings then, the Drawing's number, and the Drawing.
        self._drawing: tuple[Any, int, Drawing] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampling, (self.records, self.sampler, self.unit, self.where, self.keys)

    @property
    def edits(self) -> list[Any]:
        """It changes with each edit of a setting that can affect a batch."""
        parts: list[Any] = [self.sampler, self.unit, *filter(None, [self.records.frames])]
        for part in parts:  # A user's sampler or unit may keep another unit in an attribute.
            for held in [*getattr(part, "_fields", ()), *vars(part).values()]:
                if isinstance(held, Settings) and not any(held is known for known in parts):
                    parts.append(held)
        return [(part._edits, type(part) is Offsets and part._snapshot()) for part in parts]

    @property
    def unit_in_use(self) -> WindowUnit:
        """The buffer's unit, or the sampler's own once a draw has asked for it."""
        return self.unit if self._eligible is None else self._eligible.unit

    def cache_key(self) -> list[Any]:
        """It changes whenever a batch's keys, shapes or source addresses might have changed."""
        records, unit = self.records, self.unit
        found = [records.columns, id(records.index.state), self.sampler._layout_edits]
        found += unit._layout_edits, records.frames and records.frames._layout_edits
        found.append(records.boundary_frames and records.boundary_frames.allocation)
        for field in unit._fields:  # The dict of an Offsets field can be edited in place.
            found += field._layout_edits, type(field) is Offsets and field._snapshot()
        return found

    def stamp(self, transforms: Transformed, cache_key: list[Any] | None = None) -> int:
        """The high bits of ``index_generation``: which buffer draws a batch now, and how.

        By them, a later ``write_back`` or priority update recognises the batch.
        """
        records, unit = self.records, self.unit_in_use
        if not records.allocated:  # No batch can be drawn.
            return 0
        settings = cache_key or self.cache_key(), unit._fields, transforms
        if self._drawing is None or self._drawing[0] != settings:
            drawing = describe(records, self.sampler, unit, transforms)
            self._drawing = settings, drawing.number(), drawing
        _, number, drawing = self._drawing
        records.stamps.drawings[number] = drawing
        return records.stamps.identity | number

    def sample(
        self,
        batch_size: int | None,
        generator: torch.Generator | None,
        transforms: Transformed,
        chosen: Array | None = None,
    ) -> TensorDict:
        """One batch. If slots are ``chosen``, they are the anchors, and nothing is drawn.

        ``transforms`` are those that the buffer will apply to the batch.
        """
        # Decide, unless nothing has changed since the last sample.
        counters, rng = self.records.index.state.counters, self._seeder.rng
        if not counters.item(SIZE):
            raise too_few(EMPTY)
        cache_key = self.cache_key()
        changed = (cache_key, batch_size) != self._decided_for or not self._built_in
        if changed or self.where is not None or counters.item(DISORDER):
            self._decide(batch_size)
        stamp = self.stamp(transforms, cache_key)
        needs_seed = not self.sampler._own_randomness if chosen is None else self._unit_may_draw
        if needs_seed:
            self._seeder.reseed(generator)

        # Draw.
        drawn: Any
        per_anchor: Entries
        if chosen is None and self._draws_uniformly:
            drawn, per_anchor = self._reader.anchors._uniform_slots(self._anchor_count, rng), {}
        else:
            drawn, per_anchor = self._draw(chosen)

        # Plan. A program does this itself for the usual units.
        plan = None if self._plans_in_kernels else self._plan(drawn)
        anchors = drawn if plan is None else plan.anchors.slot
        kind: Any = len(anchors), plan and plan.steps.shape
        for key, values in per_anchor.items():
            kind += key, type(values), values.dtype, values.shape

        # Read in the fused way, if a program has been bound to this kind of batch.
        # An NStep's n and gamma may have been assigned since. A very large n has no fused way.
        program = self.programs.get(kind)
        if program and (not program.n_step or program.follow_annealing()):
            return program.run(anchors, plan, per_anchor, stamp, rng)

        # Otherwise read in the general way: gather, compute the fields, and set the fences.
        plan = plan or self._plan(drawn)
        entries = read_entries(self._reader, plan, per_anchor, rng, self._reader.batch_keys)
        batch = self.as_batch(plan, entries, stamp)
        if self._plans_in_kernels or self._built_in:
            self.programs.offer(kind, partial(ReadProgram, self._reader, plan, per_anchor, batch))
        return batch

    def sample_entries(
        self, batch_size: int, generator: torch.Generator | None, keys: list[NestedKey] | None
    ) -> tuple[Plan, Entries]:
        """The general way, for callers that need the plan. ``keys`` are the entries to read."""
        if not len(self.records.index):
            raise too_few(EMPTY)
        self._decide(batch_size)
        if not self.sampler._own_randomness:
            self._seeder.reseed(generator)
        drawn, per_anchor = self._draw(None)
        plan, keys = self._plan(drawn), self._reader.keys if keys is None else keys
        return plan, read_entries(self._reader, plan, per_anchor, self._seeder.rng, keys)

    def _decide(self, batch_size: int | None) -> None:
        """Work out all that follows from the settings and the storage's layout."""
        cache_key = self.cache_key()
        self._decided_for = None, None
        eligible, self._anchor_count = self.eligible_and_count(batch_size)
        if (cache_key, eligible) != self.programs.cache_key:
            self._reader = Reader(self.records, eligible, self.keys)
            self.programs.renew((cache_key, eligible))
        check_size(self._anchor_count or 1, self._reader._record_bytes)
        unit = eligible.unit
        # Changes of settings are noticed when an attribute is assigned. A user's class can bypass
        # that, with a property for example, so with such a class every sample decides again.
        built_in_unit = all(map(_is_built_in, (unit, *unit._fields)))
        self._built_in = built_in_unit and _is_built_in(self.sampler)
        self._draws_uniformly = self._built_in and self.sampler._is_uniform
        self._unit_may_draw = not built_in_unit or Goal in map(type, unit._fields)
        self._plans_in_kernels = built_in_unit and unit is self.unit and plans_in_kernels(unit)
        self._decided_for = cache_key, batch_size

    def _draw(self, chosen: Array | None) -> tuple[Array | Plan, Entries]:
        """The anchors' slots, or a sampler's own plan; and entries with one value for each."""
        eligible = self._reader.anchors
        if chosen is not None:
            check_size(len(chosen), self._reader._record_bytes)
            return self._require_eligible(eligible, chosen).slot, {}
        drawn = self.sampler.draw(eligible, self._anchor_count, self._seeder.rng)
        drawn, per_anchor = drawn if isinstance(drawn, tuple) else (drawn, {})
        trusted = self._built_in and self.sampler._draws_only_eligible
        # A sampler that brings its own unit and plan, such as the geometric one, is not checked.
        plans_itself = isinstance(drawn, Plan) and eligible.unit is not self.unit
        if not (trusted or plans_itself):
            eligible._check_drawn(drawn, self._anchor_count, self.sampler)
        anchors = drawn.anchors if isinstance(drawn, Plan) else drawn
        for key, values in per_anchor.items():
            if getattr(values, "shape", ())[:1] != anchors.slot.shape:
                raise ValueError(f"{key!r} must be an array with one value for each anchor.")
        return drawn if isinstance(drawn, Plan) else drawn.slot, per_anchor

    def _plan(self, drawn: Array | Plan) -> Plan:
        if isinstance(drawn, Plan):
            return drawn
        eligible = self._reader.anchors
        anchors = eligible._steps(drawn)._reading(eligible.unit.history, self._reader._record_bytes)
        if not isinstance(plan := eligible.unit.plan(anchors, self._seeder.rng), Plan):
            name = type(eligible.unit).__name__
            raise TypeError(f"{name}.plan must return a Plan, such as anchors.window().")
        return plan

    def as_batch(self, plan: Plan, entries: Entries, stamp: int = 0) -> TensorDict:
        records, columns, slots = self.records, self.records.columns, plan.steps.slot
        entries["index"] = records.torchrl_index(slots)
        if type(slots) is np.ndarray:
            stamped = np.empty(slots.shape, np.int64)
            stamp_slots(records.index.state, slots.ravel(), stamp, stamped.ravel())
            entries["index_generation"] = columns.upload(stamped)
        else:  # A plan that is made on a device brings its own generations.
            entries["index_generation"] = (entries["index_generation"] & COUNT) | stamp
        shape = tuple(slots.shape)
        return nest(entries, shape, columns.groups, columns.contents.device, len(shape) == 2)

    def eligible_and_count(self, batch_size: int | None) -> tuple[EligibleAnchors, Any]:
        """The eligible anchors, and how many of them make such a batch."""
        unit, count = self.sampler.own_unit(batch_size) or (self.unit, batch_size)
        index, frames, known = self.records.index, self.records.frames, self._eligible
        if frames and frames._edits != self._frame_edits:
            known, self._frame_edits = None, frames._edits
        if known is None or known._index is not index or known._demands != demands(unit):
            where = None if self.where is None else Where(self.records, self.where)
            known = EligibleAnchors(index, unit, frames.N - 1 if frames else 0, where)
            self._eligible = known
        if known._follows_joins:
            check_order(self.records)
        if known._where:
            known._where.notice_edits()
        return known, count

    def count_matching_where(self) -> int:
        """How many records ``where`` admits, whatever else the unit asks of an anchor."""
        index, known = self.records.index, self._matching_where
        if self.where is None or not len(index):
            return len(index) - index.voids
        if known is None or known._index is not index:
            where = Where(self.records, self.where)
            known = self._matching_where = EligibleAnchors(index, Transition(), 0, where)
        known._where.notice_edits()
        return len(known)

    def can_sample(self, batch_size: int | None) -> bool:
        return len(self.records.index) > 0 and self.sampler.can_draw(
            *self.eligible_and_count(batch_size)
        )

    def _require_eligible(self, eligible: EligibleAnchors, slots: Array) -> Steps:
        if slots.max() >= (size := len(self.records.index)) or slots.min() < 0:
            raise IndexError(f"An anchor lies outside the {size} stored records.")
        if some(refused := ~eligible.admits(anchors := eligible.at(slots))):
            raise ValueError(
                f"{some(refused)} of these anchors are not eligible, the first at index "
                f"{self.records.torchrl_index(slots[refused][:1])[0].tolist()}. Choose among "
                "eligible_anchors()."
            )
        return anchors
