"""What the entries of a reader's batches mean, so that a Mix joins only those that agree."""

import math
from collections.abc import Container, Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, unravel_key

from ..fields.base import Field
from ..fields.goal import Goal
from ..fields.n_step import NStep
from ..fields.offsets import Offsets
from ..store.entries import named


class Meaning(NamedTuple):
    text: str
    fits_stored: bool  # whether a stored entry of the same name can mean this too


Meanings = dict[NestedKey, Meaning]
"""For each entry of a batch that a field has made."""

_AS_STORED = Meaning("as stored", True)
_LARGEST = 256  # Settings are compared at each sample, so larger tables are left out.


def _of_n_step(field: NStep, stored: list[NestedKey]) -> Meanings:
    """A stored reward is the sum over one step, so it fits any gamma. So does ``n=1``."""
    if field.n == 1:
        return {}
    read = field.replaces(stored)
    by_default = [key for key in read if key[-1] == "reward"]
    summed = named(field.reward_keys or (), stored, strict=False) or by_default
    last = Meaning("NStep's value at the last step reached", True)
    total = Meaning(f"NStep's sum with gamma={field.gamma}", True)
    return {key: total if key in summed else last for key in read}


def _of_offsets(field: Offsets, stored: list[NestedKey]) -> Meanings:
    found = {}
    for name, offsets in field.offsets.items():
        meaning = Meaning(f"the value at Offsets {offsets}", field.out_key is not None)
        for key in named([name], stored, strict=False):
            found[key if field.out_key is None else unravel_key((field.out_key, key))] = meaning
    return found


def _as_text(setting: Any) -> str:
    """Equal values get the same text. A function, a network or a large table gets "?"."""
    if isinstance(setting, (np.generic, np.ndarray, torch.Tensor)):
        return _as_text(setting.tolist()) if math.prod(setting.shape) <= _LARGEST else "?"
    if isinstance(setting, (Mapping, Set, tuple, list)) and len(setting) > _LARGEST:
        return "?"
    if isinstance(setting, (Mapping, Set)):
        items = setting.items() if isinstance(setting, Mapping) else setting
        return f"{{{', '.join(sorted(map(_as_text, items)))}}}"
    if isinstance(setting, (tuple, list)):
        return f"[{', '.join(map(_as_text, setting))}]"
    if isinstance(setting, float):  # Seven digits, so that 0.1 is the same as a float32.
        return f"{setting:.7g}"
    return repr(setting) if setting is None or isinstance(setting, (str, int, range)) else "?"


def _of_other(field: Field, stored: list[NestedKey]) -> Meanings:
    """Any setting may change the meaning, except those that only name the entries."""
    settings = [
        f"{name}={_as_text(value)}"
        for name, value in sorted(vars(field).items())
        if name[0] != "_" and name not in ("keys", "out_key", "out_keys")
    ]
    if isinstance(field, Goal):  # A goal is a goal, however it was chosen.
        settings = []
    text = f"made by {type(field).__name__}({', '.join(settings)})"
    replaced = field.replaces(stored)
    # A field need not declare its keys. Then it is compared with fields of its own class.
    declared = field.out_keys or replaced or [f"what {type(field).__name__} writes"]
    added = dict.fromkeys(map(unravel_key, declared), Meaning(text, True))
    return added | dict.fromkeys(replaced, Meaning(text, False))


def of_fields(fields: Iterable[Field], stored: list[NestedKey]) -> Meanings:
    found: Meanings = {}
    for field in fields:
        if isinstance(field, NStep):
            found |= _of_n_step(field, stored)
        elif isinstance(field, Offsets):
            found |= _of_offsets(field, stored)
        else:
            found |= _of_other(field, stored)
    return found


def check_agreement(members: dict[int, Meanings], dropped: Container[NestedKey]) -> None:
    """Refuse members that differ on an entry, unless the batch leaves that entry out."""
    made = dict.fromkeys(key for meanings in members.values() for key in meanings)
    for key in [key for key in made if key not in dropped]:
        distinct = {meanings.get(key, _AS_STORED): n for n, meanings in members.items()}
        if all(meaning.fits_stored for meaning in distinct):
            distinct.pop(_AS_STORED, None)
        if len(distinct) > 1:
            found = [f"in member {n} it is {meaning.text}" for meaning, n in distinct.items()]
            raise ValueError(
                f"The members of the Mix disagree on {key!r}: {', and '.join(found)}. Give them "
                "the same field with the same settings, or give each field its own out_key."
            )
