"""Tiny random Llama checkpoints, written by transformers in the published layout, and FP8 copies of them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import max_pool2d
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

END = 0  # the EOS token
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
)
# Odd sizes, so that no kernel's tiles divide them.
SHAPE = {
    "vocab_size": 257,
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 4096,
}


def byte_tokenizer(reverse=False):
    """A tokenizer with EOS and a token for each byte. With `reverse`, the bytes get other ids."""
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def random_llama(seed=0, blur=0.0, **shape):
    """transformers' Llama with random weights. `shape` overrides keys of SHAPE.

    `blur` adds noise to the seed's weights. With a little, a model agrees with the unblurred one on some
    tokens, as a drafter does with its target.
    """
    config = LlamaConfig.from_dict(SHAPE | shape | {"eos_token_id": END, "bos_token_id": None})
    model = LlamaForCausalLM(config).eval()
    with torch.no_grad():
        for index, (name, weight) in enumerate(model.named_parameters()):
            generator = torch.Generator().manual_seed(1000 * seed + index)
            # Always 512 rows, so that models with different vocabularies agree on the rows that both have.
            values, noise = torch.randn(2, 512, *weight.shape[1:], generator=generator)[:, : len(weight)]
            values = values + blur * noise
            weight.copy_(1 + 0.3 * values if "norm" in name else 0.25 * values)
    return model


def save(model, folder, tokenizer=None, **options):
    """Save a model and a tokenizer, by default the byte tokenizer. Returns the folder as a string."""
    model.save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def compressed_tensors(strategy, **weights):
    """A compressed-tensors `quantization_config` for FP8. `weights` overrides keys of its scheme."""
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


# For each FP8 layout: its quantization_config, the suffix of its scales' names, and what one scale covers.
FP8_LAYOUTS = {
    "block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "compressed block": (compressed_tensors("block", block_structure=[128, 128]), "_scale", (128, 128)),
    "channel": (compressed_tensors("channel"), "_scale", (1, 512)),
    "tensor": (compressed_tensors("tensor"), "_scale", (512, 512)),
}
_FP8_MAX = 448
_PROJECTIONS = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")


def quantize(folder, layout, spared=()):
    """Convert a saved model's projections to FP8 in place, unless their names hold a word of `spared`."""
    folder = Path(folder)
    quantization_config, scale_suffix, tile = FP8_LAYOUTS[layout]
    tensors = load_file(folder / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, weight in list(tensors.items()):
        if not name.endswith(_PROJECTIONS) or any(word in name for word in spared):
            continue
        peaks = max_pool2d(weight.float().abs()[None], tile, ceil_mode=True)[0]
        # The scales lie far apart, so that using a neighbour's would show.
        scales = peaks / _FP8_MAX * (1 + 3 * torch.rand(peaks.shape, generator=generator))
        elementwise_scales = torch.kron(scales, torch.ones(tile))[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / elementwise_scales).to(torch.float8_e4m3fn)
        if layout == "tensor":
            scales = scales.flatten()
            tensors[name.replace(".weight", ".input_scale")] = torch.ones(1)
        tensors[name + scale_suffix] = scales
    save_file(tensors, folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
