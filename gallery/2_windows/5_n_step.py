"""
N-step targets
==============

Sum the next few rewards when sampling, so that the stored data stays one-step.

Two environments are interleaved in the storage. A toy step's reward is its step number plus 1.
"""

from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts


def every_anchor(unit):
    order = ts.SamplerWithoutReplacement(shuffle=False)
    rb = ts.ReplayBuffer(storage=LazyTensorStorage(20), sampler=order, sample_unit=unit)
    for rollout in ts.toy.environments([4], [4]).split(2, dim=1):
        rb.extend(rollout)
    return rb, rb.sample(20)


rb, spans = every_anchor(ts.Sequence(3, layout="batch_time"))
figure, axes = pyplot.subplots(2, figsize=(5, 4.6), height_ratios=[1, 8], layout="constrained")
ts.plot.storage(rb, ax=axes[0]).set_title("The storage")
ts.plot.windows(spans, ax=axes[1]).set_title("The steps that each anchor sums")

# %%
# ``NStep`` folds each of those rows into one transition. Near the end of a run it takes fewer
# steps, and says how many in ``steps_to_next_obs``, from which TorchRL's losses get their discount.

rb, batch = every_anchor(ts.NStep(3, gamma=0.5))
for row in batch[batch["collector", "traj_ids"] == 0]:
    print(
        ts.toy.spell(row),
        f"reward {row['next', 'reward'].item():.2f}",
        f"steps {row['steps_to_next_obs'].item()}",
        f"next {ts.toy.spell(row['next'])}",
        f"done {row['next', 'done'].item()}",
    )
# > a0 reward 2.75 steps 3 next a3 done False
# > a1 reward 4.50 steps 3 next a4 done True
# > a2 reward 5.00 steps 2 next a4 done True
# > a3 reward 4.00 steps 1 next a4 done True
