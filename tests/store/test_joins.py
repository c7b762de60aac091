"""Labels claim, and the data decides: literal cases, and real collectors."""

import pickle
import shutil
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.envs import CatFrames, GymEnv, InitTracker, SerialEnv, StepCounter

import trajsampling as ts
from trajsampling.store import fingerprints
from trajsampling.toy import environments, episodes

from ..helpers import IDS, broken, buffer, cartpoles, collect, runs, saved, sequence, spelled
from ..world import same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:trajsampling")
COUNTS = "step_count", ("next", "step_count")
NEXT = "next", "observation"
PAST = sequence(1, burn_in=1)
TRACKERS = {"plain": [], "InitTracker": [InitTracker], "StepCounter": [StepCounter]}
trackers = pytest.mark.parametrize("transforms", TRACKERS.values(), ids=TRACKERS)


def as_id_0(length, name, *, finished=False, counted=False):
    """The toy episode with this letter's number, as a new collector would label it."""
    data = episodes(length, first_id=name, finished=finished, pixels=True)
    return data.set(IDS, torch.zeros(length, dtype=torch.long)).exclude(*COUNTS * (not counted))


def noisy(data):
    shape = data["observation"].shape
    return data.clone().update({"observation": torch.randn(shape), NEXT: torch.randn(shape)})


def every_window(rb, unit=PAST):
    view = rb.view(sample_unit=unit, sampler=ts.RandomSampler())
    return view.windows(view.eligible_anchors())


def lengths(rb):
    batch = every_window(rb, ts.Trajectory(partial=True, layout="batch_time"))
    return sorted(batch["validity_mask"].sum(1).tolist())


def collected(seed, transforms=(), envs=2, frames=20, batches=10, **options):
    env = cartpoles(envs, *(make() for make in transforms))
    env.set_seed(seed)
    return collect(env, frames, batches, **options)


def true_lengths(*streams):
    ids = [torch.cat(batches, -1)[IDS] for batches in streams]
    return sorted(n for one in ids for n in one.unique(return_counts=True)[1].tolist())


def reloaded(rb, folder, **options):
    rb.dumps(folder)
    other = buffer(size=rb.storage.max_size, ndim=rb.storage.ndim, **options)
    other.loads(folder)
    return other


# A restart


def by_extend(writes, **options):
    return buffer(*writes, **options)


def by_add(writes, **options):
    rb = buffer(**options)
    for record in torch.cat(writes):
        rb.add(record)
    return rb


def as_filled(writes, **options):
    return ts.ReplayBuffer(storage=rl.TensorStorage(torch.cat(writes)), **options)


def from_stock(writes, **options):
    rb = buffer(**options)
    rb.load_state_dict(buffer(*writes, stock=True).state_dict())
    return rb


def beside_stock(writes, **options):
    stock = buffer(stock=True)
    rb = ts.ReplayBuffer(storage=stock.storage, **options)
    for data in writes:
        stock.extend(data), rb.can_sample(1)
    return rb


def by_assignment(writes, **options):
    data = torch.cat(writes)
    rb = buffer(as_id_0(len(data), 9).select(*data.keys(True, True)), **options)
    rb[:] = data
    return rb


def after_trusting(writes, **options):
    rb = buffer(**options)
    rb.load_state_dict(buffer(*writes, join_keys=(), **options).state_dict())
    return rb


def when_shared(writes, **options):
    return buffer(*writes, shared=True, **options)


WAYS_IN = [by_extend, by_add, as_filled, from_stock, beside_stock]
WAYS_IN += [by_assignment, after_trusting, when_shared]


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize("first", [1, 2, 30])
def test_a_restart_is_a_break_whichever_way_it_comes_in(way, first):
    rb = way([as_id_0(first, 0), as_id_0(2, 1)])
    assert len(rb) == first + 2 and lengths(rb) == sorted([first, 2])
    assert spelled(every_window(rb))[first:] == ["b0 b1"]  # b0 may have a past that was lost.
    assert ts.audit(rb, batch_size=9).breaks == 1


def test_join_keys_can_trust_the_labels_or_name_the_entries():
    writes = as_id_0(2, 0), as_id_0(2, 1)
    assert runs(buffer(*writes, join_keys=())) == ["a0 a1 b0 b1"]
    for data in writes:
        data["flat"] = data["next", "flat"] = torch.zeros(2)
    assert runs(buffer(*writes, join_keys=["flat"])) == ["a0 a1 b0 b1"]
    assert runs(buffer(*writes, join_keys=["flat", "pixels"])) == ["a0 a1", "b0 b1"]
    with pytest.raises(KeyError, match="no tensor 'action'.*join_keys among.*'pixels'"):
        buffer(*writes, join_keys=["action"])
    with pytest.raises(KeyError, match="no tensor 'action'"):
        buffer(join_keys=["action"]).load_state_dict(buffer(*writes).state_dict())
    with pytest.raises(TypeError, match="join_keys must be a list"):
        buffer(join_keys="observation")
    with pytest.raises(AttributeError, match="join_keys is fixed"):
        buffer().join_keys = ()


