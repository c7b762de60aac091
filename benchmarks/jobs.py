"""The benchmark's jobs. Each yields (title, figures by contender)."""

from __future__ import annotations

import itertools
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torchrl import data as rl
from torchrl.data.replay_buffers.sample_units import Sequence as StockSequence
from torchrl.envs import CatFrames

import trajsampling as ts
from trajsampling.index.arrays import geometric

from .buffers import MILLION, OURS, Filled, Results, geometric_sampler, sequence
from .timing import Contender, race
from .workload import BATCH, FUTURE, HISTORY, IDS, WINDOW, Stream, wrong_in, wrong_stacks


def stock_slices(size: int, ndim: int, sampler: Any = rl.SliceSampler, **options: Any) -> Filled:
    sampler = sampler(slice_len=WINDOW, traj_key=IDS, **options)
    return Filled(size, stock=True, ndim=ndim, sampler=sampler, batch_size=BATCH * WINDOW)


def stock_sequence(size: int, ndim: int, **options: Any) -> Filled:
    unit = StockSequence(FUTURE, burn_in=HISTORY, bootstrap=1)
    return Filled(size, stock=True, ndim=ndim, sample_unit=unit, **options)


def windows(peers: Any) -> Results:
    for size in (1000, 10**5, MILLION):
        buffers: dict[str, Any] = {
            f"ts {name}": Filled(size, **OURS[name]()) for name in ("sequence", "geometric")
        }
        buffers["TorchRL SliceSampler, 2-D, cached"] = stock_slices(size, 2, cache_values=True)
        buffers["TorchRL SliceSampler, fragmented"] = stock_slices(size, 1, fragmented=True)
        buffers["TorchRL Sequence, 2-D"] = stock_sequence(size, 2)
        buffers["TorchRL Sequence, 1-D"] = stock_sequence(size, 1)
        if peers:
            buffers["flashbax"] = peers.Flashbax(size)
        gathers = {
            f"index_select, {name} rows": buffers[f"ts {name}"].gather()
            for name in ("sequence", "geometric")
        }
        yield (
            f"Sample, {size:,} records",
            race({k: b.sample() for k, b in buffers.items()} | gathers, rounds=25),
        )
        yield (
            f"Write 64 then sample, {size:,} records",
            race({k: b.write_then_sample() for k, b in buffers.items()}),
        )


def scaling(peers: Any) -> Results:
    for episode, (name, options) in itertools.product((200, 10), OURS.items()):
        contenders = {
            f"{size:,} records": Filled(
                size, Stream(episode=episode, kind="scalar"), **options()
            ).write_then_sample()
            for size in (10**5, MILLION, 10**7)
        }
        yield (
            f"Scaling of write then sample: {name}, {episode}-step episodes",
            race(contenders, turn=0.1),
        )


def other_paths(peers: Any) -> Results:
    paths: dict[str, Callable[[], dict[str, Any]]] = {
        "Transition": lambda: {},
        "NStep": lambda: {"sample_unit": ts.NStep(3, 0.99)},
        "Goal": lambda: {"sample_unit": ts.Goal(0.99, p_random=0.3)},
        "Trajectory": lambda: {"sample_unit": ts.Trajectory(), "batch_size": 16},
        "Sequence, stop, stride 16": lambda: {
            "sample_unit": sequence(episode_boundary="stop", stride=16)
        },
        "Sequence, include_reset": lambda: {
            "sample_unit": sequence(episode_boundary="include_reset")
        },
        "Sequence, rollouts padded": lambda: {"sample_unit": sequence(rollout_boundary="pad")},
        "Sequence, epochs": lambda: {
            "sample_unit": sequence(),
            "sampler": ts.SamplerWithoutReplacement(),
        },
        "SliceSampler": lambda: {
            "sampler": ts.SliceSampler(slice_len=WINDOW),
            "batch_size": BATCH * WINDOW,
        },
    }
    contenders = {
        f"{name}, {size:,} records": Filled(
            size, Stream(kind="scalar"), check=None, **options()
        ).write_then_sample()
        for name, options in paths.items()
        for size in (10**5, MILLION)
    }
    yield "Write 64 then sample, other samplers and units", race(contenders)


