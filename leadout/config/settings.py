"""Our own two blocks of a Serve config: the application's `args`, and the Router's `user_config`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from leadout.config.validation import conform, keys_of, validate
from leadout.engine.config import EngineSettings
from leadout.policy.admission import PolicyName, Row

Device = Literal["auto", "gpu", "cpu"]
ARGS = keys_of(EngineSettings) | {"device": Device}


class Recording(BaseModel):
    """Where a sample of requests and replies goes, for `leadout train` and `leadout bench`."""

    path: str
    fraction: float = Field(default=1, gt=0, le=1)
    max_megabytes: float = Field(default=100, gt=0, allow_inf_nan=False)

    @field_validator("path")
    @classmethod
    def _require_absolute(cls, path: str) -> str:
        if not path.startswith("/") or "\0" in path:
            raise ValueError("it must be an absolute path, as a Router has a working folder of its own")
        return path


class RouterSettings(BaseModel):
    """These apply live."""

    policy: PolicyName | None = None
    table: list[Row] = Field(default_factory=list)
    max_waiting_requests: int = Field(default=256, ge=0)  # for a place in each target's batch
    failover_timeout_s: float = Field(default=120, gt=0, allow_inf_nan=False)
    cors_origins: list[str] = Field(default_factory=list)
    record: Recording | None = None

    @field_validator("policy", mode="before")
    @classmethod
    def _read_bare_off(cls, value: object) -> object:
        return "off" if value is False else value  # YAML reads a bare `off` as a boolean

    @field_validator("table")
    @classmethod
    def _refuse_unreachable_rows(cls, rows: list[Row]) -> list[Row]:
        if any(row.max_depth >= following.max_depth for row, following in pairwise(rows)):
            raise ValueError("max_depth must rise from row to row")
        return rows


def engine_settings(args: Mapping[str, Any]) -> EngineSettings:
    """Leaves out `device`, which only decides what is asked of Ray."""
    engine = conform(dict(args), ARGS, "args")
    validate(Device, engine.pop("device", "auto"), "args.device")  # type: ignore[arg-type]
    return validate(EngineSettings, engine, "args")


def router_settings(user_config: Any) -> RouterSettings:
    where = "Router.user_config"
    return validate(RouterSettings, conform(user_config or {}, RouterSettings, where), where)
