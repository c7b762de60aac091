"""A batch is judged by which buffer drew it, and how; not by the reader that it is given to."""

import copy
import multiprocessing
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torchrl import data as rl
from torchrl.envs import Compose, ObservationNorm

import trajsampling as ts
from trajsampling.toy import episodes

from ..helpers import buffer, saved, sequence, stock_prioritized

AT_START = sequence(3).with_fields(ts.AtStart("state"))
UNTOUCHED = [0, 1, 2, 3]


def records():
    return episodes(4).set("state", torch.arange(4.0))


def prioritized(**options):
    return buffer(records(), sampler=ts.PrioritizedSampler(alpha=1), **options)


def states(rb):
    return rb["state"].tolist()


def priorities(rb):
    return saved(rb)["priority"][:4].tolist()


def changes(rb, batch, reader=None):
    """Whether the batch's states and errors are taken. Both must be, or neither."""
    before, reader = (states(rb), priorities(rb)), rb if reader is None else reader
    batch["fresh"] = batch["td_error"] = torch.full(batch.shape, 1 + max(*before[0], *before[1]))
    reader.write_back(batch, {"state": "fresh"})
    reader.update_tensordict_priority(batch)
    assert (states(rb) == before[0]) == (priorities(rb) == before[1])
    return states(rb) != before[0]


def test_a_views_rebuilt_entry_is_refused_by_the_buffer():
    rb = buffer(records())
    batch = rb.view(sample_unit=AT_START).windows([1])
    with pytest.raises(ValueError, match="AtStart has rebuilt 'state'"):
        rb.write_back(batch, ["state"])
    assert states(rb) == UNTOUCHED


def test_the_buffers_plain_entry_is_taken_by_a_view_that_rebuilds_it():
    rb = buffer(records())
    batch = rb.windows([1]).set("state", torch.tensor([9.0]))
    rb.view(sample_unit=AT_START).write_back(batch, ["state"])
    assert states(rb) == [0, 9, 2, 3]


def assign_the_unit(rb, rebuilds):
    rb.sample_unit = AT_START if rebuilds else sequence(3)


def assign_the_fields_keys(rb, rebuilds):
    rb.sample_unit._fields[0].keys = ["state" if rebuilds else "action"]


def assign_the_transforms_keys(rb, rebuilds):
    norm = rb.transform[0][0]
    norm.in_keys = norm.out_keys = ["state" if rebuilds else "observation"]


@pytest.mark.parametrize(
    "assign", [assign_the_unit, assign_the_fields_keys, assign_the_transforms_keys]
)
def test_later_settings_do_not_count(assign):
    transform = Compose(Compose(ObservationNorm(1, 2, ["observation"])))
    unit = sequence(3).with_fields(ts.AtStart("action"))
    rb = buffer(records(), sample_unit=unit, transform=transform)
    plain = rb.windows([1])
    assign(rb, True)
    rebuilt = rb.windows([1])
    rb.write_back(plain.set("state", plain["state"] + 10), ["state"])
    assign(rb, False)
    for batch in (rebuilt, torch.cat([plain, rebuilt])):
        with pytest.raises(ValueError, match="has rebuilt 'state'"):
            rb.write_back(batch, ["state"])
    assert states(rb) == [0, 11, 12, 13]


def test_windows_need_their_mask_whichever_reader_takes_them():
    rb = buffer(records())
    batch = rb.view(sample_unit=sequence(3)).windows([3]).exclude("validity_mask")
    with pytest.raises(KeyError, match="padding would be written"):
        rb.write_back(batch, ["state"])


@pytest.mark.parametrize(
    "handle",
    [
        lambda batch: batch[0, 1:],
        lambda batch: batch.clone().transpose(0, 1),
        lambda batch: batch.to("cpu").reshape(-1),
        lambda batch: batch.select("index", "anchor_index", "index_generation", "validity_mask"),
        lambda batch: pickle.loads(pickle.dumps(batch)),
    ],
)
def test_only_the_buffer_that_drew_a_batch_takes_it(handle):
    rb, twin = (prioritized(sample_unit=sequence(3)) for _ in range(2))
    batch = handle(rb.windows([0, 1]))
    assert not changes(twin, batch) and not changes(twin, batch, twin.view())
    assert changes(rb, batch) and changes(rb, batch, rb.view())


def test_a_larger_buffers_batch_changes_nothing():
    large = buffer(episodes(50).set("state", torch.zeros(50)))
    assert not changes(prioritized(size=4), large.windows([0, 49]))


