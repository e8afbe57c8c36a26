"""The HTTP routes, and the OpenAPI page that describes them."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from leadout.api.access import Gate
from leadout.api.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Generation,
    TokenizeBody,
)
from leadout.api.body_parsing import Body
from leadout.api.errors import explain
from leadout.deployments.router.responses import ResponseBuilder
from leadout.errors import LeadoutError, UnavailableError

if TYPE_CHECKING:
    from leadout.deployments.router.router import Router

_REFERENCE = "#/components/schemas/{model}"


def build_routes(router: "Router") -> FastAPI:
    app, desk, bodies = FastAPI(title="leadout", redoc_url=None), router.desk, list[type[Body]]()
    model = {"id": desk.model, "object": "model", "created": int(time.time()), "owned_by": "leadout"}
    model["max_model_len"] = router.resolved.limits.context

    def post(path: str, kind: type[Body]) -> Any:
        """FastAPI would read a body without limits, so ours are only described to it."""
        bodies.append(kind)
        content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=kind.__name__)}}}
        return app.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})

    async def respond(kind: type[Generation], request: Request) -> Response:
        gains: AsyncGenerator[Any, None] = router.answer(kind.read(request.stream()))
        envelope: ResponseBuilder = await anext(gains)
        if envelope.streamed:
            return _EventStream(envelope, gains)
        async with aclosing(gains):
            return Response(await envelope.whole(gains), media_type="application/json")

    @post("/v1/chat/completions", ChatBody)
    async def chat(request: Request) -> Response:
        return await respond(ChatBody, request)

    @post("/v1/completions", CompletionBody)
    async def complete(request: Request) -> Response:
        return await respond(CompletionBody, request)

    @post("/tokenize", TokenizeBody)
    async def tokenize(request: Request) -> Response:
        return JSONResponse(await desk.tokenize(await TokenizeBody.read(request.stream())))

    @post("/detokenize", DetokenizeBody)
    async def detokenize(request: Request) -> Response:
        return JSONResponse(await desk.detokenize(await DetokenizeBody.read(request.stream())))

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model | {"id": name} for name in desk.model_names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        desk.require_model(name)
        return JSONResponse(model | {"id": name})

    @app.get("/health")
    async def health() -> Response:
        if not await router.healthy():
            raise UnavailableError("No target is ready.")
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(await router.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await router.metrics(), media_type=CONTENT_TYPE_LATEST)

    _, schemas = models_json_schema([(kind, "validation") for kind in bodies], ref_template=_REFERENCE)
    app.openapi()["components"]["schemas"] |= schemas["$defs"]
    app.add_middleware(Gate, access=router.access)
    for kind in LeadoutError, HTTPException, Exception:
        app.add_exception_handler(kind, _explain)
    return app


class _EventStream(StreamingResponse):
    """Closes the reply however the response ends, so that a client that leaves frees its pages at once."""

    def __init__(self, envelope: ResponseBuilder, gains: AsyncGenerator[Any, None]) -> None:
        super().__init__(
            envelope.events(gains), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )
        self._gains = gains

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._gains):
            await super().__call__(scope, receive, send)


async def _explain(_: Request, error: Exception) -> Response:
    return explain(error)
