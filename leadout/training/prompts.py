"""Turns a prompt file into the engine requests that the server would have made of it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from leadout.api.generation_request import GenerationRequest
from leadout.api.protocols.chat_completions import ChatBody
from leadout.api.protocols.completions import CompletionBody
from leadout.engine.input_processor import InputProcessor
from leadout.engine.reply import Reply
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import InvalidRequestError
from leadout.prompt_file import Body, ErrorHandler, Prompt, stream_prompts
from leadout.training.resampling import with_other_seed

# So many prompts are read whatever the time, so that a run that was slow to start still finds enough.
_MIN_PROMPTS_READ = 256


class TrainingPrompt(NamedTuple):
    """One prompt of the file, tokenized as the server would have done it."""

    location: str  # in the prompt file
    reply: Reply  # empty until the target generates it
    recorded_tokens: list[int]  # the target's own reply, if the file is a recording of it
    is_repeat: bool = False  # it has been answered before, under another seed

    @property
    def request(self) -> Request:
        return self.reply.request


class PromptLoader:
    """Validates, renders and tokenizes each prompt of a file with the server's own code."""

    def __init__(self, path: Path, resolved: ResolvedConfig, max_length: int) -> None:
        self.matchers = resolved.matchers()
        self._path = path
        self._tokenizer = resolved.target.tokenizer()
        self._target_names = (resolved.settings.model, resolved.target.source.name)
        self._limits = replace(resolved.limits, context=min(max_length, resolved.limits.context))
        self._input_processor = InputProcessor(self._limits, self.matchers, self._tokenizer)

    def load(self, on_error: ErrorHandler, has_time_left: Callable[[], bool]) -> Iterator[TrainingPrompt]:
        """Yield the file's prompts. One that is broken or that the server would refuse goes to `on_error`."""
        for index, prompt in enumerate(stream_prompts(self._path, on_error)):
            if index >= _MIN_PROMPTS_READ and not has_time_left():
                return
            try:
                yield self._process(prompt, default_seed=index)
            except InvalidRequestError as error:
                on_error(f"{prompt.location}: {error}")

    def repeat(self, prompt: TrainingPrompt, seed: int) -> TrainingPrompt:
        """The same prompt and options, to be answered afresh under another seed."""
        request = replace(prompt.request, sampling=with_other_seed(prompt.request.sampling, seed))
        reply = Reply(request, prompt.reply.params, self._tokenizer, None)
        return TrainingPrompt(prompt.location, reply, [], is_repeat=True)

    def _process(self, prompt: Prompt, default_seed: int) -> TrainingPrompt:
        recorded_reply = prompt.reply or {}
        fields = {"seed": default_seed} | prompt.body | {"n": 1}
        if "seed" in recorded_reply:
            # With the seed that the server chose, evaluation samples with the same noise as the reply did.
            fields["seed"] = recorded_reply["seed"]
        parsed = _parse_body(fields)
        params = replace(parsed.params, logprobs=None, prompt_logprobs=None)
        tokenized = parsed.prompts[0].tokenize(self._tokenizer, self._limits.context)
        (request,) = self._input_processor.requests(tokenized, params, parsed.constraint_param)
        recorded_tokens = self._recorded_tokens(recorded_reply, len(request.prompt))
        return TrainingPrompt(prompt.location, Reply(request, params, self._tokenizer, None), recorded_tokens)

    def _recorded_tokens(self, recorded_reply: Body, prompt_length: int) -> list[int]:
        """A recorded reply's tokens, cut to the maximum length, or none if another model wrote them."""
        tokens = recorded_reply.get("tokens")
        if recorded_reply.get("model") not in self._target_names or not isinstance(tokens, list):
            return []
        tokens = tokens[: self._limits.context - prompt_length]
        self._limits.check_tokens(tokens, "reply.tokens")
        return tokens


def _parse_body(fields: Body) -> GenerationRequest:
    """Validate a request body as if it had arrived over HTTP."""
    body_type = ChatBody if "messages" in fields else CompletionBody
    return body_type.parse(json.dumps(fields).encode()).to_request()
