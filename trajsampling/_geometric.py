"""Windows with a fixed history and a geometric future."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey

from . import _checks
from ._arrays import Array
from ._eligible import no_anchor
from ._geometric_kernel import Counts, kernel
from ._keys import TRAJ_KEY
from ._places import Places
from ._records import Records
from ._stock import PortableSampler
from ._units import SampleUnit, Window
from ._values import upload


class GeometricTrajectoryWindowSampler(PortableSampler):
    """Windows of ``history`` steps, an anchor, and a future of geometrically distributed length.

    Each batch draws one offset ``k``, with ``P(k)`` proportional to
    ``continuation_probability ** k``, up to ``max_future`` or the largest offset that some anchor
    allows. Its anchors are then uniform over the steps that have their history and ``k`` stored
    steps after them.

    The batch is always ``[batch_size, history + max_future + 1]``, with the anchor in column
    ``history``. Positions before step 0 and after ``k`` are padding. ``validity_mask``,
    ``future_offset`` and ``anchor_index`` have that shape too, and no flag is changed.

    It also works in TorchRL's own buffers, where both keys must be stored and each (id, step) must
    be unique.

    Args:
        history: Steps before the anchor.
        max_future: The largest offset.
        continuation_probability: At least 0 and below 1.
        traj_key: Where a stock buffer has its ids. :class:`ReplayBuffer` uses its own keys.
        step_key: Where a stock buffer has its step numbers.
        compile: ``True``, or options for ``torch.compile``, to compile the kernel as one graph.

    >>> sampler = ts.GeometricTrajectoryWindowSampler(1, 2, 0.0)  # k is always 0
    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler)
    >>> _ = rb.extend(ts.toy.episodes(1))
    >>> print(ts.toy.spell(rb.sample(1)))
    (a0) a0 (a0) (a0)
    """

    _names_time = True

    def __init__(
        self,
        history: int,
        max_future: int,
        continuation_probability: float,
        *,
        traj_key: NestedKey = TRAJ_KEY,
        step_key: NestedKey = "step_count",
        compile: bool | dict[str, Any] = False,
    ) -> None:
        self.history = _checks.integer("history", history, 0)
        self.max_future = _checks.integer("max_future", max_future, 0)
        _checks.window(self.history + self.max_future + 1)
        self.continuation_probability = _checks.number(
            "continuation_probability", continuation_probability, 1
        )
        if continuation_probability == 1:
            raise ValueError("continuation_probability must be below 1. Try 0.99.")
        self._set_keys(traj_key, step_key)
        if not isinstance(compile, (bool, dict)):
            raise TypeError(f"compile must be True, False or a dict of options, not {compile!r}.")
        self.compile = compile

    def _counts(self, records: Records) -> Counts:
        counts = self._cache.get("counts")
        if (
            counts is None
            or counts.layout is not records.layout
            or counts.host.pool is not records.layout.pool
        ):
            counts = Counts(records.layout, self.history + records.history, self.max_future)
            self._cache["counts"] = counts
        counts.refresh()
        return counts

    def _kernel(self) -> Any:
        if self.compile is not False and "kernel" not in self._cache:
            options = {} if self.compile is True else self.compile
            self._cache["kernel"] = torch.compile(kernel, **{"fullgraph": True, **options})
        return self._cache.get("kernel", kernel)

    def _window(self, records: Records, unit: SampleUnit, count: int) -> Window:
        records.check_batch(count * (self.history + self.max_future + 1))
        counts, device = self._counts(records), records.columns.device
        if counts.host.most[0] < 0:
            needs = f"{counts.need} stored steps before an anchor (or all since step 0)"
            raise no_anchor(records, self, needs)
        u = records.uniform(1 + count)
        columns = np.arange(-self.history, self.max_future + 1)
        law = self.continuation_probability, counts.need
        # Stacking frames, and gathering entries that are kept on the host, need the slots there.
        on_host = records.columns.on_cpu or records.frames or records.columns.views
        if on_host and (self.compile is False or not records.columns.on_cpu):
            drawn = kernel(np, counts.host, u, columns, *law)
        else:
            drawn = self._kernel()(
                torch, counts.on(device), upload(u, device), upload(columns, device), *law
            )
            drawn = tuple(part.numpy() for part in drawn) if on_host else drawn
        slots, valid, k = drawn
        window = Window(records, slots, slots[:, self.history], records.gather(slots))
        window._put("validity_mask", valid)
        window._put(
            "future_offset", np.full(slots.shape, k[0]) if on_host else k.repeat(slots.shape)
        )
        return window

    def _can_draw(self, records: Records, unit: SampleUnit, count: int | None) -> bool:
        return bool(self._counts(records).host.most[0] >= 0)

    def _all_anchors(self, records: Records, unit: SampleUnit, count: int | None) -> Array:
        everyone = Places(records.layout, np.arange(len(records.layout)))
        return np.flatnonzero(everyone.has_past(self.history + records.history))
