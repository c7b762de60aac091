import functools
import pickle

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from torchrl import data as rl
from torchrl.envs import (
    CatFrames,
    Compose,
    GymEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
)

import trajsampling as ts
from trajsampling.toy import episodes

from ..helpers import IDS, buffer, cartpoles, collect, saved, sequence, spelled
from ..world import same

gymnasium.register_envs(ale_py)

WAYS = {
    "transitions": lambda: {},
    "prioritized n-step": lambda: {
        "sampler": ts.PrioritizedSampler(),
        "sample_unit": ts.NStep(3, 0.9),
    },
    "sequences": lambda: {"sample_unit": sequence(3, burn_in=2, dilation=2)},
    "across resets": lambda: {
        "sample_unit": ts.Sequence(4, burn_in=3, episode_boundary="include_reset")
    },
    "trajectories": lambda: {"sample_unit": ts.Trajectory(partial=True)},
    "goals": lambda: {"sample_unit": ts.Goal(0.9, keys=["stack"], p_current=0.2)},
    "geometric": lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(2, 5, 0.8)},
    "slices": lambda: {"sampler": ts.SliceSampler(slice_len=2)},
    "epochs": lambda: {"sampler": ts.SamplerWithoutReplacement()},
    "TorchRL's sampler": lambda: {"sampler": rl.RandomSampler()},
}


@functools.cache
def vectors(padding):
    stack = CatFrames(
        4, dim=-1, in_keys=["observation"], out_keys=["stack"], padding=padding, padding_value=7
    )
    return stack, collect(cartpoles(3, stack), 30, 8)


def assert_as_the_policy_saw(rb, writes, key, count=400):
    """Each record carries its number, by which its stacks are found in the collector's data."""
    seen = torch.cat([data.reshape(-1) for data in writes])
    seen["number"] = seen["next", "number"] = torch.arange(len(seen))
    for data, part in zip(writes, seen.split([data.numel() for data in writes]), strict=True):
        rb.extend(part.reshape(data.shape))
        batch = rb.sample(count).reshape(-1)
        assert torch.equal(batch[key], seen[key][batch["number"]])
        assert torch.equal(batch["next", key], seen["next", key][batch["next", "number"]])
    return batch, seen


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("padding", ["same", "constant"])
@pytest.mark.parametrize(("store_next", "ndim"), [(True, 1), (False, 1), (False, 2)])
def test_bit_identical_to_the_environments_stacks(way, padding, store_next, ndim):
    stack, writes = vectors(padding)
    rb = buffer(
        size=141, ndim=ndim, frames=ts.FrameStack.like(stack, store_next=store_next), **WAYS[way]()
    )
    batch, seen = assert_as_the_policy_saw(rb, writes, "stack")
    assert (
        "stack" not in rb.storage[:]
        and (("next", "observation") in rb.storage[:].keys(True)) == store_next
    )
    assert torch.equal(
        batch["next", "observation"], seen["next", "observation"][batch["next", "number"]]
    )
    if way == "epochs":  # Starts, ends and the write head were all among them.
        batch = rb.sample(400)
        assert (
            (batch["stack"][:, :4] == (7 if padding == "constant" else batch["observation"]))
            .all(1)
            .any()
        )
        assert batch["next", "done"].any() and len(seen) - 1 in batch["number"]
    if way == "goals":
        for row in batch:
            future = seen[(seen[IDS] == row[IDS]) & (seen["number"] >= row["number"])]
            stacks = torch.cat([row["stack"][None], future["next", "stack"]])
            assert torch.equal(row["goal", "stack"], stacks[row["goal_offset"]])


def shrink(pixels):
    """[..., H, W, 3] uint8 to [..., 1, 84, 84] uint8."""
    rows, columns = (torch.linspace(0, n - 1, 84).long() for n in pixels.shape[-3:-1])
    return pixels[..., rows, :, :][..., columns, :].float().mean(-1).byte().unsqueeze(-3)


def pixel_env(name, *transforms):
    class Shrink(Transform):
        def _apply_transform(self, pixels):
            return shrink(pixels)

        def _reset(self, tensordict, reset):
            return self._call(reset)

        def transform_observation_spec(self, spec):
            spec["frame"] = rl.Unbounded((*spec.shape, 1, 84, 84), dtype=torch.uint8)
            return spec

    env = SerialEnv(2, functools.partial(GymEnv, name, from_pixels=True))
    env = TransformedEnv(env, Compose(Shrink(["pixels"], ["frame"]), StepCounter(25), *transforms))
    env.set_seed(0)
    return env


