"""The model families. A new one is a file in this folder and a line in the table."""

from collections.abc import Callable
from typing import Any

from leadout.engine.models.interface import Model
from leadout.engine.models.llama import Llama
from leadout.engine.weights import Weights

# Each is called with the config's keys as attributes, the weights, and the longest context that it will see.
ARCHITECTURES: dict[str, Callable[[Any, Weights, int], Model]] = {
    "LlamaForCausalLM": Llama,
}
