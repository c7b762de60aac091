"""What the package assumes of TorchRL's and TensorDict's private attributes."""

import threading

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl

import trajsampling as ts
from trajsampling.adapter import buffers as of_buffers
from trajsampling.adapter import samplers as of_samplers
from trajsampling.adapter import storages as of_storages
from trajsampling.adapter.saved import read_dict
from trajsampling.checkpoint import stock
from trajsampling.toy import environments, episodes

from ..helpers import buffer, stock_prioritized
from ..world import same


def test_assembling_and_listing_a_tensordict():
    entries = {"a": torch.zeros(2, 3)}
    data = of_storages.assemble(entries, torch.Size([2, 3]), None, [None, "time"])
    assert same(data, TensorDict(entries, [2, 3])) and data.names == [None, "time"]
    assert of_storages.leaves(data, {}) == entries and data[0].shape == (3,)


@pytest.mark.parametrize("compilable", [False, True])
def test_our_bookkeeping_equals_a_stock_writes(compilable):
    def books(rb):
        storage = rb.storage
        counts = (
            of_storages.revision(storage),
            of_storages.newest_row(storage),
            of_storages.rows_written(storage),
        )
        return (
            *counts,
            len(storage),
            rb.writer.state_dict()["_cursor"],
            of_storages.buffers_of(storage) == [rb],
        )

    writes = environments([6], [6]).split(3, 1)
    for kind in (ts.ReplayBuffer, rl.TensorDictReplayBuffer):
        storage = rl.LazyTensorStorage(8, ndim=2, compilable=compilable)
        rb = kind(storage=storage, compilable=compilable)
        for data in writes:
            rb.extend(data.clone())
        assert books(rb) == (2, 1, 6, 8, 2, True) and storage._mutation_revision == 2


def test_allocating_and_sharing():
    storage = rl.LazyTensorStorage(5)
    assert of_storages.contents(storage) is None
    of_storages.allocate(storage, episodes(1)[0])
    of_storages.share_storage(storage)
    assert (
        of_storages.contents(storage).shape == (5,)
        and of_storages.contents(storage)["action"].is_shared()
    )


def test_a_given_2d_storage_is_resized_to_count_records():
    storage = rl.TensorStorage(environments([2], [2], [2]), ndim=2)
    assert storage.max_size == 3
    of_storages.settle_size(storage, 6)
    assert len(storage) == 6 and storage.shape == (3, 2)


def test_generations():
    rb = buffer(episodes(2), stock=True, writer=rl.RoundRobinWriter(track_generations=True))
    of_buffers.bump_generations(rb.writer, torch.tensor([1]))
    assert rb.writer.generations_of(torch.arange(3)).tolist() == [0, 1, -1]


def test_priority_masses():
    rb = buffer(episodes(2), stock=True, sampler=stock_prioritized(alpha=0.5))
    rb.update_priority(torch.arange(2), torch.tensor([4.0, 9.0]))
    assert of_samplers.priority_masses(rb.sampler, torch.arange(2)).tolist() == pytest.approx(
        [2, 3]
    )


def test_a_prioritized_sampler_that_fails_is_no_reason_to_skip():
    class Failing(rl.PrioritizedSampler):
        def __init__(self, **options):
            raise RuntimeError("another cause")

    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    with pytest.raises(BaseException) as caught:  # A skip is no Exception.
        stock_prioritized(Failing)
    assert caught.type is RuntimeError


def test_both_kinds_of_stock_checkpoint(tmp_path):
    rb = buffer(episodes(2), episodes(2), size=3, stock=True)
    rb.dumps(tmp_path)
    for saved in (stock.read_folder(tmp_path), read_dict(rb.state_dict(), [])):
        assert saved[1:5] == (3, 1, 4, None) and same(saved.contents, rb[:])


def test_generator_unit_and_rehearsal():
    generator = torch.Generator()
    rb = buffer(
        episodes(3),
        stock=True,
        generator=generator,
        sampler=rl.SamplerWithoutReplacement(),
        transform=len,
    )
    assert of_samplers.generator_of(rb) is of_samplers.generator_of(rb.sampler) is generator
    assert of_buffers.unit_of(rb) is None
    data, info = next(of_buffers.rehearse(rb, 3))
    assert torch.equal(data["step_count"][:, 0], info["index"]) and not rb.sampler.ran_out


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("options", [{}, {"wait": True}])
def test_samples_are_counted_on_the_short_path_as_on_torchrls(options, ndim):
    rb = buffer(episodes(5), ndim=ndim)
    rb.sample(3, **options), rb.sample(4, **options)
    assert (rb.stats()["sample_calls"], rb.stats()["samples_returned"]) == (2, 7)
    rb.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        rb.sample(1, **options)


def test_the_prefetch_queue():
    rb = buffer(episodes(50), batch_size=4, prefetch=3)
    assert rb._next_prefetched() is None
    rb.sample()
    assert torch.equal(rb._next_prefetched()["index"], rb.sample()["index"])
    assert rb._prefetch_executor._max_workers == 1
    of_samplers.limit_prefetch(rb.sampler, 1)
    with rb._dropping_prefetched():
        assert rb.stats()["prefetch_queue_size"] == 0
    rb.sample()
    assert rb.stats()["prefetch_queue_size"] == 1


@pytest.mark.parametrize("guard", ["_changing", "_paused", "_current"])
def test_our_locks_are_the_ones_that_torchrl_takes(guard):
    rb = buffer(episodes(2), sampler=rl.SliceSampler(slice_len=1))
    sampler = threading.Thread(target=rb.sample, args=[1])
    with getattr(rb, guard)():
        sampler.start()
        sampler.join(0.05)
        assert sampler.is_alive()
    sampler.join()


def test_a_write_wakes_torchrls_waiters():
    rb = buffer(sampler=rl.SliceSampler(slice_len=2))
    threading.Timer(0.05, rb.extend, [episodes(2)]).start()
    assert rb.sample(2, wait=True, timeout=30)["step_count"].flatten().tolist() == [0, 1]
