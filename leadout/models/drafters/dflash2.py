"""What DFlash 2 adds to DFlash: convolutions along the block, and a selector among each slot's candidates."""

from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.loader.weights import Weights
from leadout.models.decoder import DecoderLayer
from leadout.models.interface import LayerCache
from leadout.models.layers.attention import Attention
from leadout.models.layers.linear import Linear


class _DynamicConvolution:
    """Causal convolutions of a sublayer's input and of its output, whose coefficients the input decides."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self._kernel_size = config.conv_kernel_size
        self._num_groups = config.hidden_size // config.conv_group_size
        base = weights.tensor(f"{name}.base_kernel", (2, self._kernel_size, config.hidden_size))
        self._base = base.unflatten(2, (self._num_groups, -1))
        num_coefficients = 2 * self._kernel_size * self._num_groups
        self._projection = Linear.replicated(
            weights, f"{name}.kernel_projection", num_coefficients, config.hidden_size
        )

    def coefficients(self, x: Tensor, places_in_block: Tensor) -> tuple[Tensor, ...]:
        """The coefficients for the input and for the output, each [tokens, kernel size, groups, group size].

        They are 0 for the taps that would reach before a token's block.
        """
        by_group = self._projection(x).view(len(x), 2, self._kernel_size, self._num_groups, 1)
        taps = torch.arange(self._kernel_size, device=x.device)
        is_in_block = taps <= places_in_block[:, None]
        return ((self._base + by_group) * is_in_block[:, None, :, None, None]).unbind(1)

    def __call__(self, x: Tensor, coefficients: Tensor) -> Tensor:
        """Convolve `x`, [tokens, hidden size], along the tokens."""
        groups = x.unflatten(1, (self._num_groups, -1))
        total = coefficients[:, 0] * groups
        for tap in range(1, min(self._kernel_size, len(x))):
            total[tap:].addcmul_(coefficients[tap:, tap], groups[:-tap])
        return total.flatten(1)


class ConvolvingLayer(DecoderLayer):
    """A decoder layer with a dynamic convolution before and after its attention, and its MLP."""

    def __init__(self, weights: Weights, name: str, config: Any, attention: Attention) -> None:
        super().__init__(weights, name, config, attention)
        self._attention_conv = _DynamicConvolution(weights, f"{name}.attention_conv", config)
        self._mlp_conv = _DynamicConvolution(weights, f"{name}.mlp_conv", config)

    def __call__(
        self, x: Tensor, residual: Tensor, cos_sin: Tensor, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        places = _places_in_block(cache.batch.starts, len(x))
        x = self.input_layernorm(x, residual)
        before, after = self._attention_conv.coefficients(x, places)
        x = self.self_attn(self._attention_conv(x, before), cos_sin, cache)
        x = self._attention_conv(x, after)

        x = self.post_attention_layernorm(x, residual)
        before, after = self._mlp_conv.coefficients(x, places)
        x = self.mlp(self._mlp_conv(x, before))
        return self._mlp_conv(x, after), residual


class CandidateSelector:
    """Rescores a slot's likeliest tokens by how well each follows the token before it."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._kernels = weights.kernels
        self._top_k = min(config.selector_top_k, config.vocab_size)
        vocabulary = Shard.whole(config.vocab_size)
        rank = Shard.whole(config.selector_rank)
        self._predecessors = weights.matrix({"candidate_selector.predecessor_codebook": vocabulary}, rank)
        self._successors = weights.matrix({"candidate_selector.successor_codebook": vocabulary}, rank)
        self._projection = Linear.replicated(
            weights, "candidate_selector.hidden_projection", config.selector_rank, config.hidden_size
        )

    def __call__(self, logits: Tensor, hidden: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return one slot's logits, [blocks, vocabulary], with -inf for every token that is no candidate."""
        scores, candidates = logits.topk(self._top_k, sorted=False)
        context = self._kernels.embed(previous_tokens, self._predecessors) * self._projection(hidden)
        successors = self._kernels.embed(candidates.flatten(), self._successors).unflatten(
            0, candidates.shape
        )
        scores = scores + (successors * context[:, None]).sum(2)
        return logits.new_full(logits.shape, -torch.inf).scatter_(1, candidates, scores)


def _places_in_block(starts: Tensor, num_tokens: int) -> Tensor:
    """How many tokens of its own sequence come before each token of a ragged batch, [tokens]."""
    tokens = torch.arange(num_tokens, device=starts.device)
    sequences = torch.searchsorted(starts, tokens, right=True) - 1
    return tokens - starts[sequences]
