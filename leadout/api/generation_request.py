"""The one request type into which every protocol's body is translated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError
from leadout.text.chat import ChatPrompt, chat_prompt
from leadout.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Conversation:
    """Messages in the format of Chat Completions. `options` are the keyword arguments of `chat_prompt`."""

    messages: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False

    def tokenize(self, tokenizer: Tokenizer, limit: int | None) -> ChatPrompt:
        """Apply the chat template. A text far over `limit` tokens is refused before all of it is read."""
        prompt = chat_prompt(tokenizer, self.messages, limit=limit, **self.options)
        if not self.add_special_tokens:
            return prompt
        start = tokenizer.start_tokens
        if prompt.tokens[: len(start)] == start:  # the template has written the start token already
            return prompt
        return replace(prompt, tokens=start + prompt.tokens)


@dataclass(frozen=True)
class RawPrompt:
    """Text or token ids to continue. With a `suffix`, the reply is what belongs between the two."""

    prompt: str | list[int]
    add_special_tokens: bool = True
    suffix: str | None = None

    def tokenize(self, tokenizer: Tokenizer, limit: int | None) -> list[int]:
        """Encode the prompt. A text far over `limit` tokens is refused before all of it is read."""
        if not isinstance(self.prompt, str):
            if self.suffix:
                raise InvalidRequestError("suffix needs a prompt that is text, not token ids.", "suffix")
            return self.prompt
        if self.suffix:
            return tokenizer.encode_infill(self.prompt, self.suffix, limit=limit)
        return tokenizer.encode(self.prompt, self.add_special_tokens, limit=limit)


@dataclass(frozen=True)
class GenerationRequest:
    """What a client asked for, in no protocol's terms. Choice `i * n + j` is choice `j` of prompt `i`."""

    model: str | None
    prompts: Sequence[Conversation | RawPrompt]
    params: SamplingParams
    stream: bool
    constraint_param: str  # the client's name for `params.structured_outputs`
    # The first prompt with its options, as a chat or completion body. Only a recording calls for it.
    replay_body: Callable[[], dict[str, Any]]
    prompt_logprobs_param: str = "prompt_logprobs"  # the client's name for `params.prompt_logprobs`
    priority: int = 0  # among its client's own requests. Lower goes first
    flex: bool = False  # it yields to every request that is not

    @property
    def may_have_grammar(self) -> bool:
        """Whether tokenizing it may wait for a grammar to be compiled: its own, or one for its tools."""
        if self.params.structured_outputs is not None:
            return True
        return any(
            isinstance(prompt, Conversation) and prompt.options.get("tools") for prompt in self.prompts
        )
