"""Turns a prompt and its options into the engine's requests. The Router and `LLM` both use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from leadout.engine.request import Limits, Request
from leadout.engine.sampling_params import SamplingParams
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.resolve import resolve_grammar
from leadout.text.chat import ChatPrompt


@dataclass(frozen=True)
class InputProcessor:
    limits: Limits
    matchers: MatcherPool

    def requests(
        self, prompt: Sequence[int] | ChatPrompt, params: SamplingParams, spelling: str = "structured_outputs"
    ) -> list[Request]:
        """One for each choice. It blocks while a grammar is vetted, and any thread may call it.

        `spelling` is what the sender called `params.structured_outputs`, for an error to name.
        """
        tokens, param = (prompt.tokens, "messages") if isinstance(prompt, ChatPrompt) else (prompt, "prompt")
        request = self.limits.admit(tokens, params, param)
        chat = prompt if isinstance(prompt, ChatPrompt) else None
        grammar = resolve_grammar(self.matchers, params.structured_outputs, chat, spelling)
        if grammar:  # once complete it allows nothing but an end token, so that cannot be ignored
            request = replace(
                request, grammar=grammar, end_tokens=request.end_tokens | self.limits.end_tokens
            )
        return request.choices(params.n)
