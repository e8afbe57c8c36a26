"""Settings that have been checked against the models and pinned to commits, for every replica to share."""

from dataclasses import dataclass

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.hub import Source
from leadout.engine.memory import Footprint
from leadout.engine.request import Limits
from leadout.engine.settings import EngineSettings
from leadout.errors import StartupError


@dataclass(frozen=True)
class Part:
    """One of the models."""

    source: Source
    footprint: Footprint
    context: int


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    target: Part
    drafter: Part | None
    limits: Limits

    @classmethod
    def draw_up(cls, settings: EngineSettings) -> "Blueprint":
        """Reads configs and tokenizers only, so that a mistake shows before any weights are downloaded."""
        target = Checkpoint(Source.resolve(settings.model, settings.revision), settings.dtype)
        context = settings.max_model_len or target.context
        if context > target.context:
            raise StartupError(f"max_model_len is {context}, but {settings.model} allows {target.context}.")
        limits = Limits(target.config.vocab_size, context, target.end_tokens())
        drafter_part = None
        if (speculative := settings.speculative_config) and speculative.model:
            drafter = Checkpoint(Source.resolve(speculative.model, speculative.revision), settings.dtype)
            _require_same_tokenizer(target, drafter)
            drafter_part = Part(drafter.source, drafter.footprint, min(context, drafter.context))
        return cls(settings, Part(target.source, target.footprint, context), drafter_part, limits)

    @property
    def parts(self) -> list[Part]:
        return [self.target, self.drafter] if self.drafter else [self.target]

    @property
    def model_name(self) -> str:
        return self.settings.served_model_name or self.settings.model

    @property
    def method(self) -> str | None:
        return self.settings.speculative_config.method if self.settings.speculative_config else None

    def checkpoint(self, part: Part) -> Checkpoint:
        return Checkpoint(part.source, self.settings.dtype)


def _require_same_tokenizer(target: Checkpoint, drafter: Checkpoint) -> None:
    """Compares the tokens, not `vocab_size`, which counts padding. Either may add tokens at the end."""
    ours, theirs = (
        {i: text for text, i in model.tokenizer.vocabulary.items()} for model in (target, drafter)
    )
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise StartupError(
                f"The drafter {drafter.source.name} has another tokenizer than {target.source.name}: "
                f"token {token} is {theirs[token]!r} to it and {ours[token]!r} to the target."
            )
