"""Finds out what a buffer holds and what it really samples."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torchrl.data import ReplayBuffer as StockBuffer

from . import _checks
from .adapter import buffers
from .adapter.samplers import generator_of
from .adapter.storages import revision as storage_revision
from .buffer.reader import BufferReader
from .index.arrays import Array, changes
from .index.steps import Steps, steps_at, stored
from .read.sampling import Sampling
from .report import AuditReport, Contents
from .store import chaining, fingerprints
from .store.keys import DONE_KEY, MASK_KEY, TRAJ_KEY, TRUNCATED, Keys
from .store.records import Records
from .store.sync import sync
from .store.values import as_array

_REWARD = ("next", "reward")
_SURE = 20  # A step that uniform draws would hit this often is missed by chance once in 5e8 times.


def indexed(
    rb: StockBuffer,
    traj_key: Any = TRAJ_KEY,
    step_key: Any = ...,
    done_key: Any = DONE_KEY,
    join_keys: Any = ...,
) -> Records:
    """Our buffer's own index, or a new one of a stock buffer's storage as it stands."""
    if not isinstance(rb, StockBuffer):
        raise TypeError(
            f"Expected a replay buffer, not a {type(rb).__name__}. Of a Mix, pass a member."
        )
    if isinstance(rb, BufferReader):
        with rb._current() as records:
            pass
    else:
        records = Records(rb.storage, Keys(traj_key, step_key, done_key, join=join_keys))
        with records.locks.threads, records.locks.processes:
            sync(records)
    if len(records.index) == records.index.voids:
        raise RuntimeError("The buffer is empty. Write to it first.")
    return records


@contextmanager
def _random_state_kept(generator: torch.Generator | None) -> Iterator[None]:
    state, numpy_state = generator and generator.get_state(), np.random.get_state()
    with torch.random.fork_rng():
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            if generator is not None:
                generator.set_state(state)  # type: ignore[arg-type]


def _window_starts(rb: StockBuffer, slots: Array, info: dict[Any, Any], batch_size: int) -> Array:
    position = np.arange(slots.size)
    sampler = rb.sampler
    if slots.ndim == 2:
        return position % slots.shape[1] == 0
    if hasattr(sampler, "slice_len"):
        uneven = not sampler.strict_length or any(getattr(sampler, "span", ()))
        if not uneven or getattr(sampler, "pad_output", False):
            return position % (sampler.slice_len or batch_size // sampler.num_slices) == 0
        if (ends := info.get(getattr(sampler, "truncated_key", TRUNCATED))) is None:
            raise ValueError(
                "The slices differ in length, and nothing marks where each one ends. Give the "
                "sampler a truncated_key."
            )
        return np.roll(ends.numpy(force=True).reshape(-1) != 0, 1)
    if "anchor_index" not in info:
        return position >= 0
    anchors = info["anchor_index"].numpy(force=True).reshape(slots.size, -1)
    if slots.size % batch_size:
        return changes(*anchors.T)
    return position % (slots.size // batch_size) == 0


def _rehearsal(rb: StockBuffer, records: Records, batch_size: int) -> Iterator[tuple[Any, ...]]:
    """From a copy of the sampler: batches, their info, their slots, and each position's window."""
    if not (isinstance(rb, BufferReader) and rb._sampling):
        for data, info in buffers.rehearse(rb, batch_size):
            index = info["index"]
            slots = records.slots(
                index[0] if isinstance(index, tuple) and len(index) == 1 else index
            )
            yield data, info, slots, _window_starts(rb, slots, info, batch_size).cumsum()
    with rb._current():
        sampling = Sampling(
            records,
            copy.deepcopy(rb._sampling.sampler, {id(records): records}),
            rb._unit,
            rb._where,
        )
    while True:
        with rb._current():
            plan, entries = sampling.sample_entries(batch_size, rb._generator(), None)
            data = sampling.as_batch(plan, entries)
        numbers = plan.spread(np.arange(len(plan.anchors)) + 1)
        yield data, entries, records.slots(entries["index"]), numbers.ravel()


