"""The two blocks of a Serve config that leadout defines: `args`, and the Router's `user_config`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, field_validator

from leadout.config.validation import field_types, normalize, validate
from leadout.engine.config import EngineSettings
from leadout.policy.admission import PolicyName, Row

Device = Literal["auto", "gpu", "cpu"]
FILES_VERSION = "files_version"  # nothing reads its value, but Serve restarts an application when it changes
APPLIED_WEIGHTS = "applied_weights"  # the key of the Router's `user_config`
# The type of every key of `args`.
ARGS = field_types(EngineSettings) | {"device": Device, FILES_VERSION: str}


class Recording(BaseModel):
    """Settings for recording a sample of requests and replies, for `leadout train` and `leadout bench`."""

    path: str
    fraction: float = Field(default=1, gt=0, le=1)
    max_megabytes: float = Field(default=100, gt=0, allow_inf_nan=False)

    @field_validator("path")
    @classmethod
    def _require_absolute(cls, path: str) -> str:
        if not path.startswith("/") or "\0" in path:
            raise ValueError("it must be an absolute path, as a Router has a working folder of its own")
        return path


class LearningControl(BaseModel):
    """The operator's say in a drafter that learns."""

    paused: bool = False
    # The version to serve. 0 is the config's own drafter, or none.
    pin: int | None = Field(default=None, ge=0)

    @property
    def is_active(self) -> bool:
        """Whether to learn. Under a pin, nothing that was learnt could be served."""
        return not self.paused and self.pin is None


class AppliedWeights(BaseModel):
    """Weights that `leadout apply` has given a running drafter, in place of those that its `args` name."""

    model: str
    commit: str | None = None
    digests: dict[str, str] = Field(default_factory=dict)  # the SHA-256 of each local file, by its path
    id: str
    replaces: str  # the id of the weights that the application was built on


class DrafterControl(BaseModel):
    """The live settings that the Router passes on to the replicas which hold or train the drafter."""

    learning: LearningControl = Field(default_factory=LearningControl)
    applied_weights: AppliedWeights | None = None


class RouterSettings(DrafterControl):
    """The Router's `user_config`. A change to it applies live, with no restart."""

    policy: PolicyName | None = None
    table: list[Row] = Field(default_factory=list)
    max_waiting_requests: int = Field(default=256, ge=0)  # per target, beyond max_num_seqs
    failover_timeout_s: float = Field(default=120, gt=0, allow_inf_nan=False)
    cors_origins: list[str] = Field(default_factory=list)
    record: Recording | None = None
    log_format: Literal["text", "json"] = "text"
    otlp_traces_endpoint: str | None = None

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _complete_traces_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be the URL of an OTLP/HTTP receiver, such as http://collector:4318")
        if parts.path in ("", "/"):
            return parts._replace(path="/v1/traces").geturl()
        return url

    @field_validator("policy", mode="before")
    @classmethod
    def _read_bare_off(cls, value: object) -> object:
        if value is False:  # YAML reads a bare `off` as a boolean
            return "off"
        return value

    @field_validator("table")
    @classmethod
    def _refuse_unreachable_rows(cls, rows: list[Row]) -> list[Row]:
        if any(row.max_depth >= following.max_depth for row, following in pairwise(rows)):
            raise ValueError("max_depth must rise from row to row")
        return rows


def engine_settings(args: Mapping[str, Any]) -> EngineSettings:
    """Validate `args` and build the engine's settings. The keys that only the cluster needs are left out."""
    engine_args = normalize(dict(args), ARGS, "args")
    validate(Device, engine_args.pop("device", "auto"), "args.device")  # type: ignore[arg-type]
    engine_args.pop(FILES_VERSION, None)
    return validate(EngineSettings, engine_args, "args")


def router_settings(user_config: Any) -> RouterSettings:
    """Validate the Router's `user_config`, which may be empty."""
    path = "Router.user_config"
    normalized = normalize(user_config or {}, RouterSettings, path)
    return validate(RouterSettings, normalized, path)
