"""Small things that many tests need."""

from collections import Counter
from functools import partial

import pytest
import torch
from scipy.stats import chisquare
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, PrioritizedSampler, TensorDictReplayBuffer
from torchrl.data.replay_buffers.samplers import prioritized
from torchrl.envs import Compose, GymEnv, SerialEnv, TransformedEnv

import trajsampling as ts
from trajsampling.store import columns, fused

IDS = ("collector", "traj_ids")


def buffer(*writes, size=100, ndim=1, stock=False, **options):
    make = TensorDictReplayBuffer if stock else ts.ReplayBuffer
    rb = make(storage=LazyTensorStorage(size, ndim=ndim), **options)
    for data in writes:
        rb.extend(data.clone())
    return rb


def stock_prioritized(cls=PrioritizedSampler, **options):
    if prioritized.SumSegmentTreeFp32 is None:  # TorchRL's own mark of a failed import
        pytest.skip("TorchRL's compiled extension does not load with this torch")
    return cls(**{"max_capacity": 100, "alpha": 0.7, "beta": 1.0} | options)


def windows(*writes, unit=None, **options):
    """Every window of this unit, spelled, in the order of its anchor's slot."""
    unit = unit or ts.Trajectory(partial=True, layout="batch_time")
    rb = buffer(
        *writes, sampler=ts.SamplerWithoutReplacement(shuffle=False), sample_unit=unit, **options
    )
    return spelled(rb.sample(1000))


def spelled(batch):
    return ts.toy.spell(batch).split("\n")


def saved(rb):
    """The arrays of the buffer's checkpoint, whose names are documented."""
    return rb.state_dict()["trajsampling"]["arrays"]


def runs(rb):
    """The buffer's runs, spelled and sorted."""
    arrays, found, previous = saved(rb), [], None
    labels = zip(arrays["row"].tolist(), arrays["step"].tolist(), strict=True)
    for (row, step), slot in sorted((label, slot) for slot, label in enumerate(labels)):
        if row >= 0:
            found += [[]] if previous != (row, step - 1) else []
            found[-1].append(slot)
            previous = row, step
    return sorted(ts.toy.spell(rb.storage[:].reshape(-1)[slots]) for slots in found)


def assert_follows(draws, law):
    """A chi-square test of `draws` against `law`, a dict of weights."""
    counts = Counter(torch.as_tensor(draws).flatten().tolist())
    assert set(counts) <= {value for value, weight in law.items() if weight}
    values = [value for value, weight in law.items() if weight]
    scale = counts.total() / sum(law.values())
    assert min(law[value] for value in values) * scale >= 10, "too few draws to tell"
    assert chisquare([counts[v] for v in values], [law[v] * scale for v in values]).pvalue > 1e-4


def cartpoles(count=4, *transforms):
    env = SerialEnv(count, partial(GymEnv, "CartPole-v1")) if count else GymEnv("CartPole-v1")
    env = TransformedEnv(env, Compose(*transforms))
    env.set_seed(0)
    return env


def collect(env, frames=64, batches=6, policy=None, **options):
    collector = Collector(
        env, policy, frames_per_batch=frames, total_frames=frames * batches, **options
    )
    data = [batch if batch is None else batch.clone() for batch in collector]
    collector.shutdown()
    return data


def broken(batch):
    """Windows in which a valid step does not start where the one before it ended."""
    follows = (batch["next", "observation"][:, :-1] == batch["observation"][:, 1:]).all(-1)
    valid = batch["validity_mask"]
    return (~follows & valid[:, :-1] & valid[:, 1:]).any(1)


def sequence(length=8, **options):
    return ts.Sequence(length, layout="batch_time", **options)


def bound_at(call, rb):
    """The buffer, set to bind its programs at this call. With `inf` it takes the general way."""
    for programs in (rb._appender.programs, rb._sampling.programs):
        programs.bind_at_call = call
    return rb


def failing_write(rb, data, **options):
    """Store the first column and fail, on both tries."""
    original = columns.Columns.write

    def fail(self, entries, *arguments):
        original(self, dict([next(iter(entries.items()))]), *arguments)
        raise MemoryError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(columns.Columns, "write", fail)
        patch.setattr(fused.WriteProgram, "stage", lambda *_: False)
        rb.extend(data, **options)
