"""An ArrayStorage gives the batches of a tensor storage, straight from real files."""

import copy
import pickle
import tracemalloc
from functools import partial
from math import inf

import h5py
import numpy as np
import pyarrow
import pytest
import torch
import zarr
from pyarrow import parquet
from torch.utils.data import DataLoader
from torchrl import data as rl

import trajsampling as ts
from trajsampling.store import fingerprints

from ..helpers import bound_at, sequence
from ..runners import execute_alone
from ..world import same


def columns(count=60):
    rng, rows = np.random.default_rng(0), np.arange(count)
    return {
        "state": rng.random((count, 3), "f4"),
        "pixels": rng.integers(256, size=(count, 1, 4, 4), dtype="u1"),
        "actions": rng.random((count, 2)),
        "rewards": rng.random(count, "f4"),
        "terminals": np.isin(rows, [6, 30]),
        "timeouts": np.isin(rows, [19, 20, 44]),
        "train": rows % 3 > 0,
    }


def arguments(found):
    found = {name: found[name] for name in columns()}
    return {"observations": {key: found.pop(key) for key in ("state", "pixels")}} | found


def in_memmaps(data, folder):
    for name, column in data.items():
        np.save(folder / name, np.concatenate([column[:2], column]))
    return {name: np.load(folder / f"{name}.npy", mmap_mode="r")[2:] for name in data}


def in_hdf5(data, folder):
    options = {"pixels": {"compression": "gzip"}, "state": {"chunks": (7, 3)}}
    with h5py.File(folder / "data.h5", "w") as file:
        for name, column in data.items():
            file.create_dataset(name, data=column, **options.get(name, {}))
    return h5py.File(folder / "data.h5")


def in_zarr(data, folder):
    group = zarr.open_group(folder / "data.zarr", mode="w")
    for name, column in data.items():
        group.create_array(name, data=column, chunks=(32, *column.shape[1:]))
    return zarr.open_group(folder / "data.zarr", mode="r")


def in_parquet(data, folder):
    def as_arrow(column):
        kind = pyarrow.from_numpy_dtype(column.dtype)
        for _ in column.shape[1:]:
            kind = pyarrow.list_(kind)
        return pyarrow.array(column.tolist(), kind)

    table = pyarrow.table({name: as_arrow(column) for name, column in data.items()})
    parquet.write_table(table, folder / "data.parquet", row_group_size=25)
    return parquet.read_table(folder / "data.parquet")


class Decoder:
    """It gives tensors, takes only slices, and notes the rows that it is asked for."""

    def __init__(self, column):
        self.column, self.shape, self.dtype, self.read = column, column.shape, column.dtype, []

    def __getitem__(self, rows):
        self.read += range(rows.start, rows.stop)
        return torch.tensor(self.column[rows])


def each(convert):
    return lambda data, folder: {name: convert(column) for name, column in data.items()}


FORMATS = {
    "numpy": each(np.asarray),
    "fortran": each(np.asfortranarray),
    "tensors": each(torch.from_numpy),
    "memmap": in_memmaps,
    "hdf5": in_hdf5,
    "zarr": in_zarr,
    "parquet": in_parquet,
    "decoder": each(Decoder),
}
GOALS = partial(ts.Goal, keys=["state"])
READERS = {
    "transitions": dict,
    "keys": lambda: {"keys": ["action"], "where": "train"},
    "sequences": lambda: {"sample_unit": ts.Sequence(4, burn_in=2, bootstrap=1)},
    "resets": lambda: {"sample_unit": sequence(episode_boundary="include_reset")},
    "trajectories": lambda: {"sample_unit": ts.Trajectory()},
    "r2d2": lambda: {
        "sampler": ts.PrioritizedSampler(),
        "sample_unit": sequence(3).with_fields(ts.NStep(3, 0.5), ts.AtStart("state")),
    },
    "returns": lambda: {"sample_unit": ts.ReturnToGo(0.9)},
    "hiql": lambda: {
        "sample_unit": ts.Transition().with_fields(
            GOALS(0.9, p_current=0.2, p_random=0.3, out_key="value"),
            GOALS(strategy="episode"),
            ts.Offsets({"state": 5}, out_key="sub"),
        )
    },
    "chunks": lambda: {
        "sampler": ts.SamplerWithoutReplacement(),
        "sample_unit": ts.Offsets({"pixels": [-1, 0], "action": range(8)}),
    },
    "frames": lambda: {"frames": ts.FrameStack(3), "sample_unit": ts.NStep(2, 0.5)},
    "padded frames": lambda: {"frames": ts.FrameStack(3, padding="constant")},
    "slices": lambda: {"sampler": ts.SliceSampler(slice_len=3)},
    "geometric": lambda: {"sampler": ts.GeometricTrajectoryWindowSampler(2, 4, 0.7)},
    "torchrl": lambda: {"sampler": rl.SamplerWithoutReplacement()},
}


