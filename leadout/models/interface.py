"""What the engine needs from a model, whether it is a target or a drafter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from leadout.kernels.interface import Batch, DeltaShape, SamplingMetadata


class KVShape(NamedTuple):
    """What an attention layer caches for each token, on this rank."""

    heads: int  # KV heads
    head_size: int
    window: int = 0  # the sliding window, or 0 for full attention


CacheShape = KVShape | DeltaShape


class LayerCache(NamedTuple):
    """One layer's cache, and where this pass reads and writes it."""

    batch: Batch  # with the slots and page tables of this kind of layer
    store: Any  # KVPages for a KVShape, and DeltaStates for a DeltaShape


class Inputs(NamedTuple):
    """The inputs of one forward pass. The tokens of all its sequences are concatenated."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    cache: Sequence[LayerCache]  # one for each of the model's `cache_shapes`
    hidden_states: Tensor | None = None  # [tokens, input_hidden_size], for a drafter that takes them


class InOrderSampler(Protocol):
    """A drafter's LM head and sampler together, which go through its blocks from left to right."""

    def __call__(
        self, hidden: Tensor, token_ids: Tensor, indices: Tensor, sampling: SamplingMetadata, vocab_size: int
    ) -> tuple[Tensor, Tensor]:
        """Return a token below `vocab_size`, and a confidence, for each of `indices`.

        `hidden` and `token_ids` have a row for each token of a pass, and `indices` picks those to sample
        from, a block at a time.
        """


class Model(Protocol):
    """One rank of a loaded model."""

    hidden_size: int
    cache_shapes: Sequence[CacheShape]  # for each layer that has a cache of its own
    input_hidden_size: int = 0  # the width of `Inputs.hidden_states`, or 0 if it takes none
    aux_layers: Sequence[int] = ()  # for a drafter, those whose hidden states feed its next draft token
    capturable: bool = True  # whether a CUDA graph can replay it
    # Set if a token's logits depend on the token sampled before it. It then takes the place of `logits`.
    in_order_sampler: InOrderSampler | None = None

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Run the tokens through the model, and write them to the cache.

        Returns the final hidden states, [tokens, hidden_size], and a list with the hidden states at each of
        `aux_layers`. These are numbered like transformers' `hidden_states`: j is the residual stream as it
        enters layer j, and the number of layers stands for the final, normalized hidden states.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """Logits, [rows, vocabulary], from final hidden states, [rows, hidden_size]."""
