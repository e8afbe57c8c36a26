"""The request bodies of the OpenAI API, and what they mean to the engine."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from leadout.engine.request import SamplingParams
from leadout.errors import BodyTooLargeError, InvalidRequestError
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer

_LARGEST_BODY = 16 << 20

# These cannot change a reply.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
}
# These could, so only the values that leave it alone are accepted.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Speculation(_Strict):
    model_config = ConfigDict(extra="forbid")

    block_size: int | None = Field(None, ge=0)


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """What chat and completions share. A null is the same as leaving the field out."""

    model_config = ConfigDict(extra="allow")
    prompt_param: ClassVar[str]

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = Field(None, le=2)
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    speculation: Speculation | None = None

    @classmethod
    async def read(cls, chunks: AsyncIterator[bytes]) -> Self:
        raw = bytearray()
        async for chunk in chunks:
            raw += chunk
            if len(raw) > _LARGEST_BODY:
                raise BodyTooLargeError(f"The body is larger than {_LARGEST_BODY >> 20} MiB.")
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            # A union reports each of its branches. The one that got furthest is the one that was meant.
            fault = max(error.errors(), key=lambda each: len(each["loc"]))
            path = [str(part) for part in fault["loc"] if part != "str" and "[" not in str(part)]
            message = f"{'.'.join(path) or 'The body'}: {fault['msg']}"
            raise InvalidRequestError(message, path[0] if path else None) from error
        for name, value in (body.model_extra or {}).items():
            # logprobs=0 asks for the chosen token's, yet 0 == False.
            neutral = value is False if name == "logprobs" else value in _NEUTRAL.get(name, ())
            if not (value is None or neutral or name in _IGNORED):
                raise InvalidRequestError(f"{name} is not supported.", name)
        return body

    def sampling_params(self) -> SamplingParams:
        shared = {"temperature", "top_p", "top_k", "seed", "stop", "ignore_eos", "cache_salt"}
        return SamplingParams(
            **self.model_dump(include=shared, exclude_none=True),
            max_tokens=self._token_limit(),
            block_size=self.speculation.block_size if self.speculation else None,
        )

    def prompt_tokens(self, tokenizer: Tokenizer) -> list[int]:
        raise NotImplementedError

    def _token_limit(self) -> int | None:
        raise NotImplementedError


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, Any]:
        text = (
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        )
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text}


class ChatBody(Body):
    prompt_param = "messages"

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    def prompt_tokens(self, tokenizer: Tokenizer) -> list[int]:
        return chat_prompt(tokenizer, [message.for_template() for message in self.messages]).tokens

    def _token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens


class CompletionBody(Body):
    prompt_param = "prompt"

    prompt: str | list[int] | list[str]

    def prompt_tokens(self, tokenizer: Tokenizer) -> list[int]:
        match self.prompt:
            case str(text) | [str(text)]:
                return tokenizer.encode(text)
            case [str(), *_]:
                raise InvalidRequestError("Send one prompt in each request.", "prompt")
        return [int(token) for token in self.prompt]

    def _token_limit(self) -> int | None:
        return 16 if self.max_tokens is None else self.max_tokens
