"""The public face of the index, for use without a buffer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from . import _checks
from ._arrays import Array, changes
from ._labels import Facts
from ._layout import Layout
from ._places import Places, runs
from ._values import integers

Integers = torch.Tensor | Sequence[int]


def _column(name: str, values: Integers) -> Array:
    tensor = torch.as_tensor(values)
    return integers(name, torch.atleast_1d(tensor if tensor.numel() else tensor.long()))


class TrajectoryIndex:
    """Which stored record follows which, whatever order they were written in.

    A :class:`ReplayBuffer` keeps its own index. Use this class to get the same adjacency over
    tensors that you store yourself. It is not thread-safe, and its results are on the CPU.

    Args:
        capacity: The number of slots.

    >>> index = ts.TrajectoryIndex(8)
    >>> index.write(slots=[0, 1, 2, 3, 4], ids=[7, 9, 7, 9, 7], steps=[2, 0, 0, 1, 1])
    >>> index.runs()
    [tensor([2, 4, 0]), tensor([1, 3])]
    >>> index.window(anchors=[4], offsets=[-1, 0, 1, 2])
    (tensor([[2, 4, 0, 0]]), tensor([[ True,  True,  True, False]]))
    """

    def __init__(self, capacity: int) -> None:
        self._layout = Layout(_checks.integer("capacity", capacity, 1))

    def __len__(self) -> int:
        return len(self._layout)

    def _slots(self, name: str, values: Integers) -> Array:
        slots = _column(name, values)
        if ((slots < 0) | (slots >= self._layout.capacity)).any():
            raise IndexError(f"{name} must lie between 0 and {self._layout.capacity - 1}.")
        return slots

    def write(self, slots: Integers, ids: Integers, steps: Integers) -> None:
        """Record that ``slots`` now hold these steps. Each (id, step) may be stored only once."""
        slot = self._slots("slots", slots)
        ident, step = _column("ids", ids), _column("steps", steps)
        if not len(slot) == len(ident) == len(step) or not changes(np.sort(slot)).all():
            raise ValueError("Give each slot once, with one id and one step for each.")
        if len(slot):
            zeros = np.zeros_like(slot)
            facts = Facts(slot, zeros, ident, zeros, zeros > 0, step)
            self._layout.commit(self._layout.plan(facts, "never"))

    def runs(self) -> list[torch.Tensor]:
        """The slots of each run in step order. Runs are sorted by id, then by first step."""
        heads = runs(self._layout)
        heads = heads[np.lexsort((heads.step, self._layout.table.id[heads.row]))]
        pool = torch.from_numpy(self._layout.pool)
        return [
            pool[p : p + n + 1].long() for p, n in zip(heads.position, heads.after, strict=True)
        ]

    def window(self, anchors: Integers, offsets: Integers) -> tuple[torch.Tensor, torch.Tensor]:
        """The ``[B, T]`` slots at these offsets from each anchor, and which lie in its run.

        A position outside the run repeats the nearest slot inside it.
        """
        slots, wanted = self._slots("anchors", anchors), _column("offsets", offsets)
        if (self._layout.row[slots] < 0).any():
            raise IndexError("An anchor names a slot that has not been written.")
        at = Places(self._layout, slots)
        inside = at.clamp(wanted)
        return torch.from_numpy(at.along(inside)), torch.from_numpy(inside == wanted)
