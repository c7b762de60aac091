"""
Whole trajectories
==================

Monte Carlo returns need all of an episode, so an episode that has lost its start will not do.

In this ring ``a`` is partly evicted, and ``d`` is still being played.
"""

from torchrl.data import LazyTensorStorage

import trajsampling as ts


def filled(unit):
    order = ts.SamplerWithoutReplacement(shuffle=False)
    rb = ts.ReplayBuffer(storage=LazyTensorStorage(14), sampler=order, sample_unit=unit)
    for rollout in ts.toy.episodes(5, 3, 6, 2, finished=False).split(4):
        rb.extend(rollout)
    return rb


rb = filled(ts.Trajectory(layout="batch_time"))
ts.plot.storage(rb).set_title("The storage")
batch = rb.sample(10)
ts.plot.windows(batch).set_title("Finished and stored whole")
print("returns:", (batch["next", "reward"][..., 0] * batch["validity_mask"]).sum(1).tolist())
# > returns: [6.0, 21.0]

# %%
# ``partial=True`` takes every run, whole or not.

runs = filled(ts.Trajectory(partial=True, layout="batch_time")).sample(10)
ts.plot.windows(runs).set_title("partial=True")

# %%
# The flat layout needs no padding. ``is_init`` marks where each trajectory begins.

flat = filled(ts.Trajectory()).sample(10)
print(ts.toy.spell(flat))
print(*flat["is_init"].flatten().int().tolist(), sep="  ")
# > b0 b1 b2 c0 c1 c2 c3 c4 c5
# > 1  0  0  1  0  0  0  0  0

# sphinx_gallery_thumbnail_number = 3
