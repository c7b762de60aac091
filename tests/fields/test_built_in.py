"""Offsets, returns, starts and goal strategies, beyond what the stateful test covers."""

import itertools

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import MultiStep
from torchrl.envs import InitTracker, StepCounter
from torchrl.envs.transforms import MultiStepTransform
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

import trajsampling as ts
from trajsampling.store import columns
from trajsampling.toy import episodes

from ..helpers import IDS, assert_follows, buffer, cartpoles, collect, sequence, spelled

REWARD = ("next", "reward")


@pytest.fixture
def rows_read(monkeypatch):
    """How many rows of each column are gathered."""
    counts, gather = {}, columns.Columns.gather

    def counted(self, keys, slots):
        counts.update({key: counts.get(key, 0) + slots.size for key in keys})
        return gather(self, keys, slots)

    monkeypatch.setattr(columns.Columns, "gather", counted)
    return counts


def with_agents(data):
    values = data["step_count"][:, None] + torch.tensor([[0.0], [100.0]])
    data["agents"] = TensorDict(action=values, batch_size=[len(data), 2])
    data["next", "agents"] = TensorDict(reward=values.clone(), batch_size=[len(data), 2])
    return data


def test_offsets_and_returns_of_real_data():
    data = torch.cat(collect(cartpoles(3, StepCounter()), 60, 6), 1)
    data[REWARD] = torch.rand(3, 120, 1)
    rows = {(row[IDS].item(), row["step_count"].item()): row for row in data.reshape(-1)}
    fields = ts.Offsets({"observation": [-2, 0, 5]}), ts.ReturnToGo(0.9)
    rb = buffer(*data.split(7, 1), size=360, sample_unit=sequence(4).with_fields(*fields))
    for row in rb.sample(20).reshape(-1):
        ident, step = row[IDS].item(), row["step_count"].item()
        last = max(t for i, t in rows if i == ident)
        near = [rows[ident, min(max(step + d, 0), last)]["observation"] for d in (-2, 0, 5)]
        assert torch.equal(row["observation"], torch.stack(near))
        assert row["observation_is_pad"].tolist() == [step < 2, False, step + 5 > last]
        total = sum(0.9 ** (t - step) * rows[ident, t][REWARD] for t in range(step, last + 1))
        assert rows[ident, last]["next", "done"] and torch.allclose(row["return_to_go"], total)


def test_only_the_needed_rows_are_read(rows_read):
    data = episodes(50, pixels=True).set("state", torch.zeros(50, 4))
    buffer(data, sample_unit=ts.Offsets({"pixels": [-1, 0], "action": range(16)})).sample(8)
    assert (rows_read["pixels"], rows_read["action"], rows_read["state"]) == (16, 128, 8)
    rows_read.clear()
    unit = sequence(20).with_fields(ts.AtStart("state"), ts.ReturnToGo())
    batch = buffer(data, sample_unit=unit).windows([10, 10, 25])
    assert rows_read["state"] == 3 and batch["state"].untyped_storage().nbytes() == 3 * 16
    assert (
        rows_read[REWARD] == 3 * 20 + 50 + 1
    )  # the windows, the episode once, and one for a shape


@pytest.mark.parametrize(
    "offsets", [[-1, 1], (-1, 1), range(-1, 2, 2), np.array([-1, 1], "i1"), torch.tensor([-1, 1])]
)
def test_offsets_in_any_form(offsets):
    unit = ts.Offsets({"step_count": offsets, "action": offsets[1]}, out_key=("a", "b"))
    batch = buffer(episodes(4), sample_unit=unit).windows([1])
    assert batch["a", "b", "step_count"].tolist() == [[[0], [2]]] and batch["step_count"] == 1
    assert batch["a", "b", "action"].shape == batch["a", "b", "action_is_pad"].shape == (1,)


def test_assigned_offsets_hold_from_the_next_sample():
    rb = buffer(episodes(6)[1:], sample_unit=(unit := ts.Offsets({"action": [0]})))
    assert len(rb.eligible_anchors()) == 5
    unit.offsets = {"action": [-2, 0]}
    assert len(rb.eligible_anchors()) == 3
    unit.offsets["action"] = [-4, 0, 1]
    assert rb.sample(2)["action_is_pad"].tolist() == [[False, False, True]] * 2


