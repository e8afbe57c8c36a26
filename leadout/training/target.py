"""What a drafter takes from its target while it learns. The target itself is not loaded."""

from itertools import islice

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.checkpoint import Checkpoint
from leadout.kernels.interface import Matrix
from leadout.training.cache import FeatureCache
from leadout.training.trainable import TrainingKernels

_MEASURED = 32  # examples


class Target:
    def __init__(self, checkpoint: Checkpoint, cache: FeatureCache, device: torch.device) -> None:
        self.checkpoint, self.kernels, config = checkpoint, TrainingKernels(device), checkpoint.config
        self.embedding = self.head = self.table(checkpoint, "model.embed_tokens.weight")
        if not config.tie_word_embeddings:
            self.head = self.table(checkpoint, "lm_head.weight")
        self.embedding_size = self.embedding[:4096].float().square().mean().sqrt().item()
        counts = torch.zeros(config.vocab_size)
        for reply in cache.replies():
            counts.index_add_(0, torch.tensor(reply), torch.ones(len(reply)))
        # Among equals the lower id comes first, which in most vocabularies is the commoner token.
        self.by_frequency = counts.argsort(descending=True, stable=True)
        examples = map(cache.__getitem__, islice(cache.numbers(held_out=False), _MEASURED))
        squares = [each.features[each.prompt_length - 1 :].float().square().mean(0) for each in examples]
        self.feature_sizes = (torch.stack(squares).mean(0).sqrt() + 1e-6).to(device)  # [taps, width]

    def table(self, checkpoint: Checkpoint, name: str) -> Tensor:
        rows, columns = map(Shard.whole, checkpoint.fetch_weights().shapes[name])
        return checkpoint.weights(self.kernels, TensorParallelGroup()).matrix({name: rows}, columns).data  # type: ignore[arg-type]

    def logits(self, final: Tensor, tokens: Tensor) -> Tensor:
        return capped(
            self.kernels.linear(final, Matrix(self.head[tokens], len(tokens))), self.checkpoint.config
        )


def capped(logits: Tensor, config: object) -> Tensor:
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * (logits / cap).tanh() if cap else logits
