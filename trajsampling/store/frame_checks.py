"""Refusing frames whose shapes or values show that they would be stacked wrongly."""

import torch
from tensordict import NestedKey

from .entries import path

_SIDE = 16  # Anything with a shorter side may be a table and no picture.
_FEW = 16  # So many records are enough for a check.


def check_frames(
    key: NestedKey, frames: torch.Tensor, following: torch.Tensor | None, dim: int, N: int
) -> bool:
    """Refuse to stack ``N`` of these ``[n, ...]`` frames along ``dim``, if that is a mistake.

    ``following`` are their next frames. Returns whether later frames need no check: frames that
    have hardly changed so far show nothing.
    """
    shape = list(frames.shape[1:])
    if len(shape) < -dim:
        raise ValueError(
            f"{key!r} has shape {shape}, which has no dimension {dim}. Use dim=-1 for vectors, "
            "or give images a channel dimension."
        )
    if N > 1 and _is_a_side_of_a_picture(key, frames, dim):
        raise ValueError(
            f"dim={dim} stacks {key!r}, of shape {shape}, along its height or width. Stack along "
            "the channels: dim=-3 for CHW images, dim=-1 for HWC. An image that has no channel "
            "dimension needs one."
        )
    if N == 1 or following is None or following.shape != frames.shape:
        return True
    settled = True
    for count in _counts(shape[dim]):
        if _shifts(frames, following, dim, count):
            if _is_a_stack(_as_stacks(frames, dim, count), _as_stacks(following, dim, count), N):
                raise ValueError(
                    f"{key!r} is already a stack of {count} frames, and would be stacked twice. "
                    "Store single frames, or write the stacks through a buffer that has "
                    "FrameStack(..., unstack=True) or FrameStack.like(catframes)."
                )
            settled = False
    return settled


def check_shift(
    key: NestedKey, stacks: torch.Tensor, following: torch.Tensor | None, dim: int, N: int
) -> bool:
    """Refuse stacks whose oldest frame leaves along another dimension, or is of another size.

    Returns whether later stacks need no check, as :func:`check_frames` does.
    """
    if N == 1 or following is None or following.shape != stacks.shape:
        return True
    changed = _first_that_change(stacks, following)
    stacks, following = stacks[changed], following[changed]
    found = [
        (count, other)
        for other in range(1 - stacks.ndim, 0)
        for count in (_counts(stacks.shape[other]) if len(changed) else ())
        if _shifts(stacks, following, other, count)
    ]
    if found and (N, dim) not in found:
        count, other = max(found, key=lambda pair: (pair[0] == N, pair[0]))
        raise ValueError(
            f"{key!r}, of shape {list(stacks.shape[1:])}, arrives as a stack of {count} frames "
            f"along dimension {other}, not of {N} along {dim}. Use FrameStack({count}, "
            f"dim={other}, unstack=True)."
        )
    return len(changed) > 0


def check_padding(
    key: NestedKey, firsts: torch.Tensor, dim: int, N: int, value: float | None
) -> None:
    """Refuse stacks of a step 0 that are padded in another way. ``None`` repeats the frame."""
    if N == 1 or not len(firsts) or firsts.ndim <= -dim or firsts.shape[dim] % N:
        return
    frames = _as_stacks(firsts, dim, N)
    padding, repeated = frames[:, :-1], frames[:, -1:]
    if (padding == (repeated if value is None else frames.new_full((), value))).all():
        return
    if (padding == repeated).all():
        fix = 'padding="same"'
    elif (padding == (constant := padding[0, 0, 0])).all():
        fix = f'padding="constant", padding_value={constant.item()}'
    else:
        return
    raise ValueError(
        f"At an episode's start, {key!r} arrives with other padding than the FrameStack would "
        f"rebuild. Give the FrameStack {fix}. If the data begins in the middle of an episode, "
        "store step numbers."
    )


def _counts(size: int) -> list[int]:
    """The numbers of frames that a stack of this size could have."""
    return [count for count in range(2, size + 1) if size % count == 0]


def _shifts(stacks: torch.Tensor, following: torch.Tensor, dim: int, count: int) -> bool:
    """Whether each step pushes the oldest of so many parts out."""
    now, then = _as_stacks(stacks, dim, count), _as_stacks(following, dim, count)
    return torch.equal(now[:, 1:], then[:, :-1])


def telling_rows(frames: torch.Tensor, following: torch.Tensor | None) -> torch.Tensor:
    """The records that are worth checking: the first few, and the first few that change."""
    rows = torch.arange(len(frames), device=frames.device)[:_FEW]
    if following is None or following.shape != frames.shape:
        return rows
    return torch.cat([rows, _first_that_change(frames, following)])


def _first_that_change(frames: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
    """The first few records whose next frame differs from their own."""
    return (frames != following).reshape(len(frames), -1).any(1).nonzero()[:_FEW, 0]


def _is_a_side_of_a_picture(key: NestedKey, frames: torch.Tensor, dim: int) -> bool:
    """A table, such as one of agents and features, may have one sign of a picture, but not two."""
    sizes = dict(zip((-1, -2, -3), reversed(frames.shape[1:]), strict=False))
    channels = sizes.pop(min((-3, -1), key=sizes.__getitem__)) if len(sizes) == 3 else 0
    if dim not in sizes or len(sizes) < 2 or min(sizes.values()) < max(_SIDE, channels + 1):
        return False
    signs = (
        "pixels" in path(key)[-1],
        frames.dtype == torch.uint8,
        channels in (1, 3, 4),
        len(set(sizes.values())) == 1,
    )
    return sum(signs) >= 2


def _as_stacks(frames: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    """``[n, count, values]``: each record cut into so many parts along ``dim``."""
    return frames.movedim(dim, 1).reshape(len(frames), count, -1)


def _is_a_stack(now: torch.Tensor, then: torch.Tensor, N: int) -> bool:
    """Other things shift too: a one-hot position, a preview of a track, a previous position."""
    count, values = now.shape[1:]
    moved = now[(now != then).flatten(1).any(1)].double().cpu()
    if not len(moved):
        return False
    parts = moved[:, 1:].flatten(0, 1)
    varied = len(parts.unique()) > 2 or len(parts.unique(dim=0)) > 2
    # At an episode's first step, all but the newest frame are the same padding.
    padded = count > 2 and bool((moved[:, :-1] == moved[:, :1]).flatten(1).all(1).any())
    if count == 2 and len(parts.unique(dim=0)) < 3:  # A start and a position agree once.
        return False
    return varied and (padded or (count == N and values > 1))
