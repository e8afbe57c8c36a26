"""The speed-up that acceptance and the server's own pass times predict."""

from bisect import bisect_left
from collections.abc import Sequence

from pydantic import BaseModel

Curve = list[tuple[float, float]]


class Costs(BaseModel):
    """A server's pass times, as ascending points of (tokens, seconds). An n-gram drafter has none."""

    verify: Curve = []
    draft: Curve = []
    draft_block_rows: int = 0  # where a whole block is one pass, the tokens in it


def pass_time(curve: Curve, tokens: float) -> float:
    """The seconds for a pass of so many tokens, by linear interpolation or extrapolation."""
    if not curve:
        return 0.0
    if len(curve) == 1 or tokens <= curve[0][0]:
        return curve[0][1]
    right = min(bisect_left(curve, tokens, key=lambda point: point[0]), len(curve) - 1)
    x0, y0 = curve[right - 1]
    x1, y1 = curve[right]
    estimate = y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)
    # Noise can tilt the last segment downwards, but a larger pass is never cheaper.
    return max(estimate, y1) if tokens > x1 else estimate


def per_token_acceptance(drafted: Sequence[int], accepted: Sequence[int]) -> float | None:
    """The acceptance rate from counts by position, leaving out the draft tokens after a rejected one."""
    verified = sum(drafted[:1]) + sum(map(min, drafted[1:], accepted))
    return sum(accepted) / verified if verified else None


def expected_tokens_per_step(acceptance: float, block_size: int) -> float:
    """The mean acceptance length, (1 - a^(k+1)) / (1 - a), as a series so that it also holds at a = 1."""
    return sum(acceptance**position for position in range(block_size + 1))


def predicted_speedup(costs: Costs, acceptance: float, block_size: int, streams: int) -> float | None:
    """The speed-up of decoding at a fixed block size over bypass, or None if the target has no timings."""
    verify_seconds = pass_time(costs.verify, streams * (block_size + 1))
    if not verify_seconds:
        return None
    if costs.draft_block_rows and block_size:
        draft_seconds = pass_time(costs.draft, streams * costs.draft_block_rows)
    else:
        draft_seconds = block_size * pass_time(costs.draft, streams)
    bypass_seconds = expected_tokens_per_step(acceptance, block_size) * pass_time(costs.verify, streams)
    return bypass_seconds / (draft_seconds + verify_seconds)
