"""The stateful test holds write_back to the oracle on padding, stale slots and repeats."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import data as rl
from torchrl.envs import Compose, ExcludeTransform, ObservationNorm

import trajsampling as ts
from trajsampling.store import columns
from trajsampling.toy import environments, episodes

from ..helpers import IDS, buffer, sequence


def stateful(data):
    zeros = torch.zeros(*data.shape, 2)
    return data.set("state", TensorDict(h=zeros, c=zeros.clone(), batch_size=data.shape))


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("kind", [rl.LazyTensorStorage, rl.LazyMemmapStorage])
@pytest.mark.parametrize("shared", [False, True])
def test_a_slice_of_a_group_with_gradients_survives_a_checkpoint(shared, kind, ndim, tmp_path):
    def make():
        options = {"sample_unit": sequence(2, burn_in=1), "shared": shared, "traj_key": None}
        return ts.ReplayBuffer(storage=kind(8, ndim=ndim), **options)

    (rb := make()).extend(stateful(environments([4], [4])), source=0)
    batch = rb.windows(rb.eligible_anchors()[[0, -1]])
    fresh = (batch["observation"].double() + 1).requires_grad_() * 1
    rb.write_back(batch.set(("state", "h"), fresh).set(("state", "c"), -fresh)[:, 1:], ["state"])
    rb.dumps(tmp_path), (resumed := make()).loads(tmp_path)
    stored = resumed[:].reshape(-1)
    written = stored[stored["state", "h"].any(-1)]
    assert ts.toy.spell(written) == "a0 a1 b3"
    assert torch.equal(written["state", "c"], -1 - written["observation"])


def test_it_changes_no_priority_and_no_epoch():
    rb = buffer(stateful(episodes(4)), sampler=ts.PrioritizedSampler(alpha=1))
    epochs = rb.view(sampler=ts.SamplerWithoutReplacement(), batch_size=1)
    rb.update_priority([0, 1, 2, 3], [0, 0, 0, 1]), epochs.sample()
    batch = rb.windows(range(4))
    rb.write_back(batch, ["state", "action"])
    assert rb.sample(50)["index"].unique() == 3 and len(list(epochs)) == 3
    rb.update_tensordict_priority(batch.set("td_error", torch.tensor([1.0, 0, 0, 0])))
    assert rb.sample(50)["index"].unique() == 0


@pytest.mark.parametrize("failures", [1, 2])
def test_an_interrupted_one_blends_no_record(failures, monkeypatch):
    rb, write, calls = buffer(stateful(episodes(4))), columns.Columns.write, []

    def fail(self, entries, *arguments):
        calls.append(write(self, dict([next(iter(entries.items()))]), *arguments))
        if len(calls) <= failures:
            raise KeyboardInterrupt if len(calls) == 1 else MemoryError
        write(self, entries, *arguments)

    batch = rb.windows([1])
    batch["state"] += 1
    monkeypatch.setattr(columns.Columns, "write", fail)
    with pytest.raises(KeyboardInterrupt):
        rb.write_back(batch, ["state"])
    monkeypatch.undo()
    rb.write_back(batch, ["state"])
    rows = rb.windows(rb.eligible_anchors())
    assert torch.equal(rows["state", "h"], rows["state", "c"])
    assert rows["state", "h"][:, 0].tolist() == ([0, 1, 0, 0] if failures == 1 else [0, 0, 0])


def unit(field):
    return {"sample_unit": sequence(2).with_fields(field)}


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ({}, IDS, "labels records"),
        ({}, "step_count", "labels records"),
        ({}, "next", "labels records"),
        ({}, ("next", "truncated"), "fences windows"),
        ({}, "index", "no 'index' to write back to"),
        ({}, "absent", "The batch has no 'absent'"),
        (unit(ts.NStep(2, 1)), ("next", "reward"), "NStep has rebuilt"),
        (unit(ts.AtStart("state")), "state", "AtStart has rebuilt"),
        (unit(ts.Offsets({"observation": 1})), "observation", "Offsets has rebuilt"),
        (unit(ts.ReturnToGo()), "return_to_go", "no 'return_to_go' to write back to"),
        ({"frames": ts.FrameStack(1)}, "pixels", "FrameStack has rebuilt"),
        ({"transform": ObservationNorm(1, 2, ["observation"])}, "observation", "Norm has rebuilt"),
        (
            {"transform": Compose(Compose(ObservationNorm(1, 2, ["observation"])))},
            "observation",
            "Norm has rebuilt",
        ),
        (
            {"sample_unit": sequence(2), "transform": ExcludeTransform("validity_mask")},
            "state",
            "padding would be written",
        ),
        ({"sampler": rl.SliceSampler(slice_len=2, traj_key=IDS)}, "action", "index_generation"),
    ],
)
def test_a_refusal_changes_nothing(options, key, message):
    rb = buffer(stateful(episodes(4, pixels=True)), **options)
    before, batch = rb.storage[:].clone(), rb.sample(4)
    with pytest.raises((KeyError, ValueError), match=message):
        rb.write_back(batch.set("action", batch["action"] + 1), ["action", key])
    assert (rb.storage[:] == before).all()


def test_other_refusals():
    rb = buffer(stateful(episodes(4)))
    batch = rb.sample(2)
    with pytest.raises(TypeError, match="list of keys"):
        rb.write_back(batch, "action")
    with pytest.raises(TypeError, match="one nested key"):
        rb.write_back(batch, ("state", "h"))
    with pytest.raises(ValueError, match="has shape"):
        rb.write_back(batch.set("action", torch.zeros(2, 3)), ["action"])
    frozen = ts.ReplayBuffer(storage=rb.storage, writer=rl.ImmutableDatasetWriter())
    for reader in (frozen, frozen.view()):
        with pytest.raises(RuntimeError, match="allows no writes"):
            reader.write_back(batch, ["state"])
