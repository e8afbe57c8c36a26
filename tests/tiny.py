"""Tiny random checkpoints, written by transformers in the published layout."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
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