@pytest.mark.parametrize("key", ["agents", ("agents", "action")])
def test_offsets_come_after_a_groups_own_dimensions(key):
    unit = sequence(2).with_fields(ts.Offsets({key: [0, 1, 2]}))
    agents = buffer(with_agents(episodes(3)), sample_unit=unit).windows([0])["agents"][0, 1]
    assert agents["action"][..., 0].tolist() == [[1, 2, 2], [101, 102, 102]]
    assert agents["action_is_pad"].tolist() == [[False, False, True]] * 2


def test_non_tensor_entries():
    data = episodes(3)
    data["task"] = torch.stack([TensorDict(task=name) for name in "xyz"]).get("task")
    assert buffer(data, sample_unit=ts.Offsets({"task": 1})).windows([0, 2])["task"] == ["y", "z"]
    batch = buffer(data, sample_unit=ts.Offsets({"task": [0, 1]})).windows([0, 2])
    assert batch["task"] == [["x", "y"], ["z", "z"]] and batch[1]["task"] == ["z", "z"]
    unit = sequence(2).with_fields(ts.AtStart("task"))
    assert buffer(data, sample_unit=unit).windows([1])["task"] == [["y", "y"]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
def test_a_return_stops_at_a_lost_life_and_has_the_rewards_shape(dtype):
    data = episodes(5)
    data[REWARD] = data[REWARD].to(dtype).flatten()
    data["next", "terminated"][1] = True
    returns = buffer(data, sample_unit=ts.ReturnToGo(0.5)).windows(range(5))["return_to_go"]
    assert returns.tolist() == [2, 2, 6.25, 6.5, 5]
    assert returns.dtype == (dtype if dtype.is_floating_point else torch.float32)


def test_returns_of_agents_and_of_long_episodes():
    unit = ts.ReturnToGo(reward_key=("next", "agents", "reward"), out_key=("agents", "value"))
    batch = buffer(with_agents(episodes(3)), sample_unit=unit).windows([1])
    assert batch["agents", "value"].tolist() == [[[3], [203]]]
    data = episodes(50_000).set(REWARD, torch.full((50_000, 1), 0.1))
    for gamma, exact in ((0.5, 0.2), (1, 5000), (0, 0.1)):
        rb = buffer(data, size=50_000, sample_unit=ts.ReturnToGo(gamma))
        assert rb.windows([0])["return_to_go"].item() == pytest.approx(exact, rel=1e-6)


def test_a_long_episode_becomes_eligible_when_it_ends_under_priorities():
    data = episodes(300)
    options = {"sampler": ts.PrioritizedSampler(), "sample_unit": ts.ReturnToGo(), "size": 10_000}
    rb = buffer(episodes(1, first_id=1), data[:299], **options)
    assert rb.sample(50)[IDS].unique().tolist() == [1]
    rb.extend(data[299:])
    assert len(rb.sample(20_000)["index"].unique()) == 301
    with pytest.raises(RuntimeError, match=r"finishes its trajectory \(for ReturnToGo\)"):
        buffer(data[:9], sample_unit=ts.ReturnToGo()).sample(1)


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize(
    "unit",
    [
        sequence(6, burn_in=3),
        sequence(30, burn_in=3, episode_boundary="include_reset"),
        ts.Sequence(30, episode_boundary="include_reset"),
        ts.Sequence(6, burn_in=3, dilation=2),
        ts.Trajectory(),
    ],
    ids=repr,
)
def test_recurrent_modules_give_the_same_outputs_from_the_start_alone(kind, unit):
    module = kind(input_size=4, hidden_size=8, in_key="observation", out_key="memory")
    env = cartpoles(2, InitTracker(), module.make_tensordict_primer())
    data = torch.cat(collect(env, 60, 4), 1)
    states = [key for key in module.in_keys if key.startswith("recurrent")]
    for key in states:
        data[key], data["next", key] = torch.randn(2, *data[key].shape)
    rb = buffer(data, size=240, sample_unit=unit)
    view = rb.view(
        sample_unit=unit.with_fields(ts.AtStart(*states, *[("next", k) for k in states]))
    )
    full, short = (reader.windows(rb.eligible_anchors()[::3]) for reader in (rb, view))
    assert not torch.equal(full[states[0]], short[states[0]])
    with set_recurrent_mode(True):
        assert torch.equal(
            module(full["next"].copy())["memory"], module(short["next"].copy())["memory"]
        )
        assert torch.equal(module(full)["memory"], module(short)["memory"])


def test_reward_keys():
    data = with_agents(episodes(3)).set("bonus", torch.ones(3)).set(("next", "cost"), torch.ones(3))
    unit = ts.NStep(2, 0.5, reward_keys=["bonus", ("next", "cost"), REWARD])
    row = buffer(data, sample_unit=unit).windows([0])[0]
    assert [row[key].item() for key in unit.reward_keys] == [1.5, 1.5, 2]
    assert row["next", "agents", "reward"].flatten().tolist() == [1, 101]  # the last step's


@pytest.mark.parametrize("evicted, frames", [(0, 3), (1, 1), (1, 2)])
def test_a_goal_from_any_step_of_the_run(evicted, frames):
    unit = ts.Goal(keys=["pixels"], strategy="episode")
    rb = buffer(episodes(7, pixels=True)[evicted:], sample_unit=unit, frames=ts.FrameStack(frames))
    batch = rb.windows([4 - evicted] * 3000)
    seen = batch["goal", "pixels"][:, -1, 0, 0].long()
    assert_follows(seen, dict.fromkeys(range(1 + evicted * frames, 8), 1))
    assert torch.equal(batch["goal_offset"], (seen - 4).clamp(min=-1))


def test_final_goals_need_a_finished_trajectory_and_take_groups():
    data = episodes(3, 4, finished=False)
    for prefix in ((), ("next",)):
        data[(*prefix, "seen", "x")] = data[(*prefix, "observation")]
    rb = buffer(data, sample_unit=(unit := ts.Goal(keys=["seen"], strategy="final")))
    batch = rb.windows(rb.eligible_anchors())
    assert batch["goal", "seen", "x"].tolist() == [[0, 3]] * 3
    assert batch["goal_offset"].tolist() == [3, 2, 1]
    unit.strategy = "future"
    assert len(rb.eligible_anchors()) == 7


@pytest.mark.parametrize("policy", ["pad", "stop", "include_reset"])
def test_complete_windows(policy):
    unit = sequence(2, burn_in=1, bootstrap=1, episode_boundary=policy, complete=True)
    rb = buffer(episodes(4, 2), sample_unit=unit)
    crossing = ["a1 a2 a3 b0", "a2 a3 b0 b1"] * (policy == "include_reset")
    assert spelled(rb.windows(rb.eligible_anchors())) == ["a0 a1 a2 a3", *crossing]
    with pytest.raises(RuntimeError, match="4 steps that has no padding"):
        buffer(episodes(3), sample_unit=unit).sample(1)


RESETS = sequence(2, episode_boundary="include_reset")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.Offsets(["action"]), "must be a dict"),
        (lambda: ts.Offsets({"action": []}), "has no offsets"),
        (lambda: ts.Offsets({"action": [0.5]}), "offset of 'action' must be an integer"),
        (lambda: ts.Offsets({"action": range(10**12)[:: 10**9]}), "over the limit"),
        (lambda: ts.Offsets({"absent": 1}), "no 'absent'"),
        (lambda: ts.Offsets({"next": 1, REWARD: 2}), "twice"),
        (lambda: ts.Offsets({REWARD: 1}).with_fields(ts.NStep(2, 1)), "both write"),
        (lambda: ts.Offsets({"action": 1}).with_fields(ts.AtStart("action")), "both write"),
        (lambda: sequence(2).with_fields(ts.Offsets({("next", "done"): [0, 1]})), "fences"),
        (lambda: sequence(2).with_fields(ts.AtStart(("next", "done"))), "fences"),
        (lambda: ts.AtStart(["a", "b"]), "each key as an argument"),
        (lambda: ts.AtStart("absent"), "no 'absent'"),
        (lambda: ts.ReturnToGo(reward_key="absent"), "no 'absent'"),
        (lambda: ts.ReturnToGo(2), "between 0 and 1"),
        (lambda: RESETS.with_fields(ts.ReturnToGo()), "ReturnToGo cannot be exact"),
        (lambda: RESETS.with_fields(ts.Goal(strategy="final")), "Goal cannot be exact"),
        (lambda: ts.Goal(0.9, strategy="final"), "no use for gamma"),
        (lambda: ts.Goal(strategy="random"), "strategy must be one of"),
        (lambda: ts.NStep(2, 1, reward_keys=REWARD), "list of full keys"),
        (lambda: ts.NStep(2, 1, reward_keys=["reward"]), "no 'reward'"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        buffer(episodes(4), sample_unit=make()).sample(5)


@pytest.mark.parametrize(
    "key",
    [
        *("action", "next", ("action", "to_go"), REWARD, ("next", "reward", "to_go")),
        *("validity_mask", "priority_weight", "index", "anchor_index", ("index_generation", "x")),
    ],
    ids=str,
)
def test_an_out_key_that_would_hide_an_entry_is_refused(key):
    unit = sequence(2).with_fields(ts.ReturnToGo(out_key=key))
    rb = buffer(episodes(4), sample_unit=unit, sampler=ts.PrioritizedSampler())
    with pytest.raises(ValueError, match="would hide the batch's .* another out_key"):
        rb.sample(5)


@pytest.mark.parametrize("order", [1, -1])
def test_one_fields_entry_cannot_hide_anothers_group(order):
    fields = [ts.Goal(), ts.ReturnToGo(out_key="goal")][::order]
    with pytest.raises(ValueError, match="both write"):
        buffer(episodes(4), sample_unit=ts.Transition().with_fields(*fields)).sample(5)


def test_offsets_that_would_hide_a_stored_mask_are_refused():
    data = episodes(4).set("action_is_pad", torch.ones(4, dtype=torch.bool))
    with pytest.raises(ValueError, match="would hide the batch's 'action_is_pad'"):
        buffer(data, sample_unit=ts.Offsets({"action": 1})).sample(5)


class Unreadable(list):
    """It says that it is long, and fails the test if it is read."""

    def __len__(self):
        return 10**9

    def __iter__(self):
        raise AssertionError("The offsets were read before their number was checked.")


@pytest.mark.parametrize(
    "offsets",
    [
        Unreadable,
        lambda: range(10**9),
        lambda: range(0, -(10**30), -1),
        lambda: np.broadcast_to(0, 10**9),
        lambda: torch.zeros(1, dtype=torch.long).expand(10**9),
        lambda: itertools.repeat(0),
    ],
)
def test_too_many_offsets_are_refused_without_reading_them_all(offsets):
    with pytest.raises(ValueError, match="number of offsets is over the limit"):
        ts.Offsets({"action": offsets()})


def test_a_huge_range_of_anchors_is_refused_before_it_becomes_a_list():
    with pytest.raises(ValueError, match="A batch of 1,000,000,000,000 records"):
        buffer(episodes(3)).windows(range(10**12))


def summed_by_torchrl(how):
    data = episodes(5, pixels=True)
    if how == "MultiStep":
        return [MultiStep(gamma=1.0, n_steps=3)(data[None])[0]], {}
    return [data], {"transform": MultiStepTransform(n_steps=3, gamma=1.0)}


@pytest.mark.parametrize("how", ["MultiStep", "MultiStepTransform"])
@pytest.mark.parametrize(
    "reader",
    [
        lambda: {"sample_unit": ts.NStep(2, 1.0)},
        lambda: {"sample_unit": ts.Goal()},
        lambda: {"frames": ts.FrameStack(2)},
    ],
)
def test_what_reads_along_next_refuses_torchrls_sums(reader, how):
    writes, options = summed_by_torchrl(how)
    with pytest.raises(ValueError, match="already sums.*without TorchRL's MultiStep"):
        buffer(*writes, **options, **reader()).sample(5)


def test_a_return_of_torchrls_sums_is_refused_and_one_of_the_original_rewards_is_right():
    (data,), _ = summed_by_torchrl("MultiStep")
    rb = buffer(data, sample_unit=(unit := ts.ReturnToGo()))
    with pytest.raises(ValueError, match="ReturnToGo needs records of one step each"):
        rb.windows([0])
    unit.reward_key = "next", "original_reward"
    assert rb.windows([0])["return_to_go"].item() == 15
    assert rb.view(sample_unit=ts.Transition()).windows([0])[REWARD].item() == 1 + 2 + 3


@pytest.mark.parametrize("unit", [ts.Transition(), sequence(1)], ids=repr)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1)], ids=str)
@pytest.mark.parametrize("key", [REWARD, ("next", "agents", "reward")], ids=str)
def test_the_number_of_steps_has_the_rewards_shape(key, shape, unit):
    data = episodes(3).exclude(REWARD).set(key, torch.ones(3, *shape))
    batch = buffer(data, sample_unit=unit.with_fields(ts.NStep(2, 0.5))).windows([0, 1, 2])
    for steps in ("steps_to_next_obs", ("next", "steps_to_next_obs")):
        target = batch[key] + 0.5 ** batch[steps]
        assert batch[steps].shape == target.shape == (*batch.shape, *shape)
        assert (target.reshape(3, -1) == torch.tensor([[1.75], [1.75], [1.5]])).all()