def reader(storage, **options):
    generator = torch.Generator().manual_seed(0)
    return ts.ReplayBuffer(storage=storage, batch_size=12, generator=generator, **options)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_reader_gives_the_batches_of_a_tensor_storage(kind, tmp_path):
    given, data = (
        arguments(FORMATS[kind](columns(), tmp_path)),
        ts.from_arrays(**arguments(columns())),
    )
    assert same(ts.from_arrays(**given), data)
    for name, options in READERS.items():
        ours = reader(ts.ArrayStorage(**given), **options())
        theirs = reader(rl.TensorStorage(data), **options())
        if theirs._sampling:
            bound_at(inf, theirs)
        for _ in range(4):
            batch, expected = ours.sample(), theirs.sample()
            assert same(batch, expected), name
            assert all(v.dtype == expected[k].dtype for k, v in batch.items(True, True)), name
        if kind in ("numpy", "memmap") and name in (
            "sequences",
            "r2d2",
            "hiql",
            "chunks",
            "frames",
        ):
            assert any(ours._sampling.programs.values()), name
    for index in (slice(None), slice(3, 50, 7), -1, [3, -2], torch.tensor([[1, 2], [5, 1]])):
        assert same(ours[index], theirs[index])
    assert same(ours.episodes(), theirs.episodes())


def test_only_flags_are_read_on_opening_and_only_a_batch_s_rows_later():
    given = each(Decoder)(columns(), None)
    rb = reader(ts.ArrayStorage(**arguments(given)), keys=["pixels", ("next", "pixels")])
    assert all(set(given[name].read) == {0} for name in ("state", "pixels", "actions", "rewards"))
    for column in given.values():
        column.read.clear()
    rb.windows([8, 9, 9, 2])
    assert {name: one.read for name, one in given.items() if one.read} == {
        "pixels": [2, 3, 8, 9, 10]
    }


def test_given_next_observations_are_read_once_and_show_breaks(monkeypatch, capsys):
    rows = np.arange(40_000.0)
    seen, later = Decoder(rows + 5 * (rows >= 100)), Decoder(rows + 1 + 5 * (rows >= 100))
    monkeypatch.setattr(fingerprints, "_CHUNK_BYTES", 2**14)
    rb = reader(ts.ArrayStorage(seen, rows, next_observations=later))
    assert len(seen.read) < 1.2 * len(rows) and rb.episodes()["length"].tolist() == [100, 39_900]
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(fingerprints, "_PATIENCE", 0)
    reader(ts.ArrayStorage(seen, rows, next_observations=later))
    assert "Checking joins: 100%" in capsys.readouterr().err
    seen.read.clear()
    reader(ts.ArrayStorage(seen, rows, next_observations=later), join_keys=())
    assert seen.read == [0]


def test_it_copies_no_column():
    count = 50_000
    images, arrow = np.zeros((count, 2000), "u1"), pyarrow.array(np.zeros(count * 100, "f4"))
    actions = pyarrow.FixedSizeListArray.from_arrays(arrow, 100)
    tracemalloc.start()
    rb = reader(ts.ArrayStorage(images, actions, episode_lengths=[500] * 100))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50 * count
    images[1] = 7
    assert rb.windows([0])["next", "observation"].unique().tolist() == [7]


@pytest.mark.linux
def test_a_set_ten_times_the_allowed_memory_is_sampled():
    code = """
import resource, h5py, numpy as np, psutil, torch, trajsampling as ts
torch.set_num_threads(1)
limit = psutil.Process().memory_info().data + 2**28
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
shape = (10 * limit // 2**18 + 1, 512, 512)
with open("frames", "wb") as file:  # Both files have holes where nothing is written.
    file.seek(5 * 2**18), file.write(bytes([9])), file.truncate(np.prod(shape))
in_hdf5 = h5py.File("frames.h5", "w").create_dataset("x", shape, "u1", chunks=(1, 512, 512))
in_hdf5[5, 0, 0] = 9
for frames in (np.memmap("frames", "u1", "r", shape=shape), in_hdf5):
    storage = ts.ArrayStorage(frames, np.zeros(shape[0]), episode_ends=[100, shape[0]])
    rb = ts.ReplayBuffer(storage=storage, sample_unit=ts.Sequence(4), batch_size=4)
    total = sum(len(rb.sample()) for _ in range(10))
    print(total, rb.windows([3])["next", "observation"][:, 0, 0].tolist())
try:
    np.ones(limit, "u1")
except MemoryError:
    print("the limit holds")
"""
    assert execute_alone(code).splitlines() == ["160 [0, 9, 0, 0]"] * 2 + ["the limit holds"]