def wide_write(peers: Any) -> Results:
    make = partial(Filled, 4096 * 256)
    contenders = {
        "ts": make(Stream(envs=4096), sample_unit=sequence()).write(1),
        "TorchRL": make(Stream(envs=4096), stock=True).write(1),
    }
    yield "Write one step of 4,096 environments", race(contenders, rounds=25)


def joins(peers: Any) -> Results:
    """Each write, with its joins checked and with its labels trusted."""
    for title, size, steps, stream in (
        ("one step of vectors", 10**5, 1, {"envs": 1}),
        ("8 x 8 steps of vectors", 10**5, 8, {}),
        ("8 x 128 steps of vectors", 10**5, 128, {}),
        ("one step of 4,096 environments", 4096 * 256, 1, {"envs": 4096}),
        ("one step of images", 20_000, 1, {"envs": 1, "kind": "pixels"}),
        ("8 x 8 steps of images", 20_000, 8, {"kind": "pixels"}),
    ):
        contenders = {
            name: Filled(size, Stream(**stream), join_keys=keys).write(steps)
            for name, keys in (("checked", ...), ("trusted", ()))
        }
        yield f"Checking joins: {title}", race(contenders, rounds=50, turn=0.02)


def single_steps(peers: Any) -> Results:
    contenders = {
        name: Filled(MILLION, Stream(envs=1), stock=stock, batch_size=256).add_then_sample()
        for name, stock in (("ts", False), ("TorchRL", True))
    }
    ours = Filled(MILLION, Stream(envs=1), batch_size=256)
    contenders["ts, NumPy values"] = ours.add_numpy_then_sample()
    if peers:
        contenders["cpprb"] = peers.cpprb_single_steps(MILLION)
    yield "Write one step, sample 256 transitions", race(contenders, rounds=25)


def prioritized(peers: Any) -> Results:
    exponents = {"max_capacity": MILLION, "alpha": 0.6, "beta": 0.4}
    buffers: dict[str, Any] = {
        "ts": Filled(MILLION, **OURS["prioritized"]()),
        "TorchRL PrioritizedSampler, Sequence": stock_sequence(
            MILLION, 2, sampler=rl.PrioritizedSampler(**exponents)
        ),
        "TorchRL PrioritizedSliceSampler": stock_slices(
            MILLION, 2, rl.PrioritizedSliceSampler, cache_values=True, **exponents
        ),
    }
    if peers:
        buffers["flashbax"] = peers.Flashbax(MILLION, prioritized=True)
    contenders = {name: buffer.sample_then_update() for name, buffer in buffers.items()}
    if peers:
        contenders["cpprb"] = peers.cpprb_prioritized(MILLION)
    yield "Prioritized sequences: sample then update", race(contenders, rounds=25)


