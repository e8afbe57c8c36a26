"""vLLM's /tokenize and /detokenize."""

from typing import ClassVar

from leadout.api.body import Body, Items, Json
from leadout.api.protocols.chat_completions import ConversationFields
from leadout.api.protocols.logprobs import token_name
from leadout.engine.request import Limits
from leadout.errors import InvalidRequestError
from leadout.text.tokenizer import Tokenizer

MAX_TOKENIZED_MIB = 4  # lower than elsewhere, since all of the text is tokenized, whatever the context


class TokenizeBody(ConversationFields):
    """Tokenize a prompt, or a conversation after its chat template."""

    max_mib: ClassVar[int] = MAX_TOKENIZED_MIB

    prompt: str | None = None
    return_token_strs: bool | None = None

    def answer(self, tokenizer: Tokenizer, limits: Limits) -> Json:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("Give either prompt or messages.", "prompt")
        if self.prompt is not None:
            tokens = tokenizer.encode(self.prompt, self.add_special_tokens is not False)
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
