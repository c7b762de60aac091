"""
DQN with prioritized n-step batches
===================================

Balance CartPole with TorchRL's ``DQNLoss``, which takes these batches unchanged.
"""

from functools import partial

import torch
from matplotlib import pyplot
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import trajsampling as ts

SEED, GAMMA, FRAMES = 0, 0.98, 12_800
torch.manual_seed(SEED)
torch.set_num_threads(1)  # These networks are too small to gain from more.
env = TransformedEnv(SerialEnv(8, partial(GymEnv, "CartPole-v1")), StepCounter())
env.set_seed(SEED)

spec = env.action_spec_unbatched
actor = QValueActor(MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU), spec=spec)
explore = EGreedyModule(spec, eps_init=1.0, eps_end=0.02, annealing_num_steps=3000)
collector = Collector(
    env, TensorDictSequential(actor, explore), frames_per_batch=64, total_frames=FRAMES
)

# %%
# The buffer and the loss share one discount. ``DQNLoss`` writes a *squared* ``td_error``, so
# ``alpha=0.3`` here is the usual exponent of 0.6 on the error's size.

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(FRAMES),
    sampler=ts.PrioritizedSampler(alpha=0.3, beta=0.4, eps=1e-4, normalize="batch"),
    sample_unit=ts.NStep(5, GAMMA),
    batch_size=128,
)
loss = DQNLoss(actor, action_space=spec, loss_function="smooth_l1", double_dqn=True)
loss.make_value_estimator(gamma=GAMMA)
target = SoftUpdate(loss, tau=0.05)
optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)

frames, returns = [], []
for data in collector:
    rb.extend(data)
    explore.step(data.numel())
    rb.sampler.beta = 0.4 + 0.6 * len(rb) / FRAMES
    for _ in range(8):
        batch = rb.sample()
        optimizer.zero_grad()
        loss(batch)["loss"].backward()  # weighted by batch["priority_weight"]
        optimizer.step()
        target.step()
        rb.update_tensordict_priority(batch)
    finished = data["next", "step_count"][data["next", "done"]].tolist()
    frames += [len(rb)] * len(finished)
    returns += finished

# %%
# A random policy lasts about 22 steps. DQN's curve is rarely monotonic, so the check is on the best
# stretch of ten episodes.

smooth = torch.tensor(returns).float().unfold(0, 10, 1).mean(1)
figure, ax = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
ax.plot(frames, returns, ".", color="#56B4E9", label="episode")
ax.plot(frames[9:], smooth, color="black", label="mean of 10")
ax.set(title="CartPole", xlabel="frames collected", ylabel="return")
ax.legend(frameon=False)
print("best mean of 10 episodes is above 90:", bool(smooth.max() > 90))
# > best mean of 10 episodes is above 90: True
