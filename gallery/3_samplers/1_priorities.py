"""
Priorities and weights
======================

Draw surprising windows more often, and weight them so that the average stays honest.

The first two steps of this episode are missing. With one step of burn-in, ``a2`` cannot be an
anchor, however high its priority.
"""

import torch
from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(8),
    sampler=ts.PrioritizedSampler(alpha=0.6, beta=1.0, per="sequence", eta=0.9),
    sample_unit=ts.Sequence(2, burn_in=1, layout="batch_time"),
    generator=torch.Generator().manual_seed(0),
)
index = rb.extend(ts.toy.episodes(10)[2:])
priority = torch.tensor([50.0, 1, 1, 2, 4, 8, 16, 1])
rb.update_priority(index, priority)

batch = rb.sample(50_000)
anchors = batch["anchor_index"][:, 0]
exact = priority**0.6 * (index > 0)
exact /= exact.sum()
figure, axes = pyplot.subplots(
    2, figsize=(6, 4), height_ratios=[1, 6], sharex=True, layout="constrained"
)
ts.plot.storage(rb, ax=axes[0]).set(title="How often each slot is the anchor", xlabel="")
ts.plot.offsets(anchors, exact=exact, ax=axes[1]).set_xlabel("slot")
print(
    "anchor_probability is exact:",
    torch.allclose(batch["anchor_probability"][:, 0], exact[anchors]),
)
# > anchor_probability is exact: True

# %%
# The sample leans to the later steps. With ``beta=1`` the weights undo that: the eligible steps,
# 3 to 9, have a mean of 6.

step, weight = batch["observation"][:, 1, 1], batch["priority_weight"][:, 0]
print(f"plain mean {step.mean():.0f}, weighted mean {(weight * step).sum() / weight.sum():.1f}")
# > plain mean 7, weighted mean 6.0

# %%
# After a learning step, hand the batch back with its ``td_error``. With ``per="sequence"`` the
# anchor gets ``eta * max + (1 - eta) * mean`` over the learning region. Burn-in does not count.

window = batch[anchors == 1][:1]
window["td_error"] = torch.tensor([[99.0, 10.0, -30.0]])
rb.update_tensordict_priority(window)

batch = rb.sample(1000)[:, 0]
weight = batch["priority_weight"][batch["anchor_index"] == 1][0]
print(f"new priority {weight ** (-1 / 0.6):.1f}")  # 0.9 * 30 + 0.1 * 20
# > new priority 29.0
