"""Turns a prompt and its options into the engine's requests. The Router and `LLM` both use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from leadout.engine.request import Limits, Request
from leadout.engine.sampling_params import SamplingParams
from leadout.structured_output.grammar import Matchers, grammar_of
from leadout.text.chat import ChatPrompt


@dataclass(frozen=True)
class InputProcessor:
    limits: Limits
    matchers: Matchers

    def requests(
        self, prompt: Sequence[int] | ChatPrompt, params: SamplingParams, spelling: str = "structured_outputs"
    ) -> list[Request]:
        """One for each choice. It blocks while a grammar is vetted, and any thread may call it.

        `spelling` is what the sender called `params.structured_outputs`, for an error to name.
        """
        tokens, param = (prompt.tokens, "messages") if isinstance(prompt, ChatPrompt) else (prompt, "prompt")
        request, grammar = self.limits.admit(tokens, params, param), None
        if params.structured_outputs:
            self.matchers.vet(grammar := grammar_of(params.structured_outputs, spelling), spelling)
        if isinstance(prompt, ChatPrompt) and (whole := prompt.grammar(grammar)) and whole != grammar:
            self.matchers.vet(whole, spelling if grammar else "tools")
            grammar = whole
        if grammar:  # once complete it allows nothing but an end token, so that cannot be ignored
            request = replace(
                request, grammar=grammar, end_tokens=request.end_tokens | self.limits.end_tokens
            )
        return request.choices(params.n)
