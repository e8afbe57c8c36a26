"""RoPE, and the ways of stretching it over a longer context."""

from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError

# The other kinds change their frequencies as a sequence grows, which a shared cache cannot follow.
_STATIC_SCALINGS = ("linear", "llama3", "yarn")
_POSITIONS_AT_ONCE = 4096


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def longest_context(config: Any) -> int:
    """Qwen's way to turn YaRN on leaves max_position_embeddings as it was."""
    match getattr(config, "rope_parameters", None):
        case {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained} if factor:
            return max(config.max_position_embeddings, int(factor * trained))
        case {"rope_type": "longrope", "original_max_position_embeddings": trained}:
            return trained  # beyond it, the keys already cached would have to turn differently
    return config.max_position_embeddings


def rope_table(config: Any, context: int) -> Tensor:
    """RoPE's cosines, then its sines, for each position."""
    frequencies, gain = _frequencies(config)
    table = torch.empty(context, 2 * len(frequencies))
    for positions in torch.arange(context).split(_POSITIONS_AT_ONCE):
        # The angles round to float32 as they did in training.
        angles = torch.outer(positions.float(), frequencies).double()
        table[positions] = (gain * torch.cat([angles.cos(), angles.sin()], dim=-1)).float()
    return table


def _frequencies(config: Any) -> tuple[Tensor, float]:
    # In text, all three axes of a multimodal rotation have the same position.
    rope = {key: value for key, value in config.rope_parameters.items() if not key.startswith("mrope")}
    kind, size = rope["rope_type"], head_size_of(config)
    rotated = int(size * rope.get("partial_rotary_factor", 1.0))
    if kind == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated), 1.0
    if kind == "proportional":  # pairs span the whole head, and the slower ones stand still
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
        frequencies[rotated // 2 :] = 0
        return frequencies / rope.get("factor", 1.0), 1.0
    if kind not in _STATIC_SCALINGS:
        raise StartupError(f"RoPE scaling of type {kind} is not supported.")
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    keys = {"head_dim": size, "max_position_embeddings": longest_context(config), "rope_parameters": rope}
    return ROPE_INIT_FUNCTIONS[kind](LlamaConfig.from_dict(keys))
