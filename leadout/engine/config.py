"""The engine's settings, under vLLM's names. They are `args` in a config, and `LLM`'s arguments."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Literal, get_args

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.models.drafters.detection import (
    METHODS_WITH_TRAINED_BLOCK_SIZE,
    Method,
    detect_method,
    read_raw_config,
    trained_block_size,
)
from leadout.policy.admission import Policy, PolicyName, Row
from leadout.text.formats import ReasoningParser, ToolCallParser

logger = logging.getLogger(__name__)

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
ActivationDtype = Literal["auto", "bfloat16", "float32"]
CacheDtype = Literal["auto", "fp8"]
LoadFormat = Literal["auto", "dummy"]
Quantization = Literal["int8", "int4"]
DraftQuantization = Literal["auto", "none", "int8", "int4"]
Placement = Literal["auto", "dedicated", "shared", "inline"]

LARGEST_BLOCK = 64
QUANTIZATION_BITS = {"int8": 8, "int4": 4}
DUMMY_WEIGHTS_WARNING = "load_format is dummy: the weights are random, so every reply is noise."

# A smaller draft model is read from the CPU's cache, and would gain nothing by quantization.
_MIN_AUTO_QUANTIZED_BYTES = 32_000_000
_ALWAYS_INLINE_METHODS = ("mtp", "medusa", "ngram")
_LEARNING_METHODS = ("eagle3", "medusa", "draft_model")  # beside dflash, which needs no model to start from
_GROWN_BLOCK_SIZE = 7
_NGRAM_ALIASES = ("ngram", "[ngram]", "ngram_gpu")
# Each row comes to six tokens in a pass, which a CPU verifies for the price of one.
_DEFAULT_TABLE = (Row(1, 5), Row(2, 2), Row(3, 1))


@dataclass(frozen=True)
class LearnSettings:
    """The keys of `speculative_config.learn`. Creating one raises a StartupError for an invalid value."""

    path: str
    max_examples_gb: float = 4.0
    retention_hours: float = 168.0
    placement: Literal["auto", "shared", "dedicated"] = "auto"  # of the Trainer

    def __post_init__(self) -> None:
        _require(
            self.path.startswith(("/", "~/")) and "\0" not in self.path,
            "speculative_config.learn.path must be absolute, as each replica has its own working folder.",
        )
        for key in "max_examples_gb", "retention_hours":
            _require(getattr(self, key) > 0, f"speculative_config.learn.{key} must be above 0.")


@dataclass(frozen=True)
class SpeculativeSettings:
    """The keys of `speculative_config`. Creating one raises a StartupError for an invalid value."""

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
    learn: LearnSettings | None = None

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
        self.table()  # checks the rows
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
            self.method not in _ALWAYS_INLINE_METHODS or self.placement in ("auto", "inline"),
            f"speculative_config.placement: {self.method} runs inline.",
        )
        if self.learn:
            self._check_learning()
        elif self.method == "ngram":
            _require(self.model is None, "speculative_config.model has no use with method ngram.")
        elif self.method != "mtp":  # an MTP head may be in the target's own files
            _require(bool(self.model), f"speculative_config.model is needed with method {self.method}.")

    def _check_learning(self) -> None:
        _require(
            self.method == "dflash" or (bool(self.model) and self.method in _LEARNING_METHODS),
            f"speculative_config.learn needs method dflash, or a model for {', '.join(_LEARNING_METHODS)}.",
        )
        _require(
            self.num_speculative_tokens > 0 and self.draft_tensor_parallel_size == 1,
            "speculative_config.learn needs num_speculative_tokens above 0, and a drafter with one rank.",
        )

    @property
    def lookup_lengths(self) -> range:
        """The n-gram lengths to look up. As in vLLM, each bound defaults to the other, or else to 5."""
        if self.method != "ngram" and not (self.prompt_lookup_min or self.prompt_lookup_max):
            return range(2, 9)  # for copy_first, which learns what a short match is worth
        shortest = self.prompt_lookup_min or self.prompt_lookup_max or 5
        longest = self.prompt_lookup_max or shortest
        return range(shortest, longest + 1)

    def table(self) -> list[Row]:
        """Convert `num_speculative_tokens_per_batch_size` to the rows of the `table` policy.

        As in vLLM, its rows are (first batch size, last batch size, draft tokens). A gap between two rows
        belongs to the earlier one.
        """
        message = (
            "speculative_config.num_speculative_tokens_per_batch_size needs rows of [first batch size, "
            "last batch size, draft tokens] that start at 1 and do not overlap."
        )
        given = sorted(self.num_speculative_tokens_per_batch_size or [])
        _require(all(len(row) == 3 for row in given), message)
        _require(not given or given[0][0] == 1, message)
        rows = []
        for index, (first, last, block_size) in enumerate(given):
            is_last_row = index == len(given) - 1
            up_to = last if is_last_row else given[index + 1][0] - 1
            _require(first <= last <= up_to and block_size >= 0, message)
            rows.append(Row(up_to, block_size))
        return rows

    def quantization_bits(self, weight_bytes: int) -> int:
        """The bits to quantize a drafter of this size to on a CPU, or 0 to leave it as it is."""
        if self.quantization != "auto":
            return QUANTIZATION_BITS.get(self.quantization, 0)
        # It is safe as a default, because no drafter can change a reply.
        if self.method == "draft_model" and weight_bytes > _MIN_AUTO_QUANTIZED_BYTES:
            return 8
        return 0

    @property
    def in_own_actor(self) -> bool:
        """Whether the drafter runs in a Drafter actor, and not inline in the Target's process."""
        if self.num_speculative_tokens == 0:
            return False
        if self.placement == "auto":
            # A drafter that takes hidden states goes inline, where it shares the target's embedding and head.
            return self.method == "draft_model"
        return self.placement in ("dedicated", "shared")


