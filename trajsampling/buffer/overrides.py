"""Methods that a stock buffer calls and this one does not. An override of one is refused."""

from typing import Any

from .._checks import is_ours, package_of
from ..adapter.buffers import UNCALLED_HOOKS
from ..samplers.base import AnchorSampler
from ..samplers.prioritized import PrioritizedSampler


def _is_ours_or_torchrls(defined: Any) -> bool:
    return is_ours(defined) or package_of(defined) == "torchrl"


def overrides(part: Any, name: str) -> bool:
    owner = next((kind for kind in type(part).__mro__ if name in vars(kind)), None)
    # Ray copies every inherited method into its own subclass, so the method's module counts.
    inherited = _is_ours_or_torchrls(owner) or _is_ours_or_torchrls(getattr(owner, name, None))
    return name in vars(part) or not (owner is None or inherited)


def _refuse(part: Any, names: tuple[str, ...], fix: str) -> None:
    for name in names:
        if overrides(part, name):
            raise TypeError(
                f"{type(part).__name__} overrides {name}, which ts.ReplayBuffer would never call. "
                f"{fix}"
            )


def check(buffer: Any, storage: Any, sampler: Any, writer: Any, *, gathers: bool) -> None:
    """``gathers`` is false if sampling is left to TorchRL."""
    inverse = "Do that work in an inverse transform, or in an override of the buffer's extend."
    _refuse(storage, ("set",), inverse)
    _refuse(storage, ("get",) * gathers, "Do that work in a transform.")
    _refuse(writer, ("add", "extend"), inverse)
    _refuse(buffer, UNCALLED_HOOKS, inverse)
    if isinstance(sampler, AnchorSampler):
        _refuse(sampler, ("sample", "can_sample"), "Override draw and can_draw instead.")
    if isinstance(sampler, PrioritizedSampler):
        fix = "Override the buffer's update_priority, or write records with a td_error."
        _refuse(sampler, ("update_priority", "default_priority"), fix)


class Fixed:
    """An argument of the buffer that cannot be assigned later. A subclass may use the name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is not None and self.name not in vars(buffer):
            raise AttributeError(self.name)
        return self if buffer is None else vars(buffer)[self.name]

    def __set__(self, buffer: Any, value: Any) -> None:
        if _is_ours_or_torchrls(type(buffer)):
            raise AttributeError(
                f"{self.name} is fixed when a buffer is built. Build another on the same storage, "
                "or a view."
            )
        vars(buffer)[self.name] = value
