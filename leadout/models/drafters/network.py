"""The base of the networks that draft from a target's hidden states, and their checks against the target."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.interface import Matrix
from leadout.loader.hub import Source
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.drafters.detection import RawConfig
from leadout.models.interface import Model
from leadout.models.layers.embedding import Embedding

# How the engine runs a network to get draft tokens from it.
DraftStyle = Literal[
    "autoregressive",  # one token a pass, which is fed back with the network's own hidden state
    "block",  # a whole block in one pass
    "kv_sharing",  # autoregressive, but attending to the target's KV cache in place of one of its own
    "heads",  # one head for each position, and no cache
]


class TargetEmbeddings(NamedTuple):
    """The target's input embedding and LM head, each [vocabulary, hidden size], with no scale or soft cap."""

    embedding: Matrix
    head: Matrix  # only for a network that `uses_target_head`

    @classmethod
    def load(cls, weights: Weights, target_config: Any, with_head: bool) -> "TargetEmbeddings":
        """Load a copy, for a drafter that cannot use the target's own."""
        embedding = Embedding(weights, "model.embed_tokens", target_config).matrix
        if target_config.tie_word_embeddings or not with_head:
            return cls(embedding, embedding)
        return cls(embedding, Embedding(weights, "lm_head", target_config).matrix)


class DraftNetworkConfig(NamedTuple):
    """What is needed to build a network from its checkpoint, for one target."""

    config: SimpleNamespace  # with `target_aux_layers`, the layers whose hidden states it takes
    weights_mapper: WeightsMapper = WeightsMapper(skip_prefixes=())
    network: "type[DraftNetwork] | None" = None  # a subclass to build, if the checkpoint calls for one


class HiddenStateProjection:
    """Turns the target's aux hidden states into a network's input. This base class is the identity.

    It runs in the target's process, so that a Drafter actor is sent the narrower result.
    """

    def __init__(self, config: Any, weights: Weights) -> None:
        pass

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """[tokens, aux layers * the target's hidden size] -> [tokens, the network's input size]"""
        return hidden_states


class DraftNetwork(Model):
    """A drafter that takes the target's hidden states. It is built from (config, weights, max_model_len)."""

    draft_style: ClassVar[DraftStyle]
    target_embeddings: TargetEmbeddings  # set by whoever builds it
    uses_target_head = False  # or else it has an LM head of its own
    projection_class: type[HiddenStateProjection] = HiddenStateProjection
    # While a sequence does not speculate, the target buffers the hidden states of so many last positions.
    hidden_state_window = 128
    # 1 if a row of its KV cache depends on the next token too, so that a prefix hit needs one more page.
    prefix_lookahead_pages = 0

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        """Derive the network's config from its config.json, and check it against the target's.

        `source` has its weight files, and is None if the weights are to be dummies.
        The message of a StartupError completes "<drafter> cannot draft for <target>: ".
        """
        raise NotImplementedError

    @staticmethod
    def shared_kv_layers(target: Model) -> Sequence[int]:
        """The target's caches that it attends to, as indices into the target's `cache_shapes`."""
        return ()

    def __init__(self, config: Any, weights: Weights) -> None:
        self.kernels = weights.kernels
        self.hidden_size = config.hidden_size
        self.projection = self.projection_class(config, weights)


def config_with_defaults(keys: Mapping[str, Any], **overrides: Any) -> SimpleNamespace:
    """A config from `keys`, for which transformers supplies the defaults and updates older spellings."""
    from transformers import AutoConfig

    return SimpleNamespace(**(AutoConfig.for_model(**keys).to_dict() | overrides))


def require_same(what: str, expected_by_drafter: object, of_target: object) -> None:
    """Refuse a drafter that was made for a target with another value of `what`."""
    if expected_by_drafter != of_target:
        raise StartupError(
            f"it was made for a target whose {what} is {expected_by_drafter}, and this one's is {of_target}."
        )


def require_vocabulary(vocab_size: int, target_config: Any) -> None:
    """Refuse a drafter for another vocabulary. One for the base of an adapter that adds tokens will do."""
    if vocab_size != getattr(target_config, "base_vocab_size", None):
        require_same("vocabulary", vocab_size, target_config.vocab_size)


class DraftVocabulary:
    """The map from the rows of an LM head that covers only some tokens to the target's token ids."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._vocab_size = config.vocab_size
        offsets = weights.tensor("d2t", (config.draft_vocab_size,), torch.int64)  # it holds the differences
        self.token_ids = offsets + torch.arange(len(offsets), device=offsets.device)
        if not offsets.is_meta and (self.token_ids.min() < 0 or self.token_ids.max() >= config.vocab_size):
            raise StartupError(f"The drafter's d2t leads outside the target's {config.vocab_size} tokens.")

    def expand(self, draft_logits: Tensor) -> Tensor:
        """Logits over the target's vocabulary, by which the sampling noise is keyed. Others are -inf."""
        logits = draft_logits.new_full((len(draft_logits), self._vocab_size), -torch.inf)
        return logits.index_copy_(1, self.token_ids, draft_logits)


def to_aux_layers(layer_ids: Sequence[int], target_config: Any, *, are_outputs: bool) -> tuple[int, ...]:
    """Check the target layer ids in a drafter's config, and number them as `Model.forward` does.

    `are_outputs` says that an id stands for that layer's output, and not its input.
    """
    is_list = isinstance(layer_ids, Sequence) and len(layer_ids) > 0
    if not is_list or any(type(layer_id) is not int for layer_id in layer_ids):
        raise StartupError(f"its target layer ids are {layer_ids!r}, and should be a list of integers.")
    offset = 1 if are_outputs else 0
    aux_layers = tuple(layer_id + offset for layer_id in layer_ids)
    num_layers = target_config.num_hidden_layers
    if not all(0 <= aux_layer <= num_layers for aux_layer in aux_layers):
        raise StartupError(f"it reads layers {list(layer_ids)}, and the target has {num_layers}.")
    return aux_layers