@pytest.mark.parametrize("name", ["CartPole-v1", "ALE/Pong-v5"])
def test_real_pixels(name):
    stack = CatFrames(4, dim=-3, in_keys=["frame"])
    writes = collect(pixel_env(name, stack), 24, 4)
    assert not torch.equal(writes[0]["frame"][0, 9], writes[0]["next", "frame"][0, 9])

    small = [data.exclude("pixels", ("next", "pixels")) for data in writes]
    rb = ts.ReplayBuffer(
        storage=rl.LazyMemmapStorage(70), frames=ts.FrameStack.like(stack, store_next=False)
    )
    assert_as_the_policy_saw(rb, small, "frame")
    assert rb.sample(32)["frame"].shape == (32, 4, 84, 84) and rb.storage[:]["frame"].shape == (
        70,
        1,
        84,
        84,
    )

    raw = buffer(size=70, frames=ts.FrameStack(4, out_keys=["frame"], transform=shrink))
    assert_as_the_policy_saw(raw, writes, "frame", count=32)


@pytest.mark.parametrize("dim", [-1, -2, -3])
def test_any_dimension_with_constant_padding_after_the_transform(dim):
    data = episodes(3)
    frames = torch.rand(4, 2, 3, 5)
    data["pixels"], data["next", "pixels"] = frames[:3], frames[1:]
    stack = ts.FrameStack(
        2, dim=dim, padding="constant", padding_value=-1, transform=lambda x: x * 2
    )
    batch = buffer(data, sampler=ts.SamplerWithoutReplacement(shuffle=False), frames=stack).sample(
        1
    )
    assert torch.equal(batch["pixels"][0], torch.cat([-torch.ones(2, 3, 5), frames[0] * 2], dim))
    assert torch.equal(batch["next", "pixels"][0], torch.cat([frames[0] * 2, frames[1] * 2], dim))


def test_store_next_false_keeps_a_next_frame_that_differs_from_the_following_root():
    data = episodes(3, pixels=True)
    data["next", "pixels"][0] = 99
    frames = ts.FrameStack(1, store_next=False)
    rb = buffer(data, sampler=ts.SamplerWithoutReplacement(shuffle=False), frames=frames)
    assert rb.sample(3)["next", "pixels"][:, 0, 0, 0].tolist() == [99, 2, 3]
    assert len(saved(rb)["spare_slots"]) == 2
    with pytest.raises(ValueError, match="whole records"):
        rb.set_("pixels", data["pixels"] * 0)


def test_misuse_is_named():
    data = episodes(4)
    data["pixels"], data["next", "pixels"] = torch.rand(2, 4, 3, 20, 20)
    with pytest.raises(ValueError, match="unstack=False"):
        buffer(data, frames=ts.FrameStack(4, unstack=True))
    with pytest.raises(ValueError, match="no dimension -3"):
        buffer(data, frames=ts.FrameStack(4, in_keys=["observation"]))
    with pytest.raises(KeyError, match="in_keys"):
        buffer(episodes(2), frames=ts.FrameStack(4))


def observed(frames, key="pixels"):
    """One episode that goes through these frames."""
    return episodes(len(frames) - 1).set(key, frames[:-1]).set(("next", key), frames[1:])


def stacks_of(frames, N, dim):
    steps = torch.arange(len(frames))
    return torch.cat([frames[(steps - age).clamp(min=0)] for age in range(N - 1, -1, -1)], dim)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


STACKED = {  # The data, how many frames each stack has, and the FrameStack's N and dim.
    "a first step alone": lambda: (observed(stacks_of(noise(2, 1, 8, 8), 4, -3)), 4, 4, -3),
    "the middle of an episode": lambda: (observed(stacks_of(noise(12, 3), 4, -1))[5:], 4, 4, -1),
    "another N": lambda: (observed(stacks_of(noise(5, 3), 4, -1)), 4, 2, -1),
    "stacks of two": lambda: (observed(stacks_of(noise(5, 3), 2, -1)), 2, 2, -1),
    "binary images": lambda: (observed(stacks_of(noise(5, 6, 6, 2) > 0.5, 3, -1)), 3, 3, -1),
    "a still screen at first": lambda: (
        observed(stacks_of(noise(3, 1, 8, 8)[[0] * 30 + [1, 2]], 4, -3)),
        4,
        4,
        -3,
    ),
}


