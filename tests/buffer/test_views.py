"""Views, where and windows. The stateful test holds their batches to the oracle."""

import multiprocessing
import pickle
import warnings

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl import data as rl
from torchrl.envs import RenameTransform

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import IDS, assert_follows, buffer, sequence, spelled, stock_prioritized


def marked(data, chosen):
    return data.set("chosen", torch.as_tensor(chosen).reshape(data.shape))


def odd(data):
    return marked(data, data["step_count"] % 2 == 1)


def drawn(reader, count=500):
    return reader.sample(count)["anchor_index"].unique().tolist()


def test_what_is_left_out_is_the_buffers():
    options = {"sample_unit": sequence(2), "batch_size": 3, "where": "chosen"}
    rb = buffer(
        odd(episodes(6, pixels=True)),
        sampler=ts.SamplerWithoutReplacement(shuffle=False),
        frames=ts.FrameStack(2),
        transform=RenameTransform(["action"], ["move"]),
        **options,
    )
    (
        rb.sample(),
        (view := rb.view()).append_transform(lambda batch: batch.set("mine", batch["move"])),
    )
    batch = view.sample()
    assert spelled(batch) == ["a1 a2", "a3 a4", "a5 (a5)"] and batch["pixels"].shape[2] == 2
    assert "mine" in batch and "mine" not in rb.sample() and len(view) == len(rb)
    assert "action" in rb.view(transform=lambda batch: batch).sample()
    assert view.storage is rb.storage and view.sampler is not rb.sampler


def test_a_sampler_that_shapes_its_windows_is_not_joined_to_a_unit():
    rb = buffer(episodes(6), sampler=ts.SliceSampler(slice_len=3))
    assert rb.view(sample_unit=sequence(2)).sample(5).shape == (5, 2)
    rb = buffer(episodes(6), sample_unit=sequence(2))
    assert rb.view(sampler=ts.GeometricTrajectoryWindowSampler(1, 2, 0.5)).sample(5).shape == (5, 4)


def test_no_write_hears_of_a_view(monkeypatch):
    rb = buffer(episodes(3))
    view = rb.view(sample_unit=sequence(2))
    monkeypatch.setattr(type(view), "__getattribute__", None)
    rb.extend(episodes(3, first_id=1))
    monkeypatch.undo()
    assert drawn(view) == [*range(6)]


def test_priorities_are_shared_and_saved_whoever_has_them(tmp_path):
    rb = buffer(episodes(3))
    first, second = (rb.view(sampler=ts.PrioritizedSampler(alpha=1)) for _ in range(2))
    second.sample(1)
    first.update_tensordict_priority(first.windows([1]).set("td_error", torch.tensor([6.0])))
    rb.extend(episodes(1, first_id=1))
    rb.dumps(tmp_path)
    (resumed := buffer()).loads(tmp_path)
    for view in (second, resumed.view(sampler=ts.PrioritizedSampler(alpha=1))):
        assert_follows(view.sample(3000)["index"], {0: 1, 1: 6, 2: 1, 3: 6})


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("kind", [rl.LazyTensorStorage, rl.LazyMemmapStorage])
@pytest.mark.parametrize("change", ["loads", "empty", "set_storage", "pickle"])
def test_a_view_stays_valid_and_starts_a_new_epoch(change, kind, ndim, tmp_path):
    rb, other = (ts.ReplayBuffer(storage=kind(20, ndim=ndim)) for _ in range(2))
    view = rb.view(sampler=ts.SamplerWithoutReplacement(), batch_size=1, where="chosen")
    rb.extend(odd(environments([6], [6])))
    other.extend(data := odd(environments([2, 2], [4])))
    view.sample()
    if change == "loads":
        other.dumps(tmp_path), rb.loads(tmp_path)
    elif change == "set_storage":
        rb.set_storage(other.storage)
    else:
        if change == "pickle":
            rb.mine = view
            view = (rb := pickle.loads(pickle.dumps(rb))).mine
            assert len(list(view)) == 5
        rb.empty(), rb.extend(data)
    assert sorted(ts.toy.spell(batch) for batch in view) == ["a1", "b1", "c1", "c3"]
    assert len(view) == 8


