"""The masks and flags that keep padding and neighbouring windows out of a learner's targets."""

from __future__ import annotations

from typing import Any

import numpy as np
from tensordict import NestedKey

from ._arrays import Array
from ._keys import DONE_KEY, MASK_KEY
from ._units import Window
from ._values import upload

TERMINATED, TRUNCATED = ("next", "terminated"), ("next", "truncated")
_MASKS = ("burn_in_mask", "learning_mask", "bootstrap_mask", MASK_KEY)


def raise_flag(window: Window, key: NestedKey, where: Any, like: NestedKey | None = None) -> None:
    """Set a flag at these positions. A stored flag keeps its shape and dtype.

    A missing one is made boolean, in the shape of the entry ``like`` or else ``[..., 1]``.
    """
    flag = window._entries.get(key)
    if flag is None:
        model = window._entries.get(like)
        shape = (*window._slots.shape, 1) if model is None else model.shape
        made = where.reshape(shape)
        window._put(key, made.astype(bool) if isinstance(made, np.ndarray) else made != 0)
    elif isinstance(flag, np.ndarray):
        np.logical_or(flag, where.reshape(flag.shape), out=flag, casting="unsafe")
    else:
        flag.logical_or_(upload(where, flag.device).reshape(flag.shape))


def fence(window: Window, opens: Array, closes: Array) -> None:
    """Mark positions at which a recurrent state must restart, and after which nothing follows."""
    entries = window._entries
    raise_flag(window, "is_init", opens)
    raise_flag(window, ("next", "is_init"), opens)
    if DONE_KEY not in entries:
        raise_flag(window, DONE_KEY, entries.get(window._records.keys.done, closes & False))
    if TERMINATED not in entries:
        raise_flag(window, TERMINATED, entries[DONE_KEY], like=DONE_KEY)
    terminated = entries[TERMINATED]
    ends = closes if isinstance(terminated, np.ndarray) else upload(closes, terminated.device)
    raise_flag(window, TRUNCATED, ends > terminated.reshape(closes.shape), like=DONE_KEY)
    raise_flag(window, DONE_KEY, closes)


def regions(burn_in: int, learn_length: int, bootstrap: int) -> Array:
    """``[4, 1, T]``: the columns in which each mask can hold."""
    region = np.arange(3).repeat([burn_in, learn_length, bootstrap])
    return region == np.array([0, 1, 2, 1])[:, None, None]


def put_masks(window: Window, valid: Array, columns: Array) -> None:
    masks = (valid & columns).reshape(4, *window._slots.shape)
    window._put("validity_mask", valid.reshape(window._slots.shape))
    for key, mask in zip(_MASKS, masks, strict=True):
        window._put(key, mask)
