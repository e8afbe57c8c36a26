"""What a protocol's adapter provides: a body that translates itself, and a writer for the response."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from leadout.api.body import Body, Integer, Items, Json, JsonObject
from leadout.api.errors import ApiError
from leadout.api.generation import EventsByChoice
from leadout.api.generation_request import GenerationRequest
from leadout.engine.reply import Reply
from leadout.engine.speculation_report import combine_reports
from leadout.errors import InvalidRequestError
from leadout.text.tokenizer import Tokenizer

MAX_TOOLS = 1024


@dataclass(frozen=True)
class ResponseContext:
    """What a writer needs to know of the request that it answers. The replies grow as events come."""

    request_id: str
    model: str
    replies: Sequence[Reply]
    tokenizer: Tokenizer
    max_model_len: int

    def speculation(self) -> Json:
        """The speculation report of all the choices, once they have finished."""
        return asdict(combine_reports([reply.speculation for reply in self.replies]))


class ResponseWriter(ABC):
    """Turns reply events into one protocol's response.

    A stream is `begin`, then `write` and `keep_alive` until every choice has finished, or until `fail`. Each
    returns server-sent events, or nothing. Otherwise all events go to `collect`, and `whole` gives the body.
    """

    @abstractmethod
    def begin(self) -> str:
        """What is sent as soon as a target has the request."""

    @abstractmethod
    def write(self, events: EventsByChoice) -> str:
        """What is sent for new events. After the last choice's `Finished`, this ends the stream."""

    @abstractmethod
    def keep_alive(self) -> str:
        """What is sent when the stream has been silent for a while."""

    @abstractmethod
    def fail(self, error: ApiError) -> str:
        """What ends the stream after an error."""

    @abstractmethod
    def collect(self, events: EventsByChoice) -> None:
        """Take the events of a response that is not streamed."""

    @abstractmethod
    def whole(self) -> str:
        """The JSON body of a response that is not streamed."""


class Speculation(JsonObject):
    """This request's own block size, in place of the policy's. 0 bypasses."""

    model_config = ConfigDict(extra="forbid")

    block_size: Integer | None = Field(None, ge=0)


class TextPart(JsonObject):
    """One part of a text."""

    type: Literal["text"]
    text: str


class Prediction(JsonObject):
    """Text that the reply is expected to repeat, such as the old version of a file."""

    type: Literal["content"]
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


def _pairs_to_mapping(logit_bias: Any) -> Any:
    """Accept llama.cpp's form of logit_bias: pairs of a token id and a bias, where false bans the token."""
    if not isinstance(logit_bias, list):
        return logit_bias
    mapping = {}
    for pair in logit_bias:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("it must map token ids to numbers")
        token, bias = pair
        mapping[str(token)] = -100 if bias is False else bias
    return mapping


class GenerationBody(Body, ABC):
    """The body of a route that generates, with the options that every such route takes."""

    # This protocol's names for the fields of a chat body, where they differ.
    own_names: ClassVar[Mapping[str, str]] = {}

    stream: bool | None = None
    seed: Integer | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], BeforeValidator(_pairs_to_mapping)] | None = None
    bad_words: Items[str] | None = None
    min_tokens: Integer | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Integer | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    speculation: Speculation | None = None
    prediction: Prediction | None = None
    priority: Integer | None = None
    service_tier: str | None = None

    @abstractmethod
    def to_request(self) -> GenerationRequest:
        """Translate this body. Raises InvalidRequestError, naming the field at fault."""

    @abstractmethod
    def writer(self, context: ResponseContext) -> ResponseWriter:
        """A writer for the response to this body."""

    def shared_fields(self) -> dict[str, Any]:
        """The options that the client gave, of those that every route takes."""
        return self.given(*GenerationBody.model_fields)

    @contextmanager
    def errors_in_own_terms(self) -> Iterator[None]:
        """Make an error that blames a field of a chat body name this protocol's field instead."""
        try:
            yield
        except InvalidRequestError as error:
            if error.param is None or error.param not in self.own_names:
                raise
            own_name = self.own_names[error.param]
            message = re.sub(rf"^{error.param}\b", own_name, str(error))
            raise type(error)(message, own_name, error.cause) from error


def to_json(payload: Json) -> str:
    return json.dumps(payload, separators=(",", ":"))


def data_event(payload: Json) -> str:
    """A server-sent event with no name."""
    return f"data: {to_json(payload)}\n\n"


def named_event(payload: Json) -> str:
    """A server-sent event that is named after its payload's `type`."""
    return f"event: {payload['type']}\ndata: {to_json(payload)}\n\n"
