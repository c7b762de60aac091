import base64
import dataclasses
import io
import itertools
import json

import pytest
import torch
from bs4 import BeautifulSoup
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot
from torchrl import data as rl
from torchrl.data.replay_buffers.sample_units import Sequence as StockSequence
from torchrl.envs import CatFrames

import trajsampling as ts
from trajsampling.toy import environments, episodes

from .helpers import IDS, buffer, sequence
from .world import same

INTERLEAVED = environments([8], [8]).transpose(0, 1).reshape(-1)


def test_mixed_windows_in_a_stock_buffer():
    data = environments([8], [8]).reshape(2, 2, 4).transpose(0, 1).reshape(-1)
    report = ts.audit(
        buffer(data, stock=True, sample_unit=StockSequence(2), batch_size=500), windows=20_000
    )
    assert (report.records, report.trajectories, report.runs, report.holes) == (16, 2, 2, 0)
    assert report.windows == 20_000 and report.mixed == pytest.approx(2 / 16, abs=0.01)


def test_windows_that_jump_a_hole():
    rb = buffer(
        episodes(6)[[0, 1, 2, 4, 5]], stock=True, sampler=rl.SliceSampler(slice_len=2, traj_key=IDS)
    )
    report = ts.audit(rb, batch_size=1000, windows=10_000)
    assert (report.runs, report.holes, report.mixed) == (2, 1, 0)
    assert report.out_of_order == pytest.approx(1 / 4, abs=0.02)


def test_steps_that_are_never_drawn():
    stack = ts.windowed(CatFrames(4, dim=-3, in_keys=["pixels"]))
    rb = rl.ReplayBuffer(
        storage=rl.TensorStorage(episodes(9, 9, pixels=True)),
        sampler=ts.SliceSampler(slice_len=4),
        transform=stack,
    )
    report = ts.audit(rb, batch_size=2000)
    assert report.never_drawn == (0, 1, 2) and "never drawn:  steps 0 to 2" in str(report)
    unit = StockSequence(2, bootstrap=1, episode_boundary="stop")
    assert ts.audit(
        buffer(episodes(5, 9), stock=True, sample_unit=unit), batch_size=500
    ).ends_never_drawn


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {
            "sample_unit": ts.Sequence(3, burn_in=2, dilation=2),
            "sampler": ts.SamplerWithoutReplacement(),
        },
        lambda: {
            "sample_unit": sequence(4, episode_boundary="include_reset"),
            "sampler": ts.PrioritizedSampler(),
        },
        lambda: {"sample_unit": ts.Trajectory()},
        lambda: {"sampler": ts.SliceSampler(slice_len=4, strict_length=False)},
        lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(2, 3, 0.8)},
    ],
)
def test_our_buffers_are_clean_and_left_as_they_were(options, ndim):
    writes = environments([3, 5], [8]).split(2, 1)
    rb, twin = (
        buffer(*writes, ndim=ndim, batch_size=8, generator=torch.Generator(), **options())
        for _ in "ab"
    )
    rb.sample(), twin.sample()
    state, report = torch.get_rng_state(), ts.audit(rb, windows=500)
    assert (report.mixed, report.out_of_order, report.never_drawn) == (0, 0, ())
    assert torch.equal(state, torch.get_rng_state()) and same(rb.sample(), twin.sample())


def test_n_step_targets_with_several_rewards_in_each_record():
    data = episodes(4, 3).set(("next", "reward"), torch.ones(7, 3))
    assert ts.audit(buffer(data, sample_unit=ts.NStep(2, 0.5), batch_size=5)).mixed == 0


def test_the_pictures_show_the_ring_the_runs_the_lengths_and_the_coverage():
    data = episodes(6, 4, 4, 2, finished=False)[[0, 1, 2, 4, *range(5, 16)]]  # without a3
    rb = buffer(data, sampler=ts.SamplerWithoutReplacement(), sample_unit=sequence(2))
    ring, runs, lengths, coverage = ts.audit(rb, batch_size=15).plot().axes
    colours = [tuple(cell) for cell in ring.images[0].get_array()[0]]
    assert [len(list(same)) for _, same in itertools.groupby(colours)] == [5, 4, 4, 2]
    bars = [[tuple(p.get_extents().intervalx) for p in row.get_paths()] for row in runs.collections]
    assert sorted(bars[0]) == [(0, 3), (4, 6)] and bars[1:] == [[(0, 2)], [(0, 4)], [(0, 4)]]
    assert [bar.get_height() for bar in lengths.patches] == [0, 0, 0, 0, 2]
    learned = coverage.patches[0].get_data().values  # The first step of a run has one window.
    assert (learned / learned[0]).tolist() == pytest.approx([1, 2, 2, 2, 1, 2])


@pytest.mark.parametrize("stock", [False, True])
def test_the_pictures_mark_a_break(stock):
    writes = episodes(5, finished=False), episodes(3, first_id=1)
    uncounted = [data.exclude("step_count", ("next", "step_count")) for data in writes]
    rb = buffer(*(data.set(IDS, data[IDS] * 0) for data in uncounted), stock=stock)
    report = ts.audit(rb, batch_size=100)
    ring, runs, *_ = report.plot().axes
    assert report.breaks == 1 and ring.lines[0].get_xydata().tolist() == [[4.5, 0]]
    assert sum(len(line.get_xdata()) for line in runs.lines) == 1


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_notebook_shows_a_large_buffers_report_once_as_text_and_one_image(ndim):
    data = environments(*[[700, 300]] * 30)
    report = ts.audit(buffer(*data.split(50, 1), size=24_000, ndim=ndim), batch_size=2000)
    shown = BeautifulSoup(DisplayFormatter().format(report)[0]["text/html"], "html.parser")
    assert shown.pre.text == str(report) and not pyplot.get_fignums()
    png = base64.b64decode(shown.img["src"].partition(",")[2])
    assert pyplot.imread(io.BytesIO(png)).std() > 0.1
    assert json.loads(json.dumps(dataclasses.asdict(report)))["records"] == 24_000


@pytest.mark.parametrize(
    ("options", "batch_size"),
    [
        ({"slice_len": 4, "span": True}, 40),
        ({"slice_len": 4, "span": (2, 0)}, 40),
        ({"num_slices": 3, "span": True}, 12),
        ({"slice_len": 8, "strict_length": False, "truncated_key": ("next", "cut")}, 40),
    ],
)
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
def test_stock_slices_of_any_length_are_told_apart(options, batch_size):
    sampler = rl.SliceSampler(traj_key=IDS, **options)
    rb = buffer(episodes(6, 9, 7, 12), stock=True, sampler=sampler)
    report = ts.audit(rb, batch_size=batch_size, windows=200)
    assert (report.mixed, report.out_of_order) == (0, 0)


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
def test_uneven_stock_slices_without_end_marks_are_refused():
    sampler = rl.SliceSampler(slice_len=8, traj_key=IDS, strict_length=False, truncated_key=None)
    with pytest.raises(ValueError, match="Give the sampler a truncated_key"):
        ts.audit(buffer(episodes(6, 9), stock=True, sampler=sampler), batch_size=40)


def test_a_mix_is_audited_by_its_members():
    mix = ts.Mix([buffer(episodes(3)), buffer(episodes(4))], [1, 1], batch_size=4)
    with pytest.raises(TypeError, match="Of a Mix, pass a member"):
        ts.audit(mix)
