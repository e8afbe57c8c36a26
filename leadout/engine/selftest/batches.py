"""The inputs of one layer of the reference model, for the items that call its kernels directly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.engine.selftest.configs import Pair
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Batch, DeltaShape


class LayerShapes(NamedTuple):
    """The sizes of the layers of a Qwen3.6 model."""

    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    delta: DeltaShape

    @classmethod
    def of(cls, pair: Pair) -> "LayerShapes":
        config = pair.target.get("text_config", pair.target)
        delta = DeltaShape(
            config["linear_num_key_heads"],
            config["linear_num_value_heads"],
            config["linear_key_head_dim"],
            config["linear_value_head_dim"],
            config["linear_conv_kernel_dim"],
        )
        return cls(
            config["hidden_size"],
            config["intermediate_size"],
            config["num_attention_heads"],
            config["num_key_value_heads"],
            config["head_dim"],
            delta,
        )


def pages_for(num_tokens: int) -> int:
    return math.ceil(num_tokens / PAGE_SIZE)


def one_sequence(page_table: Tensor, num_cached: int, num_tokens: int, device: torch.device) -> Batch:
    """Return the batch of a sequence that adds `num_tokens` to those that are cached on `page_table`."""
    positions = torch.arange(num_cached, num_cached + num_tokens)
    slots = page_table[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    fields = torch.zeros_like(positions), positions, slots, torch.tensor([0, num_tokens]), page_table[None]
    return Batch(*(field.to(device) for field in fields))
