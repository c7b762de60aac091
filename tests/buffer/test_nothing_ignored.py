"""Transforms, overrides and assignments, together with what a stock buffer does not have."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl import data as rl
from torchrl.envs import MultiStepTransform, SelectTransform

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import (
    IDS,
    assert_follows,
    buffer,
    runs,
    saved,
    sequence,
    spelled,
    stock_prioritized,
)
from ..world import same

PROTECTED = "index", "anchor_index", "index_generation", "priority_weight"


@pytest.mark.parametrize(
    "transform",
    [
        lambda: SelectTransform("observation"),
        lambda: lambda batch: batch.to(torch.bfloat16),
        lambda: lambda batch: batch.zero_(),
        lambda: lambda batch: batch.apply(lambda leaf: leaf + leaf),
        lambda: lambda batch: batch.set("index", batch["index"].flip(0)),
        lambda: lambda batch: batch.select("action").lock_(),
    ],
)
def test_a_transform_cannot_drop_or_alter_indices_and_weights(transform):
    def sample(**options):
        sampler, generator = ts.PrioritizedSampler(), torch.Generator()
        rb = buffer(size=3000, sampler=sampler, sample_unit=sequence(2), generator=generator)
        rb.extend(episodes(3000).set("td_error", torch.arange(3000.0)))
        return rb, (rb.append_transform(**options) if options else rb).sample(50)

    (_, expected), (rb, batch) = sample(), sample(transform=transform())
    assert same(batch.select(*PROTECTED), expected.select(*PROTECTED))
    assert batch["index"].dtype == torch.int64 and batch["priority_weight"].dtype == torch.float32
    rb.update_tensordict_priority(batch.copy().set("td_error", torch.zeros(50, 2)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda b: b[:, -1],
        lambda b: b.transpose(0, 1),
        lambda b: b[torch.randperm(5)],
        lambda b: b.clone(),
    ],
)
def test_a_transform_that_moves_records_takes_their_index_along(transform):
    sampler = ts.PrioritizedSampler(alpha=1, beta=1, eps=0)
    rb = buffer(
        episodes(30).set("td_error", torch.arange(30.0) + 1),
        sampler=sampler,
        sample_unit=sequence(5),
    )
    batch = rb.append_transform(transform).sample(5)
    assert torch.equal(batch["index"], batch["step_count"][..., 0])
    assert torch.allclose(batch["priority_weight"], 1 / (batch["anchor_index"] + 1))


@pytest.mark.parametrize("sampler", [ts.PrioritizedSampler, stock_prioritized])
def test_overrides_of_the_buffers_own_hooks_are_called(sampler):
    marked = []

    class Clamping(ts.ReplayBuffer):
        def update_priority(self, index, priority):
            super().update_priority(index, priority.clamp(max=2).float())

        def mark_update(self, index):
            marked.append(index.tolist()), super().mark_update(index)

    options = {"sampler": sampler(alpha=1, beta=1), "sample_unit": ts.Transition()}
    rb = Clamping(storage=rl.LazyTensorStorage(9), **options)
    rb.frames = "a subclass's own attribute"
    rb.extend(episodes(2).set("td_error", torch.tensor([1.0, 9])))
    batch = rb.sample(2000)
    assert_follows(batch["index"], {0: 1, 1: 2})
    rb.update_tensordict_priority(batch.set("td_error", 9.0 - 8 * batch["index"]))
    assert_follows(rb.sample(2000)["index"], {0: 2, 1: 1})
    assert marked == [[0, 1]] and rb.frames.startswith("a subclass")


@pytest.mark.parametrize("envs", [slice(None), 0])
def test_add_gives_inverse_transforms_a_time_dimension(envs):
    data = environments([4], [4], finished=False)
    data["next", "reward"][0], data["next", "reward"][1] = 1, 100
    rb = buffer(transform=MultiStepTransform(2, 1.0))
    indices = [rb.add(data[envs, t]) for t in range(3)]
    assert rb[:]["next", "reward"].flatten().tolist() == ([2, 200] if envs else [2])
    assert [index.shape for index in indices] == [(0,), (0,), (2,) if envs else ()]


@pytest.mark.parametrize("data", [environments([2], [2]), environments([3], [3]), episodes(3)])
def test_assigning_a_column(data):
    rb = buffer(data, ndim=data.ndim)
    rb["observation"], rb["next"] = rb["observation"].clone(), rb["next"].clone()
    assert same(rb[:], data)
    rb["next", "new"] = data["observation"]
    assert torch.equal(rb["next", "new"], data["observation"])


@pytest.mark.parametrize("data", [environments([1, 2], [3]), episodes(2, 3)])
@pytest.mark.parametrize("whole", [False, True])
def test_assigning_all_records_adds_a_column(data, whole):
    rb = buffer(data, ndim=data.ndim)
    before, new = runs(rb), data.clone() if whole else data.select()
    rb[:] = new.copy().set("value", data["observation"])
    rb.write_all(new.set("advantage", -data["observation"]))
    batch = rb.sample(9)
    assert runs(rb) == before and torch.equal(batch["value"], batch["observation"])
    assert torch.equal(batch["advantage"], -batch["observation"])


def test_a_column_that_cannot_be_added_is_refused():
    rb = ts.ReplayBuffer(storage=rl.LazyMemmapStorage(5))
    rb.extend(episodes(2))
    with pytest.raises(KeyError, match="cannot gain a key"):
        rb["new"] = torch.ones(2)
    with pytest.raises(KeyError, match="cannot be stored beside 'action'"):
        buffer(episodes(2))[:] = TensorDict({("action", "new"): torch.ones(2)}, [2])


@pytest.mark.parametrize(
    "option, base, arguments, name",
    [
        ("storage", rl.LazyTensorStorage, [9], "get"),
        ("storage", rl.LazyMemmapStorage, [9], "set"),
        ("writer", rl.RoundRobinWriter, [], "extend"),
        ("writer", rl.TensorDictRoundRobinWriter, [], "add"),
        ("sampler", ts.RandomSampler, [], "sample"),
        ("sampler", ts.GeometricTrajectoryWindowSampler, [1, 1, 0.5], "can_sample"),
        ("sampler", ts.PrioritizedSampler, [], "update_priority"),
    ],
)
def test_an_override_that_would_be_bypassed_is_refused(option, base, arguments, name):
    def build(part):
        return ts.ReplayBuffer(**{"storage": rl.LazyTensorStorage(9), option: part})

    with pytest.raises(TypeError, match=f"Own overrides {name}, which"):
        build(type("Own", (base,), {name: print})(*arguments))
    setattr(patched := base(*arguments), name, print)
    with pytest.raises(TypeError, match=f"overrides {name}, which"):
        getattr(buffer(), f"set_{option}")(patched)
    assert not len(build(type("Plain", (base,), {})(*arguments)))


def test_a_samplers_hooks_are_called_as_in_a_stock_buffer():
    def calls(base, **options):
        seen = []
        hooks = {
            name: lambda self, index, name=name, **_: seen.append(
                (name, torch.as_tensor(index).flatten().tolist())
            )
            for name in ("add", "extend", "mark_update")
        }
        buffer(episodes(2), sampler=type("Own", (base,), hooks)(), **options).add(episodes(1)[0])
        return seen

    assert calls(ts.RandomSampler) == calls(rl.RandomSampler) == calls(rl.RandomSampler, stock=True)


class Sorted(rl.RandomSampler):
    def sample(self, storage, batch_size):
        index, _ = super().sample(storage, batch_size)
        return index.sort().values, {"asked": batch_size, "share": torch.tensor(0.5)}


class Newest(rl.RandomSampler):
    def sample(self, storage, batch_size):
        return len(storage) - 1 - torch.arange(batch_size), {}


def test_a_subclass_of_torchrls_sampler_keeps_its_law():
    unit = sequence(2, episode_boundary="stop")
    rb = buffer(episodes(5, 3), sampler=Sorted(), sample_unit=unit)
    batch = torch.cat([rb.sample(8) for _ in range(200)])
    assert_follows(batch["anchor_index"][:, 0], dict.fromkeys([0, 1, 2, 3, 5, 6], 1))
    assert batch["asked"].max() == 8 and (batch["share"] == 0.5).all()
    assert buffer(episodes(5), sampler=Sorted()).sample(3)["asked"].tolist() == [3] * 3

    rb = buffer(episodes(9), sampler=Newest(), sample_unit=sequence(2))
    assert rb.sample(3)["anchor_index"][:, 0].tolist() == [8, 7, 6]
    rb.sample_unit = unit
    assert {row for _ in range(9) for row in spelled(rb.sample(3))} == {"a6 a7", "a7 a8"}
    with pytest.raises(RuntimeError, match="Newest drew no eligible anchor"):
        rb.sample(1)


@pytest.mark.parametrize("unit", [None, sequence(2)])
def test_one_anchor_from_torchrls_prioritized_sampler(unit):
    batch = buffer(episodes(3), sampler=stock_prioritized(), sample_unit=unit).sample(1)
    assert len(batch) == 1 and (batch["priority_weight"] == 1).all()


def mass(rb):
    return rb.sampler.state_dict()["_sum_tree"][0]


@pytest.mark.parametrize(
    "reduction, expected", {"max": 9, "min": 1, "mean": 4, "median": 2, "sum": 16}.items()
)
def test_its_reduction(reduction, expected):
    errors, sampler = (
        torch.tensor([[1.0, 2, 4, 9]]),
        stock_prioritized(alpha=1, reduction=reduction),
    )
    rb = buffer(episodes(1).set("td_error", errors), sampler=sampler, sample_unit=ts.Transition())
    assert mass(rb) == pytest.approx(expected)
    rb.update_tensordict_priority(rb.sample(1).set("td_error", 2 * errors))
    assert mass(rb) == pytest.approx(2 * expected)


@pytest.mark.parametrize("first", [ts.PrioritizedSampler, stock_prioritized])
@pytest.mark.parametrize("second", [ts.PrioritizedSampler, stock_prioritized, ts.RandomSampler])
def test_priorities_follow_a_swap_of_samplers_and_the_swap_back(first, second):
    sampler = first(alpha=1, beta=1)
    rb = buffer(episodes(3), size=3, sampler=sampler)
    rb.update_priority(torch.arange(3), torch.tensor([2.0, 4, 8]))
    rb.sample(1), rb.set_sampler(second())
    if second is not ts.RandomSampler:
        rb.update_priority(torch.tensor([1]), torch.tensor([6.0]))
    rb.extend(episodes(1, first_id=1))
    rb.set_sampler(sampler)
    law = {0: 8, 1: 4 if second is ts.RandomSampler else 6, 2: 8}
    assert_follows(rb.sample(4000)["index"], law)


@pytest.mark.parametrize(
    "rearranged",
    [
        lambda batch: batch.transpose(0, 1),
        lambda batch: TensorDict(batch.transpose(0, 1).to_dict(), batch.shape[::-1]),
        lambda batch: batch.transpose(0, 1).reshape(-1),
        lambda batch: batch.reshape(2, 2, 4).permute(0, 2, 1),
        lambda batch: batch.reshape(1, -1),
        lambda batch: batch.reshape(-1)[torch.randperm(16)],
    ],
)
def test_a_rearranged_batch_sets_the_same_priorities(rearranged):
    def after(change):
        unit = sequence(3, burn_in=1)
        rb = buffer(episodes(4), sampler=ts.SamplerWithoutReplacement(), sample_unit=unit)
        batch = rb.sample(4)
        rb.set_sampler(ts.PrioritizedSampler(eta=0.5))
        rb.update_tensordict_priority(change(batch.set("td_error", batch["next", "reward"])))
        return saved(rb)["priority"][:4].tolist()

    assert after(rearranged) == after(lambda batch: batch) == [2.5, 3.5, 3.75, 4]


@pytest.mark.parametrize("sampler", [ts.SamplerWithoutReplacement, rl.SamplerWithoutReplacement])
def test_set_storage_starts_a_new_epoch(sampler):
    rb = buffer(episodes(5), sampler=sampler(), sample_unit=ts.Transition(), batch_size=2)
    rb.sample()
    old = rb.set_storage(buffer(episodes(3, first_id=1)).storage)
    ts.ReplayBuffer(storage=old).extend(episodes(2, first_id=2))
    assert sorted(ts.toy.spell(torch.cat(list(rb))).split()) == ["b0", "b1", "b2"]


def agents(*members):
    stack = lazy_stack([TensorDict(member, [2]) for member in members], 1)
    return episodes(2).set("agents", stack)


def test_lazy_stacks():
    one = {"x": torch.ones(2, 3)}
    for other in ({"x": torch.ones(2, 4)}, one | {"y": torch.ones(2)}):
        with pytest.raises(ValueError, match=r"at \('agents',\) has members that differ in \['"):
            buffer().extend(agents(one, other))
    with pytest.raises(ValueError, match="at the root"):
        buffer().extend(lazy_stack([episodes(1)[0], episodes(1)[0].set("y", 1)]))
    stock = buffer(agents(one, one), stock=True)
    for rb in (buffer(agents(one, one)), ts.ReplayBuffer(storage=stock.storage)):
        rb.extend(agents({"x": torch.zeros(2, 3)}, one))
        assert rb[:]["agents", "x"][..., 0].tolist() == [[1, 1], [1, 1], [0, 1], [0, 1]]
        assert rb.sample(5)["agents"].shape == (5, 2)


def test_query_gives_whole_runs_oldest_first():
    rb = buffer(*environments([1, 3], [4]).split(1, 1), size=7)
    rb.extend(episodes(1, first_id=3).set(IDS, torch.tensor([1])), source="other")
    assert [ts.toy.spell(found.data) for found in rb.query()] == ["b0 b1 b2", "c1 c2 c3", "d0"]
    assert len(rb.query(rl.traj.length == 3, trajectory_key=IDS)) == 2 and buffer().query() == []


@pytest.mark.parametrize(
    "options",
    [{"sample_unit": ts.NStep(2, 0.5)}, {"frames": ts.FrameStack(2)}, {"sampler": None}],
)
def test_an_ensemble_refuses_what_it_would_ignore(options):
    member = buffer(episodes(3, pixels=True), **{"sampler": rl.RandomSampler()} | options)
    ensemble = rl.ReplayBufferEnsemble(member, routing_dim=0)
    with pytest.raises(TypeError, match="ReplayBufferEnsemble"):
        ensemble.sample(2)
    with pytest.raises(TypeError, match="source"):
        ensemble.extend(episodes(1)[None], source=1)
    assert len(member[:2]) == len(member.sample(2)) == 2


def test_an_ensemble_knows_its_members_sources_and_later_units():
    member = buffer(sampler=ts.SliceSampler(slice_len=2))
    for source, data in enumerate([episodes(2), episodes(4, first_id=1)[2:]]):
        member.extend(data.set(IDS, torch.zeros(2, dtype=torch.long)), source=source)
    batch = rl.ReplayBufferEnsemble(member).sample(100)
    assert set(spelled(batch.reshape(-1, 2))) == {"a0 a1", "b2 b3"}

    ensemble = rl.ReplayBufferEnsemble(member := buffer(episodes(2), sampler=rl.RandomSampler()))
    assert ensemble.sample(3).shape == (1, 3)
    member.sample_unit = ts.NStep(2, 0.5)
    with pytest.raises(TypeError, match="ReplayBufferEnsemble"):
        ensemble.sample(3)


def test_a_method_that_is_only_copied_into_a_subclass_is_no_override():
    """Ray makes its actors' classes so."""
    kind = type("Actor", (ts.ReplayBuffer,), {"_extend": ts.ReplayBuffer._extend})
    assert not len(kind(storage=rl.LazyTensorStorage(9)))


