"""
Epochs and replacement
======================

On a fixed data set, see every window once before any window twice.

``replacement=False`` gives you the without-replacement class, with your other arguments.
"""

import torch
from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts

torch.manual_seed(0)
sampler = ts.RandomSampler(replacement=False, drop_last=False)
print(sampler)
# > SamplerWithoutReplacement(drop_last=False, shuffle=True)

# %%
# A loop over the buffer is then one epoch.

unit = ts.Sequence(3, episode_boundary="stop", layout="batch_time")
rb = ts.ReplayBuffer(storage=LazyTensorStorage(20), sampler=sampler, sample_unit=unit, batch_size=3)
rb.extend(ts.toy.episodes(6, 5))

figure, axes = pyplot.subplots(1, 2, figsize=(6.4, 3.4), layout="constrained")
for number, ax in enumerate(axes, 1):
    epoch = list(rb)
    ts.plot.windows(torch.cat(epoch), ax=ax).set_title(f"Epoch {number}")
    anchors = ts.toy.spell(torch.cat(epoch)[:, 0]).split()
    print("batches of", [len(batch) for batch in epoch], "with anchors", *sorted(anchors))
# > batches of [3, 3, 1] with anchors a0 a1 a2 a3 b0 b1 b2
# > batches of [3, 3, 1] with anchors a0 a1 a2 a3 b0 b1 b2

# %%
# The slice sampler has such a variant too. Priorities do not, and say so.

print(type(ts.SliceSampler(slice_len=3, replacement=False)).__name__)
try:
    ts.PrioritizedSampler(replacement=False)
except TypeError as error:
    print(str(error).split(". ")[0])
# > SliceSamplerWithoutReplacement
# > PrioritizedSampler has no variant with replacement=False