def frames(peers: Any) -> Results:
    def check(batch: Any) -> float:
        return wrong_stacks(batch["pixels"][:, :, 0, 0], batch["step_count"])

    def make(**options: Any) -> Filled:
        return Filled(20_000, Stream(kind="pixels"), check=check, batch_size=32, **options)

    ours = make(frames=ts.FrameStack(4))
    transform, sampler = CatFrames(
        4, dim=-3, in_keys=["pixels"], out_keys=["stack"], reset_key="_reset"
    ).make_rb_transform_and_sampler(32, traj_key=IDS, cache_values=True)
    helper = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(20_000, ndim=2),
        sampler=sampler,
        transform=transform,
        batch_size=32,
    )
    Stream(kind="pixels").fill(helper, 20_000)

    def rows() -> torch.Tensor:
        return (torch.randint(19_996, (32, 1)) + torch.arange(4)).reshape(-1)

    contenders = {
        "ts": ours.sample(),
        "ts, store_next=False": make(frames=ts.FrameStack(4, store_next=False)).sample(),
        "two index_selects": ours.gather(["pixels", ("next", "pixels")], rows),
        "TorchRL CatFrames helper": Contender(
            lambda _: helper.sample(),
            wrong=lambda batch: check(batch.set("pixels", batch["stack"])),
        ),
    }
    if peers:
        contenders["cpprb"] = peers.cpprb_frames(20_000)
    yield "Frame stacks", race(contenders, rounds=25)

    def adding(**options: Any) -> Contender:
        filled = Filled(20_000, Stream(envs=1, kind="pixels"), frames=ts.FrameStack(4, **options))
        return Contender(filled.rb.add, filled.stream.numpy_step)

    contenders = {"ts": adding(), "ts, store_next=False": adding(store_next=False)}
    yield "Write one step of frames", race(contenders)

    def held(options: dict[str, Any]) -> dict[str, float]:
        tracemalloc.start()
        rb = make(frames=ts.FrameStack(4, **options)).rb
        total = tracemalloc.get_traced_memory()[0] + rb.storage[:].bytes()
        tracemalloc.stop()
        if kept := rb._records.boundary_frames:
            total += sum(frames.nbytes for frames in kept.frames.values())
        return {"value": round(total / (20_000 * 84 * 84), 3)}

    yield (
        "Bytes per byte of frames",
        {"ts": held({}), "ts, store_next=False": held({"store_next": False})},
    )


def first_index(peers: Any) -> Results:
    data = Filled(MILLION, stock=True).rb.storage[:].exclude("index")

    def ours(storage: Any) -> Any:
        return ts.ReplayBuffer(storage=storage, sample_unit=sequence()).sample(BATCH)

    def theirs(storage: Any) -> Any:
        sampler = rl.SliceSampler(slice_len=WINDOW, traj_key=IDS, fragmented=True)
        return rl.TensorDictReplayBuffer(storage=storage, sampler=sampler).sample(BATCH * WINDOW)

    runs = {"ts": ours, "TorchRL SliceSampler, fragmented": theirs}
    contenders = {
        name: Contender(run, partial(rl.TensorStorage, data), wrong_in)
        for name, run in runs.items()
    }
    yield "First sample of a filled storage", race(contenders, rounds=7)


def offset_draw(peers: Any) -> Results:
    def draw(most: int) -> Contender:
        return Contender(
            partial(geometric, ratio=0.9, most=np.full(1, float(most))),
            partial(np.random.rand, 1),
        )

    yield "Offset draw", race({f"max_future {most}": draw(most) for most in (32, 4096)}, turn=0.01)


def memory(peers: Any) -> Results:
    """All that NumPy and Python hold for a buffer. Its storage is torch's, and is not traced."""
    figures = {}
    for episode, name in (
        (200, "sequence"),
        (200, "geometric"),
        (200, "prioritized"),
        (10, "sequence"),
        (1, "sequence"),
    ):
        tracemalloc.start()
        filled, turns = Filled(MILLION, Stream(episode=episode, kind="scalar"), **OURS[name]()), 1
        for goal in (2, 100):
            for _ in range((goal - turns) * 10):
                filled.rb.extend(filled.stream.take(MILLION // 80))
            filled.rb.sample()
            held, turns = tracemalloc.get_traced_memory()[0], goal
            figures[f"{name}, {episode}-step episodes, {goal} turns"] = {
                "value": round(held / MILLION, 1)
            }
        tracemalloc.stop()
    yield "Bytes of index and labels per record", figures


def cuda(peers: Any) -> Results:
    if torch.cuda.is_available():
        buffers = {
            f"ts {name}": Filled(MILLION, device="cuda", **options())
            for name, options in OURS.items()
        }
        buffers["ts geometric, compiled"] = Filled(
            MILLION, device="cuda", sampler=geometric_sampler(compile=True)
        )
        contenders = {name: buffer.sample() for name, buffer in buffers.items()}
        yield "Sample on CUDA", race(contenders | {"index_select": buffers["ts sequence"].gather()})
