r"""
Composing fields
================

Each input of a loss has its own steps. Name them one by one, and only those are read.

Needs: only this package.

Take a recurrent agent that also predicts where it will be. Its loss reads observations over a
:term:`window`, 2-step returns, the observation four steps on, and the action before each step. To
start the network, it reads the recurrent state that the actor had at the window's first step.

You could draw one window that is long enough for all of these, and slice it. But then every entry
is read at every position, and each slice needs its own care at the end of an episode. A
:term:`field` for each input has neither fault.

One field for each input
------------------------

Two of the fields here are new. :class:`~trajsampling.Offsets` reads an entry a fixed number of
steps from each position, and :class:`~trajsampling.AtStart` reads one at the window's first
position only. So that we can see where each value came from, our actions and states hold their own
step.
"""

import torch
from matplotlib import pyplot
from torchrl.data import LazyTensorStorage, TensorStorage
from torchrl.modules import GRUModule, set_recurrent_mode

import trajsampling as ts

data = ts.toy.episodes(12)  # The reward at step t is t + 1.
data["action"] = data["state"] = torch.arange(12)

unit = ts.Sequence(2, burn_in=2, layout="batch_time").with_fields(
    ts.NStep(2, gamma=1.0),
    ts.Offsets({"observation": 4}, out_key="later"),
    ts.Offsets({"action": -1}, out_key="before"),
    ts.AtStart("state"),
)
rb = ts.ReplayBuffer(storage=TensorStorage(data), sample_unit=unit)

# %%
# ``rb.windows`` gives the batch on :term:`anchors <anchor>` that you choose, which is the way to
# look at a new unit. Here is the window on ``a5``.

window = rb.windows([5])[0]
read_from = {
    "observation": window["observation"][:, 1],
    "next observation": window["next", "observation"][:, 1],
    "later observation": window["later", "observation"][:, 1],
    "action before": window["before", "action"],
    "state": window["state"],
}
for name, steps in read_from.items():
    print(f"{name:18}", *steps.int().tolist())
# > observation        3 4 5 6
# > next observation   5 6 7 8
# > later observation  7 8 9 10
# > action before      2 3 4 5
# > state              3 3 3 3

# The figure.
ax = pyplot.subplots(figsize=(6.4, 2.8), layout="constrained")[1]
ax.axvspan(2.5, 6.5, color="#EEEEEE")
ax.text(4.5, -0.75, "the window", ha="center", va="center")
for row, steps in enumerate(read_from.values()):
    ax.plot(steps, [row] * 4, "s", markersize=16, color="#0072B2")
ax.set_yticks(range(5), list(read_from))
ax.set(title="Each entry reads its own steps", xlabel="step", xticks=range(12), ylim=(4.6, -1.1))
ax.spines[["top", "right"]].set_visible(False)
pyplot.show()

# %%
# Three of the five reach outside the window. They follow the episode, and it does not matter to
# them where the window ends. Each reads the stored records, never another field's output, so their
# order makes no difference. An ``out_key`` puts the result in a group of its own; without one,
# ``Offsets`` replaces the entry.
#
# Together they decide the anchors
# --------------------------------
#
# A field that looks ahead can stop at the end of the :term:`run`, and say so. One that looks back
# cannot tell you what has been :term:`evicted <eviction>`, so its steps must be there. If field
# :math:`i` looks :math:`h_i` steps back from each position, an anchor needs
#
# .. math::
#
#    H = \text{burn-in} + \max_i h_i
#
# stored steps before it, or all since step 0. Here :math:`H = 2 + 1`. If ``a0`` and ``a1`` are
# gone, the first anchor is ``a5``.

ring = ts.ReplayBuffer(storage=LazyTensorStorage(10), sample_unit=unit)
for rollout in data.split(4):
    ring.extend(rollout)
batch = ring.windows(ring.eligible_anchors())
print(*sorted(batch["step_count"][:, 2, 0].tolist()))
# > 5 6 7 8 9 10 11

# %%
# Let us check every one of those windows against plain arithmetic. Beyond the last step,
# ``Offsets`` repeats it and raises a flag.

right = []
for position in batch[batch["validity_mask"]]:
    t = position["step_count"].item()
    right += [
        position["next", "reward"] == sum(step + 1 for step in range(t, min(t + 2, 12))),
        position["later", "observation"][1] == min(t + 4, 11),
        position["later", "observation_is_pad"] == (t + 4 > 11),
        position["before", "action"] == t - 1,
    ]
print(len(right), "checks:", all(right))
# > 108 checks: True

# %%
# A state is needed once
# ----------------------
#
# A stored recurrent state is often the largest part of a record. An LSTM of 512 units has 4 KB of
# it, so 64 windows of 120 steps would copy 31 MB. Yet the network takes only the first, and
# computes the rest. ``AtStart`` reads that one, and repeats it without a copy. The outputs are the
# same:

gru = GRUModule(input_size=2, hidden_size=512, in_key="observation", out_key="memory")
data = ts.toy.episodes(200).set("recurrent_state", torch.randn(200, 1, 512))
full = ts.Sequence(80, burn_in=40, layout="batch_time")

outputs = []
for name, unit in (
    ("in full", full),
    ("at the start", full.with_fields(ts.AtStart("recurrent_state"))),
):
    batch = ts.ReplayBuffer(storage=TensorStorage(data), sample_unit=unit).windows([10, 60, 190])
    print(f"{name}: {batch['recurrent_state'].untyped_storage().nbytes():,} bytes")
    with set_recurrent_mode(True):
        outputs.append(gru(batch)["memory"][batch["validity_mask"]])
print("same outputs:", torch.equal(*outputs))
# > in full: 737,280 bytes
# > at the start: 6,144 bytes
# > same outputs: True

# %%
# Before you go on
# ----------------
#
# Do not use ``AtStart`` on an entry that your loss reads at later positions: they all hold the
# first one's value. And where every entry is needed at every step, a plain ``Sequence`` is simpler
# than ``Offsets``, and it :term:`fences <fence>` its padding for you.
#
# **Check yourself.** You want the 3-step return, and beside it the three rewards one by one. Why is
# ``Offsets({("next", "reward"): range(3)})`` refused next to ``NStep``, and what does it hold once
# you have fixed that?
#
# .. dropdown:: Answer
#
#    Both would write ``("next", "reward")``. Give ``Offsets`` an ``out_key``. It then holds the
#    rewards as they were stored, since no field sees the sums of another.
#
# :term:`Kapturowski et al. (2019)` store recurrent states, as in :doc:`the R2D2 recipe
# </recipes/r2d2>`. :doc:`HIQL </recipes/hiql>` and :doc:`BBF </recipes/bbf>` are compositions too.
# Next: :doc:`2_returns_and_chunks`.
