"""Writes of dicts, and the fused way of writing, which must store what the general way stores."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.envs import CatFrames, RewardScaling

import trajsampling as ts
from trajsampling.index import compiled
from trajsampling.toy import environments, episodes

from ..helpers import IDS, bound_at, broken, buffer, cartpoles, collect, runs, saved, sequence
from ..read.test_fused import python_calls

COUNTS = "step_count", ("next", "step_count")
GRID = environments([7, 3, 14, 16], [2, 9, 1, 28], [40], pixels=True)


@pytest.fixture
def fused(monkeypatch):
    """The programs that have stored a write, one for each write."""
    programs = []

    def in_turn(calls):
        return compiled.in_turn([*calls, lambda: programs.append(calls)])

    monkeypatch.setattr("trajsampling.store.fused.in_turn", in_turn)
    return programs


def numpy_dict(data):
    return {
        name: numpy_dict(value) if isinstance(value, TensorDict) else value.numpy()[()]
        for name, value in data.items()
    }


def assert_same(first, second):
    assert (first[:] == second[:]).all() and first.write_count == second.write_count
    ours, theirs = saved(first), saved(second)
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


LABELS = {
    "ids and steps": ({}, GRID),
    "ids": ({}, GRID.exclude(*COUNTS)),
    "int32 ids": ({}, GRID.clone().set(IDS, GRID[IDS].int())),
    "rows": ({"traj_key": None}, GRID.exclude("collector", *COUNTS)),
    "an env_key": (
        {"env_key": "env"},
        GRID.clone().set("env", torch.arange(3)[:, None].expand(3, 40)),
    ),
    "a source_key": ({"source_key": "by"}, GRID.clone().set("by", GRID[IDS] % 2)),
    "truncations": (
        {},
        GRID.exclude(*COUNTS, ("next", "terminated")).set(
            ("next", "truncated"), GRID["next", "done"]
        ),
    ),
    "2-D": ({"ndim": 2}, GRID),
    "shared": ({"shared": True}, GRID),
    "trusted": ({"join_keys": ()}, GRID),
}


@pytest.mark.parametrize("form", [lambda data: data, numpy_dict])
@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.parametrize("name", LABELS)
def test_both_ways_store_the_same(name, steps, form, fused):
    options, data = LABELS[name]
    ours, plain = (bound_at(call, buffer(size=33, **options)) for call in (1, inf))
    for part in data.split(steps, 1) if steps else data.unbind(1):
        write = ts.ReplayBuffer.extend if steps else ts.ReplayBuffer.add
        assert torch.equal(write(ours, form(part)), write(plain, part))
        assert_same(ours, plain)
    assert len(fused) > 8


def stored_once(**options):
    frames = ts.FrameStack(2, in_keys=["pixels", "depth"], store_next=False)
    return buffer(size=33, frames=frames, **options)


def with_depth(data):
    data = data.clone()
    for level in (data, data["next"]):
        level["depth"] = level["pixels"].float() / 2
    return data


def assert_next_frames_are_as_written(rb, data):
    """Each record of the toy data is known by its observation."""
    written = {tuple(row["observation"].tolist()): row["next"] for row in data.reshape(-1)}
    for row in rb.windows(rb.eligible_anchors()):
        for key in ("pixels", "depth"):
            expected = written[tuple(row["observation"].tolist())][key]
            assert torch.equal(row["next", key][1:], expected)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("joins", [..., ["observation"]])
def test_both_ways_keep_the_same_next_frames(joins, steps, ndim, fused):
    data = with_depth(environments([7, 3, 14, 36], [2, 9, 1, 48], [60], pixels=True))
    if joins is not ...:  # The steps stay joined, though the following one shows another frame.
        data["next", "depth"][:, ::7] += 1
    ours, plain = (bound_at(call, stored_once(ndim=ndim, join_keys=joins)) for call in (1, inf))
    for part in data.split(steps, 1):
        ours.extend(part), plain.extend(part)
        assert_same(ours, plain)
        assert_next_frames_are_as_written(ours, data)
    assert len(fused) >= 5


@pytest.mark.parametrize("form", [lambda data: data, numpy_dict])
@pytest.mark.parametrize("store_next", [True, False])
@pytest.mark.parametrize("out_key", ["observation", "stack"])
def test_both_ways_leave_out_the_stacks_of_an_environment(out_key, store_next, form, fused):
    stack = CatFrames(3, dim=-1, in_keys=["observation"], out_keys=[out_key])
    writes = collect(cartpoles(2, stack), 4, 30)
    ours, plain = (
        bound_at(call, buffer(size=120, frames=ts.FrameStack.like(stack, store_next=store_next)))
        for call in (1, inf)
    )
    for data in writes:
        ours.extend(form(data)), plain.extend(data)
        assert_same(ours, plain)
    seen, batch = torch.cat([data.reshape(-1) for data in writes]), ours.windows(range(120))
    assert all(torch.equal(batch[key], seen[key]) for key in (out_key, ("next", out_key)))
    assert len(fused) > 15


def test_stacks_that_come_as_lists():
    rb = buffer(traj_key=None, frames=ts.FrameStack(2, in_keys=["seen"], dim=-1, unstack=True))
    for at in range(9):
        rb.add({"seen": [max(at - 1, 0), at], "next": {"seen": [at, at + 1], "done": False}})
    assert rb.windows([0, 8])["next", "seen"].tolist() == [[0, 1], [8, 9]]


def test_a_next_frame_outlives_the_record_that_showed_it(fused):
    """Step 1 arrives before step 0, and so is evicted first."""
    late = episodes(2, pixels=True)
    data = with_depth(torch.cat([late[[1, 0]], episodes(70, pixels=True, first_id=1)]))
    rb = bound_at(1, stored_once())
    for step in data[:34]:
        rb.add(step)
    assert runs(rb)[0] == "a0" and len(fused) > 15
    assert torch.equal(rb.windows([1])["next", "pixels"][0, 1:], late[0]["next", "pixels"])


def test_a_spawned_worker_gets_the_kept_frames_and_leaves_them_in_place():
    data = with_depth(episodes(*[3] * 10, pixels=True))
    rb = bound_at(1, stored_once(batch_size=50))
    for step in data[:20]:
        rb.add(step)
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": copy.copy}
    (batch,) = DataLoader(rb.as_dataset(num_batches=1), batch_size=None, **options)
    assert torch.equal(batch["next", "pixels"][:, 1:], data["next", "pixels"][batch["index"]])
    assert not any(kept.is_shared() for kept in rb._records.boundary_frames.frames.values())


@pytest.mark.parametrize("call", [1, inf])
def test_a_copy_made_in_inference_mode_can_keep_more_frames(call):
    data, rb = with_depth(episodes(*[3] * 20, pixels=True)), stored_once()
    for step in data[:40]:
        rb.add(step)
    with torch.inference_mode():
        twin = bound_at(call, copy.deepcopy(rb))
    for step in data[40:]:
        twin.add(step)
    assert_next_frames_are_as_written(twin, data)


@pytest.mark.parametrize("call", [1, inf])
@pytest.mark.parametrize(("root", "following", "kept"), [(0.0, -0.0, 20), (nan, nan, 1)])
def test_next_frames_are_compared_bit_by_bit(root, following, kept, call):
    data = with_depth(episodes(20, pixels=True))
    data["depth"][..., 0, 0], data["next", "depth"][..., 0, 0] = root, following
    rb = bound_at(call, stored_once(join_keys=["observation"]))
    for step in data:
        rb.add(step)
    newest = rb.windows(range(20))["next", "depth"][:, 1:]
    assert torch.equal(newest.view(torch.int32), data["next", "depth"].view(torch.int32))
    assert len(saved(rb)["spare_slots"]) == kept


@pytest.mark.parametrize("ndim", [1, 2])
def test_torchrls_counters_are_those_of_a_stock_buffer(ndim, fused):
    def counters(rb):
        storage, writer = rb.storage, rb.writer
        return len(storage), storage._last_cursor_index, writer._cursor, writer._write_count

    ours, stock = (buffer(size=33, ndim=ndim, stock=stock) for stock in (False, True))
    for part in GRID.split(2, 1):
        revision = ours.storage._mutation_revision
        ours.extend(part), stock.extend(part.clone() if ndim == 2 else part.clone().reshape(-1))
        assert counters(ours) == counters(stock)
        assert ours.storage._last_cursor == stock.storage._last_cursor_index
        assert ours.storage._mutation_revision == revision + 1
    assert len(fused) > 8


def test_an_entry_that_moves_to_another_level_is_another_kind_of_write(fused):
    rb = buffer(traj_key=None)
    for at in range(12):
        rb.add(step_dict(at) | {"left": {"x": 1.0}, "right": {"y": 2.0}})
    with pytest.raises(KeyError, match="lacks"):
        rb.add(step_dict(12) | {"left": {"x": 1.0, "y": 2.0}, "right": {}})
    assert len(rb) == 12 and fused


def warm(**options):
    """A buffer whose next write of one step has a program, and the steps that it has not had."""
    rb, steps = buffer(**options), list(episodes(30))
    for step in steps[:9]:
        rb.add(step)
    return rb, steps[9:]


def test_a_warm_add_makes_few_python_calls():
    rb, steps = warm()
    assert python_calls(lambda: rb.add(steps[0])) - 1 <= 35


def test_what_is_unusual_is_handed_back(fused):
    rb, steps = warm()
    before = len(fused)
    assert rb.add(steps[0].clone().set(IDS, torch.tensor(-1))).tolist() == []
    with pytest.raises(ValueError, match="stored twice"):
        rb.add(episodes(30)[3])
    with pytest.raises(ValueError, match="negative"):
        rb.add(steps[0].clone().set("step_count", torch.tensor([-4])))
    with pytest.raises(TypeError, match="source must be"):
        rb.add(steps[0], source=0.5)
    rb.add(steps[0].clone().set("observation", torch.tensor([1.0, 9.0])))
    assert runs(rb) == ["a0 a1 a2 a3 a4 a5 a6 a7 a8", "b9"] and len(fused) == before > 0


@pytest.mark.parametrize(
    "change",
    [
        lambda rb: rb.storage[:]["observation"].share_memory_(),
        lambda rb: rb.share(),
        lambda rb: rb.view(sampler=ts.PrioritizedSampler()),
        lambda rb: rb.load_state_dict(rb.state_dict()),
        lambda rb: ts.ReplayBuffer(storage=rb.storage),
    ],
)
def test_a_program_does_not_outlive_its_layout(change):
    rb, steps = warm()
    change(rb)
    for step in steps:
        rb.add(step)
    assert (rb[:].exclude("index") == episodes(30)).all() and len(runs(rb)) == 1


def test_a_writer_that_waited_for_the_lock_runs_no_outdated_program():
    rb, steps = warm()
    others = episodes(*[1] * 40, first_id=1)
    with ThreadPoolExecutor(1) as pool, rb._records.locks.writers[0]:
        waiting = pool.submit(rb.add, steps[0])
        time.sleep(0.2)  # Time to reach the lock. If it is late, the test is only weaker.
        for step in others:  # These enlarge the table of trajectories.
            rb.add(step)
    assert waiting.result() == 49 and len(rb) == 50
    assert (rb[9:49] == others).all() and len(runs(rb)) == 41


def test_a_lazily_negated_tensor_is_stored_by_its_value():
    rb, steps = warm()
    rb.add(steps[0].clone().set(("next", "reward"), torch.tensor([3j]).conj().imag))
    assert rb[9]["next", "reward"].item() == -3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("first", "later"), [(np.float16(0), 1 + 2**-11 + 2**-30), (np.float64(0), np.float32(0.1))]
)
def test_both_ways_round_a_number_alike(first, later):
    rb = buffer(traj_key=None)
    for at in range(12):
        rb.add(step_dict(at, reward=later if at else first))
    assert len(rb[1:]["next", "reward"].unique()) == 1


def test_a_priority_that_is_written_counts_after_any_number_of_writes():
    rb = buffer(sampler=ts.PrioritizedSampler())
    for step in episodes(20):
        rb.add(step.set("td_error", step["step_count"].float()))
    assert saved(rb)["priority"][:20].tolist() == list(range(20))


# Dicts


def step_dict(at, **following):
    following = {"observation": np.full(2, at + 1, "f"), "reward": 1, "done": False} | following
    return {"observation": np.full(2, at, "f"), "action": 0, "next": following}


def test_a_gymnasium_loop(fused):
    env, rb = gym.make("CartPole-v1"), buffer(size=300, traj_key=None, sample_unit=sequence())
    env.action_space.seed(0)
    observation, log = env.reset(seed=0)[0], []
    for _ in range(300):
        following, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        outcome = {"observation": following, "reward": reward, "terminated": terminated}
        outcome["done"] = terminated or truncated
        rb.add({"observation": observation, "action": action, "next": outcome})
        log.append([*observation, action, reward, terminated])
        observation = env.reset()[0] if outcome["done"] else following
    data = rb[:]
    stored = (
        data["observation"],
        data["action"][:, None],
        data["next", "reward"],
        data["next", "done"],
    )
    assert torch.cat(stored, 1).tolist() == log
    assert [leaf.dtype for leaf in stored] == [
        torch.float32,
        torch.int64,
        torch.float32,
        torch.bool,
    ]
    assert not broken(rb.sample(200)).any() and len(fused) > 250


@pytest.mark.parametrize("writes", [1, 9])
@pytest.mark.parametrize(
    ("reward", "stored"),
    [
        (0.1, np.float32(0.1)),
        (np.float64(2), 2),
        (True, 1),
        ([3.0], 3),
        (inf, inf),
        (torch.tensor(4), 4),
    ],
)
def test_numbers_of_any_kind(writes, reward, stored):
    rb = buffer(traj_key=None)
    for at in range(writes + 1):
        rb.add(step_dict(at, reward=reward) if at else step_dict(at))
    assert rb[writes]["next", "reward"].tolist() == [stored]


@pytest.mark.parametrize(
    ("usual", "reward"), [(1.0, 1e39), (np.float64(1), np.float64(-1e39)), (1, 2**24 + 1)]
)
def test_a_number_that_the_column_cannot_hold_is_refused(usual, reward, fused):
    rb = buffer(traj_key=None)
    for at in range(11):
        rb.add(step_dict(at, reward=usual if at else 0.0))
    with pytest.raises(ValueError, match="cannot hold"):
        rb.add(step_dict(11, reward=reward))
    assert len(rb) == 11 and fused


def shaped(batch, flag, observation):
    seen = np.zeros(batch + observation, "f")
    following = {
        "observation": seen,
        "reward": np.ones(batch + flag),
        "done": np.ones(batch + flag, bool),
    }
    return {"observation": seen, "next": following}


@pytest.mark.parametrize("flag", [(), (1,)])
@pytest.mark.parametrize(
    ("method", "batch"),
    [
        ("add", ()),
        ("add", (1,)),
        ("add", (3,)),
        ("extend", (1,)),
        ("extend", (3,)),
        ("extend", (2, 3)),
    ],
)
def test_the_done_flag_shows_the_batch(method, batch, flag):
    rb = buffer(traj_key=None)
    getattr(rb, method)(shaped(batch, flag, (4,)))
    count = int(np.prod(batch))
    assert rb[:]["observation"].shape == (count, 4)
    assert rb[:]["next", "reward"].shape == rb[:]["next", "done"].shape == (count, 1)


def test_other_forms_of_a_dict():
    rb, seen = (
        buffer(traj_key=None, transform=RewardScaling(0, 2, in_keys=[("next", "reward")])),
        np.arange(4.0),
    )
    seen.flags.writeable = False
    data = {"observation": seen[::-1], ("next", "done"): True, "task": "stack"}
    rb.add(data | {"next": TensorDict(reward=torch.ones(1))})
    rb.extend(
        {"observation": [seen] * 2, "task": ["a", "b"], "next": {"done": [0, 1], "reward": [1, 2]}}
    )
    batch = rb.windows([0, 2])
    assert batch["observation"].tolist() == [[3, 2, 1, 0], [0, 1, 2, 3]]
    assert list(batch["task"]) == ["stack", "b"] and batch["next", "reward"].tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("method", "data", "error", "message"),
    [
        ("add", {"observation": 1.0, "done": True}, KeyError, "needs the flag"),
        ("extend", step_dict(0), ValueError, r"Use add\(\)"),
        ("extend", shaped((3,), (), (4,)) | {"action": 1}, ValueError, "one value for each record"),
        ("extend", shaped((3,), (1,), (1,)), ValueError, "3 steps or one step of 3"),
        ("add", step_dict(0) | {"path": [[1], [1, 2]]}, ValueError, "no array of one shape"),
        ("add", step_dict(0) | {("next", "done"): True}, KeyError, "Give each entry once"),
        ("add", step_dict(0) | {3: 1}, TypeError, "must be a string"),
        ("add", step_dict(0, reward=1e39), ValueError, "too large"),
        ("add", step_dict(0) | {"index": 7}, KeyError, "another name"),
        ("add", shaped((2,), (), (4,)) | {"pair": (np.ones(2),) * 2}, TypeError, "Tuple space"),
        ("add", (1, 2), TypeError, "TensorDict or a dict"),
    ],
)
def test_a_dict_that_is_unclear_is_refused(method, data, error, message):
    rb = buffer(traj_key=None)
    with pytest.raises(error, match=message):
        getattr(rb, method)(data)
    assert not len(rb)


def test_values_that_torch_does_not_take_as_they_are():
    step = {"big_endian": np.array([1, 258], ">i4"), "huge": 2**63, "mixed": [0, "a"]}
    rb = buffer(traj_key=None)
    rb.add(step | {"task": np.str_("pick"), "next": {"done": False}})
    assert [rb[key].tolist() for key in ("big_endian", "huge")] == [[[1, 258]], [2**63]]
    assert rb[0]["mixed"] == [0, "a"] and type(rb[0]["task"]) is str
    with pytest.raises(TypeError, match="'hidden'.*torch.stack"):
        rb.add({"hidden": (torch.ones(2, requires_grad=True),) * 2, "next": {"done": False}})


def test_an_episode_without_ids_that_lost_its_step_0_is_refused_with_the_remedy():
    data = episodes(3, 3).exclude(IDS)
    with pytest.raises(ValueError, match="step 0 was never written.*store trajectory ids"):
        buffer(data[:3], data[4:], traj_key=None)
