"""Checking and showing constructor arguments."""

import inspect
import math
from collections.abc import Callable, Iterable, Sized
from functools import cache
from itertools import islice
from numbers import Integral, Real
from typing import Any

from tensordict import NestedKey, unravel_key

LONGEST_WINDOW = 2**24


def spelled_out(instance: object, *hidden: str) -> str:
    public = (name for name in vars(instance) if name[0] != "_" and name not in hidden)
    shown = (f"{name}={getattr(instance, name)!r}" for name in public)
    return f"{type(instance).__name__}({', '.join(shown)})"


def overrides(instance: object, method: Callable[..., Any]) -> bool:
    """Whether a subclass, or an assignment to the instance, has replaced this method."""
    return getattr(getattr(instance, method.__name__), "__func__", None) is not method


def package_of(defined: Any) -> str:
    """The top-level package in which a class or a function is defined."""
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def is_ours(defined: Any) -> bool:
    return package_of(defined) == __package__


@cache
def arguments(cls: Any) -> list[str]:
    """The names that its constructor takes."""
    _, *taken = inspect.signature(cls.__init__).parameters.values()
    return [one.name for one in taken if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(name: str, value: Any, minimum: int) -> int:
    value = value if type(value) is int else _scalar(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def number(name: str, value: Any, high: float = math.inf) -> float:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (0 <= float(value) <= high and math.isfinite(value)):
        allowed = "finite and at least 0" if high == math.inf else f"between 0 and {high:g}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")
    return float(value)


def choice(name: str, value: str, *allowed: str) -> str:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")
    return value


def window(steps: int) -> None:
    if steps > LONGEST_WINDOW:
        raise ValueError(
            f"A window of {steps:,} steps is over the limit of {LONGEST_WINDOW:,}. Shorten it."
        )


def length(name: str, value: Any) -> int:
    window(value := integer(name, value, 1))
    return value


def offsets(name: str, values: Any) -> tuple[int, ...]:
    """Any iterable of integers. One that is too long, or endless, is not read to its end."""
    if not isinstance(values, Sized):
        values = list(islice(values, LONGEST_WINDOW + 1))
    # len() overflows on the longest ranges.
    too_many = values[LONGEST_WINDOW:] if type(values) is range else len(values) > LONGEST_WINDOW
    if too_many:
        raise ValueError(
            f"The number of offsets is over the limit of {LONGEST_WINDOW:,}. Use fewer."
        )
    items = values.tolist() if getattr(values, "ndim", None) == 1 else values
    found = tuple(one if type(one) is int else integer(name, one, -LONGEST_WINDOW) for one in items)
    window(max(map(abs, found), default=0))
    return found


def extent(unit: Any) -> None:
    window(integer("history", unit.history, 0) + integer("future", unit.future, 0))


def key(name: str, value: Any) -> NestedKey:
    parts = value if isinstance(value, tuple) else (value,)
    if not parts or not all(isinstance(part, (str, tuple)) for part in parts):
        raise TypeError(f"{name} must be a string or a tuple of strings, not {value!r}.")
    return unravel_key(value)


def keys(name: str, values: Iterable[NestedKey]) -> tuple[NestedKey, ...]:
    if isinstance(values, str) or not values:
        raise TypeError(f"{name} must be a list of keys, such as ['observation'], not {values!r}.")
    if isinstance(values, (set, frozenset)):  # Each process would give a set another order.
        values = sorted(values, key=str)
    return tuple(key(name, value) for value in values)
