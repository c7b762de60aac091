"""What fields read, and what views and mixes cost."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torchrl.data import TensorStorage

import trajsampling as ts

from .buffers import MILLION, Filled, Results, geometric_sampler, sequence
from .timing import Contender, race
from .workload import BATCH, Stream


def _sample(reader: Any) -> Contender:
    return Contender(lambda _: reader.sample())


def _records(count: int, **options: Any) -> Any:
    stream = Stream(**options)
    return stream.interleaved(count // stream.envs)


def _buffer(data: Any, unit: Any, **options: Any) -> ts.ReplayBuffer:
    options = {"sample_unit": unit, "batch_size": BATCH} | options
    return ts.ReplayBuffer(storage=TensorStorage(data), **options)


def chunks(peers: Any) -> Results:
    data = _records(16_000)
    images = data["pixels"] = torch.randint(256, (len(data), 3, 96, 96), dtype=torch.uint8)
    actions, unit = data["action"], ts.Offsets({"pixels": [-1, 0], "action": range(-1, 15)})
    slots = _buffer(
        data.clone(False).set("slot", torch.arange(len(data))).exclude("pixels"),
        ts.Offsets({"slot": range(-1, 15)}),
    )

    def rows(size: int) -> tuple[torch.Tensor, torch.Tensor]:
        chunk = slots.sample(size)["slot"]
        return chunk[:, :2].flatten(), chunk.flatten()

    with_next = data.clone(False).set(("next", "pixels"), images.clone())
    window = ts.Sequence(15, burn_in=1, layout="batch_time")
    for size in (BATCH, 4 * BATCH):
        contenders = {
            "Offsets": _sample(_buffer(data, unit, batch_size=size)),
            "Offsets, only those keys": _sample(
                _buffer(data, unit, batch_size=size, keys=["pixels", "action"])
            ),
            "two index_selects": Contender(
                lambda at: (images.index_select(0, at[0]), actions.index_select(0, at[1])),
                partial(rows, size),
            ),
            "Offsets, with a stored next image": _sample(_buffer(with_next, unit, batch_size=size)),
            "Sequence": _sample(_buffer(data, window, batch_size=size)),
        }
        yield f"Two images and 16 actions, batch of {size}", race(contenders, rounds=25)


def stored_states(peers: Any) -> Results:
    data, window = _records(64_000), ts.Sequence(80, burn_in=40, layout="batch_time")
    states = data.clone(False).update({key: torch.rand(len(data), 1, 512) for key in "hc"})
    unit = window.with_fields(ts.NStep(5, 0.997))
    cases = {
        "no state": (data, unit),
        "AtStart": (states, unit.with_fields(ts.AtStart("h", "c"))),
        "read in full": (states, unit),
    }
    contenders = {
        name: _sample(_buffer(*case, sampler=ts.PrioritizedSampler()))
        for name, case in cases.items()
    }
    yield "R2D2 with a stored LSTM state", race(contenders, rounds=25)


def returns(peers: Any) -> Results:
    contenders = {}
    for episode, lengths in ((1000, (1, 20, 100)), (100, (20,)), (27_000, (20,))):
        rb = _buffer(_records(MILLION, episode=episode, kind="scalar"), None)
        ends = rb["next", "done"].flatten().nonzero()[:, 0]
        for length in lengths:
            window = ts.Sequence(length, layout="batch_time")
            units = {"plain": window, "ReturnToGo": window.with_fields(ts.ReturnToGo(0.99))}
            if (episode, length) == (1000, 20):
                units["a sum for each position"] = window.with_fields(ts.NStep(episode, 0.99))
            for name, unit in units.items():
                view = rb.view(sample_unit=unit)
                if name == "ReturnToGo":  # The race is of later samples, so sum every episode now.
                    view.windows(ends)
                contenders[f"{length} of {episode:,} steps, {name}"] = _sample(view)
    yield "Returns-to-go", race(contenders)


def _four_views(rb: Any) -> list[Any]:
    return [
        rb.view(sample_unit=sequence(episode_boundary="stop")),
        rb.view(sample_unit=ts.Goal(), where=("next", "done")),
        rb.view(sampler=ts.PrioritizedSampler()),
        rb.view(sampler=geometric_sampler()),
    ]


def views(peers: Any) -> Results:
    alone, viewed, sampled = (Filled(MILLION) for _ in range(3))
    _unsampled, once = _four_views(viewed.rb), _four_views(sampled.rb)  # alive through the race
    for view in once:
        view.sample()
    contenders = {
        "no view": alone.write(8),
        "four views": viewed.write(8),
        "four views, sampled once": sampled.write(8),
    }
    yield "Write 64 records beside views", race(contenders, rounds=25)


def mixes(peers: Any) -> Results:
    rb = Filled(MILLION, sample_unit=sequence(), batch_size=200).rb
    contenders = {"one buffer": _sample(rb)}
    for count in (1, 2, 100):
        mix = ts.Mix([rb.view() for _ in range(count)], [1] * count, batch_size=200)
        contenders[f"Mix of {count}"] = _sample(mix)
    yield "200 windows from buffers of one process", race(contenders)
