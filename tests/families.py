"""A tiny random checkpoint of each family and variant, written by transformers in the published layout."""

import json
import zlib
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.tiny import END, SHAPE, save

WINDOW = 20
SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 12,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 26}
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": WINDOW,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 9.0,
    "pad_token_id": END,
}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": SHAPE["vocab_size"],
}
GEMMA4_MOE = GEMMA4 | {
    "enable_moe_block": True,
    "top_k_experts": 2,
    "num_experts": 5,
    "moe_intermediate_size": 22,
}
GPT_OSS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": WINDOW,
    "rope_parameters": YARN | {"truncate": False},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
_QWEN_TOWER = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 8, "num_position_embeddings": 4}
# What a multimodal config has beside its text model's.
MULTIMODAL = {
    "mistral3": {"vision_config": _TOWER | {"model_type": "pixtral"}, "tie_word_embeddings": False},
    "qwen3_5": {"vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": _QWEN_TOWER},
    "gemma4": {"vision_config": _TOWER | {"position_embedding_size": 4}},
    "gemma4_unified": {"vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8}},
}

# For each family: transformers' class, and how its text model's config differs from SHAPE.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
    "mistral3": ("Mistral3ForConditionalGeneration", {"model_type": "mistral", "sliding_window": None}),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    # Without use_sliding_window, its sliding_window must have no effect.
    "qwen3": ("Qwen3ForCausalLM", {"rope_parameters": YARN, "sliding_window": WINDOW}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", QWEN3_5),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", QWEN3_5_MOE),  # experts in one tensor
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", QWEN3_5_MOE),  # a tensor for each expert
    "gemma4": ("Gemma4ForConditionalGeneration", GEMMA4),
    "gemma4_small": ("Gemma4ForCausalLM", GEMMA4_SMALL),
    "gemma4_moe": ("Gemma4ForCausalLM", GEMMA4_MOE),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", GEMMA4),
    "gpt_oss": ("GptOssForCausalLM", GPT_OSS),
    "gpt_oss_mxfp4": ("GptOssForCausalLM", GPT_OSS),
}


def random_model(family, seed=0, blur=0.0, **shape):
    """transformers' model of a family, with random weights. `shape` overrides keys of its text config.

    `blur` adds noise to the seed's weights. With a little, a model agrees with the unblurred one on some
    tokens, as a drafter does with its target.
    """
    architecture, differences = FAMILIES[family]
    keys = SHAPE | {"eos_token_id": END, "bos_token_id": None} | differences | shape
    if family in MULTIMODAL:
        keys = {"text_config": keys} | MULTIMODAL[family]
    model_class = getattr(transformers, architecture)
    config = model_class.config_class.from_dict(deepcopy(keys))
    # The other implementations of experts refuse odd sizes.
    model = model_class._from_config(config, experts_implementation="eager").eval()
    randomise(model, seed, blur, zero_centred="qwen3_5" in family)
    if family == "gpt_oss_mxfp4":
        for name, weight in model.named_parameters():
            if name.endswith("_proj"):
                blocks, scales = _random_mxfp4(name, weight, seed)
                weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    return model


def randomise(model, seed=0, blur=0.0, zero_centred=False):
    """Fill a model's weights with random values that depend only on their names, `seed` and `blur`.

    That includes norms, biases, sinks and scalars, since their defaults of 0 and 1 would hide errors.
    """
    model.requires_grad_(False)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        values, noise = torch.randn(2, *weight.shape, generator=_generator(name, seed))
        values += blur * noise
        if name.endswith(("sinks", "A_log", "dt_bias", "proj_bias")):
            # gpt-oss's gate and up get biases that are large enough to be clamped.
            weight.copy_(3 * values if "gate_up" in name else values)
        elif "norm" in name or "scal" in name:
            centre = 0 if zero_centred and "linear_attn" not in name else 1
            weight.copy_(centre + 0.3 * values)
        else:
            weight.copy_(0.25 * values)
    return model


def save_family(family, folder, seed=0, blur=0.0, dtype=torch.float32, **shape):
    """Save what `random_model` gives, in the family's published layout. Returns the folder as a string."""
    model = random_model(family, seed, blur, **shape).to(dtype)
    save(model, folder)
    fused_experts = {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}

    def fuse_experts(tensors):
        """transformers saves a tensor for each expert, but the published files have them fused."""
        return {name: tensor for name, tensor in tensors.items() if ".experts." not in name} | fused_experts

    def pack_experts(tensors):
        for name, weight in fused_experts.items():
            if name.endswith("_proj"):
                del tensors[name]
                tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = _random_mxfp4(name, weight, seed)
        return tensors

    if family == "qwen3_5_moe":
        edit_tensors(folder, fuse_experts)
    if family == "gpt_oss_mxfp4":
        edit_tensors(folder, pack_experts)
        edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return str(folder)


def edit_tensors(folder, change):
    """Rewrite a checkpoint's tensors. `change` takes and returns a dict of them by name."""
    path = Path(folder, "model.safetensors")
    # They are mapped from the file that is about to be overwritten.
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file({name: tensor.contiguous() for name, tensor in change(tensors).items()}, path)


def edit_config(folder, **changes):
    """Set top-level keys in a checkpoint's config.json."""
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _random_mxfp4(name, weight, seed):
    """Random MXFP4 blocks and scales to take the place of a weight of [experts, inputs, outputs]."""
    experts, inputs, outputs = weight.shape
    generator = _generator(name, seed)
    shape = (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(122, 125, shape, generator=generator, dtype=torch.uint8)
    return blocks, scales


def _generator(name, seed):
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
