"""Priority updates, from what users pass to slots and values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import PrioritizedSampler

from ..adapter.samplers import exponent_and_floor, from_masses, priority_masses
from ..adapter.storages import entry
from ..index.arrays import Array, changes
from ..index.compiled import bind
from ..index.labels import NO_INTS
from ..index.priorities import (
    BAD_ERROR,
    BAD_PRIORITY,
    BY_ANCHOR,
    FLAT,
    NOT_WHOLE,
    PER,
    from_errors,
    set_priorities,
)
from ..read import drawings
from ..store.records import Records
from ..store.stamps import is_stamped
from ..store.values import as_array, as_priorities, magnitudes
from ..store.write import retry_then_raise

_from_errors = bind(from_errors)


def given(records: Records, index: Any, priority: Any) -> tuple[Array, Array]:
    slots, values = records.slots(index), as_priorities(priority)
    if records.storage.ndim == 2 and slots.ndim == 1 and values.ndim > 1:
        values = values.swapaxes(0, 1)  # [environment, time], for the index that extend returned
    slots, values = slots.ravel(), values.ravel()
    if len(values) not in (1, len(slots)):
        raise ValueError(f"Got {len(values)} priorities for {len(slots)} slots. Give one each.")
    if len(slots) and not 0 <= slots.min() <= slots.max() < len(records.index):
        raise IndexError(f"An index lies outside the {len(records.index)} stored records.")
    return slots, values if len(values) == len(slots) else values.repeat(len(slots))


Rule = tuple[str, float]
"""The ``per`` and ``eta`` of a sampler."""


def _rules(records: Records, stamped: Array | None, default: Rule | None) -> list[tuple[Rule, Any]]:
    """The rules that a batch was drawn under, each with a mask of its positions.

    Positions that came from another buffer, or from before a load, are under no rule.
    """
    found = []
    for number, mask in ({0: True} if stamped is None else records.stamps.split(stamped)).items():
        drawing = drawings.look_up(records, number) if number else None
        if rule := (drawing and drawing.priority_rule) or default:
            found.append((rule, mask))
    return found


def check_errors(batch: TensorDictBase, key: NestedKey) -> None:
    """Refuse the errors that an update would refuse, without a buffer."""
    errors = magnitudes(_required(batch, key, key), batch.batch_size.numel())
    if (mask := _learning(batch)) is not None:
        errors = errors[as_array(mask).ravel() != 0]
    as_priorities(errors)


def _learning(batch: TensorDictBase) -> Any:
    """The mask of the errors that count. Without a learning_mask, all but padding count."""
    mask = entry(batch, "learning_mask")
    return entry(batch, "validity_mask") if mask is None else mask


def _required(batch: TensorDictBase, name: NestedKey, key: NestedKey) -> Any:
    if (value := entry(batch, name)) is None:
        raise KeyError(
            f"The batch has no {name!r}. Pass a batch from sample(), after your loss has "
            f"written {key!r} into it."
        )
    return value


def from_batch(
    records: Records,
    batch: TensorDictBase,
    key: NestedKey,
    default: Rule | None,
    reduction: str = "max",
) -> tuple[Array, Array]:
    """The slots whose priority a batch sets, and the values. Overwritten slots are left out.

    ``default`` is for a batch whose own sampler had no rule.
    """
    stamped, count = drawings.stamps_of(batch), batch.batch_size.numel()
    if not count or not (rules := _rules(records, stamped, default)):
        return NO_INTS, np.zeros(0)
    errors = magnitudes(_required(batch, key, key), count, reduction)
    mask = _learning(batch)
    slots = records.slots(_required(batch, "index", key)).ravel()
    anchors = records.slots(_required(batch, "anchor_index", key)).ravel()
    learning = (
        np.ones(count, bool) if mask is None else as_array(mask).astype(bool, copy=False).ravel()
    )
    if not len(slots) == len(anchors) == len(learning) == count:
        raise ValueError(
            "An index or mask lacks the shape of the batch. Pass it as it was sampled."
        )
    generations, updates = NO_INTS if stamped is None else stamped, []
    for (per, eta), positions in rules:
        counted = learning if positions is True else learning & positions
        columns = [slots, anchors, generations, counted, errors]
        targets, values = np.empty(count, np.int64), np.empty(count)
        for order, length in _layouts(batch, anchors) if per == "sequence" else [(None, FLAT)]:
            cells = columns if order is None else [x[order] if len(x) else x for x in columns]
            found = _from_errors(
                records.index.state, *cells, length, PER.index(per), eta, targets, values
            )
            if found != NOT_WHOLE:
                break
        if found == BAD_ERROR:
            raise ValueError(BAD_PRIORITY)
        updates.append((targets[:found], values[:found]))
    if len(updates) == 1:
        return updates[0]
    all_targets, all_values = zip(*updates, strict=True)
    return np.concatenate(all_targets), np.concatenate(all_values)


def still_stored(records: Records, batch: TensorDictBase) -> TensorDictBase:
    """The rows that TorchRL's own update may take. A batch without stamps is left as it is."""
    stamped = drawings.stamps_of(batch)
    if stamped is None or not is_stamped(stamped).all():
        return batch
    kept = drawings.still_stored(records, records.slots(batch["index"]).ravel(), stamped)
    return batch if kept.all() else batch.reshape(-1)[torch.from_numpy(kept.nonzero()[0])]


def _layouts(batch: TensorDictBase, anchors: Array) -> Iterator[tuple[Array | None, int]]:
    """Where the windows may be, likeliest first: an order of the cells, and the kernel's length.

    The last one, sorting by anchor, fits any batch. But if an anchor was drawn twice, sorting
    merges its two windows.
    """
    shape, names = batch.batch_size, batch.names
    if len(shape) > 1 and names[-1] == "time":
        yield None, shape[-1]
    for dim in sorted(range(len(shape)), key=lambda dim: (names[dim] != "time", -dim)):
        if len(shape) > 1 and shape[dim] > 1:
            yield np.moveaxis(np.arange(len(anchors)).reshape(shape), dim, -1).ravel(), shape[dim]
    yield None, FLAT
    yield np.argsort(anchors, kind="stable"), BY_ANCHOR


def hand_over(records: Records, old: Any, new: Any) -> None:
    """Priorities belong to records. TorchRL's samplers keep theirs apart, so a swap moves them."""
    index, slots = records.index, np.arange(len(records.index))
    if old is new or not len(slots):
        return
    if isinstance(old, PrioritizedSampler) and old.alpha > 0:
        if (masses := priority_masses(old, torch.from_numpy(slots))).any():
            index.prioritize()
            set_priorities(index.state, slots, from_masses(masses, *exponent_and_floor(old)))
        vars(old)["_served"] = records.token
    if isinstance(new, PrioritizedSampler):
        returning = index.prioritized and vars(new).get("_served") == records.token
        if returning or not priority_masses(new, torch.from_numpy(slots)).any():
            values = index.state.priorities[slots] if index.prioritized else np.ones(len(slots))
            update_torchrl_sampler(records, new, slots, values)


def update_torchrl_sampler(records: Records, sampler: Any, slots: Array, values: Array) -> None:
    """Set priorities in TorchRL's sampler. A slot that is named twice takes the larger value."""
    order = np.lexsort((-values, slots))
    if len(order := order[changes(slots[order])]):
        index, priority = records.torchrl_index(slots[order]), torch.tensor(values[order]).float()
        retry_then_raise(lambda: sampler.update_priority(index, priority, storage=records.storage))
