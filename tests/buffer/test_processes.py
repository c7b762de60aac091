"""Real multi-process collectors, and plain processes, on one buffer."""

import copy
import os
import signal
import tempfile
import threading
import time
from functools import partial

import pytest
import torch
from torch import multiprocessing
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyMemmapStorage, LazyTensorStorage
from torchrl.envs import GymEnv, SerialEnv

import trajsampling as ts
from trajsampling.toy import episodes

from ..helpers import broken, buffer, runs, saved, sequence

make_env = partial(SerialEnv, 2, partial(GymEnv, "CartPole-v1"))


@pytest.mark.parametrize("collector_class", [MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("sampler", [ts.RandomSampler, ts.PrioritizedSampler])
def test_no_window_is_mixed(collector_class, shared, sampler):
    """Eight cases of 20,000 windows or more."""
    rb = buffer(
        size=500, sampler=sampler(), sample_unit=sequence(burn_in=4, bootstrap=3), batch_size=1000
    )
    collector = collector_class(
        [make_env] * 2,
        frames_per_batch=64,
        total_frames=64 * 24,
        replay_buffer=rb if shared else None,
    )
    checked = 0
    try:
        for data in collector:
            if not shared:
                rb.extend(data)
            batch = rb.sample(wait=True, timeout=60)
            assert not broken(batch).any()
            rb.update_tensordict_priority(batch.set("td_error", torch.rand(batch.shape)))
            checked += len(batch)
    finally:
        collector.shutdown()
    assert checked >= 20_000 and len(rb) == 500 and batch["validity_mask"].all(1).any()


def serve(rb, pipe):
    while True:
        start, stop, source = pipe.recv()
        rb.extend(
            episodes(9)[start:stop].set("td_error", torch.full([stop - start], 3.0)), source=source
        )
        pipe.send("written")


@pytest.mark.parametrize("shared_init", [False, True])
def test_the_learner_catches_up_cheaply_and_survives_a_killed_worker(
    shared_init, monkeypatch, tmp_path
):
    def make(**options):
        sampler = ts.PrioritizedSampler(alpha=1)
        return ts.ReplayBuffer(sampler=sampler, sample_unit=sequence(2, burn_in=1), **options)

    rb = make(storage=LazyTensorStorage(5000, shared_init=shared_init), shared=True)
    old = episodes(*[4] * 1000, first_id=1)
    if not shared_init:
        rb.extend(old)
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("spawn").Process(
        target=serve, args=(rb, theirs), daemon=True
    )
    worker.start()

    def ask(*request):
        ours.send(request)
        assert ours.poll(120) and ours.recv() == "written"

    try:
        ask(0, 3, "worker")
        if shared_init:
            rb.extend(old)
        rb.sample(8)
        tested, original = [], ts.EligibleAnchors._test
        monkeypatch.setattr(
            ts.EligibleAnchors, "_test", lambda self, s: tested.append(len(s)) or original(self, s)
        )
        ask(3, 6, "worker")
        rb.sample(1)
        assert 0 < sum(tested) < 20
        batch = rb.sample(20_000)
        assert "a3 a4 a5" in ts.toy.spell(batch) and not broken(batch).any()
    finally:
        worker.kill()
        worker.join()

    rb.dumps(tmp_path)
    resumed = make(storage=LazyTensorStorage(5000))
    resumed.loads(tmp_path)
    for one in (rb, resumed):  # What the worker knew of its ids lives on, as do its priorities.
        one.extend(episodes(9)[6:], source="worker")
        assert "a0 a1 a2 a3 a4 a5 a6 a7 a8" in runs(one)
        assert saved(one)["highest_priority"] == 3


def write_when_told(rb, pipe):
    pipe.send("ready"), pipe.recv()
    rb.extend(episodes(2, first_id=1))
    pipe.send("written")
    with rb._current():
        pipe.send("holding"), pipe.recv()


@pytest.mark.linux
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_lock_survives_a_cleaned_temporary_folder_and_a_kill(method, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        rb = buffer(episodes(3), shared=True)
    for file in tmp_path.iterdir():
        file.unlink()
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context(method).Process(target=write_when_told, args=(rb, theirs))
    worker.start()
    try:
        assert ours.poll(120) and ours.recv() == "ready"
        with rb._current():
            ours.send("write")
            assert not ours.poll(0.5)
        assert [ours.recv(), ours.recv()] == ["written", "holding"]
        (reader := threading.Thread(target=rb.sample, args=[1], daemon=True)).start()
        reader.join(0.2)
        assert reader.is_alive()
    finally:
        worker.kill()
        worker.join()
    reader.join(60)
    assert not reader.is_alive() and runs(rb) == ["a0 a1 a2", "b0 b1"]


@pytest.mark.linux
def test_two_buffers_that_two_processes_hold_crosswise_are_no_deadlock():
    """Each process has a thread in one buffer, and a second thread that waits for the other."""
    first, second = (buffer(episodes(1), shared=True) for _ in range(2))
    barrier = multiprocessing.get_context("fork").Barrier(2)

    def cross(held, wanted, ident):
        writer = threading.Thread(target=wanted.extend, args=[episodes(1, first_id=ident)])
        with held._current():
            barrier.wait(60)
            writer.start()
            time.sleep(0.3)
        writer.join()

    worker = multiprocessing.get_context("fork").Process(target=cross, args=(second, first, 1))
    worker.start()
    cross(first, second, 2)
    worker.join()
    assert (runs(first), runs(second)) == (["a0", "b0"], ["a0", "c0"])


def in_a_process(work):
    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join(60)
    worker.kill()
    return worker.exitcode


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.linux
@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
def test_a_worker_that_is_killed_while_it_allocates_blocks_no_other(kind):
    rb = ts.ReplayBuffer(storage=kind(9, shared_init=True), shared=True)

    def killed():
        allocate = LazyMemmapStorage._init_standard
        LazyMemmapStorage._init_standard = lambda *given: die(allocate(*given))
        rb.extend(episodes(1))

    assert in_a_process(killed) == -signal.SIGKILL
    assert in_a_process(lambda: rb.extend(episodes(2, first_id=1))) == 0
    assert runs(rb) == ["b0 b1"]


EDITS = {  # Each edit, and the slots that it does not touch.
    "set_": (lambda rb: rb.set_("x", torch.ones(4)), []),
    "update_": (lambda rb: rb.update_({"x": torch.ones(4), "y": torch.ones(4)}), []),
    "set_at_": (lambda rb: rb.set_at_("x", torch.ones(2), torch.tensor([0, -1])), [1, 2]),
    "set_at_ a mask": (lambda rb: rb.set_at_("x", torch.ones(1), torch.arange(4) == 1), [0, 2, 3]),
}


@pytest.mark.linux
@pytest.mark.parametrize("name", EDITS)
def test_no_record_of_an_edit_that_was_killed_is_drawn(name):
    edit, untouched = EDITS[name]
    rb = buffer(episodes(4).update({"x": torch.zeros(4), "y": torch.zeros(4)}), shared=True)

    def killed():
        rb.storage._bump_mutation_revision = die  # TorchRL calls this after storing the values.
        edit(rb)

    assert in_a_process(killed) == -signal.SIGKILL
    assert rb.eligible_anchors().tolist() == untouched


def test_an_edit_that_is_refused_changes_nothing():
    rb = buffer(episodes(3).update({"x": torch.zeros(3), "y": torch.zeros(3, 2)}))
    with pytest.raises(ValueError, match="'y' is stored with shape"):
        rb.update_({"x": torch.ones(3), "y": torch.ones(3, 5)})
    with pytest.raises((RuntimeError, ValueError)):
        rb.set_("y", torch.ones(3, 5))
    assert rb[:]["x"].tolist() == [0, 0, 0] and rb.eligible_anchors().tolist() == [0, 1, 2]


@pytest.mark.linux
def test_priorities_are_common_to_all_processes_and_an_epoch_is_not():
    rb = buffer(episodes(4), shared=True, sampler=ts.PrioritizedSampler(alpha=1, eps=0))
    epochs = rb.view(sampler=ts.SamplerWithoutReplacement(shuffle=False))
    rb.sample(1)

    def work():
        rb.update_priority(torch.tensor([0]), torch.tensor([7.0]))
        assert epochs.sample(2)["index"].tolist() == [0, 1]

    assert in_a_process(work) == 0
    assert rb.sample(99)["anchor_probability"].unique().tolist() == pytest.approx([0.1, 0.7])
    assert epochs.sample(2)["index"].tolist() == [0, 1]


@pytest.mark.linux
def test_a_dataloaders_worker_cannot_write():
    rb = buffer(episodes(3), batch_size=1)
    loader = torch.utils.data.DataLoader(
        rb.as_dataset(num_batches=1),
        batch_size=None,
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda batch: rb.extend(episodes(1, first_id=1)),
    )
    with pytest.raises(RuntimeError, match="Only the process that built"):
        list(loader)
    assert runs(rb) == ["a0 a1 a2"]


@pytest.mark.linux
@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("writes", [0, 5])
def test_another_process_cannot_change_an_unshared_buffer(kind, writes):
    """It shares TorchRL's counters, but has neither the lock nor perhaps the records."""
    rb = ts.ReplayBuffer(storage=kind(100))
    for number in range(writes):
        rb.extend(episodes(2, first_id=number))
    state = rb.state_dict()

    def work():
        write, load = (
            partial(rb.extend, episodes(2, first_id=9)),
            partial(rb.load_state_dict, state),
        )
        for change in (write, load, rb.empty, rb.share):
            with pytest.raises(RuntimeError, match="shared=True"):
                change()
        own = copy.deepcopy(rb)
        with pytest.raises(RuntimeError, match="shared=True"):
            ts.ReplayBuffer(storage=rb.storage).extend(episodes(2, first_id=9))
        own.extend(episodes(2, first_id=9))
        assert len(own) == 2 * writes + 2

    assert in_a_process(work) == 0
    rb.extend(episodes(1, first_id=7))
    assert len(rb) == 2 * writes + 1 and runs(rb)[-1] == "h0"


@pytest.mark.linux
def test_a_process_cannot_be_the_first_to_write_without_shared_init():
    rb = buffer(shared=True)

    def work():
        with pytest.raises(RuntimeError, match="shared_init=True"):
            rb.extend(episodes(2))

    assert in_a_process(work) == 0 and len(rb) == 0


@pytest.mark.linux
@pytest.mark.parametrize("kind, text", [(LazyTensorStorage, False), (LazyMemmapStorage, True)])
def test_a_forked_copy_can_be_read_until_records_are_appended(kind, text):
    rb, turn = ts.ReplayBuffer(storage=kind(100)), multiprocessing.get_context("fork").Barrier(2)
    first, second = (episodes(3, first_id=number) for number in range(2))
    rb.extend(first.set_non_tensor("task", "a") if text else first)

    def work():
        turn.wait(60)
        assert ts.toy.spell(rb.windows([2, 0])) == "a2 a0"
        turn.wait(60), turn.wait(60)
        for read in (partial(rb.sample, 1), lambda: rb[:], partial(copy.deepcopy, rb)):
            with pytest.raises(RuntimeError, match="cannot see later writes"):
                read()

    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    rb.write_back(rb.windows([0]), ["action"]), turn.wait(60), turn.wait(60)
    rb.extend(second.set_non_tensor("task", "b") if text else second), turn.wait(60)
    worker.join(60)
    assert worker.exitcode == 0
