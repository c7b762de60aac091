"""An attribute that is assigned is checked and holds from the next sample on, or raises."""

import inspect

import pytest
import torch

import trajsampling as ts
from trajsampling.toy import environments, episodes

from .helpers import buffer, sequence, spelled
from .world import same

WRITES = environments([9, 2, 4], [15], pixels=True).split(5, 1)
SEQUENCE = {"learn_length": 3, "burn_in": 1, "episode_boundary": "stop"}
SLICES = {"slice_len": 3, "strict_length": True}
# The option of the buffer, the class, its arguments, and another value for each that has one.
CLASSES = [
    (
        "sample_unit",
        ts.Sequence,
        SEQUENCE,
        {"learn_length": 4, "burn_in": 3, "bootstrap": 1, "stride": 2, "dilation": 2}
        | {"episode_boundary": "include_reset", "rollout_boundary": "stop"}
        | {"short_sequence": "drop", "layout": "batch_time"},
    ),
    (
        "sample_unit",
        ts.Sequence,
        SEQUENCE | {"short_sequence": "drop"},
        {"learn_length": 1, "burn_in": 0},
    ),
    ("sample_unit", ts.Sequence, {"learn_length": 2, "stride": 3}, {"stride_from": "rollout"}),
    ("sample_unit", ts.Trajectory, {}, {"partial": True, "layout": "batch_time"}),
    ("sample_unit", ts.NStep, {"n": 2, "gamma": 0.5}, {"n": 3, "gamma": 0.25}),
    (
        "sample_unit",
        ts.Goal,
        {"gamma": 0.9},
        {"gamma": 0.1, "keys": ["pixels"], "p_current": 0.5, "p_random": 0.5}
        | {"overflow": "clamp", "out_key": "aim"},
    ),
    (
        "sampler",
        ts.PrioritizedSampler,
        {},
        {"alpha": 1.0, "beta": 1.0, "eps": 5.0, "normalize": "batch"},
    ),
    (
        "sampler",
        ts.GeometricTrajectoryWindowSampler,
        {"history": 0, "max_future": 5, "continuation_probability": 0.9},
        {"history": 4, "max_future": 2, "continuation_probability": 0.0},
    ),
    (
        "sampler",
        ts.SliceSampler,
        SLICES,
        {"slice_len": 2, "strict_length": False, "weighting": "window"},
    ),
    ("sampler", ts.SliceSampler, {"num_slices": 12}, {"num_slices": 6}),
    (
        "frames",
        ts.FrameStack,
        {"N": 2, "padding": "constant"},
        {"N": 4, "dim": -1, "padding": "same", "padding_value": 7, "transform": torch.neg}
        | {"out_keys": ["stack"]},
    ),
]


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize(
    "option, kind, arguments, name, value",
    [(*row[:3], *change) for row in CLASSES for change in row[3].items()],
)
def test_an_assignment_gives_what_the_argument_gives(
    option, kind, arguments, name, value, prefetch
):
    def make(part, **options):
        options = {"sampler": ts.PrioritizedSampler(), "batch_size": 36, option: part} | options
        rb = buffer(size=24, **options)
        for data in WRITES:
            errors = data["next", "reward"] ** (4 * (kind is ts.PrioritizedSampler))
            rb.extend(data.clone().set("td_error", errors))
        return rb

    def first_batch(rb):
        rb.set_rng(torch.Generator().manual_seed(1))
        return rb.sample()

    rb = make(part := kind(**arguments), prefetch=prefetch)
    before = first_batch(rb)
    rb.synchronize()
    setattr(part, name, value)
    expected = first_batch(make(built := kind(**arguments | {name: value})))
    assert same(first_batch(rb), expected) and not same(before, expected)
    assert repr(part) == repr(built)


@pytest.mark.parametrize("_, kind, arguments, changes", CLASSES)
def test_an_assignment_is_checked_as_the_argument_is(_, kind, arguments, changes):
    part, refused = kind(**arguments), 0
    for name in inspect.signature(kind.__init__).parameters.keys() - {"self", "replacement"}:
        for value in (-1, 2**40, "no", 1.5):
            try:
                kind(**arguments | {name: value})
            except (TypeError, ValueError) as error:
                with pytest.raises(type(error)):
                    setattr(part, name, value)
                refused += 1
    assert refused and repr(part) == repr(kind(**arguments))


def test_what_cannot_take_effect_raises():
    frames = ts.FrameStack(2)
    frames.store_next = False
    buffer(frames=frames)
    for part, name, value in [
        (ts.RandomSampler(), "replacement", False),
        (ts.PrioritizedSampler(), "replacement", False),
        (ts.Sequence(2), "crosses_resets", True),
        (ts.Sequence(2, burn_in=2), "history", 1),
        (ts.NStep(2, 0.5), "n", 0),
        (frames, "store_next", True),
        (buffer(), "frames", frames),
        (buffer(), "traj_key", None),
        (frames, "in_keys", ["observation"]),
    ]:
        with pytest.raises((AttributeError, ValueError), match=name):
            setattr(part, name, value)


