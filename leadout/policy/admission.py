"""The decision made as a request is admitted: a block size, or bypass, and why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

PolicyName = Literal["auto", "table", "fixed", "off"]
Cause = Literal["no_drafter", "request", "policy", "load", "acceptance", "short_reply"]


class Decision(NamedTuple):
    block_size: int
    reason: str
    cause: Cause = "policy"  # the reason in a word, for a metric's label
    revisable: bool = False  # the planner may change it after the first step


@dataclass(frozen=True)
class Row:
    max_depth: int
    block_size: int

    def __post_init__(self) -> None:
        if self.max_depth < 1 or self.block_size < 0:
            raise ValueError("max_depth must be at least 1, and block_size at least 0")


class Forecast(NamedTuple):
    """What a target's planner expects of a typical request."""

    block_sizes: tuple[int, ...]  # the best at queue depth 1, 2, ...; bypass beyond the last
    savings: tuple[float, ...]  # seconds saved on each token of a reply, at those depths
    catch_up: float  # seconds that the drafter spends on each token of a prompt
    acceptance: float


class Arrival(NamedTuple):
    depth: int  # of the target's queue, counting this request
    prompt_tokens: int
    max_tokens: int
    override: int | None = None
    forecast: Forecast | None = None


@dataclass(frozen=True)
class Policy:
    name: PolicyName
    largest_block: int
    table: Sequence[Row] = ()
    smallest_block: int = 1

    def decide(self, arrival: Arrival) -> Decision:
        if not self.largest_block:
            return Decision(0, "no drafter", "no_drafter")
        if arrival.override is not None:
            return Decision(min(arrival.override, self.largest_block), "set by the request", "request")
        match self.name:
            case "off":
                return Decision(0, "policy off")
            case "fixed":
                return Decision(self.largest_block, "policy fixed")
            case "table":
                return self._look_up(arrival.depth)
            case "auto":
                return Decision(*self._foresee(arrival), revisable=True)

    def _look_up(self, depth: int) -> Decision:
        row = next((row for row in self.table if depth <= row.max_depth), None)
        if row is None:
            return Decision(0, f"queue depth {depth}: beyond the table", "load")
        if 0 < row.block_size < self.smallest_block:
            return Decision(0, f"queue depth {depth}: the table's block is below min_block_size", "load")
        return Decision(min(row.block_size, self.largest_block), f"queue depth {depth}", "load")

    def _foresee(self, arrival: Arrival) -> tuple[int, str, Cause]:
        depth, forecast, met = arrival.depth, arrival.forecast, f"queue depth {arrival.depth}"
        if forecast is None:
            return self.largest_block, f"{met}: left to the target's planner", "policy"
        if not forecast.block_sizes:
            return 0, f"{met}: drafting does not pay at {forecast.acceptance:.0%} acceptance", "acceptance"
        if depth > len(forecast.block_sizes):
            return 0, f"{met}: drafting pays only up to depth {len(forecast.block_sizes)}", "load"
        if arrival.max_tokens * forecast.savings[depth - 1] < arrival.prompt_tokens * forecast.catch_up:
            return 0, f"{met}: the reply is too short to repay drafting its prompt", "short_reply"
        return forecast.block_sizes[depth - 1], met, "load"
