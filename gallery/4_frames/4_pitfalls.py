"""
Four ways to get frames wrong
=============================

Each of these trains without an error. Each is reproduced here, on TorchRL 0.15, and then fixed.
"""

import os
import warnings

import torch
from matplotlib import pyplot
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler, TensorStorage
from torchrl.envs import CatFrames, GymEnv

import trajsampling as ts

os.environ["SDL_VIDEODRIVER"] = "dummy"
catframes = CatFrames(4, dim=-3, in_keys=["pixels"])

# %%
# Frames bleed between windows
# ----------------------------
# A slice sampler returns its slices end to end. ``CatFrames`` restarts only at a done flag, so
# where nothing marks the joint it stacks straight across. With numbered frames:

flat = ts.toy.episodes(9, 9, pixels=True)[[2, 3, 4, 5, 12, 13, 14, 15]].refine_names("time")
print("wrong:", catframes(flat.clone())["pixels"][3:, :, 0, 0].tolist())
print("right:", ts.windowed(catframes)(flat.clone())["pixels"][:, :, 0, 0].tolist())
# > wrong: [[2, 3, 4, 5], [3, 4, 5, 13], [4, 5, 13, 14], [5, 13, 14, 15], [13, 14, 15, 16]]
# > right: [[2, 3, 4, 5], [13, 14, 15, 16]]

# %%
# With real frames, the pole jumps back upright in the middle of a stack.

env = GymEnv("CartPole-v1", from_pixels=True)
env.set_seed(0)
push_right = TensorDictModule(lambda: torch.tensor([0, 1]), in_keys=[], out_keys=["action"])
real = env.rollout(10, push_right)
for part in (real, real["next"]):
    part["pixels"] = part["pixels"][:, None, 150:330:2, 220:400:2, 1]
real["next", "done"][:] = False
flat = real[[6, 7, 8, 9, 0, 1, 2, 3]].refine_names("time")

stacks = {
    "across the joint": catframes(flat.clone())["pixels"][5],
    "windowed": ts.windowed(catframes)(flat.clone())["pixels"][0],
}
figure, axes = pyplot.subplots(2, 4, figsize=(7, 4), layout="constrained")
for row, (name, stack) in zip(axes, stacks.items(), strict=True):
    for age, ax, frame in zip(range(-3, 1), row, stack, strict=True):
        ax.imshow(frame, cmap="gray")
        ax.set(xticks=[], yticks=[], xlabel=f"frame {age}")
    row[0].set_ylabel(name)
figure.suptitle("A stack from two slices, and a stack from one")

# %%
# Stacking twice
# --------------
# If the environment stacks in place and the buffer stacks again, you get 16 channels.
# ``FrameStack.like`` sees that the frames arrive stacked, and keeps only the newest.


def stacked(data, frames):
    rb = ts.ReplayBuffer(storage=LazyTensorStorage(10), frames=frames, traj_key=None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rb.extend(data)
    pixels = rb.sample(1)["pixels"][0]
    print(list(pixels.shape), *(str(warning.message).split(". ")[0] for warning in caught))
    return pixels


from_the_env = CatFrames(4, dim=-3, in_keys=["pixels", ("next", "pixels")])(real.clone())
stacked(from_the_env, ts.FrameStack(4))
stacked(from_the_env, ts.FrameStack.like(catframes, store_next=True))
# > [16, 90, 90] 'pixels' is already a stack of 4 frames, and would be stacked twice
# > [4, 90, 90]

# %%
# The wrong dimension
# -------------------
# ``dim=-1`` is right for vectors. On CHW pixels it makes one wide image.

wide = stacked(real, ts.FrameStack(4, dim=-1))
stacked(real, ts.FrameStack(4, dim=-3))
figure, ax = pyplot.subplots(figsize=(7, 2.4), layout="constrained")
ax.imshow(wide[0], cmap="gray")
ax.set(title="dim=-1 on a CHW image", xlabel="width", ylabel="height")
# > [1, 90, 360] dim=-1 stacks 'pixels', of shape [1, 90, 90], along its height or width
# > [4, 90, 90]

# %%
# Episode starts are never drawn
# ------------------------------
# A stack made from a slice of 4 ends at step 3 or later. The policy acts on steps 0 to 2, but never
# trains on them.

data = ts.toy.episodes(20, 20, pixels=True)
sliced = ReplayBuffer(
    storage=TensorStorage(data), sampler=SliceSampler(slice_len=4), transform=ts.windowed(catframes)
)
ours = ts.ReplayBuffer(storage=TensorStorage(data), frames=ts.FrameStack(4))
for name, rb in (("slices", sliced), ("FrameStack", ours)):
    print(name, "never draw:", ts.audit(rb, batch_size=2000).never_drawn)
# > slices never draw: (0, 1, 2)
# > FrameStack never draw: ()
