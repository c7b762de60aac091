"""Where episodes end, in every form that data sets have, against plain loops."""

import random
from itertools import accumulate

import numpy as np
import pytest
import torch
from torchrl.data import TensorStorage

import trajsampling as ts

from ..helpers import IDS, assert_follows, bound_at
from ..world import same

TERMINATED, TRUNCATED = ("next", "terminated"), ("next", "truncated")


@pytest.fixture(params=["from_arrays", "ArrayStorage"])
def opened(request):
    def make(*columns, unit=None, **named):
        if request.param == "ArrayStorage":
            storage = ts.ArrayStorage(*columns, **named)
        else:
            storage = TensorStorage(ts.from_arrays(*columns, **named))
        return ts.ReplayBuffer(storage=storage, sample_unit=unit)

    return make


def everything(rb, key):
    return rb.windows(rb.eligible_anchors())[key].flatten().tolist()


def by_loop(lengths, terminals, unfinished, nexts):
    """(row, next observation, id, step, terminated, truncated, return) for each record.

    Row r has the observation r and the reward r + 1. ``nexts`` is None, False or "given".
    """
    records, ident = [], 0
    for number, end in enumerate(accumulate(lengths)):
        rows = list(range(end - lengths[number], end))
        finished = not (unfinished and number == len(lengths) - 1)
        ends_terminal = finished and terminals[rows[-1]]
        kept = rows if nexts is not None or ends_terminal else rows[:-1]
        for step, row in enumerate(kept):
            following = min(row + 1, rows[-1]) if nexts is None else row + 1 if nexts else None
            total = 0
            for later in rows[step:]:
                total += later + 1
                if terminals[later]:
                    break
            cut = finished and row == kept[-1] and not ends_terminal
            records.append((row, following, ident, step, terminals[row], cut, finished and total))
        ident += bool(kept)
    return records


@pytest.mark.parametrize("nexts", [None, False, "given"])
@pytest.mark.parametrize("form", ["flags", "ids", "starts", "ends", "lengths"])
def test_against_a_plain_loop(opened, form, nexts):
    rng = random.Random(0)
    for _ in range(25):
        lengths = [4] + [rng.choice([1, 2, 2, 3, 4, 5]) for _ in range(rng.randrange(7))] + [3]
        count, ends = sum(lengths), list(accumulate(lengths))
        rows, lasts = np.arange(count), np.isin(np.arange(count) + 1, ends)
        terminals = np.array([rng.random() < 0.3 for _ in rows])
        unfinished = form in ("flags", "ends") and rng.random() < 0.5
        if unfinished:
            lasts[-1] = False
        if form == "flags":
            terminals &= lasts & ~np.roll(lasts, 1)  # With no streak, each terminal is an end.
        boundaries = {
            "flags": {"timeouts": lasts & ~terminals},
            "ids": {"episode_ids": np.repeat([f"demo_{9 - n}" for n in range(len(ends))], lengths)},
            "starts": {"episode_starts": np.isin(rows, [0, *ends]).astype("f4")[:, None]},
            "ends": {"episode_ends": np.array(ends[: len(ends) - unfinished], "u2")},
            "lengths": {"episode_lengths": torch.tensor(lengths)},
        }[form]
        later = rows + 1 if nexts else nexts
        rb = opened(rows, rows, rows + 1, terminals, next_observations=later, **boundaries)

        data, view = rb[:], rb.view(sample_unit=ts.ReturnToGo())
        returns = dict(
            zip(everything(view, "index"), everything(view, "return_to_go"), strict=True)
        )
        keys = ["observation", ("next", "observation"), IDS, "step_count", TERMINATED, TRUNCATED]
        columns = [data[k].flatten().tolist() if k in data.keys(True) else None for k in keys]
        columns = [column or [None] * len(data) for column in columns]
        found = list(zip(*columns, [returns.get(n, False) for n in range(len(data))], strict=True))
        assert found == by_loop(lengths, terminals.tolist(), unfinished, nexts)


