import pickle
import warnings

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl import data as rl

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import IDS, buffer, sequence, spelled, stock_prioritized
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


def test_a_dropped_step_count_warns():
    mix = ts.Mix([*members(2), *members(2, sample_unit=ts.NStep(2, 0.9))], batch_size=2)
    with pytest.warns(UserWarning, match="steps_to_next_obs"):
        mix.sample()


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
