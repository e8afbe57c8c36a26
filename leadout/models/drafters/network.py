"""What the drafters that read a target's features have in common, as networks."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.interface import Matrix
from leadout.loader.hub import Source
from leadout.loader.tensor_files import Naming
from leadout.loader.weights import Weights
from leadout.models.drafters.detection import Raw
from leadout.models.interface import Model
from leadout.models.layers.basic import Embedding

# How a network is driven to guess.
DraftStyle = Literal[
    "autoregressive",  # a token a pass, each fed back
    "block",  # a whole block in one pass
    "kv_sharing",  # a chain that attends to the target's cache
    "heads",  # a head for each position, and no cache
]


class TargetEmbeddings(NamedTuple):
    """The target's embedding and head, with no scale or cap."""

    embedding: Matrix
    head: Matrix

    @classmethod
    def load(cls, weights: Weights, config: Any) -> "TargetEmbeddings":
        embedding = Embedding(weights, "model.embed_tokens", config).matrix
        tied = config.tie_word_embeddings
        return cls(embedding, embedding if tied else Embedding(weights, "lm_head", config).matrix)


class Design(NamedTuple):
    """How a drafter's checkpoint fits its target."""

    config: SimpleNamespace
    naming: Naming = Naming(foreign=())


class Projection:
    """Runs beside the target, and narrows its features to what the network reads. This one does nothing."""

    def __init__(self, config: Any, weights: Weights) -> None:
        pass

    def __call__(self, features: Tensor) -> Tensor:
        return features


class DraftNetwork(Model):
    """It is built from (config, weights, context), as a target is. The config has `target_aux_layers`."""

    draft_style: ClassVar[DraftStyle]
    target_embeddings: TargetEmbeddings  # given to it once it is built
    projection_class: type[Projection] = Projection
    hidden_state_window = 128  # how many positions' features are worth keeping for it while it is not asked
    prefix_lookahead_pages = 0  # 1 if a row of its cache depends on the next token too

    @staticmethod
    def design(source: Source, raw: Raw, target: Any, guesses: int) -> Design:
        """From its config.json and the target's config. A StartupError says why they do not suit."""
        raise NotImplementedError

    @staticmethod
    def shared_kv_layers(target: Model) -> Sequence[int]:
        """Those of the target's caches that it attends to."""
        return ()

    def __init__(self, config: Any, weights: Weights) -> None:
        self.kernels, self.hidden_size = weights.kernels, config.hidden_size
        self.projection = self.projection_class(config, weights)


def filled_in(keys: Mapping[str, Any], **extra: Any) -> SimpleNamespace:
    """transformers supplies the defaults, and brings older spellings up to date."""
    from transformers import AutoConfig

    return SimpleNamespace(**AutoConfig.for_model(**keys).to_dict() | extra)


def require_same(what: str, ours: object, targets: object) -> None:
    if ours != targets:
        raise StartupError(f"it was made for a target whose {what} is {ours}, and this one's is {targets}.")


def checked_aux_layers(ids: Sequence[int], shift: int, target: Any) -> tuple[int, ...]:
    """`shift` is 1 where an id names the layer that a tap comes out of, and 0 where the one it goes into."""
    if not (isinstance(ids, Sequence) and ids and all(type(each) is int for each in ids)):
        raise StartupError(f"its target layer ids are {ids!r}, and should be a list of integers.")
    if not all(0 <= each + shift <= target.num_hidden_layers for each in ids):
        raise StartupError(f"it reads layers {[*ids]}, and the target has {target.num_hidden_layers}.")
    return tuple(each + shift for each in ids)
