"""Turns a file of prompts into the requests that the server would have made of them."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from leadout.api.bodies import ChatBody, CompletionBody
from leadout.engine.input_processor import InputProcessor
from leadout.engine.reply import Reply
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import InvalidRequestError
from leadout.prompt_file import Prompt, stream_prompts

_ALWAYS_READ = 256  # prompts, so that a run that starts late still finds its first


class Question(NamedTuple):
    place: str
    reply: Reply  # empty, with the request
    recorded: list[int]  # the target's own answer, if the file has it


class Traffic:
    def __init__(self, path: Path, resolved: ResolvedConfig, longest: int) -> None:
        self.path, self._tokenizer = path, resolved.target.tokenizer()
        self._names = resolved.settings.model, resolved.target.source.name
        self._limits = replace(resolved.limits, context=min(longest, resolved.limits.context))
        self.matchers = resolved.matchers()
        self._intake = InputProcessor(self._limits, self.matchers)

    def questions(self, report: Callable[[str], object], in_time: Callable[[], bool]) -> Iterator[Question]:
        """`report` hears of each line that is broken, or that the server would refuse."""
        for number, prompt in enumerate(stream_prompts(self.path, report)):
            if number >= _ALWAYS_READ and not in_time():
                return
            try:
                yield self._question(number, prompt)
            except InvalidRequestError as error:
                report(f"{prompt.location}: {error}")

    def _question(self, number: int, prompt: Prompt) -> Question:
        recording = prompt.reply or {}
        # With the seed that the server drew, evaluation meets the same noise as the reply did.
        fields = {"seed": number} | prompt.body | ({"seed": recording["seed"]} if "seed" in recording else {})

        async def sent() -> AsyncIterator[bytes]:
            yield json.dumps(fields | {"n": 1}).encode()

        body = asyncio.run((ChatBody if "messages" in fields else CompletionBody).read(sent()))
        params = replace(body.sampling_params(), logprobs=None, prompt_logprobs=None)
        rendered = body.prompts(self._tokenizer, self._limits.context)[0]
        (request,) = self._intake.requests(rendered, params, body.constraint_param)
        recorded = recording.get("tokens") if recording.get("model") in self._names else None
        recorded = (
            recorded[: self._limits.context - len(request.prompt)] if isinstance(recorded, list) else []
        )
        self._limits.check_tokens(recorded, "reply.tokens")
        return Question(prompt.location, Reply(request, params, self._tokenizer, None), recorded)
