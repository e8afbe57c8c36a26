"""DFlash in training: it fills in a block of mask tokens in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.models.layers.rope import rope_table
from leadout.training.feature_cache import Example
from leadout.training.frozen_target import soft_cap
from leadout.training.methods.base import TrainableDrafter
from leadout.training.methods.tree_inputs import TreeInputs

# So that at first the biases, and not the weights, decide where a head attends.
_ATTENTION_INIT_GAINS = {
    "q_proj.weight": 0.5,
    "k_proj.weight": 0.5,
    "q_norm.weight": 1.2,
    "k_norm.weight": 1.2,
}
_ATTENTION_BIAS_GAIN = 3


class TrainableDFlash(TrainableDrafter):
    """Trains DFlash: one pass caches the context, and another fills in the block after every anchor."""

    def forward(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network = self._build_network(examples)
        inputs = TreeInputs(network, examples, anchors)
        network.precompute_context_kv(
            inputs.trunk(hidden_states=self._project_hidden_states(network, examples))
        )
        rows_per_block = self.block_size + 1  # the anchor, and a mask for each draft token
        blocks = inputs.branches(torch.arange(rows_per_block))
        blocks.token_ids.view(-1, rows_per_block)[:, 1:] = network.mask_token
        hidden_states, _ = network.forward(blocks)
        return hidden_states.unflatten(0, (-1, rows_per_block))[:, 1:]

    def scale_logits(self, logits: Tensor) -> Tensor:
        return soft_cap(logits * getattr(self._config, "output_multiplier", 1.0), self._config)

    def _set_up_frozen_weights(self) -> dict[str, Tensor]:
        self.lm_heads = [self.target.lm_head] * self.block_size
        return {}  # it is served with the target's own embedding and LM head

    def _residual_init_scale(self) -> float:
        return self.target.embedding_rms

    def _init_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Start each attention head looking a fixed distance back, through the query and key biases.

        Mask tokens are all alike until they attend. Left to find such heads for itself, a network needs many
        times the steps.
        """
        local_name = name.rpartition("self_attn.")[2]
        if local_name not in ("q_proj.bias", "k_proj.bias"):
            return super()._init_weight(name, shape) * _ATTENTION_INIT_GAINS.get(local_name, 1)
        num_heads = shape[0] // self._config.head_dim
        if local_name == "q_proj.bias":
            return self._positional_bias(1 + torch.arange(num_heads) % (self.block_size + 1))
        return self._positional_bias(torch.zeros(num_heads, dtype=torch.int64))

    def _positional_bias(self, distances: Tensor) -> Tensor:
        """A bias, [heads * head size], that RoPE has turned back by each head's distance."""
        head_dim = self._config.head_dim
        cos, sin = rope_table(self._config, self.block_size + 2)[distances].chunk(2, dim=1)
        high_frequency = torch.arange(head_dim // 2) < head_dim // 6  # the low ones are left for content
        bias = torch.cat([cos * high_frequency, -sin * high_frequency], dim=1)
        return _ATTENTION_BIAS_GAIN * bias.flatten()
