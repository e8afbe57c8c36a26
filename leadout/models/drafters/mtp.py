"""The multi-token prediction head that Qwen3.5 and 3.6 carry: one more layer, of the target's own shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.tensor_files import Naming
from leadout.loader.weights import Weights
from leadout.models.drafters.detection import Raw
from leadout.models.drafters.network import Design, DraftNetwork
from leadout.models.interface import Inputs
from leadout.models.layers.basic import AddNorm, Linear, Norm, amended
from leadout.models.layers.rope import rope_table
from leadout.models.qwen3_5 import qwen3_5_layer, zero_centred


def is_declared(target: Any) -> bool:
    return target.model_type.startswith("qwen3_5") and bool(getattr(target, "mtp_num_hidden_layers", 0))


class Mtp(DraftNetwork):
    """A row is a position's final hidden state and the next token, and predicts the token after that."""

    draft_style = "autoregressive"
    prefix_lookahead_pages = 1
    aux_layers = (1,)  # its own final hidden state, which stands in for the target's in its next guess

    @staticmethod
    def design(source: Source, raw: Raw, target: Any, guesses: int) -> Design:
        if not is_declared(target):
            raise StartupError(
                "it has no MTP head. For Gemma 4, name its assistant as speculative_config.model."
            )
        if target.mtp_num_hidden_layers > 1 or getattr(target, "mtp_use_dedicated_embeddings", False):
            raise StartupError(
                "its MTP head has several layers or its own embeddings, which is not supported."
            )
        config = amended(zero_centred(target), target_aux_layers=(target.num_hidden_layers,))
        return Design(config, Naming(foreign=(), only=("mtp.",)))

    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        super().__init__(config, weights)
        self.input_hidden_size = width = config.hidden_size
        self.embedding_norm = Norm(weights, "mtp.pre_fc_norm_embedding", config)
        self.feature_norm = Norm(weights, "mtp.pre_fc_norm_hidden", config)
        self.fc = Linear.whole(weights, "mtp.fc", width, 2 * width)
        self.layer = qwen3_5_layer(weights, "mtp.layers.0", config)
        self.norm = AddNorm(weights, "mtp.norm", config)
        self.cache_shapes = [shape] if (shape := self.layer.attention.cache_shape) else []
        self.rotations = rope_table(config, context).to(self.kernels.device)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        assert inputs.hidden_states is not None
        embedded = self.kernels.embed(inputs.token_ids, self.target_embeddings.embedding)
        x = self.fc(
            torch.cat([self.embedding_norm(embedded), self.feature_norm(inputs.hidden_states)], dim=1)
        )
        hidden = self.norm(
            *self.layer(x, torch.zeros_like(x), self.rotations[inputs.positions], *inputs.cache)
        )
        return hidden, [hidden] * len(aux_layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.target_embeddings.head)
