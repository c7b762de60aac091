"""What a buffer costs a whole training loop, and how much Python a call runs."""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torchrl.data import LazyTensorStorage

import trajsampling as ts

from .buffers import MILLION, Filled, Results, sequence
from .timing import Contender, race
from .workload import Stream

# CleanRL's defaults for CartPole, once exploration has decayed.
BATCH, GAMMA, EPSILON, LEARNING_RATE, TARGET_PERIOD = 128, 0.99, 0.05, 2.5e-4, 500
BLOCK = 10  # steps that are timed together, so that each block has the same gradient steps

Batch = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
"""Observations, actions, rewards, next observations and terminated flags."""


def earlier_steps(size: int, episode: int = 200) -> dict[str, Any]:
    """Finished episodes with CartPole's shapes, whose observations chain."""
    rng, episodes = np.random.default_rng(0), size // episode
    seen = rng.normal(0, 0.1, (episodes, episode + 1, 4)).astype(np.float32)
    done = (np.arange(size) % episode == episode - 1)[:, None]
    return {
        "observation": seen[:, :-1].reshape(size, 4),
        "action": rng.integers(2, size=size),
        "next": {
            "observation": seen[:, 1:].reshape(size, 4),
            "reward": np.ones((size, 1), np.float32),
            "done": done,
            "terminated": done.copy(),
        },
    }


class Ring:
    """Preallocated arrays that know nothing of episodes."""

    def __init__(self, size: int) -> None:
        steps = earlier_steps(size)
        self.observations, self.actions = steps["observation"], steps["action"]
        self.following, self.rewards = steps["next"]["observation"], steps["next"]["reward"]
        self.terminated = steps["next"]["terminated"]
        self.size, self.cursor, self.rng = size, 0, np.random.default_rng(0)

    def add(
        self, seen: Any, action: int, reward: float, following: Any, terminated: bool, done: bool
    ) -> None:
        at, self.cursor = self.cursor, (self.cursor + 1) % self.size
        self.observations[at], self.actions[at], self.rewards[at] = seen, action, reward
        self.following[at], self.terminated[at] = following, terminated

    def sample(self) -> Batch:
        rows = self.rng.integers(self.size, size=BATCH)
        return (
            torch.from_numpy(self.observations[rows]),
            torch.from_numpy(self.actions[rows]),
            torch.from_numpy(self.rewards[rows]),
            torch.from_numpy(self.following[rows]),
            torch.from_numpy(self.terminated[rows]),
        )


class Ours:
    def __init__(self, size: int) -> None:
        self.rb = ts.ReplayBuffer(storage=LazyTensorStorage(size), traj_key=None, batch_size=BATCH)
        self.rb.extend(earlier_steps(size))

    def add(
        self, seen: Any, action: int, reward: float, following: Any, terminated: bool, done: bool
    ) -> None:
        after = {"observation": following, "reward": reward, "done": done, "terminated": terminated}
        self.rb.add({"observation": seen, "action": action, "next": after})

    def sample(self) -> Batch:
        batch = self.rb.sample()
        after = batch["next"]
        return (
            batch["observation"],
            batch["action"],
            after["reward"],
            after["observation"],
            after["terminated"],
        )


class DQN:
    """CleanRL's agent, with a gradient step on every ``period``-th step of the environment."""

    def __init__(self, memory: Ring | Ours, period: int) -> None:
        torch.manual_seed(0)
        self.memory, self.period, self.steps = memory, period, 0
        self.network = nn.Sequential(
            nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2)
        )
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE)
        self.env, self.rng = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
        self.seen, _ = self.env.reset(seed=0)

    def block(self, _: None) -> None:
        for _step in range(BLOCK):
            self.act()
            self.steps += 1
            if self.steps % self.period == 0:
                self.learn()
            if self.steps % TARGET_PERIOD == 0:
                self.target.load_state_dict(self.network.state_dict())

    def act(self) -> None:
        if self.rng.random() < EPSILON:
            action = int(self.rng.integers(2))
        else:
            with torch.no_grad():
                action = int(self.network(torch.from_numpy(self.seen)).argmax())
        following, reward, terminated, truncated, _ = self.env.step(action)
        done = terminated or truncated
        self.memory.add(self.seen, action, float(reward), following, terminated, done)
        self.seen = self.env.reset()[0] if done else following

    def learn(self) -> None:
        seen, actions, rewards, following, terminated = self.memory.sample()
        with torch.no_grad():
            targets = rewards + GAMMA * self.target(following).amax(1, keepdim=True) * ~terminated
        loss = nn.functional.mse_loss(self.network(seen).gather(1, actions[:, None]), targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def dqn(peers: Any) -> Results:
    for title, period in (
        ("A CartPole DQN loop", 10),
        ("A CartPole DQN loop, a gradient step at every step", 1),
    ):
        contenders = {
            name: Contender(DQN(memory(MILLION), period).block)
            for name, memory in (("ts", Ours), ("NumPy ring", Ring))
        }
        yield title, race(contenders, rounds=50, turn=0.05)
    yield "Microseconds in a block of the DQN loop", _inside(Ours) | _inside(Ring)


def _inside(kind: type[Ring | Ours]) -> dict[str, Any]:
    """Calls are timed where the loop makes them, after its other work has filled the caches."""
    memory, spent = kind(MILLION), list[dict[str, float]]()

    def timed(name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments)
        spent[-1][name] += (time.perf_counter() - start) * 1e6
        return result

    for name in ("add", "sample"):
        setattr(memory, name, partial(timed, name, getattr(memory, name)))
    loop = DQN(memory, BLOCK)
    for _ in range(1000):
        spent.append(dict.fromkeys(["add", "sample", "all"], 0.0))
        timed("all", loop.block, None)
    who = "ts" if kind is Ours else "NumPy ring"
    medians = {name: np.median([block[name] for block in spent]) for name in spent[0]}
    return {f"{who}, {name}": {"value": round(float(value))} for name, value in medians.items()}


def calls_in(run: Callable[[], object]) -> int:
    """How many Python functions of any package run, ``run`` included."""
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        run()
    finally:
        sys.setprofile(None)
    return events.count("call")


def python_calls(peers: Any) -> Results:
    windows = Filled(MILLION, sample_unit=sequence())
    steps = Filled(MILLION, Stream(envs=1))
    prepare: dict[str, Callable[[], Callable[[], object]]] = {
        "Sequence sample": lambda: windows.rb.sample,
        "add of a TensorDict": lambda: partial(steps.rb.add, steps.stream.take(1)[0, 0]),
        "add of a dict": lambda: partial(steps.rb.add, steps.stream.numpy_step()),
    }
    # The median leaves out the first calls, which bind programs, and any at an episode's end.
    counts = {name: [calls_in(call()) for _ in range(21)] for name, call in prepare.items()}
    yield "Python calls", {name: {"value": int(np.median(n))} for name, n in counts.items()}
