"""Medusa: one head for each draft position, all of which take the target's final hidden state."""

import re
from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.drafters.detection import RawConfig
from leadout.models.drafters.network import DraftNetwork, DraftNetworkConfig, require_same, require_vocabulary
from leadout.models.hf_config import with_overrides
from leadout.models.layers.linear import Linear

# A checkpoint may hold the whole target too, under "model.".
_WEIGHTS_MAPPER = WeightsMapper({"medusa_head.": ""}, skip_prefixes=("model.",))


class Medusa(DraftNetwork):
    """Medusa's heads, each of which predicts one draft position from the target's final hidden state.

    A head is some residual blocks, stored as "<head>.<block>.linear", and then an LM head, stored as
    "<head>.<number of blocks>".
    """

    draft_style = "heads"
    hidden_state_window = 1
    cache_shapes = ()

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        if source:
            num_heads, num_blocks, vocab_size = _read_layout(source, target_config)
        else:
            num_heads = num_speculative_tokens
            num_blocks = int(raw_config.get("medusa_num_layers", 1))
            vocab_size = target_config.vocab_size
        if num_speculative_tokens > num_heads:
            raise StartupError(
                f"it has {num_heads} heads, and num_speculative_tokens is {num_speculative_tokens}."
            )
        config = with_overrides(
            target_config,
            medusa_num_heads=num_speculative_tokens,
            medusa_num_layers=num_blocks,
            medusa_vocab_size=vocab_size,
            target_aux_layers=(target_config.num_hidden_layers,),
            quantization_config=None,
        )
        unused_heads = tuple(f"{head}." for head in range(num_speculative_tokens, num_heads))
        mapper = _WEIGHTS_MAPPER._replace(skip_prefixes=_WEIGHTS_MAPPER.skip_prefixes + unused_heads)
        return DraftNetworkConfig(config, mapper)

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights)
        num_blocks = config.medusa_num_layers
        size = config.hidden_size
        self._vocab_size = config.vocab_size
        self.blocks = [
            [
                Linear.replicated(weights, f"{head}.{block}.linear", size, size, bias=True)
                for block in range(num_blocks)
            ]
            for head in range(config.medusa_num_heads)
        ]
        self.lm_heads = [
            Linear.replicated(weights, f"{head}.{num_blocks}", config.medusa_vocab_size, size)
            for head in range(config.medusa_num_heads)
        ]

    def hidden(self, hidden_states: Tensor, head: int) -> Tensor:
        """Run one head's residual blocks: [rows, hidden size] -> [rows, hidden size]."""
        x = hidden_states
        for block in self.blocks[head]:
            x = x + self.kernels.activate(block(x), "silu")
        return x

    def logits_by_head(self, hidden_states: Tensor, num_heads: int) -> Tensor:
        """The logits of the first heads: [rows, hidden size] -> [rows, num_heads, vocabulary].

        From the hidden state that the target sampled a token from, head k predicts k + 1 tokens further.
        """
        logits = [self.lm_heads[head](self.hidden(hidden_states, head)) for head in range(num_heads)]
        return torch.stack([head_logits[:, : self._vocab_size] for head_logits in logits], dim=1)


def _read_layout(source: Source, target_config: Any) -> tuple[int, int, int]:
    """Count the heads in the weight files, and a head's blocks and tokens. They must suit the target."""
    # Published configs understate the number of heads, so everything is read off the tensors.
    shapes = TensorFiles(source.weight_files(), _WEIGHTS_MAPPER).shapes
    num_heads = len({name.partition(".")[0] for name in shapes if re.match(r"\d+\.", name)})
    num_blocks = 0
    while f"0.{num_blocks}.linear.weight" in shapes:
        num_blocks += 1
    lm_head_shape = shapes.get(f"0.{num_blocks}.weight", ())
    if len(lm_head_shape) != 2:
        raise StartupError(f"it lacks the matrix 0.{num_blocks}.weight, which ends its first head.")

    vocab_size, hidden_size = lm_head_shape
    require_same("hidden size", hidden_size, target_config.hidden_size)
    require_vocabulary(vocab_size, target_config)
    return num_heads, num_blocks, vocab_size
