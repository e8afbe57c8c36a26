"""Sends one streaming request and times its reply."""

import json
import time
from collections import defaultdict
from typing import Any

import aiohttp
from pydantic import BaseModel, Field, ValidationError

from leadout.prompt_file import Body

MAX_ERROR_LENGTH = 200


class Speculation(BaseModel):
    """The counts that a leadout server adds to a reply."""

    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    drafted_per_position: list[int] = []
    accepted_per_position: list[int] = []


class RequestResult(BaseModel):
    """The outcome of one request, with times in seconds. One with an `error` enters no figure."""

    started: float
    latency: float = 0.0
    first_token: float | None = None  # the time to it
    decode_time: float | None = None  # from the first token to the last
    tokens: int = 0
    tokens_estimated: bool = False  # counted by chunks, since the server gave no usage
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
        """All that the model generated in this chunk: text, reasoning and tool calls."""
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


async def complete(
    session: aiohttp.ClientSession, url: str, headers: dict[str, str], body: Body
) -> RequestResult:
    """Send a streaming request and time its reply. A failure is recorded in the result, not raised."""
    path = "chat/completions" if "messages" in body else "completions"
    result = RequestResult(started=time.perf_counter())
    try:
        async with session.post(f"{url}/v1/{path}", json=body, headers=headers) as response:
            result.status = response.status
            if response.ok:
                result.error = await _read_stream(response.content, result)
            else:
                result.error = f"HTTP {response.status}: {error_message(await response.read())}"
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
        result.error = describe_error(error)
    except ValidationError:
        result.error = "the stream held an event that is not an OpenAI chunk"
    result.latency = time.perf_counter() - result.started
    return result


async def _read_stream(lines: aiohttp.StreamReader, result: RequestResult) -> str | None:
    """Read a stream of server-sent events into `result`. Return what went wrong, if anything."""
    texts: dict[int, str] = defaultdict(str)
    num_outputs = 0
    last_token_time = 0.0
    finished = False
    usage = None
    async for line in lines:
        now = time.perf_counter() - result.started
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
        result.speculation = chunk.speculation or result.speculation
        for choice in chunk.choices or []:
            last_token_time = now
            if choice.finish_reason is not None:
                finished = True
            output = choice.output()
            if output:
                texts[choice.index] += output
                num_outputs += 1
                if result.first_token is None:
                    result.first_token = now
    if not finished:
        return "the stream ended before the reply did"
    result.text = "\n".join(texts[index] for index in sorted(texts))
    result.tokens = usage.completion_tokens if usage else num_outputs
    result.tokens_estimated = usage is None
    if usage and usage.prompt_tokens_details:
        result.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
    if result.first_token is not None and num_outputs > 1:
        result.decode_time = last_token_time - result.first_token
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
    return printable(text)[:MAX_ERROR_LENGTH]


def describe_error(error: Exception) -> str:
    """A client error as one short line, which is the same for all failures of one kind."""
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "connection refused"
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection broke mid-stream"
    return printable(str(error))[:MAX_ERROR_LENGTH] or type(error).__name__


def printable(text: str) -> str:
    """Make text one line, with nothing that a terminal would act on or that UTF-8 cannot hold."""
    line = " ".join(text.split())
    return "".join(character if character.isprintable() else "\ufffd" for character in line)