def test_the_reward_of_a_row_with_no_successor_counts_in_returns(opened):
    rewards, timeouts = [0, 0, 1, 0, 0, 5], [0, 0, 1, 0, 0, 1]
    rb = opened(range(6), range(6), rewards, None, timeouts, cost=[0, 0, 2, 0, 0, 3], hit=timeouts)
    assert rb.episodes()["return"].tolist() == [1, 5]
    for unit, expected in (
        (ts.ReturnToGo(), [1, 1, 5, 5]),
        (ts.ReturnToGo(0.5), [0.25, 0.5, 1.25, 2.5]),
        (ts.ReturnToGo(reward_key="cost"), [2, 2, 3, 3]),
    ):
        rb.sample_unit = unit
        assert [everything(rb, "return_to_go") for _ in range(4)] == [expected] * 4
    rb.sample_unit = ts.NStep(5, 1.0)  # It bootstraps from that row's observation instead.
    assert everything(rb, ("next", "reward")) == [0] * 4
    assert everything(rb, ("next", "observation")) == [2, 2, 5, 5]
    assert "last_row" not in rb.sample(2).keys()


def test_a_sum_whose_last_row_was_not_kept_is_refused(opened):
    unit = ts.ReturnToGo(reward_key="costs")
    rb = opened(range(3), range(3), [1] * 3, episode_ends=[3], costs=np.ones((3, 2)), unit=unit)
    with pytest.raises(KeyError, match="a return would leave it out"):
        rb.sample(1)


def test_rows_after_the_last_flag_are_unfinished(opened):
    rb = opened(range(5), range(5), [1] * 5, [0, 1, 0, 0, 0], unit=ts.ReturnToGo())
    assert everything(rb, "return_to_go") == [2, 1]
    assert rb.episodes()["finished"].tolist() == [True, False]


@pytest.mark.parametrize("has_next", [False, True])
def test_terminals_that_are_held_near_a_goal_end_nothing(opened, has_next):
    rows = np.arange(20)
    terminals, timeouts = np.isin(rows, [4, 5, 6, 8, 17, 18, 19]), rows % 10 == 9
    later = rows + 1 if has_next else None
    rb = opened(rows, rows, terminals, terminals, timeouts, next_observations=later)
    assert rb.episodes()["length"].tolist() == [10 if has_next else 9, 10]
    assert rb.view(sample_unit=ts.ReturnToGo()).windows([0, 5])["return_to_go"].tolist() == [
        [1],
        [1],
    ]
    goals = rb.view(sample_unit=ts.Goal()).windows([4] * 200)
    assert set(goals["goal", "observation"].tolist()) == set(range(5, 10 + has_next))


def test_episodes_of_one_step_are_no_streak(opened):
    lengths = [1, 1, 1, 4, 1, 1, 4, 2]  # The time limit is 4.
    rows, lasts = np.arange(15), np.cumsum(lengths) - 1
    timeouts = np.isin(rows, lasts[[3, 6]])
    terminals = np.isin(rows, lasts) & ~timeouts
    by_limit = opened(rows, rows, rows, terminals, timeouts)
    assert by_limit.episodes()["length"].tolist() == [1, 1, 1, 3, 1, 1, 3, 2]
    later = np.where(terminals | timeouts, -1, rows + 1)[:9]
    by_data = opened(rows[:9], rows[:9], None, terminals[:9], timeouts[:9], next_observations=later)
    assert by_data.episodes()["length"].tolist() == lengths[:6]


def ogbench(length):
    """Its file, and the regular and compact forms that its loader makes of that."""
    rows = np.arange(3.0 * length)
    last = rows % length == length - 1
    before = np.roll(last, -1)
    raw = {"observations": rows, "actions": -rows, "terminals": last.astype("f4")}
    regular = {name: column[~last] for name, column in (raw | {"terminals": before}).items()}
    regular["next_observations"] = rows[~last] + 1
    return raw, regular, raw | {"terminals": (last | before).astype("f4"), "valids": 1.0 - last}


def test_ogbench_is_read_as_its_own_loader_reads_it(opened):
    raw, regular, compact = ogbench(101)
    as_timeouts = [
        form | {"timeouts": form["terminals"], "terminals": None} for form in (raw, regular)
    ]
    for form in (compact, *as_timeouts):
        rb = opened(**form)
        data = rb[:]
        assert data["observation"][:, 0].tolist() == regular["observations"].tolist()
        assert data["next", "observation"][:, 0].tolist() == regular["next_observations"].tolist()
        assert data[TRUNCATED][:, 0].tolist() == regular["terminals"].tolist()
        assert not data[TERMINATED].any() and rb.episodes()["whole"].tolist() == [True] * 3
    for form in (raw, regular):
        with pytest.raises(ValueError, match="pass it as timeouts="):
            opened(**form)
        assert opened(**form, timeouts=0 * form["terminals"])[:][TERMINATED].sum() == 3


