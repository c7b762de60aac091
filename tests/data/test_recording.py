"""The records of a wrapped environment are the steps that the environment itself has taken."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torchrl.envs import GymEnv, StepCounter, TransformedEnv

import trajsampling as ts

from ..helpers import buffer, collect
from ..runners import execute_alone


class Logged(gymnasium.Wrapper):
    """It lies inside any autoreset, and keeps each episode's steps as plain lists."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        self.seen, info = self.env.reset(**options)
        self.log.append([])
        return self.seen, info

    def step(self, action):
        result = seen, reward, terminated, truncated, _ = self.env.step(action)
        self.log[-1].append(
            (self.seen.tolist(), action, reward, seen.tolist(), terminated, truncated)
        )
        self.seen = seen
        return result


def cartpole():
    return Logged(gymnasium.make("CartPole-v1", max_episode_steps=14))


def stored(rb):
    """Each trajectory's steps, from its first."""
    keys = ["observation", "action"]
    keys += [("next", name) for name in ("reward", "observation", "terminated", "truncated")]
    episodes, found = rb.episodes(), []
    for first in episodes["index"]:
        steps = rb.view(sample_unit=ts.Trajectory(partial=True)).windows([first])
        assert steps["step_count"][:, 0].tolist() == list(range(len(steps)))
        records = rb[steps["index"]]
        columns = [records[key].reshape(len(steps), -1).squeeze(1).tolist() for key in keys]
        found.append(list(zip(*columns, strict=True)))
    assert episodes["finished"].tolist() == [any(steps[-1][-2:]) for steps in found]
    return sorted(found)


def logged(*logs):
    return sorted(episode for log in logs for episode in log if episode)


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_environment(autoreset):
    rb, logs, rng = buffer(size=1000), [], np.random.default_rng(0)
    for seed in range(2):  # a restart
        inner = cartpole()
        env = ts.recording(gymnasium.wrappers.Autoreset(inner) if autoreset else inner, rb)
        env.reset(seed=seed)
        for step in range(100):
            ended = any(env.step(int(rng.integers(2)))[2:4])
            if step == 40 or (ended and not autoreset):
                env.reset()
        logs.append(inner.log)
    assert stored(rb) == logged(*logs)
    assert {steps[-1][-2:] for steps in stored(rb)} >= {
        (True, False),
        (False, True),
        (False, False),
    }


@pytest.mark.linux
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "vector",
    [partial(SyncVectorEnv, copy=False), partial(AsyncVectorEnv, context="fork", copy=False)],
    ids=["sync", "async"],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_vector_environment(mode, vector, count):
    rb, logs, rng = buffer(size=1000), [], np.random.default_rng(0)
    for seed in (0, 10):  # a restart
        inner = vector([cartpole] * count, autoreset_mode=mode)
        other = next(one for one in AutoresetMode if one is not mode)
        SyncVectorEnv([cartpole], autoreset_mode=other)  # This changes the class's metadata.
        env = ts.recording(inner, rb)
        env.reset(seed=seed)
        for step in range(80):
            ended = np.logical_or(*env.step(rng.integers(2, size=count))[2:4])
            if step == 27:
                env.reset()
            elif step == 55 or (ended.any() and mode is AutoresetMode.DISABLED):
                also = (np.arange(count) == 0) & (step == 55)
                env.reset(options={"reset_mask": ended | also})
        logs += inner.get_attr("log")
        env.close()
    assert stored(rb) == logged(*logs)
    assert ts.audit(rb.view(sample_unit=ts.Sequence(4)), batch_size=100).breaks == 0


def test_a_vector_environment_of_its_own_class():
    rb = buffer(size=1000)
    env = ts.recording(gymnasium.make_vec("CartPole-v1", 4, "vector_entry_point"), rb)
    env.reset(seed=0)
    earned = sum(env.step(np.ones(4, int))[1].sum() for _ in range(50))
    assert len(rb) == earned < 200  # A step that only resets earns nothing.
    assert (rb["next", "observation"][rb["next", "terminated"][:, 0], 2].abs() > 0.2).all()


