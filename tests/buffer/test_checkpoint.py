import io
import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import buffer, runs, sequence, spelled, stock_prioritized
from ..world import same

WRITES = environments([5, 9, 3, 15], [20, 12], pixels=True).exclude("step_count").split(4, 1)
WAYS = {
    "uniform": lambda: {"sample_unit": sequence(3, burn_in=2)},
    "prefetch": lambda: {"sample_unit": sequence(3), "prefetch": 2},
    "epochs": lambda: {"sampler": ts.SamplerWithoutReplacement(), "sample_unit": ts.NStep(2, 0.9)},
    "TorchRL's epochs": lambda: {
        "sampler": rl.SamplerWithoutReplacement(),
        "sample_unit": ts.Goal(0.9),
    },
    "priorities": lambda: {
        "sampler": ts.PrioritizedSampler(),
        "sample_unit": sequence(3, rollout_boundary="stop"),
    },
    "frames": lambda: {"frames": ts.FrameStack(3, store_next=False), "ndim": 2},
    "geometric": lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(2, 4, 0.8)},
}


def transfer(how, rb, target, folder):
    if how == "pickle":
        return pickle.loads(pickle.dumps(rb))
    if how == "dumps":
        rb.dumps(folder), target.loads(folder)
    else:
        torch.save(rb.state_dict(), file := io.BytesIO())
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    return target


@pytest.mark.parametrize("how", ["dumps", "state_dict", "pickle"])
@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_draws_what_an_unbroken_one_does(way, how, tmp_path):
    def make(seed):
        return buffer(
            size=26, batch_size=3, generator=torch.Generator().manual_seed(seed), **WAYS[way]()
        )

    def train(rb, writes):
        for data in writes:
            batch = rb.sample()
            rb.update_tensordict_priority(batch.set("td_error", batch["observation"].sum(-1)))
            rb.synchronize()
            rb.extend(data)
            yield batch

    unbroken, stopped = make(0), make(0)
    for rb in (unbroken, stopped):
        rb.extend(WRITES[0])
        list(train(rb, WRITES[1:5]))
    resumed = transfer(how, stopped, make(1), tmp_path)
    assert all(map(same, train(unbroken, WRITES[5:]), train(resumed, WRITES[5:])))
    assert runs(unbroken) == runs(resumed) if way != "frames" else same(unbroken[:], resumed[:])


def test_a_state_dict_is_a_snapshot_and_loads_with_weights_only():
    rb = buffer(episodes(4), size=4, sampler=ts.PrioritizedSampler())
    state = rb.state_dict()
    rb.extend(episodes(2, first_id=1))
    torch.save(state["trajsampling"], file := io.BytesIO())
    state["trajsampling"] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    rb.load_state_dict(state)
    assert runs(rb) == ["a0 a1 a2 a3"]


def test_a_memmap_storage_stays_on_disk(tmp_path):
    for how in ("dumps", "state_dict"):
        rb = transfer(
            how, buffer(episodes(3)), ts.ReplayBuffer(storage=rl.LazyMemmapStorage(100)), tmp_path
        )
        assert rb.storage[:].is_memmap() and runs(rb) == ["a0 a1 a2"]


@pytest.mark.parametrize("stock", [False, True])
def test_any_truncated_file_is_refused(stock, tmp_path):
    buffer(episodes(5), stock=stock).dumps(tmp_path)
    rb = buffer(episodes(2, first_id=1))
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(files) > 10
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match="truncated or damaged"):
            rb.loads(tmp_path)
        file.write_bytes(whole)
        assert runs(rb) == ["b0 b1"]


def test_damaged_labels_a_newer_format_and_no_checkpoint(tmp_path):
    rb = buffer(episodes(2))
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        rb.loads(tmp_path)
    rb.dumps(tmp_path)
    (labels,) = tmp_path.rglob("*.npz")
    labels.write_bytes(labels.read_bytes().replace(b"row", b"rob"))
    with pytest.raises(ValueError, match="checksum"):
        rb.loads(tmp_path)
    (tmp_path / "trajsampling.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(ValueError, match="newer.*Upgrade"):
        rb.loads(tmp_path)
    state = rb.state_dict()
    del state["trajsampling"]["arrays"]["step"]
    with pytest.raises(ValueError, match="checksum"):
        rb.load_state_dict(state)
    assert runs(rb) == ["a0 a1"]


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 50}, "holds 100 records"),
        ({"ndim": 2}, "ndim=1"),
        ({"step_key": None}, "step_key"),
        ({"sampler": ts.PrioritizedSampler()}, "sampler"),
        ({"frames": ts.FrameStack(2, store_next=False)}, "store_next"),
        ({}, "differ.*pixels"),
    ],
)
def test_a_mismatch_is_refused(options, message, how, tmp_path):
    rb = buffer(episodes(2, first_id=1, pixels=True), **options)
    with pytest.raises(ValueError, match=f"unchanged.*{message}"):
        transfer(how, buffer(episodes(5)), rb, tmp_path)
    assert runs(rb) == ["b0 b1"]


