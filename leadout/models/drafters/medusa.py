"""Medusa: a head for each later position, all of which read the target's last hidden state."""

import re
from itertools import count
from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.tensor_files import Naming, TensorFiles
from leadout.loader.weights import Weights
from leadout.models.drafters.detection import Raw
from leadout.models.drafters.network import Design, DraftNetwork, require_same
from leadout.models.layers.basic import Linear, amended

_NAMING = Naming({"medusa_head.": ""}, foreign=("model.",))


class Medusa(DraftNetwork):
    draft_style = "heads"
    hidden_state_window = 1
    cache_shapes = ()

    @staticmethod
    def design(source: Source, raw: Raw, target: Any, guesses: int) -> Design:
        """Heads are counted from the tensors, because published configs understate them."""
        stored = TensorFiles(source.weight_files(), _NAMING).shapes
        heads = len({name.partition(".")[0] for name in stored if re.match(r"\d+\.", name)})
        blocks = next(block for block in count() if f"0.{block}.linear.weight" not in stored)
        if len(shape := stored.get(f"0.{blocks}.weight", ())) != 2:
            raise StartupError(f"it lacks the matrix 0.{blocks}.weight, which ends its first head.")
        require_same("hidden size", shape[1], target.hidden_size)
        require_same("vocabulary", shape[0], target.vocab_size)
        if guesses > heads:
            raise StartupError(f"it has {heads} heads, and num_speculative_tokens is {guesses}.")
        config = amended(
            target,
            medusa_num_heads=guesses,
            medusa_num_layers=blocks,
            target_aux_layers=(target.num_hidden_layers,),
            quantization_config=None,
        )
        unused = (f"{head}." for head in range(guesses, heads))
        return Design(config, _NAMING._replace(foreign=(*_NAMING.foreign, *unused)))

    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        super().__init__(config, weights)
        heads, blocks, width = range(config.medusa_num_heads), config.medusa_num_layers, config.hidden_size
        self.blocks = [
            [Linear.whole(weights, f"{head}.{block}.linear", width, width, True) for block in range(blocks)]
            for head in heads
        ]
        self.heads = [Linear.whole(weights, f"{head}.{blocks}", config.vocab_size, width) for head in heads]

    def hidden(self, features: Tensor, head: int) -> Tensor:
        for block in self.blocks[head]:
            features = features + self.kernels.activate(block(features), "silu")
        return features

    def logits_by_head(self, features: Tensor, heads: int) -> Tensor:
        """[rows, heads, vocabulary]. From the state before the anchor, head k predicts k + 1 past that."""
        return torch.stack([self.heads[head](self.hidden(features, head)) for head in range(heads)], dim=1)
