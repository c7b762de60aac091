import pickle
import warnings
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl import data as rl
from torchrl.objectives.value import TD0Estimator

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import IDS, buffer, saved, sequence, spelled, stock_prioritized
from ..world import same


def members(*lengths, **options):
    return [buffer(episodes(n, first_id=i), **options) for i, n in enumerate(lengths)]


def counts(mix, times=1):
    return torch.stack([mix.sample()["buffer_index"].bincount(minlength=3) for _ in range(times)])


def test_shares_are_exact_up_to_rounding():
    mix = ts.Mix(members(1, 2, 7, batch_size=3), batch_size=20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert counts(mix, 30).unique(dim=0).tolist() == [[2, 4, 14]]
    mix.weights = [0.1, 7.3, 12.6]
    drawn = counts(mix, 300)
    assert (drawn.sum(1) == 20).all() and (drawn - torch.tensor(mix.weights)).abs().max() < 1
    assert drawn.float().mean(0).tolist() == pytest.approx(mix.weights, abs=0.01)
    batch = mix.sample(7)
    assert len(batch) == 7 and torch.equal(batch["buffer_index"], batch[IDS])


@pytest.mark.parametrize("sampler", [ts.SamplerWithoutReplacement, rl.SamplerWithoutReplacement])
@pytest.mark.parametrize("unit", [None, sequence(2), ts.Sequence(2)])
def test_a_member_goes_on_into_its_next_epoch(sampler, unit):
    first = buffer(episodes(5), sampler=sampler(), sample_unit=unit)
    mix = ts.Mix([first, buffer(episodes(9), sample_unit=unit)], [1, 1], batch_size=8)
    batches = [mix.sample().reshape(8, -1)[:, 0] for _ in range(5)]
    assert all(batch["buffer_index"].tolist() == [0] * 4 + [1] * 4 for batch in batches)
    assert (
        torch.cat(batches)["anchor_index"].view(5, 8)[:, :4].flatten().bincount().tolist()
        == [4] * 5
    )


def test_shares_are_whole_slices():
    slices = [buffer(episodes(n), sampler=ts.SliceSampler(slice_len=4)) for n in (10, 20)]
    mix = ts.Mix(slices, batch_size=32)
    assert mix.can_sample()
    drawn = counts(mix, 60)[:, 0]
    assert drawn.unique().tolist() == [8, 12] and abs(drawn.float().mean() - 32 / 3) < 0.2
    assert (mix.sample()["step_count"].view(8, 4).diff() == 1).all()


def test_a_member_with_a_tiny_share_decides_the_keys_from_the_start():
    large = buffer(episodes(20).set("only_here", torch.zeros(20)))
    mix = ts.Mix([large, *members(1, sampler=ts.PrioritizedSampler())], [99, 1], batch_size=4)
    batch = mix.sample()
    assert batch["buffer_index"].tolist() == [0] * 4
    assert "priority_weight" in batch and "only_here" not in batch


def test_a_member_refuses_the_whole_batch():
    online = buffer(episodes(2), sampler=ts.PrioritizedSampler())
    batch = beside(online).sample().set("td_error", torch.ones(2))
    with pytest.raises(ValueError, match="on the Mix"):
        online.update_tensordict_priority(batch)
    with pytest.raises(ValueError, match="on the Mix"):
        online.write_back(batch, ["action"])


def test_an_empty_member_matters_only_if_it_has_a_share():
    full, empty = buffer(episodes(2)), buffer()
    assert not ts.Mix([empty], batch_size=2).can_sample()
    for weights in (None, [1, 0]):
        mix = ts.Mix([full, empty], weights, batch_size=2)
        assert mix.can_sample() and mix.sample()["buffer_index"].tolist() == [0, 0]
    mix.weights = [1, 1]
    assert not mix.can_sample()
    with pytest.raises(RuntimeError, match="empty"):
        mix.sample()


def test_keys_shapes_and_weights_of_unlike_members():
    offline = episodes(3).set("only_here", torch.zeros(3))
    offline["next", "reward"] = offline["next", "reward"].flatten()
    first = buffer(offline, sampler=ts.PrioritizedSampler(alpha=1, beta=1))
    first.update_priority([0, 1, 2], [1e-6, 1, 1])
    mix = ts.Mix([buffer(episodes(3), stock=True), first], [1, 1], batch_size=4)
    batch = mix.sample()
    assert "only_here" not in batch and "anchor_probability" not in batch
    assert batch["next", "reward"].shape == (4, 1)
    assert (batch["priority_weight"] == 1).tolist() == [True, True, False, False]
    mix.weights = [1, 1e-6]
    assert set(mix.sample().keys(True, True)) == set(batch.keys(True, True))


@pytest.mark.parametrize("unit", [ts.Transition(), sequence(2), ts.Sequence(2), ts.Trajectory()])
@pytest.mark.parametrize("arrange", [lambda batch: batch, lambda batch: batch.reshape(-1)])
def test_priorities_and_entries_go_back_to_their_own_member(unit, arrange):
    def pair():
        data = environments([2, 3], [5]).set("latent", torch.zeros(2, 5))
        return [
            buffer(data, ndim=ndim, sampler=ts.PrioritizedSampler(), sample_unit=unit)
            for ndim in (1, 2)
        ]

    mixed, alone = pair(), pair()
    mix = pickle.loads(pickle.dumps(ts.Mix(mixed, [1, 1], batch_size=4)))
    torch.manual_seed(1)
    batch = arrange(mix.sample())
    torch.manual_seed(1)
    for part in (batch, *(parts := [rb.sample(2) for rb in alone])):
        part["td_error"] = part["latent"] = part["observation"].sum(-1) + 2
    mix.update_tensordict_priority(batch), mix.write_back(batch, ["latent"])
    for member, rb, part in zip(mix.buffers, alone, parts, strict=True):
        rb.update_tensordict_priority(part), rb.write_back(part, ["latent"])
        for one in (member, rb):
            one.set_rng(torch.Generator().manual_seed(0))
        assert rb["latent"].any() and same(member.sample(50), rb.sample(50))


def test_rows_go_back_in_any_order_and_none_is_no_error():
    data = episodes(4).set("latent", torch.zeros(4))
    rbs = [buffer(data, sampler=ts.SamplerWithoutReplacement(shuffle=False)) for _ in range(2)]
    batch = (mix := ts.Mix(rbs, batch_size=6)).sample().set("latent", torch.arange(1.0, 7))
    mix.write_back(batch[:0], ["latent"])
    mix.write_back(batch[[0, 4, 3, 2]], ["latent"])
    assert [rb["latent"].tolist() for rb in rbs] == [[1, 0, 3, 0], [4, 5, 0, 0]]


def test_a_gradient_flows_through_a_members_transform():
    scale = torch.ones((), requires_grad=True)
    plain = buffer(one_step().set("x", torch.ones(1, 2**15)))  # NumPy joins entries this large.
    scaled = plain.view(transform=lambda batch: batch.set("x", batch["x"] * scale))
    ts.Mix([plain, scaled], batch_size=2).sample()["x"].sum().backward()
    assert scale.grad == 2**15


def test_a_stock_members_priorities():
    stock = buffer(episodes(9), stock=True, sampler=stock_prioritized(alpha=1.0))
    mix = ts.Mix([stock, buffer(environments([2], [2]), ndim=2)], [1, 1], batch_size=2)
    mix.update_tensordict_priority(batch := mix.sample().set("td_error", torch.full([2], 1e9)))
    assert stock.sample(20)["index"].unique() == batch["index"][0, 0]


def test_shorter_windows_are_padded_and_fenced():
    def data(*lengths):
        data = episodes(*lengths, finished=False)
        data["next", "agents"] = TensorDict(
            done=data["next", "done"][:, None], batch_size=[*data.shape, 1]
        )
        data["task"] = torch.stack([TensorDict(task=str(n)) for n in range(len(data))]).get("task")
        return data

    unit = ts.Trajectory(partial=True, layout="batch_time")
    rbs = [buffer(data(n), sample_unit=unit) for n in (2, 4)]
    batch = ts.Mix(rbs, [1, 1], batch_size=2).sample()
    assert spelled(batch) == ["a0 a1 (a1) (a1)", "a0 a1 a2 a3"] and batch.names == [None, "time"]
    assert batch["task"] == [list("0111"), list("0123")]
    expected = rbs[0].view(sample_unit=sequence(4)).windows([0]).exclude("task")
    assert same(batch[:1].exclude("task", "buffer_index"), expected)


def test_two_views_of_one_buffer_with_frames():
    data = episodes(2, 20, pixels=True)
    data["expert"] = data[IDS] == 0
    rb = buffer(data, frames=ts.FrameStack(3), prefetch=2, batch_size=5)
    batch = ts.Mix([rb.view(where="expert"), rb], [3, 5], batch_size=8).sample()
    assert batch["expert"][:3].all() and batch["pixels"].shape == (8, 3, 4, 4)


def test_it_iterates_without_end():
    mix = ts.Mix(members(1, 1), [1, 2], batch_size=3)
    assert [ts.toy.spell(batch) for batch in islice(mix, 4)] == ["a0 b0 b0"] * 4


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("unit", [None, sequence(5, episode_boundary="stop")])
def test_shares_follow_what_where_admits(unit, ndim):
    data = environments([50], [50])
    data["few"] = torch.arange(100).view(2, 50) < 10
    data["many"] = ~data["few"]
    rb = buffer(data, size=200, ndim=ndim, sample_unit=unit)
    mix = ts.Mix([rb.view(where="few"), rb.view(where="many"), rb], batch_size=20)

    def shares():
        return mix.sample()["buffer_index"].reshape(20, -1)[:, 0].bincount(minlength=3).tolist()

    assert shares() == [1, 9, 10]
    rb["few"].fill_(False)
    rb["many"] = torch.ones_like(rb["many"])
    assert mix.can_sample() and shares() == [0, 10, 10]
    rb.extend(data.set("few", torch.ones(2, 50, dtype=bool)).set("many", ~data["few"]), source=1)
    assert shares() == [5, 5, 10]


def one_step(*, without=(), reward_shape=(1,), **flags):
    """A record with a reward of 3."""
    data = episodes(1, finished=False).exclude(*(("next", name) for name in without))
    for name, value in flags.items():
        data["next", name] = torch.tensor([[value]])
    return data.set(("next", "reward"), torch.full((1, *reward_shape), 3.0))


def targets(batch):
    """TorchRL's, with a discount of 0.9 and a value of 100 for every state."""
    batch["next", "state_value"] = torch.full_like(batch["next", "reward"], 100)
    estimator = TD0Estimator(gamma=0.9, value_network=None)
    return (
        estimator.value_estimate(batch, next_value=batch["next", "state_value"]).flatten().tolist()
    )


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_terminated_is_filled_in(order, stock):
    records = [
        (one_step(done=True, truncated=True, terminated=False), 93),
        (one_step(done=True, truncated=True, without=["terminated"]), 93),
        (one_step(done=True, truncated=False, without=["terminated"]), 3),
        (one_step(done=True, without=["terminated", "truncated"]), 3),
        (one_step(done=False, without=["terminated", "truncated"]), 93),
    ][::order]
    mix = ts.Mix([buffer(data, stock=stock) for data, _ in records], batch_size=5)
    assert targets(mix.sample()) == pytest.approx([target for _, target in records])


def test_a_groups_terminated_is_filled_in_and_flags_stay_boolean():
    def agents(dtype, **flags):
        data = one_step()
        flags = {
            name: torch.tensor(value, dtype=dtype).view(1, 2, 1) for name, value in flags.items()
        }
        return buffer(data.set(("next", "agents"), TensorDict(flags, [1, 2])))

    first = agents(torch.float32, done=[1, 1], truncated=[1, 0])
    second = agents(torch.bool, done=[1, 1], terminated=[1, 0])
    flags = ts.Mix([first, second], batch_size=2).sample()["next", "agents"]
    assert flags["terminated"].flatten().tolist() == [False, True, True, False]
    assert flags["done"].dtype == flags["terminated"].dtype == torch.bool


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("plain_shape", [(), (1,)])
@pytest.mark.parametrize("summed_shape", [(), (1,)])
def test_a_member_without_n_step_takes_one_step(summed_shape, plain_shape, order):
    data = episodes(3).set("first", torch.tensor([True, False, False]))  # rewards 1, 2, 3
    data["next", "reward"] = data["next", "reward"].reshape(3, *summed_shape)
    summed = buffer(data, sample_unit=ts.NStep(2, 0.9), where="first")
    plain = buffer(one_step(reward_shape=plain_shape))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = ts.Mix([summed, plain][::order], batch_size=2).sample()
    for key in ts.NStep.out_keys:
        assert batch[key].shape == batch["next", "reward"].shape
        target = batch["next", "reward"] + 0.9 ** batch[key] * 100
        assert target.flatten().tolist()[::order] == pytest.approx([1 + 1.8 + 81, 93])


def test_a_stored_step_count_serves_at_the_root_and_under_next():
    root = one_step().set("steps_to_next_obs", torch.tensor([4]))
    both = one_step().set("steps_to_next_obs", torch.tensor([[2]]))
    both["next", "steps_to_next_obs"] = torch.tensor([[2]])
    batch = ts.Mix([buffer(data) for data in (root, both, one_step())], batch_size=3).sample()
    assert batch["steps_to_next_obs"].tolist() == [[4], [2], [1]]
    assert batch["next", "steps_to_next_obs"].tolist() == [[4], [2], [1]]


def test_masks_are_filled_in_so_that_padding_sets_no_priority():
    windows = buffer(
        episodes(1), sampler=ts.PrioritizedSampler(alpha=1, eta=0), sample_unit=sequence(3)
    )
    geometric = buffer(episodes(1), sampler=ts.GeometricTrajectoryWindowSampler(1, 1, 0.0))
    batch = (mix := ts.Mix([windows, geometric], batch_size=2)).sample()
    for key in ("learning_mask", ("collector", "mask")):
        assert batch[key].tolist() == [[True, False, False], [False, True, False]]
    mix.update_tensordict_priority(batch.set("td_error", torch.tensor([[2.0, 50, 50]] * 2)))
    assert saved(windows)["priority"][0] == 2


class Scaled(ts.Field):
    def __init__(self, factor):
        self.factor = factor

    def compute(self, steps, read, rng):
        return {"scaled": self.factor * read(steps, "action")}


def with_units(*units, **options):
    data = episodes(4).set(("next", "cost"), torch.ones(4, 1))
    return ts.Mix([buffer(data, sample_unit=unit) for unit in units], **options, batch_size=4)


@pytest.mark.parametrize("weights", [[1, 1], [1, 0], [0, 1]])
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (ts.NStep(2, 0.9), ts.NStep(3, 0.5), "'reward'.*gamma=0.9.*gamma=0.5"),
        (
            ts.NStep(2, 0.9),
            ts.NStep(2, 0.9, reward_keys=[("next", "reward"), ("next", "cost")]),
            "'cost'.*last step.*sum",
        ),
        (ts.ReturnToGo(0.9), ts.ReturnToGo(), "'return_to_go'.*gamma=0.9.*gamma=1,"),
        (ts.ReturnToGo(), ts.ReturnToGo(reward_key=("next", "cost")), "'reward'.*'cost'"),
        (None, ts.Offsets({"action": 1}), "'action'.*as stored.*Offsets 1"),
        (ts.Offsets({"next": 1}), ts.NStep(2, 1), "Offsets 1.*NStep"),
        (ts.Offsets({"action": [0, 1]}), ts.Offsets({"action": [-1, 0]}), r"\(0, 1\).*\(-1, 0\)"),
        (
            ts.Offsets({"observation": 2}, out_key="goal"),
            ts.Goal(),
            "'goal', 'observation'.*Offsets.*Goal",
        ),
        (sequence(2).with_fields(ts.AtStart("action")), sequence(2), "AtStart.*as stored"),
        (Scaled(2), Scaled(3), "factor=2.*factor=3"),
    ],
)
def test_entries_that_mean_different_things_are_refused(first, second, message, weights):
    with pytest.raises(ValueError, match=f"disagree on .*{message}"):
        with_units(first, second, weights=weights).sample()


