"""The HTTP routes. Every error leaves in OpenAI's shape."""

import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from leadout.deployments.bodies import Body, ChatBody, CompletionBody
from leadout.deployments.responses import Envelope, error_body
from leadout.errors import (
    BodyTooLargeError,
    InvalidRequestError,
    LeadoutError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)

if TYPE_CHECKING:
    from leadout.deployments.router import Router

_RETRY_AFTER_S = range(1, 6)  # drawn at random, so that those refused together do not return together


def build_routes(router: "Router") -> FastAPI:
    app = FastAPI(title="leadout", openapi_url=None)
    name, created = router.blueprint.settings.model_name, int(time.time())
    model = {"id": name, "object": "model", "created": created, "owned_by": "leadout"}
    model["max_model_len"] = router.blueprint.limits.context

    async def respond(kind: type[Body], request: Request) -> Response:
        pieces: AsyncGenerator[Any, None] = router.answer(kind.read(request.stream()))
        envelope: Envelope = await anext(pieces)
        if envelope.streamed:
            return _EventStream(envelope, pieces)
        async with aclosing(pieces):
            async for _ in pieces:
                pass
        return JSONResponse(envelope.whole())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(ChatBody, request)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await respond(CompletionBody, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        if wanted != name:
            raise UnknownModelError(f"This server serves {name}, not {wanted}.", "model")
        return JSONResponse(model)

    @app.get("/health")
    async def health() -> Response:
        if not await router.overview.healthy():
            raise UnavailableError("No target is ready.")
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(await router.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await router.metrics(), media_type=CONTENT_TYPE_LATEST)

    for kind in LeadoutError, HTTPException, Exception:
        app.add_exception_handler(kind, _explain)
    return app


class _EventStream(StreamingResponse):
    """Closes the reply however the response ends, so that a client that leaves frees its pages at once."""

    def __init__(self, envelope: Envelope, pieces: AsyncGenerator[str, None]) -> None:
        super().__init__(
            envelope.events(pieces), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):
            await super().__call__(scope, receive, send)


async def _explain(_: Request, error: Exception) -> Response:
    match error:
        case UnknownModelError():
            return _error(404, str(error), error.param, "model_not_found")
        case BodyTooLargeError():
            return _error(413, str(error))
        case InvalidRequestError():
            return _error(400, str(error), error.param)
        case HTTPException():
            return _error(error.status_code, error.detail)
        case UnavailableError():
            return _error(503, str(error))
        case OverloadedError():
            response = _error(429, str(error), code="rate_limit_exceeded")
            response.headers["Retry-After"] = str(random.choice(_RETRY_AFTER_S))
            return response
    return _error(500, "Internal error. The Router's log has the cause.")


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    return JSONResponse(error_body(status, message, param, code), status)
