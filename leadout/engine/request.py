"""What goes into the engine and what comes out. These cross between processes, so they need no torch."""

import math
import secrets
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from leadout.errors import InvalidRequestError
from leadout.policy.admission import Decision

FinishReason = Literal["stop", "length"]

MOST_STOPS, LONGEST_STOP = 64, 1024
_COLDEST = 1e-5  # below this a temperature means greedy, and dividing by it could overflow


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate one reply.

    `max_tokens=None` runs to the end of the context. `top_k` of 0 or -1 keeps every token, and `seed`
    of -1 is a random one. Requests share cached prefixes only if their `cache_salt` is the same.
    `block_size` overrides the policy.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "temperature": (
                isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf,
                "0 or more",
            ),
            "top_k": (_whole(self.top_k, -1), "a whole number, -1 or more"),
            "top_p": (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (self.seed is None or _whole(self.seed, -(2**63)), "a signed 64-bit integer"),
            "max_tokens": (
                self.max_tokens is None or _whole(self.max_tokens, 1),
                "a whole number, 1 or more",
            ),
            "block_size": (
                self.block_size is None or _whole(self.block_size, 0),
                "a whole number, 0 or more",
            ),
            "stop": (_fit(self.stops), f"at most {MOST_STOPS} strings of 1 to {LONGEST_STOP} characters"),
        }
        for param, (holds, requirement) in rules.items():
            if not holds:
                raise InvalidRequestError(f"{param} must be {requirement}.", param)

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Sampling(NamedTuple):
    """All that decides a token, beside the logits and its position."""

    temperature: float
    top_k: int
    top_p: float
    seed: int


@dataclass(frozen=True)
class Request:
    """A request that is known to be valid, with nothing left to chance."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    end_tokens: frozenset[int] = frozenset()
    cache_salt: str = ""
    decision: Decision = field(default_factory=lambda: Decision(0, "not yet admitted"))
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    resumed: Sequence[int] = ()  # the reply so far, from a replica that has since failed

    def decided(self, decision: Decision) -> "Request":
        return replace(self, decision=decision)


class Effort(NamedTuple):
    """What lay behind a step, for the metrics."""

    drafting_s: float = 0.0
    verifying_s: float = 0.0
    queued_s: float = 0.0  # before the request's first pass
    preemptions: int = 0  # since its last step


class Step(NamedTuple):
    """What one target pass gave one request: the guesses that it accepted, then a token of its own."""

    tokens: list[int]
    drafted: int
    copied: bool  # the guesses came from the context, in place of the draft model
    finish_reason: FinishReason | None
    reused: int  # prompt tokens that came from the prefix cache
    effort: Effort = Effort()


@dataclass(frozen=True)
class Limits:
    """What a loaded model accepts."""

    vocabulary: int
    context: int
    end_tokens: frozenset[int]

    def admit(self, prompt: Sequence[int], params: SamplingParams, param: str = "prompt") -> Request:
        """A reply that reaches the end of the context ends there, as one that reaches `max_tokens` does."""
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param)
        if len(prompt) >= self.context:
            raise InvalidRequestError(
                f"The prompt has {len(prompt)} tokens, but this model's maximum context length is "
                f"{self.context} tokens, reply included.",
                param,
            )
        if not all(isinstance(token, int) and 0 <= token < self.vocabulary for token in prompt):
            raise InvalidRequestError(f"Token ids must be integers from 0 to {self.vocabulary - 1}.", param)
        sampling = Sampling(
            temperature=min(params.temperature, 1 / _COLDEST) if params.temperature >= _COLDEST else 0.0,
            top_k=max(params.top_k, 0),
            top_p=max(params.top_p, 1e-30),  # must stay above 0 as a float32
            seed=secrets.randbits(63) if params.seed is None or params.seed == -1 else params.seed,
        )
        return Request(
            prompt=list(prompt),
            max_tokens=min(params.max_tokens or self.context, self.context - len(prompt)),
            sampling=sampling,
            end_tokens=frozenset() if params.ignore_eos else self.end_tokens,
            cache_salt=params.cache_salt or "",
        )


def _whole(value: object, least: int) -> bool:
    return isinstance(value, int) and least <= value < 2**63


def _fit(stops: object) -> bool:
    if not isinstance(stops, Sequence) or len(stops) > MOST_STOPS:
        return False
    return all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops)
