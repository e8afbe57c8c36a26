"""Turns a prompt and its options into the engine's requests, for the API and for `LLM`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from leadout.engine.request import Limits, Request
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.resolve import resolve_grammar
from leadout.text.chat import ChatPrompt
from leadout.text.tokenizer import Tokenizer

_MAX_BAD_WORD_TOKENS = 4096  # over all the words of a request
_MAX_CHARACTERS_PER_TOKEN = 8  # more than text averages


@dataclass(frozen=True)
class InputProcessor:
    """Validates and tokenizes what a request carries beside its prompt. Any thread may use it."""

    limits: Limits
    matchers: MatcherPool
    tokenizer: Tokenizer

    def requests(
        self,
        prompt: Sequence[int] | ChatPrompt,
        params: SamplingParams,
        constraint_param: str = "structured_outputs",
    ) -> list[Request]:
        """Build one engine request for each choice. This blocks while a grammar is compiled.

        `constraint_param` is the sender's name for `params.structured_outputs`, for an error to quote.
        """
        chat = None
        prompt_param = "prompt"
        if isinstance(prompt, ChatPrompt):
            chat = prompt
            prompt = chat.tokens
            prompt_param = "messages"
        tokens = self._truncate(prompt, params)
        request = self.limits.build_request(tokens, params, prompt_param, self._encode_bad_words(params))

        grammar = resolve_grammar(self.matchers, params.structured_outputs, chat, constraint_param)
        if grammar:
            # A grammar that is complete allows nothing but an end token, so ignore_eos cannot apply.
            end_tokens = request.end_tokens | self.limits.end_tokens
            request = replace(request, grammar=grammar, end_tokens=end_tokens)
        if params.prediction:
            request = replace(request, prediction=self._encode_prediction(params.prediction))
        return request.choices(params.n)

    def _truncate(self, tokens: Sequence[int], params: SamplingParams) -> Sequence[int]:
        """Keep the last `truncate_prompt_tokens` tokens. -1 keeps as many as leave room for the reply."""
        num_kept = params.truncate_prompt_tokens
        if num_kept is None:
            return tokens
        if num_kept == -1:
            num_kept = self.limits.context - (params.max_tokens or 1)
        if num_kept < 1:
            raise InvalidRequestError(
                "truncate_prompt_tokens would leave no prompt, since max_tokens fills the context.",
                "truncate_prompt_tokens",
            )
        return tokens[-num_kept:]

    def _encode_bad_words(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """Tokenize each bad word as it would start a text, and as it would follow a space."""
        sequences = set()
        for word in params.bad_words or ():
            stripped = word.lstrip()
            if not stripped:
                sequences.add(self._encode(word, "bad_words"))
                continue
            bare = self._encode(stripped, "bad_words")
            spaced = self._encode(" " + stripped, "bad_words")
            sequences.add(bare)
            # Where the space is a token of its own, the bare form already covers the word.
            if spaced[1:] != bare:
                sequences.add(spaced)
        sequences.discard(())
        if sum(len(sequence) for sequence in sequences) > _MAX_BAD_WORD_TOKENS:
            raise InvalidRequestError(f"bad_words has more than {_MAX_BAD_WORD_TOKENS} tokens.", "bad_words")
        for sequence in sequences:
            self.limits.check_tokens(sequence, "bad_words")
        return tuple(sorted(sequences))

    def _encode_prediction(self, text: str) -> tuple[int, ...]:
        """Tokenize as much of a prediction as the context could hold, and drop the rest."""
        context = self.limits.context
        tokens = self._encode(text[: context * _MAX_CHARACTERS_PER_TOKEN], "prediction")
        return tuple(token for token in tokens[:context] if token < self.limits.vocabulary)

    def _encode(self, text: str, param: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, param=param))
