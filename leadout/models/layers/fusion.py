"""Hands a model's decoder layers to a back end that can run them with no Python between the kernels."""

from collections.abc import Sequence
from typing import Any

from leadout.kernels.composite import CompositeMatrix
from leadout.kernels.interface import DenseLayer, FusedLayers, FusingKernels, Kernels
from leadout.models.layers.attention import Attention
from leadout.models.layers.mlp import GatedMLP


def fuse_layers(layers: Sequence[Any], kernels: Kernels) -> FusedLayers | None:
    """Fuse `DecoderLayer`s into one callable. Returns None unless the back end can fuse all of them."""
    if isinstance(kernels, FusingKernels) and all(_is_fusable(layer) for layer in layers):
        return kernels.fuse([_as_dense_layer(layer) for layer in layers])
    return None


def _is_fusable(layer: Any) -> bool:
    """Whether a layer is plain attention and a plain MLP, with no all-reduce and no bias but qkv_proj's."""
    attention = layer.self_attn
    mlp = layer.mlp
    # A subclass does something that the fused layer does not.
    if type(attention) is not Attention or type(mlp) is not GatedMLP or not attention.cache_shape:
        return False
    linears = (attention.o_proj, mlp.gate_up_proj, mlp.down_proj)
    if any(isinstance(linear.matrix, CompositeMatrix) for linear in (attention.qkv_proj, *linears)):
        return False
    return all(linear.bias is None and not linear.is_row_parallel for linear in linears)


def _as_dense_layer(layer: Any) -> DenseLayer:
    """A layer's weights and parameters, as the back end takes them."""
    attention = layer.self_attn
    mlp = layer.mlp
    return DenseLayer(
        attention_norm=layer.input_layernorm.weight,
        qkv=attention.qkv_proj.matrix,
        qkv_bias=attention.qkv_proj.bias,
        head_norms=attention.head_norm_weights,
        attention_params=attention.params,
        out=attention.o_proj.matrix,
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=mlp.gate_up_proj.matrix,
        gating=mlp.gating,
        down=mlp.down_proj.matrix,
        eps=attention.eps,
    )
