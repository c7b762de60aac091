"""
Goal reaching from geometric futures
====================================

Learn to go anywhere in a maze from random walks, with no reward.

Whatever a walk reached ``k`` steps later is a goal that its first action helped with. A policy that
predicts that action from the state and the goal learns to head for goals.
"""

import torch
from matplotlib import pyplot
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage

import trajsampling as ts

SEED = 0
torch.manual_seed(SEED)
torch.set_num_threads(1)
MAZE = ["#######", "#...#.#", "#.#.#.#", "#.#...#", "#.###.#", "#...#.#", "#######"]
wall = torch.tensor([cell == "#" for row in MAZE for cell in row])
free, MOVES = (~wall).nonzero().flatten(), torch.tensor([-7, 7, -1, 1])


def move(cell, action):
    return torch.where(wall[cell + MOVES[action]], cell, cell + MOVES[action])


# %%
# 256 walkers write one step at a time, so no two steps of a walk are neighbours in the storage.

rb = ts.ReplayBuffer(
    storage=LazyTensorStorage(256 * 400),
    sampler=ts.GeometricTrajectoryWindowSampler(0, 40, continuation_probability=0.92),
    traj_key=None,
    done_key=None,  # The walks never end.
    batch_size=256,
)
cell = free[torch.randint(len(free), (256,))]
for _ in range(400):
    action = torch.randint(4, (256,))
    reached = move(cell, action)
    rb.add(TensorDict(cell=cell, action=action, next={"cell": reached}, batch_size=[256]))
    cell = reached

# %%
# The anchor is the first column. Padding repeats step ``t + k``, so the goal is in the last.

net = nn.Sequential(
    nn.Embedding(49, 32), nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 4)
)
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=5000)


@torch.no_grad()
def walk(cell, goal):
    path = [cell]
    for _ in range(20):
        action = net(torch.stack([path[-1], goal], 1)).argmax(1)
        path.append(torch.where(path[-1] == goal, goal, move(path[-1], action)))
    return torch.stack(path, 1)


starts, goals = torch.cartesian_prod(free, free)[~torch.eye(len(free), dtype=bool).flatten()].T
scores = []
for update in range(5001):
    if update % 250 == 0:
        scores.append((walk(starts, goals)[:, -1] == goals).float().mean().item())
    batch = rb.sample()
    pairs = torch.stack([batch["cell"][:, 0], batch["next", "cell"][:, -1]], 1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(pairs), batch["action"][:, 0]).backward()
    optimizer.step()
    schedule.step()

# %%
# The score is over every pair of distinct start and goal. Distant goals are rare in random walks,
# so some of those pairs still fail.

figure, axes = pyplot.subplots(1, 2, figsize=(7.5, 3.2), width_ratios=[3, 2], layout="constrained")
axes[0].plot(range(0, 5001, 250), scores, color="black")
axes[0].set(title="Goals reached", xlabel="updates", ylabel="share of pairs", ylim=(0, 1.05))
path = walk(torch.tensor([22]), torch.tensor([12]))[0]
axes[1].imshow(wall.reshape(7, 7), cmap="Greys", vmax=2)
axes[1].plot(path % 7, path // 7, "o-", color="#0072B2")
axes[1].plot(5, 1, "*", color="#E69F00", markersize=18)
axes[1].set(title="One path to the star", xlabel="column", ylabel="row")
print("before training, below 25%:", scores[0] < 0.25)
print("after training, above 65%:", scores[-1] > 0.65)
# > before training, below 25%: True
# > after training, above 65%: True
