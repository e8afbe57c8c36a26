"""Reads a request's body within limits, and names the field at fault."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from leadout.errors import BodyTooLargeError, InvalidRequestError

_MOST_VALUES = 1 << 20  # parsing holds up every stream, and its cost goes by values rather than bytes

# These cannot change a reply.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# These could, so only the value that leaves it alone is accepted.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "suffix": "",
    "use_beam_search": False,
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")


class Body(Strict):
    """A null is the same as leaving the field out."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": False})
    largest_mib: ClassVar[int] = 16

    model: str | None = None

    @classmethod
    async def read(cls, chunks: AsyncIterator[bytes]) -> Self:
        raw = bytearray()
        async for chunk in chunks:
            raw += chunk
            if len(raw) > cls.largest_mib << 20:
                raise BodyTooLargeError(f"The body is larger than {cls.largest_mib} MiB.")
        if sum(map(raw.count, b",[{")) > _MOST_VALUES:
            raise BodyTooLargeError(f"The body has more than {_MOST_VALUES} commas and opening brackets.")
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            raise cls._refusal(error, raw) from None
        for name, value in (body.model_extra or {}).items():
            if not (value is None or name in _IGNORED or value == _NEUTRAL.get(name)):
                raise InvalidRequestError(f"{name} is not supported.", name)
        return body

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @classmethod
    def _refusal(cls, error: ValidationError, raw: bytearray) -> InvalidRequestError:
        # A union reports each of its branches. The one that got furthest is the one that was meant.
        fault = max(error.errors(include_url=False, include_input=False), key=lambda each: len(each["loc"]))
        if fault["type"] == "json_invalid" and (name := _field_that_is_not_text(raw)) in cls.model_fields:
            return InvalidRequestError(f"{name} holds a lone surrogate, or bytes that are not UTF-8.", name)
        path = [str(part) for part in fault["loc"] if part != "str" and "[" not in str(part)]
        return InvalidRequestError(
            f"{'.'.join(path) or 'The body'}: {fault['msg']}", path[0] if path else None
        )


def _field_that_is_not_text(raw: bytearray) -> str | None:
    with suppress(ValueError, RecursionError, AttributeError):
        for name, value in json.loads(raw.decode(errors="surrogateescape")).items():
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                return name
    return None
