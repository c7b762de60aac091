"""Attributes that are checked when they are assigned, as they are when they are passed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from . import _checks

Rule = Callable[[str, Any], Any]


def integer(minimum: int) -> Rule:
    return partial(_checks.integer, minimum=minimum)


def number(high: float = float("inf")) -> Rule:
    return partial(_checks.number, high=high)


def choice(*allowed: str) -> Rule:
    return lambda name, value: _checks.choice(name, value, *allowed)


def optional(rule: Rule) -> Rule:
    return lambda name, value: None if value is None else rule(name, value)


def unchecked(name: str, value: Any) -> Any:
    return value


class Settings:
    """A constructor assigns its arguments, and with a :meth:`_derive` then calls ``_settle``."""

    _rules: Mapping[str, Rule] = {}
    _edits = 0  # Whatever was worked out from the attributes is void once this changes.
    _layout_edits = 0  # This counts the same, but not assignments of the attributes in _annealed.
    _annealed: tuple[str, ...] = ()  # They change a batch's values, and never its layout.
    _counts_any = False  # whether attributes that have no rule count as edits; methods always do
    _settled = False

    def _settle(self) -> None:
        self._derive()
        self._settled = True

    def _derive(self) -> None:
        """Check the attributes against each other, and work out what follows from them."""

    def _check_name(self, name: str) -> None:
        """On one of our classes, a new public attribute is a mistake that nothing would read."""
        cls: Any = type(self)
        if name[0] == "_" or hasattr(self, name) or not _checks.is_ours(cls):
            return
        if name in _checks.arguments(cls):
            return
        if owners := [field for field in getattr(self, "_fields", ()) if hasattr(field, name)]:
            raise AttributeError(
                f"{name} belongs to the field {type(owners[0]).__name__}, and not to the "
                f"{cls.__name__} that with_fields returned. Keep the field in a variable, and "
                "assign to that."
            )
        raise AttributeError(
            f"{cls.__name__} has no setting {name!r}. Its settings are {_checks.arguments(cls)}."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        state = vars(self)
        if (rule := self._rules.get(name)) is None:
            self._check_name(name)
            super().__setattr__(name, value)
            if (self._counts_any or callable(value)) and name[0] != "_":
                state.update(_edits=self._edits + 1, _layout_edits=self._layout_edits + 1)
        elif name not in state:
            super().__setattr__(name, rule(name, value))
        elif (value := rule(name, value)) != state[name]:
            before = dict(state)
            try:
                state[name] = value
                if self._settled:
                    self._derive()
            except BaseException:
                state.update(before)
                raise
            state["_edits"] = self._edits + 1
            state["_layout_edits"] = self._layout_edits + (name not in self._annealed)
