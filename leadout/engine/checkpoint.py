"""A model before it is loaded: what it is, which tensors it needs, and how much memory it will take."""

import logging
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import CacheSpec
from leadout.errors import StartupError
from leadout.kernels.interface import Kernels
from leadout.loader.dummy_tensors import DummyTensors
from leadout.loader.hub import Source
from leadout.loader.inventory import WeightInventory
from leadout.loader.json_file import read_json
from leadout.loader.lora.adapter import LoraAdapter
from leadout.loader.quantization.base import FloatFormat
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weight_loader import WeightLoader
from leadout.loader.weights_mapper import WeightsMapper
from leadout.machine import return_freed_memory
from leadout.models.hf_config import read_config, with_overrides
from leadout.models.interface import Model
from leadout.models.layers.rope import get_max_model_len
from leadout.models.registry import ModelBuilder, resolve_architecture
from leadout.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_UNTIED_HEAD = (
    "The config of %s ties its LM head to its embedding, but the stored head differs, and is used. To have "
    "it counted in the memory plan, set tie_word_embeddings to false."
)


@dataclass(frozen=True)
class Checkpoint:
    """Everything needed to load one model, resolved from its config.json and the engine's settings.

    It is plain data, so that a replica can load the model without the seconds that importing transformers
    takes.
    """

    source: Source
    build: ModelBuilder
    config: SimpleNamespace
    dtype: torch.dtype  # of the weights that are not quantized
    quant_config: QuantConfig
    cache_dtype: torch.dtype
    max_model_len: int
    weights_mapper: WeightsMapper
    cache_spec: CacheSpec  # of the whole model, before any `quantized`
    rank_cache_spec: CacheSpec  # of its largest rank
    settings: EngineSettings
    ranks: int = 1  # its tensor-parallel size
    bits: int = 0  # what its weights are quantized to as they load, or 0
    quantized_only_on_cpu: bool = False  # a default, which does not apply on a GPU
    is_blank: bool = False  # see `blank`

    @classmethod
    def inspect(cls, source: Source, settings: EngineSettings, length_limit: int | None) -> "Checkpoint":
        """Resolve a model that can run on its own, from its config.json alone.

        Its `max_model_len` is the longest that it supports, or `length_limit` if that is less.
        """
        build, weights_mapper = resolve_architecture(source)
        config = read_config(source)
        try:
            checkpoint = cls.from_config(source, build, config, settings, length_limit, weights_mapper)
        except (AttributeError, LookupError) as error:  # its architecture and model_type may disagree
            raise StartupError(f"The config.json of {source.name} is invalid: {error!r}") from error
        if not checkpoint.cache_spec.shapes:
            raise StartupError(f"{source.name} keeps no keys or values of its own, so it cannot run alone.")
        checkpoint._check_adapter()
        return checkpoint

    @classmethod
    def from_config(
        cls,
        source: Source,
        build: ModelBuilder,
        config: SimpleNamespace,
        settings: EngineSettings,
        length_limit: int | None,
        weights_mapper: WeightsMapper = WeightsMapper(),  # noqa: B008
    ) -> "Checkpoint":
        """Resolve the model that `build` makes of `config`, and size it.

        Beside what `build` reads, the config needs `dtype` and `max_position_embeddings`.
        """
        quant_config = _read_quant_config(source, config)
        dtype = _resolve_dtype(settings, config, quant_config.is_quantized)
        cache_dtype = _resolve_cache_dtype(settings, dtype)
        max_model_len = get_max_model_len(config)
        if length_limit:
            max_model_len = min(max_model_len, length_limit)
        inventory = WeightInventory(dtype, quant_config, TensorParallelGroup())
        cache_spec = _measure(build, config, inventory, cache_dtype)
        return cls(
            source=source,
            build=build,
            config=config,
            dtype=dtype,
            quant_config=quant_config,
            cache_dtype=cache_dtype,
            max_model_len=max_model_len,
            weights_mapper=weights_mapper,
            cache_spec=cache_spec,
            rank_cache_spec=cache_spec,
            settings=settings,
        )

    def quantized(self, bits: int, only_on_cpu: bool = False) -> "Checkpoint":
        """A copy whose weights are quantized to `bits` as they load, unless they are stored quantized.

        `rank_cache_spec` reflects that only after `sharded`.
        """
        if self.quant_config.is_quantized:
            return self
        return replace(self, bits=bits, quantized_only_on_cpu=only_on_cpu)

    @property
    def bits_on_gpu(self) -> int:
        """What its weights are quantized to as they load onto a GPU, or 0."""
        return 0 if self.quantized_only_on_cpu else self.bits

    def sharded(self, ranks: int, setting_name: str) -> "Checkpoint":
        """A copy for tensor parallelism over `ranks`. An error blames the setting `setting_name`."""
        cache_specs = []
        try:
            for rank in range(ranks):
                group = TensorParallelGroup(rank, ranks)
                inventory = WeightInventory(self.dtype, self.quant_config, group, self.bits)
                cache_specs.append(_measure(self.build, self.config, inventory, self.cache_dtype))
        except StartupError as error:
            raise StartupError(f"{setting_name} {ranks} does not suit {self.source.name}: {error}") from error
        return replace(self, ranks=ranks, rank_cache_spec=max(cache_specs))

    def blank(self) -> "Checkpoint":
        """A copy that loads random weights and reads no file, to make room for weights that come later."""
        return replace(self, is_blank=True)

    @property
    def reads_files(self) -> bool:
        """Whether its weights come from its files, and are not random."""
        return not self.is_blank and not self.settings.has_dummy_weights

    def with_source(self, source: Source) -> "Checkpoint":
        """A copy that reads its weights from other files, of the same shapes."""
        return replace(self, source=source, is_blank=False)

    def embeddings_only(self) -> "Checkpoint":
        """A copy that fetches no weights but the input embedding and the LM head."""
        mapper = self.weights_mapper._replace(only_prefixes=("model.embed_tokens.", "lm_head."))
        return replace(self, weights_mapper=mapper)

    @property
    def precision(self) -> tuple[str, str, int, int]:
        """The settings that decide the bits of its logits, beside its weights and the hardware."""
        return str(self.dtype), str(self.cache_dtype), self.bits, self.ranks

    def count_parameters(self) -> int:
        """The number of parameters in the whole model, however they are stored."""
        return sum(math.prod(shape) for shape in self._inventory().shapes.values())

    def tokenizer(self) -> Tokenizer:
        """Load its tokenizer, with the chat template and the parsers that the settings choose."""
        return Tokenizer(
            self.source.folder(),
            chat_template=self.settings.chat_template,
            tool_call_parser=self.settings.tool_call_parser,
            reasoning_parser=self.settings.reasoning_parser,
            trust_remote_code=self.settings.trust_remote_code,
            allow_control_tokens=self.settings.allow_control_tokens,
        )

    def generation_config(self) -> dict[str, Any]:
        """Its generation_config.json, or an empty dict if it has none."""
        path = self.source.folder() / "generation_config.json"
        return read_json(path) if path.is_file() else {}

    def end_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        """The EOS token ids that its config, its tokenizer and its generation config name, together."""
        token_ids: set[int] = set()
        for eos in (
            self.config.eos_token_id,
            tokenizer.end_token,
            self.generation_config().get("eos_token_id"),
        ):
            if isinstance(eos, list):
                token_ids.update(eos)
            elif eos is not None:
                token_ids.add(eos)
        return frozenset(token_ids)

    def fetch_weights(self) -> TensorFiles:
        """Download the weights, and check that they are exactly what the model needs."""
        paths = self.source.weight_files(self.weights_mapper.selects)
        adapter = self._adapter()
        tied = self._inventory().tied if adapter else None
        files = TensorFiles(paths, self.weights_mapper, adapter, tied)
        inventory = self._as_stored(files)._inventory()
        files.check(inventory.shapes, inventory.integer_names, inventory.ignored_prefixes, self.quant_config)
        for copy, original in inventory.tied.items():
            if files.differ(copy, original):
                raise StartupError(
                    f"In {self.source.name}, {copy} differs from {original}, which it is tied to."
                )
        return files

    def weights(self, kernels: Kernels, group: TensorParallelGroup) -> WeightLoader:
        """Fetch the weights, unless they are dummies, and return a loader of this rank's shards."""
        tensors = self.fetch_weights() if self.reads_files else self._dummy_tensors(kernels.device)
        bits = self.bits if kernels.device.type == "cpu" else self.bits_on_gpu
        return WeightLoader(tensors, self.dtype, self.quant_config, kernels, group, bits)

    def load(self, kernels: Kernels, group: TensorParallelGroup) -> Model:
        """Build this rank of the model, with its weights on the kernels' device."""
        weights = self.weights(kernels, group)
        checkpoint = self._as_stored(weights.files)
        if checkpoint is not self:
            logger.warning(_UNTIED_HEAD, self.source.name)
        model = self.build(checkpoint.config, weights, self.max_model_len)
        return_freed_memory()
        return model

    def has_untied_head(self) -> bool:
        """Fetch the weights, and say whether their head differs from the embedding that it is tied to."""
        return self._as_stored(self.fetch_weights()) is not self

    def _as_stored(self, files: TensorFiles | DummyTensors) -> "Checkpoint":
        """A copy with its own head, if the files hold one that differs from the embedding it is tied to.

        transformers does the same.
        """
        if isinstance(files, TensorFiles) and getattr(self.config, "tie_word_embeddings", False):
            for copy, original in self._inventory().tied.items():
                if files.differ(copy, original):
                    return replace(self, config=with_overrides(self.config, tie_word_embeddings=False))
        return self

    def _adapter(self) -> LoraAdapter | None:
        source = self.source
        if source.base is None:
            return None
        return LoraAdapter(source.name, source.own_folder(), source.adapter_file(), self.weights_mapper)

    def _check_adapter(self) -> None:
        """Raise a StartupError if it is a LoRA adapter that cannot be merged into its base."""

        def is_quantized(name: str) -> bool:
            return not isinstance(self.quant_config.expected_format(name, self.dtype), FloatFormat)

        adapter = self._adapter()
        if adapter and self.source.base:
            adapter.check(self._inventory().shapes, is_quantized, self.source.base.name)

    def _inventory(self) -> WeightInventory:
        """List the tensors that the whole model needs."""
        inventory = WeightInventory(self.dtype, self.quant_config, TensorParallelGroup())
        self.build(self.config, inventory, 1)
        return inventory

    def _dummy_tensors(self, device: torch.device) -> DummyTensors:
        inventory = self._inventory()
        return DummyTensors(inventory.shapes, inventory.integer_names, self.dtype, self.quant_config, device)


