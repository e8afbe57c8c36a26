"""The adapter for OpenAI's Completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from leadout.api.body import Integer, Items, Json
from leadout.api.generation_request import GenerationRequest, RawPrompt
from leadout.api.protocols.adapter import ResponseContext, ResponseWriter
from leadout.api.protocols.logprobs import CompletionLogprobs
from leadout.api.protocols.openai_body import NO_LIMIT, OpenAIBody
from leadout.api.protocols.openai_writer import OpenAIWriter
from leadout.engine.reply_events import NewToken, ReplyEvent, TextDelta
from leadout.engine.request import TokenLogprobs
from leadout.errors import InvalidRequestError

_MAX_TOTAL_CHOICES = 1024


class CompletionBody(OpenAIBody):
    """Continue one or more prompts, as OpenAI's Completions does."""

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Integer | bool | None = None

    @property
    def batch(self) -> Sequence[str | list[int]]:
        """The prompts as a list, however many there are."""
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return cast(Sequence[str | list[int]], self.prompt)
        return [cast(str | list[int], self.prompt)]

    def to_request(self) -> GenerationRequest:
        if len(self.batch) * (self.n or 1) > _MAX_TOTAL_CHOICES:
            raise InvalidRequestError(f"The prompts times n must be at most {_MAX_TOTAL_CHOICES}.", "prompt")
        if self.echo and self.suffix:
            raise InvalidRequestError("Give echo or suffix, not both.", "suffix")

        options: dict[str, Any] = {}
        limit = self._token_limit()
        if limit == 0 and not self.echo and self.prompt_logprobs is None:
            raise InvalidRequestError("max_tokens can be 0 only with echo or prompt_logprobs.", "max_tokens")
        if limit is not None:
            options["max_tokens"] = None if limit == NO_LIMIT else limit
        if self.logprobs is not None and self.logprobs is not False:
            options["logprobs"] = int(self.logprobs)
            if self.echo and self.prompt_logprobs is None:
                options["prompt_logprobs"] = options["logprobs"]

        add_special_tokens = self.add_special_tokens is not False
        prompts = [RawPrompt(prompt, add_special_tokens, self.suffix) for prompt in self.batch]
        request = self._build_request(prompts, **options)
        if "prompt_logprobs" in options:  # the client asked for them with `echo` and `logprobs`
            return replace(request, prompt_logprobs_param="logprobs")
        return request

    def writer(self, context: ResponseContext) -> ResponseWriter:
        return CompletionWriter(self, context)

    def replay_body(self) -> Json:
        return super().replay_body() | {"prompt": self.batch[0]}


class CompletionWriter(OpenAIWriter):
    """Writes each choice as plain text, after its prompt if that is to be echoed."""

    def __init__(self, body: CompletionBody, context: ResponseContext) -> None:
        super().__init__(body, context, "cmpl", "text_completion")
        self._logprobs = [CompletionLogprobs(context.tokenizer) for _ in context.replies]
        self._n = body.n or 1
        self._echoes: list[str] | None = None  # for each prompt
        if body.echo:
            self._echoes = [self._echo(index, prompt) for index, prompt in enumerate(body.batch)]

    def _echo(self, prompt_index: int, prompt: str | list[int]) -> str:
        if isinstance(prompt, str) and self._body.truncate_prompt_tokens is None:
            return prompt
        tokens = self._context.replies[prompt_index * self._n].request.prompt
        return self._context.tokenizer.decode(tokens, skip_special_tokens=False)

    def _opening_chunks(self, index: int) -> list[Json]:
        prompt_fields = self._prompt_fields(index)
        if self._echoes is None and not prompt_fields:
            return []
        return [self._chunk(index, self._from_the_start(index, "", []) | prompt_fields)]

    def _choice_delta(self, index: int, events: Sequence[ReplyEvent]) -> Json | None:
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        entries = [event.logprobs for event in events if isinstance(event, NewToken) and event.logprobs]
        if entries:
            return {"text": text, "logprobs": self._logprobs[index].columns(entries)}
        if text:
            return {"text": text, "logprobs": None}
        return None

    def _empty_delta(self) -> Json:
        return {"text": "", "logprobs": None}

    def _whole_choice(self, index: int) -> Json:
        reply = self._context.replies[index]
        return self._from_the_start(index, reply.text, reply.logprobs) | self._prompt_fields(index)

    def _from_the_start(self, index: int, text: str, entries: Sequence[TokenLogprobs]) -> Json:
        """A choice's first text and logprobs, with those of an echoed prompt before them."""
        reply = self._context.replies[index]
        first_prompt_token = None
        if self._echoes is not None:
            text = self._echoes[index // self._n] + text
            entries = [*reply.prompt_logprobs, *entries]
            first_prompt_token = reply.request.prompt[0]
        if reply.request.logprobs is None:
            return {"text": text, "logprobs": None}
        return {"text": text, "logprobs": self._logprobs[index].columns(entries, first_prompt_token)}
