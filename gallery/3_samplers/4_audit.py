"""
Is my buffer lying to me?
=========================

A window that mixes two episodes raises no error. An audit samples your buffer, and counts them.

Needs: ``gymnasium``.

You may already have a buffer, and an agent that learns a little worse than the paper's. Shapes and
losses will not tell you whether its windows are right. But every record carries a trajectory id and
a step, so we can draw windows the way your training loop does, and look.

A common set-up
---------------

Four CartPoles write 16 steps at a time. The batches are flattened into a 1-D storage, and read with
TorchRL's own ``Sequence`` unit. That unit reads on by :term:`slot` until a done flag, which is
right only if the storage is in time order.
"""

from functools import partial

import torch
import torchrl
from matplotlib import pyplot
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.replay_buffers.sample_units import Sequence
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv

import trajsampling as ts

torch.manual_seed(0)
env = TransformedEnv(SerialEnv(4, partial(GymEnv, "CartPole-v1")), StepCounter())
env.set_seed(0)
rollouts = [data.clone() for data in Collector(env, frames_per_batch=64, total_frames=320)]

stock = TensorDictReplayBuffer(
    storage=LazyTensorStorage(320), sample_unit=Sequence(8, burn_in=4, bootstrap=3), batch_size=8
)
for data in rollouts:
    stock.extend(data.reshape(-1))

# %%
# By the formula of :doc:`an earlier lesson <../1_start/2_storage_order>`, windows of :math:`L = 15`
# in pieces of :math:`T = 16` are mixed with the probability :math:`(L - 1) / T`, or 88%. Some will
# be cut short by a done flag before they reach the joint, so expect somewhat fewer.

print("TorchRL", torchrl.__version__[:4])
print(ts.audit(stock))
# > TorchRL 0.15
# > stored:       320 records, 16 trajectories, 16 runs, 0 holes
# > sampled:      2000 windows
# > mixed:        69±5%
# > out of order: 0.0%
# > never drawn:  nothing

# %%
# *Mixed* windows hold valid steps of several episodes. *Out of order* ones stay in one episode, but
# jump a :term:`hole` or go back in time. *Never drawn* lists the steps that no window learned from.
#
# In the picture, look for rows that change colour. The unit does mark padding, which is hatched,
# but only at done flags. Every coloured cell is marked valid, on both sides of the change.

ts.plot.windows(stock.sample().reshape(8, 15)).set_title("TorchRL's Sequence on a flat storage")
pyplot.show()

# %%
# Fix it in TorchRL
# -----------------
#
# Give each environment its own row, with ``ndim=2``, and do not flatten. This is enough while one
# collector writes in order and every reset has a done flag.

rows = TensorDictReplayBuffer(
    storage=LazyTensorStorage(320, ndim=2), sample_unit=Sequence(8, burn_in=4, bootstrap=3)
)
for data in rollouts:
    rows.extend(data)

print(f"mixed: {ts.audit(rows, batch_size=100).mixed:.0%}")
# > mixed: 0%

# %%
# Fix it for any write order
# --------------------------
#
# Follow the ids instead of the slots. This buffer is built on the very storage that gave the mixed
# windows.

unit = ts.Sequence(8, burn_in=4, bootstrap=3, layout="batch_time")
rb = ts.ReplayBuffer(storage=stock.storage, sample_unit=unit, batch_size=8)
print(f"mixed: {ts.audit(rb, windows=2000).mixed:.0%}")
# > mixed: 0%

ts.plot.windows(rb.sample()).set_title("ts.Sequence on the same storage")
pyplot.show()

# %%
# When the labels lie
# -------------------
#
# So far the audit has judged windows by their labels. But labels can be wrong, and then the buffer
# and the audit would agree on the same mistake. Here the data has no ids, so each row of a write
# stands for one environment. Halfway through, we swap the rows.

plain = [data.exclude("collector", "step_count") for data in rollouts]
swapped = ts.ReplayBuffer(storage=LazyTensorStorage(320), sample_unit=unit, traj_key=None)
for data in [*plain[:2], *(data[[1, 0, 3, 2]] for data in plain[2:])]:
    swapped.extend(data)

report = ts.audit(swapped, batch_size=100, observation_keys=["observation"])
print(report.breaks, f"breaks, mixed: {report.mixed:.0%}")
# > 4 breaks, mixed: 16±4%

# %%
# The audit has evidence that needs no labels: a step starts from the observation on which the one
# before it ended. Where the labels join two steps and that fails, it counts a *break*, here one in
# each row. A window over a break is mixed. The cure for this buffer is an
# :doc:`env_key </recipes/asynchronous>`.
#
# How sure is zero?
# -----------------
#
# An audit is a sample. If a share :math:`q` of all windows is wrong, then :math:`n` draws miss all
# of them with the probability
#
# .. math::
#
#    (1 - q)^n \approx \exp(-qn).
#
# That is under 5% once :math:`q > 3 / n`. So a clean audit of 2,000 windows rules out faults in
# more than 0.15% of them. Ask for more ``windows`` to see rarer ones.
#
# Before you go on
# ----------------
#
# Two different steps can have equal observations, in a grid world for one, so a break can go
# unseen. And if you change an observation or its ``"next"`` alone, by noise or a relabelling, every
# step is a break. Then name other ``observation_keys``, or none.
#
# **Check yourself.** Windows with ``episode_boundary="include_reset"`` hold several episodes on
# purpose. Does an audit call them mixed?
#
# .. dropdown:: Answer
#
#    No. It reads the unit's policy, and allows a joint from one episode's end to the next one's
#    start. A joint anywhere else still counts.
#
# For the harm that such windows do, see :doc:`../6_evidence/1_mixed_windows`. The last lesson of
# this part is :doc:`5_own_sampler`.
