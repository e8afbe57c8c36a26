"""Gemma 4's assistant: a narrow Gemma with no keys or values of its own, which attends to the target's."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.weights import Weights
from leadout.models.drafters.detection import Raw
from leadout.models.drafters.network import Design, DraftNetwork, filled_in, require_same
from leadout.models.gemma4 import Gemma4, layer_config
from leadout.models.interface import Inputs, Model
from leadout.models.layers.attention import window_of
from leadout.models.layers.basic import Linear, amended

_KINDS = ("sliding_attention", "full_attention")  # of the layers whose caches it is handed, in order


def _cache_of(config: Any, kind: str) -> tuple[int, int, int] | None:
    if kind not in config.layer_types:
        return None
    layer = layer_config(config, index := config.layer_types.index(kind))
    return layer.num_key_value_heads, layer.head_dim, window_of(config, index)


class Assistant(DraftNetwork):
    """A run is one token, at the target's last cached position. Position and keys stay put for a round."""

    draft_style = "kv_sharing"
    hidden_state_window = 1
    aux_layers = (1,)  # what stands in for the target's final hidden state in its next guess
    cache_shapes = ()

    @staticmethod
    def design(source: Source, raw: Raw, target: Any, guesses: int) -> Design:
        if not target.model_type.startswith("gemma4"):
            raise StartupError(f"it assists Gemma 4, and the target is {target.model_type}.")
        whole = filled_in(raw)
        config = amended(whole, **whole.text_config | {"final_logit_softcapping": None})
        config.tie_word_embeddings = whole.tie_word_embeddings
        config.target_aux_layers = (target.num_hidden_layers,)
        require_same("hidden size", config.backbone_hidden_size, target.hidden_size)
        require_same("vocabulary", config.vocab_size, target.vocab_size)
        for kind in sorted({*_KINDS, *config.layer_types}):
            require_same(
                f"{kind} (KV heads, head size, window)", _cache_of(config, kind), _cache_of(target, kind)
            )
        return Design(config)

    @staticmethod
    def shared_kv_layers(target: Model) -> list[int]:
        return [cast(Gemma4, target).last_cache[kind] for kind in _KINDS]

    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        super().__init__(config, weights)
        self.input_hidden_size = width = config.backbone_hidden_size
        self._embedding_scale = torch.tensor(width**0.5).to(weights.dtype).item()
        self.before = Linear.whole(weights, "pre_projection", config.hidden_size, 2 * width)
        self.gemma = Gemma4(config, weights, context + 1)
        self.gemma.last_cache = {kind: index for index, kind in enumerate(_KINDS)}
        self.after = Linear.whole(weights, "post_projection", width, config.hidden_size)
        self.clusters = _Clusters(config, weights) if config.use_ordered_embeddings else None

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        assert inputs.hidden_states is not None
        embedded = (
            self.kernels.embed(inputs.token_ids, self.target_embeddings.embedding) * self._embedding_scale
        )
        x = self.before(torch.cat([embedded, inputs.hidden_states], dim=1))
        # Its queries are rotated as the anchor's, as in transformers, though they see only the keys before.
        hidden, _ = self.gemma.run(x, inputs._replace(positions=inputs.positions + 1))
        return hidden, [self.after(hidden) for _ in aux_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.gemma.logits(hidden)
        return logits.masked_fill(~self.clusters.allowed(hidden), -torch.inf) if self.clusters else logits


class _Clusters:
    """Only the tokens of the likeliest clusters are candidates."""

    def __init__(self, config: Any, weights: Weights) -> None:
        count, self._chosen = config.num_centroids, config.centroid_intermediate_top_k
        self._centroids = Linear.whole(weights, "masked_embedding.centroids", count, config.hidden_size)
        ordering = weights.tensor("masked_embedding.token_ordering", (config.vocab_size,), torch.int64)
        self._cluster_of = ordering.argsort() * count // config.vocab_size

    def allowed(self, hidden: Tensor) -> Tensor:
        scores = self._centroids(hidden)
        return (scores >= scores.topk(self._chosen).values[:, -1:])[:, self._cluster_of]
