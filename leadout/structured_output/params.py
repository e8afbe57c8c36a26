"""The constraint that a request puts on its reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the reply must be. Give exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in GBNF or Lark
    strict: bool = False  # refuse a schema with a keyword that cannot be enforced, instead of ignoring that

    def __post_init__(self) -> None:
        constraints = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(constraint is not None for constraint in constraints) != 1:
            message = (
                "structured_outputs must have exactly one of json, json_object, regex, choice and grammar."
            )
            raise InvalidRequestError(message, "structured_outputs")
