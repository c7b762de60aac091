"""A buffer, a twin that is forever saved and reloaded, and the oracle, driven together.

The buffer takes the fused way wherever it can, and the twin always takes the general way.
"""

import itertools
import pickle
import random
import tempfile
from functools import partial
from math import inf

import pytest
import torch
from hypothesis import reject, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

import trajsampling as ts

from . import oracle, world
from .helpers import bound_at, failing_write

KEYS = [("id", "step")] * 3 + [("id", "step", "is_init"), ("id",), ("id", "is_init"), ("step",), ()]
FIELDS = ["n_step", "goal", "earlier", "offsets", "returns", "at_start"]
UNITS = ["transition", "n_step", "goal", "offsets"] + ["trajectory"] * 3 + ["sequence"] * 7
SAMPLERS = ["random", "epochs", "prioritized", "prioritized", "latest"]
PAIRS = [(sampler, unit) for sampler in SAMPLERS for unit in UNITS]
PAIRS += [("geometric", None)] * 8 + [("slices", None), ("slice_epochs", None)] * 3


class Latest(ts.AnchorSampler):
    def draw(self, eligible, count, rng):
        return eligible.newest(count)


class Earlier(ts.Field):
    history = 2

    def compute(self, steps, read, rng):
        return {"earlier": read(steps.shift(-2), "pixels")}


def as_if_from(rb, batch):
    """A buffer takes back only its own batches, so this stamps a twin's as one of them."""
    counts = world.unstamped(batch)["index_generation"]
    return batch.copy().set("index_generation", counts | rb._stamp())


def sequence_options(rng):
    boundary = rng.choice(["pad", "stop", "stop", "include_reset"])
    return {
        "learn_length": rng.randint(1, 4),
        "burn_in": rng.randint(0, 3),
        "bootstrap": rng.randint(0, 2),
        "stride": rng.choice([1, 2, 2, 3]),
        "stride_from": rng.choice(["episode", "episode", "rollout"]),
        "dilation": rng.choice([1, 1, 2]),
        "episode_boundary": boundary,
        "rollout_boundary": rng.choice(["cross", "cross", "pad", "stop"]),
        "short_sequence": "pad" if boundary == "include_reset" else rng.choice(["pad", "drop"]),
        "complete": rng.random() < 0.2,
        "layout": rng.choice(["flat", "batch_time"]),
    }


