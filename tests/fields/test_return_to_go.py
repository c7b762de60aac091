"""ReturnToGo keeps its sums between samples. They must equal plain loops after any change."""

import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    TensorDictReplayBuffer,
    TensorStorage,
)

import trajsampling as ts
from trajsampling.toy import environments, episodes

from ..helpers import IDS, buffer, sequence
from ..store.simulated_device import SimulatedDevice

REWARD, DONE, TERMINATED = (("next", name) for name in ("reward", "done", "terminated"))


def plain_returns(rb, gamma, key=REWARD):
    """The return of each slot from which the stored steps lead to an episode's end."""
    stored = rb.storage[:].reshape(-1)
    ids, steps, done, terminated = (
        stored[name].flatten().tolist() for name in (IDS, "step_count", DONE, TERMINATED)
    )
    rewards, starts, ends = (
        np.array(stored[name].tolist()) for name in (key, "observation", ("next", "observation"))
    )
    slot_of = {label: slot for slot, label in enumerate(zip(ids, steps, strict=True))}
    found = {}
    for (episode, step), slot in sorted(slot_of.items(), reverse=True):
        following = slot_of.get((episode, step + 1))
        if following is None and done[slot]:
            found[slot] = rewards[slot]
        elif following in found and (ends[slot] == starts[following]).all():
            found[slot] = rewards[slot] + (0 if terminated[slot] else gamma * found[following])
    return found


def check(rb, gamma=0.5, key=REWARD, out_key="return_to_go", stored=None):
    expected = plain_returns(rb if stored is None else stored, gamma, key)
    anchors = rb.eligible_anchors()
    slots = anchors.tolist()
    if anchors.ndim == 2:
        slots = [time * rb.storage[:].shape[1] + env for time, env in slots]
    assert slots == sorted(expected)
    if slots:
        returns = np.array(rb.windows(anchors)[out_key].tolist())
        np.testing.assert_allclose(returns, [expected[slot] for slot in slots], rtol=1e-6)
    return {slot: value.tolist() for slot, value in expected.items()}


def with_rewards(data, shape=(1,)):
    """Small integers, whose sums at a discount of a half are exact in float32."""
    return data.set(REWARD, torch.randint(1, 9, (*data.shape, *shape)).float())


def by_write_back(rb, data):
    batch = rb.windows([3])
    batch[REWARD] += 16
    rb.write_back(batch, [REWARD])


def by_another_buffer(change):
    return lambda rb, data: change(ts.ReplayBuffer(storage=rb.storage), data)


def by_a_stock_buffer(rb, data):
    TensorDictReplayBuffer(storage=rb.storage)[3] = richer(data[3])


def by_loading(rb, data):
    rb.load_state_dict(buffer(richer(data), size=12).state_dict())


def by_emptying(rb, data):
    rb.empty()
    rb.extend(richer(data))


def richer(data):
    return data.clone().set(REWARD, data[REWARD] + 16)


def assign(rb, data):
    rb[3] = richer(data[3])


def break_a_join(rb, data):
    rb[3] = data[3].clone().set("observation", data["observation"][3] + 0.5)


def make_a_hole(rb, data):
    rb[3] = with_rewards(episodes(1, first_id=7), data[REWARD].shape[1:])[0]


def evict(rb, data):
    rb.extend(with_rewards(episodes(5, first_id=2), data[REWARD].shape[1:]))


def edit_a_reward(rb, data):
    rb[REWARD][3] += 16


def edit_terminated(rb, data):
    rb[TERMINATED][3] = True


