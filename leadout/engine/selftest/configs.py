"""The configs of the models that the self-test runs: the reference pair, and a tiny one of each family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from leadout.models.drafters.detection import Method

Config = Mapping[str, Any]

FP8: Config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_LINEAR = "linear_attention"


class Pair(NamedTuple):
    """A target and its drafter."""

    name: str
    target: Config
    method: Method
    block_size: int
    drafter: Config | None = None  # None if the method has no checkpoint of its own


# What the text models of Qwen3.6 have in common.
QWEN3_6_KEYS: Config = {
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Qwen/Qwen3.6-27B, less its vision tower.
QWEN3_6_27B: Config = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": False,
    "text_config": {
        **QWEN3_6_KEYS,
        "dtype": "bfloat16",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_value_heads": 48,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
    },
}
# z-lab/Qwen3.6-27B-DFlash
QWEN3_6_27B_DFLASH: Config = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING] * 4 + [_FULL],
    "use_sliding_window": True,
    "sliding_window": 2048,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 10_000_000,
    "block_size": 16,
    "num_target_layers": 64,
    "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [1, 16, 31, 46, 61]},
}
REFERENCE_PAIR = Pair("Qwen3.6-27B-FP8", {**QWEN3_6_27B, **FP8}, "dflash", 15, QWEN3_6_27B_DFLASH)

# The reference pair with each kind of layer at its real width, but only the first few. It makes the same
# launches, and fewer of them.
SHALLOW_REFERENCE_PAIR = REFERENCE_PAIR._replace(
    target={
        **REFERENCE_PAIR.target,
        "text_config": {**QWEN3_6_27B["text_config"], "num_hidden_layers": 4},
    },
    drafter={
        **QWEN3_6_27B_DFLASH,
        "num_target_layers": 4,
        "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [0, 1, 1, 2, 2]},
    },
)

# No tile divides the vocabulary or the MLP, so the kernels' masks are needed.
_TINY: Config = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 61,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_TINY_EXPERTS: Config = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_TINY_QWEN3_5: Config = {
    "num_hidden_layers": 2,
    "layer_types": [_LINEAR, _FULL],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
_TINY_WINDOW: Config = {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "sliding_window": 8}
_TINY_GEMMA4: Config = {
    **_TINY_WINDOW,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


def _tiny(architecture: str, model_type: str, **keys: Any) -> Config:
    return {**_TINY, "architectures": [architecture], "model_type": model_type, **keys}


_TINY_LLAMA = _tiny("LlamaForCausalLM", "llama")
_TINY_EAGLE3 = _tiny("Eagle3LlamaForCausalLM", "llama", draft_vocab_size=40)
_TINY_BLOCK: Config = {"block_size": 3, "mask_token_id": 60, "target_layer_ids": [0]}
_TINY_DFLASH2: Config = {
    **_TINY_BLOCK,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 16,
    "selector_top_k": 8,
}
_TINY_DSPARK: Config = {**_TINY_BLOCK, "markov_rank": 16, "enable_confidence_head": True}

TINY_LLAMA_PAIR = Pair("llama", _TINY_LLAMA, "draft_model", 2, _TINY_LLAMA)
# The reference pair in miniature.
TINY_REFERENCE_PAIR = Pair(
    "qwen3_5",
    _tiny("Qwen3_5ForCausalLM", "qwen3_5_text", **_TINY_QWEN3_5, **FP8),
    "dflash",
    3,
    _tiny("DFlashDraftModel", "qwen3", block_size=4, mask_token_id=60, target_layer_ids=[0, 1]),
)
# Every family is here, and every method.
TINY_PAIRS = (
    TINY_LLAMA_PAIR,
    TINY_REFERENCE_PAIR,
    Pair("dflash2", _TINY_LLAMA, "dflash", 2, _tiny("DFlash2DraftModel", "qwen3", **_TINY_DFLASH2)),
    Pair("dspark", _TINY_LLAMA, "dspark", 2, _tiny("Qwen3DSparkModel", "qwen3", **_TINY_DSPARK)),
    Pair(
        "qwen3_5_moe",
        _tiny(
            "Qwen3_5MoeForCausalLM",
            "qwen3_5_moe_text",
            **_TINY_QWEN3_5,
            **_TINY_EXPERTS,
            shared_expert_intermediate_size=24,
        ),
        "mtp",
        2,
    ),
    Pair(
        "qwen3_moe",
        _tiny("Qwen3MoeForCausalLM", "qwen3_moe", **_TINY_EXPERTS, **FP8),
        "medusa",
        2,
        {"medusa_num_heads": 2, "medusa_num_layers": 1},
    ),
    Pair(
        "qwen2",
        _tiny("Qwen2ForCausalLM", "qwen2"),
        "eagle3",
        2,
        {**_TINY_EAGLE3, "eagle_aux_hidden_state_layer_ids": [0, 1, 1]},
    ),
    Pair(
        "gemma4",
        _tiny("Gemma4ForCausalLM", "gemma4_text", **_TINY_GEMMA4, final_logit_softcapping=9.0),
        "mtp",
        2,
        {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": _TINY["hidden_size"],
            "text_config": {**_TINY, **_TINY_GEMMA4, "model_type": "gemma4_text", "hidden_size": 32},
        },
    ),
    Pair(
        "gpt_oss",
        _tiny(
            "GptOssForCausalLM",
            "gpt_oss",
            **_TINY_WINDOW,
            intermediate_size=32,
            num_local_experts=3,
            num_experts_per_tok=2,
            quantization_config={"quant_method": "mxfp4"},
        ),
        "ngram",
        2,
    ),
)
