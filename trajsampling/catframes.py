"""Frame stacks in a stock buffer, whose ``SliceSampler`` returns a flat ``[B * N]`` batch."""

import numpy as np
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import CatFrames, Transform

from . import _checks
from .adapter.transforms import TransformBase
from .store.entries import under
from .store.frame_checks import check_frames, telling_rows
from .store.keys import DONE_KEY, TRAJ_KEY
from .store.values import flags, integers


def as_windows(batch: TensorDictBase, length: int) -> TensorDictBase:
    """Reshape a flat batch to ``[B, length]``, with the last dimension named ``"time"``.

    Raises:
        ValueError: A row is not consecutive steps of one trajectory, as far as the batch's ids
            (``("collector", "traj_ids")`` or ``"episode"``), ``"step_count"``, ``"is_init"`` and
            ``("next", "done")`` show.

    >>> print(ts.toy.spell(ts.as_windows(ts.toy.episodes(2, 2), 2)))
    a0 a1
    b0 b1
    """
    if batch.ndim != 1 or len(batch) % _checks.integer("length", length, 1):
        raise ValueError(
            f"A batch of shape {list(batch.shape)} cannot be cut into windows of {length}. Sample "
            f"a flat batch with SliceSampler(slice_len={length})."
        )
    found = {}
    for key in (TRAJ_KEY, "episode", "step_count", "is_init", DONE_KEY):
        if (value := batch.get(key, None)) is not None:
            read = flags if key in ("is_init", DONE_KEY) else integers
            found[key] = read(key, value).reshape(-1, length)
    broken = np.zeros((len(batch) // length, length - 1), bool)
    for key in found.keys() & {TRAJ_KEY, "episode"}:
        broken |= np.diff(found[key]) != 0
    if "step_count" in found:  # Step numbers decide: a done before the next step ends nothing.
        broken |= np.diff(found["step_count"]) != 1
    elif "is_init" in found:
        broken |= found["is_init"][:, 1:]
    elif DONE_KEY in found:
        broken |= found[DONE_KEY][:, :-1]
    if broken.any():
        raise ValueError(
            f"Row {broken.any(1).argmax()} is not {length} consecutive steps of one trajectory. "
            f"Use slice_len={length} and a sampler that knows the write order: ts.SliceSampler."
        )
    return batch.reshape(-1, length).refine_names(None, "time")


def last_step(windows: TensorDictBase) -> TensorDictBase:
    """Keep the last step of each ``[B, T]`` window: the only one whose stack is complete.

    >>> print(ts.toy.spell(ts.last_step(ts.as_windows(ts.toy.episodes(2, 2), 2))))
    a1 b1
    """
    if windows.ndim != 2:
        raise ValueError(
            f"Expected [B, T] windows, not {list(windows.shape)}. Call as_windows first."
        )
    return windows[:, -1]


class _Windowed(TransformBase):
    def __init__(self, catframes: CatFrames) -> None:
        super().__init__()
        given = dict(zip(catframes.in_keys, catframes.out_keys, strict=True))
        self.pairs = [(key, out) for key, out in given.items() if key[0] != "next"]
        following = {under("next", key): under("next", out) for key, out in self.pairs}
        if alone := [key for key in given if key[0] == "next" and key not in following]:
            raise ValueError(f"To stack {alone}, name the same entries at the root in in_keys too.")
        self.outputs = following | given
        in_keys = [*dict(self.pairs), *following]
        out_keys = [self.outputs[key] for key in in_keys]
        self.catframes = CatFrames(
            catframes.N,
            catframes.dim,
            in_keys=in_keys,
            out_keys=out_keys,
            padding=catframes.padding,
            padding_value=catframes.padding_value,
        )
        self.inspected = False

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "anchor_index" in tensordict and "learning_mask" not in tensordict:
            raise ValueError(
                "A ts.ReplayBuffer marks each slice's last step as done, and windowed() keeps only "
                "that step. Give the buffer frames=ts.FrameStack.like(catframes) in its place."
            )
        if not self.inspected:
            self.inspected = all([self._inspect(key, tensordict) for key, _ in self.pairs])
        windows = as_windows(tensordict, self.catframes.N)
        # The rows are whole, so a done inside one is a collector's cut, and no reset.
        done = windows.get(DONE_KEY)
        windows = self.catframes(windows.set(DONE_KEY, done.new_zeros(*windows.shape, 1).bool()))
        return last_step(windows.set(DONE_KEY, done))

    def _inspect(self, key: NestedKey, batch: TensorDictBase) -> bool:
        frames, following = batch[key], batch[under("next", key)]
        rows = telling_rows(frames, following)
        return check_frames(
            key, frames[rows], following[rows], self.catframes.dim, self.catframes.N
        )

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.exclude(*(out for key, out in self.outputs.items() if key != out))


def windowed(catframes: CatFrames) -> Transform:
    """A picklable transform: :func:`as_windows`, this ``CatFrames``, then :func:`last_step`.

    It turns ``B * N`` records from a ``SliceSampler(slice_len=N)`` into ``B`` stacks, at the root
    and under ``"next"``. Stacks that are written under other keys than the frames are not stored.
    An episode's first ``N - 1`` steps end no slice, so they are never drawn; :class:`FrameStack`
    has no such gap. This transform is for TorchRL's own ``ReplayBuffer``. Give a
    :class:`ReplayBuffer` of this package ``frames=FrameStack.like(catframes)`` in its place.

    >>> from torchrl.envs import CatFrames
    >>> stack = ts.windowed(CatFrames(3, dim=-3, in_keys=["pixels"]))
    >>> stack(ts.toy.episodes(6, pixels=True))["pixels"][:, :, 0, 0].tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    if not isinstance(catframes, CatFrames):
        raise TypeError(f"windowed() takes a CatFrames, not {catframes!r}.")
    return _Windowed(catframes)