@pytest.mark.parametrize(
    "change",
    [
        lambda rb: rb.extend(rb[:2]),
        lambda rb: rb.add(rb[0]),
        lambda rb: rb.extend(reader(rl.TensorStorage(rb[:]))),
        lambda rb: rb.__setitem__(0, rb[1]),
        lambda rb: rb.__setitem__("new", torch.zeros(len(rb))),
        lambda rb: rb.set_("action", rb["action"]),
        lambda rb: rb.update_({"action": rb["action"]}),
        lambda rb: rb.write_back(rb.sample(), ["action"]),
        lambda rb: rb.empty(),
        lambda rb: rb.storage.set(0, rb[1]),
    ],
)
def test_it_is_read_only(change):
    rb = reader(ts.ArrayStorage(**arguments(columns())))
    before = rb[:]
    with pytest.raises(RuntimeError, match="ArrayStorage is read-only"):
        change(rb)
    assert same(rb[:], before) and rb.can_sample()


def test_strings_and_integer_rewards():
    given = {"task": list("aabbb"), "episode_ends": [2, 5]}
    rb = reader(ts.ArrayStorage(range(5), range(5), range(5), **given), sample_unit=sequence(2))
    for _ in range(3):
        batch = rb.windows([0, 1])
        assert batch["task"] == [["a", "a"], ["b", "b"]]
        assert batch["next", "reward"].dtype == torch.float32
    assert rb.episodes()["return"].tolist() == [1, 9]


@pytest.mark.parametrize("file_options", [{}, {"userblock_size": 512}, {"libver": "latest"}])
def test_every_layout_of_an_hdf5_data_set(file_options, tmp_path):
    values = np.arange(120).reshape(20, 2, 3)
    layouts = {
        "contiguous": {},
        "big-endian": {"dtype": ">f4"},
        "rows": {"chunks": (3, 2, 3), "maxshape": (None, 2, 3)},
        "parts of rows": {"chunks": (3, 1, 2)},
        "shuffled": {"shuffle": True},
        "checksummed": {"chunks": (1, 2, 3), "fletcher32": True},
        "external": {"external": [(str(tmp_path / "raw"), 0, 960)]},
    }
    with h5py.File(tmp_path / "x.h5", "w", **file_options) as file:
        for name, options in layouts.items():
            file.create_dataset(name, data=values, **options)
        file.create_dataset("unwritten", values.shape, "f4", fillvalue=7)
        file.create_dataset("holes", values.shape, "f4", chunks=(3, 2, 3), fillvalue=7)[4] = 1
        file["text"] = [str(row) for row in range(20)]
        file["metadata/name"] = "a scalar"
    file, rows = h5py.File(tmp_path / "x.h5"), [19, 2, 3, 4, 4, 5, 6, 7, 0, 3]
    storage = ts.ArrayStorage(range(20), range(20), next_observations=False, **file)
    batch = reader(storage).windows(rows)
    for name in [*layouts, "unwritten", "holes"]:
        assert batch[name].tolist() == file[name][:][rows].tolist(), name
    assert batch["text"] == [str(row).encode() for row in rows]


def test_a_closed_file_is_named_as_the_cause(tmp_path):
    with in_hdf5(columns(), tmp_path) as file:
        rb = reader(ts.ArrayStorage(**arguments(file)))
    with pytest.raises(OSError, match="must stay open"):
        rb.sample()


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "zarr"])
def test_a_pickle_holds_no_column_of_a_file(kind, tmp_path):
    data = columns() | {
        "pixels": np.random.default_rng(0).integers(256, size=(60, 2**14), dtype="u1")
    }
    rb = reader(ts.ArrayStorage(**arguments(FORMATS[kind](data, tmp_path))))
    assert len(saved := pickle.dumps(rb)) < data["pixels"].nbytes / 10
    assert same(pickle.loads(saved)[:], rb[:]) and same(copy.deepcopy(rb).sample(), rb.sample())


@pytest.mark.linux
@pytest.mark.parametrize(
    ("kind", "start"), [("hdf5", "fork"), ("zarr", "fork"), ("memmap", "fork"), ("hdf5", "spawn")]
)
def test_dataloader_workers(kind, start, tmp_path):
    storage = ts.ArrayStorage(**arguments(FORMATS[kind](columns(), tmp_path)))
    rb = reader(storage, sample_unit=sequence(3))
    anchors, options = rb.eligible_anchors(), {"multiprocessing_context": start, "timeout": 120}
    expected = rb.windows(anchors)
    loader = DataLoader(anchors.tolist(), 16, num_workers=1, collate_fn=rb.windows, **options)
    assert same(torch.cat(list(loader)), expected)
    if start == "fork":
        stream = rb.as_dataset(num_batches=2)
        for batch in DataLoader(stream, None, num_workers=2, collate_fn=rl.tensordict_collate):
            assert torch.equal(batch["state"], expected["state"][batch["anchor_index"][:, 0]])


