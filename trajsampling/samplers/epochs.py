"""Epochs: the part that a sampler without replacement has."""

from collections import deque
from typing import Any

import numpy as np

from ..adapter.samplers import limit_prefetch
from ..index.arrays import Array
from ..index.state import MOST_SLOTS
from ..index.steps import Steps
from ..units.eligible import EligibleAnchors, too_few


def share_of(sampler: Any) -> tuple[int, int]:
    """Its rank, and the number of ranks."""
    return getattr(sampler, "rank", 0), getattr(sampler, "world_size", 1)


class Epochs:
    """``sampler`` is whichever has the settings ``drop_last`` and ``shuffle``.

    Every rank of a distributed job keeps the whole queue and takes its share of each round. So
    their states are equal, and any one's checkpoint resumes them all.
    """

    def __init__(self) -> None:
        self.number, self._owner = 0, ""
        self.reset()

    def reset(self) -> None:
        self.queue, self.over = np.empty(0, np.int64), False  # the uids that remain
        self._earlier: deque[tuple[Array, int, bool]] = deque(maxlen=256)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_earlier": deque(maxlen=256)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, queue=state["queue"].copy())  # Ray passes arrays read-only.

    def undo(self, sampler: Any, draws: int) -> None:
        """Take back the last draws, which were prefetched and will not be used."""
        for _ in range(draws := min(draws, len(self._earlier))):
            self.queue, self.number, self.over = self._earlier.pop()
        if draws:  # Dropping dead anchors in place has left some live ones twice.
            self.queue = self.queue[np.sort(np.unique(self.queue, return_index=True)[1])]
            sampler.ran_out = self.over

    def note_earlier_draw(self, uids: Array, number: int) -> None:
        """After a load: a draw of that epoch, before all that :meth:`undo` knows of."""
        queue, later, _ = self._earlier[0] if self._earlier else (self.queue, self.number, False)
        queue = np.concatenate([uids, queue]) if number == later else uids
        self._earlier.appendleft((queue, number, False))

    def bind(self, owner: str) -> None:
        if self._owner not in ("", owner):
            raise ValueError("This sampler keeps another buffer's epoch. Give each buffer its own.")
        self._owner = owner

    def continues(self, sampler: Any, eligible: EligibleAnchors, count: int) -> bool:
        """Drop dead anchors until the queue starts with a round of live ones, or holds no more."""
        rank, ranks = share_of(sampler)
        look = wanted = count * ranks + ranks - 1  # A round may have to leave some for the last.
        while True:
            head = self.queue[:look]
            live = eligible.find(head).uid
            self.queue = self.queue[len(head) - len(live) :]
            self.queue[: len(live)] = live
            if len(live) >= wanted or len(live) == len(self.queue):
                return len(live) >= (count * ranks if sampler.drop_last else rank + 1)
            look *= 2

    def draw(
        self, sampler: Any, eligible: EligibleAnchors, count: int, rng: np.random.Generator
    ) -> Steps:
        before, (rank, ranks) = (self.queue, self.number, self.over), share_of(sampler)
        size = count * ranks
        if not self.continues(sampler, eligible, count):
            if not len(uids := eligible.all().uid):
                raise eligible.none()
            if sampler.drop_last and len(uids) < size:
                raise too_few(
                    f"Only {len(uids)} anchors are eligible, and drop_last=True needs {size}. "
                    "Write more and wait for can_sample(), or use a smaller batch_size."
                )
            if len(uids) < ranks:
                raise too_few(
                    f"Only {len(uids)} anchors are eligible for {ranks} ranks. Write more."
                )
            if (seed := getattr(sampler, "seed", None)) is not None or ranks > 1:
                rng = np.random.default_rng([seed or 0, self.number])
            self.queue = rng.permutation(uids) if sampler.shuffle else uids
            self.number += 1
        # A rank that had no last batch would leave the others waiting for its gradients.
        if 0 < len(self.queue) - size < ranks and count > 1 and not sampler.drop_last:
            size = len(self.queue) - ranks
        drawn, self.queue = self.queue[rank:size:ranks], self.queue[size:]
        self.over = not self.continues(sampler, eligible, count)
        if self.over:
            self.queue = self.queue[:0]
        self._earlier.append(before)
        sampler.ran_out = self.over
        limit_prefetch(sampler, len(self.queue) // (count * ranks))
        return eligible.find(drawn)

    def get_state(self) -> dict[str, Array]:
        pairs = np.stack(np.divmod(self.queue, MOST_SLOTS)[::-1], 1).astype(np.int32)
        return {"epoch_queue": pairs, "epoch": np.array([self.number, self.over])}

    def set_state(self, pairs: Array, epoch: Any) -> None:
        """``pairs`` has a slot and its generation for each anchor that remains."""
        self.queue = pairs[:, 1].astype(np.int64) * MOST_SLOTS + pairs[:, 0]
        self.number, self.over = int(epoch[0]), bool(epoch[1])
        self._earlier.clear()
