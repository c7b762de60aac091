"""
Is my buffer lying to me?
=========================

A window that mixes two episodes raises no error. ``audit`` samples your buffer and counts them.

This is a common set-up in TorchRL: four environments, flattened into a 1-D storage, and its
``Sequence`` unit. That unit reads on by slot until a done flag, which is right only if the storage
is in time order.
"""

from functools import partial

import torch
import torchrl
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

print("TorchRL", torchrl.__version__[:4])
print(ts.audit(stock))
# > TorchRL 0.15
# > stored:       320 records, 16 trajectories, 16 runs, 0 holes
# > sampled:      2000 windows
# > mixed:        69.0%
# > out of order: 0.0%
# > never drawn:  nothing

# %%
# A row that changes letter has changed episode, and all of it is marked valid.

ts.plot.windows(stock.sample().reshape(8, 15)).set_title(
    "TorchRL's Sequence on flattened environments"
)

# %%
# Fix it in TorchRL
# -----------------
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
# Follow ids instead of slots. This buffer is built on the very storage that was lying.

unit = ts.Sequence(8, burn_in=4, bootstrap=3, layout="batch_time")
rb = ts.ReplayBuffer(storage=stock.storage, sample_unit=unit, batch_size=8)
print(ts.audit(rb, windows=2000))
ts.plot.windows(rb.sample()).set_title("ts.Sequence on the same storage")
# > stored:       320 records, 16 trajectories, 16 runs, 0 holes
# > sampled:      2000 windows
# > mixed:        0.0%
# > out of order: 0.0%
# > never drawn:  nothing
