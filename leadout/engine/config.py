"""The engine's settings, under vLLM's names. They are `args` in a config, and `LLM`'s arguments."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Literal, get_args

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.models.drafters.detection import (
    BLOCK_SIZE_KEYS,
    Method,
    Raw,
    method_of,
    read_raw,
    trained_block_size,
)
from leadout.policy.admission import Policy, PolicyName, Row
from leadout.text.formats import ReasoningParser, ToolCallParser

logger = logging.getLogger(__name__)

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
CacheDtype = Literal["auto", "fp8"]
Quantization = Literal["int8", "int4"]
DraftQuantization = Literal["auto", "none", "int8", "int4"]
Placement = Literal["auto", "dedicated", "shared", "inline"]

LARGEST_BLOCK = 64
BITS: dict[str | None, int] = {"int8": 8, "int4": 4}
_SMALLEST_ROUNDED_BYTES = 32_000_000  # a smaller drafter is read from the CPU's cache, and would gain nothing
_ALWAYS_INLINE = ("mtp", "medusa", "ngram")
_DEFAULT_TABLE = (Row(1, 5), Row(2, 2), Row(3, 1))  # six tokens, which a CPU verifies for the price of one


@dataclass(frozen=True)
class SpeculativeSettings:
    method: Method = "draft_model"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 8
    placement: Placement = "auto"
    draft_tensor_parallel_size: int = 1
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    min_block_size: int = 1
    copy_first: bool = True
    num_speculative_tokens_per_batch_size: list[tuple[int, int, int]] | None = None
    quantization: DraftQuantization = "auto"

    def __post_init__(self) -> None:
        _require_choice("speculative_config.method", self.method, Method)
        _require_choice("speculative_config.placement", self.placement, Placement)
        _require_choice("speculative_config.quantization", self.quantization, DraftQuantization)
        _require_positive(self, "prompt_lookup_min", "prompt_lookup_max", "min_block_size")
        _require_positive(self, "draft_tensor_parallel_size")
        _require(
            self.min_block_size <= max(self.num_speculative_tokens, 1),
            "speculative_config.min_block_size is above num_speculative_tokens.",
        )
        self.table()
        _require(
            0 <= self.num_speculative_tokens <= LARGEST_BLOCK,
            f"speculative_config.num_speculative_tokens must be from 0 to {LARGEST_BLOCK}.",
        )
        _require(
            self.draft_tensor_parallel_size == 1
            or (self.method == "draft_model" and self.placement != "inline"),
            "speculative_config.draft_tensor_parallel_size above 1 needs a draft_model that is not inline.",
        )
        _require(
            bool(self.lookup_lengths), "speculative_config.prompt_lookup_min is above prompt_lookup_max."
        )
        _require(
            self.method not in _ALWAYS_INLINE or self.placement in ("auto", "inline"),
            f"speculative_config.placement: {self.method} runs inline.",
        )
        if self.method == "ngram":
            _require(self.model is None, "speculative_config.model has no use with method ngram.")
        elif self.method != "mtp":  # which may be part of the target
            _require(bool(self.model), f"speculative_config.model is needed with method {self.method}.")

    @property
    def lookup_lengths(self) -> range:
        """The n-gram lengths to match. As in vLLM, each bound defaults to the other, and `ngram`'s to 5."""
        if self.method != "ngram" and not (self.prompt_lookup_min or self.prompt_lookup_max):
            return range(2, 9)  # for copy_first, which learns what a short match is worth
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or 5
        return range(shortest, (self.prompt_lookup_max or shortest) + 1)

    def table(self) -> list[Row]:
        """vLLM's rows of (first batch size, last batch size, guesses). A gap takes the row before it."""
        rows = sorted(self.num_speculative_tokens_per_batch_size or [])
        ends = [following[0] - 1 for following in rows[1:]] + [row[1] for row in rows[-1:]]
        _require(
            all(
                len(row) == 3 and 1 <= row[0] <= row[1] <= end and row[2] >= 0
                for row, end in zip(rows, ends, strict=True)
            )
            and (not rows or rows[0][0] == 1),
            "speculative_config.num_speculative_tokens_per_batch_size needs rows of [first batch size, "
            "last batch size, guesses] that start at 1 and do not overlap.",
        )
        return [Row(end, row[2]) for row, end in zip(rows, ends, strict=True)]

    def bits_for(self, weight_bytes: int) -> int:
        """Of the drafter's weights on a CPU, or 0 for as they are. No drafter can change a reply."""
        if self.quantization == "auto":
            return 8 if self.method == "draft_model" and weight_bytes > _SMALLEST_ROUNDED_BYTES else 0
        return BITS.get(self.quantization, 0)

    @property
    def in_own_actor(self) -> bool:
        """One that reads features is by default inline, where it shares the target's embedding and head."""
        usual = self.placement == "auto" and self.method == "draft_model"
        return (usual or self.placement in ("dedicated", "shared")) and self.num_speculative_tokens > 0


