"""These run wherever a GPU is present."""

import pytest
import torch
from torchrl.data import LazyTensorStorage

import trajsampling as ts
from trajsampling.store import columns
from trajsampling.toy import environments

from ..helpers import broken, sequence
from ..world import same

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
WRITES = environments([7, 13] * 5, [20] * 5, pixels=True).split(10, 1)
ways = pytest.mark.parametrize(
    "options",
    [
        lambda: {"sample_unit": sequence(4, burn_in=2), "sampler": ts.PrioritizedSampler()},
        lambda: {"sample_unit": ts.NStep(3, 0.5), "frames": ts.FrameStack(3, store_next=False)},
        lambda: {
            "sample_unit": ts.Goal(0.9, p_random=0.3),
            "frames": ts.FrameStack(2, padding="constant"),
        },
        lambda: {"sample_unit": ts.Trajectory(), "sampler": ts.SamplerWithoutReplacement()},
        lambda: {"sampler": ts.SliceSampler(slice_len=4)},
        lambda: {
            "sample_unit": ts.Sequence(3, complete=True, layout="batch_time").with_fields(
                ts.Offsets({"pixels": [-1, 2]}), ts.AtStart("action"), ts.Goal(strategy="episode")
            )
        },
        lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(2, 4, 0.9)},
    ],
)


def make(device, options, generator="cpu"):
    storage = LazyTensorStorage(120, device=device)
    return ts.ReplayBuffer(
        storage=storage, batch_size=8, generator=torch.Generator(generator), **options
    )


def without_synchronising(rb):
    torch.cuda.set_sync_debug_mode("error")
    try:
        return rb.sample()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@gpu
@ways
def test_samples_stay_on_the_device_and_equal_the_cpus(options):
    device, host = make("cuda", options()), make("cpu", options())
    for data in WRITES:
        device.extend(data), host.extend(data)
        batch = without_synchronising(device)
        assert all(leaf.is_cuda for leaf in batch.values(True, True))
        assert same(batch.cpu(), host.sample())


@gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_geometric_kernel_with_a_cuda_generator(compiled):
    rb = make(
        "cuda",
        {"sampler": ts.GeometricTrajectoryWindowSampler(2, 4, 0.9, compile=compiled)},
        "cuda",
    )
    rb.extend(WRITES[0]), rb.sample()
    for data in WRITES[1:]:
        rb.extend(data)
        one, other = without_synchronising(rb), without_synchronising(rb)
        assert not broken(one).any() and not same(one, other)


@ways
def test_the_paths_that_a_gpu_takes_agree_on_the_cpu(options, monkeypatch):
    """Without NumPy views every entry is a tensor, as on a device."""
    host, expected = make("cpu", options()), []
    for data in WRITES:
        host.extend(data)
        expected.append(host.sample())
    monkeypatch.setattr(columns, "_viewable", lambda leaf: False)
    rb = make("cpu", options())
    for data, batch in zip(WRITES, expected, strict=True):
        rb.extend(data)
        assert not rb._records.columns.views and same(rb.sample(), batch)


@ways
def test_sampling_reads_no_stored_value_on_the_host(options):
    """A meta storage has no values, so any read of one would raise."""
    settings = options()
    if settings.get("frames"):
        settings["frames"].store_next = True  # Writing compares frames otherwise.
    rb = make("meta", settings)
    for data in WRITES:
        rb.extend(data)
        assert all(leaf.is_meta for leaf in rb.sample().values(True, True))
