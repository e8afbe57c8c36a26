"""The `quantization` setting: float weights that are quantized to int8 or int4 as they load."""

import re

# The weights that choose experts or set a recurrent layer's rates are small, and are kept exact.
_NEVER_QUANTIZED = re.compile(
    r"(\.gate|\.gate\.wg|_gate|router|router\.proj|in_proj_[ab]|centroids)\.weight$"
)
_EMBEDDING_OR_HEAD = re.compile(r"(embed_\w+|lm_head|wte|wpe)\.weight$")


def bits_for_weight(weight_name: str, model_bits: int) -> int:
    """The bits that one weight gets in a model quantized to `model_bits`. For both, 0 means unquantized."""
    if not model_bits or _NEVER_QUANTIZED.search(weight_name):
        return 0
    if _EMBEDDING_OR_HEAD.search(weight_name):
        return 8  # an error here reaches the logits directly
    return model_bits