@pytest.mark.parametrize(
    ("first", "second", "key", "kept"),
    [
        (ts.NStep(2, 0.9), ts.NStep(3, 0.9), "steps_to_next_obs", True),
        (ts.NStep(2, 0.9), ts.NStep(1, 1), "steps_to_next_obs", True),
        (ts.NStep(2, 1), ts.NStep(2, 1, reward_keys=[("next", "reward")]), ("next", "cost"), True),
        (ts.Goal(0.9), ts.Goal(strategy="final"), "goal_offset", True),
        (ts.Offsets({"action": range(2)}), ts.Offsets({"action": [0, 1]}), "action_is_pad", True),
        (ts.Offsets({"action": 1}, out_key="later"), None, ("later", "action"), False),
        (ts.ReturnToGo(0.9), ts.ReturnToGo(out_key="other"), "return_to_go", False),
        (Scaled(2), Scaled(2), "scaled", True),
        (Scaled(2), None, "scaled", False),
    ],
)
def test_entries_that_agree_or_are_left_out_are_not_refused(first, second, key, kept):
    assert (key in with_units(first, second).sample().keys(True)) == kept


def test_settings_are_read_at_each_sample():
    mix = with_units(ts.NStep(2, 0.9), ts.NStep(2, 0.9), weights=[1, 0])
    first, second = mix.buffers
    mix.sample()
    first.sample_unit.gamma = 0.5
    with pytest.raises(ValueError, match="gamma=0.5.*gamma=0.9"):
        mix.sample()
    second.sample_unit.gamma = 0.5
    assert mix.sample().shape == (4,)
    first.sample_unit = second.sample_unit = sequence(2)
    first["new"] = second["new"] = torch.zeros(4)
    assert mix.sample()["new"].shape == (4, 2)


