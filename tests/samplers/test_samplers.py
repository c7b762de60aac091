import pickle

import pytest
import torch
from torchrl import data as rl
from torchrl.data.replay_buffers.samplers import Sampler
from torchrl.data.replay_buffers.scheduler import LinearScheduler

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import IDS, assert_follows, buffer, saved, sequence, spelled, stock_prioritized
from ..world import same

DATA = episodes(6, 1, 4, 9, 3, finished=False)[2:]
UNITS = {  # and their eligible slots, worked out by hand
    ts.Transition(): range(21),
    sequence(3, burn_in=2): range(2, 21),
    sequence(3, episode_boundary="stop", stride=2): [0, 2, 4, 5, 7, 9, 11, 13, 15, 18],
    ts.NStep(3, 0.9): range(21),
    ts.Trajectory(layout="batch_time"): [4, 5, 9],
    ts.Goal(0.9): range(21),
}


def first(batch, key):
    return batch[key].reshape(len(batch), -1)[:, 0]


@pytest.mark.parametrize("unit", UNITS, ids=repr)
@pytest.mark.parametrize("sampler", [ts.RandomSampler, rl.RandomSampler])
def test_uniform_over_eligible_anchors(sampler, unit):
    rb = buffer(DATA, sampler=sampler(), sample_unit=unit)
    assert rb.eligible_anchors().tolist() == list(UNITS[unit])
    draws = [first(rb.sample(size), "anchor_index") for size in [3] * 300 + [50_000]]
    assert_follows(torch.cat(draws[:-1]), dict.fromkeys(UNITS[unit], 1))
    assert_follows(draws[-1], dict.fromkeys(UNITS[unit], 1))


@pytest.mark.parametrize("unit", UNITS, ids=repr)
@pytest.mark.parametrize(
    "sampler", [lambda: ts.PrioritizedSampler(alpha=0.7, beta=1), stock_prioritized]
)
@pytest.mark.parametrize("elsewhere", [1, 1e9])
def test_prioritized_law_and_unbiased_weights(sampler, unit, elsewhere):
    rb, anchors = buffer(DATA, sampler=sampler(), sample_unit=unit), list(UNITS[unit])
    priority = torch.tensor([slot + 1.0 if slot in anchors else elsewhere for slot in range(21)])
    rb.update_priority(torch.arange(21), priority)
    batch = rb.sample(20_000)
    drawn, weight = first(batch, "anchor_index"), first(batch, "priority_weight")
    assert_follows(drawn, {slot: (slot + 1) ** 0.7 for slot in anchors})
    assert (drawn * weight).sum() / weight.sum() == pytest.approx(
        sum(anchors) / len(anchors), abs=0.2
    )
    undone = weight * (drawn + 1) ** 0.7
    assert torch.allclose(undone, undone[0], rtol=1e-4)


@pytest.mark.parametrize("unit", UNITS, ids=repr)
@pytest.mark.parametrize("sampler", [ts.SamplerWithoutReplacement, rl.SamplerWithoutReplacement])
@pytest.mark.parametrize("prefetch", [None, 3])
def test_an_epoch_is_every_eligible_anchor_once(sampler, unit, prefetch):
    rb = buffer(DATA, sampler=sampler(), sample_unit=unit, batch_size=2, prefetch=prefetch)
    epochs = [torch.cat([first(batch, "anchor_index") for batch in rb]).tolist() for _ in range(6)]
    assert all(sorted(epoch) == list(UNITS[unit]) for epoch in epochs)
    assert len(set(map(tuple, epochs))) > 1


def test_rare_anchors_in_a_large_buffer_are_uniform():
    rb = buffer(episodes(*[2000] * 20), size=40_000, sample_unit=ts.Sequence(1, stride=1999))
    assert_follows(
        rb.sample(40_000)["index"], {2000 * e + s: 1 for e in range(20) for s in (0, 1999)}
    )


def test_writes_during_an_epoch():
    rb = buffer(
        episodes(6), size=6, sampler=ts.SamplerWithoutReplacement(shuffle=False), batch_size=2
    )
    epoch = iter(rb)
    assert spelled(next(epoch)) == ["a0 a1"]
    rb.extend(episodes(3, first_id=1))
    assert spelled(next(epoch)) == ["a3 a4"]
    rb.extend(episodes(3, first_id=2))
    assert list(epoch) == []
    assert [ts.toy.spell(batch) for batch in rb] == ["b0 b1", "b2 c0", "c1 c2"]


def test_drop_last():
    sampler = ts.SamplerWithoutReplacement(drop_last=True)
    rb = buffer(episodes(2), sampler=sampler, batch_size=3)
    assert not rb.can_sample()
    with pytest.raises(RuntimeError, match="drop_last"):
        rb.sample()
    rb.extend(episodes(5, first_id=1))
    assert [len(batch) for batch in rb] == [3, 3] and sampler.ran_out
    with pytest.raises(ValueError, match="its own"):
        buffer(sampler=sampler, batch_size=3)


