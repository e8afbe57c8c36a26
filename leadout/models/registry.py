"""The model families. A new one is a file in this folder and a line in the table."""

from collections.abc import Callable
from functools import partial
from typing import Any

from leadout.loader.weights import Weights
from leadout.models.decoder import Decoder
from leadout.models.gemma4 import Gemma4
from leadout.models.gpt_oss import gpt_oss_layer
from leadout.models.interface import Model
from leadout.models.llama import llama_layer, mistral_layer, qwen2_layer, qwen3_layer, qwen3_moe_layer
from leadout.models.qwen3_5 import qwen3_5

# It takes the config's keys as attributes, the weights, and the longest context that it will see. It pickles.
Build = Callable[[Any, Weights, int], Model]

ARCHITECTURES: dict[str, Build] = {
    "LlamaForCausalLM": partial(Decoder, layer=llama_layer),
    "MistralForCausalLM": partial(Decoder, layer=mistral_layer),
    "Qwen2ForCausalLM": partial(Decoder, layer=qwen2_layer),
    "Qwen3ForCausalLM": partial(Decoder, layer=qwen3_layer),
    "Qwen3MoeForCausalLM": partial(Decoder, layer=qwen3_moe_layer),
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": Gemma4,
    "GptOssForCausalLM": partial(Decoder, layer=gpt_oss_layer),
}
