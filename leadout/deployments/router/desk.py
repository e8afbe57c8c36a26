"""The Router's work on text before a target is involved. It runs in threads, so that streams keep flowing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from leadout.api.bodies import DetokenizeBody, Generation, Json, TokenizeBody
from leadout.api.choices import token_name
from leadout.deployments.router.responses import ResponseBuilder
from leadout.engine.input_processor import InputProcessor
from leadout.engine.reply import Reply
from leadout.engine.request import MOST_PROMPT_LOGPROBS
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError, UnknownModelError
from leadout.text.chat import ChatPrompt


class Desk:
    def __init__(self, resolved: ResolvedConfig) -> None:
        self.model = resolved.settings.model_name
        self.model_names = resolved.settings.model_names
        self._limits = resolved.limits
        self._method = resolved.method
        self._tokenizer = resolved.target.tokenizer()
        self._intake = InputProcessor(self._limits, resolved.matchers())
        self._intake.matchers.warm_up()
        # Many, so that a few slow requests hold up no others. Few, for calls that read any text to its end.
        self._preparing, self._tokenizing = ThreadPoolExecutor(32), ThreadPoolExecutor(2)

    def require_model(self, name: str | None) -> None:
        if name is not None and name not in self.model_names:
            raise UnknownModelError(
                f"This server serves {' or '.join(self.model_names)}, not {name}.", "model"
            )

    async def prepare(self, body: Generation, params: SamplingParams, name: str) -> ResponseBuilder:
        """Its replies are empty, one for each choice of each prompt."""
        return await asyncio.wrap_future(self._preparing.submit(self._prepare, body, params, name))

    async def tokenize(self, body: TokenizeBody) -> Json:
        def answer() -> Json:
            tokens = body.tokens(self._tokenizer)
            names = map(token_name, map(self._tokenizer.token_bytes, tokens))
            counts = {"count": len(tokens), "max_model_len": self._limits.context}
            return counts | {"tokens": tokens, "token_strs": [*names] if body.return_token_strs else None}

        self.require_model(body.model)
        return await asyncio.wrap_future(self._tokenizing.submit(answer))

    async def detokenize(self, body: DetokenizeBody) -> Json:
        def answer() -> Json:
            self._limits.check_tokens(body.tokens, "tokens")
            return {"prompt": self._tokenizer.decode(body.tokens, skip_special_tokens=False)}

        self.require_model(body.model)
        return await asyncio.wrap_future(self._tokenizing.submit(answer))

    def _prepare(self, body: Generation, params: SamplingParams, name: str) -> ResponseBuilder:
        replies = []
        for prompt in body.prompts(self._tokenizer, self._limits.context):
            for request in self._intake.requests(prompt, params, body.constraint_param):
                parser = prompt.parser() if isinstance(prompt, ChatPrompt) else None
                replies.append(Reply(request, params, self._tokenizer, self._method, parser))
        if params.logprobs is not None and len(replies) > 1 and not body.stream:
            listed = sum(reply.request.max_tokens for reply in replies) * (1 + params.logprobs)
            if listed > MOST_PROMPT_LOGPROBS:
                raise InvalidRequestError(
                    f"logprobs could list over {MOST_PROMPT_LOGPROBS} tokens. Stream, or lower max_tokens.",
                    "logprobs",
                )
        return ResponseBuilder(body, name, self.model, replies, self._tokenizer)
