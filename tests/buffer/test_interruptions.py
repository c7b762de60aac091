"""Writes, priority updates and loads that are stopped at each of their lines, and by signals."""

import gc
import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import multiprocessing
from torchrl import data as rl

import trajsampling as ts
from trajsampling.index import repair
from trajsampling.index.compiled import in_turn
from trajsampling.store import write
from trajsampling.store.fused import WriteProgram
from trajsampling.store.sync import sync
from trajsampling.toy import environments, episodes

from ..helpers import (
    IDS,
    bound_at,
    broken,
    buffer,
    failing_write,
    runs,
    saved,
    sequence,
    spelled,
    stock_prioritized,
)

PACKAGE = str(Path(ts.__file__).parent)
COUNTS = "step_count", ("next", "step_count")


@contextmanager
def interrupted():
    """Python drops an exception that is raised in a finaliser, so none may run meanwhile."""
    gc.disable()
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        gc.enable()


def traced(work, rb, stop=None):
    """The package's lines that the work runs. Ctrl-C is pressed before the one numbered `stop`."""
    lines = []

    def trace(frame, event, argument):
        if event == "line":
            if len(lines) == stop:
                raise KeyboardInterrupt
            lines.append((frame.f_code, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        with interrupted():
            work(rb)
    finally:
        sys.settrace(None)
    return lines


def each_line(make, work):
    """A buffer for each line, stopped before its first run; and another, before its last."""
    work(make())  # This fills the caches.
    lines = list(enumerate(traced(work, make())))
    firsts, lasts = ({line: at for at, line in order} for order in (lines[::-1], lines))
    assert len(firsts) > 20
    for stop in sorted({*firsts.values(), *lasts.values()}):
        assert len(traced(work, rb := make(), stop)) == stop
        yield rb


@pytest.fixture(params=["retried", "killed"])
def retried(request, monkeypatch):
    """A killed process has no second try."""
    if request.param == "killed":
        monkeypatch.setattr(write, "retry_then_raise", lambda change: change())
    return request.param == "retried"


def drawn(rb):
    """The records that can be drawn. All of their entries and windows must be right."""
    if not rb.can_sample():
        return set()
    batch = rb.sample(150)
    assert not broken(batch).any()
    ident, step = batch["observation"].unbind(-1)
    assert torch.equal(batch["next", "reward"][..., 0], step + 1)
    assert torch.equal(batch["next", "observation"], torch.stack([ident, step + 1], -1))
    assert torch.equal(batch["pixels"][..., -1, 0, 0], 10 * ident + step)
    assert torch.equal(batch["next", "pixels"][..., -1, 0, 0], 10 * ident + step + 1)
    return {row.split()[0] for row in spelled(batch)}


def flat(*lengths, **options):
    return episodes(*lengths, pixels=True, **options)


GRID = environments([6], [2, 4], pixels=True)
WRITES = {
    "over the oldest": ({}, flat(6), flat(2, first_id=1)),
    "across the ring's end": ({"shared": True}, flat(4), flat(1, 3, first_id=1)),
    "the first": ({}, flat(), flat(2, 1)),
    "ids only, with priorities": (
        {"sampler": ts.PrioritizedSampler},
        flat(8)[:5].exclude(*COUNTS),
        flat(8)[5:].exclude(*COUNTS).set("td_error", torch.ones(3)),
    ),
    "2-D": ({"ndim": 2}, GRID[:, :3], GRID[:, 3:5]),
    "frames stored once": (
        {"frames": lambda: ts.FrameStack(1, store_next=False)},
        flat(8)[[2, 3, 0, 1, 4, 5]],
        flat(8)[6:],
    ),
    "a new key": ({}, flat(6), flat(2, first_id=1).set("new", torch.ones(2))),
}


def maker(options, first):
    def make():
        made = {name: value() if callable(value) else value for name, value in options.items()}
        return buffer(first, size=6, sample_unit=sequence(3), **made)

    return make


@pytest.mark.parametrize("name", WRITES)
def test_a_write_stopped_at_any_line(name, retried):
    options, first, data = WRITES[name]
    make, outcomes = maker(options, first), set()
    before, whole = drawn(make()), make()
    count = whole.write_count
    whole.extend(data)
    after = drawn(whole)
    for rb in each_line(make, lambda rb: rb.extend(data)):
        found = drawn(rb)
        outcomes.add([after, before, before & after].index(found))
        if retried:
            assert rb.write_count == (whole.write_count if found == after else count)
            assert not len(rb) or ("new" in rb[:]) == ("new" in data and found == after)
        if found != after:
            rb.extend(data)
        assert runs(rb) == runs(whole)
    assert outcomes == ({0, 1} if retried or before <= after else {0, 1, 2})


def with_a_program(shared):
    rb = bound_at(1, buffer(size=6, sample_unit=sequence(3), shared=shared))
    for part in flat(6).split(2):
        rb.extend(part)
    return rb


def outcome_of_a_fused_write(rb):
    """0 if it happened, 1 if it did not, and 2 if its slots are void. It can then be repeated."""
    kept = {"a2", "a3", "a4", "a5"}
    outcome = [kept | {"b0", "b1"}, kept | {"a0", "a1"}, kept].index(drawn(rb))
    if outcome:
        rb.extend(flat(2, first_id=1))
    assert runs(rb) == ["a2 a3 a4 a5", "b0 b1"]
    return outcome


@pytest.mark.parametrize("shared", [False, True])
def test_a_fused_write_stopped_at_any_line(shared):
    make, data, outcomes = partial(with_a_program, shared), flat(2, first_id=1), set()
    assert WriteProgram.stage.__code__ in dict(traced(lambda rb: rb.extend(data), make()))
    for rb in each_line(make, lambda rb: rb.extend(data)):
        count = rb.write_count
        outcomes.add((outcome_of_a_fused_write(rb), count))
    assert outcomes == {(0, 8), (1, 6)}


@pytest.mark.parametrize("shared", [False, True])
def test_a_fused_write_killed_after_any_kernel(shared):
    def kill():
        raise SystemExit

    outcomes = []
    for kernels in itertools.count():
        rb = with_a_program(shared)
        ((program, _),) = rb._appender.programs.values()
        if kernels > len(program._calls):
            break
        whole, program.run = program.run, in_turn([*program._calls[:kernels], kill])
        with pytest.raises(SystemExit):
            rb.extend(flat(2, first_id=1))
        program.run = whole
        outcomes.append(outcome_of_a_fused_write(rb))
    assert outcomes[-4:] == [1, 2, 0, 0] and set(outcomes[:-4]) == {1}


A, B = (flat(4, first_id=name).set(IDS, torch.zeros(4).long()) for name in (0, 1))
BREAKS = {
    "a restart": ([A[:2].exclude(*COUNTS)], B[:2].exclude(*COUNTS), ["a0 a1", "b0 b1"]),
    "a late step": ([A[:2], B[3:]], A[2:3], ["a0 a1 a2", "b3"]),
    "the first evidence": ([A[:1], B[1:2]], B[2:], ["a0", "b1 b2 b3"]),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_write_that_shows_a_break_stopped_at_any_line(name, retried):
    earlier, data, expected = BREAKS[name]
    frames = partial(ts.FrameStack, 1, store_next=False)
    for rb in each_line(
        lambda: buffer(*earlier, size=6, sample_unit=sequence(3), frames=frames()),
        lambda rb: rb.extend(data),
    ):
        if len(" ".join(runs(rb)).split()) < 4:
            rb.extend(data)
        assert runs(rb) == expected and len(drawn(rb)) == 4


def test_an_assignment_stopped_at_any_line(retried):
    def assign(rb):
        rb[1:3] = torch.cat([flat(6)[1:2], flat(1, first_id=1)])

    untouched = {"a0", "a3", "a4", "a5"}
    outcomes = [untouched | {"a1", "a2"}, untouched | {"a1", "b0"}] + [untouched] * (not retried)
    found = {outcomes.index(drawn(rb)) for rb in each_line(maker({}, flat(6)), assign)}
    assert len(found) == len(outcomes)


def test_an_update_of_some_columns_stopped_at_any_line(retried):
    make = maker({}, flat(6).update({"x": torch.zeros(6), "y": torch.zeros(6)}))
    update = TensorDict(x=torch.ones(2), y=torch.ones(2), batch_size=[2])
    for rb in each_line(make, lambda rb: rb.__setitem__(slice(2), update)):
        batch = rb.sample(99)
        assert torch.equal(batch["x"], batch["y"]) and len(drawn(rb)) in (6, 6 if retried else 4)


def test_a_write_back_stopped_at_any_line(retried):
    plain = maker({}, flat(6).update({"x": torch.zeros(6), "y": torch.zeros(6, dtype=bool)}))
    batch, outcomes = plain().windows([4]), set()  # a4 a5 (a5)

    def make():
        rb = plain()
        batch.update(rb.windows([4]))  # A buffer takes back only its own batches.
        batch.update({"x": torch.ones(1, 3), "y": torch.ones(1, 3, dtype=bool)})
        views.append(rb.view(where="y"))
        assert not views[-1].can_sample()
        return rb

    views = []
    for rb in each_line(make, lambda rb: rb.write_back(batch, ["x", "y"])):
        found = rb.sample(99)
        assert torch.equal(found["x"], found["y"].float())
        outcomes.add((len(drawn(rb)), *views[-1].eligible_anchors().tolist()))
    assert outcomes == {(6,), (6, 4, 5)} | (set() if retried else {(4,)})


def test_a_write_that_enlarges_the_table_stopped_at_any_line():
    data = episodes(*[1] * 9, first_id=16)
    for rb in each_line(lambda: buffer(episodes(*[1] * 16)), lambda rb: rb.extend(data)):
        rb.extend(data, source=1)
        assert len(runs(rb)) == len(rb) and len(rb) in (25, 34)


def with_voids(**options):
    rb = buffer(flat(6), size=6, **options)
    failing_write(rb, flat(2, first_id=1))
    return rb


@pytest.mark.parametrize(
    "sampler",
    [
        ts.RandomSampler,
        ts.SamplerWithoutReplacement,
        ts.PrioritizedSampler,
        lambda: ts.SliceSampler(slice_len=2),
        lambda: ts.GeometricTrajectoryWindowSampler(0, 2, 0.5),
        rl.RandomSampler,
        rl.SamplerWithoutReplacement,
        stock_prioritized,
    ],
)
def test_no_sampler_draws_a_slot_whose_write_failed(sampler, tmp_path):
    rb, resumed = with_voids(sampler=sampler()), buffer(size=6, sampler=sampler())
    rb.dumps(tmp_path)
    resumed.loads(tmp_path)
    second = ts.ReplayBuffer(storage=rb.storage)
    unlike = ts.ReplayBuffer(storage=rb.storage, step_key=None)
    for one in (rb, resumed, second, unlike):
        seen = {slot for _ in range(9) for slot in one.sample(20)["index"].flatten().tolist()}
        assert seen == {2, 3, 4, 5}
    assert ts.audit(rb, batch_size=20).records == 4
    for one in (rb, resumed):
        one.extend(flat(2, first_id=1))
        assert runs(one) == ["a2 a3 a4 a5", "b0 b1"]
    assert runs(second) == runs(unlike) == runs(rb)


def test_torchrls_own_readers_are_refused_until_such_slots_are_filled():
    rb = with_voids(sampler=rl.SliceSampler(slice_len=2))
    assert not rb.can_sample(2)
    ensemble = rl.ReplayBufferEnsemble(rb)
    for read in (lambda: rb.sample(2), lambda: rb.export(None), lambda: ensemble.sample(2)):
        with pytest.raises(RuntimeError, match="2 slots hold no record"):
            read()
    with pytest.raises(ValueError, match="hold no record to replace"):
        rb[:] = rb[:].clone()
    rb.extend(flat(2, first_id=1))
    assert len(rb.sample(2)) == 2


def test_a_failed_write_and_then_another_buffers_empty():
    rb = with_voids()
    stock = rl.TensorDictReplayBuffer(storage=rb.storage)
    stock.empty(), stock.extend(flat(3, first_id=2))
    assert set(ts.toy.spell(rb.sample(50)).split()) <= {"c0", "c1", "c2"} and len(rb) == 3


def test_the_picture_of_a_storage_leaves_such_slots_blank():
    assert [
        text.get_text() for text in ts.plot.storage(with_voids()).texts
    ] == "a2 a3 a4 a5".split()


def test_the_repair_stopped_at_any_line():
    for rb in each_line(lambda: with_voids(sample_unit=sequence(3)), lambda rb: sync(rb._records)):
        assert drawn(rb) == {"a2", "a3", "a4", "a5"}


def test_a_repair_keeps_the_memory_of_ids_within_its_bound(monkeypatch):
    monkeypatch.setattr(repair, "REMEMBERED", 2)
    rb = buffer(size=3)
    for ident in range(6):
        rb.extend(episodes(1, first_id=ident, finished=False))
    failing_write(rb, episodes(1, first_id=9))
    assert sorted(saved(rb)["trajectory_id"].tolist()) == [2, 3, 4, 5]


def test_empty_stopped_at_any_line():
    for rb in each_line(maker({}, flat(6)), lambda rb: rb.empty()):
        assert len(drawn(rb)) == len(rb) and len(rb) in (0, 6)
        rb.extend(flat(6, first_id=1))
        assert runs(rb) == ["b0 b1 b2 b3 b4 b5"]


def test_empty_stopped_at_any_line_remembers_an_episode_that_goes_on():
    data = flat(9).exclude(*COUNTS)
    for rb in each_line(maker({}, data[:6]), lambda rb: rb.empty()):
        assert len(drawn(rb)) == len(rb) and len(rb) in (0, 6)
        rb.extend(data[6:])
        assert not rb.episodes()["whole"].any()


def test_a_swap_of_samplers_stopped_at_any_line():
    for rb in each_line(
        lambda: buffer(flat(2)), lambda rb: rb.set_sampler(ts.PrioritizedSampler())
    ):
        assert ("priority_weight" in rb.sample(1)) == isinstance(rb.sampler, ts.PrioritizedSampler)


def test_a_priority_update_stopped_at_any_line():
    def make():
        rb = buffer(episodes(2), sampler=ts.PrioritizedSampler(alpha=1, eps=0))
        rb.batch = rb.sample(50).set("td_error", torch.ones(50))
        rb.batch["td_error"] += 2 * rb.batch["index"]
        return rb

    def update(rb):
        rb.update_tensordict_priority(rb.batch)
        rb.sample(1)  # This brings the trees up to date.

    found = set()
    for rb in each_line(make, update):
        priorities, batch = saved(rb)["priority"][:2], rb.sample(50)
        assert torch.equal(
            batch["anchor_probability"], (priorities / priorities.sum())[batch["index"]].float()
        )
        found.add(tuple(priorities.tolist()))
    assert found == {(1, 1), (1, 3)}


@pytest.mark.parametrize("how", ["loads", "load_state_dict"])
def test_a_load_stopped_at_any_line(how, tmp_path):
    other = maker({}, flat(2, 3, first_id=1))()
    other.dumps(tmp_path)
    state = tmp_path if how == "loads" else other.state_dict()
    old, new = {f"a{step}" for step in range(6)}, drawn(other)
    outcomes = []
    for rb in each_line(maker({}, flat(6)), lambda rb: getattr(rb, how)(state)):
        try:
            outcomes.append([old, new].index(drawn(rb)))
        except RuntimeError:
            outcomes.append("refuses")
            for use in (rb.state_dict, partial(rb.sample, 1), partial(rb.extend, flat(1))):
                with pytest.raises(RuntimeError, match="A load did not finish"):
                    use()
            if len(outcomes) % 2:
                rb.empty()
                assert not drawn(rb)
            getattr(rb, how)(state)
            assert drawn(rb) == new
    assert set(outcomes) == {0, 1, "refuses"}
    assert ts.PrioritizedSampler().state_dict(), "an interrupted load has emptied later states"


@pytest.mark.parametrize(
    "value", [torch.tensor([1, 2], dtype=torch.uint16), torch.ones(2, dtype=torch.bfloat16)]
)
@pytest.mark.parametrize("inference", [False, True])
def test_a_later_write_adds_a_key_of_any_dtype(value, inference):
    rb = buffer(episodes(3), size=5)
    with torch.inference_mode(inference):
        rb.extend(episodes(2, first_id=1).set("new", value))
    rb.extend(episodes(2, first_id=2).set("new", value))
    assert rb[:]["new"].tolist() == [*value.tolist(), 0, *value.tolist()]


def test_a_key_that_is_too_large_to_allocate_changes_nothing():
    rb = buffer(episodes(6), size=6)
    data = episodes(2, first_id=1).set("small", torch.ones(2))
    with pytest.raises(RuntimeError, match="allocate"):
        rb.extend(data.set("huge", torch.ones(1, 1).expand(2, 2**45)))
    assert runs(rb) == ["a0 a1 a2 a3 a4 a5"] and "small" not in rb[:]


@pytest.mark.parametrize("kind", ["first written in inference mode", "inference", "requires grad"])
def test_any_storage_leaf_can_be_written(kind):
    def data(ident):
        return episodes(3, first_id=ident).set("x", torch.full([3], ident, dtype=torch.bfloat16))

    with torch.inference_mode(kind != "requires grad"):
        first = data(0)
        first["x"].requires_grad_(kind == "requires grad")
        given = not kind.startswith("first")
        rb = ts.ReplayBuffer(storage=rl.TensorStorage(first)) if given else buffer(first, size=3)
    rb.extend(data(1))
    assert runs(rb) == ["b0 b1 b2"] and rb[:]["x"].tolist() == [1, 1, 1]


def stream(first_id):
    """Rollouts of 500 environments in which storing, committing and the rest each take a while."""
    rollout = environments(*[[1, 3]] * 500)
    for ident in itertools.count(first_id, 1000):
        data = rollout.clone()
        data[IDS] += ident
        data["observation"][..., 0] = data["next", "observation"][..., 0] = data[IDS]
        yield data


def assert_exact(rb):
    batch = rb.sample(3000, wait=True, timeout=60)
    assert not broken(batch).any()
    assert torch.equal(batch["observation"][..., 0].long(), batch[IDS])
    assert torch.equal(batch["observation"][..., 1:].long(), batch["step_count"])
    assert len(rb.eligible_anchors()) >= len(rb) - 2000


def test_real_interrupts():
    rb, rollouts = buffer(size=5000, sample_unit=sequence(3)), stream(0)
    writes = [next(rollouts) for _ in range(4)]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    rb.extend(writes[0])
    try:
        for delay in torch.rand(40).tolist():
            with interrupted():
                signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
                signal.setitimer(signal.ITIMER_REAL, 0.0005 + 0.002 * delay)
                for data in itertools.cycle(writes):
                    rb.extend(data)
            assert_exact(rb)
            assert len(rb.eligible_anchors()) == len(rb)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, previous)


def write_for_ever(rb, writes, started):
    for data in itertools.cycle(writes):
        rb.extend(data, source=os.getpid())
        started[0] = 1


@pytest.mark.linux
@pytest.mark.parametrize("sampler", [ts.RandomSampler, ts.PrioritizedSampler])
def test_real_kills(sampler):
    rollouts = stream(0)
    writes = [next(rollouts) for _ in range(4)]
    rb = buffer(*writes, size=5000, sampler=sampler(), sample_unit=sequence(3), shared=True)
    started, caught = torch.zeros(1).share_memory_(), 0
    for trial, delay in enumerate(torch.rand(300).tolist()):
        writer = multiprocessing.get_context("fork").Process(
            target=write_for_ever, args=(rb, writes, started.zero_()), daemon=True
        )
        writer.start()
        while not started.item() and writer.is_alive():
            time.sleep(0.001)
        time.sleep(0.003 * delay)
        writer.kill()
        writer.join()
        caught += rb._records.index.stage != 0
        assert_exact(rb)
        rb.extend(writes[0])
        assert len(rb.eligible_anchors()) == len(rb) == rb.stats()["size"] == 5000
        if trial >= 20 and caught >= 5:
            return
    pytest.fail("no writer was killed in the middle of a write")