@dataclass(frozen=True)
class EngineSettings:
    model: str
    revision: str | None = None
    served_model_name: str | None = None
    dtype: Dtype = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    kv_cache_dtype: CacheDtype = "auto"
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    tensor_parallel_size: int = 1
    batch_invariant: bool = True
    enforce_eager: bool = False
    chat_template: str | None = None
    tool_call_parser: ToolCallParser | None = None
    reasoning_parser: ReasoningParser | None = None
    trust_remote_code: bool = False
    speculative_config: SpeculativeSettings | None = None
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        _require(bool(self.model), "model must be a hub name or a folder.")
        _require_choice("dtype", self.dtype, Dtype)
        if self.quantization is not None:
            _require_choice("quantization", self.quantization, Quantization)
        if self.tool_call_parser is not None:
            _require_choice("tool_call_parser", self.tool_call_parser, ToolCallParser)
        if self.reasoning_parser is not None:
            _require_choice("reasoning_parser", self.reasoning_parser, ReasoningParser)
        _require_positive(self, "max_model_len", "max_num_seqs", "max_num_batched_tokens")
        _require_choice("kv_cache_dtype", self.kv_cache_dtype, CacheDtype)
        _require_positive(self, "kv_cache_memory_bytes", "tensor_parallel_size")
        _require(
            0 < self.gpu_memory_utilization <= 1, "gpu_memory_utilization must be above 0 and at most 1."
        )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def token_budget(self) -> int:
        return self.max_num_batched_tokens or max(128, 2 * self.max_num_seqs)

    def for_device(self, kind: str) -> "EngineSettings":
        """A GPU reads far more of a prompt in the pause that a CPU's default allows."""
        if kind == "cpu" or self.max_num_batched_tokens:
            return self
        return replace(self, max_num_batched_tokens=max(1024, self.token_budget))

    def require_fit_for_gpu(self) -> None:
        speculative = self.speculative_config
        _require(
            self.quantization is None and not (speculative and speculative.quantization in BITS),
            "quantization runs only on a CPU. Set device: cpu, or leave it out and use an FP8 checkpoint.",
        )

    @property
    def largest_block(self) -> int:
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0

    def policy(self, name: PolicyName | None = None, table: Sequence[Row] = ()) -> Policy:
        """The named policy. With no name, `table` where there is one, and otherwise `auto`."""
        speculative = self.speculative_config
        table = table or (speculative.table() if speculative else ())
        name = name or ("table" if table else "auto")
        _require_choice("policy", name, PolicyName)
        if table and name != "table":
            logger.warning("The table of block sizes is not used, because the policy is %s.", name)
        smallest_block = speculative.min_block_size if speculative else 1
        return Policy(name, self.largest_block, table or _DEFAULT_TABLE, smallest_block)

    @property
    def has_drafter_actor(self) -> bool:
        return self.speculative_config is not None and self.speculative_config.in_own_actor


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise StartupError(otherwise)


def _require_choice(key: str, value: str, choices: Any) -> None:
    _require(
        value in get_args(choices), f"{key} must be one of {', '.join(get_args(choices))}, not {value!r}."
    )


def _require_positive(settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        _require(value is None or value > 0, f"{key} must be at least 1, not {value}.")


def with_checkpoint_defaults(speculative: Raw) -> dict[str, Any]:
    """A `speculative_config`, with the method and the block size that its checkpoint implies filled in."""
    given = {
        key: fspath(value) if isinstance(value, PathLike) else value for key, value in speculative.items()
    }
    model, revision, method = given.get("model"), given.get("revision"), given.get("method")
    # The method is unchecked as yet, and may not be hashable.
    open_ended = method in [*BLOCK_SIZE_KEYS] and "num_speculative_tokens" not in given
    if not (model and isinstance(model, str) and (method is None or open_ended)):
        return given
    try:
        raw = read_raw(Source.resolve(model, revision and str(revision)))
    except StartupError:  # it may be on the cluster alone. If not, start-up says what is wrong with it.
        return given | {"method": method or SpeculativeSettings.method}
    given["method"] = method = method or method_of(model, raw)
    if block_size := trained_block_size(method, raw):
        given.setdefault("num_speculative_tokens", min(block_size, LARGEST_BLOCK))
    return given
