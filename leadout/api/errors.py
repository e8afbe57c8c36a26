"""Errors in OpenAI's shape."""

import random
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from leadout.errors import (
    BodyTooLargeError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)

_RETRY_AFTER_S = range(1, 6)  # drawn at random, so that those refused together do not return together
_LONGEST_MESSAGE, _LONGEST_PARAM = 1000, 100  # both may quote the request


def explain(error: Exception) -> JSONResponse:
    match error:
        case UnknownModelError():
            return error_response(404, str(error), error.param, "model_not_found")
        case BodyTooLargeError():
            return error_response(413, str(error))
        case InvalidRequestError():
            return error_response(400, str(error), error.param)
        case HTTPException():
            return error_response(error.status_code, error.detail, headers=error.headers)
        case UnavailableError():
            return error_response(503, str(error))
        case OverloadedError():
            headers = {"Retry-After": str(random.choice(_RETRY_AFTER_S))}
            return error_response(429, str(error), code="rate_limit_exceeded", headers=headers)
    return error_response(500, "Internal error. The Router's log has the cause.")


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()
    error = {"message": message, "type": kind, "param": param and param[:_LONGEST_PARAM], "code": code}
    return JSONResponse({"error": error}, status, headers)
