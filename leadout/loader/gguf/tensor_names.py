"""The names that transformers gives the tensors of a GGUF file."""

import re

from leadout.errors import StartupError
from leadout.loader.gguf.header import Header

ROPE_FACTORS = (
    "rope_freqs.weight"  # what each of RoPE's frequencies is divided by, which goes into the config
)

_MODEL_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# Where a tensor has several names, it holds those modules' rows one after another.
_LAYER_MODULES = {
    "attn_norm": ["input_layernorm"],
    "attn_q": ["self_attn.q_proj"],
    "attn_k": ["self_attn.k_proj"],
    "attn_v": ["self_attn.v_proj"],
    "attn_output": ["self_attn.o_proj"],
    "attn_q_norm": ["self_attn.q_norm"],
    "attn_k_norm": ["self_attn.k_norm"],
    "ffn_norm": ["post_attention_layernorm"],
    "post_attention_norm": ["post_attention_layernorm"],
    "ffn_gate": ["mlp.gate_proj"],
    "ffn_up": ["mlp.up_proj"],
    "ffn_down": ["mlp.down_proj"],
    "ffn_gate_inp": ["mlp.gate"],
    "ffn_gate_exps": ["mlp.experts.*.gate_proj"],
    "ffn_up_exps": ["mlp.experts.*.up_proj"],
    "ffn_gate_up_exps": ["mlp.experts.*.gate_proj", "mlp.experts.*.up_proj"],
    "ffn_down_exps": ["mlp.experts.*.down_proj"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
    "ffn_gate_shexp": ["mlp.shared_expert.gate_proj"],
    "ffn_up_shexp": ["mlp.shared_expert.up_proj"],
    "ffn_down_shexp": ["mlp.shared_expert.down_proj"],
    "attn_qkv": ["linear_attn.in_proj_qkv"],
    "attn_gate": ["linear_attn.in_proj_z"],
    "attn_qkv_gate": ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
    "ssm_beta": ["linear_attn.in_proj_b"],
    "ssm_alpha": ["linear_attn.in_proj_a"],
    "ssm_beta_alpha": ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
    "ssm_conv1d": ["linear_attn.conv1d"],
    "ssm_norm": ["linear_attn.norm"],
    "ssm_out": ["linear_attn.out_proj"],
}
# By architecture, the names that differ from those.
_OWN_LAYER_MODULES = {
    "gpt-oss": {"ffn_gate_inp": ["mlp.router"]},
    "gemma4": {
        "ffn_norm": ["pre_feedforward_layernorm"],
        "post_ffw_norm": ["post_feedforward_layernorm"],
        "post_ffw_norm_1": ["post_feedforward_layernorm_1"],
        "pre_ffw_norm_2": ["pre_feedforward_layernorm_2"],
        "post_ffw_norm_2": ["post_feedforward_layernorm_2"],
        "ffn_gate_inp": ["router.proj"],
        "ffn_gate_exps": ["experts.*.gate_proj"],
        "ffn_up_exps": ["experts.*.up_proj"],
        "ffn_gate_up_exps": ["experts.*.gate_proj", "experts.*.up_proj"],
        "ffn_down_exps": ["experts.*.down_proj"],
        "inp_gate": ["per_layer_input_gate"],
        "proj": ["per_layer_projection"],
        "post_norm": ["post_per_layer_input_norm"],
    },
}
# Whole names, of tensors that are not a module's weight or bias.
_LAYER_PARAMETERS = {
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "attn_sinks.weight": "self_attn.sinks",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_MTP_MODULES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.(.+)")


def num_layers(header: Header) -> int:
    """The layers of the target itself. The file counts an MTP head's among them."""
    architecture = header.metadata["general.architecture"]
    mtp_layers = header.metadata.get(f"{architecture}.nextn_predict_layers", 0)
    return header.metadata[f"{architecture}.block_count"] - mtp_layers


def transformers_names(header: Header, gguf_name: str) -> list[str]:
    """The weights that one tensor holds. A `*` stands for each expert's index."""
    module, _, parameter = gguf_name.rpartition(".")
    if module in _MODEL_MODULES:
        return [f"{_MODEL_MODULES[module]}.{parameter}"]
    in_layer = _LAYER_TENSOR.fullmatch(gguf_name)
    if in_layer:
        index = int(in_layer[1])
        layers = num_layers(header)
        layer = f"model.layers.{index}" if index < layers else f"mtp.layers.{index - layers}"
        module = in_layer[2].rpartition(".")[0]
        if in_layer[2] in _LAYER_PARAMETERS:
            return [f"{layer}.{_LAYER_PARAMETERS[in_layer[2]]}"]
        modules = _LAYER_MODULES | _OWN_LAYER_MODULES.get(header.metadata["general.architecture"], {})
        if module in modules:
            return [f"{layer}.{name}.{parameter}" for name in modules[module]]
        if module in _MTP_MODULES:
            return [f"{_MTP_MODULES[module]}.{parameter}"]
    raise StartupError(f"{header.name} holds the tensor {gguf_name}, which leadout has no place for.")


def stored_value_heads(header: Header) -> list[int]:
    """For each value head of Qwen3.5's linear attention, where the file has it.

    transformers keeps the value heads of one key head together. llama.cpp cycles through the key heads.
    """
    architecture = header.metadata["general.architecture"]
    key_heads = header.metadata[f"{architecture}.ssm.group_count"]
    value_heads = header.metadata[f"{architecture}.ssm.time_step_rank"]
    return [head for key_head in range(key_heads) for head in range(key_head, value_heads, key_heads)]