@pytest.mark.parametrize("name", STACKED)
def test_stacks_are_not_stacked_again(name):
    data, count, N, dim = STACKED[name]()
    rb, message = buffer(frames=ts.FrameStack(N, dim=dim)), f"already a stack of {count}.*unstack"
    filled = ts.ReplayBuffer(storage=rl.TensorStorage(data), frames=ts.FrameStack(N, dim=dim))
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            rb.extend(data)
    assert not len(rb) and not rb.storage.initialized
    with pytest.raises(ValueError, match=message):
        filled.sample(1)
    rb = buffer(data, frames=ts.FrameStack(count, dim=dim, unstack=True))
    assert len(rb) == len(data)


@pytest.mark.parametrize("padding", ["same", "constant"])
def test_an_environments_stacks_are_not_stacked_again(padding):
    data = vectors(padding)[1][0]
    with pytest.raises(ValueError, match="already a stack of 4"):
        buffer(data, frames=ts.FrameStack(4, in_keys=["stack"], dim=-1))
    with pytest.raises(ValueError, match="already a stack of 4"):
        ts.windowed(CatFrames(4, dim=-1, in_keys=["stack"]))(data[0, :8].clone())


@pytest.mark.parametrize(
    ("key", "shape", "dtype", "dim"),
    [
        ("image", (3, 20, 20), torch.float32, -1),
        ("image", (1, 20, 30), torch.uint8, -2),
        ("image", (20, 20), torch.uint8, -1),
        ("pixels", (20, 30, 3), torch.float32, -3),
    ],
)
def test_images_are_not_stacked_along_height_or_width(key, shape, dtype, dim):
    data = observed((255 * noise(5, *shape)).to(dtype), key)
    rb = buffer(frames=ts.FrameStack(4, in_keys=[key], dim=dim))
    with pytest.raises(ValueError, match="height or width.*dim=-3"):
        rb.extend(data)
    assert not rb.storage.initialized
    with pytest.raises(ValueError, match="height or width"):
        ts.windowed(CatFrames(4, dim=dim, in_keys=[key]))(data)


def test_a_dim_that_is_assigned_later_is_checked_too():
    rb = buffer(observed(noise(5, 3, 20, 20)), frames=(frames := ts.FrameStack(2)))
    frames.dim = -1
    with pytest.raises(ValueError, match="height or width"):
        rb.sample(1)


VALID = {  # The frames of one episode, and the FrameStack's N and dim.
    "channels first": (noise(5, 3, 20, 20), 4, -3),
    "channels last": (noise(5, 20, 20, 3), 4, -1),
    "more channels than rows": (noise(5, 16, 16, 20), 4, -1),
    "a still grey picture": (noise(1, 1, 20, 20).expand(5, 3, 20, 20), 3, -3),
    "agents and their features": (noise(5, 16, 32), 4, -1),
    "teams of agents": (noise(5, 3, 16, 32), 4, -1),
    "a square table": (noise(5, 20, 20), 4, -1),
    "a one-hot position that moves left": (torch.eye(8).flip(0), 4, -1),
    "a preview of a track": (noise(12).unfold(0, 4, 1), 4, -1),
    "the start and the position": (noise(2, 3)[torch.tensor([[0, 0], [0, 1]])].flatten(1), 2, -1),
    "the last position and this one": (stacks_of(noise(6, 3), 2, -1), 4, -1),
    "stacks that are only stored once": (stacks_of(noise(6, 1, 20, 20), 4, -3), 1, -3),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", VALID)
@pytest.mark.parametrize("steps_in_a_write", [1, 20])
def test_valid_frames_pass_without_a_warning(name, steps_in_a_write):
    frames, N, dim = VALID[name]
    rb = buffer(
        *observed(frames, "state").split(steps_in_a_write),
        frames=ts.FrameStack(N, in_keys=["state"], dim=dim),
    )
    assert torch.equal(rb.windows(range(len(rb)))["state"], stacks_of(frames, N, dim)[:-1])


def test_as_windows_refuses_rows_that_its_keys_show_to_be_broken():
    data = episodes(3, 3)
    data["is_init"] = data["step_count"] == 0
    for key in (IDS, "step_count", "is_init", ("next", "done")):
        assert spelled(ts.as_windows(data.select("observation", key), 3)) == [
            "a0 a1 a2",
            "b0 b1 b2",
        ]
        with pytest.raises(ValueError, match="Row 1 is not 2 consecutive"):
            ts.as_windows(data.select(key), 2)
    with pytest.raises(ValueError, match="cannot be cut"):
        ts.as_windows(data, 4)
    with pytest.raises(ValueError, match="as_windows first"):
        ts.last_step(data)


@pytest.mark.parametrize("padding", ["same", "constant"])
@pytest.mark.parametrize("sampler", [ts.SliceSampler, rl.SliceSampler])
def test_windowed_gives_the_environments_stacks_and_pickles(sampler, padding):
    stack = CatFrames(4, dim=-1, in_keys=["observation"], out_keys=["stack"], padding=padding)
    (data,) = collect(cartpoles(0, StepCounter(), stack), 100, 1)
    data["number"] = torch.arange(100)
    rb = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(100),
        sampler=sampler(slice_len=4, traj_key=IDS),
        transform=ts.windowed(stack),
    )
    rb.extend(data)
    assert "stack" in data and "stack" not in rb.storage[:]
    batch, keys = pickle.loads(pickle.dumps(rb)).sample(400), ["stack", ("next", "stack")]
    assert batch.shape == (100,) and same(batch.select(*keys), data[batch["number"]].select(*keys))


