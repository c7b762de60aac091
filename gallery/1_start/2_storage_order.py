"""
Storage order is not time order
===============================

Which record comes after this one? In a replay buffer, often not the one in the next slot.

These pages use toy records that spell their own name: ``b2`` is step 2 of trajectory ``b``. Two
environments write three steps at a time into a ring of 15 slots, which wraps.
"""

import torch
from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(15),
    sampler=ts.SamplerWithoutReplacement(shuffle=False),
    sample_unit=ts.Sequence(5, layout="batch_time"),
)
for rollout in ts.toy.environments([9], [4, 5]).split(3, dim=1):
    rb.extend(rollout)

figure, axes = pyplot.subplot_mosaic(
    "ss;ne", figsize=(7, 3.4), height_ratios=[1, 3], layout="constrained"
)
ts.plot.storage(rb, ax=axes["s"]).set_title("What is stored")
naive = rb[:][torch.tensor([[3], [6], [7]]) + torch.arange(5)]
ts.plot.windows(naive, ax=axes["n"]).set_title("Reading the next slots")
ts.plot.windows(rb.sample(15)[[3, 6, 7]], ax=axes["e"]).set_title("Following the index")

# %%
# Reading on from a slot mixes trajectories, and nothing would raise an error. The index groups the
# slots into *runs*: longest stretches of consecutive steps that are all stored. Here it is on its
# own, told which step each slot holds.

stored = rb[:]
index = ts.TrajectoryIndex(15)
index.write(range(15), stored["collector", "traj_ids"], stored["step_count"])
for run in index.runs():
    print(ts.toy.spell(stored[run]), "in slots", run.tolist())
# > a3 a4 a5 a6 a7 a8 in slots [6, 7, 8, 12, 13, 14]
# > b0 b1 b2 b3 in slots [3, 4, 5, 9]
# > c0 c1 c2 c3 c4 in slots [10, 11, 0, 1, 2]

# %%
# Steps ``a0`` to ``a2`` were evicted, so that run starts late. Overwriting a record makes a hole,
# and a hole splits a run. No window jumps it.

rb[8] = ts.toy.episodes(1, first_id=3)[0]
ts.plot.storage(rb).set_title("d0 has replaced a5")
windows = rb.sample(15)[[6, 7, 12]]
ts.plot.windows(windows).set_title("Windows stop at the hole")
print(ts.toy.spell(windows))
# > a3 a4 (a4) (a4) (a4)
# > a4 (a4) (a4) (a4) (a4)
# > a6 a7 a8 (a8) (a8)