def priorities(rb):
    """Read back through the public probabilities, as multiples of the smallest."""
    batch = rb.sample(5000).reshape(-1)
    found = dict(
        zip(batch["anchor_index"].tolist(), batch["priority_weight"].tolist(), strict=True)
    )
    return [round(1 / found[slot], 3) for slot in sorted(found)]


def prioritized(*writes, sample_unit=None, size=100, **options):
    sampler = ts.PrioritizedSampler(alpha=1, beta=1, **options)
    return buffer(*writes, sampler=sampler, sample_unit=sample_unit, size=size)


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
@pytest.mark.parametrize(
    ("per", "expected"),
    [("anchor", [1, 1, 4, 1, 1]), ("sequence", [1, 1, 7.5, 1, 1]), ("transition", [1, 1, 4, 8, 1])],
)
def test_which_priority_a_batch_sets(per, expected, layout):
    unit = ts.Sequence(2, burn_in=1, bootstrap=1, layout=layout)
    rb = prioritized(episodes(5), sample_unit=unit, per=per, eta=0.75)
    batch = rb.sample(200).reshape(200, 4)
    batch = batch[batch["anchor_index"][:, 0] == 2][:2]
    batch["td_error"] = torch.tensor([[torch.nan, -4, 8, 99], [99, 2, 2, 99]])[..., None]
    rb.update_tensordict_priority(batch.reshape(-1) if layout == "flat" else batch)
    assert priorities(rb) == expected


def test_new_records_stale_updates_and_repeated_slots():
    rb = prioritized(episodes(3), size=4)
    old = rb.sample(100)
    rb.update_priority([0, 1, 1], [1, 6, 2])
    rb.extend(episodes(1, first_id=1))
    rb.extend(episodes(1, first_id=2).set("td_error", torch.tensor([-3.0])))
    assert priorities(rb) == [3, 6, 1, 6]
    old = old[old["index"] < 2]
    rb.update_tensordict_priority(old.set("td_error", torch.full(old.shape, 9.0)))
    assert priorities(rb) == [3, 9, 1, 6]
    rb.extend(episodes(1, first_id=3).set("td_error", torch.tensor([4.0])), update_priority=False)
    assert priorities(rb) == [3, 9, 1, 6]  # Slot 1 got the highest so far, not 4.


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1.0])
def test_a_bad_priority_is_refused_whole(bad):
    rb = prioritized(episodes(2))
    with pytest.raises(ValueError, match="NaN, infinite"):
        rb.update_priority([0, 1], [5, bad])
    assert priorities(rb) == [1, 1]


def test_annealing_and_batch_normalization():
    rb = prioritized(episodes(3))
    rb.update_priority(torch.arange(3), torch.tensor([1, 4, 16]))
    LinearScheduler(rb, "beta", 0.5, 1).step()
    assert priorities(rb) == [1, 2, 4]
    rb.sampler.alpha = 2
    assert priorities(rb) == [1, 4, 16]
    rb = prioritized(episodes(3), normalize="batch")
    rb.update_priority(torch.arange(3), torch.tensor([1e-9, 4, 16]))
    assert priorities(rb) == [1, 4]


@pytest.mark.parametrize("ndim", [1, 2])
def test_torchrls_prioritized_sampler_learns_from_windows(ndim):
    sampler = stock_prioritized(alpha=1.0)
    rb = buffer(environments([2], [2]), ndim=ndim, sampler=sampler, sample_unit=sequence(2))
    batch = rb.sample(100)
    rb.update_tensordict_priority(batch.set("td_error", 1 + 3 * batch["observation"][..., 0]))
    batch = rb.sample(100)
    assert torch.allclose(batch["priority_weight"], 1 / (1 + 3 * batch["observation"][..., 0]))


STOCK = {
    "random": (rl.RandomSampler, 8),
    "epochs": (rl.SamplerWithoutReplacement, 8),
    "prioritized": (stock_prioritized, 8),
    "slices": (lambda: rl.SliceSampler(slice_len=3, traj_key=IDS, cache_values=True), 9),
    "prioritized slices": (
        lambda: stock_prioritized(rl.PrioritizedSliceSampler, slice_len=3, traj_key=IDS),
        9,
    ),
}


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("ndim", [1, 2])
def test_torchrls_samplers_behave_as_in_a_stock_buffer(name, ndim):
    make, batch_size = STOCK[name]
    ours, stock = (
        buffer(
            size=20,
            ndim=ndim,
            stock=stock,
            sampler=make(),
            generator=torch.Generator(),
            batch_size=batch_size,
        )
        for stock in (False, True)
    )
    data = environments([4, 5, 7], [10, 6])
    data["td_error"] = torch.rand(2, 16) + 0.5
    for part in data.split(4, 1):
        for rb in (ours, stock):
            rb.extend(part.clone() if ndim == 2 else part.reshape(-1).clone())
        one, other = ours.sample(), stock.sample()
        assert same(one.select(*other.keys(True, True)), other)
        for rb, batch in ((ours, one), (stock, other)):
            rb.update_tensordict_priority(batch.set("td_error", batch["observation"][:, 1] + 1))


