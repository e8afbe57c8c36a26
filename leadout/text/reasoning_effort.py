"""Translates a request's `reasoning_effort` into the variables that a chat template has for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.text.formats import HARMONY

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_UNSET = (None, "auto", "default")
_SWITCHES = ("enable_thinking", "thinking")
_HARMONY_LEVELS = ("low", "medium", "high")  # its template prints any word, but the model knows only these


@dataclass(frozen=True)
class EffortControls:
    """How a template lets a request control thinking. It may have neither control."""

    switch: str | None  # the variable that turns thinking on and off
    levels: tuple[str, ...]  # the values that its variable `reasoning_effort` takes

    def variables(self, effort: str) -> dict[str, Any]:
        """Return the template variables that come closest to an effort."""
        variables: dict[str, Any] = {}
        if self.switch:
            variables[self.switch] = effort != "none"
        if effort in self.levels:
            variables["reasoning_effort"] = effort
            return variables
        candidates = [level for level in reversed(self.levels) if level != "none"]  # a tie goes to the higher
        if candidates:
            wanted = _LEVELS.index(effort)
            variables["reasoning_effort"] = min(
                candidates, key=lambda level: abs(_LEVELS.index(level) - wanted)
            )
        return variables


def validate_effort(effort: str | None) -> str | None:
    """Return a request's `reasoning_effort` as a level, or None if it leaves the choice to the model."""
    if effort in _UNSET:
        return None
    if effort not in _LEVELS:
        raise InvalidRequestError(
            f"reasoning_effort must be one of {', '.join(_LEVELS)}.", "reasoning_effort"
        )
    return effort


def probe_effort_controls(source: str, render: Callable[[dict[str, Any]], str | None]) -> EffortControls:
    """Find a template's controls by rendering it with each. `render` returns None if that fails."""
    switch = None
    for name in _SWITCHES:
        on = render({name: True})
        off = render({name: False})
        if on is not None and off is not None and on != off:
            switch = name
            break
    if "reasoning_effort" not in source:
        return EffortControls(switch, ())
    candidates = _HARMONY_LEVELS if HARMONY.signature in source else _LEVELS
    levels = tuple(level for level in candidates if render({"reasoning_effort": level}) is not None)
    return EffortControls(switch, levels)
