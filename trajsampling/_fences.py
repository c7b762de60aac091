"""The masks and flags that keep padding and neighbouring windows out of a learner's targets."""

from __future__ import annotations

import torch
from tensordict import NestedKey

from ._arrays import Array
from ._keys import DONE_KEY, MASK_KEY
from ._units import Window
from ._values import upload

TERMINATED, TRUNCATED, NEXT_INIT = (
    ("next", "terminated"),
    ("next", "truncated"),
    ("next", "is_init"),
)


def raise_flag(
    window: Window, key: NestedKey, where: Array, like: torch.Tensor | None = None
) -> None:
    """Set a flag at these positions. A stored flag keeps its shape and dtype."""
    stored = window._entries.get(key)
    model = like if stored is None else stored
    extra = 1 if model is None else model.ndim - window._slots.ndim
    mask = upload(where.reshape(window._slots.shape + (1,) * extra), window._records.columns.device)
    if stored is None:
        window._entries[key] = mask.clone()
    elif stored.dtype == torch.bool:
        stored |= mask
    else:
        stored.masked_fill_(mask, 1)


def fence(window: Window, opens: Array, closes: Array) -> None:
    """Mark positions at which a recurrent state must restart, and after which nothing follows."""
    entries = window._entries
    raise_flag(window, "is_init", opens)
    raise_flag(window, NEXT_INIT, opens)
    if DONE_KEY not in entries:
        stored = entries.get(window._records.keys.done)
        if stored is None:
            raise_flag(window, DONE_KEY, closes & False)
        else:
            entries[DONE_KEY] = stored.reshape(*window._slots.shape, 1) != 0
    done = entries[DONE_KEY]
    if TERMINATED not in entries:
        entries[TERMINATED] = done.clone()
    terminated = entries[TERMINATED]
    if TRUNCATED not in entries:
        entries[TRUNCATED] = torch.zeros_like(terminated)
    truncated = entries[TRUNCATED]
    ends = upload(
        closes.reshape(window._slots.shape + (1,) * (terminated.ndim - window._slots.ndim)),
        done.device,
    )
    cut = (ends > terminated).view_as(truncated)
    truncated.logical_or_(cut)
    raise_flag(window, DONE_KEY, closes)


def put_masks(
    window: Window, valid: Array, burn_in: Array, learning: Array, bootstrap: Array
) -> None:
    shape = window._slots.shape
    window._put("validity_mask", valid.reshape(shape))
    window._put("burn_in_mask", burn_in.reshape(shape))
    window._put("learning_mask", learning.reshape(shape))
    window._put("bootstrap_mask", bootstrap.reshape(shape))
    window._put(MASK_KEY, learning.reshape(shape).copy())
