import warnings

import gymnasium
import numpy as np
import pandas
import pyarrow
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import TensorStorage
from torchrl.envs import GymEnv, ObservationNorm, StepCounter, TransformedEnv

import trajsampling as ts

from ..helpers import buffer, collect
from ..world import same


def arrow(x, fixed=False):
    if x.ndim == 1:
        return pyarrow.array(x)
    kind = pyarrow.list_(pyarrow.from_numpy_dtype(x.dtype), x.shape[1] if fixed else -1)
    return pyarrow.array(x.tolist(), kind)


def arrays():
    rng = np.random.default_rng(0)
    return {
        "observations": rng.random((6, 3), "f4"),
        "actions": np.arange(6),
        "rewards": np.arange(6, dtype="f4"),
        "terminals": np.arange(6) == 1,
        "timeouts": np.arange(6) == 4,
        "weight": rng.random(6, "f4"),
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda name, x: x.astype("f4") if x.dtype == bool else x,
        lambda name, x: x.astype("u1") if x.dtype == bool or name == "rewards" else x,
        lambda name, x: x.reshape(6, -1),
        lambda name, x: torch.from_numpy(x),
        lambda name, x: torch.from_numpy(x).reshape(6, -1).requires_grad_(x.dtype == "f4"),
        lambda name, x: {"observation": x} if name == "observations" else x,
        lambda name, x: np.broadcast_to(x[::-1].copy()[::-1], x.shape),  # read-only, and backwards
        lambda name, x: x.astype(x.dtype.newbyteorder(">")),
        lambda name, x: arrow(x),
        lambda name, x: arrow(x, fixed=True),
        lambda name, x: pyarrow.chunked_array([arrow(x)[:2], arrow(x)[2:2], arrow(x)[2:]]),
        lambda name, x: arrow(x).to_pandas().set_axis(range(9, 3, -1)),
        lambda name, x: pandas.Series(list(x)),
    ],
)
def test_every_form_gives_the_same_records(change):
    data = ts.from_arrays(**{name: change(name, x) for name, x in arrays().items()})
    clean = ts.from_arrays(**arrays())
    assert same(data, clean) and all(v.dtype == clean[k].dtype for k, v in data.items(True, True))


def test_nested_and_non_tensor_columns_share_no_memory():
    given = arrays()
    seen = {"arm": {"angle": given["observations"]}, "pixels": np.zeros((6, 2, 2), "u1")}
    data = ts.from_arrays(seen, given["actions"], task=list("aabbcc"), infos={"x": given["weight"]})
    assert torch.equal(data["next", "arm", "angle"], torch.from_numpy(given["observations"][1:]))
    assert data["task"] == list("aabbc") and ("next", "reward") not in data.keys(True)
    tensors = [leaf for leaf in data.values(True, True) if torch.is_tensor(leaf)]
    assert len({leaf.data_ptr() for leaf in tensors}) == len(tensors)
    data["arm", "angle"].zero_()
    assert given["observations"].all()
    assert ts.ReplayBuffer(storage=TensorStorage(data)).sample(2)["infos", "x"].shape == (2, 1)


def test_a_collector_can_write_after_it():
    env = gymnasium.make("Pendulum-v1")
    seen = [env.reset(seed=0)[0]] + [env.step(np.zeros(1, "f4"))[0] for _ in range(9)]
    data = ts.from_arrays(seen, np.zeros(10, "f4"), np.zeros(10, "f4"))
    (online,) = collect(TransformedEnv(GymEnv("Pendulum-v1"), StepCounter()), 20, 1)
    schema = lambda td: {k: (v.dtype, v.shape[1:]) for k, v in td.items(True, True)}  # noqa: E731
    assert schema(data) == schema(online)
    report = ts.audit(buffer(data, online, sample_unit=ts.Sequence(4)), batch_size=50)
    assert (report.trajectories, report.breaks, report.mixed) == (2, 0, 0)


