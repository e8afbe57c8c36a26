"""The request bodies of the OpenAI API, and what they mean to the engine."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

from pydantic import Field

from leadout.api.body_parsing import Body, Strict
from leadout.engine.request import MOST_PROMPT_LOGPROBS
from leadout.engine.sampling_params import MOST_ALTERNATIVES, SamplingParams
from leadout.errors import InvalidRequestError
from leadout.structured_output.params import StructuredOutputsParams
from leadout.text.chat import MAX_MESSAGES, ChatPrompt, chat_prompt
from leadout.text.tokenizer import Tokenizer

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a long wrong list would cost an error for each item
Json = dict[str, Any]

_MOST_CHOICES = _MOST_TOOLS = 1024
_SAMPLING_OPTIONS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("ignore_eos", "skip_special_tokens", "cache_salt"),
)
_TEMPLATE_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "add_generation_prompt",
    "continue_final_message",
)


class Speculation(Strict):
    block_size: int | None = Field(None, ge=0)


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # ignored


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None  # it always is


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Strict):
    json_: str | Json | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None


class Generation(Body):
    """What chat and completions share. `SamplingParams` checks the ranges."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = Field(None, le=2)
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    speculation: Speculation | None = None

    @property
    def constraint_param(self) -> str:
        return "structured_outputs" if self.structured_outputs else "response_format"

    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            **self.given(*_SAMPLING_OPTIONS),
            **self._own_options(),
            logit_bias=self._bias(),
            structured_outputs=self._constraint(),
            block_size=self.speculation.block_size if self.speculation else None,
        )

    def prompts(self, tokenizer: Tokenizer, context: int) -> Sequence[list[int] | ChatPrompt]:
        raise NotImplementedError

    def _own_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _bias(self) -> dict[int, float]:
        try:
            return {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError as error:
            raise InvalidRequestError("The keys of logit_bias must be token ids.", "logit_bias") from error

    def _constraint(self) -> StructuredOutputsParams | None:
        match self.response_format, self.structured_outputs:
            case ResponseFormat(type="text" | "json_object", json_schema=JsonSchema()), _:
                raise InvalidRequestError("A json_schema needs the type json_schema.", "response_format")
            case None | ResponseFormat(type="text"), wanted:
                return StructuredOutputsParams(**wanted.model_dump(by_alias=True)) if wanted else None
            case ResponseFormat(type="json_object"), None:
                return StructuredOutputsParams(json_object=True)
            case ResponseFormat(json_schema=JsonSchema(schema_=dict(schema))), None:
                return StructuredOutputsParams(json=schema)
            case _, None:
                raise InvalidRequestError("response_format.json_schema.schema is missing.", "response_format")
        raise InvalidRequestError("Give response_format or structured_outputs, not both.", "response_format")


class Conversation(Body):
    """`chat_prompt` checks the messages and the tools."""

    messages: Items[Json] | None = Field(None, max_length=MAX_MESSAGES)
    tools: Items[Json] | None = Field(None, max_length=_MOST_TOOLS)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def render(self, tokenizer: Tokenizer, context: int | None = None) -> ChatPrompt:
        if self.reasoning_effort is not None and "reasoning_effort" not in tokenizer.template:
            raise InvalidRequestError(
                "This model's chat template has no reasoning_effort.", "reasoning_effort"
            )
        return chat_prompt(
            tokenizer,
            self.messages or [],
            chat_template_kwargs=self.given("reasoning_effort") | (self.chat_template_kwargs or {}),
            limit=context,
            **self.given(*_TEMPLATE_OPTIONS),
        )


class ChatBody(Generation, Conversation):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)

    def prompts(self, tokenizer: Tokenizer, context: int) -> list[ChatPrompt]:
        return [self.render(tokenizer, context)]

    def _own_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


class CompletionBody(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool | None = None
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    @property
    def batch(self) -> Sequence[str | list[int]]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return cast(Sequence[str | list[int]], self.prompt if several else [self.prompt])

    def prompts(self, tokenizer: Tokenizer, context: int) -> list[list[int]]:
        n, special = self.n or 1, self.add_special_tokens is not False
        if len(self.batch) * n > _MOST_CHOICES:
            raise InvalidRequestError(f"The prompts times n must be at most {_MOST_CHOICES}.", "prompt")
        prompts = [
            tokenizer.encode(each, special, limit=context) if isinstance(each, str) else each
            for each in self.batch
        ]
        listed = 1 + self.logprobs if self.echo and self.logprobs is not None else 0
        if sum(map(len, prompts)) * n * listed > MOST_PROMPT_LOGPROBS:
            message = f"With echo, logprobs would list more than {MOST_PROMPT_LOGPROBS} tokens."
            raise InvalidRequestError(message, "logprobs")
        return prompts

    def _own_options(self) -> dict[str, Any]:
        if self.max_tokens == 0 and not self.echo:
            raise InvalidRequestError("max_tokens can be 0 only with echo.", "max_tokens")
        return self.given("max_tokens", "logprobs") | {
            "prompt_logprobs": self.logprobs if self.echo else None
        }


class TokenizeBody(Conversation):
    largest_mib: ClassVar[int] = 4  # all of it is tokenized, whatever the context

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("Give either prompt or messages.", "prompt")
        if self.prompt is not None:
            return tokenizer.encode(self.prompt, self.add_special_tokens is not False)
        if self.add_special_tokens:
            raise InvalidRequestError("The chat template adds the special tokens.", "add_special_tokens")
        return self.render(tokenizer).tokens


class DetokenizeBody(Body):
    largest_mib: ClassVar[int] = 4

    tokens: Items[int]
