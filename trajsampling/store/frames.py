"""Frame stacks, rebuilt from single stored frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from tensordict import NestedKey
from torchrl.envs import CatFrames

from .. import _checks, _settings
from ..index.arrays import Array
from .entries import Entries, under
from .frame_checks import check_frames, check_padding, check_shift, telling_rows


class FrameStack(_settings.Settings):
    """Store single frames, and sample the stacks that an env-side ``CatFrames`` would show.

    Give it to :class:`ReplayBuffer` as ``frames=``. Stacks are rebuilt at the root and under
    ``"next"``. An anchor needs ``N - 1`` more steps of history, as far as its episode had them.

    Frames that are clearly stacks already are refused, and so is a ``dim`` that is clearly an
    image's height or width. With ``unstack``, so are first writes whose stacks clearly have
    another ``N``, ``dim`` or padding.

    Args:
        N: Frames in a stack.
        in_keys: The entries that hold single frames.
        out_keys: Where the stacks go; by default ``in_keys``. Stacks that are written under a
            different key are not stored.
        dim: The (negative) dimension to concatenate along.
        padding: Before step 0, ``"same"`` repeats the first frame; ``"constant"`` uses
            ``padding_value``.
        padding_value: The value of constant padding, after ``transform``.
        transform: A function of a batch of frames, applied before stacking. It must treat each
            frame on its own.
        unstack: ``in_keys`` arrive stacked; keep only their newest frame.
        store_next: If false, a frame is stored once, not again under ``"next"``. Samples are
            the same. A buffer that is shared between processes refuses this.

    >>> rb = ts.ReplayBuffer(
    ...     storage=LazyTensorStorage(9),
    ...     sampler=ts.SamplerWithoutReplacement(shuffle=False),
    ...     frames=ts.FrameStack(3),
    ... )
    >>> _ = rb.extend(ts.toy.episodes(4, pixels=True))  # a frame's value is its step
    >>> rb.sample(4)["pixels"][:, :, 0, 0].tolist()
    [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
    """

    _stored: tuple[Sequence[NestedKey], bool] | None = None
    _rules = {
        "N": _checks.length,
        **dict.fromkeys(["in_keys", "out_keys"], _checks.keys),
        "dim": _settings.integer(-64),
        "padding": _settings.choice("same", "constant"),
        **dict.fromkeys(
            ["padding_value", "transform", "unstack", "store_next"], _settings.unchecked
        ),
    }

    def __init__(
        self,
        N: int,
        *,
        in_keys: Sequence[NestedKey] = ("pixels",),
        out_keys: Sequence[NestedKey] | None = None,
        dim: int = -3,
        padding: str = "same",
        padding_value: float = 0,
        transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
        unstack: bool = False,
        store_next: bool = True,
    ) -> None:
        self.N, self.in_keys = N, in_keys
        self.out_keys = self.in_keys if out_keys is None else out_keys
        self.dim, self.padding, self.padding_value = dim, padding, padding_value
        self.transform, self.unstack, self.store_next = transform, unstack, store_next
        self._settle()

    def _derive(self) -> None:
        if len(self.in_keys) != len(self.out_keys):
            raise ValueError("Give one of out_keys for each of in_keys.")
        if any(key[0] == "next" for key in (*self.in_keys, *self.out_keys)):
            raise ValueError('Name root keys only: their "next" entries are stacked as well.')
        if self.dim >= 0:
            raise ValueError(f"dim must count from the end (-3 for CHW images), not {self.dim}.")
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform must be a function of a tensor, not {self.transform!r}.")
        if self._stored not in (None, (self.in_keys, self.store_next)):
            raise AttributeError("in_keys and store_next decide what is stored. Use a new buffer.")
        self._inspected = False

    def _bind(self) -> None:
        self._inspected = False
        self._stored = self.in_keys, self.store_next

    @classmethod
    def like(cls, catframes: CatFrames, *, store_next: bool = True) -> FrameStack:
        """The settings of an environment's ``CatFrames``, with ``unstack`` if it works in place."""
        if not isinstance(catframes, CatFrames):
            raise TypeError(f"like() takes the environment's CatFrames, not {catframes!r}.")
        in_place = {a == b for a, b in zip(catframes.in_keys, catframes.out_keys, strict=True)}
        if len(in_place) > 1:
            raise ValueError("This CatFrames overwrites only some of its keys. Do all or none.")
        return cls(
            catframes.N,
            in_keys=catframes.in_keys,
            out_keys=catframes.out_keys,
            dim=catframes.dim,
            padding=catframes.padding,
            padding_value=catframes.padding_value,
            unstack=True in in_place,
            store_next=store_next,
        )

    def __repr__(self) -> str:
        return f"FrameStack({self.N}, in_keys={list(self.in_keys)}, dim={self.dim})"

    def _unstored(self) -> list[NestedKey]:
        """The ``out_keys`` that are dropped from a write, at the root and under "next" too."""
        keys = set(self.out_keys) - set(self.in_keys)
        return [*keys, *(under("next", key) for key in keys)]

    def _stacked(self) -> list[NestedKey]:
        """The entries that a write holds as stacks, of which the newest frame is stored."""
        keys = self.in_keys if self.unstack else ()
        return [*keys, *(under("next", key) for key in keys)]

    def _strip(self, entries: Entries, starts: Callable[[], Array]) -> None:
        """Reduce the entries of a write to single frames. ``starts`` lists its steps 0."""
        for key in self.in_keys:
            for needed in [key] if self.store_next else [key, under("next", key)]:
                if not isinstance(entries.get(needed), torch.Tensor):
                    fix = f"Choose the FrameStack's in_keys among {list(entries)}."
                    if needed != key:
                        fix = (
                            "With store_next=False, every write needs that entry. To change a "
                            "stored record, use set_at_() or write_back()."
                        )
                    raise KeyError(f"The data has no tensor {needed!r}. {fix}")
        settled = True
        for key in self.in_keys if self.unstack and not self._inspected else ():
            following = entries.get(under("next", key))
            settled &= check_shift(key, entries[key], following, self.dim, self.N)
            if not self.transform:
                value = self.padding_value if self.padding == "constant" else None
                check_padding(key, entries[key][starts().tolist()], self.dim, self.N, value)
        for key in entries.keys() & self._stacked():
            entries[key] = self._newest(key, entries[key])
        for key in self._unstored():
            entries.pop(key, None)
        if not self._inspected:
            self._inspected = all([self._inspect(key, entries) for key in self.in_keys]) and settled

    def _newest(self, key: NestedKey, stacks: torch.Tensor) -> torch.Tensor:
        if stacks.ndim <= -self.dim or stacks.shape[self.dim] % self.N:
            raise ValueError(
                f"{key!r} has shape {list(stacks.shape[1:])}, which is no stack of {self.N} along "
                f"dimension {self.dim}. For single frames, use unstack=False. A stored record "
                "has single frames, so change it with set_at_() or write_back()."
            )
        return stacks.chunk(self.N, self.dim)[-1]

    def _inspect(self, key: NestedKey, entries: Entries) -> bool:
        frames, following = entries[key], entries.get(under("next", key))
        rows = telling_rows(frames, following)
        frames = self._convert(frames[rows][None])[0]
        if following is not None:
            following = self._convert(following[rows][None])[0]
        return check_frames(key, frames, following, self.dim, self.N)

    def _convert(self, frames: torch.Tensor) -> torch.Tensor:
        """Apply ``transform`` to ``[n, m, ...]`` frames."""
        if self.transform is None:
            return frames
        return self.transform(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
