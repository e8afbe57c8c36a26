"""Takes one generation request from its raw body to the last byte of its response, in any protocol."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from leadout.api.errors import REFUSAL_DELAY_S, ApiError
from leadout.api.generation import Generation
from leadout.api.generation_request import GenerationRequest
from leadout.api.protocols.adapter import GenerationBody, ResponseContext, ResponseWriter
from leadout.api.request_stats import RequestStats
from leadout.api.service import ApiService
from leadout.engine.reply import Reply
from leadout.errors import LeadoutError, OverloadedError

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back until its buffer was full
]


@dataclass(frozen=True)
class _PreparedRequest:
    """A parsed and tokenized request, with an empty reply for each choice, and its response's writer."""

    request: GenerationRequest
    replies: list[Reply]
    writer: ResponseWriter


class GenerationHandler(Response):
    """The response of a route that generates.

    It does all its work when it is sent, so that one `with` block spans a request, its stream included.
    An error before the first byte is raised, and becomes a status. A later one is the stream's last event.
    """

    def __init__(self, service: ApiService, body_type: type[GenerationBody]) -> None:
        super().__init__()
        self._service = service
        self._body_type = body_type
        self._streaming_writer: ResponseWriter | None = None
        self._may_record = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one request. An error after a stream has begun is sent as the stream's last event."""
        try:
            with self._service.request_stats(scope) as stats:
                self._service.backend.require_room(stats.client.name)  # before even the body is read
                request = Request(scope, receive)
                self._may_record = request.headers.get("x-leadout-record") != "false"
                raw = await self._body_type.read(request.stream())
                async with _abort_on_disconnect(receive):
                    last_part = await self._respond(raw, stats, send)
        except ClientDisconnect:
            return
        except OverloadedError:  # which never comes after the first byte
            await asyncio.sleep(REFUSAL_DELAY_S)
            raise
        except Exception as error:
            if self._streaming_writer is None:
                raise
            if not isinstance(error, LeadoutError):
                logger.exception("A stream failed.")
            last_part = self._streaming_writer.fail(ApiError.from_exception(error)).encode()
        await send({"type": "http.response.body", "body": last_part})

    async def _respond(self, raw: bytes, stats: RequestStats, send: Send) -> bytes:
        """Run the request, and send all but the last part of its response, which is returned."""
        service = self._service
        with service.backend.reserve(stats.client.name):
            prepared = await self._prepare(raw, stats.id)
        generation = Generation(service.backend, prepared.request, prepared.replies, stats, self._may_record)
        with closing(generation):
            await generation.start(service.max_concurrent_choices)
            if prepared.request.stream:
                last_part = await self._send_stream(generation, prepared, send)
            else:
                last_part = await self._send_whole(generation, prepared, send)
        if self._may_record:
            service.recorder.offer(prepared.request, prepared.replies[0])
        return last_part

    async def _prepare(self, raw: bytes, request_id: str) -> _PreparedRequest:
        """Parse, translate and tokenize a body, on other threads."""
        preprocessor = self._service.preprocessor
        threads = preprocessor.generation_threads
        body, request = await threads.run(partial(self._parse, raw), len(raw))
        if request.may_have_grammar:
            threads = preprocessor.grammar_threads
        return await threads.run(partial(self._tokenize, body, request, request_id), len(raw))

    def _parse(self, raw: bytes) -> tuple[GenerationBody, GenerationRequest]:
        body = self._body_type.parse(raw)
        with body.errors_in_own_terms():
            request = body.to_request()
        return body, replace(request, priority=body.priority or 0, flex=body.service_tier == "flex")

    def _tokenize(
        self, body: GenerationBody, request: GenerationRequest, request_id: str
    ) -> _PreparedRequest:
        preprocessor = self._service.preprocessor
        with body.errors_in_own_terms():
            replies = preprocessor.build_replies(request)
        context = ResponseContext(
            request_id, preprocessor.model_name, replies, preprocessor.tokenizer, preprocessor.limits.context
        )
        return _PreparedRequest(request, replies, body.writer(context))

    async def _send_whole(self, generation: Generation, prepared: _PreparedRequest, send: Send) -> bytes:
        while not generation.done:
            prepared.writer.collect(await generation.next_events())
        params = prepared.request.params
        has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        body = await _encode(prepared.writer.whole, on_thread=has_logprobs)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return body

    async def _send_stream(self, generation: Generation, prepared: _PreparedRequest, send: Send) -> bytes:
        """Stream a generation's events, with keep-alives in the pauses. Returns the last part, unsent."""
        writer = prepared.writer
        interval_s = self._service.keep_alive_interval_s
        has_prompt_logprobs = prepared.request.params.prompt_logprobs is not None
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        self._streaming_writer = writer

        part = writer.begin().encode()
        # Tokens can arrive without giving any bytes, so the time is counted from what was last sent.
        keep_alive_at = time.monotonic() + interval_s
        while not generation.done:
            if not part and time.monotonic() >= keep_alive_at:
                part = writer.keep_alive().encode()
            if part:
                await send({"type": "http.response.body", "body": part, "more_body": True})
                keep_alive_at = time.monotonic() + interval_s
            events = await generation.next_events(keep_alive_at - time.monotonic())
            part = await _encode(partial(writer.write, events), on_thread=has_prompt_logprobs)
        return part


async def _encode(write: Callable[[], str], on_thread: bool) -> bytes:
    """Call a writer, on another thread if `on_thread`, and return its text as bytes.

    Logprobs can run to millions of entries, and writing those on the event loop would hold up other streams.
    """
    text = await asyncio.to_thread(write) if on_thread else write()
    return text.encode()


@asynccontextmanager
async def _abort_on_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Interrupt the block with ClientDisconnect if the client leaves, so that its pages are freed at once."""

    async def watch(interruption: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        interruption.reschedule(0)

    try:
        async with asyncio.timeout(None) as interruption:
            watcher = asyncio.create_task(watch(interruption))
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if interruption.expired():
            raise ClientDisconnect from None
        raise