def stacked_by_gymnasium(shape, frames, padding_type="reset"):
    """A buffer that has recorded eight steps, and the stacks that the policy saw."""
    rng, space = np.random.default_rng(0), gymnasium.spaces.Box(0, 255, shape, np.uint8)
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("Pendulum-v1"),
        lambda _: rng.integers(255, size=shape, dtype=np.uint8),
        space,
    )
    env = gymnasium.wrappers.FrameStackObservation(env, 4, padding_type=padding_type)
    options = {"N": 4, "in_keys": ["observation"], "unstack": True} | frames
    env = ts.recording(env, rb := buffer(frames=ts.FrameStack(**options)))
    seen = [env.reset(seed=0)[0], *(env.step([0.0])[0] for _ in range(8))]
    return rb, torch.from_numpy(np.stack(seen[:-1]))


@pytest.mark.parametrize(
    "shape, padding_type, wrong, right, advice",
    [
        ((32, 32, 3), "reset", {}, {"dim": -4}, r"FrameStack\(4, dim=-4"),
        ((4,), "reset", {"dim": -1}, {"dim": -2}, r"FrameStack\(4, dim=-2"),
        ((20, 20), "reset", {"N": 2}, {}, r"FrameStack\(4, dim=-3"),
        ((20, 20), "zero", {}, {"padding": "constant"}, '"constant", padding_value=0'),
        ((20, 20), "reset", {"padding": "constant"}, {}, 'padding="same"'),
    ],
)
def test_stacks_that_would_be_rebuilt_wrongly_are_refused(
    shape, padding_type, wrong, right, advice
):
    with pytest.raises(ValueError, match=advice):
        stacked_by_gymnasium(shape, wrong, padding_type)
    rb, seen = stacked_by_gymnasium(shape, right, padding_type)
    assert torch.equal(rb.windows(range(8))["observation"], seen)


def test_constant_padding_of_sixteen_bit_frames():
    data = episodes(3, pixels=True)
    for key in ("pixels", ("next", "pixels")):
        data[key] = data[key].to(torch.uint16)
    frames = ts.FrameStack(3, in_keys=["pixels"], padding="constant", padding_value=60_000)
    in_order = ts.SamplerWithoutReplacement(shuffle=False)
    stacks = buffer(data, frames=frames, sampler=in_order).sample(3)["pixels"]
    assert stacks.dtype == torch.uint16
    assert stacks[:, :, 0, 0].tolist() == [[60_000, 60_000, 0], [60_000, 0, 1], [0, 1, 2]]


def test_windowed_writes_next_stacks_where_the_transform_says():
    in_keys, out_keys = ["pixels", ("next", "pixels")], ["stack", ("next", "later")]
    stack = ts.windowed(CatFrames(3, dim=-3, in_keys=in_keys, out_keys=out_keys))
    batch = stack(episodes(3, pixels=True))
    assert batch["next", "later"][:, :, 0, 0].tolist() == [[1, 2, 3]]
    assert ("next", "stack") not in batch.keys(True)
    assert not set(out_keys) & set(stack.inv(batch).keys(True))
    with pytest.raises(ValueError, match="name the same entries at the root"):
        ts.windowed(CatFrames(3, dim=-3, in_keys=[("next", "pixels")]))


def test_windowed_refuses_slices_whose_last_steps_are_marked_as_done():
    rb = buffer(
        episodes(9, pixels=True),
        sampler=ts.SliceSampler(slice_len=3),
        transform=ts.windowed(CatFrames(3, dim=-3, in_keys=["pixels"])),
    )
    with pytest.raises(ValueError, match=r"FrameStack\.like"):
        rb.sample(6)
