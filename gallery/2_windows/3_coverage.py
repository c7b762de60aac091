"""
How often is each step learned?
===============================

Uniform anchors do not make uniform steps: an episode's first step is in only one learning region.

This counts, over one epoch, the learning regions that hold each step of a 14-step episode with an
episode on either side.
"""

from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts


def epoch(policy, stride):
    rb = ts.ReplayBuffer(
        storage=LazyTensorStorage(30),
        sampler=ts.SamplerWithoutReplacement(shuffle=False),
        sample_unit=ts.Sequence(4, stride=stride, episode_boundary=policy, layout="batch_time"),
    )
    rb.extend(ts.toy.episodes(8, 14, 8))
    return rb.sample(30)


figure, axes = pyplot.subplots(3, 3, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
for row, policy in zip(axes, ["pad", "stop", "include_reset"], strict=True):
    for ax, stride in zip(row, [1, 2, 4], strict=True):
        batch = epoch(policy, stride)
        counts = batch["index"][batch["learning_mask"]].bincount()[8:22]
        ax.bar(range(14), counts, color="#56B4E9")
        ax.set_title(f"{policy}, stride {stride}", size=10)
        print(f"{policy:13} stride {stride}:", *counts.tolist())
figure.supxlabel("step of the episode")
figure.supylabel("times learned in an epoch")
# > pad           stride 1: 1 2 3 4 4 4 4 4 4 4 4 4 4 4
# > pad           stride 2: 1 1 2 2 2 2 2 2 2 2 2 2 2 2
# > pad           stride 4: 1 1 1 1 1 1 1 1 1 1 1 1 1 1
# > stop          stride 1: 1 2 3 4 4 4 4 4 4 4 4 3 2 1
# > stop          stride 2: 1 1 2 2 2 2 2 2 2 2 2 2 1 1
# > stop          stride 4: 1 1 1 1 1 1 1 1 1 1 1 1 1 1
# > include_reset stride 1: 4 4 4 4 4 4 4 4 4 4 4 4 4 4
# > include_reset stride 2: 2 2 2 2 2 2 2 2 2 2 2 2 2 2
# > include_reset stride 4: 1 1 1 1 1 1 1 1 1 1 1 1 1 1

# %%
# ``"pad"`` under-weights the start, and ``"stop"`` both ends. A stride equal to the learning length
# covers each step once. No step is left out: where the grid would skip the end of an episode,
# ``"stop"`` adds one padded window.

ts.plot.windows(epoch("stop", 4)[2:6]).set_title("stop, stride 4: the last window is padded")
