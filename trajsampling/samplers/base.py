"""The base class of samplers."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers.samplers import Sampler

from .. import _checks
from .._settings import Settings
from ..adapter.samplers import SamplerBase
from ..index.arrays import Array
from ..store.records import Records
from ..units.base import WindowUnit
from ..units.eligible import EligibleAnchors
from .epochs import Epochs, share_of

_FILE = "state.pt"
_SAVED_BY_BUFFER = ContextVar("saved_by_buffer", default=False)

VARIANTS: dict[type, type] = {}
"""Exact classes only, so that a subclass is never swapped for another class."""


class Dispatch(type(Sampler)):  # type: ignore[misc]
    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if "replacement" in kwargs:
            if cls in VARIANTS and not kwargs["replacement"]:
                del kwargs["replacement"]
                return VARIANTS[cls](*args, **kwargs)
            if "replacement" not in _checks.arguments(cls):
                check_replacement(cls, kwargs.pop("replacement"))
        _check_arguments(cls, args, kwargs)
        # Not through TorchRL's metaclass, which would keep the argument from a subclass.
        return type.__call__(cls, *args, **kwargs)


def _check_arguments(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """TorchRL's samplers have the same names and other arguments, so say what ours take."""
    if not _checks.is_ours(cls.__init__):
        return
    signature = inspect.signature(cls.__init__)
    try:
        signature.bind(None, *args, **kwargs)
    except TypeError as error:
        options = list(signature.parameters.values())[1:]
        usage = ", ".join(o.name + "=..." * (o.kind is o.KEYWORD_ONLY) for o in options)
        raise TypeError(
            f"{cls.__name__} cannot take these arguments: {error}. Call it as "
            f"{cls.__name__}({usage}). It takes no capacity, which it gets from the storage. The "
            "page 'Coming from TorchRL' says what becomes of each of TorchRL's options."
        ) from None


def check_replacement(cls: Any, replacement: bool) -> None:
    if bool(replacement) == issubclass(cls, tuple(VARIANTS.values())):
        raise TypeError(
            f"{cls.__name__} has no variant with replacement={replacement}. RandomSampler and "
            "SliceSampler have both; a subclass must derive from the one that it wants."
        )