def schema(batch):
    return {key: (value.dtype, value.shape[1:]) for key, value in batch.items(True, True)}


@pytest.mark.parametrize("unit", [ts.Transition(), sequence(2)])
def test_keys_shapes_and_dtypes_are_the_same_whoever_has_rows(unit):
    narrow = episodes(4).set("only_here", torch.zeros(4))
    narrow["next", "reward"] = narrow["next", "reward"].flatten()
    wide = environments([2], [2]).set("observation", torch.ones(2, 2, 2, dtype=torch.float64))
    first = buffer(narrow, sample_unit=unit)
    second = buffer(
        wide, ndim=2, sampler=ts.PrioritizedSampler(), sample_unit=unit.with_fields(ts.NStep(2, 1))
    )
    mix = ts.Mix([first, second], [1, 0], batch_size=2)
    schemas = []
    for mix.weights in ([1, 0], [99, 1], [1, 1], [0, 1]):
        schemas.append(schema(mix.sample()))
    assert schemas[1:] == schemas[:-1]
    assert schemas[0]["observation"][0] == torch.float64 and "only_here" not in schemas[0]
    assert {"priority_weight", "steps_to_next_obs"} <= schemas[0].keys()


def test_a_member_that_is_empty_at_first_changes_no_dtype_and_adds_no_key():
    data = episodes(2).exclude(("next", "terminated"), ("next", "truncated"))
    data["observation"] = data["observation"].half()
    late = buffer(sampler=ts.PrioritizedSampler(), sample_unit=ts.NStep(2, 1))
    mix = ts.Mix([buffer(data), late], batch_size=4)
    before = schema(mix.sample())
    late.extend(episodes(2))
    batch = mix.sample()
    assert batch["buffer_index"].tolist() == [0, 0, 1, 1] and schema(batch) == before
    late["observation"] = torch.full([2, 2], 70_000.0)
    with pytest.raises(ValueError, match="torch.float16 so far, which cannot hold"):
        mix.sample()


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("sampler", [ts.SamplerWithoutReplacement, rl.SamplerWithoutReplacement])
def test_a_member_without_rows_loses_nothing_of_its_epoch(sampler, prefetch):
    idle = buffer(episodes(5), sampler=sampler(), prefetch=prefetch, batch_size=1)
    first = idle.sample()["index"].item()
    ts.Mix([*members(2), idle], [1, 0], batch_size=2).sample()
    assert sorted([first] + [batch["index"].item() for batch in idle]) == [0, 1, 2, 3, 4]


