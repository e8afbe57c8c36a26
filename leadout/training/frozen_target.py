"""The parts of the target that training needs: its embedding, its LM head and statistics of its outputs."""

from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.checkpoint import Checkpoint
from leadout.kernels.interface import Matrix
from leadout.training.feature_cache import Example
from leadout.training.kernels import TrainingKernels
from leadout.training.weights import dense_values

# The samples over which magnitudes are measured.
_RMS_EXAMPLES = 32
_RMS_EMBEDDING_ROWS = 4096


class FrozenTarget:
    """The target without its decoder layers, whose outputs are stored with the examples."""

    def __init__(self, checkpoint: Checkpoint, examples: Iterable[Example], device: torch.device) -> None:
        """Load the embedding and the LM head, and measure the hidden states of the first `examples`."""
        self.checkpoint = checkpoint
        self.kernels = TrainingKernels(device)
        self.embedding = self.load_matrix(checkpoint, "model.embed_tokens.weight")
        if checkpoint.config.tie_word_embeddings:
            self.lm_head = self.embedding
        else:
            self.lm_head = self.load_matrix(checkpoint, "lm_head.weight")
        self.embedding_rms = self.embedding[:_RMS_EMBEDDING_ROWS].float().square().mean().sqrt().item()
        self.hidden_state_rms = _hidden_state_rms(examples).to(device)
        self.tokens_by_frequency = torch.arange(checkpoint.config.vocab_size)

    def count_tokens(self, replies: Iterable[list[int]]) -> None:
        """Order `tokens_by_frequency` by these replies, with the most frequent first."""
        counts = torch.zeros(len(self.tokens_by_frequency))
        for reply in replies:
            counts.index_add_(0, torch.tensor(reply), torch.ones(len(reply)))
        # Among equals the lower id comes first, which in most vocabularies is the commoner token.
        self.tokens_by_frequency = counts.argsort(descending=True, stable=True)

    def load_matrix(self, checkpoint: Checkpoint, name: str) -> Tensor:
        """Load one whole matrix onto the device, from the target's checkpoint or from a drafter's."""
        num_rows, num_columns = checkpoint.fetch_weights().shapes[name]
        weights = checkpoint.weights(self.kernels, TensorParallelGroup())  # type: ignore[arg-type]
        return dense_values(weights.matrix({name: Shard.whole(num_rows)}, Shard.whole(num_columns)))

    def compute_logits(self, final_hidden_states: Tensor, token_ids: Tensor) -> Tensor:
        """The target's logits for `token_ids` only: [..., hidden size] to [..., len(token_ids)]."""
        logits = self.kernels.linear(final_hidden_states, Matrix(self.lm_head[token_ids], len(token_ids)))
        return soft_cap(logits, self.checkpoint.config)


def soft_cap(logits: Tensor, config: object) -> Tensor:
    """Apply the config's `final_logit_softcapping`, if it has one."""
    cap = getattr(config, "final_logit_softcapping", None)
    if not cap:
        return logits
    return cap * (logits / cap).tanh()


def _hidden_state_rms(examples: Iterable[Example]) -> Tensor:
    """The root mean square of each channel of the hidden states during replies: [layers, hidden size]."""
    mean_squares = []
    for example in islice(examples, _RMS_EXAMPLES):
        mean_squares.append(example.hidden_states[example.prompt_length - 1 :].float().square().mean(0))
    return torch.stack(mean_squares).mean(0).sqrt() + 1e-6
