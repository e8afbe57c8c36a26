"""What `LLM` returns, in the shapes that vLLM's users know."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from leadout.engine.reply import Reply, SpeculationReport
from leadout.engine.request import FinishReason, TokenLogprobs
from leadout.text.parser import ToolCall


class Logprob(NamedTuple):
    logprob: float
    rank: int
    decoded_token: str


Logprobs = dict[int, Logprob]  # by token id: the token at one place, then its alternatives


@dataclass(frozen=True)
class Choice:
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
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # the first token has none
    cached_tokens: int


def complete(replies: Sequence[Reply], errors: dict[str, str], spell: Callable[[int], str]) -> Completion:
    def listed(score: TokenLogprobs) -> Logprobs:
        ranked = ((token, logprob, rank) for rank, (token, logprob) in enumerate(score.top, 1))
        return {token: Logprob(logprob, rank, spell(token)) for token, logprob, rank in (score[:3], *ranked)}

    choices = [
        Choice(
            index=index,
            text=reply.text,
            reasoning=reply.reasoning,
            tool_calls=reply.tool_calls,
            token_ids=reply.tokens,
            logprobs=None if reply.request.logprobs is None else [*map(listed, reply.logprobs)],
            finish_reason=reply.finish_reason or "error",
            error=errors.get(reply.request.id),
            speculation=reply.speculation,
        )
        for index, reply in enumerate(replies)
    ]
    first, scored = replies[0], replies[0].request.prompt_logprobs is not None
    return Completion(
        **vars(choices[0]),
        outputs=choices,
        prompt_token_ids=first.request.prompt,
        prompt_logprobs=[None, *map(listed, first.prompt_logprobs)] if scored else None,
        cached_tokens=first.reused,
    )
