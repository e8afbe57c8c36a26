"""Checks a request against the served model and tokenizes it, before any target is involved."""

from collections.abc import Sequence
from dataclasses import replace

from leadout.api.body_threads import BodyThreads
from leadout.api.generation_request import Conversation, GenerationRequest, RawPrompt
from leadout.engine.input_processor import InputProcessor
from leadout.engine.reply import Reply
from leadout.engine.request import MAX_LISTED_LOGPROBS
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import ContextLengthError, InvalidRequestError, UnknownModelError
from leadout.text.chat import ChatPrompt

_MAX_TOKENS_TO_TRUNCATE = 1 << 18  # or twice the context. Tokenizing costs memory in proportion.


class Preprocessor:
    """Holds the tokenizer, and the threads on which work on text runs so that streams keep flowing."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self.model_name = resolved.settings.model_name
        self.model_names = resolved.settings.model_names
        self.limits = resolved.limits
        self.tokenizer = resolved.target.tokenizer()
        self._method = resolved.method
        matchers = resolved.matchers()
        matchers.warm_up()
        self._input_processor = InputProcessor(self.limits, matchers, self.tokenizer)
        # Few, because each thread that wants the GIL makes the event loop wait longer for it.
        self.generation_threads = BodyThreads(2)
        self.grammar_threads = BodyThreads(32)  # many, so that a few slow grammars hold up nobody
        self.tokenization_threads = BodyThreads(2)  # apart, since those routes read any text to its end

    def require_model(self, name: str | None) -> None:
        if name is not None and name not in self.model_names:
            raise UnknownModelError(
                f"This server serves {' or '.join(self.model_names)}, not {name}.", "model"
            )

    def build_replies(self, request: GenerationRequest) -> list[Reply]:
        """An empty reply, with its engine request, for each choice of each prompt. This blocks."""
        self.require_model(request.model)
        params = self._with_infill_end_tokens(request)
        replies = []
        for prompt in request.prompts:
            tokenized = self._tokenize(prompt, params)
            for engine_request in self._input_processor.requests(tokenized, params, request.constraint_param):
                parser = tokenized.parser() if isinstance(tokenized, ChatPrompt) else None
                replies.append(Reply(engine_request, params, self.tokenizer, self._method, parser))
        _check_logprobs_size(request, replies)
        return replies

    def _with_infill_end_tokens(self, request: GenerationRequest) -> SamplingParams:
        """Return the request's options, with the infill end tokens as stop tokens if it has a `suffix`.

        The model's config may not list those among its EOS tokens.
        """
        params = request.params
        if not any(isinstance(prompt, RawPrompt) and prompt.suffix for prompt in request.prompts):
            return params
        end_tokens = {*(params.stop_token_ids or ()), *self.tokenizer.infill_end_tokens}
        return replace(params, stop_token_ids=sorted(end_tokens))

    def _tokenize(self, prompt: Conversation | RawPrompt, params: SamplingParams) -> ChatPrompt | list[int]:
        if params.truncate_prompt_tokens is None:
            return prompt.tokenize(self.tokenizer, self.limits.context)
        limit = max(_MAX_TOKENS_TO_TRUNCATE, 2 * self.limits.context)
        try:
            return prompt.tokenize(self.tokenizer, limit)
        except ContextLengthError as error:
            message = f"The prompt has more than {limit} tokens, which is too many to truncate."
            raise ContextLengthError(message, error.param) from error


def _check_logprobs_size(request: GenerationRequest, replies: Sequence[Reply]) -> None:
    """Refuse a request whose logprobs, over all its choices, would be too many to hold at once."""
    params = request.params
    if params.prompt_logprobs is not None:
        num_prompt_tokens = sum(len(reply.request.prompt) for reply in replies)
        if num_prompt_tokens * (1 + params.prompt_logprobs) > MAX_LISTED_LOGPROBS:
            message = f"The prompts' logprobs would list more than {MAX_LISTED_LOGPROBS} tokens."
            raise InvalidRequestError(message, request.prompt_logprobs_param)
    if params.logprobs is not None and len(replies) > 1 and not request.stream:
        max_tokens = sum(reply.request.max_tokens for reply in replies)
        if max_tokens * (1 + params.logprobs) > MAX_LISTED_LOGPROBS:
            message = f"logprobs could list over {MAX_LISTED_LOGPROBS} tokens. Stream, or lower max_tokens."
            raise InvalidRequestError(message, "logprobs")
