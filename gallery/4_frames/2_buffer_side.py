"""
Stacking in the buffer
======================

Store each frame once, as bytes, and still train on exactly the stacks that the policy saw.

The environment keeps its raw ``uint8`` frame under ``"pixels"``, and gives the policy a stack of
floats under ``"stack"``.
"""

import os

import gymnasium
import torch
from matplotlib import pyplot
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage
from torchrl.envs import CatFrames, GymWrapper, SerialEnv, ToTensorImage, TransformedEnv

import trajsampling as ts

os.environ["SDL_VIDEODRIVER"] = "dummy"
torch.manual_seed(0)


def small_cartpole():
    """Observations are [84, 84, 1] bytes."""
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    space = gymnasium.spaces.Dict(pixels=gymnasium.spaces.Box(0, 255, (84, 84, 1), "uint8"))

    def look(_):
        return {"pixels": env.render()[150:318:2, 216:384:2, 1:2].copy()}

    return GymWrapper(gymnasium.wrappers.TransformObservation(env, look, space))


env = TransformedEnv(SerialEnv(2, small_cartpole))
env.append_transform(ToTensorImage(in_keys=["pixels"], out_keys=["stack"], from_int=True))
env.append_transform(CatFrames(4, dim=-3, in_keys=["stack"]))
env.set_seed(0)
rollouts = [data.clone() for data in Collector(env, frames_per_batch=40, total_frames=400)]

# %%
# The buffer stores the bytes, a quarter of the size of floats, and converts only what it samples.
# Stacks under ``out_keys`` are dropped on the way in.


def to_float(pixels):
    return pixels.movedim(-1, -3) / 255


def filled(frames):
    rb = ts.ReplayBuffer(storage=LazyTensorStorage(400), frames=frames)
    for data in rollouts:
        rb.extend(data)
    return rb


once = ts.FrameStack(
    4, in_keys=["pixels"], out_keys=["stack"], transform=to_float, store_next=False
)
batch = filled(once).sample(32)
seen = torch.cat([data.reshape(-1) for data in rollouts])[batch["index"]]
print(batch["stack"].shape)
print(
    "bit-identical:", [torch.equal(batch[key], seen[key]) for key in ("stack", ("next", "stack"))]
)
# > torch.Size([32, 4, 84, 84])
# > bit-identical: [True, True]

# %%
# The two environments take turns in the storage, so an earlier frame is not always in the previous
# slot. ``("collector", "traj_ids")``, which every collector writes, is how the buffer finds it.

moving = (batch["stack"][:, 0] != batch["stack"][:, 3]).flatten(1).sum(1).argmax()
figure, axes = pyplot.subplots(2, 4, figsize=(7, 4), layout="constrained")
for row, (name, data) in zip(
    axes, {"policy saw": seen, "buffer gives": batch}.items(), strict=True
):
    for age, ax, frame in zip(range(-3, 1), row, data["stack"][moving], strict=True):
        ax.imshow(frame, cmap="gray")
        ax.set(xticks=[], yticks=[], xlabel=f"frame {age}")
    row[0].set_ylabel(name)
figure.suptitle("One stack, from the environment and from the buffer")

# %%
# Memory
# ------
# Measured as the bytes of all tensors in each buffer's ``state_dict``, in units of one raw frame
# per step. ``store_next=False`` keeps an extra frame only at an episode's last stored step.


def size(state):
    if isinstance(state, dict):
        return sum(size(value) for value in state.values())
    return state.nbytes if isinstance(state, torch.Tensor) else 0


ways = {
    "float stacks, and the raw frames": None,
    "byte frames": ts.FrameStack(4, out_keys=["stack"], transform=to_float),
    "byte frames, store_next=False": once,
}
for name, frames in ways.items():
    print(f"{name:33} {size(filled(frames).state_dict()) / (400 * 84 * 84):4.1f}")
# > float stacks, and the raw frames  34.0
# > byte frames                        2.0
# > byte frames, store_next=False      1.0
