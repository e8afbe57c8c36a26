"""The constraint that a request puts on its reply. It needs no llguidance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the reply must be. Give exactly one."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if (
            sum(each is not None for each in (self.json, self.json_object or None, self.regex, self.choice))
            != 1
        ):
            message = "structured_outputs must have exactly one of json, json_object, regex and choice."
            raise InvalidRequestError(message, "structured_outputs")
