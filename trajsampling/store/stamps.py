"""What ``index_generation`` holds, so that a batch which comes back can be recognised.

Each value is three numbers in one int64. From the highest bits down, they are the identity of the
buffer, the number of the :class:`Drawing`, and how often the slot had been overwritten. Being an
entry of the batch, the value survives slicing, copying, pickling and a move to another device.
A value with no identity is a plain count, as TorchRL's writers give.
"""

import secrets
import zlib
from collections.abc import Iterable
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey

from ..index.arrays import Array
from ..index.compiled import Ints, kernel, touch
from ..index.priorities import COUNT
from ..index.state import State

DRAWING = 2**38 - 1 - COUNT
IDENTITY = 2**63 - 1 - DRAWING - COUNT


class Drawing(NamedTuple):
    """How a batch was drawn, as far as that matters when it comes back."""

    rebuilt: tuple[tuple[NestedKey, str], ...]  # entries that are not as stored, and the cause
    pads: bool  # whether a window may have padding
    priority_rule: tuple[str, float] | None  # per and eta, if the sampler had them

    def number(self) -> int:
        """A checksum in the bits of ``DRAWING``. It is never 0, and the same in all processes."""
        lowest = COUNT + 1
        return (1 + zlib.crc32(repr(self).encode()) % (DRAWING // lowest)) * lowest


class Stamps:
    """A buffer's identity, and the drawings that this process has seen it and its views use."""

    def __init__(
        self, identity: torch.Tensor | None = None, drawings: dict[int, Drawing] | None = None
    ) -> None:
        self.drawings = drawings or {}
        self.readers: Iterable[Any] = ()  # the buffer and its views
        self._tensor = (
            torch.zeros(1, dtype=torch.long, device="cpu") if identity is None else identity
        )
        self._array = self._tensor.numpy()  # Each sample reads it, and a tensor's item() is slow.
        if identity is None:
            self.renew()

    @property
    def identity(self) -> int:
        return self._array.item()

    def renew(self) -> None:
        """Disown every batch that has been drawn. Seeds play no part, or twins would agree."""
        lowest = DRAWING + COUNT + 1
        self._array[0] = (1 + secrets.randbelow(IDENTITY // lowest)) * lowest

    def share(self) -> None:
        if not self._tensor.is_shared():
            self._tensor = self._tensor.clone().share_memory_()
            self._array = self._tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that starts gets the same buffer. Any other pickle makes another buffer."""
        if get_spawning_popen() is None:
            return Stamps, (None, dict(self.drawings))
        self.share()
        return Stamps, (self._tensor, self.drawings)

    def split(self, stamped: Array) -> dict[int, Any]:
        """Which values have each drawing's number, or 0 if they are plain counts.

        Values of other identities are left out. In place of a mask, ``True`` means all values.
        """
        alike, found = _alike(stamped), dict[int, Any]()
        stamps = stamped if alike else stamped & ~COUNT
        for stamp in (stamps[:1] if alike else np.unique(stamps)).tolist():
            if not is_stamped(stamp):
                found[0] = alike or ~is_stamped(stamped)
            elif stamp & IDENTITY == self.identity:
                found[stamp & DRAWING] = alike or stamps == stamp
        return found


@kernel
def _alike(stamped: Ints) -> bool:
    """Whether these values differ in nothing but their counts."""
    differing = 0
    for at in range(len(stamped)):
        differing |= stamped[at] ^ stamped[0]
    return differing & ~COUNT == 0


def is_stamped(values: Any) -> Any:
    return values > DRAWING + COUNT


@kernel
def stamp_slots(state: State, slots: Ints, stamp: int, out: Ints) -> None:
    """The ``index_generation`` of each slot, in one pass, since every sample needs it."""
    for at, slot in enumerate(slots):
        touch(state.labels, slots[min(at + 48, len(slots) - 1)])  # Fetch a later label meanwhile.
        inside = 0 <= slot < len(state.labels)
        out[at] = (state.labels[slot].generation & COUNT) | stamp if inside else -1