@pytest.mark.parametrize("unpickled", [False, True])
def test_a_views_epoch_can_be_restored_after_its_buffer_is_loaded(unpickled):
    rb = buffer(episodes(6))
    view = rb.view(sampler=ts.SamplerWithoutReplacement(shuffle=False), batch_size=2)
    view.sample()
    records, epoch = rb.state_dict(), view.sampler.state_dict()
    view.sample()
    if unpickled:
        rb, view = pickle.loads(pickle.dumps((rb, view)))
    sampler = view.sampler
    rb.load_state_dict(records), sampler.load_state_dict(epoch)
    assert [ts.toy.spell(batch) for batch in view] == ["a2 a3", "a4 a5"]


def test_a_view_draws_from_the_buffers_generator_and_leaves_its_checkpointer():
    rb = buffer(episodes(50), generator=torch.Generator().manual_seed(1))
    checkpointer, view, state = rb.storage.checkpointer, rb.view(), torch.get_rng_state()
    first = view.sample(9)["index"]
    rb.set_rng(torch.Generator().manual_seed(1))
    assert torch.equal(view.sample(9)["index"], first) and rb.storage.checkpointer is checkpointer
    assert torch.equal(torch.get_rng_state(), state)


def edit_elsewhere(rb, view):
    rb.extend(marked(episodes(2, first_id=1), [True, False]))
    view.write_back(view.windows([1]).set("chosen", torch.tensor([False])), ["chosen"])


def test_a_view_sees_other_processes_writes_and_edits():
    rb = buffer(odd(episodes(4)), shared=True)
    view = rb.view(sampler=ts.PrioritizedSampler(), where="chosen")
    assert drawn(view) == [1, 3]
    process = multiprocessing.get_context("spawn").Process(target=edit_elsewhere, args=(rb, view))
    process.start(), process.join()
    assert process.exitcode == 0 and drawn(view) == [3, 4]


@pytest.mark.linux
def test_priorities_that_come_after_other_processes_are_refused():
    rb = buffer(episodes(4), shared=True)
    process = multiprocessing.get_context("fork").Process(target=len, args=(rb,))
    process.start(), process.join()
    with pytest.raises(RuntimeError, match="before starting other processes"):
        rb.view(sampler=ts.PrioritizedSampler())
    ranked = buffer(episodes(2))
    ranked.view(sampler=ts.PrioritizedSampler())
    with pytest.raises(RuntimeError, match="before starting other processes"):
        rb.load_state_dict(ranked.state_dict())
    assert len(rb.eligible_anchors()) == 4


@pytest.mark.linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_of_a_data_loader_draw_different_batches_from_a_view(method):
    rb = buffer(odd(episodes(90)), generator=torch.Generator().manual_seed(0), batch_size=20)
    dataset = rb.view(where="chosen").as_dataset(num_batches=2)
    options = {"collate_fn": rl.tensordict_collate, "multiprocessing_context": method}
    first, second = (b["index"] for b in DataLoader(dataset, None, num_workers=2, **options))
    assert (first % 2).all() and (second % 2).all() and not torch.equal(first, second)


