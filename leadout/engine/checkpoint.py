"""A model before it is loaded: what it is, which tensors it needs, and how much memory it will take."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import CacheSpec
from leadout.errors import StartupError
from leadout.kernels.interface import Kernels
from leadout.loader.hub import Source, read_json
from leadout.loader.quantization import fp8
from leadout.loader.tensor_files import Naming, TensorFiles
from leadout.loader.weights import Inventory, Loader
from leadout.machine import return_freed_memory
from leadout.models.configs import choose_build, read_config
from leadout.models.interface import Model
from leadout.models.layers.rope import longest_context
from leadout.models.registry import Build
from leadout.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """Plain data, so that a replica can load it without the seconds that importing transformers takes."""

    source: Source
    build: Build
    config: SimpleNamespace
    dtype: torch.dtype  # of the weights that are not FP8
    fp8_layout: fp8.Layout | None
    cache_dtype: torch.dtype
    max_model_len: int  # the most tokens in a sequence
    naming: Naming
    cache_spec: CacheSpec  # of the whole model, as stored
    rank_cache_spec: CacheSpec  # of its largest rank
    settings: EngineSettings
    ranks: int = 1
    bits: int = 0  # that its weights are rounded to as they load, if any

    @classmethod
    def inspect(cls, source: Source, settings: EngineSettings, most_context: int | None) -> "Checkpoint":
        (build, naming), config = choose_build(source), read_config(source)
        try:
            checkpoint = cls.of(source, build, config, settings, most_context, naming)
        except (AttributeError, LookupError) as error:  # its architecture and model_type may disagree
            raise StartupError(f"The config.json of {source.name} is invalid: {error!r}") from error
        if not checkpoint.cache_spec.shapes:
            raise StartupError(f"{source.name} keeps no keys or values of its own, so it cannot run alone.")
        return checkpoint

    @classmethod
    def of(
        cls,
        source: Source,
        build: Build,
        config: SimpleNamespace,
        settings: EngineSettings,
        most_context: int | None,
        naming: Naming = Naming(),  # noqa: B008
    ) -> "Checkpoint":
        """Beside what `build` reads, the config needs `dtype` and `max_position_embeddings`."""
        layout = fp8.read_layout(source.name, getattr(config, "quantization_config", None))
        stored = config.dtype or ("bfloat16" if layout else "float32")  # gpt-oss's config names none
        name = stored if settings.dtype == "auto" else settings.dtype
        dtype = getattr(torch, name) if name in ("bfloat16", "float16") else torch.float32
        # float16 is eight times as precise as bfloat16, in the same room.
        usual = torch.float32 if dtype == torch.float32 else torch.float16
        cache_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else usual
        longest = longest_context(config)
        whole = _weigh(build, config, Inventory(dtype, layout, TensorParallelGroup()), cache_dtype)
        return cls(
            source=source,
            build=build,
            config=config,
            dtype=dtype,
            fp8_layout=layout,
            cache_dtype=cache_dtype,
            max_model_len=min(longest, most_context or longest),
            naming=naming,
            cache_spec=whole,
            rank_cache_spec=whole,
            settings=settings,
        )

    def quantized(self, bits: int) -> "Checkpoint":
        """One that is quantized already stays so. `divided` then weighs its ranks as rounded."""
        return self if self.fp8_layout else replace(self, bits=bits)

    def sharded(self, ranks: int, setting: str) -> "Checkpoint":
        """Among `ranks`, which is the value of `setting`."""
        groups = (TensorParallelGroup(rank, ranks) for rank in range(ranks))
        inventories = (Inventory(self.dtype, self.fp8_layout, group, self.bits) for group in groups)
        try:
            largest = max(_weigh(self.build, self.config, each, self.cache_dtype) for each in inventories)
        except StartupError as error:
            raise StartupError(f"{setting} {ranks} does not suit {self.source.name}: {error}") from error
        return replace(self, ranks=ranks, rank_cache_spec=largest)

    @property
    def precision(self) -> tuple[str, str, int, int]:
        """What decides its logits, beside its weights and the hardware."""
        return str(self.dtype), str(self.cache_dtype), self.bits, self.ranks

    def embeddings_only(self) -> "Checkpoint":
        """With no weights but its embedding and head."""
        return replace(self, naming=self.naming._replace(only=("model.embed_tokens.", "lm_head.")))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            self.source.folder(),
            chat_template=self.settings.chat_template,
            tool_call_parser=self.settings.tool_call_parser,
            reasoning_parser=self.settings.reasoning_parser,
            trust_remote_code=self.settings.trust_remote_code,
        )

    def end_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        named = [self.config.eos_token_id, tokenizer.end_token]
        if (generation_config := self.source.folder() / "generation_config.json").is_file():
            named.append(read_json(generation_config).get("eos_token_id"))
        listed = (ids if isinstance(ids, list) else [ids] for ids in named if ids is not None)
        return frozenset().union(*listed)

    def fetch_weights(self) -> TensorFiles:
        """Downloads them, and checks that they are what the model needs."""
        self.build(self.config, needs := Inventory(self.dtype, self.fp8_layout, TensorParallelGroup()), 1)
        files = TensorFiles(self.source.weight_files(self.naming.reads), self.naming)
        files.check(needs.shapes, needs.integers, needs.ignored)
        for copy, original in needs.tied.items():
            files.check_tied(copy, original)
        return files

    def weights(self, kernels: Kernels, group: TensorParallelGroup) -> Loader:
        return Loader(self.fetch_weights(), self.dtype, self.fp8_layout, kernels, group, self.bits)

    def load(self, kernels: Kernels, group: TensorParallelGroup) -> Model:
        model = self.build(self.config, self.weights(kernels, group), self.max_model_len)
        return_freed_memory()
        return model


def _weigh(build: Build, config: Any, inventory: Inventory, cache_dtype: torch.dtype) -> CacheSpec:
    outline = build(config, inventory, 1)
    return CacheSpec(inventory.bytes, tuple(outline.cache_shapes), cache_dtype)