def test_a_generator_isolates_the_draws():
    def draws(seed, generator):
        torch.manual_seed(seed)
        return buffer(DATA, sample_unit=ts.Goal(0.9), generator=generator).sample(30)

    assert same(draws(1, torch.Generator()), draws(2, torch.Generator()))
    assert same(draws(1, None), draws(1, None)) and not same(draws(1, None), draws(2, None))


def test_replacement_dispatch():
    sampler = ts.RandomSampler(replacement=False, drop_last=True, shuffle=False)
    assert (
        type(sampler) is ts.SamplerWithoutReplacement and sampler.drop_last and not sampler.shuffle
    )
    slices = ts.SliceSampler(slice_len=2, replacement=False, shuffle=False)
    assert type(slices) is ts.SliceSamplerWithoutReplacement and slices.slice_len == 2
    assert isinstance(slices, ts.SliceSampler) and isinstance(slices, ts.SamplerWithoutReplacement)
    assert type(ts.RandomSampler(replacement=True)) is ts.RandomSampler
    assert type(ts.SamplerWithoutReplacement(replacement=False)) is ts.SamplerWithoutReplacement
    for one in (
        sampler,
        slices,
        ts.RandomSampler(),
        ts.PrioritizedSampler(),
        ts.SliceSampler(slice_len=2),
    ):
        copy = pickle.loads(pickle.dumps(one))
        assert type(copy) is type(one) and repr(copy) == repr(one) and isinstance(copy, Sampler)
        assert len(buffer(DATA, sampler=copy, batch_size=4).sample()) == 4


def test_a_subclass_is_never_swapped():
    class Plain(ts.RandomSampler):
        pass

    class Own(ts.RandomSampler):
        def __init__(self, replacement):
            self.replacement = replacement

    assert type(Plain()) is Plain and Own(replacement=False).replacement is False
    for make in (
        Plain,
        ts.PrioritizedSampler,
        lambda **k: ts.GeometricTrajectoryWindowSampler(1, 1, 0.5, **k),
    ):
        with pytest.raises(TypeError, match="no variant with replacement=False"):
            make(replacement=False)


@pytest.mark.parametrize(
    "make, usage",
    [
        (lambda: ts.PrioritizedSampler(1000, 0.7, 0.5), "PrioritizedSampler(alpha=..., beta=..."),
        (lambda: ts.PrioritizedSampler(max_capacity=1000), "takes no capacity"),
        (lambda: ts.SamplerWithoutReplacement(True), "SamplerWithoutReplacement(drop_last=..."),
        (lambda: ts.SliceSampler(slice_len=4, cache_values=True), "'cache_values'. Call it as"),
        (lambda: ts.GeometricTrajectoryWindowSampler(1), "(history, max_future, continuation"),
    ],
)
def test_a_sampler_that_is_called_as_torchrls_is_says_how_to_call_it(make, usage):
    with pytest.raises(TypeError) as refusal:
        make()
    assert usage in str(refusal.value)


REARRANGED = {
    "as sampled": lambda batch: batch,
    "chunks of time": lambda batch: batch.reshape(4, 2),
    "chunks that are named time": lambda batch: batch.reshape(4, 2).refine_names(None, "time"),
    "three dimensions": lambda batch: batch.reshape(2, 2, 2),
    "one long row": lambda batch: batch.reshape(1, 8).refine_names(None, "time"),
    "transposed": lambda batch: batch.transpose(0, 1),
    "backwards": lambda batch: batch.reshape(8)[torch.arange(8).flip(0)],
}


@pytest.mark.parametrize("rearrange", REARRANGED.values(), ids=REARRANGED)
def test_a_window_s_priority_does_not_depend_on_the_batch_s_shape(rearrange):
    rb = buffer(episodes(9), sampler=ts.PrioritizedSampler(), sample_unit=sequence(4))
    batch = rb.windows([0, 4]).set("td_error", torch.tensor([[10.0, 0, 0, 0], [2, 2, 2, 2]]))
    rb.update_tensordict_priority(rearrange(batch))
    assert saved(rb)["priority"][:5].tolist() == pytest.approx([9.25, 1, 1, 1, 2])


class Around(ts.WindowUnit):
    history = 1

    def plan(self, anchors, rng):
        return anchors.window([-1, 0, 1])


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "per, expected", [("anchor", [2, 1, 4]), ("sequence", [2.5, 1, 4.5]), ("transition", [2, 5, 4])]
)
def test_errors_at_padding_count_for_nothing_without_a_learning_mask(per, expected, flat):
    rb = buffer(episodes(3), sampler=ts.PrioritizedSampler(per=per, eta=0), sample_unit=Around())
    batch = rb.windows([0, 2]).set("td_error", torch.tensor([[50, 2, 3], [5, 4, torch.nan]]))
    rb.update_tensordict_priority(batch.reshape(-1) if flat else batch)
    assert saved(rb)["priority"][:3].tolist() == pytest.approx(expected)