class Machine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 2**32))
    def build(self, seed):
        rng = self.rng = random.Random(seed)
        self.keys, envs = rng.choice(KEYS), rng.randint(1, 3)
        self.sampler, self.unit = rng.choice(PAIRS)
        self.frames, self.store_next = rng.choice([0, 0, 1, 2]), rng.random() < 0.5
        self.joins = rng.choice(["found", "found", "found", "named", "trusted", "noise"])
        size, width = envs * rng.randint(6, 14), envs if rng.random() < 0.3 else None
        self.model = oracle.Oracle(size, width, chains=self.joins in ("found", "named"))
        self.world = partial(
            world.World, rng, keys=self.keys, serial=itertools.count(1), noise=self.joins == "noise"
        )
        self.worlds = {None: self.world(envs, longest=rng.choice([2, 9, 9, 40]))}
        self.worlds |= {name: self.world(envs) for name in ("b", "colliding")}
        self.options, self.partial, self.strict = (
            sequence_options(rng),
            rng.random() < 0.5,
            rng.random() < 0.5,
        )
        self.per = rng.choice(["anchor", "sequence", "transition"])
        resets = self.unit == "sequence" and self.options["episode_boundary"] == "include_reset"
        self.strategy = rng.choice(["future", "episode", "episode" if resets else "final"])
        self.fields = [self.unit] if self.unit in FIELDS else []
        if self.unit and rng.random() < 0.6:
            self.fields += rng.sample(sorted({*FIELDS} - {self.unit, "returns" * resets}), 2)
        self.where = "chosen" if rng.random() < 0.3 else None
        self.rb, self.twin = bound_at(1, self.make()), bound_at(inf, self.make())
        self.viewed = sequence_options(rng)
        self.look_at_the_twin()
        self.late, self.priority, self.highest = [], {}, 1.0
        frames = self.frames + max(2 * ("earlier" in self.fields), "offsets" in self.fields)
        unit = {
            "sequence": oracle.Sequence(**self.options, frames=frames),
            "trajectory": oracle.Trajectory(self.partial, frames=frames),
            None: oracle.Step(2, frames)
            if self.sampler == "geometric"
            else oracle.Slice(3, self.strict, frames),
        }.get(self.unit, oracle.Step(frames=frames))
        finished = "returns" in self.fields or ("goal" in self.fields and self.strategy == "final")
        self.rule = oracle.Narrowed(unit, self.where, finished)
        self.show_the_chain()

    def show_the_chain(self):
        """The oracle is told that the data chains. The buffer has to see one join first."""
        while self.joins == "found" and not any(r.at(1) for r in self.model.records()):
            self.collect(2, None)

    def look_at_the_twin(self):
        """This view stays through loads. Its epochs and its generator are its own."""
        unit, epochs = ts.Sequence(**self.viewed), ts.SamplerWithoutReplacement()
        self.view = self.twin.view(sampler=epochs, sample_unit=unit, where="chosen")
        self.view.set_rng(torch.Generator().manual_seed(1))

    def make(self):
        samplers = {
            "random": ts.RandomSampler(),
            "latest": Latest(),
            "epochs": ts.SamplerWithoutReplacement(),
            "prioritized": ts.PrioritizedSampler(alpha=1.0, beta=1.0, per=self.per, eta=0.5),
            "geometric": ts.GeometricTrajectoryWindowSampler(2, 4, 0.8),
            "slices": ts.SliceSampler(slice_len=3, strict_length=self.strict),
            "slice_epochs": ts.SliceSampler(
                slice_len=3, strict_length=self.strict, replacement=False
            ),
        }
        units = {
            "transition": ts.Transition(),
            "n_step": ts.NStep(3, 0.5),
            "goal": ts.Goal(keys=["pixels"], strategy=self.strategy, p_current=0.2, p_random=0.2),
            "offsets": ts.Offsets({"pixels": [-1, 3], ("next", "reward"): 1}, out_key="near"),
            "returns": ts.ReturnToGo(0.5),
            "at_start": ts.AtStart("latent"),
            "earlier": Earlier(),
            "trajectory": ts.Trajectory(partial=self.partial, layout=self.options["layout"]),
            "sequence": ts.Sequence(**self.options),
        }
        unit, more = units.get(self.unit), [units[f] for f in self.fields if f != self.unit]
        frames = ts.FrameStack(self.frames + 1, dim=-1, store_next=self.store_next)
        return ts.ReplayBuffer(
            storage=LazyTensorStorage(self.model.capacity, ndim=2 if self.model.width else 1),
            sampler=samplers[self.sampler],
            sample_unit=unit.with_fields(*more) if more else unit,
            frames=frames if self.frames else None,
            traj_key=("collector", "traj_ids") if "id" in self.keys else None,
            join_keys={"named": ["pixels"], "trusted": ()}.get(self.joins, ...),
            where=self.where,
            generator=torch.Generator().manual_seed(0),
            batch_size=6,
        )

    def attempt(self, on_model, on_buffer):
        before = {slot: id(record.data) for slot, record in self.model.slots.items()}
        try:
            on_model()
        except oracle.Ambiguous:
            reject()
        except oracle.Refused:
            for rb in (self.rb, self.twin):
                with pytest.raises(ValueError):
                    on_buffer(rb)
            return
        on_buffer(self.rb), on_buffer(self.twin)
        for slot, record in self.model.slots.items():
            if before.get(slot) != id(record.data):
                self.priority[slot] = self.highest

    def write(self, rows, source=None):
        rows = [[dict(record) for record in row] for row in rows]
        data = world.as_tensordict(rows)
        self.attempt(
            lambda: self.model.extend(rows, source), lambda rb: rb.extend(data, source=source)
        )

    @rule(steps=st.integers(1, 6), source=st.sampled_from([None, None, "b"]))
    def collect(self, steps, source):
        self.write(self.worlds[source].rollout(steps), source)

    @rule(steps=st.integers(1, 4))
    def collect_with_the_same_ids(self, steps):
        self.write(self.worlds["colliding"].rollout(steps))

    @rule(steps=st.integers(1, 3))
    def drop_a_write(self, steps):
        self.worlds[None].rollout(steps)
        self.collect(2, None)

    @rule(times=st.integers(2, 6))
    def collect_several(self, times):
        for _ in range(times):
            self.collect(self.rng.randint(1, 4), None)
            self.anchors_agree()

    @precondition(lambda self: "step" in self.keys)
    @rule(steps=st.integers(1, 3))
    def hold_back(self, steps):
        self.late.append(self.worlds[None].rollout(steps))

    @precondition(lambda self: "step" in self.keys)
    @rule(steps=st.integers(1, 3))
    def swap_two_rollouts(self, steps):
        for rows in reversed([self.worlds[None].rollout(steps) for _ in range(2)]):
            self.write(rows)
            self.anchors_agree()

    @precondition(lambda self: self.late)
    @rule(again=st.booleans())
    def deliver_late(self, again):
        rows = self.late[0] if again else self.late.pop(self.rng.randrange(len(self.late)))
        self.write([self.rng.sample(row, len(row)) for row in rows])

    @rule()
    def restart_the_collector(self):
        self.worlds[None].restart()
        self.collect(self.rng.randint(1, 3), None)

    @precondition(lambda self: self.model.slots)
    @rule(kind=st.sampled_from(["same", "other", "copy"]))
    def overwrite(self, kind):
        slot = self.rng.choice(sorted(self.model.slots))
        if kind == "other":
            data = self.world(1).step(0)
            data |= {"id": 1000 + data["serial"]} if "id" in data else {}
        elif kind == "same":
            data = dict(self.model.slots[slot].data, reward=9.0)
        else:
            # With one serial in two records, the buffer could take that entry for one that chains.
            serial = self.world(1).step(0)["serial"]
            data = dict(self.model.slots[min(self.model.slots)].data, reward=9.0, serial=serial)
        compared = {"named": ["frame", "next_frame"], "trusted": []}.get(self.joins, ["serial"])
        width, record = self.model.width, world.as_tensordict([[data]])[0, 0]
        index = (slot % width, slot // width) if width else slot
        self.attempt(
            lambda: self.model.assign(slot, data, compared),
            lambda rb: rb.__setitem__(index, record),
        )

    @precondition(lambda self: self.model.slots)
    @rule(fault=st.sampled_from(["large", "key", "shape"]))
    def refused_write(self, fault):
        spare = self.world(self.worlds[None].envs)
        data = world.as_tensordict(
            spare.rollout(self.model.capacity + 1 if fault == "large" else 2)
        )
        if fault == "key":
            del data["observation"]
        elif fault == "shape":
            data["next", "reward"] = torch.zeros(*data.shape, 3)
        with pytest.raises((KeyError, ValueError)):
            self.rb.extend(data, source="c")

    @precondition(lambda self: self.model.slots)
    @rule(steps=st.integers(1, 4))
    def failed_write(self, steps):
        envs = self.worlds[None].envs
        data = world.as_tensordict(self.world(envs).rollout(steps))
        for rb in (self.rb, self.twin):
            failing_write(rb, data, source="c")
        self.model.fail(envs * steps)

    @rule(really=st.integers(0, 3))
    def empty(self, really):
        if not really:
            self.rb.empty(), self.twin.empty()
            self.model.empty(counted="step" in self.keys or "is_init" in self.keys)
            self.highest = 1.0
            self.show_the_chain()

    @rule(how=st.sampled_from(["pickle", "state_dict", "dumps"]), fresh=st.booleans())
    def reload_the_twin(self, how, fresh):
        if how == "pickle":
            self.view, self.twin = pickle.loads(pickle.dumps((self.view, self.twin)))
            bound_at(inf, self.twin)
            return
        target = self.make() if fresh else self.twin
        if how == "state_dict" or not self.twin.storage.initialized:
            target.load_state_dict(self.twin.state_dict())
        else:
            with tempfile.TemporaryDirectory() as folder:
                self.twin.dumps(folder)
                target.loads(folder)
        self.twin = bound_at(inf, target)
        if self.joins == "noise":  # A load is then a break, so all three need one.
            self.rb.load_state_dict(self.rb.state_dict()), self.model.load()
        if fresh:
            self.look_at_the_twin()

    @precondition(lambda self: self.model.slots)
    @rule(how=st.sampled_from(["set_at_", "assign"]))
    def choose_again(self, how):
        record, width = self.rng.choice(self.model.records()), self.model.width
        record.data["chosen"] = not record.data["chosen"]
        value, at = torch.tensor([record.data["chosen"]]), divmod(record.slot, width or 1)
        for rb in (self.rb, self.twin):
            if how == "set_at_":
                rb.set_at_("chosen", value, at if width else at[0])
            else:
                rb[at[::-1] if width else at[0]] = TensorDict(chosen=value)

    @rule()
    def read_the_view_and_write_back(self):
        rule = oracle.Narrowed(oracle.Sequence(**self.viewed, frames=self.frames), where=True)
        anchors = [record.slot for record in self.model.records() if rule.eligible(record)]
        assert world.slots(self.view.eligible_anchors(), self.model) == anchors
        if not anchors:
            return
        batch = self.view.sample()
        world.check_sequences(batch, self.model, rule, self.frames)
        cells = [cell for window in world.windows_in(batch, self.model, rule) for cell in window]
        if self.rng.random() < 0.5:  # A write comes first, and some of the slots are stale.
            self.rng.choice([lambda: self.collect(2, None), lambda: self.overwrite("other")])()
        fresh = [float(self.rng.randrange(1000)) for _ in cells]
        batch["fresh"] = torch.tensor(fresh).reshape(batch.shape)
        batch["flag"] = batch["fresh"] > 300
        for reader, its_own in ((self.view, batch), (self.rb, as_if_from(self.rb, batch))):
            reader.write_back(its_own, {"latent": "fresh", "chosen": "flag"})
        for (record, valid), value in zip(cells, fresh, strict=True):
            if valid and self.model.slots[record.slot] is record:
                record.data.update(latent=value, chosen=value > 300)

    def anchors(self):
        return [record.slot for record in self.model.records() if self.rule.eligible(record)]

    def anchors_agree(self):
        anchors = self.anchors()
        assert len(self.rb) == self.model.size
        assert world.slots(self.rb.eligible_anchors(), self.model) == anchors
        assert self.rb.can_sample() == bool(anchors)
        return anchors

    @invariant()
    def samples_agree(self):
        if not (anchors := self.anchors_agree()):
            with pytest.raises(RuntimeError, match="empty|No anchor"):
                self.rb.sample()
            with pytest.raises(RuntimeError):
                self.twin.sample()
            return
        batch, model, frames = self.rb.sample(), self.model, self.frames
        assert world.same(batch, self.twin.sample())
        if self.sampler == "geometric":
            assert set(world.slots(batch["anchor_index"], model)) <= set(anchors)
            return world.check_geometric(batch, model, 2, 4, frames)
        windows = self.check(batch)
        if self.rng.random() < 0.1:
            chosen = self.rng.choices(range(len(anchors)), k=3)
            picked, _ = (rb.windows(rb.eligible_anchors()[chosen]) for rb in (self.rb, self.twin))
            expected = [self.rule.window(model.slots[anchors[at]]) for at in chosen]
            assert all(a[: len(b)] == b for a, b in zip(self.check(picked), expected, strict=True))
        if self.sampler == "latest":
            by_age = sorted(anchors, key=lambda slot: (model.head - 1 - slot) % model.capacity)
            drawn = dict.fromkeys(world.slots(batch["anchor_index"], model))
            assert list(drawn) == by_age[:6]
        if self.sampler == "prioritized":
            self.check_and_update_priorities(batch, windows, anchors)

    def check(self, batch):
        model, frames = self.model, self.frames
        windows = world.windows_in(batch, model, self.rule)
        world.check_records(batch, model, windows, frames)
        world.check_latents(batch, windows, "at_start" in self.fields)
        n = 3 if "n_step" in self.fields else 1
        if self.unit == "sequence":
            world.check_sequences(batch, model, self.rule, frames, n)
        elif self.unit == "trajectory":
            world.check_fences(batch, windows, n=n)
        if "n_step" in self.fields:
            world.check_n_step(batch, model, 3, 0.5, frames)
        if "goal" in self.fields:
            world.check_goals(batch, model, frames, self.strategy, self.rule)
        if "earlier" in self.fields:
            world.check_earlier(batch, model, 2, frames)
        if "offsets" in self.fields:
            world.check_offsets(batch, model, frames)
        if "returns" in self.fields:
            world.check_returns(batch, model, 0.5)
        return windows

    def check_and_update_priorities(self, batch, windows, anchors):
        drawn = [self.priority[slot] for slot in world.slots(batch["anchor_index"], self.model)]
        total, least = (f(self.priority[slot] for slot in anchors) for f in (sum, min))
        assert world.values(batch, "anchor_probability") == pytest.approx(
            [p / total for p in drawn], rel=1e-5
        )
        assert world.values(batch, "priority_weight") == pytest.approx(
            [least / p for p in drawn], rel=1e-5
        )

        errors = [self.rng.uniform(0.1, 5) for _ in drawn]
        batch["td_error"] = -torch.tensor(errors, dtype=torch.float64).reshape(*batch.shape, 1)
        learning = (
            world.values(batch, "learning_mask")
            if "learning_mask" in batch
            else [True] * len(drawn)
        )
        cells, updates = iter(zip(errors, learning, strict=True)), []
        for window in windows:
            learned = [
                (r.slot, error)
                for (r, _), (error, used) in zip(window, cells, strict=False)
                if used
            ]
            own = [error for _, error in learned]
            mixed = 0.5 * max(own) + 0.5 * sum(own) / len(own)
            updates += {"anchor": learned[:1], "sequence": [(learned[0][0], mixed)]}.get(
                self.per, learned
            )
        sampled = dict(self.model.slots)
        if self.rng.random() < 0.3:  # A write comes first, and makes some of the updates stale.
            self.collect(self.rng.randint(1, 3), None)
        self.rb.update_tensordict_priority(batch)
        self.twin.update_tensordict_priority(as_if_from(self.twin, batch))
        updates = [(s, value) for s, value in updates if self.model.slots[s] is sampled[s]]
        self.priority |= dict(sorted(updates))
        self.highest = max([self.highest, *(value for _, value in updates)])


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=max(250, settings.default.max_examples))