def _read_quant_config(source: Source, config: Any) -> QuantConfig:
    """The formats that a model's config names. An adapter's config is its base's."""
    try:
        return QuantConfig.read(source.name, getattr(config, "quantization_config", None))
    except StartupError as error:
        if source.base is None:
            raise
        # Most QLoRA adapters name a base in bitsandbytes' format.
        raise StartupError(
            f"The base of the adapter {source.name}, {source.base.name}, is quantized, so the adapter cannot "
            "be merged exactly. Set base_model to the unquantized model, and to save memory add "
            "quantization: int8 or int4."
        ) from error


def _resolve_dtype(settings: EngineSettings, config: Any, is_quantized: bool) -> torch.dtype:
    """The dtype in which unquantized weights are held."""
    # gpt-oss's config names no dtype.
    stored = config.dtype or ("bfloat16" if is_quantized else "float32")
    name = stored if settings.dtype == "auto" else settings.dtype
    return getattr(torch, name) if name in ("bfloat16", "float16") else torch.float32


def _resolve_cache_dtype(settings: EngineSettings, weight_dtype: torch.dtype) -> torch.dtype:
    """The dtype of the KV cache."""
    if settings.kv_cache_dtype == "fp8":
        return torch.float8_e4m3fn
    # A bfloat16 model caches in float16, which is eight times as precise in the same memory.
    return torch.float32 if weight_dtype == torch.float32 else torch.float16


def _measure(
    build: ModelBuilder, config: Any, inventory: WeightInventory, cache_dtype: torch.dtype
) -> CacheSpec:
    """Size one rank of a model, by building it on the inventory's empty weights."""
    model = build(config, inventory, 1)
    return CacheSpec(inventory.bytes, tuple(model.cache_shapes), cache_dtype)
