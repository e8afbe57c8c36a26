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
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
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

# For each: transformers' class, and how its text model's config differs from SHAPE.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
    "mistral3": ("Mistral3ForConditionalGeneration", {"model_type": "mistral", "sliding_window": None}),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        {"rope_parameters": YARN, "sliding_window": WINDOW},
    ),  # a window that is off
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", QWEN3_5),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", QWEN3_5_MOE),  # experts fused
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", QWEN3_5_MOE),  # experts apart
    "gemma4": ("Gemma4ForConditionalGeneration", GEMMA4),
    "gemma4_small": ("Gemma4ForCausalLM", GEMMA4_SMALL),
    "gemma4_moe": ("Gemma4ForCausalLM", GEMMA4_MOE),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", GEMMA4),
    "gpt_oss": ("GptOssForCausalLM", GPT_OSS),
    "gpt_oss_mxfp4": ("GptOssForCausalLM", GPT_OSS),
}


def random_model(family, seed=0, blur=0.0, **shape):
    """transformers' own. Models of one seed and a little `blur` agree on some tokens."""
    architecture, differences = FAMILIES[family]
    keys = SHAPE | {"eos_token_id": END, "bos_token_id": None} | differences | shape
    if family in MULTIMODAL:
        keys = {"text_config": keys} | MULTIMODAL[family]
    kind = getattr(transformers, architecture)
    config = kind.config_class.from_dict(deepcopy(keys))
    model = kind._from_config(config, experts_implementation="eager").eval()  # the others refuse odd sizes
    randomise(model, seed, blur, zero_centred="qwen3_5" in family)
    for name, weight in model.named_parameters():
        if family == "gpt_oss_mxfp4" and name.endswith("_proj"):
            weight.copy_(convert_moe_packed_tensors(*mxfp4(name, weight, seed), dtype=torch.float32))
    return model


def randomise(model, seed=0, blur=0.0, zero_centred=False):
    """Norms, biases, sinks and scalars too, since their defaults of 0 and 1 would hide errors."""
    scalars = [(name, each) for name, each in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.requires_grad_(False).named_parameters(), *scalars]:
        values, noise = torch.randn(2, *weight.shape, generator=_generator(name, seed))
        values += blur * noise
        if name.endswith(("sinks", "A_log", "dt_bias", "proj_bias")):
            weight.copy_(values * (3 if "gate_up" in name else 1))  # enough for gpt-oss to clamp
        elif "norm" in name or "scal" in name:
            weight.copy_(0.3 * values + (not zero_centred or "linear_attn" in name))
        else:
            weight.copy_(0.25 * values)
    return model


def save_family(family, folder, seed=0, blur=0.0, dtype=torch.float32, **shape):
    """Saves what `random_model` gives, and returns the folder's name."""
    model = random_model(family, seed, blur, **shape).to(dtype)
    save(model, folder)
    with_experts = {name: each for name, each in model.state_dict().items() if ".experts." in name}
    if family == "qwen3_5_moe":
        edit_tensors(
            folder, lambda old: {n: t for n, t in old.items() if ".experts." not in n} | with_experts
        )
    if family == "gpt_oss_mxfp4":
        packed = {
            name: mxfp4(name, each, seed) for name, each in with_experts.items() if name.endswith("_proj")
        }
        new = {
            f"{n}_{part}": t for n in packed for part, t in zip(("blocks", "scales"), packed[n], strict=True)
        }
        edit_tensors(folder, lambda old: {n: t for n, t in old.items() if n not in packed} | new)
        edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return str(folder)


def mxfp4(name, weight, seed):
    """Random blocks and scales in the place of a weight of [experts, inputs, outputs]."""
    (experts, inputs, outputs), generator = weight.shape, _generator(name, seed)
    shape = experts, outputs, inputs // 32
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(122, 125, shape, generator=generator, dtype=torch.uint8)


def edit_tensors(folder, change):
    path = Path(folder, "model.safetensors")
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file({name: each.contiguous() for name, each in change(tensors).items()}, path)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _generator(name, seed):
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
