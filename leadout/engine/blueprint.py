"""Settings that have been checked against the models and pinned to commits, for every replica to share."""

from dataclasses import dataclass
from typing import Any

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.grammar import Matchers
from leadout.engine.hub import Source, read_json
from leadout.engine.params import SamplingParams
from leadout.engine.request import NEUTRAL, Limits
from leadout.engine.settings import EngineSettings
from leadout.errors import InvalidRequestError, StartupError
from leadout.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    target: Checkpoint
    drafter: Checkpoint | None
    limits: Limits

    @classmethod
    def draw_up(cls, settings: EngineSettings) -> "Blueprint":
        """Reads configs and tokenizers only, so that a mistake shows before any weights are downloaded."""
        source, longest = Source.resolve(settings.model, settings.revision), settings.max_model_len
        target = Checkpoint.inspect(source, settings, longest)
        if longest and longest > target.context:
            raise StartupError(f"max_model_len is {longest}, but {settings.model} allows {target.context}.")
        target = target.divided(settings.tensor_parallel_size, "tensor_parallel_size")
        tokenizer, drafter = target.tokenizer(), None
        if (speculative := settings.speculative_config) and speculative.model and settings.largest_block:
            source = Source.resolve(speculative.model, speculative.revision)
            drafter = Checkpoint.inspect(source, settings, target.context)
            drafter = drafter.divided(speculative.draft_tensor_parallel_size, "draft_tensor_parallel_size")
            if difference := _first_difference(drafter.tokenizer(), tokenizer):
                raise StartupError(
                    f"{speculative.model} has another tokenizer than {settings.model}: {difference}."
                )
        limits = Limits(
            target.config.vocab_size, target.context, target.end_tokens(tokenizer), _defaults(target)
        )
        return cls(settings, target, drafter, limits)

    def matchers(self) -> Matchers:
        return Matchers(self.target.source.folder(), self.limits)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.target, self.drafter] if self.drafter else [self.target]

    @property
    def taps(self) -> tuple[int, ...]:
        """Where the drafter reads the target's features."""
        return ()

    @property
    def reuse_margin(self) -> int:
        """How many pages beyond a prefix must match too, for the target to reuse it."""
        return 0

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


def _first_difference(*tokenizers: Tokenizer) -> str | None:
    """Compares the tokens, not `vocab_size`, which counts padding. Either may add tokens at the end."""
    first, second = ({token: text for text, token in each.vocabulary.items()} for each in tokenizers)
    for token in sorted(first.keys() & second.keys()):
        if first[token] != second[token]:
            return f"token {token} is {first[token]!r} rather than {second[token]!r}"
    return None
