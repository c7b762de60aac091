"""Pictures of a buffer and its samples. Each function takes an optional ``ax`` and returns it.

The strips have a cell per record, and a colour of its own for each of up to 16 trajectories. Where
there is room a cell is also labelled with its trajectory and step, so nothing depends on telling
colours apart.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy
from tensordict import NestedKey, TensorDictBase

from .audit import indexed
from .index.arrays import Array
from .store.keys import DONE_KEY, TRAJ_KEY
from .store.values import integers
from .toy import _name

__all__ = ["masks", "offsets", "storage", "windows"]

# The first five follow Okabe and Ito's palette for colour-blind readers. Black is legible on all.
_COLOURS = (
    "#56B4E9 #E69F00 #2DBE96 #CC79A7 #F0E442 #A9A9F5 #F0705A #BBBBBB "
    "#A5D65B #FFB8D9 #7FE8E8 #B8926A #6F8FF0 #FFCF9E #9AA83A #D08CFF"
).split()
_MOST_CELLS = 4096
_SLOTS_PER_LINE = 20
_LABEL_POINTS = 9


def _colours(ids: Array) -> dict[int, str]:
    """Each id keeps its colour from figure to figure, unless another in this figure has it."""
    count, chosen = len(_COLOURS), dict[int, str]()
    for ident in np.unique(ids).tolist():
        choices = [_COLOURS[(ident + shift) % count] for shift in range(count)]
        taken = set(chosen.values())
        chosen[ident] = next((colour for colour in choices if colour not in taken), choices[0])
    return chosen


def _strip(
    ax: Axes | None,
    ids: Array,
    steps: Array | None,
    shown: Array,
    valid: Array,
    pale: Array,
    marked: Array,
) -> Axes:
    rows, columns = ids.shape
    if ids.size > _MOST_CELLS:
        raise ValueError(
            f"{ids.size:,} cells are over the limit of {_MOST_CELLS:,}. Draw a smaller part."
        )
    labels = {
        cell: str(ident) if steps is None else _name(int(ident), int(steps[cell]))
        for cell, ident in np.ndenumerate(ids)
        if shown[cell]
    }
    needed = columns * 0.09 * max([3, *map(len, labels.values())])  # inches, at full size
    if ax is None:
        width = min(max(min(0.42 * columns + 1, 7.2), needed / 0.77, 5), 18)
        ax = pyplot.subplots(figsize=(width, min(0.36 * rows + 1.2, 12)), layout="constrained")[1]
    points = _LABEL_POINTS * min(1, ax.bbox.width / ax.figure.dpi / needed)
    colours = _colours(ids[shown])
    for (y, x), ident in np.ndenumerate(ids):
        colour = np.array(to_rgb(colours.get(ident, "white")))
        style: dict[str, Any] = {
            "facecolor": 0.6 + 0.4 * colour if pale[y, x] else colour,
            "linewidth": 0,
        }
        if not shown[y, x]:
            style = {"facecolor": "white", "edgecolor": "#CCCCCC"}
        elif not valid[y, x]:
            style = {"facecolor": "white", "edgecolor": "#CCCCCC", "hatch": "////"}
        elif marked[y, x]:
            style |= {"edgecolor": "black", "linewidth": 2}
        ax.add_patch(Rectangle((x - 0.44, y - 0.42), 0.88, 0.84, **style))
        if shown[y, x] and points >= 3 and rows <= 32:
            ink = "black" if valid[y, x] else "#444444"
            ax.text(x, y, labels[y, x], ha="center", va="center", size=points, color=ink)
    ax.set(
        xlim=(-0.55, columns - 0.45),
        ylim=(rows - 0.45, -0.55),
        yticks=range(0, rows, 1 + rows // 16),
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def storage(
    rb: Any,
    *,
    ax: Axes | None = None,
    traj_key: NestedKey | None = TRAJ_KEY,
    step_key: Any = ...,
    done_key: NestedKey | None = DONE_KEY,
) -> Axes:
    """A buffer's records in slot order; ours or TorchRL's. A 2-D storage has a row per environment.

    Without ``ax``, a 1-D storage of up to 640 slots is drawn in lines of 20. The three keys say
    where a stock buffer has its labels, as for :func:`~trajsampling.audit`.

    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(4))
    >>> _ = rb.extend(ts.toy.episodes(2, 1))
    >>> [text.get_text() for text in ts.plot.storage(rb).texts]
    ['a0', 'a1', 'b0']

    This stock buffer has its ids under ``"episode"``, and is drawn from them and its done flags:

    >>> from torchrl.data import ReplayBuffer, TensorStorage
    >>> data = ts.toy.episodes(1, 2).rename_key_(("collector", "traj_ids"), "episode")
    >>> stock = ReplayBuffer(storage=TensorStorage(data))
    >>> ax = ts.plot.storage(stock, traj_key="episode", step_key=None, done_key=("next", "done"))
    >>> [text.get_text() for text in ax.texts]
    ['a0', 'b0', 'b1']
    """
    records = indexed(rb, traj_key, step_key, done_key)
    index, width = records.index, records.columns.width
    size = index.capacity if index.capacity <= 2 * len(index) else len(index)
    labels = index.state.labels[:size].reshape(-1, width).T
    rows, steps = labels["trajectory"], labels["step"]
    wraps = ax is None and width == 1 and _SLOTS_PER_LINE < size <= 32 * _SLOTS_PER_LINE
    if wraps:
        empty = np.full(-size % _SLOTS_PER_LINE, -1)
        rows, steps = (np.append(a, empty).reshape(-1, _SLOTS_PER_LINE) for a in (rows, steps))
    ids = index.state.table["id"][rows]
    if len(np.unique(ids[rows >= 0])) < len(np.unique(rows[rows >= 0])):  # Ids collide: renumber.
        ids = np.unique(np.where(rows < 0, rows.max(), rows), return_inverse=True)[1].reshape(
            rows.shape
        )
    nothing = np.zeros(rows.shape, bool)
    ax = _strip(ax, ids, steps, rows >= 0, rows >= 0, nothing, nothing)
    if wraps:
        ax.set(ylabel="slot")
        ax.yaxis.set_major_formatter(lambda line, _: f"{line * _SLOTS_PER_LINE:.0f}")
        ax.xaxis.set_major_formatter("+{x:.0f}")
    elif width == 1:
        ax.set(xlabel="slot", yticks=[])
    else:
        ax.set(xlabel="time slot", ylabel="environment")
    return ax


def windows(
    batch: TensorDictBase,
    *,
    traj_key: NestedKey = TRAJ_KEY,
    step_key: NestedKey | None = "step_count",
    ax: Axes | None = None,
) -> Axes:
    """A ``[B, T]`` batch with a row per window, or a flat batch in one row.

    Padding is hatched, the anchor is outlined, and burn-in and bootstrap are pale. With
    ``step_key=None`` the cells show ids alone.

    >>> [text.get_text() for text in ts.plot.windows(ts.toy.environments([2], [2])).texts]
    ['a0', 'a1', 'b0', 'b1']
    """
    if batch.ndim not in (1, 2):
        raise ValueError(f"Expected a batch of shape [B, T] or [T], not {list(batch.shape)}.")
    shape, flat = (-1, batch.shape[-1]), batch.reshape(-1)

    def grid(key: NestedKey) -> Array:
        if key not in flat.keys(True):
            raise KeyError(f"The batch has no {key!r}. Name its traj_key and step_key (or None).")
        return integers(key, flat[key].long()).reshape(shape)

    ids = grid(traj_key)
    everything = np.ones(ids.shape, bool)
    valid = grid("validity_mask") > 0 if "validity_mask" in flat else everything
    learning = grid("learning_mask") > 0 if "learning_mask" in flat else valid
    marked = ~everything
    if "anchor_index" in flat and "index" in flat:
        same = (flat["index"] == flat["anchor_index"]).reshape(len(flat), -1).all(1)
        marked = same.numpy(force=True).reshape(shape) & valid
    ax = _strip(
        ax, ids, None if step_key is None else grid(step_key), everything, valid, ~learning, marked
    )
    ax.set_xlabel("position", loc="left")
    ax.set(ylabel="window") if batch.ndim == 2 else ax.set(yticks=[])
    kinds: dict[str, tuple[Array, dict[str, Any]]] = {
        "anchor": (marked, {"facecolor": _COLOURS[0], "edgecolor": "black", "linewidth": 2}),
        "burn-in or bootstrap": (valid & ~learning, {"facecolor": "#BBE1F6"}),
        "padding": (~valid, {"facecolor": "white", "edgecolor": "#CCCCCC", "hatch": "////"}),
    }
    if handles := [
        Patch(label=name, **style) for name, (cells, style) in kinds.items() if cells.any()
    ]:
        ax.legend(
            handles=handles,
            loc="upper right",
            bbox_to_anchor=(1, 0),
            bbox_transform=offset_copy(ax.transAxes, ax.get_figure(root=True), y=-0.2),
            ncols=3,
            frameon=False,
            columnspacing=1,
            handlelength=1.2,
            prop={"size": _LABEL_POINTS},
            borderpad=0,
        )
    return ax


def _over_exact(ax: Axes | None, sampled: Array, exact: Any, draws: int, **labels: str) -> Axes:
    """The band is three standard errors of a share of so many independent draws."""
    ax = ax or pyplot.subplots(figsize=(6.4, 3), layout="constrained")[1]
    ax.bar(np.arange(len(sampled)), sampled, color=_COLOURS[0], label="sampled")
    if exact is not None:
        law = np.asarray(exact, float)
        x, band = np.arange(len(law)), 3 * np.sqrt((law * (1 - law)).clip(0) / draws)
        label = "exact, ± 3 standard errors"
        ax.errorbar(x, law, band, fmt="o", color="black", markersize=3, capsize=6, label=label)
        ax.legend(frameon=False)
    ax.set(**labels)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def offsets(values: Any, *, exact: Any = None, ax: Axes | None = None) -> Axes:
    """A histogram of sampled offsets, under the ``exact`` probabilities of 0, 1, 2, ... if given.

    Their error band assumes independent draws, so give a batch's shared offset only once.

    >>> [float(bar.get_height()) for bar in ts.plot.offsets([0, 0, 0, 1]).patches]
    [0.75, 0.25]
    """
    drawn = torch.as_tensor(values).numpy(force=True).reshape(-1)
    if not drawn.size or drawn.min() < 0:
        raise ValueError("Give at least one offset, and leave out the negative ones.")
    shares = np.bincount(drawn) / len(drawn)
    return _over_exact(ax, shares, exact, len(drawn), xlabel="offset", ylabel="probability")


def masks(
    batches: TensorDictBase | Iterable[TensorDictBase],
    *,
    key: NestedKey = "validity_mask",
    exact: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """How often the mask ``key`` is true at each position of ``[B, T]`` batches, under ``exact``.

    The error band counts each window as one draw, or each batch if its windows share a
    ``future_offset``.

    >>> mask = torch.tensor([[True, True], [True, False]])
    >>> batch = TensorDict(validity_mask=mask, batch_size=[2, 2])
    >>> [float(bar.get_height()) for bar in ts.plot.masks(batch).patches]
    [1.0, 0.5]
    """
    batches = [batches] if isinstance(batches, TensorDictBase) else list(batches)
    rows = torch.cat([batch[key] for batch in batches])
    if rows.ndim != 2:
        raise ValueError('Masks must be [B, T]. Sample with layout="batch_time".')
    shares = rows.cpu().double().mean(0).numpy(force=True)
    draws = sum(1 if "future_offset" in batch else len(batch) for batch in batches)
    return _over_exact(ax, shares, exact, draws, xlabel="position", ylabel=f"share of {key}")
