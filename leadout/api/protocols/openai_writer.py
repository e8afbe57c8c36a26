"""What the responses of Chat Completions and Completions share: choices, chunks and usage."""

import time
from abc import abstractmethod
from collections.abc import Sequence

from leadout.api.body import Json
from leadout.api.errors import ApiError
from leadout.api.generation import EventsByChoice
from leadout.api.protocols.adapter import ResponseContext, ResponseWriter, data_event, to_json
from leadout.api.protocols.logprobs import vllm_prompt_logprobs
from leadout.api.protocols.openai_body import OpenAIBody, StreamOptions
from leadout.engine.reply import Reply
from leadout.engine.reply_events import Finished, NewToken, ReplyEvent


class OpenAIWriter(ResponseWriter):
    """Writes a response that is a list of choices. A subclass says what one choice holds."""

    def __init__(self, body: OpenAIBody, context: ResponseContext, id_prefix: str, object_name: str) -> None:
        self._body = body
        self._context = context
        self._stream_options = body.stream_options or StreamOptions()
        self._opened: set[int] = set()
        self._num_unfinished = len(context.replies)
        self._header = {
            "id": f"{id_prefix}-{context.request_id}",
            "object": object_name,
            "created": int(time.time()),
            "model": context.model,
        }

    @abstractmethod
    def _opening_chunks(self, index: int) -> list[Json]:
        """The chunks that go out just before a choice's first token."""

    @abstractmethod
    def _choice_delta(self, index: int, events: Sequence[ReplyEvent]) -> Json | None:
        """The fields of a chunk's choice for these events, or None if they show nothing."""

    @abstractmethod
    def _empty_delta(self) -> Json:
        """The fields of a chunk's choice that adds no text."""

    @abstractmethod
    def _whole_choice(self, index: int) -> Json:
        """The fields of a finished choice."""

    def _whole_fields(self) -> Json:
        """Any further top-level fields of a response that is not streamed."""
        return {}

    def begin(self) -> str:
        return ""  # clients time the first chunk as the first token

    def write(self, events: EventsByChoice) -> str:
        chunks = []
        for index, choice_events in events.items():
            chunks += self._choice_chunks(index, choice_events)
        if self._num_unfinished:
            return "".join(data_event(chunk) for chunk in chunks)

        if self._stream_options.include_usage:
            chunks.append(self._header | {"choices": [], "usage": self._usage()})
        chunks[-1]["speculation"] = self._context.speculation()
        return "".join(data_event(chunk) for chunk in chunks) + "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def fail(self, error: ApiError) -> str:
        return data_event(error.openai_body())

    def collect(self, events: EventsByChoice) -> None:
        """Do nothing, since the replies hold all that a response that is not streamed shows."""

    def whole(self) -> str:
        # One choice at a time, since no other thread runs while JSON is being encoded.
        choices = []
        for index, reply in enumerate(self._context.replies):
            choice = {"index": index} | self._whole_choice(index)
            choice |= self._token_fields(reply.tokens, reply.token_sources)
            choice["finish_reason"] = _finish_reason(reply)
            choices.append(to_json(choice))
        fields = self._header | self._whole_fields()
        fields |= {"usage": self._usage(), "speculation": self._context.speculation()}
        return f'{to_json(fields).removesuffix("}")},"choices":[{",".join(choices)}]}}'

    def _choice_chunks(self, index: int, events: Sequence[ReplyEvent]) -> list[Json]:
        """Return the stream's chunks for one choice's new events, with its opening and closing ones."""
        chunks = []
        if index not in self._opened:
            self._opened.add(index)
            chunks += self._opening_chunks(index)

        groups = _split_by_source(events) if self._body.return_token_sources else [events]
        for group in groups:
            tokens = [event for event in group if isinstance(event, NewToken)]
            token_fields = self._token_fields([new.token for new in tokens], [new.source for new in tokens])
            delta = self._choice_delta(index, group)
            if delta or token_fields:
                chunks.append(self._chunk(index, (delta or self._empty_delta()) | token_fields))

        if isinstance(events[-1], Finished):
            self._num_unfinished -= 1
            chunks.append(
                self._chunk(index, self._empty_delta(), _finish_reason(self._context.replies[index]))
            )
        return chunks

    def _chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        chunk = self._header | {"choices": [{"index": index, **fields, "finish_reason": finish_reason}]}
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return chunk

    def _token_fields(self, tokens: Sequence[int], sources: Sequence[str]) -> Json:
        """The lists with an entry for each token that the client asked for."""
        fields: Json = {}
        if self._body.return_token_ids:
            fields["token_ids"] = tokens
        if self._body.return_token_sources:
            fields["token_sources"] = sources
        return fields

    def _prompt_fields(self, index: int) -> Json:
        """vLLM's fields about a choice's prompt, as far as the client asked for them."""
        reply = self._context.replies[index]
        fields: Json = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = reply.request.prompt
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = vllm_prompt_logprobs(reply.prompt_logprobs, self._context.tokenizer)
        return fields

    def _usage(self) -> Json:
        replies = self._context.replies
        first_choices = replies[:: self._body.n or 1]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(len(reply.request.prompt) for reply in first_choices)
        completion_tokens = sum(len(reply.tokens) for reply in replies)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in first_choices)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(reply.reasoning_tokens for reply in replies),
                "accepted_prediction_tokens": sum(reply.accepted_prediction_tokens for reply in replies),
                "rejected_prediction_tokens": sum(reply.rejected_prediction_tokens for reply in replies),
            },
        }


def _finish_reason(reply: Reply) -> str | None:
    if reply.finish_reason == "stop" and reply.tool_calls:
        return "tool_calls"
    return reply.finish_reason


def _split_by_source(events: Sequence[ReplyEvent]) -> list[Sequence[ReplyEvent]]:
    """Cut a choice's events wherever the source of the tokens changes, so that each chunk has one source."""
    groups: list[Sequence[ReplyEvent]] = []
    start = 0
    source = None
    for position, event in enumerate(events):
        if not isinstance(event, NewToken):
            continue
        if source is not None and event.source != source:
            groups.append(events[start:position])
            start = position
        source = event.source
    groups.append(events[start:])
    return groups
