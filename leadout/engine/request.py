"""What goes into the engine and what comes out. These cross between processes, so they need no torch."""

import hashlib
import secrets
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from leadout.engine.sampling_params import SamplingParams
from leadout.errors import ContextLengthError, InvalidRequestError
from leadout.policy.admission import Decision
from leadout.policy.fairness import SchedulingParams

FinishReason = Literal["stop", "length", "error"]

MAX_LISTED_LOGPROBS = 1 << 21  # tokens and alternatives, over all choices
NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_NO_LIMIT = 1 << 40
_MIN_TEMPERATURE = 1e-5  # below this a temperature means greedy, and dividing by it could overflow
_MIN_TOP_P = 1e-30  # keeps only the likeliest token, and is still above 0 as a float32


class Sampling(NamedTuple):
    """The sampling options of a request. With the logits and a position, they decide the token."""

    temperature: float
    top_k: int
    top_p: float
    seed: int


GREEDY = Sampling(0.0, 0, 1.0, 0)


class LogitsOptions(NamedTuple):
    """The options of the logits processors, which run before a token is sampled."""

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
    """A tokenized and validated request for one choice, with its defaults and its seed filled in."""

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
    scheduling: SchedulingParams = field(default_factory=SchedulingParams)
    may_learn: bool = False  # whether a drafter may be trained on its prompt and reply

    @classmethod
    def for_drafter(
        cls, request_id: str, sampling: Sampling, cache_salt: str, logits_options: LogitsOptions | None
    ) -> "Request":
        """A target's request as a Drafter actor keeps it. Its tokens come later, and it has no limit."""
        return cls(
            [], _NO_LIMIT, sampling, cache_salt=cache_salt, id=request_id, logits_options=logits_options
        )

    def with_decision(self, decision: Decision) -> "Request":
        """Return a copy of this request that carries the policy's decision on whether it speculates."""
        return replace(self, decision=decision)

    def choices(self, n: int) -> list["Request"]:
        """The requests for `n` choices: this one, then others whose seeds are derived from its seed.

        The seeds are hashed, not counted, so that the choices of seed 1 do not repeat those of seed 0.
        """
        requests = [self]
        for index in range(1, n):
            digest = hashlib.sha256(f"{self.sampling.seed} {index}".encode()).digest()
            sampling = self.sampling._replace(seed=int.from_bytes(digest[:8], signed=True))
            requests.append(replace(self, sampling=sampling, id=uuid.uuid4().hex))
        return requests


class TokenLogprobs(NamedTuple):
    """A token's log probability and its top alternatives, from the raw logits."""

    token: int
    logprob: float
    rank: int  # the likeliest has 1
    top: Sequence[tuple[int, float]]  # the likeliest tokens in its place, best first, with their logprobs


class StepTiming(NamedTuple):
    """The times and preemptions behind one engine output, for the metrics."""

    drafting_s: float = 0.0
    verifying_s: float = 0.0
    queued_s: float = 0.0  # before the request's first pass
    preemptions: int = 0  # since its last step
    since_last_output_s: float | None = None  # None for a request's first output from this engine


class EngineOutput(NamedTuple):
    """What one step gave one request: the accepted draft tokens, then the target's own token.

    It has no tokens only if it ends the reply: with `max_tokens` 0, or with an error.
    """

    tokens: list[int]
    drafted: int
    copied: bool  # the draft tokens came from the context or the grammar, in place of the drafter
    finish_reason: FinishReason | None
    reused: int  # prompt tokens that came from the prefix cache
    timing: StepTiming = StepTiming()
    logprobs: Sequence[TokenLogprobs] = ()  # of `tokens`
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # in the first output, for each prompt token but the first
    error: str | None = None
    predicted: bool = False  # the draft tokens were copied from the request's `prediction`


@dataclass(frozen=True)
class Limits:
    """What a loaded model accepts, and the defaults of its generation config."""

    vocabulary: int
    context: int
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the options that a request leaves unset

    def build_request(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        param: str = "prompt",
        bad_words: tuple[tuple[int, ...], ...] = (),
    ) -> Request:
        """Check a prompt and its options against the model, and build the engine's request.

        `param` is the sender's name for the prompt, and `bad_words` is `params.bad_words` as tokens.
        A reply that reaches the end of the context ends there, as one that reaches `max_tokens` does.
        """
        self._check(prompt, params, param)
        sampling = self._sampling(params)
        end_tokens = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            end_tokens |= self.end_tokens
        logits_options = LogitsOptions(
            prompt_length=len(prompt),
            bias=dict(params.logit_bias or {}),
            repetition=self._option(params, "repetition_penalty"),
            frequency=params.frequency_penalty,
            presence=params.presence_penalty,
            min_p=self._option(params, "min_p") if sampling.temperature else 0.0,
            min_tokens=params.min_tokens,
            end_tokens=end_tokens | self.end_tokens,
            bad_words=bad_words,
        )
        no_processing = LogitsOptions(len(prompt), {}, 1, 0, 0, 0, 0, logits_options.end_tokens)
        max_tokens = params.max_tokens
        if max_tokens is None:
            max_tokens = self.defaults.get("max_tokens", self.context)
        return Request(
            prompt=list(prompt),
            max_tokens=min(max_tokens, self.context - len(prompt)),
            sampling=sampling,
            end_tokens=end_tokens,
            cache_salt=params.cache_salt or "",
            logits_options=None if logits_options == no_processing else logits_options,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )

    def check_tokens(self, tokens: Iterable[int], param: str) -> None:
        """Raise InvalidRequestError, naming `param`, unless every token is in the vocabulary."""
        if not all(isinstance(token, int) and 0 <= token < self.vocabulary for token in tokens):
            message = f"The token ids in {param} must be integers from 0 to {self.vocabulary - 1}."
            raise InvalidRequestError(message, param)

    def _option(self, params: SamplingParams, name: str) -> Any:
        """The request's value of an option, or else the generation config's, or else the neutral one."""
        value = getattr(params, name)
        if value is None:
            return self.defaults.get(name, NEUTRAL[name])
        return value

    def _sampling(self, params: SamplingParams) -> Sampling:
        temperature = min(self._option(params, "temperature"), 1 / _MIN_TEMPERATURE)
        if temperature < _MIN_TEMPERATURE:
            temperature = 0.0
        seed = params.seed
        if seed is None or seed == -1:
            seed = secrets.randbits(63)
        return Sampling(
            temperature=temperature,
            top_k=max(self._option(params, "top_k"), 0),
            top_p=max(self._option(params, "top_p"), _MIN_TOP_P),
            seed=seed,
        )

    def _check(self, prompt: Sequence[int], params: SamplingParams, param: str) -> None:
        if not prompt:
            raise InvalidRequestError("The prompt is empty.", param)
        if len(prompt) >= self.context:
            raise ContextLengthError(
                f"The prompt has {len(prompt)} tokens, but this model's maximum context length is "
                f"{self.context} tokens, reply included.",
                param,
            )
        self.check_tokens(prompt, param)
        self.check_tokens(params.logit_bias or (), "logit_bias")
        self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        if params.prompt_logprobs is None:
            return
        if params.n * len(prompt) * (1 + params.prompt_logprobs) > MAX_LISTED_LOGPROBS:
            raise InvalidRequestError(
                f"prompt_logprobs would list more than {MAX_LISTED_LOGPROBS} tokens. Ask for fewer "
                "alternatives or choices.",
                "prompt_logprobs",
            )
