"""Gemma 4's assistant: a narrow Gemma that has no KV cache of its own, and attends to the target's."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.weights import Weights
from leadout.models.drafters.detection import RawConfig
from leadout.models.drafters.network import (
    DraftNetwork,
    DraftNetworkConfig,
    config_with_defaults,
    require_same,
    require_vocabulary,
)
from leadout.models.gemma4 import Gemma4, embedding_scale, layer_config
from leadout.models.hf_config import get_sliding_window, with_overrides
from leadout.models.interface import Inputs, Model
from leadout.models.layers.linear import Linear

# `Inputs.cache` holds the target's last cache of each of these types, in this order.
_SHARED_LAYER_TYPES = ("sliding_attention", "full_attention")


class Gemma4Assistant(DraftNetwork):
    """Drafts one token a pass, from the previous token and a hidden state of the target's width.

    Every pass of a block runs at the target's last cached position, and attends to the same keys.
    """

    draft_style = "kv_sharing"
    hidden_state_window = 1
    aux_layers = (1,)  # its one aux output takes the place of the target's hidden state in the next pass
    cache_shapes = ()

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        if not target_config.model_type.startswith("gemma4"):
            raise StartupError(f"it assists Gemma 4, and the target is {target_config.model_type}.")
        outer = config_with_defaults(raw_config)
        config = with_overrides(outer, **outer.text_config)
        config.final_logit_softcapping = None
        config.tie_word_embeddings = outer.tie_word_embeddings
        config.target_aux_layers = (target_config.num_hidden_layers,)

        require_same("hidden size", config.backbone_hidden_size, target_config.hidden_size)
        require_vocabulary(config.vocab_size, target_config)
        for layer_type in sorted({*_SHARED_LAYER_TYPES, *config.layer_types}):
            require_same(
                f"{layer_type} (KV heads, head size, window)",
                _kv_shape(config, layer_type),
                _kv_shape(target_config, layer_type),
            )
        return DraftNetworkConfig(config)

    @staticmethod
    def shared_kv_layers(target: Model) -> list[int]:
        return [cast(Gemma4, target).shared_kv_index[layer_type] for layer_type in _SHARED_LAYER_TYPES]

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights)
        target_size = config.backbone_hidden_size
        self.input_hidden_size = target_size
        self._embedding_scale = embedding_scale(target_size, weights.dtype)
        self.pre_projection = Linear.replicated(
            weights, "pre_projection", config.hidden_size, 2 * target_size
        )
        self.model = Gemma4(config, weights, max_model_len + 1)  # `forward` adds 1 to the positions
        self.cos_sin_cache = self.model.cos_sin_cache
        self.model.shared_kv_index = {
            layer_type: index for index, layer_type in enumerate(_SHARED_LAYER_TYPES)
        }
        self.post_projection = Linear.replicated(weights, "post_projection", target_size, config.hidden_size)
        self.centroid_mask = _CentroidMask(config, weights) if config.use_ordered_embeddings else None

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        assert inputs.hidden_states is not None
        embeddings = self.kernels.embed(inputs.token_ids, self.target_embeddings.embedding)
        x = self.pre_projection(torch.cat([embeddings * self._embedding_scale, inputs.hidden_states], dim=1))
        # As in transformers, the queries get the RoPE of the first uncached position.
        inputs = inputs._replace(positions=inputs.positions + 1)
        hidden, _ = self.model.forward_from_embeddings(x, inputs)
        return hidden, [self.post_projection(hidden) for _ in aux_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.logits(hidden)
        if self.centroid_mask is None:
            return logits
        return logits.masked_fill(~self.centroid_mask.allowed_tokens(hidden), -torch.inf)


class _CentroidMask:
    """Splits the vocabulary into equal clusters, and allows only the tokens of the top-scoring ones."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self._top_k = config.centroid_intermediate_top_k
        self._centroids = Linear.replicated(
            weights, "masked_embedding.centroids", config.num_centroids, config.hidden_size
        )
        ordering = weights.tensor("masked_embedding.token_ordering", (config.vocab_size,), torch.int64)
        self._cluster_by_token = ordering.argsort() * config.num_centroids // config.vocab_size

    def allowed_tokens(self, hidden: Tensor) -> Tensor:
        """[rows, hidden size] -> a boolean mask, [rows, vocabulary]"""
        scores = self._centroids(hidden)
        threshold = scores.topk(self._top_k).values[:, -1:]
        return (scores >= threshold)[:, self._cluster_by_token]


def _kv_shape(config: Any, layer_type: str) -> tuple[int, int, int] | None:
    """The (KV heads, head size, window) of a Gemma 4's layers of one type, or None if it has none."""
    if layer_type not in config.layer_types:
        return None
    index = config.layer_types.index(layer_type)
    layer = layer_config(config, index)
    return layer.num_key_value_heads, layer.head_dim, get_sliding_window(config, index)
