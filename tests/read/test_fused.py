"""The fused way of reading gives what the general way gives, bit for bit."""

import sys
from math import inf

import pytest
import torch
from tensordict import TensorDict

import trajsampling as ts
from trajsampling.read.fused_fields import LONGEST_SUM
from trajsampling.toy import environments, episodes

from ..helpers import bound_at, buffer, sequence, spelled

TERMINATED, TRUNCATED = ("next", "terminated"), ("next", "truncated")
INITS = ["is_init", ("next", "is_init")]


def records():
    data = environments([7, 3, 14], [2, 9, 1, 12], [24], pixels=True)
    generator = torch.Generator().manual_seed(0)
    data["next", "reward"] = torch.randn(3, 24, 1, generator=generator)
    data["costs"] = torch.randn(3, 24, 2, generator=generator)
    data["wide"] = torch.randn(3, 24, 2**15, generator=generator)  # Torch's threads copy this.
    data[TERMINATED][2, 10] = True  # a lost life
    data[TERMINATED][0, 9], data[TRUNCATED][0, 9] = False, True
    return data


RECORDS = records()
NARROW = RECORDS.exclude("wide")


def pair(options, data=NARROW, **more):
    """Two buffers with the same records and seed: one fuses from its second sample, one never."""

    def make(call):
        generator, writes = torch.Generator().manual_seed(0), data.split(4, -1)
        settings = {"size": 60, "batch_size": 18, "generator": generator} | more | options()
        return bound_at(call, buffer(*writes, **settings))

    return make(1), make(inf)


def assert_same(fused, general):
    assert list(fused.keys(True)) == list(general.keys(True))
    for key, ours in [((), fused), *fused.items(True)]:
        theirs = general[key] if key else general
        assert (ours.shape, ours.device) == (theirs.shape, theirs.device), key
        if isinstance(ours, TensorDict):
            assert ours.names == theirs.names
        elif key == "index_generation":  # Its high bits say which buffer drew the batch.
            assert torch.equal(ours % 2**38, theirs % 2**38)
        else:
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), key


def is_fused(rb):
    return any(rb._sampling.programs.values())


def unit(make, **more):
    return lambda: {"sample_unit": make()} | {name: value() for name, value in more.items()}


def window(*fields, **options):
    return lambda: ts.Sequence(3, burn_in=2, bootstrap=1, **options).with_fields(*fields)


def timed(*fields, **options):
    return window(*fields, layout="batch_time", **options)


def stack():
    return ts.FrameStack(3)


LAYOUTS = {
    "transitions": dict,
    "flat": unit(window()),
    "batch_time": unit(timed()),
    "stop, with a stride": unit(timed(episode_boundary="stop", stride=2)),
    "dilated": unit(timed(dilation=2)),
    "rollouts": unit(window(rollout_boundary="pad")),
    "resets": unit(timed(ts.NStep(2, 0.9), episode_boundary="include_reset")),
    "n-step": unit(lambda: ts.NStep(5, 0.9)),
    "n-step with gamma 0": unit(lambda: ts.NStep(5, 0.0)),
    "n-step of costs": unit(timed(ts.NStep(4, 0.9, reward_keys=["costs"]))),
    "offsets": unit(lambda: ts.Offsets({"pixels": [-1, 0], "action": range(4), "costs": 2})),
    "offsets apart": unit(timed(ts.Offsets({"next": [-2, 1]}, out_key="near"))),
    "at the start": unit(timed(ts.AtStart("costs"))),
    "at the start, flat": unit(window(ts.AtStart("costs"))),
    "several goals": unit(
        timed(
            ts.Goal(0.5, p_current=0.2, p_random=0.3, overflow="clamp", out_key="value"),
            ts.Goal(strategy="episode", keys=["observation", "pixels"]),
            ts.Goal(strategy="final", keys=["costs"], p_random=0.5, out_key="last"),
            ts.Offsets({"observation": 3, "costs": -2}, out_key="near"),
        )
    ),
    "goals of stacks": unit(
        lambda: ts.Goal(out_key="near").with_fields(ts.Goal(0.5, keys=["pixels"], p_random=0.5)),
        frames=stack,
    ),
    "goals and returns": unit(timed(ts.Goal(0.9, p_random=0.3), ts.ReturnToGo(0.9))),
    "frames": unit(ts.Transition, frames=stack),
    "frames and n-step": unit(timed(ts.NStep(3, 0.9)), frames=stack),
    "frames at offsets": unit(lambda: ts.Offsets({"pixels": [-1, 2]}), frames=stack),
    "frames stored once": unit(
        timed(ts.NStep(3, 0.9)), frames=lambda: ts.FrameStack(3, store_next=False)
    ),
    "constant padding": unit(
        timed(), frames=lambda: ts.FrameStack(3, padding="constant", padding_value=99)
    ),
    "slices": lambda: {"sampler": ts.SliceSampler(slice_len=3)},
    "slices of stacks": lambda: {"sampler": ts.SliceSampler(num_slices=9), "frames": stack()},
    "priorities": unit(timed(), sampler=ts.PrioritizedSampler),
    "geometric": lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(2, 4, 0.8)},
    "keys": unit(timed(ts.NStep(3, 0.9)), frames=stack, keys=lambda: [("next", "pixels")]),
}


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("name", LAYOUTS)
def test_both_ways_give_the_same_batch(name, ndim):
    fused, general = pair(LAYOUTS[name], ndim=ndim)
    for _ in range(6):
        assert_same(fused.sample(), general.sample())
    assert is_fused(fused) and not is_fused(general)


