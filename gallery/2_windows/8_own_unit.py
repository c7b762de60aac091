"""
Writing your own unit
=====================

A unit says how much of the past and future it needs, and reads what it wants.

This one makes triplets for time-contrastive learning: the step before, the anchor, and a random
step two to four ahead.
"""

import numpy as np
import torch
from torchrl.data import LazyTensorStorage

import trajsampling as ts


class Triplet(ts.SampleUnit):
    history = 1  # It reads one step back, so that step must be stored or lie before step 0.
    future = 2  # An anchor must have two stored steps after it.

    def expand(self, anchors: ts.Anchors) -> ts.Window:
        choices = np.minimum(anchors.after, 4) - 1
        ahead = 2 + (anchors.uniform() * choices).astype(int)
        offsets = np.stack([np.full_like(ahead, -1), np.zeros_like(ahead), ahead], axis=1)
        window = anchors.read(offsets)
        window["time"] = anchors.step[:, None] + offsets
        return window


# %%
# It knows nothing of slots, eviction or probabilities, and works with every anchor sampler.

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(20),
    sampler=ts.SamplerWithoutReplacement(shuffle=False),
    sample_unit=Triplet(),
    generator=torch.Generator().manual_seed(0),
)
rb.extend(ts.toy.episodes(6, 5)[1:])  # a0 is missing
batch = rb.sample(20)
ts.plot.windows(batch).set_title("Every triplet")
print("anchors:", ts.toy.spell(batch[:, 1]))
# > anchors: a2 a3 b0 b1 b2

# %%
# ``a1`` is no anchor, since its history is missing. ``b0`` is one: before step 0 there is padding.

rb.set_sampler(ts.PrioritizedSampler())
print(rb.sample(4)["priority_weight"].shape)
# > torch.Size([4, 3])