@pytest.mark.parametrize("way", ["dumps", "state_dict", "sampler"])
def test_an_epoch_resumes_from_a_checkpoint_that_holds_no_record(way, tmp_path):
    data = columns() | {
        "pixels": np.random.default_rng(0).integers(256, size=(60, 2**14), dtype="u1")
    }
    file = in_hdf5(data, tmp_path)
    rb, resumed = (
        reader(ts.ArrayStorage(**arguments(file)), sampler=ts.SamplerWithoutReplacement())
        for _ in range(2)
    )
    first = rb.sample()["index"]
    if way == "dumps":
        rb.dumps(tmp_path / "saved")
        resumed.loads(tmp_path / "saved")
        size = sum(one.stat().st_size for one in (tmp_path / "saved").rglob("*") if one.is_file())
    else:
        saver, loader = (rb, resumed) if way == "state_dict" else (rb.sampler, resumed.sampler)
        size = len(saved := pickle.dumps(saver.state_dict()))
        loader.load_state_dict(pickle.loads(saved))
    rest = torch.cat([batch["index"] for batch in resumed])
    assert rest.tolist() == torch.cat([batch["index"] for batch in rb]).tolist()
    assert sorted([*first, *rest]) == list(range(len(rb))) and size < data["pixels"].nbytes / 10


def test_a_checkpoint_keeps_priorities_and_drops_and_fits_no_other_records(tmp_path):
    def make(**changes):
        storage = ts.ArrayStorage(**arguments(columns() | changes))
        return reader(storage, sampler=ts.PrioritizedSampler())

    rb, resumed = make(), make()
    rb.update_priority([10], [50.0])
    rb.drop_episodes([0])
    resumed.drop_episodes([10])
    rb.dumps(tmp_path / "arrays")
    resumed.loads(tmp_path / "arrays")
    assert all(same(rb.sample(), resumed.sample()) for _ in range(3))

    tensors = reader(rl.TensorStorage(rb[:]), sampler=ts.PrioritizedSampler())
    tensors.dumps(tmp_path / "tensors")
    for other in (make(actions=np.ones((60, 2))), make(timeouts=np.zeros(60)), tensors):
        for load in (
            lambda b: b.loads(tmp_path / "arrays"),
            lambda b: b.load_state_dict(rb.state_dict()),
        ):
            with pytest.raises(ValueError, match="unchanged: it was saved from an ArrayStorage"):
                load(other)
        assert other.eligible_anchors()[0] == 0
    with pytest.raises(ValueError, match="it holds records"):
        rb.loads(tmp_path / "tensors")


def test_it_works_with_stock_buffers_mixes_and_the_audit():
    storage = ts.ArrayStorage(**arguments(columns()))
    stock = rl.TensorDictReplayBuffer(storage=storage, sampler=ts.SliceSampler(slice_len=4))
    assert (stock.sample(8)["step_count"].view(2, 4).diff() == 1).all()
    rb = reader(ts.ArrayStorage(**arguments(columns())), sample_unit=sequence(3))
    assert ts.audit(rb).mixed == 0 and f"ArrayStorage({len(rb)} records" in repr(rb)
    online = ts.ReplayBuffer(storage=rl.LazyTensorStorage(100), sample_unit=sequence(3))
    online.extend(rb)
    assert same(online[:], rb[:]) and same(online.episodes(), rb.episodes())
    assert ts.Mix([rb, online], batch_size=8).sample()["buffer_index"][:, 0].sum() == 4


def test_a_pickle_finds_its_hdf5_file_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("steps.h5", "w") as file:
        file.update(columns())
    with h5py.File("steps.h5") as file:
        storage = ts.ArrayStorage(**arguments(file))
        monkeypatch.chdir(tmp_path.parent)
        assert same(pickle.loads(pickle.dumps(storage))[:], storage[:])


def test_hdf5_enums_and_converting_views(tmp_path):
    gears = np.arange(60, dtype="i1") % 3
    with h5py.File(tmp_path / "steps.h5", "w") as file:
        kind = h5py.enum_dtype({"low": 0, "middle": 1, "high": 2}, basetype="i1")
        file.create_dataset("gear", data=gears, dtype=kind)
        file["cost"], file["task"] = np.arange(60.0), ["reach", "push"] * 30
    with h5py.File(tmp_path / "steps.h5") as file:
        more = {
            "gear": file["gear"],
            "cost": file["cost"].astype("f4"),
            "task": file["task"].asstr(),
        }
        rows = ts.ArrayStorage(**arguments(columns()), **more)[torch.tensor([4, 2, 5])]
    assert rows["gear"].tolist() == [1, 2, 2]
    assert rows["cost"].flatten().tolist() == [4, 2, 5] and rows["cost"].dtype == torch.float32
    assert list(rows["task"]) == ["reach", "reach", "push"]
