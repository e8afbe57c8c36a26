"""A reply in the shapes of the OpenAI API: whole, as a stream of events, or as an error."""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from leadout.deployments.bodies import Body, ChatBody
from leadout.engine.reply import Reply
from leadout.errors import UnavailableError

Json = dict[str, Any]


class Envelope:
    def __init__(self, body: Body, model: str, reply: Reply) -> None:
        self._reply, self._chat = reply, isinstance(body, ChatBody)
        self.streamed = bool(body.stream)
        self._usage_chunk = bool(body.stream_options and body.stream_options.include_usage)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{reply.request.id}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self) -> Json:
        text = self._reply.text
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return self._choice(content, self._reply.finish_reason) | self._usage() | self._speculation()

    async def events(self, pieces: AsyncIterator[str]) -> AsyncIterator[str]:
        if self._chat:
            yield _event(self._choice({"delta": {"role": "assistant", "content": ""}}))
        try:
            async for text in pieces:
                yield _event(self._choice({"delta": {"content": text}} if self._chat else {"text": text}))
        except UnavailableError as error:
            yield _event(error_body(503, str(error)))
            return
        last = self._choice({"delta": {}} if self._chat else {"text": ""}, self._reply.finish_reason)
        if self._usage_chunk:
            yield _event(last)
            last = self._head | {"choices": []} | self._usage()
        yield _event(last | self._speculation()) + "data: [DONE]\n\n"

    def _choice(self, content: Json, finish_reason: str | None = None) -> Json:
        return self._head | {
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]
        }

    def _usage(self) -> Json:
        prompt, completion = len(self._reply.request.prompt), len(self._reply.tokens)
        return {
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": completion,
                "total_tokens": prompt + completion,
                "prompt_tokens_details": {"cached_tokens": self._reply.reused},
            }
        }

    def _speculation(self) -> Json:
        return {"speculation": asdict(self._reply.speculation)}


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload)}\n\n"
