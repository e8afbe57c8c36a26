"""The unit of the self-test: an item, which runs in a process of its own, and what it finds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Status = Literal["ok", "failed", "crashed", "timed out", "skipped"]


@dataclass(frozen=True)
class Finding:
    """What an item found: a line for people, and the figures behind it, which must be JSON."""

    text: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    passed: bool = True  # an item with no figures to keep may raise instead


class CannotRunError(Exception):
    """This machine lacks something that an item needs. The item is skipped, and does not fail."""


class Item(NamedTuple):
    """One check or measurement."""

    name: str
    part: str
    run: Callable[[], Finding | str]  # it is pickled
    limit_s: float
    interprets: bool = False  # whether Triton interprets its kernels, and does not compile them
    runs_alone: bool = False  # because it is timed, or needs all the memory or all the cores


@dataclass(frozen=True)
class Outcome:
    """How an item ended."""

    status: Status
    finding: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    traceback: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status not in ("ok", "skipped")
