"""The model families. A new one is a file in this folder and a line in the table."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from leadout.engine.models.llama import Llama
from leadout.engine.weights import Weights
from leadout.kernels.interface import Batch, KVPages


class Model(Protocol):
    hidden_size: int
    cache_shapes: list[tuple[int, int]]  # this rank's (KV heads, head size) for each layer

    def forward(self, batch: Batch, cache: Sequence[KVPages]) -> Tensor:
        """Cache the batch's tokens, and return their final hidden states."""

    def logits(self, hidden: Tensor) -> Tensor: ...


# Each is called with the config's keys as attributes, the weights, and the longest context that it will see.
ARCHITECTURES: dict[str, Callable[[Any, Weights, int], Model]] = {
    "LlamaForCausalLM": Llama,
}
