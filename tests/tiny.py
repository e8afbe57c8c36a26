"""Tiny random checkpoints, written by transformers in the published layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.functional import max_pool2d
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

END = 0
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
)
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
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def random_llama(seed=0, blur=0.0, **shape):
    """Models of one seed and a little `blur` agree on some tokens, like a target and its drafter."""
    shape = SHAPE | shape
    model = LlamaForCausalLM(
        LlamaConfig.from_dict(shape | {"eos_token_id": END, "bos_token_id": None})
    ).eval()
    with torch.no_grad():
        for index, (name, weight) in enumerate(model.named_parameters()):
            generator = torch.Generator().manual_seed(1000 * seed + index)
            values = torch.randn(2, 512, *weight.shape[1:], generator=generator)[:, : len(weight)]
            values = values[0] + blur * values[1]
            weight.copy_(1 + 0.3 * values if "norm" in name else 0.25 * values)
    return model


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def compressed_tensors(strategy, **weights):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


# For each FP8 layout: its config, what a weight's name gains to name its scales, and what one scale covers.
FP8_LAYOUTS = {
    "block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "compressed block": (compressed_tensors("block", block_structure=[128, 128]), "_scale", (128, 128)),
    "channel": (compressed_tensors("channel"), "_scale", (1, 512)),
    "tensor": (compressed_tensors("tensor"), "_scale", (512, 512)),
}
_PROJECTIONS = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")


def quantize(folder, layout, spared=()):
    """Turns a saved model's projections to FP8, all but those whose names hold a word of `spared`."""
    (quantization, suffix, tile), folder = FP8_LAYOUTS[layout], Path(folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in [*tensors.items()]:
        if name.endswith(_PROJECTIONS) and not any(word in name for word in spared):
            peaks = max_pool2d(weight.float().abs()[None], tile, ceil_mode=True)[0]
            # Far apart, so that using a neighbour's scale would show.
            scales = peaks / 448 * (1 + 3 * torch.rand(peaks.shape, generator=generator))
            spread = torch.kron(scales, torch.ones(tile))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[name + suffix] = scales.flatten() if layout == "tensor" else scales
            if layout == "tensor":
                tensors[name.replace(".weight", ".input_scale")] = torch.ones(1)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return str(folder)
