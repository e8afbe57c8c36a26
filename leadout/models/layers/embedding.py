"""The input embedding and the LM head."""

from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.loader.weights import Weights


class Embedding:
    """A matrix of [vocabulary, hidden size], sharded by token: an input embedding, an LM head, or both.

    `scale` multiplies the embeddings, but not the logits.
    """

    def __init__(self, weights: Weights, name: str, config: Any, scale: float = 1.0) -> None:
        self.kernels = weights.kernels
        self.group = weights.group
        self.scale = scale
        self.vocab_shard = self.group.shard(config.vocab_size)
        self.matrix = weights.matrix({f"{name}.weight": self.vocab_shard}, Shard.whole(config.hidden_size))

    def embed(self, token_ids: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden size]"""
        if self.group.size == 1:
            embeddings = self.kernels.embed(token_ids, self.matrix)
        else:
            # Each rank looks up the tokens in its shard, and contributes zeros for the others.
            in_shard = (token_ids >= self.vocab_shard.start) & (token_ids < self.vocab_shard.stop)
            local_ids = (token_ids - self.vocab_shard.start) * in_shard
            embeddings = self.kernels.embed(local_ids, self.matrix)
            embeddings = self.group.all_reduce(embeddings * in_shard[:, None])
        return embeddings if self.scale == 1 else embeddings * self.scale

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden size] -> [rows, vocabulary], gathered from all the ranks."""
        local_logits = self.kernels.linear(hidden, self.matrix)
        return self.group.all_gather(local_logits, self.vocab_shard.total)