def test_each_group_with_a_reward_has_the_number_of_steps_in_its_shape():
    batch = buffer(with_agents(episodes(3)), sample_unit=ts.NStep(2, 0.5)).windows([1, 2])
    assert batch["steps_to_next_obs"].tolist() == [[2], [1]]
    assert batch["next", "agents", "steps_to_next_obs"].tolist() == [[[2], [2]], [[1], [1]]]


@pytest.mark.parametrize("anchors", [[1], [1, 2]])
def test_a_current_goal_of_any_kind(anchors):
    step = torch.arange(4)
    data = episodes(4)
    for group, value in ((data, step), (data["next"], step + 1)):
        group["seen"] = {"depth": value.to(torch.uint16), "position": value.float()}
        group["seen", "name"] = NonTensorStack(*map(str, value.tolist()))
    data["next", "seen", "position"], data["next", "seen", "reward"] = (step + 1).double(), step
    goal = buffer(data, sample_unit=ts.Goal(keys=["seen"], p_current=1.0)).windows(anchors)["goal"]
    assert set(goal["seen"].keys()) == {"depth", "position", "name"}
    assert goal["seen", "depth"].tolist() == goal["seen", "position"].tolist() == anchors
    assert list(goal["seen", "name"]) == list(map(str, anchors))