def test_of_rows_from_two_buffers_each_takes_its_own():
    first, second = prioritized(), prioritized()
    batch = torch.cat([first.windows([0, 1]), second.windows([1, 2])])
    batch["state"] = batch["td_error"] = torch.tensor([10.0, 11, 21, 22])
    for rb in (first, second):
        rb.write_back(batch, ["state"]), rb.update_tensordict_priority(batch)
    assert (states(first), priorities(first)) == ([10, 11, 2, 3], [10, 11, 1, 1])
    assert (states(second), priorities(second)) == ([0, 21, 22, 3], [1, 21, 22, 1])


def load_a_folder(rb, folder):
    rb.dumps(folder), rb.loads(folder)


def load_another_buffers_state(rb, folder):
    rb.load_state_dict(prioritized(prefetch=rb._prefetch_cap, batch_size=2).state_dict())


def load_through_another_buffer_on_the_storage(rb, folder):
    load_a_folder(ts.ReplayBuffer(storage=rb.storage), folder)


def empty_and_refill(rb, folder):
    rb.empty(), rb.extend(records())


def set_a_storage_like_it(rb, folder):
    rb.set_storage(buffer(records()).storage)


@pytest.mark.parametrize(
    "replace",
    [
        load_a_folder,
        load_another_buffers_state,
        load_through_another_buffer_on_the_storage,
        empty_and_refill,
        set_a_storage_like_it,
    ],
)
def test_a_batch_from_before_the_records_were_replaced_changes_nothing(replace, tmp_path):
    rb = prioritized(batch_size=2)
    view = rb.view()
    before = [rb.sample(), view.sample()]
    replace(rb, tmp_path)
    assert not any(changes(rb, batch, reader) for batch in before for reader in (rb, view))
    assert changes(rb, rb.sample()) and changes(rb, view.sample())


def test_a_refused_load_disowns_no_batch():
    rb = prioritized()
    batch = rb.sample(2)
    with pytest.raises(ValueError, match="unchanged"):
        rb.load_state_dict(prioritized(size=50).state_dict())
    assert changes(rb, batch)


@pytest.mark.parametrize("kind", [rl.LazyTensorStorage, rl.LazyMemmapStorage])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_a_copy_is_another_buffer(duplicate, kind):
    rb = ts.ReplayBuffer(storage=kind(4), sampler=ts.PrioritizedSampler(), batch_size=2)
    rb.extend(records())
    batch, twin = rb.sample(), duplicate(rb)
    assert not changes(twin, batch) and not changes(rb, twin.sample())
    assert changes(rb, batch) and changes(twin, twin.sample())


@pytest.mark.parametrize("how", ["loads", "load_state_dict", "pickle", "without stamps"])
def test_restored_prefetched_batches_are_the_restored_buffers(how, tmp_path):
    rb, resumed = (prioritized(sample_unit=AT_START, prefetch=2, batch_size=2) for _ in range(2))
    rb.sample()
    if how == "loads":
        rb.dumps(tmp_path), resumed.loads(tmp_path)
    elif how == "pickle":
        resumed = pickle.loads(pickle.dumps(rb))
    else:
        state = rb.state_dict()
        for result in state["_prefetch_state"]["queue"] if how == "without stamps" else ():
            for entries in result:
                entries["index_generation"] = torch.zeros(2, 3, dtype=torch.long)
        resumed.load_state_dict(state)
    batch, info = resumed.sample(return_info=True)
    assert torch.equal(batch["index"], rb.sample()["index"])
    assert torch.equal(batch["index_generation"], info["index_generation"])
    assert changes(resumed, batch) and not changes(rb, batch)
    with pytest.raises(ValueError, match="AtStart has rebuilt"):
        resumed.write_back(batch, ["state"])


def test_a_restored_batch_that_was_drawn_with_unknown_settings_is_refused():
    rb = buffer(records(), sample_unit=AT_START, prefetch=1, batch_size=2)
    resumed = buffer(sample_unit=sequence(3), prefetch=1, batch_size=2)
    rb.sample()
    state = rb.state_dict()
    del state["trajsampling"]["reading"]  # Otherwise the load would drop the batch.
    resumed.load_state_dict(state)
    with pytest.raises(ValueError, match="settings that the buffer has not had"):
        resumed.write_back(resumed.sample(), ["state"])
    assert states(resumed) == UNTOUCHED


