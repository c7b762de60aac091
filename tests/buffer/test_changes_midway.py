"""Changes of sampler, unit, storage or records, under prefetched batches, epochs and views."""

from itertools import islice

import pytest
import torch
from torchrl import data as rl

import trajsampling as ts
from trajsampling.toy import episodes

from ..helpers import buffer, sequence, stock_prioritized

DATA = episodes(12).set("even", torch.arange(12) % 2 == 0)


def anchors(batches):
    return [slot for batch in batches for slot in batch["anchor_index"].unique().tolist()]


def checkpoint_with_prefetched_batches(**options):
    rb = buffer(DATA, prefetch=2, batch_size=3, **options)
    rb.sample()
    return rb, rb.state_dict()


@pytest.mark.parametrize(
    "saved, options, holds",
    [
        (
            {"sample_unit": ts.NStep(2, 1.0)},
            {"sample_unit": ts.NStep(2, 0.0)},
            lambda batch: torch.equal(batch["next", "reward"], batch["step_count"] + 1.0),
        ),
        ({}, {"where": "even"}, lambda batch: batch["even"].all()),
        ({}, {"keys": ["action"]}, lambda batch: "observation" not in batch),
        ({"stock": True}, {"sample_unit": sequence(2)}, lambda batch: batch.shape == (3, 2)),
    ],
)
def test_a_load_drops_batches_that_were_prefetched_under_other_settings(saved, options, holds):
    rb = buffer(prefetch=2, batch_size=3, **options)
    rb.load_state_dict(checkpoint_with_prefetched_batches(**saved)[1])
    assert all(holds(rb.sample()) for _ in range(4))


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize("length", [2, 3])
def test_an_epoch_with_prefetched_batches_resumes_under_any_unit(length, assigned):
    def options(length):
        unit = sequence(length)
        return {"sampler": ts.SamplerWithoutReplacement(shuffle=False), "sample_unit": unit}

    _saver, state = checkpoint_with_prefetched_batches(**options(2))
    rb = buffer(prefetch=2, batch_size=3, **options(length))
    rb.load_state_dict(state)
    if assigned:
        rb.sample_unit.learn_length = 4
    assert anchors(rb) == list(range(3, 12))


def test_equal_settings_keep_the_prefetched_batches_though_addresses_and_set_orders_differ():
    def options(keys):
        unit = sequence(2)
        plan = unit.plan
        unit.plan = lambda *arguments: plan(*arguments)  # Each one's text shows another address.
        return {"sample_unit": unit, "keys": keys}

    saver, state = checkpoint_with_prefetched_batches(**options({"observation", "even", "action"}))
    rb = buffer(prefetch=2, batch_size=3, **options(["action", "even", "observation"]))
    rb.load_state_dict(state)
    assert all(torch.equal(rb.sample()["index"], saver.sample()["index"]) for _ in range(2))


def test_batches_from_before_an_assignment_are_not_saved():
    saver, _ = checkpoint_with_prefetched_batches(sample_unit=ts.NStep(5, 1.0))
    saver.sample_unit.n = 1
    rb = buffer(prefetch=2, batch_size=3, sample_unit=ts.NStep(1, 1.0))
    rb.load_state_dict(saver.state_dict())
    assert rb.sample()["steps_to_next_obs"].unique().tolist() == [1]


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("kind", [ts.SamplerWithoutReplacement, rl.SamplerWithoutReplacement])
@pytest.mark.parametrize("change", ["unit", "writer", "sampler"])
def test_an_epoch_ends_whatever_its_loop_changes(change, kind, prefetch):
    rb = buffer(DATA, sampler=kind(), sample_unit=sequence(2), batch_size=2, prefetch=prefetch)
    batches = []
    for batch in islice(rb, 20):
        batches.append(batch)
        if len(batches) == 3 and change == "unit":
            rb.sample_unit = sequence(3)
        elif len(batches) == 3 and change == "writer":
            rb.set_writer(rl.TensorDictRoundRobinWriter())
        elif len(batches) == 3:
            rb.set_sampler(kind())
    if change == "sampler":  # The old sampler's epoch is over.
        assert len(batches) == 3 and sorted(anchors(rb)) == list(range(12))
    else:
        assert sorted(anchors(batches)) == list(range(12))


def test_a_views_priorities_are_kept_from_the_first_write_to_a_new_storage():
    rb = buffer()
    view = rb.view(sampler=ts.PrioritizedSampler(alpha=1.0), batch_size=200)
    rb.set_storage(rl.LazyTensorStorage(9))
    rb.extend(episodes(2).set("td_error", torch.tensor([1.0, 3.0])))
    assert view.sample()["anchor_probability"].unique().tolist() == pytest.approx([0.25, 0.75])


def test_a_view_that_cannot_read_a_new_storage_never_reads_the_old_one():
    rb = buffer(DATA)
    view = rb.view(where="even", batch_size=2)
    rb.set_storage(rl.TensorStorage(episodes(3)))
    for _ in range(2):
        with pytest.raises(KeyError, match="no 'even'"):
            view.sample()


def test_a_view_with_torchrls_sampler_follows_the_buffers_generator():
    def order():
        rb = buffer(DATA, generator=torch.Generator().manual_seed(0))
        return rb.view(sampler=rl.SamplerWithoutReplacement()).sample(12)["index"].tolist()

    assert order() == order() != list(range(12))


@pytest.mark.parametrize("change", ["empty", "set_storage"])
def test_torchrls_epoch_starts_again_on_other_records(change):
    rb = buffer(DATA, sampler=rl.SamplerWithoutReplacement(), batch_size=4)
    view = rb.view()
    rb.sample(), view.sample()
    rb.empty() if change == "empty" else rb.set_storage(rl.LazyTensorStorage(100))
    rb.extend(DATA)
    assert sorted(anchors(rb)) == sorted(anchors(view)) == list(range(12))


