"""
Geometric future windows
========================

Pair a history with a future whose distance is distributed as a discount would weight it.

Each batch draws one offset ``k``, and then anchors that have ``k`` steps after them. The shape is
fixed: what lies past ``k``, or before step 0, is padding.
"""

import torch
from torchrl.data import LazyTensorStorage

import trajsampling as ts

history, max_future, p, length = 3, 8, 0.8, 12
rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(100),
    sampler=ts.GeometricTrajectoryWindowSampler(history, max_future, p),
    generator=torch.Generator().manual_seed(0),
    batch_size=6,
)
rb.extend(ts.toy.environments([length], [length], [length]))
batches = [rb.sample() for _ in range(5000)]
offsets = torch.stack([batch["future_offset"][0, 0] for batch in batches])

batch = batches[offsets.tolist().index(4)]
ts.plot.windows(batch).set_title("A batch with offset k = 4")
print(batch.shape)
# > torch.Size([6, 12])

# %%
# The offset
# ----------
# ``P(k)`` is proportional to ``p ** k``.

k = torch.arange(max_future + 1)
law = p**k / (p**k).sum()
ts.plot.offsets(offsets, exact=law).set_title("Offsets of 5,000 batches")
print("within 0.02 of the law:", torch.allclose(offsets.bincount() / 5000, law, atol=0.02))
# > within 0.02 of the law: True

# %%
# The mask
# --------
# The position ``j`` steps after the anchor is valid when ``k >= j``. The one ``j`` steps before it
# is valid when the anchor's step is at least ``j``, and that step is uniform over ``length - k``
# values.

future = [law[j:].sum() for j in k]
past = [(law * (1 - j / (length - k))).sum() for j in range(history, 0, -1)]
exact = torch.tensor(past + future)
ts.plot.masks(batches, key="validity_mask", exact=exact).set_title("The anchor is at position 3")
sampled = torch.cat([batch["validity_mask"] for batch in batches]).float().mean(0)
print("within 0.02 of the law:", torch.allclose(sampled, exact, atol=0.02))
# > within 0.02 of the law: True

# %%
# Padding repeats step ``t + k``, so ``batch[:, -1]`` is always the future and ``batch[:, history]``
# the anchor. Try other settings in the :doc:`distribution explorer </explore_distributions>`.
