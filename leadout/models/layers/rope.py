"""RoPE's table of cosines and sines, and the scalings that stretch it over a longer context."""

from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.models.hf_config import get_head_size

# The other scalings change their frequencies as a sequence grows, which cached keys cannot follow.
_STATIC_SCALINGS = ("linear", "llama3", "yarn")
_POSITIONS_PER_CHUNK = 4096  # bounds the float64 temporaries


def get_max_model_len(config: Any) -> int:
    """The longest sequence that a model supports, given its RoPE scaling."""
    match getattr(config, "rope_parameters", None):
        case {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": trained} if factor:
            # Qwen's instructions for turning YaRN on leave max_position_embeddings as it was.
            return max(config.max_position_embeddings, int(factor * trained))
        case {"rope_type": "longrope", "original_max_position_embeddings": trained}:
            # Beyond this length, the keys that are already cached would need other frequencies.
            return trained
    return config.max_position_embeddings


def rope_table(config: Any, max_model_len: int) -> Tensor:
    """RoPE's cosines and then its sines for each position, [max_model_len, rotary dim], on the CPU."""
    inv_freq, attention_factor = _inverse_frequencies(config)
    if hasattr(config, "rope_frequency_divisors"):  # how a GGUF file holds Llama 3.1's scaling
        if len(config.rope_frequency_divisors) != len(inv_freq):
            raise StartupError(f"rope_freqs.weight must have {len(inv_freq)} values.")
        inv_freq = inv_freq / torch.tensor(config.rope_frequency_divisors)
    table = torch.empty(max_model_len, 2 * len(inv_freq))
    for positions in torch.arange(max_model_len).split(_POSITIONS_PER_CHUNK):
        # The angles are rounded to float32, as they were in training.
        angles = torch.outer(positions.float(), inv_freq).double()
        cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
        table[positions] = (attention_factor * cos_sin).float()
    return table


def _inverse_frequencies(config: Any) -> tuple[Tensor, float]:
    """The angle for each pair of dimensions at position 1, and the factor for the cosines and sines."""
    # For text, the three axes of multimodal RoPE share one position, so it is plain RoPE.
    rope = {key: value for key, value in config.rope_parameters.items() if not key.startswith("mrope")}
    rope_type = rope["rope_type"]
    head_size = get_head_size(config)
    rotary_dim = int(head_size * rope.get("partial_rotary_factor", 1.0))
    if rope_type == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim), 1.0
    if rope_type == "proportional":
        # The pairs span the whole head, and those beyond rotary_dim do not rotate.
        inv_freq = 1 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
        inv_freq[rotary_dim // 2 :] = 0
        return inv_freq / rope.get("factor", 1.0), 1.0
    if rope_type not in _STATIC_SCALINGS:
        raise StartupError(f"RoPE scaling of type {rope_type} is not supported.")

    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    llama_config = LlamaConfig.from_dict(
        {"head_dim": head_size, "max_position_embeddings": get_max_model_len(config), "rope_parameters": rope}
    )
    return ROPE_INIT_FUNCTIONS[rope_type](llama_config)