@pytest.mark.parametrize(
    "failing", ["numpy.savez", "os.replace", "torchrl.data.RoundRobinWriter.dumps"]
)
def test_a_failed_save_leaves_the_previous_one(failing, tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError("No space left")

    (tmp_path / "model.pt").write_text("mine")
    rb, loaded = buffer(episodes(2)), buffer()
    rb.dumps(tmp_path)
    rb.extend(episodes(1, first_id=1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(failing, full_disk)
        rb.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert runs(loaded) == ["a0 a1"]
    rb.dumps(tmp_path), loaded.loads(tmp_path)
    assert runs(loaded) == ["a0 a1", "b0"]
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "model.pt").read_text() == "mine"


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("counted", [False, True])
def test_a_wrapped_stock_checkpoint_loads_and_goes_on(how, used, counted, tmp_path):
    data = episodes(5, 5) if counted else episodes(5, 5).exclude("step_count")
    stock = buffer(data[:4], data[4:8], size=6, stock=True)
    rb = transfer(
        how, stock, buffer(*[data[:1]] * used, size=6, sample_unit=sequence(1, burn_in=1)), tmp_path
    )
    assert set(spelled(rb.sample(200))) == {"a2 a3", "a3 a4", "(b0) b0", "b0 b1", "b1 b2"}
    rb.extend(data[8:])
    assert runs(rb) == ["a4", "b0 b1 b2 b3 b4"]


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
def test_a_stock_checkpoints_priorities_carry_over(how, tmp_path):
    stock = buffer(episodes(2), stock=True, sampler=stock_prioritized())
    stock.update_priority(torch.arange(2), torch.tensor([1.0, 3.0]))
    rb = transfer(how, stock, buffer(sampler=ts.PrioritizedSampler(alpha=1)), tmp_path)
    assert rb.sample(99)["anchor_probability"].unique().tolist() == pytest.approx([0.25, 0.75])


def test_a_stock_checkpoint_that_cannot_be_indexed_is_refused(tmp_path):
    buffer(episodes(3), episodes(3)[1:], stock=True).dumps(tmp_path)
    rb = buffer(episodes(1, first_id=1))
    with pytest.raises(ValueError, match="stored twice"):
        rb.loads(tmp_path)
    assert runs(rb) == ["b0"]


def test_a_stock_buffer_loads_the_inner_folder(tmp_path):
    buffer(episodes(3)).dumps(tmp_path)
    stock = buffer(stock=True)
    stock.loads(next(tmp_path.glob("trajsampling-*")))
    assert same(stock[:], episodes(3))


def fixtures_buffer():
    unit = sequence(2, burn_in=1, episode_boundary="include_reset")
    frames = ts.FrameStack(2, store_next=False)
    return buffer(size=8, sampler=ts.PrioritizedSampler(), sample_unit=unit, frames=frames)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_saved_fixture_of_each_format_opens(version, tmp_path):
    """Never regenerate one. Each holds episodes of 4 and 3 steps and the start of a third, without
    step numbers, from source "actor"; the ring of 8 has wrapped, and b1 has priority 5."""
    shutil.unpack_archive(Path(__file__).parents[1] / f"released/format-{version}.zip", tmp_path)
    assert json.loads((tmp_path / "trajsampling.json").read_text())["format"] == version
    with np.load(next(tmp_path.rglob("*.npz")), allow_pickle=False) as arrays:
        assert all(array.dtype != object for array in arrays.values())
    rb = fixtures_buffer()
    rb.loads(tmp_path)
    batch = rb.sample(500)
    assert set(spelled(batch)) == {
        "a2 a3 b0",
        "a3 b0 b1",
        "b0 b1 b2",
        "b1 b2 c0",
        "b2 c0 c1",
        "c0 c1 (c1)",
    }
    row = batch[spelled(batch).index("b0 b1 b2")]
    assert row["anchor_probability"][0].item() == pytest.approx(0.5) and rb.sampler.alpha == 1
    assert row["next", "pixels"][:, :, 0, 0].tolist() == [[10, 11], [11, 12], [12, 13]]
    rb.extend(episodes(4, 3, 3, pixels=True).exclude("step_count")[9:], source="actor")
    assert runs(rb) == ["a2 a3", "b0 b1 b2", "c0 c1 c2"]


def named_oddly(*writes):
    """Names as LeRobot and dm_control have them, and a group with a dimension of its own."""
    rb = buffer()
    for data in writes:
        data = data.clone()
        for number, key in enumerate(["observation.state", "walker/joint pos", "100%25"]):
            data[key] = data["step_count"] + number
        data["team.a"] = TensorDict({"x.y": torch.rand(len(data), 2, 3)}, [len(data), 2])
        rb.extend(data)
    return rb


@pytest.mark.parametrize("how", ["dumps", "state_dict"])
@pytest.mark.parametrize("used", [[], [episodes(2)]], ids=["new", "used"])
def test_names_with_dots_slashes_and_spaces_come_back(how, used, tmp_path):
    rb = named_oddly(episodes(3, 2))
    loaded = transfer(how, rb, named_oddly(*used), tmp_path)
    assert set(loaded[:].keys(True)) == set(rb[:].keys(True)) and (loaded[:] == rb[:]).all()
    assert loaded[:]["team.a"].batch_size == (5, 2)


@pytest.mark.parametrize("key", ["shape", ("next", "device"), ("_type", "x")])
def test_a_name_that_the_files_would_lose_is_refused(key, tmp_path):
    rb = buffer(episodes(3).set(key, torch.arange(3)))
    with pytest.raises(ValueError, match="would lose.*state_dict"):
        rb.dumps(tmp_path)
    assert transfer("state_dict", rb, buffer(), None)[key].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32])
@pytest.mark.parametrize(
    "kind", [rl.LazyMemmapStorage, partial(rl.LazyTensorStorage, shared_init=True)]
)
def test_depth_images_in_a_storage_of_files(dtype, kind, tmp_path):
    rb, target = (ts.ReplayBuffer(storage=kind(9)) for _ in range(2))
    rb.extend(episodes(3).set("depth", torch.tensor([[0], [7], [60000]], dtype=dtype)))
    loaded = transfer("dumps", rb, target, tmp_path)
    assert loaded.windows([2, 1])["depth"].tolist() == [[60000], [7]]
