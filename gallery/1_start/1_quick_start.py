"""
Quick start
===========

Collect from four real CartPoles, sample windows, and check that each is one stretch of one episode.
"""

from functools import partial

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv

import trajsampling as ts

torch.manual_seed(0)
env = TransformedEnv(SerialEnv(4, partial(GymEnv, "CartPole-v1")), StepCounter())
env.set_seed(0)
collector = Collector(env, frames_per_batch=20, total_frames=200)

# %%
# The buffer is TorchRL's, with an index added. This one samples 3 steps of history, an anchor, and
# up to 8 steps of future. It needs no ``StepCounter``; that is here to label the pictures.

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(40),
    sampler=ts.GeometricTrajectoryWindowSampler(3, 8, continuation_probability=0.9),
    batch_size=6,
)
for data in collector:  # [4, 5]: four environments, five steps
    rb.extend(data)
ts.plot.storage(rb).set_title("The storage: five steps of each environment in turn")

# %%
# A letter is a trajectory and a number is a step. Neighbours in the storage are often strangers,
# yet each window follows one trajectory, from one write into the next.

batch = rb.sample()
ts.plot.windows(batch).set_title("Six windows")
print(batch.shape)
# > torch.Size([6, 12])

# %%
# The physics agrees: wherever two neighbouring positions are valid, the second starts in the state
# that the first ended in.

valid = batch["validity_mask"]
joined = (batch["next", "observation"][:, :-1] == batch["observation"][:, 1:]).all(-1)
print(joined[valid[:, :-1] & valid[:, 1:]].all())
# > tensor(True)

# sphinx_gallery_thumbnail_number = 2
