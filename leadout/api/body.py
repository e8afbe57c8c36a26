"""Reads and parses a request's JSON body within limits, and names the field at fault."""

import codecs
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from leadout.api.unknown_fields import check_unknown_fields
from leadout.errors import BodyTooLargeError, InvalidRequestError

_MAX_VALUES = 1 << 20  # parsing holds up every stream, and its cost goes by values rather than bytes


def _integral_float_to_int(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # or a long wrong list would cost an error for each item
Integer = Annotated[int, BeforeValidator(_integral_float_to_int)]  # some clients write every number as 1.0


class JsonObject(BaseModel):
    """An object in a request. A null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @model_validator(mode="after")
    def _check_unknown_fields(self) -> Self:
        if self.model_extra:
            known_names = [field.alias or name for name, field in type(self).model_fields.items()]
            check_unknown_fields(self.model_extra, known_names)
        return self

    def given(self, *names: str) -> dict[str, Any]:
        """The named fields that the client set to something other than null."""
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}


class Body(JsonObject):
    """The whole body of a request."""

    max_mib: ClassVar[int] = 16

    model: str | None = None

    @classmethod
    async def read(cls, chunks: AsyncIterator[bytes]) -> bytes:
        """Receive a body, and refuse it as soon as it is over this route's limit."""
        raw = bytearray()
        async for chunk in chunks:
            raw += chunk
            if len(raw) > cls.max_mib << 20:
                raise BodyTooLargeError(f"The body is larger than {cls.max_mib} MiB.")
        return bytes(raw)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Validate a body. Raises InvalidRequestError, naming the field at fault."""
        raw = raw.removeprefix(codecs.BOM_UTF8)
        if raw.count(b",") + raw.count(b"[") + raw.count(b"{") > _MAX_VALUES:
            raise BodyTooLargeError(f"The body has more than {_MAX_VALUES} commas and opening brackets.")
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            raise cls._explain(error, raw) from None

    @classmethod
    def _explain(cls, error: ValidationError, raw: bytes) -> InvalidRequestError:
        """Turn pydantic's error into an InvalidRequestError that names the one field most likely at fault."""
        # A union reports each of its branches. The one that got furthest is the one that was meant.
        faults = error.errors(include_url=False, include_input=False)
        fault = max(faults, key=lambda fault: len(fault["loc"]))
        if fault["type"] == "json_invalid":
            name = _field_with_invalid_text(raw)
            if name in cls.model_fields:
                return InvalidRequestError(
                    f"{name} holds a lone surrogate, or bytes that are not UTF-8.", name
                )

        path = [str(part) for part in fault["loc"] if not _is_union_branch(part)]
        message = fault["msg"]
        cause: str = fault["type"]
        own_error = fault.get("ctx", {}).get("error")
        if isinstance(own_error, InvalidRequestError):
            if not path:
                return own_error
            message = str(own_error)
            cause = own_error.cause
        if not path:
            return InvalidRequestError(f"The body: {message}", cause=cause)
        return InvalidRequestError(f"{'.'.join(path)}: {message}", path[0], cause)


def _is_union_branch(part: str | int) -> bool:
    """Whether a part of an error's location is pydantic's name for a type, not a field or an index."""
    return part in ("str", "bool", "int") or "[" in str(part)


def _field_with_invalid_text(raw: bytes) -> str | None:
    with suppress(ValueError, RecursionError, AttributeError):
        for name, value in json.loads(raw.decode(errors="surrogateescape")).items():
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                return name
    return None
