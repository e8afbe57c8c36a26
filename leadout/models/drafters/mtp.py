"""The multi-token prediction (MTP) head in Qwen3.5 and 3.6 checkpoints: one layer of the target's shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.drafters.detection import RawConfig
from leadout.models.drafters.network import DraftNetwork, DraftNetworkConfig
from leadout.models.interface import Inputs
from leadout.models.layers.linear import Linear
from leadout.models.layers.norm import FusedAddRMSNorm, RMSNorm
from leadout.models.layers.rope import rope_table
from leadout.models.qwen3_5 import qwen3_5_layer, with_zero_centred_norms


def declares_mtp_head(target_config: Any) -> bool:
    """Whether a target's config declares an MTP head. Its files may still lack the weights."""
    is_qwen3_5 = target_config.model_type.startswith("qwen3_5")
    return is_qwen3_5 and bool(getattr(target_config, "mtp_num_hidden_layers", 0))


class Qwen3_5MTP(DraftNetwork):
    """Qwen's MTP head, which predicts token i + 2 from final hidden state i and token i + 1."""

    draft_style = "autoregressive"
    uses_target_head = True
    prefix_lookahead_pages = 1
    aux_layers = (1,)  # its own final hidden state takes the place of the target's in the next pass

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        if not declares_mtp_head(target_config):
            raise StartupError(
                "it has no MTP head. For Gemma 4, name its assistant as speculative_config.model."
            )
        has_own_embeddings = getattr(target_config, "mtp_use_dedicated_embeddings", False)
        if target_config.mtp_num_hidden_layers > 1 or has_own_embeddings:
            raise StartupError(
                "its MTP head has several layers or its own embeddings, which is not supported."
            )
        config = with_zero_centred_norms(target_config)
        config.target_aux_layers = (target_config.num_hidden_layers,)
        return DraftNetworkConfig(config, WeightsMapper(skip_prefixes=(), only_prefixes=("mtp.",)))

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights)
        self.input_hidden_size = config.hidden_size
        self.pre_fc_norm_embedding = RMSNorm(weights, "mtp.pre_fc_norm_embedding", config)
        self.pre_fc_norm_hidden = RMSNorm(weights, "mtp.pre_fc_norm_hidden", config)
        self.fc = Linear.replicated(weights, "mtp.fc", config.hidden_size, 2 * config.hidden_size)
        self.layer = qwen3_5_layer(weights, "mtp.layers.0", config)
        self.norm = FusedAddRMSNorm(weights, "mtp.norm", config)
        assert self.layer.self_attn.cache_shape is not None
        self.cache_shapes = [self.layer.self_attn.cache_shape]
        self.cos_sin_cache = rope_table(config, max_model_len).to(self.kernels.device)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        assert inputs.hidden_states is not None
        embeddings = self.kernels.embed(inputs.token_ids, self.target_embeddings.embedding)
        embeddings = self.pre_fc_norm_embedding(embeddings)
        hidden_states = self.pre_fc_norm_hidden(inputs.hidden_states)
        x = self.fc(torch.cat([embeddings, hidden_states], dim=1))
        cos_sin = self.cos_sin_cache[inputs.positions]
        x, residual = self.layer(x, torch.zeros_like(x), cos_sin, inputs.cache[0])
        hidden = self.norm(x, residual)
        return hidden, [hidden for _ in aux_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.target_embeddings.head)