def audit(
    rb: StockBuffer,
    *,
    windows: int = 2000,
    batch_size: int | None = None,
    traj_key: NestedKey | None = TRAJ_KEY,
    step_key: Any = ...,
    done_key: NestedKey | None = DONE_KEY,
    observation_keys: Sequence[NestedKey] | None = None,
) -> AuditReport:
    """Sample a buffer, ours or TorchRL's, and check the windows against its labels and its data.

    Labels can be wrong, so it also compares each record's next observation with that of the step
    which they say follows. Where the two differ there is a *break*. :class:`ReplayBuffer` draws no
    window over one, unless it was told to trust its labels.

    The buffer, its sampler's state and the random generators are left as they were; its transforms
    do run. Pause any writers meanwhile. In a notebook, the report shows with pictures.

    Args:
        rb: The buffer.
        windows: Sample whole batches until there are at least so many windows.
        batch_size: Needed if the buffer has none of its own.
        traj_key: Where a stock buffer has its ids. This and the next two are as for
            :class:`ReplayBuffer`, which is audited with its own keys.
        step_key: Its step numbers.
        done_key: Its done flags.
        observation_keys: The entries to compare; ``[]`` for none. By default, the observations
            that are also under ``"next"`` and chain as a rule.

    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sample_unit=ts.Sequence(2, stride=2))
    >>> _ = rb.extend(ts.toy.episodes(3, 4))
    >>> print(ts.audit(rb, batch_size=100))
    stored:       7 records, 2 trajectories, 2 runs, 0 holes
    sampled:      2000 windows
    mixed:        0.0%
    out of order: 0.0%
    never drawn:  nothing
    """
    _checks.integer("windows", windows, 1)
    if (batch_size := batch_size or rb.batch_size) is None:
        raise ValueError("This buffer has no batch_size. Pass one to audit().")
    given: Any = ... if observation_keys is None else ()
    if observation_keys:
        given = _checks.keys("observation_keys", observation_keys)
    records = indexed(rb, traj_key, step_key, done_key, given)
    revision = storage_revision(records.storage)
    index, everyone = records.index, stored(records.index)
    unit = rb._unit if isinstance(rb, BufferReader) else buffers.unit_of(rb)
    gap, across = (
        getattr(unit, "dilation", 1),
        getattr(unit, "episode_boundary", "") == "include_reset",
    )
    own_offsets = isinstance(rb, BufferReader) and not _checks.is_ours(type(unit))
    broken = np.zeros(len(index), bool)  # by slot: whether the index has a false join after it
    after_break = np.zeros(len(index), bool)
    with records.locks.threads:  # Without the lock, another thread could move the records.
        records.attach()
        keys = chaining.evident(records) if given is ... else list(given)
        if keys:
            unchained = steps_at(index, chaining.unchained(records, keys, everyone.slot))
            broken[unchained.shift(-1).slot] = after_break[unchained.slot] = True
        autoresets = _autoresets(records, everyone, keys)
    counts, drawn = np.zeros(3, int), np.zeros(len(index), int)

    with _random_state_kept(rb._generator() if isinstance(rb, BufferReader) else generator_of(rb)):
        for data, info, slots, number in _rehearsal(rb, records, batch_size):
            if storage_revision(records.storage) != revision:
                raise RuntimeError("The buffer was written to during the audit. Pause its writers.")
            valid, learning = (
                _mask(info, slots, key) for key in ("validity_mask", "learning_mask")
            )
            flat, number = steps_at(index, slots.reshape(-1)[valid]), number[valid]
            owners, steps, inside = flat.trajectory, flat.step, np.diff(number) == 0
            mixes = inside & (np.diff(owners) != 0)
            if across:  # A reset that the unit was told to include is no fault.
                left = index.state.table["last"][owners[:-1]] - steps[:-1]
                mixes &= (steps[1:] >= gap) | (left >= gap)
            jumps = inside & (np.diff(owners) == 0) & (np.diff(steps) != gap) & (not own_offsets)
            mixes |= _spans(broken, flat, np.diff(steps) * (inside & (np.diff(owners) == 0)))
            beyond = _reads_a_break(records, broken, flat, data, valid)
            mixed = np.union1d(number[1:][mixes], number[beyond])
            counts += number[-1], len(mixed), len(np.setdiff1d(number[1:][jumps], mixed))
            # A transform may keep only part of each window, as frame stacking does.
            data.unlock_().set(
                "audited_slot", torch.tensor(np.where(learning.reshape(slots.shape), slots, -1))
            )
            kept = rb.transform(data).get("audited_slot", data["audited_slot"]).numpy(force=True)
            np.add.at(drawn, kept[kept >= 0], 1)
            if counts[0] >= windows:
                break

    rate, drawn = drawn.sum() / len(everyone), drawn[everyone.slot]
    numbers, which, frequency = np.unique(everyone.step, return_inverse=True, return_counts=True)
    missed = (np.bincount(which, drawn) == 0) & (frequency * rate >= _SURE)
    ends = everyone.finishes & (everyone.after == 0)
    trajectories, runs = np.unique(everyone.trajectory), int((everyone.before == 0).sum())
    entries, owners = index.state.table, everyone.trajectory
    began_broken = entries["broken"][owners] & (everyone.step == entries["first"][owners])
    contents = Contents(
        capacity=index.capacity,
        width=records.columns.width,
        head=index.head,
        slot=everyone.slot,
        trajectory=owners,
        step=everyone.step,
        before=everyone.before,
        after=everyone.after,
        finishes=everyone.finishes,
        after_break=after_break[everyone.slot] | began_broken,
        drawn=drawn,
    )
    return AuditReport(
        records=len(everyone),
        trajectories=len(trajectories),
        runs=runs,
        holes=runs - len(trajectories),
        windows=int(counts[0]),
        mixed=float(counts[1] / counts[0]),
        out_of_order=float(counts[2] / counts[0]),
        never_drawn=tuple(numbers[missed].tolist()),
        ends_never_drawn=bool(ends.sum() * rate >= _SURE and not drawn[ends].any()),
        breaks=int(broken.sum() + index.state.table["broken"][trajectories].sum()),
        autoresets=autoresets,
        contents=contents,
    )


