"""The options of a request, as its sender gives them. They have vLLM's names and meanings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.structured_output.params import StructuredOutputsParams

MOST_CHOICES, MOST_ALTERNATIVES, MOST_LISTED_TOKENS = 128, 20, 4096
MOST_STOPS, LONGEST_STOP = 64, 1024


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to answer one prompt. Where the model's generation config sets an option, None takes its value.

    `max_tokens=None` otherwise runs to the end of the context. `top_k` of 0 or -1 keeps every token, and
    `seed` of -1 is a random one. `logprobs` and `prompt_logprobs` count the alternatives to list beside each
    token. Requests share cached prefixes only if their `cache_salt` is the same. `block_size` overrides the
    policy.
    """

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        for param, (holds, requirement) in _RULES.items():
            value, optional = getattr(self, param), getattr(SamplingParams, param) is None
            if not (holds(value) or (optional and value is None)):
                raise InvalidRequestError(f"{param} must be {requirement}.", param)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError("min_tokens must be at most max_tokens.", "min_tokens")

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def _whole(value: object, least: int, most: int = 2**63 - 1) -> bool:
    return isinstance(value, int) and least <= value <= most


def _number(value: object, least: float, most: float = 1e300) -> bool:
    return isinstance(value, int | float) and least <= value <= most


def _stops(stops: object) -> bool:
    stops = [stops] if isinstance(stops, str) else stops
    if not isinstance(stops, Sequence) or len(stops) > MOST_STOPS:
        return False
    return all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops)


def _tokens(tokens: Any, kind: Any = Sequence) -> bool:
    few = isinstance(tokens, kind) and len(tokens) <= MOST_LISTED_TOKENS
    return few and all(_whole(token, 0) for token in tokens)


_ABOVE_0 = math.ulp(0)
_COUNT = lambda value: _whole(value, 0), "a whole number, 0 or more"
_PENALTY = lambda value: _number(value, -2, 2), "from -2 to 2"
_FLAG = lambda value: isinstance(value, bool), "true or false"
_ALTERNATIVES = lambda value: _whole(value, 0, MOST_ALTERNATIVES), f"from 0 to {MOST_ALTERNATIVES}"
_RULES = {
    "n": (lambda value: _whole(value, 1, MOST_CHOICES), f"a whole number from 1 to {MOST_CHOICES}"),
    "temperature": (lambda value: _number(value, 0), "0 or more"),
    "top_k": (lambda value: _whole(value, -1), "a whole number, -1 or more"),
    "top_p": (lambda value: _number(value, _ABOVE_0, 1), "above 0 and at most 1"),
    "min_p": (lambda value: _number(value, 0, 1), "from 0 to 1"),
    "seed": (lambda value: _whole(value, -(2**63)), "a signed 64-bit integer"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": (lambda value: _number(value, _ABOVE_0), "above 0"),
    "logit_bias": (
        lambda value: _tokens(value, Mapping) and all(_number(bias, -100, 100) for bias in value.values()),
        f"a map from at most {MOST_LISTED_TOKENS} token ids to numbers from -100 to 100",
    ),
    "structured_outputs": (
        lambda value: isinstance(value, StructuredOutputsParams),
        "a StructuredOutputsParams",
    ),
    "max_tokens": (lambda value: value is None or _whole(value, 0), _COUNT[1]),
    "min_tokens": _COUNT,
    "stop": (_stops, f"at most {MOST_STOPS} strings of 1 to {LONGEST_STOP} characters"),
    "stop_token_ids": (_tokens, f"a list of at most {MOST_LISTED_TOKENS} token ids"),
    "ignore_eos": _FLAG,
    "skip_special_tokens": _FLAG,
    "logprobs": _ALTERNATIVES,
    "prompt_logprobs": _ALTERNATIVES,
    "cache_salt": (lambda value: isinstance(value, str), "a string"),
    "block_size": _COUNT,
}
