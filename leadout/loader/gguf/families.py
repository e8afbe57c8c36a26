"""The config.json of each family, from a GGUF file's metadata."""

from typing import Any

from leadout.errors import StartupError
from leadout.loader.gguf.keys import MAX_COUNT, ArchitectureKeys
from leadout.loader.gguf.tensor_names import ROPE_FACTORS, num_layers

_YARN_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def _common(keys: ArchitectureKeys) -> dict[str, Any]:
    if not keys.has_tensor("token_embd.weight"):
        raise StartupError(f"{keys.header.name} has no token_embd.weight, so it is not a whole model.")
    keys.size("block_count", limit=MAX_COUNT)
    hidden_size = keys.size("embedding_length")
    num_heads = keys.size("attention.head_count")
    head_size = keys.size("attention.key_length", hidden_size // num_heads)
    if keys.get("attention.value_length", head_size) != head_size:
        raise keys.refusal("attention.value_length")
    config = {
        "vocab_size": keys.header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": num_layers(keys.header),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "intermediate_size": keys.get("feed_forward_length", 0) or hidden_size,  # an MoE may have none
        "max_position_embeddings": keys.size("context_length", limit=1 << 31),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, head_size),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        "bos_token_id": keys.header.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": keys.header.metadata.get("tokenizer.ggml.eos_token_id"),
    }
    if keys.has_tensor(ROPE_FACTORS):
        config["rope_frequency_divisors"] = keys.read_floats(ROPE_FACTORS)
    return config


def _rope(keys: ArchitectureKeys, head_size: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    rotary_dim = keys.size("rope.dimension_count", head_size, limit=head_size)
    if rotary_dim < head_size:
        rope["partial_rotary_factor"] = rotary_dim / head_size
    scaling = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", None) or keys.get("rope.scale_linear", None) or 1.0
    yarn = {name: keys.get(key, None) for key, name in _YARN_KEYS.items()}
    if scaling not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type")
    if scaling != "none" and factor != 1:
        rope |= {"rope_type": scaling, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = keys.get("context_length")
        rope |= {name: value for name, value in yarn.items() if value is not None}
    return rope


def _llama(keys: ArchitectureKeys) -> dict[str, Any]:
    """Llama, or Mistral, which llama.cpp calls by the same name."""
    common = _common(keys)
    if "partial_rotary_factor" in common["rope_parameters"]:
        raise keys.refusal("rope.dimension_count")
    config = common | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "qkv_bias": keys.has_tensor("blk.0.attn_q.bias"),
        "attention_bias": keys.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": keys.has_tensor("blk.0.ffn_down.bias"),
    }
    window = keys.get("attention.sliding_window", 0)
    if window:
        config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": window}
    return config


def _qwen2(keys: ArchitectureKeys) -> dict[str, Any]:
    return _common(keys) | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}


def _qwen3(keys: ArchitectureKeys) -> dict[str, Any]:
    return _common(keys) | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}


def _qwen3_moe(keys: ArchitectureKeys) -> dict[str, Any]:
    common = _common(keys) | _experts(keys)
    layers = range(common["num_hidden_layers"])
    return common | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "norm_topk_prob": True,  # the file does not say, and llama.cpp always does so
        "mlp_only_layers": [index for index in layers if keys.has_tensor(f"blk.{index}.ffn_down.weight")],
    }


def _qwen3_5(keys: ArchitectureKeys) -> dict[str, Any]:
    common = _common(keys)
    # The tensors show each layer's kind, in files from any converter.
    keys.get("full_attention_interval", None)
    keys.get("attention.recurrent_layers", None)
    layer_types = [
        "linear_attention" if keys.has_tensor(f"blk.{index}.ssm_out.weight") else "full_attention"
        for index in range(common["num_hidden_layers"])
    ]
    value_heads = keys.size("ssm.time_step_rank", limit=MAX_COUNT)
    return common | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "layer_types": layer_types,
        "rope_parameters": {"partial_rotary_factor": 1.0} | common["rope_parameters"],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_key_heads": keys.size("ssm.group_count", limit=MAX_COUNT),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "mtp_num_hidden_layers": keys.get("nextn_predict_layers", 0),
    }


def _qwen3_5_moe(keys: ArchitectureKeys) -> dict[str, Any]:
    moe = {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
    }
    return _qwen3_5(keys) | _experts(keys) | moe


def _gemma4(keys: ArchitectureKeys) -> dict[str, Any]:
    """Gemma 4. Its plain keys are those of the global layers, and the sliding layers have their own."""
    mlp_sizes = keys.by_layer("feed_forward_length")
    kv_heads = keys.by_layer("attention.head_count_kv")
    is_sliding = keys.by_layer("attention.sliding_window_pattern")
    first_global = is_sliding.index(False)
    config = _common(keys)
    head_size = keys.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if keys.get(key, head_size) != head_size:
            raise keys.refusal(key)

    # The pairs that do not rotate have their frequencies divided by a huge number.
    divisors = config.pop("rope_frequency_divisors")
    global_rope = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / len(divisors)}
    config |= {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in is_sliding],
        "sliding_window": keys.size("attention.sliding_window"),
        "head_dim": head_size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads[first_global],
        "attention_k_eq_v": not keys.has_tensor(f"blk.{first_global}.attn_v.weight"),
        "rope_parameters": {
            "full_attention": config["rope_parameters"] | global_rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa")},
        },
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys.get("final_logit_softcapping", None),
    }
    if keys.get("expert_count", 0):
        config |= _experts(keys)
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    return config


def _gpt_oss(keys: ArchitectureKeys) -> dict[str, Any]:
    common = _common(keys)
    experts = _experts(keys)
    return common | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": {"truncate": False} | common["rope_parameters"],  # older files do not say
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "intermediate_size": experts["moe_intermediate_size"],
    }


def _experts(keys: ArchitectureKeys) -> dict[str, Any]:
    return {
        "num_experts": keys.size("expert_count", limit=MAX_COUNT),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


# By llama.cpp's name for an architecture: what makes its config.
FAMILIES = {
    "llama": _llama,
    "mistral3": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
