"""
Episode and rollout boundaries
==============================

What should a window do when its episode ends, or the write that it came from?

One environment plays episodes of 5 and 2 steps. These are all the windows under each episode
policy: pad beyond the end, stop early, or go on into the next episode.
"""

from matplotlib import pyplot
from torchrl.data import LazyTensorStorage

import trajsampling as ts


def compare(writes, option, policies):
    figure, axes = pyplot.subplots(1, 3, figsize=(8, 3.4), layout="constrained")
    for ax, policy in zip(axes, policies, strict=True):
        rb = ts.ReplayBuffer(
            storage=LazyTensorStorage(20),
            sampler=ts.SamplerWithoutReplacement(shuffle=False),
            sample_unit=ts.Sequence(3, layout="batch_time", **{option: policy}),
        )
        for write in writes:
            rb.extend(write)
        batch = rb.sample(20)
        ts.plot.windows(batch, ax=ax).set(title=policy, ylim=(6.6, -0.6))
        print(f"{policy}: anchors", ts.toy.spell(batch[:, 0]))
    figure.suptitle(option)


compare([ts.toy.episodes(5, 2)], "episode_boundary", ["pad", "stop", "include_reset"])
# > pad: anchors a0 a1 a2 a3 a4 b0 b1
# > stop: anchors a0 a1 a2 b0
# > include_reset: anchors a0 a1 a2 a3 a4 b0 b1

# %%
# Episode ``b`` is too short for a learning region. ``"stop"`` still gives it one window, unless you
# ask for ``short_sequence="drop"``.
#
# A *rollout* is the records of one ``extend``. Windows cross from one into the next by default. If
# the policy changed in between and that matters to you, cut there too. Here one episode of 7 steps
# arrives as 4 and then 3:

compare(ts.toy.episodes(7).split(4), "rollout_boundary", ["cross", "pad", "stop"])
# > cross: anchors a0 a1 a2 a3 a4 a5 a6
# > pad: anchors a0 a1 a2 a3 a4 a5 a6
# > stop: anchors a0 a1 a4 a5 a6
