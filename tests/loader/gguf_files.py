"""GGUF files for tests: samples from llama.cpp's converter, and copies of those with changes.

Each file in `gguf_samples/` is `save_source(name, folder)`, put through llama.cpp's
`convert_hf_to_gguf.py --outtype bf16` with its tokenizer taken for GPT-2's kind.
"""

from pathlib import Path

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    GGUFWriter,
    dequantize,
    quantize,
)

from tests.families import FULL, LINEAR, YARN, edit_config, edit_tensors, random_model, save_family

SAMPLES = Path(__file__).with_name("gguf_samples")
# Multiples of 32, so that the matrices can be quantized.
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "head_dim": 8,
    "vocab_size": 260,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
}
_MOE = {"num_experts": 3, "moe_intermediate_size": 32}
# For each sample: its family, and how its config differs.
SOURCES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3_ROPE, "attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "tie_word_embeddings": True, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", _MOE | {"num_hidden_layers": 2, "mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", _HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", _HYBRID | _MOE | {"shared_expert_intermediate_size": 32}),
    "gemma4": ("gemma4_small", {"vocab_size": 257}),
    "gemma4-moe": ("gemma4_moe", _MOE | {"vocab_size": 257}),
    "gpt-oss": ("gpt_oss_mxfp4", {"num_local_experts": 3}),
}


def source_model(name):
    """The transformers model that a sample was converted from, in float32."""
    family, differences = SOURCES[name]
    model = random_model(family, **_SHAPE | differences)
    for weight in model.state_dict().values():
        weight.copy_(weight.bfloat16())
    return model


def save_source(name, folder):
    """Save a sample's source. Qwen3.5 gets an MTP head, which borrows its last layer's weights."""
    family, differences = SOURCES[name]
    save_family(family, folder, dtype=torch.bfloat16, **_SHAPE | differences)

    def add_mtp_head(tensors):
        head = {
            key.replace("model.layers.1.", "mtp.layers.0."): tensor.flip(0)
            for key, tensor in tensors.items()
            if key.startswith("model.layers.1.")
        }
        head["mtp.fc.weight"] = tensors["model.embed_tokens.weight"][:64].T.clone()
        for shift, norm in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")):
            head[f"mtp.{norm}.weight"] = tensors["model.norm.weight"].roll(shift + 1)
        return tensors | head

    if name.startswith("qwen35"):
        edit_tensors(folder, add_mtp_head)
        edit_config(folder, mtp_num_hidden_layers=1)
    return str(folder)


def rewrite(source, path, metadata=None, change=None, **options):
    """Copy a GGUF file. `metadata` sets keys, or with None drops them.

    `change(name, values)` gives a tensor's new data and type, or None to drop it. `options` go to the writer.
    """
    reader = GGUFReader(source)
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    fields |= metadata or {}
    writer = GGUFWriter(path, fields.pop("general.architecture"), **options)
    for name, value in fields.items():
        if value is not None and value != []:
            writer.add_key_value(name, value, GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        changed = (tensor.data, tensor.tensor_type)
        if change:
            changed = change(tensor.name, dequantize(tensor.data, tensor.tensor_type))
        if changed:
            writer.add_tensor(tensor.name, changed[0], raw_dtype=changed[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def as_float32(name, values):
    return values, GGMLQuantizationType.F32


def quantizing(*type_names):
    """A `change` that gives the matrices these types in turn, as llama.cpp's mixtures do."""
    types = [GGMLQuantizationType[name] for name in type_names]

    def change(name, values):
        if values.ndim < 2 or values.shape[-1] % 32 or "gate_inp" in name:
            return as_float32(name, values)
        types.append(types.pop(0))
        return quantize(values, types[-1]), types[-1]

    return change


def random_blocks(type_name, outputs, inputs, seed=0):
    """Random bytes of a quantized type, with every code in use. The package writes no K-quants."""
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    generator = np.random.default_rng(seed)
    blocks = generator.integers(256, size=(outputs * inputs // block_size, block_bytes), dtype=np.uint8)
    scale_offsets = {"Q6_K": [208], "Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2]}
    magnitude = {"Q8_0": 1e-3, "Q4_K": 2e-4, "Q5_K": 1e-4, "Q6_K": 5e-5}.get(type_name, 1e-2)
    for offset in scale_offsets.get(type_name, [0]):
        scales = magnitude * generator.standard_normal((len(blocks), 1))
        blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(outputs, -1)
