"""Sends one streaming request and times its reply."""

import json
import time
from collections import defaultdict
from typing import Any

import aiohttp
from pydantic import BaseModel, Field, ValidationError

from leadout.prompt_file import Body

ERROR_LENGTH = 200


class Speculation(BaseModel):
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_per_position: list[int] = []
    accepted_per_position: list[int] = []


class Reply(BaseModel):
    """Times are in seconds. A reply with an `error` enters no figure."""

    started: float
    latency: float = 0.0
    first_token: float | None = None
    decode_time: float | None = None
    tokens: int = 0
    tokens_estimated: bool = False
    cached_tokens: int = 0
    speculation: Speculation | None = None
    status: int | None = None
    error: str | None = None
    text: str = Field(default="", exclude=True)  # reports get passed around, and traffic may be private


class _Choice(BaseModel):
    index: int = 0
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    def output(self) -> str:
        delta = self.delta or {}
        functions = [call.get("function") or {} for call in delta.get("tool_calls") or []]
        parts = [self.text, delta.get("reasoning_content") or delta.get("reasoning"), delta.get("content")]
        parts += [function.get(key) for function in functions for key in ("name", "arguments")]
        return "".join(str(part) for part in parts if part)


class _PromptDetails(BaseModel):
    cached_tokens: int | None = None


class _Usage(BaseModel):
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    speculation: Speculation | None = None
    error: Any = None


async def complete(session: aiohttp.ClientSession, url: str, headers: dict[str, str], body: Body) -> Reply:
    """A failure is recorded in the reply, not raised."""
    path = "chat/completions" if "messages" in body else "completions"
    reply = Reply(started=time.perf_counter())
    try:
        async with session.post(f"{url}/v1/{path}", json=body, headers=headers) as response:
            reply.status = response.status
            if response.ok:
                reply.error = await _read_stream(response.content, reply)
            else:
                reply.error = f"HTTP {response.status}: {error_message(await response.read())}"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
        reply.error = describe(error)
    except ValidationError:
        reply.error = "the stream held an event that is not an OpenAI chunk"
    reply.latency = time.perf_counter() - reply.started
    return reply


async def _read_stream(lines: aiohttp.StreamReader, reply: Reply) -> str | None:
    """Fills in `reply`, and returns what went wrong, if anything."""
    texts: dict[int, str] = defaultdict(str)
    pieces, last_token, finished, usage = 0, 0.0, False, None
    async for line in lines:
        now = time.perf_counter() - reply.started
        field, _, data = line.strip().partition(b":")
        if field != b"data" or not data:
            continue
        if data.strip() == b"[DONE]":
            finished = True
            break
        chunk = _Chunk.model_validate_json(data)
        if chunk.error:
            return f"failed mid-stream: {error_message(data)}"
        usage = chunk.usage or usage
        reply.speculation = chunk.speculation or reply.speculation
        for choice in chunk.choices or []:
            last_token = now
            finished |= choice.finish_reason is not None
            if output := choice.output():
                texts[choice.index] += output
                pieces += 1
                if reply.first_token is None:
                    reply.first_token = now
    if not finished:
        return "the stream ended before the reply did"
    reply.text = "\n".join(texts[index] for index in sorted(texts))
    reply.tokens = usage.completion_tokens if usage else pieces
    reply.tokens_estimated = usage is None
    if usage and usage.prompt_tokens_details:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
    if reply.first_token is not None and pieces > 1:
        reply.decode_time = last_token - reply.first_token
    return None


def error_message(payload: bytes) -> str:
    """The message in an error body, as one short line."""
    text = payload.decode(errors="replace")
    try:
        document = json.loads(text)
    except ValueError:
        document = None
    match document:
        case {"error": {"message": str(message)} | str(message)} | {"message": str(message)}:
            text = message
    return printable(text)[:ERROR_LENGTH]


def describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection broke mid-stream"
    return printable(str(error))[:ERROR_LENGTH] or type(error).__name__


def printable(text: str) -> str:
    """One line, with nothing that a terminal would act on or UTF-8 cannot hold."""
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(text.split()))