def test_a_named_key_that_does_not_chain_is_not_ignored():
    rb = buffer(noisy(episodes(20)), join_keys=["observation"], sample_unit=sequence(2))
    with pytest.raises(RuntimeError, match=r"join_keys=\(\)"):
        rb.sample(1)


def only_under(key, convert, data):
    """The toy observation under another key and in another form, and no other observation."""
    out = data.exclude("observation", NEXT, "pixels", ("next", "pixels"))
    return out.update({key: convert(data["observation"]), ("next", key): convert(data[NEXT])})


FORMS = {
    "image": lambda x: x.to(torch.uint8)[:, :, None, None].expand(-1, 2, 9, 9),
    "aligned image": lambda x: x.to(torch.uint8)[:, :, None, None].expand(-1, 2, 8, 8),
    "scalar": lambda x: (100 * x[:, 0] + x[:, 1]).long(),
    "flags": lambda x: torch.nn.functional.one_hot(x.long(), 4).bool(),
    "double": lambda x: x.double(),
    "half": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "complex": lambda x: torch.complex(x[:, 0], x[:, 1]),
    "nan": lambda x: torch.cat([x, x * torch.nan], 1),
}


@pytest.mark.parametrize("key", ["observation", "image", ("robot", "arm", "angles")])
@pytest.mark.parametrize("convert", FORMS.values(), ids=FORMS)
def test_any_observation_can_show_it(key, convert):
    a, b = (only_under(key, convert, as_id_0(3, name)) for name in (0, 1))
    assert lengths(buffer(a[:2], a[2:], b[:2])) == [2, 3]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fingerprints_are_equal_where_values_are(dtype):
    root = np.array([[0.0, np.nan], [1, 2], [1, 2], [1, 2], [np.inf, 0], [0, 1]], dtype)
    following = np.array([[-0.0, -np.nan], [1, 2], [-1, -2], [2, 1], [np.nan, 0], [0, 2]], dtype)
    for other in (following, following.astype(np.float64)):
        starts, ends = fingerprints.of_entries({"x": root, ("next", "x"): other}, ["x"])
        assert (starts == ends).tolist() == [True, True, False, False, False, False]


def test_keys_are_judged_one_by_one():
    a, b = as_id_0(12, 0), as_id_0(12, 0)
    for number, data in enumerate((a, b)):
        data["belief"], data["next", "belief"] = torch.randn(2, 12)  # A policy overwrites it.
        data["task"] = data["next", "task"] = torch.full((12,), number)
        data["success"], data["next", "success"] = torch.zeros(12), (torch.arange(12) == 5).float()
    assert lengths(buffer(*a.split(3))) == [12]
    assert lengths(buffer(a[:9], b[9:])) == [3, 9]  # Only the task differs.


def test_refreshed_states_make_no_break():
    data = as_id_0(40, 0, counted=True)
    data["recurrent_state"], data["next", "recurrent_state"] = data["observation"], data[NEXT]
    rb = buffer(data[:10], data[20:30], sample_unit=sequence(3))
    batch = rb.windows([0, 7, 10, 17])
    batch["recurrent_state"] = batch["next", "recurrent_state"] = torch.randn(4, 3, 2)
    rb.write_back(batch, ["recurrent_state", ("next", "recurrent_state")])
    rb.extend(data[10:20]), rb.extend(data[30:])
    assert lengths(rb) == [40]


def test_data_that_stops_chaining_goes_by_its_labels_and_keeps_its_breaks():
    b = as_id_0(60, 1).exclude("pixels", ("next", "pixels"))
    a = as_id_0(20, 0).select(*b.keys(True, True))
    rb = buffer(a, b[:20], noisy(b[20:40]), noisy(b[40:]), size=200)
    assert lengths(rb) == [20, 60]
    rb.extend(a.set(IDS, a[IDS] + 1)), rb.extend(b[:20].set(IDS, a[IDS]))
    assert lengths(rb) == [20, 20, 20, 60]