def test_an_end_that_has_no_flag_is_a_break():
    seen = np.array([0, 1, 2, 7, 8, 9])
    unit = ts.Sequence(2, burn_in=1, layout="batch_time")
    rb = buffer(ts.from_arrays(seen, seen, next_observations=seen + 1), sample_unit=unit)
    windows = rb.windows(rb.eligible_anchors())["observation"]
    assert windows.tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 2], [7, 8, 9], [8, 9, 9]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(5)}, "actions has 6, rewards has 5, terminals has 6"),
        ({"weight": 1.0}, "weight has none"),
        ({"next_observations": np.zeros((7, 3))}, "next_observations has 7"),
        ({"observations": {"a": np.zeros(6), "b": np.zeros(4)}}, r"observations\['b'\] has 4"),
        ({"terminals": np.full(6, 0.5)}, "'terminals' is a flag"),
        ({"timeouts": np.zeros((6, 2))}, "'timeouts' must hold one value"),
        ({"next_observations": {"x": np.zeros(6)}}, "Give both the same"),
        ({"index": np.arange(6)}, "gives 'index', but a batch has an entry of that name"),
        ({"observations": {"validity_mask": np.ones(6)}}, "Rename it"),
        ({"step_count": np.zeros(6)}, "step_count gives 'step_count'"),
        ({"observations": {"action": np.zeros(6)}}, "actions gives 'action'"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((KeyError, ValueError), match=message):
        ts.from_arrays(**arrays() | change)


def test_non_tensor_columns_are_kept():
    seen = TensorDict(position=torch.arange(3), batch_size=[3]).set_non_tensor("task", "lift")
    data = ts.from_arrays(seen, np.zeros(3), name=NonTensorStack(*"abc"))
    assert list(data["name"]) == ["a", "b"] and list(data["next", "task"]) == ["lift"] * 2


def test_a_nan_is_no_jump():
    seen = np.arange(9.0)
    seen[4] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(ts.from_arrays(seen[:-1], np.zeros(8), next_observations=seen[1:])) == 8


def test_lists_of_lists_are_numbers_and_ragged_lists_are_objects():
    cubes, ragged = np.arange(24.0).reshape(4, 2, 3), [[1], [2, 3], [], [4]]
    table = pyarrow.table({"cubes": cubes.tolist(), "ragged": ragged})
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(cubes)
    for columns in (table, table.to_pandas(), {"cubes": tensors, "ragged": ragged}):
        data = ts.from_arrays(
            columns["cubes"], np.zeros(4), next_observations=False, ragged=columns["ragged"]
        )
        assert data["observation"].tolist() == cubes.tolist()
        assert [list(row) for row in data["ragged"]] == ragged


def test_metadata_is_left_out_unless_it_has_a_row_for_each_step():
    about = {"metadata/algorithm": b"SAC", "metadata/policy/fc0/weight": np.zeros((4, 3))}
    data = ts.from_arrays(**arrays(), **about, metadata={"name": "x", "seed": np.arange(6)})
    assert same(data.exclude("metadata", ("last_row", "metadata")), ts.from_arrays(**arrays()))
    assert list(data["metadata"].keys()) == ["seed"]


@pytest.mark.parametrize("fill", ["storage", "extend", "from_episodes"])
def test_a_default_collector_goes_on_writing(fill):
    rng = np.random.default_rng(0)
    seen, actions, rewards = rng.random((30, 3), "f4"), rng.random((30, 1), "f4"), np.ones(30, "f4")
    data = ts.from_arrays(seen, actions, rewards, np.arange(30) == 9, np.arange(30) % 10 == 9)
    if fill == "from_episodes":
        parts = zip(*(np.split(column, 3) for column in (seen, actions, rewards)), strict=True)
        data = ts.from_episodes(
            {"observations": o, "actions": a, "rewards": r} for o, a, r in parts
        )
    rb = (
        buffer(data, size=1000)
        if fill != "storage"
        else ts.ReplayBuffer(storage=TensorStorage(data))
    )
    writes = collect(GymEnv("Pendulum-v1", max_episode_steps=8), 5, 4)
    index = torch.cat([rb.extend(write) for write in writes])

    assert rb["step_count"][index, 0].tolist() == [*range(8), *range(8), *range(4)]
    assert rb["next", "step_count"][index, 0].tolist() == [*range(1, 9), *range(1, 9), *range(1, 5)]
    episodes = rb.episodes()[-3:]
    assert episodes["length"].tolist() == [8, 8, 4] and episodes["whole"].tolist() == [1, 1, 0]
    returns = rb.view(sample_unit=ts.ReturnToGo()).windows(index[:1])["return_to_go"]
    assert returns.item() == pytest.approx(torch.cat(writes)["next", "reward"][:8].sum().item())


def test_next_observations_cannot_follow_records_that_have_none():
    seen = np.zeros((4, 3), "f4")
    rb = buffer(ts.from_arrays(seen, seen[:, :1], seen[:, 0], next_observations=False))
    with pytest.raises(KeyError, match="zeros would pass for their next observations"):
        rb.extend(collect(GymEnv("Pendulum-v1"), 5, 1)[0])
    assert len(rb) == 4


def test_a_transform_of_goals_leaves_stored_records_readable():
    keys = ["observation", ("goal", "observation")]
    norm = ObservationNorm(loc=1.0, scale=2.0, in_keys=keys)
    data = ts.from_arrays(np.arange(4.0), np.zeros(4))
    rb = buffer(data, sample_unit=ts.Goal(0.0), transform=norm)
    assert rb[:]["observation"].flatten().tolist() == rb["observation"][:, 0].tolist() == [1, 3, 5]
    assert rb[1]["observation"].item() == 3
    assert rb.windows([0])["goal", "observation"].item() == 3
    with pytest.raises(KeyError, match="goal"):  # A sample must still have every key.
        rb.view(sample_unit=ts.Transition()).sample(1)


def with_columns(**more):
    """The six records of one episode, with these further columns."""
    steps = np.arange(6.0)
    return ts.from_arrays(
        observations=steps, next_observations=steps + 1, actions=steps, terminals=steps == 5, **more
    )


def test_an_arrow_tensor_keeps_the_order_of_its_axes():
    values = np.arange(36, dtype="f4").reshape(6, 2, 3).transpose(0, 2, 1)
    column = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(values)
    assert with_columns(image=column)["image"].tolist() == values.tolist()


def test_lists_whose_length_changes_between_chunks_are_objects():
    rows = [[1, 2]] * 3 + [[3]] * 3
    data = with_columns(tokens=pyarrow.chunked_array([rows[:3], rows[3:]]))
    assert [data[row]["tokens"] for row in range(6)] == rows


def test_an_arrow_table_is_a_group_of_columns():
    data = with_columns(infos=pyarrow.table({"goal": np.arange(6) * 2}))
    assert data["infos", "goal"].tolist() == [0, 2, 4, 6, 8, 10]


def test_numbers_in_an_object_column_are_numbers():
    data = with_columns(cost=pandas.Series(range(6), dtype=object))
    assert torch.equal(data["cost"], torch.arange(6))


def test_a_data_frame_without_column_names_is_refused():
    with pytest.raises(TypeError, match="pass its to_numpy"):
        with_columns(infos=pandas.DataFrame(np.zeros((6, 2))))


def episode(steps, **more):
    return {
        "observations": np.arange(steps + 1.0)[:, None],
        "actions": np.arange(steps),
        "rewards": np.ones(steps),
        "terminals": np.arange(steps) == steps - 1,
    } | more


def test_episodes_metadata_and_empty_episodes_are_left_out():
    # The first episode's bounds happen to have as many rows as it has steps.
    about = {"metadata": {"task": "reach", "bounds": np.zeros(2)}}
    found = ts.from_episodes([episode(0), episode(2, **about), episode(0), episode(3, **about)])
    assert same(found, ts.from_episodes([episode(2), episode(3)]))
