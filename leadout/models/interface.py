"""What the engine asks of a model, be it a target or a drafter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from leadout.kernels.interface import Batch, DeltaShape


class KVShape(NamedTuple):
    heads: int
    head_size: int
    window: int = 0  # of a sliding layer


CacheShape = KVShape | DeltaShape


class LayerCache(NamedTuple):
    """What one layer keeps, and the batch with the slots and page tables of that kind of layer."""

    batch: Batch
    store: Any  # KVPages or DeltaStates, as its shape asked


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    cache: Sequence[LayerCache]  # one for each of the model's `cache_shapes`
    hidden_states: Tensor | None = None  # for a drafter that reads them, a row for each token


class Model(Protocol):
    hidden_size: int
    cache_shapes: Sequence[CacheShape]  # this rank's, for each layer that keeps anything
    input_hidden_size: int = 0  # the width of `Inputs.features`, if it reads them
    aux_layers: Sequence[int] = ()  # at which a drafter's own features are wanted
    capturable: bool = True  # whether a graph can replay it

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Caches the tokens. Returns their final hidden states, and their features at each tap.

        Taps count as transformers' `hidden_states` do: tap j is the residual stream as it enters layer j,
        and the one after the last layer is the final hidden state.
        """

    def logits(self, hidden: Tensor) -> Tensor: ...
