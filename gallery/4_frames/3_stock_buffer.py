"""
Stacking in a stock buffer
==========================

Three ways to get stacks from TorchRL's own buffer, which give the same result.

Each samples slices of ``N`` steps, stacks along each slice, and keeps its last step. The frames are
toys, filled with ``10 * id + step``.
"""

import warnings

import torch
from matplotlib import pyplot
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import CatFrames, Compose

import trajsampling as ts

N, B, IDS = 4, 3, ("collector", "traj_ids")
catframes = CatFrames(N, dim=-3, in_keys=["pixels"], out_keys=["stack"], reset_key="_reset")


def sample(sampler, transform, batch_size):
    generator = torch.Generator().manual_seed(1)
    storage = LazyTensorStorage(30)
    rb = ReplayBuffer(storage=storage, sampler=sampler, transform=transform, generator=generator)
    rb.extend(ts.toy.episodes(8, 9, 7, pixels=True))
    return rb.sample(batch_size)


# %%
# TorchRL's helper builds the sampler and the transform for you.

transform, sampler = catframes.make_rb_transform_and_sampler(B, traj_key=IDS)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "The last dimension")  # The helper leaves time unnamed.
    helper = sample(sampler, transform, B)

# %%
# Spelled out: reshape to ``[-1, N]`` *before* ``CatFrames``, and keep ``[:, -1]`` *after* it.

both = CatFrames(
    N, dim=-3, in_keys=["pixels", ("next", "pixels")], out_keys=["stack", ("next", "stack")]
)
steps = Compose(
    lambda flat: flat.reshape(-1, N).refine_names(None, "time"), both, lambda w: w[:, -1]
)
explicit = sample(SliceSampler(slice_len=N, traj_key=IDS), steps, B * N)

# %%
# ``windowed`` does the same, checks that each row is one stretch of one episode, and pickles.

windowed = sample(SliceSampler(slice_len=N, traj_key=IDS), ts.windowed(catframes), B * N)

for key in ("stack", ("next", "stack")):
    print(torch.equal(helper[key], explicit[key]), torch.equal(helper[key], windowed[key]))
# > True True
# > True True

# %%
# Side by side:

figure, axes = pyplot.subplots(1, 3, figsize=(7.5, 2.4), layout="constrained")
ways = {"helper": helper, "explicit": explicit, "windowed": windowed}
for ax, (name, batch) in zip(axes, ways.items(), strict=True):
    values = batch["stack"][:, :, 0, 0]
    ax.imshow(values, cmap="Blues", vmin=-5, vmax=50)
    for row, column in torch.cartesian_prod(torch.arange(B), torch.arange(N)).tolist():
        ax.text(column, row, int(values[row, column]), ha="center", va="center")
    ax.set(title=name, xlabel="frame", ylabel="stack", xticks=range(N), yticks=range(B))

# %%
# None of the three ever draws an episode's first ``N - 1`` steps. :class:`trajsampling.FrameStack`
# does; see :doc:`4_pitfalls`.
