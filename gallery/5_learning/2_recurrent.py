"""
A recurrent agent with burn-in
==============================

On a task that needs memory, burn-in decides whether the agent learns at all.

The agent sees one of six cues, walks a blank corridor, and must name the cue at step 7. No
recurrent state is stored, so the learner knows only what its window shows.
"""

import torch
from matplotlib import pyplot
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import LazyTensorStorage
from torchrl.modules import GRUModule, set_recurrent_mode

import trajsampling as ts

SEED, LENGTH, CUES, GAMMA = 0, 8, 6, 0.9
torch.set_num_threads(1)


def play(q_net, count, epsilon):
    """Episodes as [count, LENGTH]. Actions do not move the agent, so all steps run at once."""
    cue, step = torch.randint(CUES, (count, 1)), torch.arange(LENGTH).expand(count, -1)
    last = step == LENGTH - 1
    shown = torch.eye(CUES)[cue] * (step == 0)[..., None]
    observation = torch.cat([shown, last[..., None]], -1)
    data = TensorDict(
        observation=observation, is_init=(step == 0)[..., None], batch_size=step.shape
    )
    with torch.no_grad(), set_recurrent_mode(True):
        greedy = q_net(data.clone())["q"].argmax(-1)
    data["action"] = torch.where(
        torch.rand(step.shape) < epsilon, torch.randint(CUES, step.shape), greedy
    )
    data["next"] = {"reward": (last & (data["action"] == cue)).float(), "done": last}
    return data


# %%
# Each window learns from two steps and bootstraps from a third. The masks keep padding, burn-in and
# bootstrap out of the loss, and ``is_init`` restarts the GRU after any padding on the left.


def train(burn_in):
    torch.manual_seed(SEED)
    q_net = TensorDictSequential(
        GRUModule(input_size=CUES + 1, hidden_size=32, in_key="observation", out_key="memory"),
        TensorDictModule(torch.nn.Linear(32, CUES), ["memory"], ["q"]),
    )
    optimizer = torch.optim.Adam(q_net.parameters(), lr=5e-3)
    rb = ts.ReplayBuffer(
        storage=LazyTensorStorage(5000),
        sample_unit=ts.Sequence(2, burn_in=burn_in, bootstrap=1, layout="batch_time"),
        traj_key=None,  # Each row of a write is one environment.
        batch_size=64,
    )
    scores = []
    for _ in range(60):
        rb.extend(play(q_net, 32, epsilon=0.5))
        for _ in range(15):
            batch = rb.sample()
            with set_recurrent_mode(True):
                q = q_net(batch.select("observation", "is_init"))["q"]
            later = q.detach().amax(-1).roll(-1, dims=1)
            target = batch["next", "reward"] + GAMMA * later * ~batch["next", "terminated"]
            error = q.gather(-1, batch["action"][..., None])[..., 0] - target
            optimizer.zero_grad()
            error[batch["learning_mask"]].square().mean().backward()
            optimizer.step()
        scores.append(play(q_net, 500, epsilon=0)["next", "reward"].sum().item() / 500)
    return torch.tensor(scores)


curves = {burn_in: train(burn_in) for burn_in in (7, 0)}

# %%
# With burn-in, the window on the last step reaches back to the cue. Without it no window holds
# both, so nothing rewards remembering.

figure, ax = pyplot.subplots(figsize=(6.4, 3.4), layout="constrained")
for (burn_in, scores), style in zip(curves.items(), ["-", "--"], strict=True):
    ax.plot(15 * torch.arange(1, 61), scores, style, label=f"burn_in={burn_in}")
ax.set(title="Naming the cue", xlabel="updates", ylabel="share of right answers", ylim=(0, 1.05))
ax.legend(frameon=False)
print("with burn-in, above 80%:", bool(curves[7][-10:].mean() > 0.8))
print("without, below 45%:", bool(curves[0][-10:].mean() < 0.45))
# > with burn-in, above 80%: True
# > without, below 45%: True