def test_a_group_gains_a_key():
    one = {"x": torch.ones(2, 3)}
    more = one | {"y": torch.ones(2)}
    rb = buffer(episodes(1), agents(one, one), agents(more, more))
    assert rb["agents"].shape == (5, 2) and rb["agents", "y"].sum(1).tolist() == [0, 0, 0, 2, 2]


@pytest.mark.parametrize("data", [environments([4], [4]), episodes(4, 4)])
@pytest.mark.parametrize("shared", [False, True])
def test_update_if_present_takes_a_batch_of_windows(data, shared):
    writer, unit = rl.RoundRobinWriter(track_generations=True), sequence(3, episode_boundary="stop")
    data = data.clone().set("version", torch.zeros(data.shape, dtype=torch.long))
    rb = buffer(data, size=8, ndim=data.ndim, writer=writer, sample_unit=unit, shared=shared)
    batch = rb.sample(30)
    rb.extend(data[..., :1], source=1)
    handle = {"index": batch["index"], "generation": batch["index_generation"]}
    patch = batch.select("action").apply(lambda action: action + 10)
    result = rb.update_if_present(**handle, patch=patch)
    overwritten = (batch["step_count"][..., 0] == 0) & ((batch[IDS] == 0) | (data.ndim == 2))
    assert torch.equal(result.updated, ~overwritten)
    assert (rb["action"] >= 10).sum() == 8 - data.ndim
    rb.update_if_present(**handle, patch=patch, version_key="version", version=patch["action"])
    assert torch.equal(rb["version"], rb["action"])


def test_without_a_generator_torchrls_prioritized_sampler_follows_numpys_seed():
    rb = buffer(episodes(50), sampler=stock_prioritized(), sample_unit=sequence(2))

    def anchors(numpy_seed):
        torch.manual_seed(0), np.random.seed(numpy_seed)
        return rb.sample(20)["anchor_index"].tolist()

    assert anchors(1) == anchors(1) != anchors(2)
