"""
Stacking in the environment
===========================

One frame shows no velocity, so the policy gets the last few, from TorchRL's ``CatFrames``.

The images are made channels-first, so the stack goes along ``dim=-3``: four ``[1, H, W]`` frames
make one ``[4, H, W]`` observation.
"""

import os

import torch
from matplotlib import pyplot
from tensordict.nn import TensorDictModule
from torchrl.envs import CatFrames, GrayScale, GymEnv, InitTracker, ToTensorImage, TransformedEnv

os.environ["SDL_VIDEODRIVER"] = "dummy"  # Render without a screen.
env = TransformedEnv(GymEnv("CartPole-v1", from_pixels=True))
for transform in (
    ToTensorImage(),
    GrayScale(),
    CatFrames(4, dim=-3, in_keys=["pixels"]),
    InitTracker(),
):
    env.append_transform(transform)
env.set_seed(0)

push_right = TensorDictModule(lambda: torch.tensor([0, 1]), in_keys=[], out_keys=["action"])
rollout = env.rollout(14, push_right, break_when_any_done=False)
print(rollout["pixels"].shape)
# > torch.Size([14, 4, 400, 600])

# %%
# ``CatFrames`` has state: the frames so far. A reset clears it and fills the stack with the new
# first frame, so no stack reaches into the previous episode. ``InitTracker`` marks those steps.

starts = rollout["is_init"].flatten().nonzero().flatten().tolist()
stacks = rollout["pixels"]
print("episodes start at", starts)
print("each with four equal frames:", bool((stacks[starts] == stacks[starts, :1]).all()))
# > episodes start at [0, 10]
# > each with four equal frames: True

# %%
# The pole falls, and then the second episode starts afresh.

shown = {"last step": starts[1] - 1, "after the reset": starts[1]}
figure, axes = pyplot.subplots(2, 4, figsize=(7, 4), layout="constrained")
for row, (name, step) in zip(axes, shown.items(), strict=True):
    for age, ax, frame in zip(range(-3, 1), row, stacks[step], strict=True):
        ax.imshow(frame[150:330, 220:400], cmap="gray")
        ax.set(xticks=[], yticks=[], xlabel=f"frame {age}")
    row[0].set_ylabel(name)
figure.suptitle("Two stacks, oldest frame first")

# %%
# Each step now carries eight frames, counting ``"next"``, of which one is new. The next page stores
# only that one.