def test_torchrls_prioritized_sampler_draws_the_records_from_before_it_was_set():
    rb = buffer(DATA)
    rb.set_sampler(stock_prioritized())
    assert anchors([rb.sample(500)]) == list(range(12))


def test_torchrls_prioritized_sampler_can_be_loaded_twice(tmp_path):
    saver, rb = buffer(DATA, sampler=stock_prioritized()), buffer(sampler=stock_prioritized())
    saver.update_priority([5], [1e9]), saver.dumps(tmp_path)
    rb.loads(tmp_path), rb.loads(tmp_path)
    assert anchors([rb.sample(5)]) == [5]


@pytest.mark.parametrize("change", ["empty", "load"])
def test_another_buffer_on_the_storage_drops_its_prefetched_batches_too(change):
    rb, later = buffer(episodes(3)), episodes(3, first_id=1)
    other = ts.ReplayBuffer(storage=rb.storage, prefetch=2, batch_size=1)
    other.sample(), other.synchronize()
    if change == "empty":
        rb.empty(), rb.extend(later)
    else:
        rb.load_state_dict(buffer(later).state_dict())
    assert ts.toy.spell(other.sample())[0] == "b"


def test_a_view_follows_a_sampler_that_it_shares_with_its_buffer():
    rb = buffer(episodes(2), sampler=(sampler := ts.PrioritizedSampler(alpha=1, beta=0)))
    view = rb.view(sampler=sampler, batch_size=200)
    rb.update_priority([0, 1], [1.0, 4.0])
    sampler.beta = 1
    assert view.sample()["priority_weight"].unique().tolist() == pytest.approx([0.25, 1])


class Recent(ts.AnchorSampler):
    def __init__(self, among):
        self.among, self.draws = among, 0

    def draw(self, eligible, count, rng):
        self.draws += 1
        return eligible.newest(self.among)[rng.integers(self.among, size=count)]

    def get_state(self):
        return {"draws": self.draws}

    def reset(self):
        self.draws = 0


def test_a_load_restores_a_sampler_that_a_view_shares():
    rb = buffer(DATA, sampler=Recent(2), batch_size=1)
    view = rb.view(sampler=rb.sampler)
    view.sample(), rb.load_state_dict(rb.state_dict())
    assert rb.sampler.draws == 1


def test_an_argument_of_a_users_sampler_holds_at_once_and_its_state_drops_no_batch():
    rb = buffer(DATA, sampler=Recent(8), prefetch=2, batch_size=20)
    for _ in range(5):
        rb.sample(), rb.synchronize()
    assert rb.sampler.draws <= 5 + 2
    rb.sampler.among = 1
    assert anchors([rb.sample()]) == [11]


def test_offsets_that_are_edited_in_place_hold_at_once_with_prefetch():
    rb = buffer(DATA, sample_unit=ts.Offsets({"action": [0, 1]}), prefetch=2, batch_size=2)
    rb.sample(), rb.synchronize()
    rb.sample_unit.offsets["action"] = (0, 1, 2)
    assert rb.sample()["action"].shape[:2] == (2, 3)


class WrapsAUnit(ts.WindowUnit):
    def __init__(self, inner):
        self.inner = inner

    def eligible(self, steps):
        return self.inner.eligible(steps)


def test_a_unit_follows_assignments_to_a_unit_that_it_wraps():
    rb = buffer(DATA, sample_unit=WrapsAUnit(sequence(2, stride=6)))
    assert rb.eligible_anchors().tolist() == [0, 6]
    rb.sample_unit.inner.stride = 4
    assert rb.eligible_anchors().tolist() == [0, 4, 8]


def test_a_field_is_refused_once_its_unit_crosses_resets():
    class Own(ts.WindowUnit):
        pass

    rb = buffer(DATA, sample_unit=Own().with_fields(ts.ReturnToGo()), batch_size=1)
    rb.sample()
    rb.sample_unit.crosses_resets = True
    with pytest.raises(ValueError, match="cannot be exact"):
        rb.sample()


class WithOwnUnit(ts.AnchorSampler):
    def __init__(self, unit):
        self.unit = unit

    def own_unit(self, batch_size):
        return self.unit, batch_size


def test_the_fields_of_a_samplers_own_unit_are_heeded_by_write_back_and_mix():
    units = (sequence(2).with_fields(ts.NStep(3, gamma)) for gamma in (1.0, 0.5))
    first, second = (buffer(DATA, sampler=WithOwnUnit(unit)) for unit in units)
    with pytest.raises(ValueError, match="NStep has rebuilt"):
        first.write_back(first.sample(4), [("next", "reward")])
    with pytest.raises(ValueError, match="disagree"):
        ts.Mix([first, second], batch_size=4).sample()


def test_a_mix_follows_the_frames_of_a_member_that_has_no_rows():
    frames = ts.FrameStack(2)
    members = [buffer(episodes(5, pixels=True), frames=frames) for _ in range(2)]
    mix = ts.Mix(members, [1, 0], batch_size=2)
    mix.sample()
    frames.N = 3
    assert mix.sample()["pixels"].shape[:2] == (2, 3)


@pytest.mark.parametrize("option, holder", [("sampler", WithOwnUnit), ("sample_unit", WrapsAUnit)])
def test_an_assignment_to_a_unit_inside_another_part_drops_prefetched_batches(option, holder):
    inner = sequence(2)
    rb = buffer(DATA, prefetch=2, batch_size=40, **{option: holder(inner)})
    rb.sample(), rb.synchronize()
    inner.stride = 6
    assert anchors([rb.sample()]) == [0, 6]