@pytest.mark.linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_batches_come_back_before_and_after_a_load(method):
    rb = prioritized()
    view = rb.view(sampler=ts.RandomSampler(), sample_unit=AT_START, batch_size=2)
    options = {"collate_fn": rl.tensordict_collate, "multiprocessing_context": method}
    dataset = view.as_dataset(num_batches=1)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, **options)
    (first,) = loader
    with pytest.raises(ValueError, match="AtStart has rebuilt"):
        rb.write_back(first, ["state"])
    assert changes(rb, first)
    rb.load_state_dict(rb.state_dict())
    (second,) = loader
    assert not changes(rb, first) and changes(rb, second)


@pytest.mark.linux
def test_a_load_in_another_process_disowns_this_ones_batches(tmp_path):
    rb = prioritized(shared=True)
    batch = rb.sample(2)
    process = multiprocessing.get_context("fork").Process(target=load_a_folder, args=(rb, tmp_path))
    process.start(), process.join()
    assert process.exitcode == 0 and not changes(rb, batch) and changes(rb, rb.sample(2))


def test_errors_become_priorities_by_the_rule_of_the_sampler_that_drew_them():
    def update(reader, drawn):
        reader.update_tensordict_priority(drawn.set("td_error", torch.tensor([[2.0, 4, 9]])))
        found = priorities(rb)
        rb.view(sampler=ts.PrioritizedSampler()).update_priority(range(4), 1)
        return found

    rb = buffer(records(), sample_unit=sequence(3))
    each = rb.view(sampler=ts.PrioritizedSampler(per="transition"))
    mean = rb.view(sampler=ts.PrioritizedSampler(eta=0))
    assert update(mean, each.windows([0])) == update(rb, each.windows([0])) == [2, 4, 9, 1]
    batch = mean.windows([0])
    mean.sampler.eta = 1
    assert update(mean, batch) == update(each, batch) == [5, 1, 1, 1]
    assert update(mean, mean.windows([0])) == [9, 1, 1, 1]
    # A sampler without priorities has no rule, so the reader that takes the batch decides.
    assert update(each, rb.windows([0])) == [2, 4, 9, 1]
    assert update(rb, rb.windows([0])) == [1, 1, 1, 1]


@pytest.mark.parametrize("unit", [None, sequence(2)])
def test_torchrls_prioritized_sampler_takes_only_its_own_buffers_batches(unit):
    def takes(batch):
        rb.update_priority(torch.arange(4), torch.ones(4))
        rb.update_tensordict_priority(batch.set("td_error", torch.full(batch.shape, 1e9)))
        return rb.sample(50)["anchor_index"].unique().tolist() == [1]

    rb, twin = (
        buffer(records(), sampler=stock_prioritized(alpha=1.0), sample_unit=unit) for _ in range(2)
    )
    batch = rb.windows([1])
    rb.sample_unit = None
    assert takes(batch) and not takes(twin.windows([1]))
    rb.load_state_dict(rb.state_dict())
    assert not takes(batch)


def test_update_if_present_takes_only_this_buffers_batches():
    rb, twin = (
        buffer(records(), writer=rl.RoundRobinWriter(track_generations=True)) for _ in range(2)
    )
    batch = torch.cat([rb.windows([0]), twin.windows([1])])
    handle = {"index": batch["index"], "generation": batch["index_generation"]}
    rb.update_if_present(**handle, patch={"state": torch.full([2], 9.0)})
    assert states(rb) == [9, 1, 2, 3]


def test_a_slot_that_was_overwritten_millions_of_times_is_still_recognised():
    rb = prioritized(size=4)
    rb._records.index.state.labels["generation"] = 2**22 - 1
    before = rb.sample(2)
    rb.extend(records(), source=1)
    assert not changes(rb, before) and changes(rb, rb.sample(2))


def test_a_stamp_that_was_cast_or_made_up_is_refused():
    rb = prioritized()
    batch = rb.sample(2).set("td_error", torch.ones(2))
    batch["index_generation"] = batch["index_generation"].int()
    for call in (rb.update_tensordict_priority, lambda batch: rb.write_back(batch, ["state"])):
        with pytest.raises(TypeError, match="cast to torch.int32"):
            call(batch)
    with pytest.raises(KeyError, match="that it was sampled with"):
        rb.write_back(batch.set("index_generation", torch.zeros(2).long()), ["state"])