def test_ogbench_masks_stop_returns_and_the_extra_row_earns_nothing(opened):
    for form in ogbench(5)[1:]:
        masks = form["observations"] != 2
        rb = opened(**form, masks=masks * 1.0, rewards=-np.ones(len(masks)), unit=ts.ReturnToGo())
        assert everything(rb, "return_to_go") == [-3, -2, -1, -1] + [-4, -3, -2, -1] * 2
        assert rb[:][TERMINATED].nonzero()[:, 0].tolist() == [2]


@pytest.mark.parametrize(
    ("name", "column", "argument"),
    [
        ("episode_index", [7, 7, 8, 8], "episode_ids="),
        ("frame_index", [0, 1, 0, 1], "episode_starts="),
        ("is_first", [1, 0, 1, 0], "episode_starts="),
        ("dones", [0, 1, 0, 1], "terminals="),
        ("next.done", [0, 1, 0, 1], "timeouts="),
        ("masks", [1, 0, 1, 0], "terminals="),
    ],
)
def test_a_boundary_under_another_name_is_refused_unless_it_is_given_too(
    opened, name, column, argument
):
    for flags in ({}, {"terminals": [0, 0, 0, 1]}):
        if not (flags and name == "masks"):
            with pytest.raises(ValueError, match=f"{name}.*ends at row 1.*{argument}"):
                opened(range(4), range(4), **flags, **{name: column})
    for given in ({"episode_lengths": [2, 2]}, {"timeouts": [0, 1, 0, 1]}):
        rb = opened(range(4), range(4), next_observations=False, **given, **{name: column})
        assert rb[name].tolist() == column and len(rb.episodes()) == 2


def test_gymnasiums_names_are_understood():
    flags = [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]
    for names in (("terminations", "truncations"), ("terminated", "truncated")):
        named = ts.from_arrays(range(5), range(5), **dict(zip(names, flags, strict=True)))
        assert same(named, ts.from_arrays(range(5), range(5), None, *flags))