def test_an_update_that_one_member_refuses_changes_no_member():
    data = episodes(1).set("latent", torch.zeros(1))
    first = buffer(data, sampler=ts.PrioritizedSampler())
    second = buffer(data.set("latent", torch.zeros(1).long()), sampler=ts.PrioritizedSampler())
    batch = (mix := ts.Mix([first, second], batch_size=2)).sample()
    with pytest.raises(ValueError, match="NaN"):
        mix.update_tensordict_priority(batch.set("td_error", torch.tensor([5, torch.nan])))
    with pytest.raises(ValueError, match="cannot hold"):
        mix.write_back(batch.set("latent", torch.tensor([0.5, 0.5])), ["latent"])
    assert saved(first)["priority"][0] == 1 and first["latent"] == 0


def test_the_batch_of_another_mix_changes_only_the_members_that_drew_it():
    data = episodes(1).set("latent", torch.zeros(1))
    shared, ours, theirs = (buffer(data, sampler=ts.PrioritizedSampler()) for _ in range(3))
    batch = ts.Mix([shared, theirs], batch_size=2).sample()
    batch["latent"] = batch["td_error"] = torch.full([2], 5.0)
    mix = ts.Mix([shared, ours], batch_size=2)
    mix.update_tensordict_priority(batch), mix.write_back(batch, ["latent"])
    assert [saved(rb)["priority"][0] for rb in (shared, ours, theirs)] == [5, 1, 1]
    assert [rb["latent"] for rb in (shared, ours, theirs)] == [5, 0, 0]