class AnchorSampler(SamplerBase, Settings, metaclass=Dispatch):
    """Where windows start. Subclass it and write :meth:`draw`.

    It then works under every unit, field and ``frames``. The buffer holds its lock while it calls
    any of these methods.

    >>> class Latest(ts.AnchorSampler):
    ...     def draw(self, eligible, count, rng):
    ...         return eligible.newest(count)
    ...
    >>> rb = ts.ReplayBuffer(storage=LazyTensorStorage(9), sampler=Latest())
    >>> _ = rb.extend(ts.toy.episodes(3, 2))
    >>> print(ts.toy.spell(rb.sample(3)))
    b1 b0 a2
    """

    requires_shared_state = False
    _epochs: Epochs | None = None
    _is_uniform = False  # true in the one built-in class whose draw is eligible.uniform
    _draws_only_eligible = False  # true if a built-in class's anchors need no second test
    _own_randomness = False  # true if the buffer's generator must be left alone for it

    @property
    def _priority_rule(self) -> tuple[str, float] | None:
        """The ``per`` and ``eta`` of a sampler that has priorities."""
        return None

    def draw(self, eligible: EligibleAnchors, count: int, rng: np.random.Generator) -> Any:
        """Between 1 and ``count`` eligible anchors, as :class:`Steps`; by default, uniformly.

        It may also return a pair: the anchors, and a dict with one value for each of them by key,
        such as ``priority_weight``. Each value is repeated over its anchor's window.
        """
        if self._epochs:
            return self._epochs.draw(self, eligible, count, rng)
        return eligible.uniform(count, rng)

    def can_draw(self, eligible: EligibleAnchors, count: int | None) -> bool:
        """What :meth:`ReplayBuffer.can_sample` says; by default, whether there is an anchor."""
        if not self._epochs:
            return eligible.at_least(1)
        return eligible.at_least((count if count and self.drop_last else 1) * share_of(self)[1])

    def own_unit(self, batch_size: int | None) -> tuple[WindowUnit, Any] | None:
        """For a sampler that takes no ``sample_unit``: the one that it uses, and ``count``.

        Its :meth:`draw` may then return the :class:`Plan` itself.
        """
        return None

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint must keep: numbers and NumPy arrays of numbers, by name."""
        return self._epochs.get_state() if self._epochs else {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take up what :meth:`get_state` gave. By default, each name becomes an attribute."""
        if self._epochs:
            self._epochs.set_state(state.pop("epoch_queue"), state.pop("epoch"))
        for name, value in state.items():
            setattr(self, name, value)

    def reset(self) -> None:
        """Forget the records. It is called when the buffer is emptied, and before a load."""
        if self._epochs:
            self._epochs.reset()

    def _pads(self, unit: WindowUnit) -> bool:
        """Whether a window that it draws under this unit may have padding."""
        plans_itself = _checks.overrides(self, AnchorSampler.own_unit)
        return plans_itself or _checks.overrides(unit, WindowUnit.plan)

    def _bind(self, records: Records) -> None:
        if self._epochs:
            self._epochs.bind(records.token)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "replacement" and _checks.is_ours(type(self)):
            raise AttributeError(
                "replacement decides a sampler's class. Build another, and pass it to set_sampler."
            )
        # Other attributes of a user's class may be state that each draw changes.
        if name in vars(self) and name not in self._rules and name in _checks.arguments(type(self)):
            self._edits += 1
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return _checks.spelled_out(self)

    # What a stock buffer calls.

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        raise TypeError(
            f"{type(self).__name__} needs ts.ReplayBuffer, which keeps the trajectory index. "
            "Build that in place of TorchRL's buffer, and sample it directly, not through a "
            "ReplayBufferEnsemble."
        )

    @property
    def ran_out(self) -> bool:
        """Whether the last batch drawn ended an epoch."""
        return bool(self._epochs and self._epochs.over)

    @ran_out.setter
    def ran_out(self, value: bool) -> None:
        if self._epochs:
            self._epochs.over = value

    def state_dict(self) -> dict[str, Any]:
        """:meth:`get_state` as tensors, for a trainer that saves the sampler and not the buffer.

        Priorities belong to the records, and prefetched batches count as drawn. The buffer's own
        ``state_dict`` and ``dumps`` keep both.
        """
        arrays = {} if _SAVED_BY_BUFFER.get() else arrays_of(self)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a :meth:`state_dict`. The buffer must hold the records that it held then."""
        if state_dict and not _SAVED_BY_BUFFER.get():
            restore(self, {name: value.numpy(force=True) for name, value in state_dict.items()})
            self._edits += 1  # The buffer then drops its prefetched batches.

    def dumps(self, path: Any) -> None:
        """Save :meth:`state_dict` to a folder."""
        if state := AnchorSampler.state_dict(self):
            Path(path).mkdir(parents=True, exist_ok=True)
            torch.save(state, Path(path, _FILE))

    def loads(self, path: Any) -> None:
        """Load what :meth:`dumps` has saved."""
        if Path(path, _FILE).exists() or AnchorSampler.state_dict(self):
            AnchorSampler.load_state_dict(self, torch.load(Path(path, _FILE)))


def arrays_of(sampler: AnchorSampler) -> dict[str, Any]:
    """Its state, in arrays that share no memory with it."""
    arrays = {name: np.array(value) for name, value in sampler.get_state().items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"get_state() must give numbers or arrays of them, but {name!r} is not."
            )
    return arrays


def restore(sampler: AnchorSampler, arrays: dict[str, Array]) -> None:
    sampler.reset()
    if arrays:
        sampler.set_state({k: v.copy() if v.ndim else v.item() for k, v in arrays.items()})


def without_sampler_state(call: Callable[..., Any], *args: Any) -> Any:
    """Have TorchRL save or load a buffer. Our part of a checkpoint holds the sampler's state.

    The mark is set in a copy of the context, so that no interruption can leave it behind.
    """
    context = copy_context()
    context.run(_SAVED_BY_BUFFER.set, True)
    return context.run(call, *args)
