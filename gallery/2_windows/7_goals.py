"""
Future goals
============

Hindsight and contrastive methods pair each step with a state that the same episode reached later.
"""

import torch
from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts


def filled(unit):
    generator = torch.Generator().manual_seed(0)
    rb = ts.ReplayBuffer(storage=LazyTensorStorage(16), sample_unit=unit, generator=generator)
    for rollout in ts.toy.environments([8], [3, 5]).split(2, dim=1):
        rb.extend(rollout)
    return rb


rb = filled(ts.Goal(gamma=0.7))
ts.plot.storage(rb).set_title("Three episodes, interleaved")
batch = rb.sample(10_000)
episodes, steps = (batch["goal", "observation"] - batch["observation"]).T
print("goals from another episode:", episodes.count_nonzero().item())
print("goal_offset is the distance:", (steps == batch["goal_offset"]).all().item())
# > goals from another episode: 0
# > goal_offset is the distance: True

# %%
# Each anchor draws its own distance ``d``, with probability proportional to ``gamma ** (d - 1)``.
# From ``a3`` there are five states ahead. The mass beyond them is either spread over those five, or
# given to the last, as if the final state were absorbing.

weights = 0.3 * 0.7 ** torch.arange(5)
laws = {
    "renormalize": weights / weights.sum(),
    "clamp": torch.cat([weights[:4], torch.tensor([0.7**4])]),
}
figure, axes = pyplot.subplots(1, 2, figsize=(7, 2.8), sharey=True, layout="constrained")
for ax, (overflow, law) in zip(axes, laws.items(), strict=True):
    batch = filled(ts.Goal(0.7, overflow=overflow)).sample(100_000)
    offsets = batch["goal_offset"][(batch["observation"] == torch.tensor([0, 3])).all(1)]
    ts.plot.offsets(offsets, exact=[0, *law], ax=ax).set_title(overflow)
    print(overflow, torch.allclose(offsets.bincount()[1:] / len(offsets), law, atol=0.03))
# > renormalize True
# > clamp True

# %%
# Value learning often mixes in the current state (offset 0) and random states (offset -1).

offsets = filled(ts.Goal(0.7, p_current=0.2, p_random=0.3)).sample(100_000)["goal_offset"]
print(f"current {(offsets == 0).float().mean():.1f}, random {(offsets == -1).float().mean():.1f}")
# > current 0.2, random 0.3

# sphinx_gallery_thumbnail_number = 2