CHANGES = {
    "eviction": evict,
    "assignment": assign,
    "a break": break_a_join,
    "a hole": make_a_hole,
    "assignment of one column": lambda rb, data: rb.__setitem__(3, richer(data[3]).select(REWARD)),
    "set_": lambda rb, data: rb.set_(REWARD, data[REWARD] + 16),
    "set_at_": lambda rb, data: rb.set_at_(REWARD, data[REWARD][3] + 16, 3),
    "set_at_ of terminated": lambda rb, data: rb.set_at_(TERMINATED, data[DONE][-1], 3),
    "update_": lambda rb, data: rb.update_(richer(data).select(REWARD)),
    "write_back": by_write_back,
    "a reward in place": edit_a_reward,
    "terminated in place": edit_terminated,
    "another buffer's assignment": by_another_buffer(assign),
    "another buffer's column": by_another_buffer(
        lambda rb, data: rb.__setitem__(3, richer(data[3]).select(REWARD))
    ),
    "a stock buffer's assignment": by_a_stock_buffer,
    "a load": by_loading,
    "empty": by_emptying,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("storage", "shape"),
    [(LazyTensorStorage, ()), (LazyTensorStorage, (2, 3)), (LazyMemmapStorage, (1,))],
)
def test_returns_follow_a_change(storage, shape, change):
    data = with_rewards(episodes(6, 4), shape)
    rb = ts.ReplayBuffer(storage=storage(12), sample_unit=ts.ReturnToGo(0.5))
    rb.extend(data)
    before = check(rb)
    CHANGES[change](rb, data)
    assert check(rb) != before


@pytest.mark.parametrize("change", [evict, assign, by_write_back, edit_a_reward, edit_terminated])
@pytest.mark.parametrize("kind", ["mps", "cuda"])
def test_returns_follow_a_change_on_a_device(kind, change):
    data = with_rewards(episodes(6, 4))
    with SimulatedDevice(kind) as simulated:
        storage = LazyTensorStorage(12, device=simulated.device)
        rb = ts.ReplayBuffer(storage=storage, sample_unit=ts.ReturnToGo(0.5))
        rb.extend(data)
        before = check(rb)
        simulated.waits.clear()
        rb.sample(4)
        assert kind == "mps" or not simulated.waits
        change(rb, data)
        assert check(rb) != before


def test_an_edit_of_tensors_that_were_made_in_inference_mode():
    with torch.inference_mode():
        data = episodes(6)
    rb = ts.ReplayBuffer(storage=TensorStorage(data), sample_unit=ts.ReturnToGo(0.5))
    before = check(rb)
    with torch.inference_mode():
        edit_a_reward(rb, data)
    assert check(rb) != before


@pytest.mark.parametrize(
    ("rewards", "edited", "expected"),
    [
        ([1, 2, 3, 4], slice(None), 100),
        ([0, 0, 0, 4], slice(None), 40),
        ([1, 2, 3, 4], 0, 19),
    ],
    ids=["all rewards", "a reward at the end alone", "the sampled record's reward"],
)
def test_an_edit_from_numpy(rewards, edited, expected):
    data = episodes(4).set(REWARD, torch.tensor(rewards).float()[:, None])
    rb = buffer(data, sample_unit=ts.ReturnToGo())
    assert rb.windows([0])["return_to_go"] == sum(rewards)
    rb[REWARD].numpy()[edited] *= 10
    assert rb.windows([0])["return_to_go"] == expected


@pytest.mark.parametrize("episode", [0, 1, 2])
def test_an_edit_from_numpy_at_the_end_of_any_windows_episode(episode):
    unit = ts.Sequence(2, layout="batch_time").with_fields(ts.ReturnToGo())
    rb = buffer(episodes(4, 4, 4), sample_unit=unit)  # rewards 1, 2, 3, 4 in each
    expected = [[10, 9]] * 3
    assert rb.windows([0, 4, 8])["return_to_go"][..., 0].tolist() == expected
    rb[REWARD].numpy()[4 * episode + 3] += 100
    expected[episode] = [110, 109]
    assert rb.windows([0, 4, 8])["return_to_go"][..., 0].tolist() == expected


def change_on_request(rb, data, requests):
    while name := requests.recv():
        CHANGES[name](rb, data)
        requests.send("done")


def test_returns_follow_another_process():
    data = with_rewards(episodes(6, 4), (2,))
    rb = buffer(data, size=12, sample_unit=ts.ReturnToGo(0.5), shared=True)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=change_on_request, args=(rb, data, theirs), daemon=True)
    process.start()
    theirs.close()
    names = "a reward in place", "write_back", "set_", "set_at_ of terminated", "assignment"
    for name in (*names, "eviction"):
        before = check(rb)
        ours.send(name)
        assert ours.recv() == "done" and check(rb) != before, name
    ours.send(None)
    process.join()