def test_a_new_entry_under_next_is_no_clash_with_n_step():
    fields = ts.Offsets({"action": 1}, out_key="next"), ts.ReturnToGo(out_key=("next", "to_go"))
    found = buffer(episodes(3), sample_unit=ts.NStep(2, 1).with_fields(*fields)).windows([0])
    assert [found["next", key].item() for key in ("action", "to_go", "reward")] == [1, 6, 3]
    unit = ts.NStep(2, 1).with_fields(ts.Offsets({"observation": 1}, out_key="next"))
    with pytest.raises(ValueError, match="both write"):
        buffer(episodes(3), sample_unit=unit).sample(1)


def test_n_step_refuses_a_done_flag_that_would_stay_the_first_steps():
    data = episodes(4)
    data["ended"] = data["next", "done"]
    data = data.exclude(*(("next", flag) for flag in ("done", "terminated", "truncated")))
    with pytest.raises(ValueError, match="only done flag is 'ended'"):
        buffer(data, done_key="ended", sample_unit=ts.NStep(3, 0.5)).sample(2)


@pytest.mark.parametrize(
    "field",
    [
        ts.ReturnToGo(out_key=("agents", "return")),
        ts.Goal(out_key=("agents", "goal")),
        ts.Offsets({"action": [0, 1, 2]}, out_key="agents"),
    ],
)
def test_an_output_that_lacks_its_group_s_dimensions_is_refused(field):
    data = episodes(4).set("agents", TensorDict(x=torch.zeros(4, 5), batch_size=[4, 5]))
    with pytest.raises(ValueError, match=r"start with \[2, 5\]. Give it a key outside that group"):
        buffer(data, sample_unit=field).sample(2)
