"""What a target's and a drafter's passes cost: saved from a running server, or the built-in estimate."""

import json
from datetime import date
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, PositiveInt, ValidationError

from leadout.errors import LeadoutError
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.cost_profile import FORMAT_VERSION
from leadout.tools.bench.client import printable


def _check_token_counts(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    counts = [tokens for tokens, _ in points]
    if counts and (counts[0] != 1 or counts != sorted(set(counts))):
        raise ValueError("the token counts must start at 1 and rise")
    return points


Seconds = Annotated[float, Field(ge=0, le=600)]
CostPoints = Annotated[
    list[tuple[int, Annotated[float, Field(ge=1e-6, le=600)]]], AfterValidator(_check_token_counts)
]


class CostProfile(BaseModel, extra="forbid"):
    """The stored cost profile. docs/simulate.md describes each field."""

    format_version: int = FORMAT_VERSION
    source: Annotated[str, AfterValidator(printable)] = "written by hand"
    verify: Annotated[CostPoints, Field(min_length=1)]  # [tokens in a pass, seconds]
    draft: CostPoints = []
    verify_per_attended: Seconds = 0.0
    draft_per_attended: Seconds = 0.0
    verify_per_kv_token: Seconds = 0.0  # version 1 has neither of these
    draft_per_kv_token: Seconds = 0.0
    draft_block_rows: Annotated[int, Field(ge=0, le=1024)] = 0
    draft_delay: Seconds = 0.0
    acceptance: list[Annotated[float, Field(ge=0, le=1)]] = []  # at each position, given those before it
    kv_tokens: PositiveInt


# At 80% of 3.35 TB/s, 32 GB of weights take 12 ms to read. At 800 TFLOP/s, a token takes 0.08 ms.
H100_ESTIMATE = CostProfile(
    source="an ESTIMATE for a 32B FP8 target and a 1.5B drafter on H100 GPUs, not a measurement",
    verify=[(1, 0.012), (64, 0.013), (128, 0.015), (256, 0.023), (512, 0.042)],
    draft=[(1, 0.0015), (128, 0.0017), (512, 0.004), (1024, 0.0075)],
    verify_per_attended=1e-8,
    draft_per_attended=1e-9,
    draft_delay=0.0005,
    acceptance=[0.75],
    kv_tokens=140_000,
)


def read_profile(path: Path | None) -> CostProfile:
    """Read a saved profile, or without a path return the built-in estimate."""
    if path is None:
        return H100_ESTIMATE
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LeadoutError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict) or fields.get("format_version") not in (1, FORMAT_VERSION):
        raise LeadoutError(
            f"{path} is not a profile of format_version 1 or {FORMAT_VERSION}; see --save-profile"
        )
    return _validate_profile(fields, str(path))


def profile_from_status(status: dict[str, Any]) -> CostProfile:
    """The profile of the first target in a server's /status."""
    if not status["targets"]:
        raise LeadoutError("the server has no running target to take the costs from")
    target = status["targets"][0]
    source = f"measured on {status['model']}, {date.today()}"
    if target["costs"]["draft"] and target["acceptance"] is None:
        source += ", but it has drafted little lately, so its acceptance may be only an estimate"
    costs = {key: value for key, value in target["costs"].items() if key in CostProfile.model_fields}
    kv_tokens = target["kv_pages"] * PAGE_SIZE
    return _validate_profile(costs | {"source": source, "kv_tokens": kv_tokens}, "/status")


def _validate_profile(fields: dict[str, Any], origin: str) -> CostProfile:
    try:
        return CostProfile.model_validate(fields)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:3]:
            field = ".".join(map(str, problem["loc"]))
            problems.append(f"{field}: {problem['msg']}")
        raise LeadoutError(f"{origin}, {'; '.join(problems)}") from error