def test_single_steps_that_stop_chaining_soon_go_by_their_labels():
    data = episodes(600).exclude(*COUNTS)
    rb = by_add([data[:300], noisy(data[300:])], size=600)
    *singles, after, before = lengths(rb)
    assert before == 300 and set(singles) == {1} and len(singles) <= 250 and after >= 50


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("keys", [{}, {"traj_key": None}])
def test_returns_are_right_after_a_load_and_a_new_collector(ndim, keys, tmp_path):
    def pendulums(seed, frames):
        env = SerialEnv(2, partial(GymEnv, "Pendulum-v1"))
        env.set_seed(seed)
        return collect(env, 100, frames // 100)

    options = {"sample_unit": ts.ReturnToGo(), **keys}
    first, second = pendulums(0, 700), pendulums(1, 900)
    rb = reloaded(buffer(*first, size=2000, ndim=ndim, **options), tmp_path, **options)
    for data in second:
        rb.extend(data)
    exact = {}
    for run in (first, second):
        for row in torch.cat(run, -1):
            for episode in row.split(200):
                returns = episode["next", "reward"].flip(0).cumsum(0).flip(0).flatten().tolist()
                if len(episode) == 200:
                    exact |= zip(map(tuple, episode["observation"].tolist()), returns, strict=True)
    batch = rb.windows(rb.eligible_anchors())
    assert len(batch) == len(exact) == 1200
    expected = [exact[tuple(seen)] for seen in batch["observation"].tolist()]
    assert batch["return_to_go"].flatten().tolist() == pytest.approx(expected, rel=1e-4)


@trackers
@pytest.mark.parametrize("keys", [{}, {"traj_key": None}])
@pytest.mark.parametrize("frames, ndim, count", [(20, 1, 3), (20, 2, 3), (2, 1, 2)])
def test_collectors_with_the_same_ids_each_go_on_with_their_own(
    transforms, keys, frames, ndim, count
):
    streams = [collected(seed, transforms, 2, frames, 200 // frames) for seed in range(count)]
    turns = [data for turn in zip(*streams, strict=True) for data in turn]
    rb = buffer(*turns[: len(turns) // 2], size=600, ndim=ndim, **keys)
    rb = pickle.loads(pickle.dumps(rb))
    for data in turns[len(turns) // 2 :]:
        rb.extend(data)
    assert lengths(rb) == true_lengths(*streams)
    assert not broken(every_window(rb, sequence(8))).any()


def test_writers_whose_data_is_the_same_are_all_kept():
    data = episodes(4)
    assert runs(buffer(*[data[:2]] * 3, *[data[2:]] * 3)) == ["a0 a1 a2 a3"] * 3
    with pytest.raises(ValueError, match="stored twice"):
        buffer(*[data[:2]] * 2, *[data[2:]] * 3)


def test_a_writer_goes_on_after_all_its_records_were_evicted():
    a, b = as_id_0(4, 0, counted=True), as_id_0(4, 1, counted=True)
    assert runs(buffer(a[:2], b, a[2:], size=4)) == ["a2 a3", "b2 b3"]


@pytest.mark.parametrize("keys", [{}, {"traj_key": None}])
def test_a_dropped_write_is_a_break_and_the_next_step_has_no_past(keys):
    data = as_id_0(12, 0)
    rb = buffer(data[:4], data[8:], **keys)
    assert runs(rb) == ["a0 a1 a2 a3", "a8 a9 a10 a11"]
    assert spelled(every_window(rb))[4:] == ["a8 a9", "a9 a10", "a10 a11"]


def test_the_end_before_a_record_shows_a_step_zero():
    new = episodes(1, 2, first_id=1).exclude(*COUNTS).set(IDS, torch.tensor([7, 0, 0]))
    old = episodes(3, finished=False).exclude(*COUNTS)
    for writes in ([old, new], [old, new[:1], new[1:]]):
        assert spelled(every_window(buffer(*writes)))[3:] == ["(b0) b0", "(c0) c0", "c0 c1"]


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [1, 0, 3, 2], [0, 3, 2, 1], [2, 0, 3, 1]])
@pytest.mark.parametrize("frames", [None, True, False])
def test_steps_that_come_late_are_compared_too(order, frames):
    data = torch.cat([as_id_0(4, 0, counted=True), as_id_0(8, 1, counted=True)[4:]])
    data["pixels"], data["next", "pixels"] = episodes(8, pixels=True)["pixels"], data["pixels"] * 0
    data["next", "pixels"] += data["pixels"] + 1  # The frames do not show the break.
    options = {} if frames is None else {"frames": ts.FrameStack(1, store_next=frames)}
    rb = buffer(*(data[2 * part : 2 * part + 2] for part in order), **options)
    assert runs(rb) == ["a0 a1 a2 a3", "b4 b5 b6 b7"]
    batch = every_window(rb, ts.Transition())
    assert torch.equal(batch["next", "pixels"], batch["pixels"] + 1)


def test_an_assigned_record_with_the_same_labels_is_compared():
    rb = buffer(as_id_0(5, 0, counted=True))
    rb[2] = as_id_0(5, 1, counted=True)[2]
    assert runs(rb) == ["a0 a1", "a3 a4", "b2"]
    rb[4] = as_id_0(6, 2, counted=True)[4]
    rb.extend(as_id_0(6, 2, counted=True)[5:])
    assert runs(rb) == ["a0 a1", "a3", "b2", "c4 c5"]


@pytest.mark.parametrize("store_next", [True, False])
@pytest.mark.parametrize("dropped", [False, True])
def test_no_frame_stack_spans_a_break(store_next, dropped):
    stack = CatFrames(3, dim=-1, in_keys=["observation"])
    streams = [collected(seed, [stack.clone] + [InitTracker] * dropped) for seed in (0, 1)]
    writes = [data for turn in zip(*streams, strict=True) for data in turn]
    del writes[5 : 5 + dropped]
    rb = buffer(*writes, size=400, frames=ts.FrameStack.like(stack, store_next=store_next))
    batch, shown = every_window(rb, ts.Transition()), torch.cat([w.reshape(-1) for w in writes])
    assert len(batch) > 350
    for key in ("observation", NEXT):
        assert torch.equal(batch[key], shown[key][batch["index"]])


SAMPLERS = {
    "prioritized": lambda: {"sampler": ts.PrioritizedSampler(), "sample_unit": sequence(4)},
    "epochs": lambda: {"sampler": ts.SamplerWithoutReplacement(), "sample_unit": sequence(4)},
    "TorchRL's": lambda: {"sampler": rl.RandomSampler(), "sample_unit": sequence(4)},
    "slices": lambda: {"sampler": ts.SliceSampler(slice_len=4)},
    "geometric": lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(3, 0, 0.0)},
    "stock slices": lambda: {"sampler": ts.SliceSampler(slice_len=4), "stock": True},
    "stock geometric": lambda: {
        "sampler": ts.GeometricTrajectoryWindowSampler(3, 0, 0.0),
        "stock": True,
    },
}


@pytest.mark.parametrize("options", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("late", [False, True])
def test_every_sampler_stops_at_a_break(options, late):
    a, b = as_id_0(6, 0, counted=True), as_id_0(12, 1, counted=True)[6:]
    rb = buffer(b if late else a, **options())
    rb.sample(4), rb.extend(a if late else b)
    names = torch.cat([rb.sample(400)["observation"][..., 0].reshape(-1, 4) for _ in range(2)])
    assert set(map(tuple, names.tolist())) == {(0, 0, 0, 0), (1, 1, 1, 1)}


# Rows


@pytest.mark.parametrize("transforms", [[], [StepCounter]])
def test_rollouts_without_ids_are_not_mixed(transforms):
    env = cartpoles(0, *(make() for make in transforms))
    rollouts = [env.rollout(7) for _ in range(20)]
    assert lengths(buffer(*rollouts, size=200, traj_key=None)) == [7] * 20


@trackers
def test_flattened_environments_without_ids_go_on_with_their_own(transforms):
    stream = collected(0, transforms, 4, 40)
    rb = buffer(*(data.reshape(-1).exclude(IDS) for data in stream), size=400, traj_key=None)
    assert lengths(rb) == true_lengths(stream)


def test_a_record_that_moves_to_a_row_that_has_ended_is_no_step_zero():
    data = environments([3, 3], [6]).exclude(IDS, *COUNTS)
    rb = buffer(data[:, :3], data[1:, 3:], traj_key=None)
    assert spelled(every_window(rb))[6:] == ["c3 c4", "c4 c5"]


def frozen_lakes(steps):
    env = SerialEnv(4, partial(GymEnv, "FrozenLake-v1", categorical_action_encoding=True))
    env.set_seed(0)
    return collect(env, 4 * steps, 200 // steps)


def test_rows_whose_values_repeat_are_not_joined_by_chance():
    stream = frozen_lakes(10)
    rb = buffer(*(data.reshape(-1) for data in stream), size=800, traj_key=None)
    batch = every_window(rb)
    mixed = batch[IDS][:, 0] != batch[IDS][:, 1]
    assert (batch["index"][mixed].diff() == 1).all()  # Only where the labels claim it too.
    assert lengths(buffer(*stream, size=800, traj_key=None)) == true_lengths(stream)


def test_two_writers_of_one_row_need_sources_if_their_values_repeat():
    def walk(cells, *, numbered):
        """Twelve steps back and forth between two cells."""
        seen = torch.tensor(cells).repeat(7)[:13, None].float()
        data = episodes(12, finished=False).update({"observation": seen[:-1], NEXT: seen[1:]})
        return data.exclude(IDS, *([] if numbered else COUNTS))

    def in_turns(sources, **options):
        rb, first, second = buffer(traj_key=None), walk([0, 1], **options), walk([2, 3], **options)
        for data, source in zip([first[:6], second, first[6:]], sources, strict=True):
            rb.extend(data, source=source)
        return sorted(lengths(rb))

    assert in_turns("aba", numbered=True) == in_turns("aba", numbered=False) == [12, 12]
    assert in_turns([None] * 3, numbered=False) == [6, 6, 12]
    with pytest.raises(ValueError, match="stored twice"):
        in_turns([None] * 3, numbered=True)


def time_major(data):
    return data.transpose(0, 1).reshape(-1)


def arrays(data):
    ends = (data["next", flag] for flag in ("terminated", "truncated"))
    columns = data["observation"], data["action"], data["next", "reward"], *ends
    return ts.from_arrays(*columns, next_observations=data[NEXT])


def shuffled(data):
    return data.reshape(-1)[torch.randperm(data.numel())]


MISORDERED = {
    "steps given to extend": lambda data: ([s.exclude(IDS) for s in data.unbind(1)], None),
    "time-major": lambda data: ([time_major(data).exclude(IDS)], None),
    "time-major arrays": lambda data: ([arrays(time_major(data))], IDS),
    "shuffled": lambda data: ([shuffled(data)], IDS),
    "shuffled arrays": lambda data: ([arrays(shuffled(data))], IDS),
    "shuffled, in small writes": lambda data: (shuffled(data).split(1), IDS),
    "rows in any order": lambda data: ([s[torch.randperm(4)] for s in data.split(1, 1)], None),
}


@pytest.mark.parametrize("way", [by_extend, after_trusting])
@pytest.mark.parametrize("arrange", MISORDERED.values(), ids=MISORDERED)
def test_another_order_is_refused_as_soon_as_a_join_would_be_read(arrange, way, tmp_path):
    (data,) = collected(0, (), 4, 100, 1)
    writes, traj_key = arrange(data)
    rb = reloaded(way(writes, traj_key=traj_key), tmp_path, traj_key=traj_key)
    assert len(rb) == 100 and len(rb.sample(5)) == 5
    readers = [rb.view(sample_unit=unit) for unit in (sequence(2), ts.NStep(2, 1), ts.Goal())]
    for reader in [*readers, rb.view(sampler=ts.SliceSampler(slice_len=2))]:
        for call in (reader.sample, reader.can_sample):
            with pytest.raises(RuntimeError, match="another order.*time-major.*shuffled.*add"):
                call(2)
    rb.empty(), rb.extend(writes[0][:1])
    assert readers[0].can_sample(1)


def test_time_major_rows_are_refused_even_if_their_values_repeat():
    data = time_major(torch.cat(frozen_lakes(50), 1))
    with pytest.raises(RuntimeError, match="another order"):
        buffer(data, size=800, traj_key=None, sample_unit=sequence(2)).sample(1)


def test_the_refusal_ends_when_those_records_are_evicted():
    data = environments([10], [10], [10]).exclude(IDS, *COUNTS)
    rb = buffer(time_major(data), size=30, traj_key=None, sample_unit=sequence(2))
    good = episodes(30, first_id=3).exclude(IDS, *COUNTS)
    rb.extend(good[:29])
    with pytest.raises(RuntimeError, match="another order"):
        rb.sample(1)
    rb.extend(good[29:])
    assert lengths(rb) == [30]


def test_step_numbers_put_any_order_right():
    stream = collected(0, [StepCounter], 4, 200, 1)
    assert lengths(buffer(shuffled(stream[0]), size=200)) == true_lengths(stream)
    stock = buffer(shuffled(stream[0]), size=1000, stock=True)
    assert lengths(ts.ReplayBuffer(storage=stock.storage)) == true_lengths(stream)
    steps = [step.exclude(IDS) for step in stream[0].unbind(1)]
    assert lengths(buffer(*steps, size=200, traj_key=None)) == true_lengths(stream)


# Truncated writes


def cut_up(data, size):
    """As a collector with set_truncated=True writes it."""
    writes = data.clone().split(size, -1)
    for write in writes:
        write["next", "truncated"][..., -1, :] |= ~write["next", "terminated"][..., -1, :]
        write["next", "done"][..., -1, :] = True
    return writes


def returns(rb):
    view = rb.view(sample_unit=ts.ReturnToGo())
    anchors = view.eligible_anchors()
    return view.windows(anchors)["return_to_go"].flatten().tolist() if len(anchors) else []


@pytest.mark.parametrize("prepare", [noisy, lambda data: data])
@pytest.mark.parametrize("counted", [False, True])
def test_a_truncation_from_which_the_id_goes_on_ends_nothing(prepare, counted):
    writes = cut_up(prepare(episodes(9).exclude(*COUNTS * (not counted))), 3)
    rb = buffer(*writes[:2])
    assert returns(rb) == []
    rb = pickle.loads(pickle.dumps(rb))
    rb.extend(writes[2])
    assert returns(rb) == returns(as_filled(writes)) == [45, 44, 42, 39, 35, 30, 24, 17, 9]


def test_the_next_write_of_the_same_source_tells_whether_a_truncation_was_an_end(tmp_path):
    data = episodes(4, 1, 3).exclude(*COUNTS)
    data["next", "truncated"], data["next", "terminated"] = (
        data["next", "done"].clone(),
        data["next", "done"] & False,
    )
    writes = cut_up(data, 2)
    rb = buffer(*writes[:2])
    rb.extend(episodes(1, first_id=5).exclude(*COUNTS), source="other")
    assert returns(rb) == [1]
    resumed = reloaded(rb, tmp_path)
    resumed.extend(episodes(1, first_id=6).exclude(*COUNTS))  # A new collector tells nothing.
    assert returns(resumed) == [1, 1]
    rb.extend(writes[2])  # b ends in the middle of this write, so it is finished at once.
    assert returns(rb) == [10, 9, 7, 4, 1, 1]


@trackers
def test_real_collectors_that_truncate_their_writes(transforms):
    streams = [collected(seed, transforms, set_truncated=True) for seed in (0, 1)]
    rb = buffer(*(data for turn in zip(*streams, strict=True) for data in turn), size=400)
    assert lengths(rb) == true_lengths(*streams)
    batch = every_window(rb, ts.Trajectory(partial=True).with_fields(ts.ReturnToGo()))
    ends = batch["return_to_go"] == 1
    assert ends.sum() > 10 and torch.equal(ends, batch["next", "terminated"])


def test_a_reused_id_does_not_go_on_from_a_time_limit(tmp_path):
    a, b = (cut_up(as_id_0(3, name), 3)[0] for name in (0, 1))
    assert spelled(every_window(buffer(a, b)))[3] == "(b0) b0"
    a, b = (data.exclude(NEXT, ("next", "pixels")) for data in (a, b))
    (rb := reloaded(buffer(a), tmp_path)).extend(b)
    assert spelled(every_window(rb))[3] == "(b0) b0"
    another = as_id_0(1, 2).select(*a.keys(True, True)).set(IDS, torch.ones(1).long())
    assert runs(buffer(torch.cat([a, another]), b)) == ["a0 a1 a2", "b0 b1 b2", "c0"]


# Data that does not chain


SYNTHETIC = {
    "noise": noisy,
    "small integers": lambda data: data.update(
        {key: torch.randint(3, data.shape) for key in ("observation", NEXT)}
    ),
    "zeros": lambda data: data.update({key: data[key] * 0 for key in ("observation", NEXT)}),
    "copies": lambda data: data.set(NEXT, data["observation"]),
    "step numbers": lambda data: data.update(
        {key: data["observation"][..., 1] for key in ("observation", NEXT)}
    ),
    "no next": lambda data: data.exclude(NEXT),
}


@pytest.mark.parametrize("prepare", SYNTHETIC.values(), ids=SYNTHETIC)
@pytest.mark.parametrize("counted", [False, True])
def test_where_nothing_chains_the_labels_decide(prepare, counted, tmp_path):
    data = prepare(environments([30, 50], [80]).exclude(*COUNTS * (not counted)))
    rb = buffer(*data[:, :60].split(20, 1), size=160)
    assert lengths(rb) == [30, 30, 60] and ts.audit(rb, batch_size=9).breaks == 0
    resumed = reloaded(rb, tmp_path)
    rb.extend(data[:, 60:]), resumed.extend(data[:, 60:])
    assert lengths(rb) == [30, 50, 80]
    assert lengths(resumed) == ([30, 50, 80] if counted else [20, 20, 30, 30, 60])


def test_a_filled_storage_is_a_break_like_a_load():
    data = as_id_0(4, 0).exclude(NEXT, ("next", "pixels"))
    rb = ts.ReplayBuffer(storage=buffer(data[:2], stock=True).storage)
    rb.extend(data[2:])
    assert runs(rb) == ["a0 a1", "a2 a3"]


def test_chaining_data_goes_on_after_a_load(tmp_path):
    data = as_id_0(3, 0)
    for first in (1, 2):
        (rb := reloaded(buffer(data[:first]), tmp_path)).extend(data[first:])
        assert runs(rb) == ["a0 a1 a2"]


def test_a_refused_write_leaves_the_belief_as_it_was():
    data = episodes(40).exclude("pixels")
    rb = buffer(data[:20])
    before = TensorDict(saved(rb))
    with pytest.raises(ValueError, match="stored twice"):
        rb.extend(noisy(data[19:]))
    assert same(TensorDict(saved(rb)), before)


def test_the_false_joins_of_an_earlier_release_become_breaks(tmp_path):
    """Release 5126c0e saved as_id_0(4, 0) and then as_id_0(3, 1) as one trajectory."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released/false-join.zip", tmp_path)
    for frames in (None, ts.FrameStack(2, store_next=False)):
        rb = buffer(size=12, frames=frames)
        rb.loads(tmp_path / ("frames" if frames else "plain"))
        rb.extend(as_id_0(6, 0)[4:]), rb.extend(as_id_0(4, 1)[3:])
        assert runs(rb) == ["a0 a1 a2 a3 a4 a5", "b0 b1 b2 b3"]
        batch = every_window(rb, ts.Transition())
        assert torch.equal(batch["next", "pixels"][:, -1], batch["pixels"][:, -1] + 1)


# Audit


@trackers
def test_audit_counts_a_restart_as_mixed_in_a_stock_buffer(transforms):
    writes = [collected(seed, transforms, 0, 5, 1)[0] for seed in (0, 1)]
    sampler = rl.SliceSampler(slice_len=2, traj_key=IDS)
    report = ts.audit(buffer(*writes, stock=True, sampler=sampler), batch_size=200)
    assert report.mixed == pytest.approx(1 / 9, abs=0.03) and report.trajectories == 2


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_audit_names_autoreset_rows(name):
    envs = gymnasium.make_vec(name, 2, vectorization_mode="sync")
    kept, skipped = (buffer(size=900, traj_key=None, env_key="env") for _ in range(2))
    envs.action_space.seed(0)
    observation, resetting, resets = envs.reset(seed=0)[0], np.zeros(2, bool), 0
    for _ in range(450):
        following, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        outcome = {"observation": following, "reward": reward, "done": terminated | truncated}
        outcome |= {"terminated": terminated, "truncated": truncated}
        step = TensorDict(env=np.arange(2), observation=observation, next=outcome, batch_size=[2])
        kept.add(step), skipped.add(step[~resetting])
        observation, resetting, resets = following, outcome["done"], resets + resetting.sum()
    report = ts.audit(kept, batch_size=9)
    assert report.autoresets == resets >= 4 and f"autoresets:   {resets} records" in str(report)
    assert "autoresets" not in str(ts.audit(skipped, batch_size=9))


# Records that must not pass for a step 0


@pytest.mark.parametrize("single_steps", [False, True])
@pytest.mark.parametrize(
    "traj_key, options", [(IDS, {}), (IDS, {"set_truncated": True}), (None, {})]
)
def test_stacks_stay_exact_when_the_buffer_is_emptied_after_each_rollout(
    traj_key, options, single_steps
):
    stack = CatFrames(3, dim=-1, in_keys=["observation"])
    rb, inside_an_episode = buffer(traj_key=traj_key, frames=ts.FrameStack.like(stack)), 0
    for data in collect(cartpoles(2, stack), 30, 8, **options):
        rb.empty()
        for step in data.unbind(1) if single_steps else ():
            rb.add(step)
        if not single_steps:
            rb.extend(data)
        seen = (data.transpose(0, 1) if single_steps else data).reshape(-1)["observation"]
        anchors = rb.eligible_anchors()
        assert torch.equal(rb.windows(anchors)["observation"], seen[anchors])
        assert len(anchors) >= 30 - 2 * 2  # Each row lacks the history of two steps at most.
        inside_an_episode += len(anchors) < 30
    assert inside_an_episode >= 5


@pytest.mark.parametrize("traj_key", [IDS, None])
def test_after_empty_an_id_is_free_and_its_episode_may_still_go_on(traj_key, tmp_path):
    first, other = as_id_0(6, 0), as_id_0(2, 1, finished=True)
    rb = buffer(first[:3], traj_key=traj_key)
    rb.empty(), rb.empty()
    rb = reloaded(rb, tmp_path, traj_key=traj_key)
    rb.extend(other), rb.extend(first[3:])
    assert spelled(every_window(rb)) == ["(b0) b0", "b0 b1", "a3 a4", "a4 a5"]


def test_after_empty_the_steps_that_the_buffer_counts_go_on():
    data = episodes(9, first_id=1)
    rb = buffer(episodes(3), data[:3].exclude(*COUNTS))
    rb.empty(), rb.extend(data[3:].exclude(*COUNTS))
    assert rb["step_count"].flatten().tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("traj_key", [IDS, None])
def test_empty_does_not_forget_that_the_data_chains(traj_key):
    rb, data = buffer(as_id_0(9, 0, finished=True), traj_key=traj_key), as_id_0(3, 1)
    rb.empty(), rb.add(data[0]), rb.empty(), rb.extend(data[1:])
    assert spelled(every_window(rb)) == ["b1 b2"]


@pytest.mark.parametrize("how", ["other ids", "a write to the storage"])
def test_a_missing_past_stays_missing_when_the_records_are_labelled_again(how):
    data = as_id_0(7, 0)
    rb = buffer(data[:3])
    rb.empty(), rb.extend(data[3:6])
    if how == "other ids":
        rb.set_(IDS, torch.full((3,), 10))
    else:
        rb.storage.set(3, data[6])
    assert spelled(every_window(rb))[:2] == ["a3 a4", "a4 a5"]


def test_an_edit_of_flags_does_not_forget_a_dropped_episode():
    data = as_id_0(5, 0)
    rb = buffer(data[:3])
    rb.drop_episodes([0]), rb.set_(("next", "done"), data["next", "done"][:3]), rb.extend(data[3:])
    assert spelled(every_window(rb)) == ["a3 a4"]


def test_a_record_that_is_copied_to_another_slot_is_no_step_0():
    rb = buffer(episodes(3, 3).exclude(*COUNTS))
    rb[5] = rb[1].clone()
    assert spelled(every_window(rb)) == ["(a0) a0", "a0 a1", "a1 a2", "(b0) b0", "b0 b1"]
    rb[5] = episodes(1, first_id=2).exclude(*COUNTS)[0]  # A new id starts a trajectory.
    assert spelled(every_window(rb))[-1] == "(c0) c0"


def test_after_empty_numbered_steps_may_arrive_in_any_order_again():
    data = episodes(12)
    rb = buffer(data[:6])
    rb.empty(), rb.extend(data[6:]), rb.extend(data[:6])
    assert rb.episodes()["whole"].tolist() == [True]


def test_empty_frees_the_slots_of_a_dropped_episode():
    rb = buffer(as_id_0(2, 0, finished=True), as_id_0(3, 1))
    rb.drop_episodes([0]), rb.empty(), rb.extend(as_id_0(5, 1)[3:])
    assert len(rb) == 2 and spelled(every_window(rb)) == ["b3 b4"]


def test_after_empty_a_row_whose_values_repeat_goes_on():
    rb, cut_short = buffer(size=800, traj_key=None), 0
    stream = frozen_lakes(10)
    rb.extend(stream[0])
    for before, data in zip(stream, stream[1:], strict=False):
        rb.empty(), rb.extend(data)
        starts = rb.view(sample_unit=PAST).eligible_anchors()
        ended = before["next", "done"][:, -1, 0].tolist()
        assert [slot in starts for slot in (0, 10, 20, 30)] == ended
        cut_short += ended.count(False)
    assert cut_short > 9


def without_ids(*lengths):
    return episodes(*lengths).exclude("collector", *COUNTS)


def test_without_ids_a_record_with_the_same_observations_keeps_its_place():
    rb = buffer(without_ids(3, 3), traj_key=None)
    before = spelled(every_window(rb))
    rb[4] = rb[4].clone()
    rb[[2, 1, 3]] = rb[[2, 1, 3]].clone().set("action", torch.tensor([7, 8, 9]))
    assert spelled(every_window(rb)) == before and rb["action"][1:4].tolist() == [8, 7, 9]


def test_without_ids_an_assignment_can_finish_the_newest_episode():
    data = without_ids(3, 2)
    rb = buffer(data[:3].clone().set(("next", "done"), torch.zeros(3, 1).bool()), traj_key=None)
    rb[2] = data[2]
    rb.extend(data[3:])
    assert rb.episodes()["whole"].tolist() == [True, True]


def test_without_ids_an_assigned_record_is_a_step_0_only_after_an_end_in_the_slot_before():
    rb, new = buffer(without_ids(8), traj_key=None), without_ids(1, 2, 3)
    rb[0] = new[1]
    rb[[2, 4]] = new[[0, 4]]
    assert spelled(every_window(rb)) == ["a5 a6", "a6 a7"]
    rb[5:] = new[:3]
    assert spelled(every_window(rb)) == ["(b0) b0", "b0 b1"]


def test_without_ids_or_next_observations_two_assignments_are_not_joined():
    data = without_ids(6, 6).exclude(NEXT)
    rb = buffer(data[:6], traj_key=None)
    rb[1], rb[4] = data[7], data[9]
    assert runs(rb) == ["a0", "a2 a3", "a5", "b1", "b3"]


def test_a_stored_record_that_lacks_its_next_frame_is_refused_with_the_fix():
    rb = buffer(episodes(3, pixels=True), frames=ts.FrameStack(2, store_next=False))
    with pytest.raises(KeyError, match="store_next=False.*set_at_"):
        rb[1] = rb[1].clone()


def test_values_that_have_stopped_repeating_are_judged_again_before_a_write_is_refused():
    rb = ts.ReplayBuffer(storage=rl.LazyTensorStorage(12), traj_key=None)
    for _ in range(5):
        rb.extend(as_id_0(4, 0, finished=True, counted=True))
    one, other = as_id_0(3, 2, counted=True), as_id_0(4, 3, counted=True)
    rb.extend(as_id_0(12, 1, finished=True, counted=True))
    rb.extend(torch.cat([one[:2], other]))
    rb.extend(one[2:])  # By its number alone, it would be a second step 2 of the other episode.
    assert runs(rb) == ["b7 b8 b9 b10 b11", "c0 c1 c2", "d0 d1 d2 d3"]
