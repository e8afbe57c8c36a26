"""The speed-up that acceptance and the server's own pass times predict."""

from bisect import bisect_left
from collections.abc import Sequence

from pydantic import BaseModel

Curve = list[tuple[float, float]]


class Costs(BaseModel):
    """Seconds for one pass by the tokens in it, ascending. A free drafter has no points."""

    verify: Curve = []
    draft: Curve = []
    draft_block_rows: int = 0  # where a whole block is one pass, the tokens in it


def pass_time(curve: Curve, tokens: float) -> float:
    if not curve:
        return 0.0
    if len(curve) == 1 or tokens <= curve[0][0]:
        return curve[0][1]
    right = min(bisect_left(curve, tokens, key=lambda point: point[0]), len(curve) - 1)
    (x0, y0), (x1, y1) = curve[right - 1], curve[right]
    estimate = y0 + (y1 - y0) * (tokens - x0) / (x1 - x0)
    # Noise can tilt the last segment downwards, but a larger pass is never cheaper.
    return max(estimate, y1) if tokens > x1 else estimate


def per_token_acceptance(drafted: Sequence[int], accepted: Sequence[int]) -> float | None:
    """Of the guesses that were put to the test: those behind a rejected one never are."""
    tested = sum(drafted[:1]) + sum(map(min, drafted[1:], accepted))
    return sum(accepted) / tested if tested else None


def expected_tokens(acceptance: float, block_size: int) -> float:
    """(1 - a^(k+1)) / (1 - a), written as the series so that it also holds at a = 1."""
    return sum(acceptance**position for position in range(block_size + 1))


def predicted_speedup(costs: Costs, acceptance: float, block_size: int, streams: int) -> float | None:
    passes, rows = (min(block_size, 1), costs.draft_block_rows) if costs.draft_block_rows else (block_size, 1)
    drafting = passes * pass_time(costs.draft, streams * rows)
    verifying = pass_time(costs.verify, streams * (block_size + 1))
    if not verifying:
        return None
    return expected_tokens(acceptance, block_size) * pass_time(costs.verify, streams) / (drafting + verifying)