def test_a_data_set_keeps_its_own_ids(opened):
    rb = opened(range(4), range(4), episode_ids=[7, 7, 3, 3])
    assert rb.episodes()["id"].tolist() == [7, 3]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"episode_ids": [0, 1, 0, 1]}, "comes back after another"),
        ({"episode_ids": np.zeros((4, 2))}, "one id for each row"),
        ({"episode_starts": [0, 0, 1, 0]}, "false on row 0"),
        ({"episode_starts": [0, 2]}, "episode_starts has 2"),
        ({"episode_ends": [1, 3]}, "covers 3 rows, but the columns have 4"),
        ({"episode_ends": [2, 5]}, "covers 5 rows"),
        ({"episode_ends": [3, 2, 4]}, "negative length"),
        ({"episode_ends": [2.0, 4.0]}, "must hold integers"),
        ({"episode_lengths": [1, 1]}, "covers 2 rows"),
        ({"episode_lengths": 2}, "one number for each episode"),
        ({"episode_lengths": [4], "episode_ends": [4]}, "Pass only one"),
        ({"episode_lengths": [4], "timeouts": [0, 1, 0, 0]}, "cuts an episode off at row 1"),
        ({"valids": [1, 1, 1, 0], "terminals": [1, 0, 1, 1]}, "by valids it goes on"),
    ],
)
def test_refusals(opened, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opened(range(4), range(4), **given)


@pytest.mark.parametrize("call", [1, float("inf")], ids=["fused", "general"])
@pytest.mark.parametrize("key", ["observation", "position"])
def test_a_goal_is_as_many_steps_away_as_its_offset_says(opened, key, call):
    """Row 3 is terminal and repeats its observation. Positions have no next twin at all."""
    rows = np.arange(7)
    rb = bound_at(call, opened(rows, rows, None, np.isin(rows, [3, 6]), position=rows))
    for options, law in (
        ({"gamma": 0.5}, {1: 4, 2: 2, 3: 1}),
        ({"gamma": 0.5, "overflow": "clamp"}, {1: 2, 2: 1, 3: 1}),
        ({"strategy": "episode"}, {1: 1, 2: 1, 3: 1}),
        ({"gamma": 0.0, "p_current": 0.5}, {0: 1, 1: 1}),
    ):
        rb.sample_unit = ts.Goal(keys=[key], **options)
        batch = [rb.windows([0] * 2000 + [3] * 20) for _ in range(2)][1]
        assert_follows(batch["goal_offset"][:2000], law)
        known = batch["goal_offset"] >= 0
        assert torch.equal((batch["goal", key] - batch[key])[known], batch["goal_offset"][known])
    rb.sample_unit = ts.Goal(keys=[key], strategy="final")
    assert everything(rb, "goal_offset") == [3, 2, 1, 0, 2, 1, 0]
    assert everything(rb, ("goal", key)) == [3] * 4 + [6] * 3


def test_a_goal_of_keys_with_and_without_next_twins(opened):
    unit = ts.Goal(keys=["observation", "position"], p_random=0.3)
    rb = opened(range(5), range(5), episode_ends=[5], position=range(5), unit=unit)
    for _ in range(3):
        goal = rb.sample(200)["goal"]
        assert torch.equal(goal["observation"], goal["position"])
        assert set(goal["position"].tolist()) == {0, 1, 2, 3}


def test_episodes_give_what_flat_arrays_give():
    seen, lengths = np.arange(20.0).reshape(10, 2), [3, 2, 5]
    flat = {"actions": np.arange(10), "rewards": np.ones(10), "terminals": np.arange(10) == 4}
    cuts = [slice(0, 3), slice(3, 5), slice(5, 10)]

    def episodes(extra, **more):
        for cut in cuts:
            longer = np.concatenate([seen[cut], -seen[cut][:extra]])
            own = {name: column[cut] for name, column in flat.items()}
            yield own | {"observations": {"arm": {"q": longer}}, "infos": {"x": longer}} | more

    flat_too = {"observations": {"arm": {"q": seen}}, "infos": {"x": seen}}
    later = np.concatenate([np.concatenate([seen[cut][1:], -seen[cut][:1]]) for cut in cuts])
    for given, nexts in (
        (episodes(0), None),
        (episodes(1), {"arm": {"q": later}}),
        (episodes(0, next_observations=False), False),
    ):
        expected = ts.from_arrays(
            **flat, **flat_too, episode_lengths=lengths, next_observations=nexts
        )
        assert same(ts.from_episodes(given), expected)


EPISODE = {"observations": [0, 1, 2], "actions": [0, 1]}


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "no episode"),
        (EPISODE, r"pass \[episode\]"),
        ([{"obs": [0], "actions": [0]}], "has 'observations' and 'actions'"),
        ([EPISODE, EPISODE | {"actions": [0, 1, 2]}], "either T or T . 1 observations"),
        ([EPISODE | {"actions": [0]}], "Episode 0 has 1 actions"),
        ([EPISODE | {"rewards": [0, 1, 2]}], "'rewards' has shape"),
        ([EPISODE | {"episode_ends": [2]}], "leave episode_ends out"),
        ([EPISODE, EPISODE | {"actions": [[0, 0], [1, 1]]}], "rows of several shapes"),
    ],
)
def test_refusals_of_episodes(episodes, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        ts.from_episodes(episodes)


@pytest.mark.parametrize("flags", [[0, 1], [0, 0, 1]])
def test_a_column_of_terminal_states_is_not_overlooked_beside_given_boundaries(flags):
    episode = {"observations": [0, 1, 2], "actions": [0, 1], "is_terminal": flags}
    with pytest.raises(ValueError, match="'is_terminal'.*terminals="):
        ts.from_episodes([episode])
    with pytest.raises(ValueError, match="'terminal'.*terminals="):
        ts.from_arrays([0, 1], [0, 1], episode_lengths=[2], terminal=[0, 1])
    data = ts.from_episodes([episode | {"terminals": [0, 1]}])
    assert data["next", "terminated"].flatten().tolist() == [False, True]
