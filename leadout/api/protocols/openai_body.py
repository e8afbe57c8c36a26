"""The request fields that Chat Completions and Completions share, and what they mean to the engine."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from leadout.api.body import Integer, Items, Json, JsonObject
from leadout.api.generation_request import Conversation, GenerationRequest, RawPrompt
from leadout.api.protocols.adapter import GenerationBody
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError
from leadout.structured_output.params import StructuredOutputsParams

NO_LIMIT = -1  # llama.cpp's value for a token limit
_MAX_BIAS = 100.0

# These go to SamplingParams as they are, and it checks their ranges.
_SAMPLING_OPTIONS = (
    "n",
    "seed",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "bad_words",
    "min_tokens",
    "stop_token_ids",
    "include_stop_str_in_output",
    "ignore_eos",
    "skip_special_tokens",
    "truncate_prompt_tokens",
    "prompt_logprobs",
    "cache_salt",
)
# vLLM's older fields and llama.cpp's, each with the field of StructuredOutputsParams that it stands for.
_CONSTRAINT_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "grammar": "grammar",
}


class StreamOptions(JsonObject):
    """Which chunks of a stream carry the usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(JsonObject):
    """A schema that the reply must meet."""

    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(JsonObject):
    """The form of the reply: free text, any JSON object, or JSON that meets a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Json | None = Field(default=None, alias="schema")  # where llama.cpp takes it

    def constraint(self) -> StructuredOutputsParams | None:
        if self.json_schema and self.type != "json_schema":
            raise InvalidRequestError("A json_schema needs the type json_schema.", "response_format")
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is not None:
            strict = self.json_schema is not None and bool(self.json_schema.strict)
            return StructuredOutputsParams(json=schema, strict=strict)
        if self.type == "json_schema":
            raise InvalidRequestError("response_format has no schema.", "response_format")
        return StructuredOutputsParams(json_object=True)


class StructuredOutputs(JsonObject):
    """One constraint on the reply. With `strict`, a schema that cannot be enforced in full is refused."""

    json_: str | Json | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    strict: bool | None = None

    def constraint(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(
            json=self.json_, **self.given("json_object", "regex", "choice", "grammar", "strict")
        )


class OpenAIBody(GenerationBody):
    """The fields that a chat and a completion share."""

    stream_options: StreamOptions | None = None
    n: Integer | None = None
    max_tokens: Integer | None = None
    stop: str | Items[str] | None = None
    prompt_logprobs: Integer | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_token_sources: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's names
    n_predict: Integer | None = Field(None, ge=NO_LIMIT)
    repeat_penalty: float | None = Field(None, gt=0)
    json_schema: Json | None = None
    grammar: str | None = None

    def replay_body(self) -> Json:
        """This body without its salt and its urgency, and without the ignored fields, such as `user`."""
        left_out = {"cache_salt", "priority", "service_tier", *(self.model_extra or ())}
        return self.model_dump(by_alias=True, exclude_unset=True, exclude=left_out)

    def _build_request(
        self, prompts: Sequence[Conversation | RawPrompt], **route_options: Any
    ) -> GenerationRequest:
        """The request for these prompts. `route_options` are the options that depend on the route."""
        options = self.given(*_SAMPLING_OPTIONS) | route_options
        if self.repeat_penalty is not None:
            options.setdefault("repetition_penalty", self.repeat_penalty)
        if self.speculation:
            options["block_size"] = self.speculation.block_size
        if self.prediction:
            options["prediction"] = self.prediction.text
        constraint_param, constraint = self._constraint()
        params = SamplingParams(
            stop=self._stop_strings(), logit_bias=self._logit_bias(), structured_outputs=constraint, **options
        )
        return GenerationRequest(
            self.model, prompts, params, bool(self.stream), constraint_param, self.replay_body
        )

    def _token_limit(self) -> int | None:
        """The client's limit on the reply, under either name, or None if it gave none."""
        return self.n_predict if self.max_tokens is None else self.max_tokens

    def _stop_strings(self) -> list[str]:
        """The stop strings, less any empty one, which is how some clients say that there is none."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops or [] if stop]

    def _logit_bias(self) -> dict[int, float]:
        """The biases by token id, clamped to OpenAI's range as vLLM clamps them."""
        biases = {}
        for token, bias in (self.logit_bias or {}).items():
            try:
                biases[int(token)] = max(-_MAX_BIAS, min(bias, _MAX_BIAS))
            except ValueError as error:
                raise InvalidRequestError(
                    "The keys of logit_bias must be token ids.", "logit_bias"
                ) from error
        return biases

    def _constraint(self) -> tuple[str, StructuredOutputsParams | None]:
        """The request's one constraint, if it has any, after the name of the field that gave it."""
        constraints: dict[str, StructuredOutputsParams] = {}
        if self.response_format:
            from_format = self.response_format.constraint()
            if from_format:
                constraints["response_format"] = from_format
        if self.structured_outputs:
            constraints["structured_outputs"] = self.structured_outputs.constraint()
        for name, value in self.given(*_CONSTRAINT_ALIASES).items():
            if value != "":
                constraints[name] = StructuredOutputsParams(**{_CONSTRAINT_ALIASES[name]: value})

        names = list(constraints)
        if len(names) > 1:
            raise InvalidRequestError(f"Give {names[0]} or {names[1]}, not both.", names[0])
        if not names:
            return "response_format", None
        return names[0], constraints[names[0]]
