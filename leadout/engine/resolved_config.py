"""Settings that have been checked against the models and pinned to commits, for every replica to share."""

from dataclasses import dataclass
from typing import Any

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import BITS, EngineSettings
from leadout.engine.pairing import drafter_for
from leadout.engine.request import NEUTRAL, Limits
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError, StartupError
from leadout.loader.hub import Source, read_json
from leadout.models.drafters import mtp
from leadout.models.drafters.network import DraftNetwork
from leadout.structured_output.matcher_pool import MatcherPool


@dataclass(frozen=True)
class ResolvedConfig:
    settings: EngineSettings
    target: Checkpoint
    drafter: Checkpoint | None
    limits: Limits

    @classmethod
    def resolve(cls, settings: EngineSettings) -> "ResolvedConfig":
        """Reads none of the target's weights, so that a mistake shows before they are downloaded."""
        source, longest = Source.resolve(settings.model, settings.revision), settings.max_model_len
        target = Checkpoint.inspect(source, settings, longest)
        if longest and longest > target.max_model_len:
            raise StartupError(
                f"max_model_len is {longest}, but {settings.model} allows {target.max_model_len}."
            )
        if settings.quantization and target.fp8_layout:
            raise StartupError(f"{settings.model} is quantized already, so leave quantization out.")
        target = target.quantized(BITS.get(settings.quantization, 0))
        target = target.sharded(settings.tensor_parallel_size, "tensor_parallel_size")
        tokenizer, drafter = target.tokenizer(), None
        if (speculative := settings.speculative_config) and speculative.method != "ngram":
            drafter = drafter_for(target, speculative, tokenizer) if settings.largest_block else None
            drafter = drafter and drafter.quantized(speculative.bits_for(drafter.cache_spec.weight_bytes))
        limits = Limits(
            target.config.vocab_size, target.max_model_len, target.end_tokens(tokenizer), _defaults(target)
        )
        return cls(settings, target, drafter, limits)

    def matchers(self) -> MatcherPool:
        return MatcherPool(self.target.source.folder(), self.limits.vocabulary, self.limits.end_tokens)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.target, self.drafter] if self.drafter else [self.target]

    @property
    def draft_network(self) -> type[DraftNetwork] | None:
        """That of a drafter that reads the target's features."""
        build = self.drafter.build if self.drafter else None
        return build if isinstance(build, type) and issubclass(build, DraftNetwork) else None

    @property
    def target_identity(self) -> tuple[Source, object]:
        """Targets that agree on this give the same text, so one can go on with another's reply."""
        return self.target.source, self.target.precision

    @property
    def pair_identity(self) -> tuple[object, ...]:
        """What a Target and a Drafter must agree on. In a rolling restart, either may be the older."""
        return self.target.source, self.drafter and self.drafter.source, self.method, self.aux_layers

    def built_in_drafter_hint(self) -> str | None:
        """For start-up, once the weights are fetched."""
        if self.method or not mtp.is_declared(self.target.config):
            return None
        if "mtp.fc.weight" not in self.target.fetch_weights().shapes:
            return None
        return (
            f"{self.settings.model} has a drafter built in. To use it, set speculative_config to "
            '{"method": "mtp"}.'
        )

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """Where the drafter reads the target's features."""
        return self.drafter.config.target_aux_layers if self.drafter and self.draft_network else ()

    @property
    def prefix_lookahead_pages(self) -> int:
        """How many pages beyond a prefix must match too, for the target to reuse it."""
        return self.draft_network.prefix_lookahead_pages if self.draft_network else 0

    @property
    def method(self) -> str | None:
        speculative = self.settings.speculative_config
        return speculative.method if speculative and speculative.num_speculative_tokens else None


def _defaults(target: Checkpoint) -> dict[str, Any]:
    """The options that the model's generation config sets."""
    path = target.source.folder() / "generation_config.json"
    config = read_json(path) if path.is_file() else {}
    named: dict[str, Any] = {name: config.get(name) for name in NEUTRAL}
    named["max_tokens"] = config.get("max_new_tokens")
    try:
        SamplingParams(**named)
    except InvalidRequestError as error:
        raise StartupError(f"In the generation_config.json of {target.source.name}, {error}") from error
    return {name: value for name, value in named.items() if value is not None}