@pytest.mark.parametrize("name", ["flat", "slices"])
@pytest.mark.parametrize(
    "without", [[], INITS, INITS[1:], [TERMINATED], [TRUNCATED], [TERMINATED, TRUNCATED, *INITS]]
)
def test_flags_that_the_records_lack(without, name):
    starts = dict(zip(INITS, [NARROW["step_count"] == 0, NARROW["step_count"] == 2], strict=True))
    fused, general = pair(LAYOUTS[name], NARROW.clone().update(starts).exclude(*without))
    for _ in range(6):
        assert_same(fused.sample(), general.sample())
    assert is_fused(fused)


@pytest.mark.parametrize("padding", ["same", "constant"])
@pytest.mark.parametrize("store_next", [True, False])
@pytest.mark.parametrize("width", [3, 63, 64, 65, 200])
def test_stacks_of_any_frame_size_equal_plain_indexing(width, store_next, padding):
    seen = torch.randint(256, (8, width), dtype=torch.uint8, generator=torch.Generator())
    data = episodes(7).update({"pixels": seen[:-1], ("next", "pixels"): seen[1:]})
    frames = ts.FrameStack(3, dim=-1, padding=padding, padding_value=9, store_next=store_next)
    rb = buffer(data, frames=frames)
    before = seen[0] if padding == "same" else torch.full_like(seen[0], 9)
    stacks = torch.cat([before, before, *seen]).unfold(0, 3 * width, width)
    for _ in range(3):
        batch = rb.windows(range(7))
        assert torch.equal(batch["pixels"], stacks[:-1])
        assert torch.equal(batch["next", "pixels"], stacks[1:])
    assert is_fused(rb)


def test_wide_rows():
    fused, general = pair(LAYOUTS["transitions"], RECORDS)
    for _ in range(3):
        assert_same(fused.sample(), general.sample())
    assert is_fused(fused)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.set(("next", "reward"), data["next", "reward"].double()),
        lambda data: data.set(("next", "done"), data["next", "done"].float()),
        lambda data: data.set("costs", data["costs"].bfloat16()),
        lambda data: data.exclude(TERMINATED),
    ],
)
def test_a_layout_that_has_no_kernel_takes_the_general_way(change):
    fused, general = pair(unit(timed(ts.NStep(3, 0.9))), change(NARROW.clone()))
    for _ in range(3):
        assert_same(fused.sample(), general.sample())
    assert not is_fused(fused)


def test_a_batch_shares_no_memory_with_another():
    rb, _ = pair(LAYOUTS["priorities"])
    _, first = rb.sample(), rb.sample()
    kept = first.clone()
    for leaf in rb.sample().values(True, True):
        leaf.zero_()
    assert (first == kept).all()
    storages = {leaf.untyped_storage().data_ptr() for leaf in first.values(True, True)}
    assert len(storages) == len(list(first.keys(True, True)))


