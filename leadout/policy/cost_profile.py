"""The fields of a cost profile, which /status and the self-test write and `leadout simulate` reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from leadout.policy.costs import CostCurve

FORMAT_VERSION = 2


def measured_fields(
    verify: CostCurve, draft: CostCurve, draft_delay_s: float, acceptance: Sequence[float]
) -> dict[str, Any]:
    """The fields that an engine measures. docs/simulate.md describes each."""
    return {
        "verify": verify.points(),
        "draft": draft.points(),
        "verify_per_attended": verify.per_attended * verify.level,
        "draft_per_attended": draft.per_attended * draft.level,
        "verify_per_kv_token": verify.per_kv_token * verify.level,
        "draft_per_kv_token": draft.per_kv_token * draft.level,
        "draft_block_rows": draft.block_rows,
        "draft_delay": draft_delay_s,
        "acceptance": list(acceptance),
    }


def complete(measured: Mapping[str, Any], source: str, kv_tokens: int) -> dict[str, Any]:
    """A whole profile, as it is stored."""
    return {"format_version": FORMAT_VERSION, "source": source, **measured, "kv_tokens": kv_tokens}
