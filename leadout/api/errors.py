"""Turns exceptions into HTTP errors, in OpenAI's shape or in Anthropic's."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from leadout.errors import (
    BodyTooLargeError,
    ContextLengthError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)

# How long a 429 is held. Clients that ignore Retry-After would otherwise keep the Router and its proxy busy.
REFUSAL_DELAY_S = 0.25
_RETRY_AFTER_S = range(1, 6)  # chosen at random, so that clients refused together do not return together
# A message and a param may both quote the request.
_MAX_MESSAGE_LENGTH = 1000
_MAX_PARAM_LENGTH = 100
_CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"

_OPENAI_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(frozen=True)
class ApiError:
    """An error as a client is told of it, in no protocol's shape yet."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_exception(cls, error: Exception) -> "ApiError":
        """Choose the HTTP status for an exception. An unexpected one is a 500 that hides its message."""
        match error:
            case UnknownModelError():
                return cls(404, str(error), error.param, "model_not_found")
            case BodyTooLargeError():
                return cls(413, str(error))
            case ContextLengthError():
                return cls(400, str(error), error.param, _CONTEXT_LENGTH_EXCEEDED)
            case InvalidRequestError():
                return cls(400, str(error), error.param)
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers or {})
            case UnavailableError():
                return cls(503, str(error))
            case OverloadedError():
                headers = {"Retry-After": str(random.choice(_RETRY_AFTER_S))}
                return cls(429, str(error), code="rate_limit_exceeded", headers=headers)
        return cls(500, "Internal error. The Router's log has the cause.")

    def openai_body(self) -> dict[str, Any]:
        error = {
            "message": _printable(self.message, _MAX_MESSAGE_LENGTH),
            "type": _OPENAI_TYPES.get(self.status, "invalid_request_error"),
            "param": _printable(self.param, _MAX_PARAM_LENGTH) if self.param else None,
            "code": self.code,
        }
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        """Return the error in Anthropic's shape. That has no `param` or `code`, so the message has both."""
        message = self.message
        if self.param and self.param not in message:
            message = f"{self.param}: {message}"
        if self.code == _CONTEXT_LENGTH_EXCEEDED:
            message = f"prompt is too long: {message}"  # the words that clients look for
        error = {
            "type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"),
            "message": _printable(message, _MAX_MESSAGE_LENGTH),
        }
        return {"type": "error", "error": error}


def error_response(error: ApiError, scope: Scope) -> JSONResponse:
    """The response for an error, in the shape that the request's client expects."""
    body = error.anthropic_body() if is_anthropic_client(scope) else error.openai_body()
    return JSONResponse(body, error.status, error.headers)


def is_anthropic_client(scope: Scope) -> bool:
    return route_path(scope).startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def route_path(scope: Scope) -> str:
    """A request's path, without the application's route prefix."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def _printable(text: str, max_length: int) -> str:
    """Cut a text short, and escape any lone surrogate, which could not be encoded."""
    return text[:max_length].encode(errors="backslashreplace").decode()
