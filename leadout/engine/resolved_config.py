"""The engine's settings, once they are checked against the models and pinned to commits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import QUANTIZATION_BITS, EngineSettings
from leadout.engine.drafter_design import TRAINABLE_DRAFTERS, is_trainable
from leadout.engine.fingerprint import Fingerprint, ModelFiles, Part, summary_digest
from leadout.engine.pairing import drafter_for
from leadout.engine.request import NEUTRAL, Limits
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError, StartupError
from leadout.kernels.tile_config import TileConfig
from leadout.loader.hub import Source
from leadout.machine import has_fast_bfloat16_dots
from leadout.models.drafters.mtp import declares_mtp_head
from leadout.models.drafters.network import DraftNetwork
from leadout.models.registry import ARCHITECTURES
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ResolvedConfig:
    """What every replica needs to load the same models. It is resolved once, and sent to all of them."""

    settings: EngineSettings
    target: Checkpoint
    drafter: Checkpoint | None  # None also for `ngram`, which has no weights
    limits: Limits
    tile_config: TileConfig | None = None
    # Of the files on disk. Only a server, with its replicas, takes one.
    fingerprint: Fingerprint | None = None
    # To bfloat16, in a CPU's matmuls. It is decided here, so that replicas on different CPUs round alike.
    rounds_activations: bool = False

    @classmethod
    def resolve(cls, settings: EngineSettings) -> "ResolvedConfig":
        """Check the settings against the models' configs, and raise a StartupError for any mismatch.

        It reads none of the target's weights, so that a mistake shows before they are downloaded.
        """
        tile_config = TileConfig.read(settings.tile_config) if settings.tile_config else None
        target = _resolve_target(settings)
        tokenizer = target.tokenizer()
        drafter = _resolve_drafter(settings, target, tokenizer)
        limits = Limits(
            target.config.vocab_size,
            target.max_model_len,
            target.end_tokens(tokenizer),
            _default_sampling_params(target),
        )
        resolved = cls(
            settings, target, drafter, limits, tile_config, rounds_activations=_rounds_activations(settings)
        )
        if settings.learn and not resolved._can_learn():
            raise StartupError(f"speculative_config.learn takes {TRAINABLE_DRAFTERS}, stored unquantized.")
        return resolved

    def with_fingerprint(self) -> "ResolvedConfig":
        """Return a copy that is pinned to the present contents of its local files, which this may read."""
        return replace(self, fingerprint=self._files.fingerprint())

    def require_files(self, parts: Sequence[Part]) -> None:
        """Raise a StartupError if these parts of the models' files differ from the fingerprint."""
        if self.fingerprint is not None:
            self._files.require(self.fingerprint, parts)

    def unchanged_files(self, parts: Sequence[Part]) -> AbstractContextManager[None]:
        """Return a block to load in. It raises unless these parts match the fingerprint from start to end."""
        if self.fingerprint is None:
            return nullcontext()
        return self._files.unchanged(self.fingerprint, parts)

    def matchers(self) -> MatcherPool:
        """Create a pool of grammar matchers for the target's vocabulary."""
        pool = MatcherPool(self.target.source.folder(), self.limits.vocabulary, self.limits.end_tokens)
        if self.fingerprint is not None:
            pool.copy_tokenizer()
        return pool

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The target, and then the drafter if there is one."""
        return [self.target, self.drafter] if self.drafter else [self.target]

    @property
    def checkpoints_to_fetch(self) -> list[Checkpoint]:
        """The checkpoints whose weight files are needed."""
        return [checkpoint for checkpoint in self.checkpoints if checkpoint.reads_files]

    @property
    def method(self) -> str | None:
        """The speculative method, or None if nothing is ever drafted."""
        speculative = self.settings.speculative_config
        if speculative and speculative.num_speculative_tokens:
            return speculative.method
        return None

    @property
    def draft_network(self) -> type[DraftNetwork] | None:
        """The drafter's class, if it is one that takes the target's hidden states."""
        if self.drafter is None:
            return None
        build = self.drafter.build
        return build if isinstance(build, type) and issubclass(build, DraftNetwork) else None

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose hidden states the drafter takes, numbered as in `Model.forward`."""
        if self.drafter and self.draft_network:
            return self.drafter.config.target_aux_layers
        return ()

    @property
    def returned_layers(self) -> tuple[int, ...]:
        """The layers whose hidden states the target returns: the drafter's, and for learning the last."""
        if self.settings.learn:
            return (*self.aux_layers, self.target.config.num_hidden_layers)
        return self.aux_layers

    @property
    def has_blank_drafter(self) -> bool:
        """Whether the drafter is loaded without its weights, and so cannot draft until it is given some."""
        return self.drafter is not None and self.drafter.is_blank

    @property
    def has_live_weights(self) -> bool:
        """Whether a running replica can take other weights for its drafter."""
        drafter = self.drafter
        if drafter is None or drafter.source == self.target.source or self.settings.has_dummy_weights:
            return False
        is_own_definition = self.draft_network is not None or drafter.build in ARCHITECTURES.values()
        # How a quantized checkpoint is laid out in memory depends on its files.
        is_quantized = drafter.quant_config.is_quantized or bool(drafter.source.gguf_files)
        return is_own_definition and drafter.ranks == 1 and not is_quantized

    @property
    def prefix_lookahead_pages(self) -> int:
        """How many pages beyond a cached prefix must match too, for the target to reuse that prefix."""
        return self.draft_network.prefix_lookahead_pages if self.draft_network else 0

    @cached_property
    def target_identity(self) -> tuple[object, ...]:
        """A key that is equal for Targets that give the same text, so that one can finish another's reply."""
        contents = summary_digest(self.fingerprint or {}, ("metadata", "weights"))
        arithmetic = self.target.precision, self.rounds_activations
        return self.target.source, contents, arithmetic, self.settings.load_format

    @cached_property
    def pair_identity(self) -> tuple[object, ...]:
        """A key that a Target and a Drafter must share to work together. A rolling restart may change it."""
        drafter_source = self.drafter.source if self.drafter else None
        contents = summary_digest(self.fingerprint or {})
        return (
            self.target.source,
            drafter_source,
            contents,
            self.method,
            self.aux_layers,
            self.settings.load_format,
        )

    @property
    def _files(self) -> ModelFiles:
        speculative = self.settings.speculative_config
        has_own_files = speculative is not None and speculative.model is not None
        return ModelFiles(
            self.target.source,
            self.drafter.source if self.drafter and has_own_files else None,
            self.settings.chat_template,
            not self.settings.has_dummy_weights,
        )

    def _can_learn(self) -> bool:
        assert self.drafter is not None and self.method is not None
        return self.has_blank_drafter or (self.has_live_weights and is_trainable(self.drafter, self.method))

    def built_in_drafter_hint(self) -> str | None:
        """A start-up message for a target whose MTP head goes unused. It may download the weights."""
        if self.method or self.settings.has_dummy_weights or not declares_mtp_head(self.target.config):
            return None
        if "mtp.fc.weight" not in self.target.fetch_weights().shapes:
            return None
        return (
            f"{self.settings.model} has a drafter built in. To use it, set speculative_config to "
            '{"method": "mtp"}.'
        )


