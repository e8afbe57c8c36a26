"""The evidence on which a drafter is promoted or rolled back. These are pure functions."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from leadout.policy.payoff import ServiceCounts
from leadout.training.evaluation import AcceptanceStats

MIN_GRADED_BLOCKS = 200  # before a version is judged by its service

_MIN_SAVING = 0.02  # of the time that the requests take
_PROMOTION_STANDARD_ERRORS = 1.75  # 95%, one-sided, for 16 requests
# The blocks of one request are alike, so a binomial standard error is too small, and the bar is higher.
_ROLLBACK_STANDARD_ERRORS = 3.0


class Verdict(NamedTuple):
    """A candidate beside the present drafter, on the same requests. Speed-ups are over bypass."""

    is_faster: bool  # beyond doubt, and by enough to be worth a change
    candidate_speed_up: float
    present_speed_up: float
    reason: str


def judge_candidate(
    candidate: Sequence[AcceptanceStats],
    present: Sequence[AcceptanceStats] | None,
    step_seconds: Sequence[float],
) -> Verdict:
    """Compare two drafters by the time that each request would take one stream, at their best block sizes.

    Both have an entry for each request, and `present` is None if there is no drafter yet. `step_seconds`
    has the time of a step at each block size from 0.
    """
    bypass_s = [stats.num_tokens * step_seconds[0] for stats in candidate]
    candidate_s = _seconds_by_request(candidate, step_seconds)
    present_s = _seconds_by_request(present, step_seconds) if present else bypass_s
    savings = [before - after for before, after in zip(present_s, candidate_s, strict=True)]
    standard_error = stdev(savings) / math.sqrt(len(savings))
    is_faster = fmean(savings) > max(
        _PROMOTION_STANDARD_ERRORS * standard_error, _MIN_SAVING * fmean(present_s)
    )

    candidate_speed_up = sum(bypass_s) / sum(candidate_s)
    present_speed_up = sum(bypass_s) / sum(present_s)
    before = "no drafter"
    if present:
        before = f"{total(present).tokens_per_step():.2f} and {present_speed_up:.2f}x"
    reason = (
        f"{total(candidate).tokens_per_step():.2f} tokens a step and {candidate_speed_up:.2f}x bypass on "
        f"{len(candidate)} recent requests that it has not learnt from, against {before}"
    )
    return Verdict(is_faster, candidate_speed_up, present_speed_up, reason)


def reason_to_roll_back(new: ServiceCounts, earlier: ServiceCounts, traffic_ratio: float) -> str | None:
    """Say why a version must give way to an earlier one, or return None if it need not.

    The traffic may have become harder for any drafter. `traffic_ratio` allows for that: it is the earlier
    version's acceptance on the newest requests, over that on the requests of its own time.
    """
    new_rate = new.right_blocks / new.graded_blocks
    expected_rate = min(traffic_ratio, 1.0) * earlier.right_blocks / earlier.graded_blocks
    variance = expected_rate * (1 - expected_rate) * (1 / new.graded_blocks + 1 / earlier.graded_blocks)
    if expected_rate - new_rate <= _ROLLBACK_STANDARD_ERRORS * math.sqrt(variance):
        return None
    return (
        f"in service, its first draft token was right in {new_rate:.0%} of {new.graded_blocks} blocks, where "
        f"the earlier version's would have been in {expected_rate:.0%}"
    )


def first_token_rate(by_request: Sequence[AcceptanceStats]) -> float:
    """The share of the steps in which the first draft token was accepted."""
    return total(by_request).tokens_per_step(block_size=1) - 1


def total(by_request: Sequence[AcceptanceStats]) -> AcceptanceStats:
    return sum(by_request[1:], start=by_request[0])


def _seconds_by_request(by_request: Sequence[AcceptanceStats], step_seconds: Sequence[float]) -> list[float]:
    block_size = total(by_request).best_block_size(step_seconds)
    return [
        stats.num_tokens / stats.tokens_per_step(block_size) * step_seconds[block_size]
        for stats in by_request
    ]
