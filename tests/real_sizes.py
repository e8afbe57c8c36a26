"""The configs of published models, less their vision towers and the keys that nothing here reads."""

import json
from pathlib import Path

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.engine.selftest.configs import QWEN3_6_27B, QWEN3_6_KEYS
from leadout.loader.hub import Source


def _shape(*, layers, hidden, heads, kv_heads, head_size, vocab, context, dtype="bfloat16"):
    keys = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocab,
        "max_position_embeddings": context,
    }
    if dtype:
        keys["dtype"] = dtype
    return keys


CONFIGS = {
    "Qwen3.6-27B": QWEN3_6_27B,
    "Qwen3.6-35B-A3B": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": _shape(
            layers=40, hidden=2048, heads=16, kv_heads=2, head_size=256, vocab=248320, context=262144
        )
        | QWEN3_6_KEYS
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512, "linear_num_value_heads": 32},
    },
    "gemma-4-31B": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        "text_config": _shape(
            layers=60, hidden=5376, heads=32, kv_heads=16, head_size=256, vocab=262144, context=262144
        )
        | {
            "intermediate_size": 21504,
            "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
            "sliding_window": 1024,
            "global_head_dim": 512,
            "num_global_key_value_heads": 4,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "use_bidirectional_attention": "vision",
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "proportional",
                    "rope_theta": 1e6,
                    "partial_rotary_factor": 0.25,
                },
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    },
    "gpt-oss-20b": _shape(
        layers=24, hidden=2880, heads=64, kv_heads=8, head_size=64, vocab=201088, context=131072, dtype=None
    )
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "quantization_config": {"quant_method": "mxfp4"},
        "rope_theta": 150000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "Llama-3.1-70B": _shape(
        layers=80, hidden=8192, heads=64, kv_heads=8, head_size=128, vocab=128256, context=131072
    )
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "intermediate_size": 28672,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
}
# The published parameter counts of the text models, without any MTP head.
PARAMETERS = {
    "Qwen3.6-27B": 26_895_998_464,
    "Qwen3.6-35B-A3B": 34_660_610_688,
    "gemma-4-31B": 30_697_345_280,
    "gpt-oss-20b": 20_914_757_184,
    "Llama-3.1-70B": 70_553_706_496,
}


def inspect(name, folder, **changes):
    """Write a published config, with `changes`, into `folder`, and return its `Checkpoint`."""
    Path(folder, "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return Checkpoint.inspect(Source(str(folder)), EngineSettings(str(folder)), None)