def _rounds_activations(settings: EngineSettings) -> bool:
    if settings.cpu_activation_dtype == "auto":
        return has_fast_bfloat16_dots()
    return settings.cpu_activation_dtype == "bfloat16"


def _resolve_target(settings: EngineSettings) -> Checkpoint:
    source = Source.resolve(settings.model, settings.revision, settings.base_model)
    target = Checkpoint.inspect(source, settings, settings.max_model_len)
    if settings.max_model_len and settings.max_model_len > target.max_model_len:
        raise StartupError(
            f"max_model_len is {settings.max_model_len}, but {settings.model} allows {target.max_model_len}."
        )
    if settings.quantization:
        if target.quant_config.is_quantized:
            raise StartupError(f"{settings.model} is quantized already, so leave quantization out.")
        target = target.quantized(QUANTIZATION_BITS[settings.quantization])
    return target.sharded(settings.tensor_parallel_size, "tensor_parallel_size")


def _resolve_drafter(settings: EngineSettings, target: Checkpoint, tokenizer: Tokenizer) -> Checkpoint | None:
    speculative = settings.speculative_config
    if speculative is None or speculative.method == "ngram" or speculative.num_speculative_tokens == 0:
        return None
    if speculative.learn and target.build not in ARCHITECTURES.values():
        raise StartupError(
            f"speculative_config.learn needs hidden states, but {target.source.name} runs through "
            "transformers' own class, which gives none."
        )
    drafter = drafter_for(target, speculative, tokenizer)
    bits = speculative.quantization_bits(drafter.cache_spec.weight_bytes)
    return drafter.quantized(bits, only_on_cpu=speculative.quantization == "auto")


def _default_sampling_params(target: Checkpoint) -> dict[str, Any]:
    """The sampling parameters that the target's generation_config.json sets."""
    generation_config = target.generation_config()
    params: dict[str, Any] = {name: generation_config.get(name) for name in NEUTRAL}
    params["max_tokens"] = generation_config.get("max_new_tokens")
    try:
        SamplingParams(**params)
    except InvalidRequestError as error:
        raise StartupError(f"In the generation_config.json of {target.source.name}, {error}") from error
    return {name: value for name, value in params.items() if value is not None}