SAMPLERS = {
    "uniform": ts.RandomSampler,
    "prioritized": ts.PrioritizedSampler,
    "TorchRL's": rl.RandomSampler,
    "slices": lambda: ts.SliceSampler(slice_len=1),
    "geometric": lambda: ts.GeometricTrajectoryWindowSampler(0, 1, 0.5),
}
ONLY_2 = torch.arange(4) == 2
EDITS = {
    "set_": lambda rb: rb.set_("chosen", ONLY_2),
    "update_": lambda rb: rb.update_({"chosen": ONLY_2}),
    "set_at_": lambda rb: rb.set_at_("chosen", ONLY_2[1:], slice(1, 4)),
    "set_at_, a mask": lambda rb: rb.set_at_("chosen", ONLY_2, torch.ones(4, dtype=bool)),
    "in place": lambda rb: rb["chosen"].copy_(ONLY_2),
    "a column": lambda rb: rb.__setitem__("chosen", ONLY_2),
    "part of records": lambda rb: rb.__setitem__(slice(4), TensorDict({"chosen": ONLY_2}, [4])),
    "records": lambda rb: rb.__setitem__(slice(4), marked(episodes(4), ONLY_2)),
    "the storage": lambda rb: rb.storage.set(slice(4), rb[:].set("chosen", ONLY_2)),
    "update_if_present": lambda rb: rb.update_if_present(
        index=torch.arange(4), generation=torch.zeros(4).long(), patch={"chosen": ONLY_2}
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_where_follows_every_edit(sampler, edit):
    writer = rl.TensorDictRoundRobinWriter(track_generations=True)
    rb = buffer(
        odd(episodes(4)), size=4, sampler=SAMPLERS[sampler](), where="chosen", writer=writer
    )
    assert {slot for _ in range(20) for slot in drawn(rb, 20)} == {1, 3}
    EDITS[edit](rb)
    assert drawn(rb) == rb.eligible_anchors().tolist() == [2]


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("kind", [rl.LazyTensorStorage, rl.LazyMemmapStorage])
def test_where_agrees_with_a_column_that_is_edited_in_place(kind, ndim):
    rb = ts.ReplayBuffer(storage=kind(8, ndim=ndim), where="chosen")
    rb.extend(odd(environments([4], [4])))
    assert len(rb.eligible_anchors()) == 4
    rb["chosen"][..., :2] = False
    assert len(rb.eligible_anchors()) == rb["chosen"].sum() < 4


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_where_takes_any_flag_and_narrows_random_goals(dtype):
    data = episodes(4)
    data["split", "train"] = (data["step_count"] % 2).to(dtype)
    batch = buffer(data, where=("split", "train"), sample_unit=ts.Goal(p_random=1)).sample(99)
    assert batch["index"].unique().tolist() == [1, 3]
    assert batch["goal", "observation"][:, 1].unique().tolist() == [1, 3]


def test_slices_under_where_draw_a_run_and_then_a_window():
    data = marked(episodes(3, 5, 3), [0, 1, 1] + [1, 0, 1, 1, 0] + [0, 0, 1])
    batch = buffer(data, sampler=ts.SliceSampler(slice_len=2), where="chosen").sample(6000)
    assert_follows(batch["index"][::2], {1: 3, 3: 1, 5: 1, 6: 1})


def test_the_geometric_law_under_where():
    sampler = ts.GeometricTrajectoryWindowSampler(0, 9, 0.8)
    data = marked(episodes(5, *[1] * 30), [0, 1, 0, 1, 1] + [1] * 30)
    rb = buffer(data, sampler=sampler, where="chosen")
    firsts = torch.cat([rb.sample(2)[:, 0] for _ in range(1500)])
    offset, anchor = firsts["future_offset"], firsts["index"]
    assert_follows(offset[::2], {k: 0.8**k for k in range(4)})
    assert_follows(anchor[offset == 1], {1: 1, 3: 1})
    assert (anchor[offset > 1] == 1).all()


@pytest.mark.parametrize("ndim", [1, 2])
def test_windows_come_in_order_and_move_no_epoch(ndim):
    options = {"sampler": ts.SamplerWithoutReplacement(), "batch_size": 4, "ndim": ndim}
    rb = buffer(environments([3], [3]), sample_unit=sequence(2), **options)
    rb.append_transform(RenameTransform(["action"], ["move"]))
    batch = rb.sample()
    again = rb.windows(batch["anchor_index"][:, 0])
    assert (again == batch).all() and "move" in again and len(rb.sample()) == 2
    assert (rb.windows(batch["anchor_index"][1, 0]) == batch[1:2]).all()


@pytest.mark.parametrize("unit", [sequence(2), ts.NStep(2, 0.5), ts.ReturnToGo()])
def test_windows_do_not_change_what_a_seeded_run_samples(unit):
    rb, state = buffer(episodes(9), sample_unit=unit), torch.get_rng_state()
    for _ in range(4):  # The later calls take the fused way.
        rb.windows([0, 3])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_goals_of_windows_follow_the_seed():
    rb = buffer(episodes(50), sample_unit=ts.Goal())

    def offsets(seed):
        torch.manual_seed(seed)
        return rb.windows([0] * 20)["goal_offset"].tolist()

    assert offsets(1) == offsets(1) == offsets(1) != offsets(2)


def test_audit_reads_a_view():
    view = buffer(odd(episodes(4, 4))).view(where="chosen", batch_size=100)
    assert ts.audit(view).never_drawn == (0, 2)


def geometric(**options):
    return ts.GeometricTrajectoryWindowSampler(1, 1, 0.5, **options)


def two_views_of_one_epoch(rb):
    sampler = ts.SamplerWithoutReplacement()
    rb.view(sampler=sampler), rb.view(sampler=sampler)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rb: rb.view(where="absent"), "no 'absent'. Set where to one of"),
        (lambda rb: rb.view(where=torch.ones(4)), "where must be a string"),
        (lambda rb: rb.view(where="step_count").sample(1), "is a flag"),
        (lambda rb: rb.view(where="observation").sample(1), "one value per record"),
        (lambda rb: rb.view(where=("next", "truncated")).sample(1), "'truncated'. is true"),
        (lambda rb: rb.view(where="chosen", sampler=geometric(compile=True)).sample(1), "compile"),
        (lambda rb: setattr(rb, "where", "chosen"), "where is fixed"),
        (lambda rb: rb.view(sampler=rl.SliceSampler(slice_len=2)), "must hear of every write"),
        (lambda rb: rb.view(sampler=stock_prioritized()), "keep their priorities"),
        (lambda rb: rb.view(sampler=geometric(), sample_unit=ts.Transition()), "own windows"),
        (two_views_of_one_epoch, "another buffer's epoch"),
        (lambda rb: rb.view().extend(episodes(1)), r"Call extend\(\) on the buffer"),
        (lambda rb: rb.view().dumps("unused"), r"Call dumps\(\) on the buffer"),
        (lambda rb: rb.view().share(), r"Call share\(\) on the buffer"),
        (lambda rb: buffer(where="x", sampler=rl.SliceSampler(slice_len=2)), "frames or where"),
        (lambda rb: rb.view(where="chosen").windows([1, 2]), "1 of these.*first at index 2"),
        (lambda rb: rb.windows([4]), "outside the 4 stored"),
        (lambda rb: rb.windows([-1]), "outside the 4 stored"),
        (lambda rb: rb.windows([0.5]), "must hold integers"),
        (lambda rb: rb.windows([]), "at least one"),
        (lambda rb: rb.windows([[0, 1]]), "one index for each window"),
        (lambda rb: rb.view(sampler=geometric()).windows([0]), "cannot be chosen"),
        (lambda rb: buffer().windows([0]), "is empty"),
    ],
)
def test_refusals(call, message):
    rb = buffer(odd(episodes(4)))
    with pytest.raises(Exception, match=message):
        call(rb)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rb.extend(odd(episodes(1, first_id=1)))
    assert rb.sample(99)[IDS].unique().tolist() == [0, 1] and not rb._records.siblings()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_where_follows_an_edit_in_place_of_a_column_that_numpy_cannot_view(dtype):
    rb = buffer(episodes(3).set("chosen", torch.ones(3, dtype=dtype)), where="chosen")
    rb.sample(1)
    rb["chosen"][0] = 0
    assert rb.eligible_anchors().tolist() == [1, 2]