class Counter(gymnasium.Env):
    """It changes its observation in place, and clips its action in place."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(9), spaces.Discrete(9)]),
        arm=spaces.Dict(q=spaces.Box(0, 9, (2,))),
    )

    def reset(self, **options):
        self.q = np.zeros(2, "f4")
        return {"pair": (0, 8), "arm": {"q": self.q}}, {}

    def step(self, action):
        np.clip(action, -1, 1, out=action)
        self.q += 1
        return {"pair": (int(self.q[0]), 8), "arm": {"q": self.q}}, 1, self.q[0] == 2, False, {}


@pytest.mark.parametrize("vector", [False, True])
def test_nested_observations_and_the_policy_s_values(vector):
    rb, shape = buffer(), (1,) * vector
    inner = SyncVectorEnv([Counter], autoreset_mode="SameStep") if vector else Counter()
    env = ts.recording(inner, rb)
    env.reset()
    for step in range(6):
        state = torch.full((*shape, 3), float(step), requires_grad=True)
        if env.step(np.full((*shape, 1), 5.0), state=state)[2] and not vector:
            env.reset()
    assert rb["arm", "q"][:, 0].tolist() == rb["pair", "0"].tolist() == [0, 1] * 3
    assert rb["next", "arm", "q"][:, 0].tolist() == rb["next", "pair", "0"].tolist() == [1, 2] * 3
    assert rb["state"][:, 0].tolist() == list(range(6))
    assert rb["action"].dtype == torch.float32 and rb["action"].unique().tolist() == [5]


def test_the_records_are_a_collector_s_and_one_can_follow():
    rb = buffer()
    env = ts.recording(gymnasium.make("Pendulum-v1"), rb)
    env.reset(seed=0), env.step([0]), env.step(np.ones(1))
    (data,) = collect(TransformedEnv(GymEnv("Pendulum-v1"), StepCounter()), 5, 1)
    schema = lambda td: {k: (v.dtype, v.shape[1:]) for k, v in td.items(True, True)}  # noqa: E731
    assert schema(rb[:]) == schema(data)
    rb.extend(data), env.step([0])
    assert rb.episodes()["length"].tolist() == [3, 5]


def test_wrappers_that_take_turns_never_join_even_where_observations_repeat(tmp_path):
    rb = buffer(size=1000)
    for _ in range(2):
        lakes = [ts.recording(gymnasium.make("FrozenLake-v1", is_slippery=False), rb) for _ in "ab"]
        for lake in lakes:
            lake.reset()
        for step in range(10):
            lakes[step % 2].step(0, writer=step % 2)  # Each walks into the wall, and stays.
        rb.dumps(tmp_path)
        (rb := buffer(size=1000)).loads(tmp_path)
    episodes = rb.episodes()
    assert episodes["length"].tolist() == [5] * 4 and len(episodes["source"].unique()) == 4


def test_a_step_that_the_buffer_refuses_is_a_hole():
    env = ts.recording(gymnasium.make("Pendulum-v1"), rb := buffer())
    env.reset(seed=0), env.step([0], value=0.0)
    with pytest.raises(KeyError, match="lacks"):
        env.step([0])
    env.step([0], value=0.0)
    assert rb["step_count"][:, 0].tolist() == [0, 2]


def test_refusals():
    make, same = partial(gymnasium.make, "CartPole-v1", max_episode_steps=1), [cartpole] * 2
    for env, rb, message in (
        (make(), buffer(traj_key=None), "without traj_key"),
        (make(), buffer(stock=True), "writes to a ts.ReplayBuffer"),
        (GymEnv("CartPole-v1"), buffer(), "written by its collector"),
        (SyncVectorEnv(same), buffer(ndim=2), "2-D storage cannot leave"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ts.recording(env, rb)
    single = ts.recording(make(), rb := buffer())
    vector = ts.recording(SyncVectorEnv([make], autoreset_mode="Disabled"), rb)
    for env, action in ((single, 0), (vector, np.zeros(1, int))):
        for _ in range(2):  # before the first reset, and after an episode's end
            with pytest.raises(RuntimeError, match=r"Call reset\(\)"):
                env.step(action)
            env.reset()
            with pytest.raises(KeyError, match="has 'observation' already"):
                env.step(action, observation=0)
            env.step(action)
    assert len(rb) == 4


def test_gymnasium_is_optional():
    assert execute_alone("import trajsampling as ts; print(ts.recording)", installed=())


class UsesEachActionOnce(gymnasium.Env):
    """It reuses the array that holds its mask."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.mask = np.ones(3, bool)
        return 0, {}

    def step(self, action):
        self.mask[action] = False
        return action + 1, 0.0, False, False, {}


def test_further_values_are_stored_as_they_were_before_the_step():
    env = ts.recording(inner := UsesEachActionOnce(), rb := buffer())
    env.reset()
    for action in range(3):
        env.step(action, mask=inner.mask, info={"mask": inner.mask}, pair=(action, 7))
    assert rb["mask"].sum(1).tolist() == rb["info", "mask"].sum(1).tolist() == [3, 2, 1]
    assert rb["pair"].tolist() == [[0, 7], [1, 7], [2, 7]]


def test_final_observations_are_found_in_a_list_of_infos():
    inner = SyncVectorEnv([cartpole] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    env = ts.recording(gymnasium.wrappers.vector.DictInfoToList(inner), rb := buffer())
    env.reset(seed=0)
    for _ in range(20):
        env.step(np.zeros(2, int))
    logs = [episode for one in inner.envs for episode in one.log if episode]
    assert len(logs) > 2 and sorted(stored(rb)) == sorted(logs)


class Spoken(gymnasium.Env):
    observation_space = spaces.Dict(mission=spaces.Text(9), count=spaces.Discrete(9))
    action_space = spaces.Text(9)

    def reset(self, **options):
        self.count = 0
        return {"mission": "start", "count": 0}, {}

    def step(self, action):
        self.count += 1
        return {"mission": action, "count": self.count}, 0.0, self.count == 2, False, {}


def test_text_spaces_in_a_vector_environment():
    rb = buffer()
    env = ts.recording(SyncVectorEnv([Spoken] * 2, autoreset_mode=AutoresetMode.SAME_STEP), rb)
    env.reset()
    for actions in (("a", "b"), ("further", "d"), ("e", "f")):
        env.step(actions)
    records = [(step["mission"], step["action"], step["next", "mission"]) for step in rb[:]]
    assert records[::2] == [("start", "a", "a"), ("a", "further", "further"), ("start", "e", "e")]