def _autoresets(records: Records, everyone: Steps, keys: list[NestedKey]) -> int:
    """Such a record starts where the previous episode ended, and earns nothing."""
    firsts = everyone[everyone.step == 0]
    lasts = firsts.shift(-1, across_resets=True)
    ended = (lasts.slot != firsts.slot) & lasts.finishes
    if not (keys and ended.any()):
        return 0
    starts, ends = fingerprints.of_slots(records, firsts.slot[ended], keys)
    finals = fingerprints.of_slots(records, lasts.slot[ended], keys)[1]
    found = (starts == finals) & (starts != ends)
    if _REWARD in records.columns.tensors:
        rewards = records.columns.gather([_REWARD], firsts.slot[ended])[_REWARD]
        found &= as_array(rewards == 0).reshape(len(found), -1).all(1)
    return int(found.sum()) if 2 * found.sum() > len(found) else 0  # A few may be chance.


def _reads_a_break(records: Records, broken: Array, steps: Steps, data: Any, valid: Array) -> Array:
    """Whether each position's frame stack, or its n-step target, spans one."""
    back = np.minimum(steps.before, records.frames.N - 1 if records.frames else 0)
    ahead = np.zeros_like(back)
    if "steps_to_next_obs" in data.keys() and "steps_to_next_obs" not in records.columns.leaves:
        ahead = data["steps_to_next_obs"].numpy(force=True).reshape(len(valid), -1)[valid, 0] - 1
    return _spans(broken, steps.shift(-back), back + ahead)


def _spans(broken: Array, steps: Steps, distances: Array) -> Array:
    """Whether there is a break between each of these records and the one so many steps on."""
    found = np.zeros(len(distances), bool)
    for ahead in range(distances.max(initial=0) if broken.any() else 0):
        far = (distances > ahead).nonzero()[0]
        found[far] |= broken[steps[far].shift(ahead).slot]
    return found


def _mask(info: dict[Any, Any], slots: Array, key: str) -> Array:
    """The positions that are true under ``key`` and in the sample's other signs of padding."""
    mask = np.ones(slots.size, bool)
    for name in {key, "validity_mask", MASK_KEY} & info.keys():
        mask &= info[name].numpy(force=True).reshape(-1)
    return mask
