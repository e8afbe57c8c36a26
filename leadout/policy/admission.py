"""The decision made as a request is admitted: its block size, which is 0 to bypass, and the reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

PolicyName = Literal["auto", "table", "fixed", "off"]
Cause = Literal["no_drafter", "request", "policy", "load", "acceptance", "short_reply"]


class Decision(NamedTuple):
    """How many draft tokens a request is admitted with, and why."""

    block_size: int
    reason: str
    cause: Cause = "policy"  # the reason in one word, for a metric's label
    revisable: bool = False  # whether the planner chooses the block size again in every step


@dataclass(frozen=True)
class Row:
    """One row of the `table` policy: the block size for queue depths up to `max_depth`."""

    max_depth: int
    block_size: int

    def __post_init__(self) -> None:
        if self.max_depth < 1 or self.block_size < 0:
            raise ValueError("max_depth must be at least 1, and block_size at least 0")


class Forecast(NamedTuple):
    """What a target's planner expects of a typical request."""

    block_sizes: tuple[int, ...]  # the best at queue depth 1, 2, ...; deeper queues bypass
    savings: tuple[float, ...]  # seconds saved on each token of a reply, at those depths
    catch_up: float  # seconds that the drafter takes to prefill one token of a prompt
    acceptance: float


class Arrival(NamedTuple):
    """A request as it reaches a target."""

    depth: int  # of the target's queue, counting this request
    prompt_tokens: int
    max_tokens: int
    override: int | None = None  # the block size that the request asks for
    forecast: Forecast | None = None


@dataclass(frozen=True)
class Policy:
    """The rule that gives each arriving request its block size."""

    name: PolicyName
    largest_block: int
    table: Sequence[Row] = ()
    smallest_block: int = 1

    def decide(self, arrival: Arrival) -> Decision:
        """Choose a block size. A request's own choice outranks the policy, but not `largest_block`."""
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
                return self._decide_by_table(arrival.depth)
            case "auto":
                return self._decide_by_forecast(arrival)._replace(revisable=True)

    def _decide_by_table(self, depth: int) -> Decision:
        for row in self.table:
            if depth > row.max_depth:
                continue
            if 0 < row.block_size < self.smallest_block:
                return Decision(0, f"queue depth {depth}: the table's block is below min_block_size", "load")
            return Decision(min(row.block_size, self.largest_block), f"queue depth {depth}", "load")
        return Decision(0, f"queue depth {depth}: beyond the table", "load")

    def _decide_by_forecast(self, arrival: Arrival) -> Decision:
        forecast = arrival.forecast
        load = f"queue depth {arrival.depth}"
        if forecast is None:
            return Decision(self.largest_block, f"{load}: left to the target's planner", "policy")
        if not forecast.block_sizes:
            reason = f"{load}: drafting does not pay at {forecast.acceptance:.0%} acceptance"
            return Decision(0, reason, "acceptance")
        max_depth = len(forecast.block_sizes)
        if arrival.depth > max_depth:
            return Decision(0, f"{load}: drafting pays only up to depth {max_depth}", "load")

        saved_s = arrival.max_tokens * forecast.savings[arrival.depth - 1]
        prefill_s = arrival.prompt_tokens * forecast.catch_up
        if saved_s < prefill_s:
            return Decision(0, f"{load}: the reply is too short to repay drafting its prompt", "short_reply")
        return Decision(forecast.block_sizes[arrival.depth - 1], load, "load")