def beside(other, **options):
    return ts.Mix([buffer(episodes(2), **options), other], [1, 1], batch_size=2)


def unlike(key, value):
    data = episodes(2, pixels=True)
    return ts.Mix([buffer(data), buffer(data.clone().set(key, value))], batch_size=2)


def write_back(mix):
    mix.write_back(mix.sample(), ["action"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.Mix([], batch_size=2), "at least one buffer"),
        (lambda: ts.Mix(buffer(), batch_size=2), "a list of buffers"),
        (lambda: ts.Mix([episodes(2)], batch_size=2), "not a TensorDict"),
        (lambda: ts.Mix(members(1, 1), [1], batch_size=2), "one weight for each"),
        (lambda: ts.Mix(members(1, 1), [0, 0], batch_size=2), "not all 0"),
        (lambda: ts.Mix(members(1, 1), [1, -1], batch_size=2), "at least 0"),
        (lambda: ts.Mix(members(1), 0.5, batch_size=2), "one number for each"),
        (lambda: ts.Mix(members(1), {0: 1}, batch_size=2), "one number for each"),
        (
            lambda: beside(*members(4, sampler=ts.SliceSampler(slice_len=4))).sample(),
            "multiple of 4, not 2",
        ),
        (
            lambda: ts.Mix(
                members(4, sampler=ts.SliceSampler(num_slices=2)), batch_size=4
            ).sample(),
            "Give the samplers slice_len",
        ),
        (lambda: unlike("pixels", torch.zeros(2, 1, 4, 4)).sample(), "scale may differ"),
        (lambda: unlike("action", NonTensorStack("left", "right")).sample(), "only some members"),
        (lambda: ts.Mix(members(1), batch_size=0), "at least 1"),
        (lambda: ts.Mix([buffer()], batch_size=1).sample(), "Every buffer"),
        (lambda: beside(*members(2), sample_unit=ts.Sequence(2)).sample(), "padding would pass"),
        (
            lambda: beside(
                *members(2, sample_unit=sequence()), sample_unit=ts.Sequence(2)
            ).sample(),
            "one layout",
        ),
        (lambda: beside(buffer(episodes(2).set("action", torch.ones(2, 3)))).sample(), "'action'"),
        (lambda: beside(*members(2, prefetch=1, batch_size=4)).sample(), "prefetches batches of 4"),
        (
            lambda: beside(rl.ReplayBuffer(storage=rl.TensorStorage(torch.ones(3)))).sample(),
            "must give",
        ),
        (lambda: write_back(beside(*members(2, stock=True))), "has no write_back"),
        (lambda: beside(buffer()).update_tensordict_priority(episodes(1)), "no 'buffer_index'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(Exception, match=message):
        call()


class Scaled(ts.Field):
    out_keys = ("scaled",)

    def __init__(self, scale):
        self.scale = scale

    def compute(self, steps, read, rng):
        return {"scaled": read(steps, "step_count")}


def mix_of_scales(*scales):
    return ts.Mix(
        [buffer(episodes(2), sample_unit=Scaled(scale)) for scale in scales], batch_size=2
    )


@pytest.mark.parametrize(
    "kind", [float, np.float32, np.int64, torch.tensor, partial(np.full, 99), lambda x: {"a": {x}}]
)
def test_a_field_s_settings_are_compared_by_value(kind):
    assert len(mix_of_scales(kind(1), kind(1.0)).sample()) == 2
    with pytest.raises(ValueError, match="disagree on 'scaled'"):
        mix_of_scales(kind(1), kind(2)).sample()


def test_a_number_equals_itself_in_any_type():
    assert len(mix_of_scales(0.1, np.float32(0.1), torch.tensor(0.1)).sample()) == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_integers_are_not_rounded_to_join_them_with_floats(dtype):
    def joined(number):
        columns = torch.tensor([number]), torch.ones(1, dtype=dtype)
        mix = ts.Mix([buffer(episodes(1).set("x", x)) for x in columns], batch_size=2)
        return mix.sample()["x"].tolist()

    assert joined(200) == [200, 1]
    with pytest.raises(ValueError, match="cannot hold all of their values"):
        joined(2**24 + 1)
