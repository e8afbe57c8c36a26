"""The options of a request, as its sender gives them. They have vLLM's names and meanings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from leadout.errors import InvalidRequestError
from leadout.structured_output.params import StructuredOutputsParams

MAX_CHOICES = 128
MAX_LOGPROBS = 20  # alternatives listed beside a token
_MAX_LISTED_TOKENS = 4096
_MAX_STOP_STRINGS = 64
_MAX_BAD_WORDS = 128
_MAX_STRING_LENGTH = 1024  # of a stop string or a bad word
_INT64_MIN = -(2**63)
_INT64_MAX = 2**63 - 1
_LARGEST_NUMBER = 1e300


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to answer one prompt. Where the model's generation config sets an option, None takes its value.

    `max_tokens=None` otherwise runs to the end of the context. `top_k` of 0 or -1 keeps every token, and
    `seed` of -1 is a random one. `logprobs` and `prompt_logprobs` count the alternatives to list beside each
    token. Requests share cached prefixes only if their `cache_salt` is the same. `block_size` overrides the
    policy. `prediction` is text that the reply is expected to repeat: it changes the speed, never the reply.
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
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    block_size: int | None = None
    prediction: str | None = None

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_logits_processors()
        self._check_stopping()
        self._check_integer("n", 1, MAX_CHOICES)
        self._check_integer("logprobs", 0, MAX_LOGPROBS)
        self._check_integer("prompt_logprobs", 0, MAX_LOGPROBS)
        self._check_integer("block_size", 0)
        self._check_integer("truncate_prompt_tokens", -1)
        if self.truncate_prompt_tokens == 0:
            _refuse("truncate_prompt_tokens", "1 or more, or -1 for as many as fit")
        self._check_type("skip_special_tokens", bool, "true or false")
        self._check_type("cache_salt", str, "a string")
        self._check_type("prediction", str, "a string")

    @property
    def stops(self) -> Sequence[str]:
        """The stop strings as a list, however `stop` was given."""
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    def _check_sampling(self) -> None:
        self._check_number("temperature", 0, _LARGEST_NUMBER)
        self._check_integer("top_k", -1)
        self._check_number("top_p", 0, 1)
        self._check_number("min_p", 0, 1)
        self._check_integer("seed", _INT64_MIN)

    def _check_logits_processors(self) -> None:
        self._check_number("presence_penalty", -2, 2)
        self._check_number("frequency_penalty", -2, 2)
        self._check_number("repetition_penalty", 0, _LARGEST_NUMBER)
        if self.repetition_penalty == 0:
            _refuse("repetition_penalty", "above 0")
        if self.logit_bias is not None and not _is_logit_bias(self.logit_bias):
            _refuse(
                "logit_bias", f"a map from at most {_MAX_LISTED_TOKENS} token ids to numbers from -100 to 100"
            )
        if self.bad_words is not None:
            _check_strings("bad_words", self.bad_words, _MAX_BAD_WORDS)
        self._check_type("structured_outputs", StructuredOutputsParams, "a StructuredOutputsParams")

    def _check_stopping(self) -> None:
        if self.max_tokens is not None:
            self._check_integer("max_tokens", 0)
        self._check_integer("min_tokens", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _refuse("min_tokens", "at most max_tokens")
        if isinstance(self.stop, str):
            _check_strings("stop", [self.stop], _MAX_STOP_STRINGS)
        elif self.stop is not None:
            _check_strings("stop", self.stop, _MAX_STOP_STRINGS)
        if self.stop_token_ids is not None and not _is_token_list(self.stop_token_ids):
            _refuse("stop_token_ids", f"a list of at most {_MAX_LISTED_TOKENS} token ids")
        self._check_type("include_stop_str_in_output", bool, "true or false")
        self._check_type("ignore_eos", bool, "true or false")

    def _is_unset(self, name: str) -> bool:
        """Whether an option is None, and is allowed to be."""
        return getattr(self, name) is None and getattr(SamplingParams, name) is None

    def _check_integer(self, name: str, low: int, high: int = _INT64_MAX) -> None:
        if not self._is_unset(name) and not _is_integer(getattr(self, name), low, high):
            _refuse(name, f"an integer from {low} to {high}")

    def _check_number(self, name: str, low: float, high: float) -> None:
        if not self._is_unset(name) and not _is_number(getattr(self, name), low, high):
            _refuse(name, f"a number from {low} to {high}")

    def _check_type(self, name: str, expected: type, requirement: str) -> None:
        if not self._is_unset(name) and not isinstance(getattr(self, name), expected):
            _refuse(name, requirement)


def _refuse(name: str, requirement: str) -> NoReturn:
    raise InvalidRequestError(f"{name} must be {requirement}.", name)


def _is_integer(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and low <= value <= high


def _is_number(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low <= value <= high


def _is_token_list(tokens: object) -> bool:
    if not isinstance(tokens, Sequence) or len(tokens) > _MAX_LISTED_TOKENS:
        return False
    return all(_is_integer(token, 0, _INT64_MAX) for token in tokens)


def _is_logit_bias(logit_bias: object) -> bool:
    if not isinstance(logit_bias, Mapping) or not _is_token_list(list(logit_bias)):
        return False
    return all(_is_number(bias, -100, 100) for bias in logit_bias.values())


def _check_strings(name: str, strings: object, max_count: int) -> None:
    requirement = f"a list of at most {max_count} strings of 1 to {_MAX_STRING_LENGTH} characters"
    if isinstance(strings, str) or not isinstance(strings, Sequence) or len(strings) > max_count:
        _refuse(name, requirement)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= _MAX_STRING_LENGTH:
            _refuse(name, requirement)