def test_schedules_may_give_tensors():
    unit, sampler = ts.NStep(2, 0.5), ts.PrioritizedSampler()
    unit.n, sampler.beta = torch.tensor(3), torch.tensor(0.5)
    assert (unit.n, sampler.beta) == (3, 0.5) and type(unit.n) is int


def test_annealing_a_field_tests_no_record_again():
    field = ts.NStep(2, 0.5)
    rb = buffer(
        episodes(9), sampler=ts.PrioritizedSampler(), sample_unit=sequence().with_fields(field)
    )
    rb.sample(1)
    known = rb._sampling._eligible
    field.n = rb.sampler.beta = 1
    assert rb.sample(9)["steps_to_next_obs"].max() == 1 and rb._sampling._eligible is known


def test_a_users_attribute_that_decides_eligibility():
    class From(ts.WindowUnit):
        step = 1

        def eligible(self, steps):
            return steps.step >= self.step

    rb = buffer(episodes(3), sampler=ts.PrioritizedSampler(), sample_unit=From())
    assert set(rb.sample(50)["index"].tolist()) == {1, 2}
    rb.sample_unit.step = 2
    assert set(rb.sample(50)["index"].tolist()) == {2}


def test_the_sample_unit_can_be_read_and_assigned():
    rb = buffer(episodes(3), batch_size=1, prefetch=2)
    assert isinstance(rb.sample_unit, ts.Transition) and rb.sample().shape == (1,)
    rb.sample_unit = unit = ts.Trajectory()
    assert rb.sample_unit is unit and spelled(rb.sample()) == ["a0 a1 a2"]
    with pytest.raises(TypeError, match="must be an instance"):
        rb.sample_unit = ts.Trajectory
    slices = buffer(sampler=ts.SliceSampler(slice_len=2))
    with pytest.raises(ValueError, match="takes no sample_unit"):
        slices.sample_unit = unit
    assert rb.sample_unit is unit and isinstance(slices.sample_unit, ts.Transition)


def test_annealing_under_prefetch_loses_no_anchor_of_an_epoch():
    unit, sampler = ts.NStep(1, 1.0), ts.SamplerWithoutReplacement()
    rb = buffer(episodes(20), sampler=sampler, sample_unit=unit, batch_size=2, prefetch=3)
    for _ in range(2):
        seen = []
        for batch in rb:
            expected = (20 - batch["index"]).clamp(max=unit.n)
            assert torch.equal(batch["steps_to_next_obs"][:, 0], expected)
            seen += batch["index"].tolist()
            rb.synchronize()
            unit.n = unit.n % 3 + 1
        assert sorted(seen) == list(range(20))


def test_a_field_must_stay_exact_on_its_unit():
    class Even(ts.Field):
        def eligible(self, steps):
            return steps.finishes

        def compute(self, steps, read, rng):
            return {}

    rb = buffer(episodes(3), sample_unit=sequence(2).with_fields(Even()))
    rb.sample_unit.episode_boundary = "include_reset"
    with pytest.raises(ValueError, match="Even cannot be exact"):
        rb.sample(1)


@pytest.mark.parametrize(
    "stored, out_key",
    [("goal", "goal"), (("a", "goal"), ("a", "goal")), (("goal_offset", "x"), "goal")],
)
def test_a_field_that_would_hide_a_stored_entry_is_refused(stored, out_key):
    rb = buffer(episodes(3).set(stored, torch.ones(3)), sample_unit=ts.Goal(out_key=out_key))
    with pytest.raises(ValueError, match="would hide"):
        rb.sample(2)


@pytest.mark.parametrize("options", [{}, {"dilation": 2}, {"rollout_boundary": "pad"}])
def test_a_wrapper_that_forgets_the_history_gets_an_error(options):
    class Wrapper(ts.WindowUnit):
        def plan(self, anchors, rng):
            return sequence(2, burn_in=1, **options).plan(anchors, rng)

    with pytest.raises(ValueError, match="may have been evicted. Set history"):
        buffer(episodes(5)[2:], sample_unit=Wrapper()).sample(50)
    Wrapper.history = 2
    assert len(buffer(episodes(5)[2:], sample_unit=Wrapper()).sample(50)) == 50


@pytest.mark.parametrize("first", [ts.Goal(), sequence(2)])
def test_a_field_s_setting_is_assigned_to_the_field(first):
    rb = buffer(episodes(9), sample_unit=first.with_fields(n_step := ts.NStep(2, 1.0)))
    with pytest.raises(AttributeError, match="belongs to the field NStep"):
        rb.sample_unit.n = 4
    n_step.n = 4
    assert rb.windows([0])["steps_to_next_obs"].unique().tolist() == [4]


@pytest.mark.parametrize("part", [sequence(2), ts.PrioritizedSampler(), ts.FrameStack(2)])
def test_a_name_that_is_no_setting_is_refused(part):
    with pytest.raises(AttributeError, match="no setting 'length'. Its settings are"):
        part.length = 5