def test_a_late_step_and_a_truncation_that_ends_nothing():
    data = with_rewards(episodes(12))
    data[DONE][7] = data["next", "truncated"][7] = True
    rb = buffer(sample_unit=ts.ReturnToGo(0.5))
    counts = []
    for steps in ([0, 1, 2, 3, 5, 6, 7], [4], [8], [9, 10, 11]):
        rb.extend(data[steps])
        counts.append(len(check(rb)))
    assert counts == [3, 8, 0, 12]


@pytest.mark.parametrize("seed", range(6))
def test_random_writes_and_edits_of_rewards_that_often_repeat(seed):
    """A new record often has the return that its slot had before, which must not mislead."""
    rng, ndim = random.Random(seed), 1 + seed % 2
    data = environments([9, 3, 20, 8] * 4, [20, 8, 9, 3] * 4)
    data[REWARD] = torch.tensor(rng.choices([0.0, 0.0, 0.0, 1.0], k=320)).view(2, 160, 1)
    gamma = [0, 0.5, 1][seed % 3]
    rb = buffer(size=32, ndim=ndim, sample_unit=ts.ReturnToGo(gamma))
    for part in data.split(2, 1):
        rb.extend(part)
        if rb.can_sample() and rng.random() < 0.3:
            batch = rb.sample(1)
            rb.write_back(batch.set(REWARD, 1 - batch[REWARD]), [REWARD])
        if rng.random() < 0.5:
            check(rb, gamma)


def test_assigned_settings_and_a_field_that_several_readers_share():
    field = ts.ReturnToGo(0.5)
    first, second = (
        buffer(with_rewards(episodes(6)).set("cost", torch.rand(6, 2)), sample_unit=field)
        for _ in range(2)
    )
    view = first.view(
        sample_unit=field.with_fields(ts.ReturnToGo(1, reward_key="cost", out_key="x"))
    )
    for field.gamma, field.reward_key in ((0.5, REWARD), (0.25, REWARD), (0.25, "cost")):
        check(first, field.gamma, field.reward_key)
        check(second, field.gamma, field.reward_key)
        check(view, field.gamma, field.reward_key, stored=first)
        check(view, 1, "cost", "x", stored=first)


def test_the_sums_are_not_pickled():
    rb = buffer(episodes(9000), size=9000, sample_unit=ts.ReturnToGo(0.5))
    before = len(pickle.dumps(rb))
    expected = rb.windows([0])["return_to_go"]
    assert len(pickled := pickle.dumps(rb)) < before + 9000
    assert pickle.loads(pickled).windows([0])["return_to_go"] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # Torch writes the second.
@pytest.mark.parametrize("sampler", [ts.RandomSampler, ts.PrioritizedSampler])
def test_an_episodes_length_is_paid_for_once_when_it_finishes(sampler, dtype, monkeypatch):
    """The work is counted in records that are read, or whose place in their run is looked up."""
    data = episodes(3000, 3000, 3000).set("latent", torch.zeros(9000))
    data[REWARD] = torch.rand(9000, 1).to(dtype)
    unit = sequence(4).with_fields(ts.ReturnToGo(0.5), ts.ReturnToGo(out_key="total"))
    rb = buffer(data[:3000], size=5000, sampler=sampler(), sample_unit=unit, batch_size=16)
    rb.sample()
    rb.extend(data[3000:4900])
    rb.sample(), rb.eligible_anchors()

    sizes, build = [], ts.Steps.__init__

    def counting(self, scope, slot, *rest):
        sizes.append(np.size(slot))
        build(self, scope, slot, *rest)

    monkeypatch.setattr(ts.Steps, "__init__", counting)
    costly = []
    for start in range(4900, 6200, 20):
        sizes.clear()
        rb.extend(data[start : start + 20])
        batch = rb.sample().set("td_error", torch.rand(16, 4))
        rb.update_tensordict_priority(batch), rb.write_back(batch, ["latent"])
        # A uniform draw seldom counts the anchors, and would then catch up on many rounds at once.
        assert len(rb._sampling.eligible_and_count(16)[0])
        if max(sizes) > 1500:
            costly.append(start + 20)
    assert costly == [6000]
