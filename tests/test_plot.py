import pytest
import torch
from matplotlib import pyplot

import trajsampling as ts
from trajsampling.toy import environments, episodes

from .helpers import IDS, buffer, sequence

INTERLEAVED = environments([8], [8]).transpose(0, 1).reshape(-1)


def test_plots_draw_on_the_given_axes_and_mark_padding_and_anchors():
    rb = buffer(
        episodes(2),
        sample_unit=sequence(2, burn_in=1),
        sampler=ts.SamplerWithoutReplacement(shuffle=False),
    )
    batch, (_, axes) = rb.sample(2), pyplot.subplots(4)
    assert ts.plot.windows(batch, ax=axes[0]) is axes[0]
    assert [bool(cell.get_hatch()) for cell in axes[0].patches] == [1, 0, 0, 0, 0, 1]
    assert [cell.get_linewidth() == 2 for cell in axes[0].patches] == [0, 1, 0, 0, 1, 0]
    assert ts.plot.storage(buffer(INTERLEAVED[:3], stock=True), ax=axes[1]) is axes[1]
    assert [text.get_text() for text in axes[1].texts] == ["a0", "b0", "a1"]
    assert list(ts.plot.offsets([0, 1], exact=[0.4, 0.6], ax=axes[2]).lines[0].get_ydata()) == [
        0.4,
        0.6,
    ]
    assert [bar.get_height() for bar in ts.plot.masks([batch], ax=axes[3]).patches] == [0.5, 1, 0.5]
    with pytest.raises(ValueError, match="smaller part"):
        ts.plot.windows(episodes(5000))


@pytest.mark.parametrize("ids", [range(16), [0, 8, 16, 32, 160], [3, 19, 4, 1000]])
def test_no_two_trajectories_share_a_colour(ids):
    data = torch.cat([episodes(1, first_id=ident) for ident in ids])
    for ax in (ts.plot.windows(data), ts.plot.storage(buffer(data, size=len(ids)))):
        assert len({cell.get_facecolor() for cell in ax.patches}) == len(ids)


def test_a_trajectory_keeps_its_colour_from_figure_to_figure():
    together, alone = (ts.plot.windows(episodes(1, 1, 1)[start:]) for start in (0, 2))
    assert together.patches[2].get_facecolor() == alone.patches[0].get_facecolor()


def test_a_long_storage_is_drawn_in_lines_with_full_size_labels():
    rb = buffer(episodes(45), size=45)
    ax = ts.plot.storage(rb)
    assert [text.get_text() for text in ax.texts] == [f"a{step}" for step in range(45)]
    assert ax.texts[41].get_position() == (1, 2) and ax.figure.get_figwidth() < 7.4
    assert {text.get_size() for text in ax.texts} == {9}
    assert ts.plot.storage(rb, ax=pyplot.subplots()[1]).texts[41].get_position() == (41, 0)


def band(ax):
    return [(top[1] - bottom[1]) / 2 for bottom, top in ax.collections[0].get_segments()]


def test_an_exact_law_has_a_band_of_three_standard_errors():
    assert band(ts.plot.offsets([0, 1] * 50, exact=[0.5, 0.5])) == pytest.approx([0.15, 0.15])
    windows = buffer(episodes(9), sample_unit=sequence(2)).sample(100)
    assert band(ts.plot.masks(windows, exact=[1, 0.9])) == pytest.approx([0, 0.09])
    rb = buffer(episodes(9), sampler=ts.GeometricTrajectoryWindowSampler(0, 1, 0.5))
    batches = (rb.sample(8) for _ in range(100))  # Each has one offset, so is one draw.
    assert band(ts.plot.masks(batches, exact=[1, 0.5])) == pytest.approx([0, 0.15])


def test_a_stock_storage_is_drawn_by_the_given_keys():
    data = INTERLEAVED[:4].clone().rename_key_(IDS, "episode")
    ax = ts.plot.storage(buffer(data, stock=True), traj_key="episode")
    assert [text.get_text() for text in ax.texts] == ["a0", "b0", "a1", "b1"]