@dataclass(frozen=True)
class EngineSettings:
    """The engine's arguments as the user gave them. An invalid value raises a StartupError."""

    model: str
    revision: str | None = None
    served_model_name: str | list[str] | None = None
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
    allow_control_tokens: bool = False
    speculative_config: SpeculativeSettings | None = None
    quantization: Quantization | None = None
    load_format: LoadFormat = "auto"
    tile_config: str | None = None
    base_model: str | None = None
    cpu_activation_dtype: ActivationDtype = "auto"

    def __post_init__(self) -> None:
        _require(bool(self.model), "model must be a hub name, a folder or a GGUF file.")
        _require_choice("dtype", self.dtype, Dtype)
        _require_choice("cpu_activation_dtype", self.cpu_activation_dtype, ActivationDtype)
        _require_choice("load_format", self.load_format, LoadFormat)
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
        _require(
            not (self.learn and self.has_dummy_weights),
            "speculative_config.learn has nothing to learn from with load_format: dummy.",
        )

    @property
    def model_names(self) -> list[str]:
        """Every name under which the API serves the model."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else list(names)

    @property
    def model_name(self) -> str:
        """The name that responses and metrics carry, which is the first."""
        return self.model_names[0]

    @property
    def has_dummy_weights(self) -> bool:
        """Whether the target and its drafter get random weights, and no weight file is fetched or read."""
        return self.load_format == "dummy"

    @property
    def token_budget(self) -> int:
        """`max_num_batched_tokens`, or its default for a CPU."""
        return self.max_num_batched_tokens or max(128, 2 * self.max_num_seqs)

    def for_device(self, device_type: str) -> "EngineSettings":
        """These settings with the defaults for "cpu" or "cuda" filled in."""
        if device_type == "cpu" or self.max_num_batched_tokens:
            return self
        # A GPU prefills far more tokens in the pause that a CPU's default allows.
        return replace(self, max_num_batched_tokens=max(1024, self.token_budget))

    @property
    def largest_block(self) -> int:
        """The most draft tokens that a sequence gets in one step. It is 0 without speculation."""
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0

    def policy(self, name: PolicyName | None = None, table: Sequence[Row] = ()) -> Policy:
        """Build the admission policy `name`. The default is `table` if there is a table, and else `auto`."""
        speculative = self.speculative_config
        if not table and speculative:
            table = speculative.table()
        if not name:
            name = "table" if table else "auto"
        _require_choice("policy", name, PolicyName)
        if table and name != "table":
            logger.warning("The table of block sizes is not used, because the policy is %s.", name)
        smallest_block = speculative.min_block_size if speculative else 1
        return Policy(name, self.largest_block, table or _DEFAULT_TABLE, smallest_block)

    @property
    def learn(self) -> LearnSettings | None:
        """The settings of learning, if the drafter learns while it serves."""
        return self.speculative_config.learn if self.speculative_config else None

    @property
    def has_drafter_actor(self) -> bool:
        """Whether a server with these settings has a Drafter deployment."""
        return self.speculative_config is not None and self.speculative_config.in_own_actor


def without_method_aliases(speculative_config: Mapping[str, Any]) -> dict[str, Any]:
    """Replace vLLM's other spellings of `mtp` and `ngram` in a `speculative_config` that is not validated."""
    keys = dict(speculative_config)
    method = keys.get("method")
    if isinstance(method, str) and method.endswith("_mtp"):
        keys["method"] = "mtp"
    elif method in _NGRAM_ALIASES:
        keys["method"] = "ngram"
    if keys.get("model") in _NGRAM_ALIASES and keys.get("method") in (None, "ngram"):
        keys["method"] = "ngram"
        del keys["model"]
    return keys


def with_checkpoint_defaults(speculative_config: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the method and the block size that a `speculative_config` leaves to the drafter's checkpoint.

    The values have not been validated yet, and may be of any type.
    """
    keys = {
        key: fspath(value) if isinstance(value, PathLike) else value
        for key, value in without_method_aliases(speculative_config).items()
    }
    model = keys.get("model")
    if keys.get("learn") and not model:
        return {"method": "dflash", "num_speculative_tokens": _GROWN_BLOCK_SIZE} | keys
    method = keys.get("method")
    needs_block_size = method in METHODS_WITH_TRAINED_BLOCK_SIZE and "num_speculative_tokens" not in keys
    if not model or not isinstance(model, str) or (method is not None and not needs_block_size):
        return keys

    revision = str(keys["revision"]) if keys.get("revision") else None
    try:
        raw_config = read_raw_config(Source.resolve(model, revision))
    except StartupError:
        # The checkpoint may exist only on the cluster. If not, start-up says what is wrong with it.
        keys["method"] = method or SpeculativeSettings.method
        return keys
    keys["method"] = method or detect_method(model, raw_config)
    block_size = trained_block_size(keys["method"], raw_config)
    if block_size:
        keys.setdefault("num_speculative_tokens", min(block_size, LARGEST_BLOCK))
    return keys


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise StartupError(message)


def _require_choice(key: str, value: str, literal_type: Any) -> None:
    """Require `value` to be one of the strings of a `Literal` type."""
    choices = get_args(literal_type)
    _require(value in choices, f"{key} must be one of {', '.join(choices)}, not {value!r}.")


def _require_positive(settings: object, *keys: str) -> None:
    """Require each of these attributes of `settings` to be positive or None."""
    for key in keys:
        value = getattr(settings, key)
        _require(value is None or value > 0, f"{key} must be at least 1, not {value}.")
