"""What DSpark adds to DFlash: a bias from the token before, and an estimate of each token's acceptance."""

from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.loader.weights import Weights
from leadout.models.layers.linear import Linear


class MarkovHead:
    """A low-rank table of logits for the token that follows each token."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._kernels = weights.kernels
        rows = {"markov_head.markov_w1.weight": Shard.whole(config.vocab_size)}
        self._table = weights.matrix(rows, Shard.whole(config.markov_rank))
        self.bias = Linear.replicated(
            weights, "markov_head.markov_w2", config.draft_vocab_size, config.markov_rank
        )

    def embed(self, previous_tokens: Tensor) -> Tensor:
        """[blocks] -> [blocks, rank], which `bias` turns into [blocks, the drafter's vocabulary]."""
        return self._kernels.embed(previous_tokens, self._table)


class ConfidenceHead:
    """Estimates the probability that the target accepts a draft token, if it accepts those before it."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._takes_markov_embedding = config.confidence_head_with_markov
        width = config.hidden_size + (config.markov_rank if self._takes_markov_embedding else 0)
        self._weight = weights.tensor("confidence_head.proj.weight", (1, width))
        self._bias = weights.tensor("confidence_head.proj.bias", (1,))

    def __call__(self, hidden: Tensor, markov_embedding: Tensor | None) -> Tensor:
        """[blocks, hidden size] and [blocks, rank] -> [blocks]"""
        features = hidden
        if self._takes_markov_embedding and markov_embedding is not None:
            features = torch.cat([hidden, markov_embedding], dim=1)
        return ((features * self._weight).sum(1) + self._bias).sigmoid()