def test_annealing_keeps_the_program_and_holds_at_once():
    options = unit(lambda: ts.NStep(2, 0.9), sampler=ts.PrioritizedSampler)
    fused, general = pair(options)
    for rb in (fused, general):
        rb.update_priority(range(60), torch.arange(1.0, 61))
        rb.sample()
    (program,) = fused._sampling.programs.values()
    for n, gamma, beta in [(5, 0.9, 0.5), (5, 0.3, 0.5), (LONGEST_SUM + 1, 1, 1), (1, 0.5, 0.1)]:
        for rb in (fused, general):
            rb.sample_unit.n, rb.sample_unit.gamma, rb.sampler.beta = n, gamma, beta
        assert_same(fused.sample(), general.sample())
    assert list(fused._sampling.programs.values()) == [program]


CHANGES = {
    "a setting": lambda rb: setattr(rb.sample_unit, "burn_in", 1),
    "an edit of offsets": lambda rb: rb.sample_unit._fields[0].offsets.update(action=(-3, 0)),
    "the frames": lambda rb: setattr(rb._frames, "N", 2),
    "a move to shared memory": lambda rb: rb.storage[:]["costs"].share_memory_().neg_(),
    "sharing": lambda rb: rb.share(),
    "a new column": lambda rb: rb.__setitem__("new", torch.arange(60.0)),
    "a larger table": lambda rb: [
        rb.extend(NARROW[0, :1].clone().set(("collector", "traj_ids"), torch.tensor([100 + n])))
        for n in range(30)
    ],
    "a load": lambda rb: rb.load_state_dict(
        buffer(NARROW[:2], size=60, batch_size=18).state_dict()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_program_does_not_outlive_its_layout(name):
    def options():
        return {"sample_unit": timed(ts.Offsets({"action": [0, 1]}))(), "frames": stack()}

    fused, general = pair(options)
    for change in (lambda rb: None, CHANGES[name]):
        change(fused), change(general)
        for _ in range(3):
            assert_same(fused.sample(), general.sample())
        assert is_fused(fused)


def test_an_edit_of_where_is_noticed_after_a_question_about_another_batch_size():
    data = episodes(8, 8).set("ok", torch.ones(16, dtype=bool))
    rb = buffer(data, sampler=ts.SliceSampler(num_slices=8), where="ok")
    rb.sample(32)
    assert rb.can_sample(16)
    rb["ok"][:8] = False
    assert rb.sample(32)["anchor_index"].min() >= 8


@pytest.mark.parametrize(
    ("part", "name", "method", "expected"),
    [
        ("sampler", "draw", lambda eligible, count, rng: eligible.at([2]), "a2 a3"),
        ("sample_unit", "plan", lambda anchors, rng: anchors.shift(9).window([0]), "a3"),
        ("sample_unit", "eligible", lambda steps: steps.step == 1, "a1 a2"),
    ],
)
def test_a_method_that_is_assigned_is_called(part, name, method, expected):
    rb = bound_at(1, buffer(episodes(4), sample_unit=sequence(2), batch_size=20))
    rb.sample()
    setattr(getattr(rb, part), name, method)
    assert {row for _ in range(3) for row in spelled(rb.sample())} == {expected}


@pytest.mark.parametrize("unit", [ts.Transition, lambda: sequence(1), lambda: ts.NStep(1, 0.5)])
def test_an_assigned_eligible_may_be_replaced_and_may_look_far_ahead(unit):
    data = episodes(9)
    rb = bound_at(1, buffer(data[:6], sample_unit=unit(), batch_size=20))
    rb.sample(), rb.eligible_anchors()
    for after in (4, 5):
        rb.sample_unit.eligible = lambda steps, after=after: steps.after == after
        assert rb.eligible_anchors().tolist() == [5 - after]
        assert rb.sample()["index"].unique().tolist() == [5 - after]
    rb.extend(data[6:])
    assert rb.eligible_anchors().tolist() == [3]


def test_only_a_few_batch_sizes_keep_a_program():
    rb = buffer(episodes(9))
    for size in range(1, 30):
        assert [len(rb.sample(size)) for _ in range(3)] == [size] * 3
    assert len(rb._sampling.programs) == 8


def python_calls(work):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def test_a_warm_sample_makes_few_python_calls():
    rb = buffer(episodes(30, 30), sample_unit=sequence(), batch_size=4)
    counts = [python_calls(rb.sample) for _ in range(3)]
    assert counts[0] > 100 and counts[-1] <= 35
