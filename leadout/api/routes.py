"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from leadout.api.access import AccessMiddleware
from leadout.api.body import Body, Json
from leadout.api.errors import ApiError, error_response, is_anthropic_client
from leadout.api.handler import GenerationHandler
from leadout.api.pages import add_page_routes
from leadout.api.protocols.adapter import GenerationBody
from leadout.api.protocols.anthropic.messages_body import CountTokensBody, MessagesBody
from leadout.api.protocols.chat_completions import ChatBody
from leadout.api.protocols.completions import CompletionBody
from leadout.api.protocols.responses.responses_body import ResponsesBody
from leadout.api.protocols.tokenization import DetokenizeBody, TokenizeBody
from leadout.api.service import ApiService
from leadout.errors import LeadoutError, UnavailableError

_SCHEMA_REFERENCE = "#/components/schemas/{model}"
_GENERATION_ROUTES: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_TokenizationBody = TokenizeBody | DetokenizeBody | CountTokensBody
_TOKENIZATION_ROUTES: dict[str, type[_TokenizationBody]] = {
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


def build_api(service: ApiService) -> FastAPI:
    """The ASGI application of one API server."""
    app = FastAPI(title="leadout", docs_url=None, redoc_url=None)
    for path, generation_body in _GENERATION_ROUTES.items():
        _add_generation_route(app, service, path, generation_body)
    for path, tokenization_body in _TOKENIZATION_ROUTES.items():
        _add_tokenization_route(app, service, path, tokenization_body)
    _add_model_routes(app, service)
    _add_monitoring_routes(app, service)
    add_page_routes(app)
    _describe_bodies(app)

    app.add_middleware(AccessMiddleware, access=service.access, on_refusal=service.record_refusal)
    for error_type in (LeadoutError, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)
    app.add_exception_handler(404, _handle_unknown_route)
    return app


def _add_generation_route(
    app: FastAPI, service: ApiService, path: str, body_type: type[GenerationBody]
) -> None:
    async def generate() -> Response:
        return GenerationHandler(service, body_type)

    _add_post_route(app, path, body_type, generate)


def _add_tokenization_route(
    app: FastAPI, service: ApiService, path: str, body_type: type[_TokenizationBody]
) -> None:
    preprocessor = service.preprocessor

    def respond(raw: bytes) -> Response:
        body = body_type.parse(raw)
        preprocessor.require_model(body.model)
        return JSONResponse(body.answer(preprocessor.tokenizer, preprocessor.limits))

    async def tokenize(request: Request) -> Response:
        raw = await body_type.read(request.stream())
        return await preprocessor.tokenization_threads.run(lambda: respond(raw), len(raw))

    _add_post_route(app, path, body_type, tokenize)


def _add_post_route(app: FastAPI, path: str, body_type: type[Body], endpoint: Callable[..., Any]) -> None:
    """Add a route whose body is only described to FastAPI, which would read it without limits."""
    schema = {"$ref": _SCHEMA_REFERENCE.format(model=body_type.__name__)}
    request_body = {"required": True, "content": {"application/json": {"schema": schema}}}
    app.add_api_route(
        path,
        endpoint,
        methods=["POST"],
        description=body_type.__doc__,
        openapi_extra={"requestBody": request_body},
    )


def _describe_bodies(app: FastAPI) -> None:
    body_types = [*_GENERATION_ROUTES.values(), *_TOKENIZATION_ROUTES.values()]
    _, schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types], ref_template=_SCHEMA_REFERENCE
    )
    app.openapi()["components"]["schemas"] |= schemas["$defs"]


def _add_model_routes(app: FastAPI, service: ApiService) -> None:
    preprocessor = service.preprocessor
    created = int(time.time())

    def describe(name: str, request: Request) -> Json:
        model = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "leadout",
            "max_model_len": preprocessor.limits.context,
        }
        if is_anthropic_client(request.scope):
            model["type"] = "model"
            model["display_name"] = name
            model["lifecycle"] = "active"
            model["created_at"] = datetime.fromtimestamp(created, UTC).isoformat()
            model["max_input_tokens"] = preprocessor.limits.context
        return model

    @app.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """The served model under each of its names, with its context length."""
        models = [describe(name, request) for name in preprocessor.model_names]
        return JSONResponse({"object": "list", "data": models, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str, request: Request) -> Response:
        """One model, by its name."""
        preprocessor.require_model(name)
        return JSONResponse(describe(name, request))


def _add_monitoring_routes(app: FastAPI, service: ApiService) -> None:
    monitor = service.monitor

    @app.get("/health")
    async def health() -> Response:
        """200 while any target can serve, and otherwise 503."""
        if not await monitor.healthy():
            raise UnavailableError("No target is ready.")
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        """The policy, and the state of every replica."""
        return JSONResponse(await monitor.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        """The metrics, as Prometheus text."""
        all_counts, status = await asyncio.gather(
            monitor.gather_counts(service.metrics.counts()), monitor.status()
        )
        return Response(service.metrics.render(all_counts, status), media_type=CONTENT_TYPE_LATEST)


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(ApiError.from_exception(error), request.scope)


async def _handle_unknown_route(request: Request, _: Exception) -> Response:
    routes = []
    for path, operations in request.app.openapi()["paths"].items():
        routes += [f"{method.upper()} {path}" for method in operations]
    message = f"There is no such route. This server has: {', '.join(routes)}."
    return error_response(ApiError(404, message), request.scope)
