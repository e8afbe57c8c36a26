"""vLLM's /tokenize and /detokenize."""

from functools import partial
from typing import ClassVar

from leadout.api.body import Body, Items, Json
from leadout.api.protocols.chat_completions import ConversationFields
from leadout.api.protocols.logprobs import token_name
from leadout.engine.request import Limits
from leadout.errors import InvalidRequestError
from leadout.text.slicing import encode_in_slices
from leadout.text.tokenizer import Tokenizer

MAX_TOKENIZED_MIB = 4  # lower than elsewhere, since all of the text is tokenized, whatever the context
_LONG_PROMPT = 1 << 18  # characters


class TokenizeBody(ConversationFields):
    """Tokenize a prompt, or a conversation after its chat template."""

    max_mib: ClassVar[int] = MAX_TOKENIZED_MIB

    prompt: str | None = None
    return_token_strs: bool | None = None

    def answer(self, tokenizer: Tokenizer, limits: Limits) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("Give either prompt or messages.", "prompt")
        if self.prompt is not None:
            tokens = _encode(tokenizer, self.prompt, self.add_special_tokens is not False)
        else:
            tokens = self.conversation().tokenize(tokenizer, limit=None).tokens
        token_strs = None
        if self.return_token_strs:
            token_strs = [token_name(tokenizer.token_bytes(token)) for token in tokens]
        return {
            "count": len(tokens),
            "max_model_len": limits.context,
            "tokens": tokens,
            "token_strs": token_strs,
        }


class DetokenizeBody(Body):
    """Turn token ids back into text, special tokens included."""

    max_mib: ClassVar[int] = MAX_TOKENIZED_MIB

    tokens: Items[int]

    def answer(self, tokenizer: Tokenizer, limits: Limits) -> Json:
        limits.check_tokens(self.tokens, "tokens")
        return {"prompt": tokenizer.decode(self.tokens, skip_special_tokens=False)}


def _encode(tokenizer: Tokenizer, prompt: str, add_special_tokens: bool) -> list[int]:
    """Encode a prompt as `Tokenizer.encode` does, but a long one in slices, which bounds the memory."""
    if len(prompt) <= _LONG_PROMPT:
        return tokenizer.encode(prompt, add_special_tokens)
    tokens = encode_in_slices(partial(tokenizer.encode, add_special_tokens=False), prompt)
    if not add_special_tokens:
        return tokens
    start_tokens = tokenizer.start_tokens
    end_tokens = tokenizer.encode("")[len(start_tokens) :]
    if tokens[: len(start_tokens)] == start_tokens:
        return tokens + end_tokens
    return start_tokens + tokens + end_tokens
