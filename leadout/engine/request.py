"""What goes into the engine and what comes out. These cross between processes, so they need no torch."""

import hashlib
import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError
from leadout.policy.admission import Decision

FinishReason = Literal["stop", "length", "error"]

MOST_PROMPT_LOGPROBS = 1 << 21  # tokens and alternatives, over all choices
NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_COLDEST = 1e-5  # below this a temperature means greedy, and dividing by it could overflow


class Sampling(NamedTuple):
    """All that decides a token, beside the logits and its position."""

    temperature: float
    top_k: int
    top_p: float
    seed: int


GREEDY = Sampling(0.0, 0, 1.0, 0)


class LogitsOptions(NamedTuple):
    """How the logits are changed before a token is drawn from them."""

    prompt_length: int
    bias: Mapping[int, float]
    repetition: float
    frequency: float
    presence: float
    min_p: float
    min_tokens: int
    end_tokens: frozenset[int]  # which must wait for `min_tokens`
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences that the reply may not complete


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
    logits_options: LogitsOptions | None = None
    grammar: str | None = None  # in llguidance's format
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prediction: Sequence[int] = ()  # tokens that the sender expects the reply to repeat

    def decided(self, decision: Decision) -> "Request":
        return replace(self, decision=decision)

    def choices(self, n: int) -> list["Request"]:
        """This request, then others with seeds that follow from its own.

        They are hashed, not counted, so that the choices of seed 1 do not repeat those of seed 0.
        """
        digests = (hashlib.sha256(f"{self.sampling.seed} {index}".encode()).digest() for index in range(1, n))
        samplings = (self.sampling._replace(seed=int.from_bytes(each[:8], signed=True)) for each in digests)
        return [self, *(replace(self, sampling=each, id=uuid.uuid4().hex) for each in samplings)]


class TokenLogprobs(NamedTuple):
    """How likely the model found a token, before any option changed the odds."""

    token: int
    logprob: float
    rank: int  # the likeliest has 1
    top: Sequence[tuple[int, float]]  # the likeliest tokens in its place, best first, with their logprobs


class StepTiming(NamedTuple):
    """What lay behind a step, for the metrics."""

    drafting_s: float = 0.0
    verifying_s: float = 0.0
    queued_s: float = 0.0  # before the request's first pass
    preemptions: int = 0  # since its last step


class EngineOutput(NamedTuple):
    """What one target pass gave one request: the guesses that it accepted, then a token of its own.

    It has no tokens only if it ends the reply: with `max_tokens` 0, or with an error.
    """

    tokens: list[int]
    drafted: int
    copied: bool  # the guesses came from the context or the grammar, in place of the draft model
    finish_reason: FinishReason | None
    reused: int  # prompt tokens that came from the prefix cache
    timing: StepTiming = StepTiming()
    logprobs: Sequence[TokenLogprobs] = ()  # of `tokens`
    prompt_logprobs: Sequence[
        TokenLogprobs
    ] = ()  # in a reply's first step: of each prompt token but the first
    error: str | None = None
    predicted: bool = False  # the draft tokens were copied from the request's `prediction`


@dataclass(frozen=True)
class Limits:
    """What a loaded model accepts."""

    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the options that a request leaves unset

    def admit(self, prompt: Sequence[int], params: SamplingParams, param: str = "prompt") -> Request:
        """A reply that reaches the end of the context ends there, as one that reaches `max_tokens` does."""
        self._check(prompt, params, param)
        options = NEUTRAL | {"max_tokens": self.context, **self.defaults}
        options |= {name: value for name in options if (value := getattr(params, name)) is not None}
        temperature = min(options["temperature"], 1 / _COLDEST) if options["temperature"] >= _COLDEST else 0.0
        end_tokens = frozenset(params.stop_token_ids or ()).union(
            () if params.ignore_eos else self.end_tokens
        )
        logits_options = LogitsOptions(
            prompt_length=len(prompt),
            bias=dict(params.logit_bias or {}),
            repetition=options["repetition_penalty"],
            frequency=params.frequency_penalty,
            presence=params.presence_penalty,
            min_p=options["min_p"] if temperature else 0.0,
            min_tokens=params.min_tokens,
            end_tokens=end_tokens | self.end_tokens,
        )
        plain = LogitsOptions(len(prompt), {}, 1, 0, 0, 0, 0, logits_options.end_tokens)
        return Request(
            prompt=list(prompt),
            max_tokens=min(options["max_tokens"], self.context - len(prompt)),
            sampling=Sampling(
                temperature=temperature,
                top_k=max(options["top_k"], 0),
                top_p=max(options["top_p"], 1e-30),  # must stay above 0 as a float32
                seed=secrets.randbits(63) if params.seed is None or params.seed == -1 else params.seed,
            ),
            end_tokens=end_tokens,
            cache_salt=params.cache_salt or "",
            logits_options=None if logits_options == plain else logits_options,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        if not all(isinstance(token, int) and 0 <= token < self.vocabulary for token in tokens):
            message = f"The token ids in {param} must be integers from 0 to {self.vocabulary - 1}."
            raise InvalidRequestError(message, param)

    def _check(self, prompt: Sequence[int], params: SamplingParams, param: str) -> None:
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param)
        if len(prompt) >= self.context:
            raise InvalidRequestError(
                f"The prompt has {len(prompt)} tokens, but this model's maximum context length is "
                f"{self.context} tokens, reply included.",
                param,
            )
        self.check_tokens(prompt, param)
        self.check_tokens(params.logit_bias or (), "logit_bias")
        self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        listed = 0 if params.prompt_logprobs is None else 1 + params.prompt_logprobs
        if params.n * len(prompt) * listed > MOST_PROMPT_LOGPROBS:
            raise InvalidRequestError(
                f"prompt_logprobs would list more than {MOST_PROMPT_LOGPROBS} tokens. Ask for fewer "
                "alternatives or choices.",
                "prompt_logprobs",
            )
