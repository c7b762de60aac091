"""
Anatomy of a sequence
=====================

A recurrent learner wants some steps to warm up on, some to learn from, and one to bootstrap from.

Here is every window of one five-step episode. Drawing without replacement and without shuffling
lists them in order.
"""

from torchrl.data import LazyTensorStorage

import trajsampling as ts


def every_window(unit, steps=5):
    order = ts.SamplerWithoutReplacement(shuffle=False)
    rb = ts.ReplayBuffer(storage=LazyTensorStorage(20), sampler=order, sample_unit=unit)
    rb.extend(ts.toy.episodes(steps))
    return rb.sample(20)


batch = every_window(ts.Sequence(3, burn_in=2, bootstrap=1, layout="batch_time"))
ts.plot.windows(batch).set_title("Sequence(3, burn_in=2, bootstrap=1)")

# %%
# Masks
# -----
# Three masks partition the valid positions. TorchRL's losses read ``("collector", "mask")``, which
# equals ``learning_mask``. This is the window on ``a1``:

window = batch[1]
print(ts.toy.spell(window))
for key in ("validity_mask", "burn_in_mask", "learning_mask", "bootstrap_mask"):
    print(f"{key:15}", window[key].int().tolist())
# > (a0) a0 a1 a2 a3 a4
# > validity_mask   [0, 1, 1, 1, 1, 1]
# > burn_in_mask    [0, 1, 0, 0, 0, 0]
# > learning_mask   [0, 0, 1, 1, 1, 0]
# > bootstrap_mask  [0, 0, 0, 0, 0, 1]

# %%
# Fences
# ------
# Padding is fenced off with flags. A recurrent module restarts at ``is_init``, and a value
# estimator stops at ``done``, so both are right without knowing about padding.

print("is_init", batch[0]["is_init"].flatten().int().tolist(), ts.toy.spell(batch[0]))
print("done   ", batch[3]["next", "done"].flatten().int().tolist(), ts.toy.spell(batch[3]))
# > is_init [1, 1, 1, 0, 0, 0] (a0) (a0) a0 a1 a2 a3
# > done    [0, 0, 0, 1, 1, 1] a1 a2 a3 a4 (a4) (a4)

# %%
# Stride and dilation
# -------------------
# ``stride`` thins out the anchors, and ``dilation`` spreads out the steps within a window.

spread = ts.Sequence(3, burn_in=1, stride=3, dilation=2, layout="batch_time")
ts.plot.windows(every_window(spread, steps=12)).set_title("stride=3, dilation=2")
