"""What `LLM` returns, in the shapes that vLLM's users know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leadout.engine.reply import Reply
from leadout.engine.request import FinishReason, TokenLogprobs
from leadout.engine.speculation_report import SpeculationReport
from leadout.text.parser import ToolCall


class Logprob(NamedTuple):
    """How likely one token was at one position."""

    logprob: float
    rank: int
    decoded_token: str


Logprobs = dict[int, Logprob]  # by token id: the token at one position, then its alternatives
DecodeToken = Callable[[int], str]


@dataclass(frozen=True)
class Choice:
    """One of the `n` replies to a prompt."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason
    error: str | None  # why, if it finished with "error"
    speculation: SpeculationReport


@dataclass(frozen=True)
class Completion(Choice):
    """The answer to one prompt. It has the fields of its first choice, and all of them in `outputs`."""

    outputs: list[Choice]
    prompt: str | None  # None for token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    cached_tokens: int


def build_completion(
    prompt: str | None, replies: Sequence[Reply], errors: Mapping[str, str], decode_token: DecodeToken
) -> Completion:
    """Gather the finished choices of one prompt. `errors` is keyed by request id."""
    choices = []
    for index, reply in enumerate(replies):
        choices.append(_build_choice(index, reply, errors.get(reply.request.id), decode_token))

    first = replies[0]
    prompt_logprobs: list[Logprobs | None] | None = None
    if first.request.prompt_logprobs is not None:
        prompt_logprobs = [None]
        prompt_logprobs += [logprobs_by_token(entry, decode_token) for entry in first.prompt_logprobs]
    return Completion(
        **vars(choices[0]),
        outputs=choices,
        prompt=prompt,
        prompt_token_ids=first.request.prompt,
        prompt_logprobs=prompt_logprobs,
        cached_tokens=first.cached_tokens,
    )


def logprobs_by_token(entry: TokenLogprobs, decode_token: DecodeToken) -> Logprobs:
    """One position's logprobs in vLLM's form: the token that stands there, then its alternatives."""
    logprobs = {entry.token: Logprob(entry.logprob, entry.rank, decode_token(entry.token))}
    for rank, (token, logprob) in enumerate(entry.top, start=1):
        logprobs[token] = Logprob(logprob, rank, decode_token(token))
    return logprobs


def _build_choice(index: int, reply: Reply, error: str | None, decode_token: DecodeToken) -> Choice:
    logprobs = None
    if reply.request.logprobs is not None:
        logprobs = [logprobs_by_token(entry, decode_token) for entry in reply.logprobs]
    return Choice(
        index=index,
        text=reply.text,
        reasoning=reply.reasoning,
        tool_calls=reply.tool_calls,
        token_ids=reply.tokens,
        logprobs=logprobs,
        finish_reason=reply.finish_reason or "error",
        error=error,
        speculation=reply.speculation,
    )
