"""Hands a model's layers to a back end that can run them without Python between the kernels."""

from collections.abc import Sequence
from typing import Any

from leadout.kernels.interface import DenseLayer, FusedLayers, FusingKernels, Kernels
from leadout.models.layers.attention import Attention
from leadout.models.layers.basic import GatedMlp


def fuse(layers: Sequence[Any], kernels: Kernels) -> FusedLayers | None:
    """If every one of them is no more than a `DenseLayer`."""
    if isinstance(kernels, FusingKernels) and all(map(_is_dense, layers)):
        return kernels.fuse([*map(_describe, layers)])
    return None


def _is_dense(layer: Any) -> bool:
    attention, mlp = layer.attention, layer.mlp
    if type(attention) is not Attention or type(mlp) is not GatedMlp or not attention.cache_shape:
        return False
    return all(each.bias is None and not each.partial for each in (attention.out, mlp.gate_up, mlp.down))


def _describe(layer: Any) -> DenseLayer:
    attention, mlp = layer.attention, layer.mlp
    return DenseLayer(
        attention_norm=layer.attention_norm.weight,
        qkv=attention.qkv.matrix,
        qkv_bias=attention.qkv.bias,
        head_norms=attention.norm_weights,
        attention_params=attention.sight,
        out=attention.out.matrix,
        mlp_norm=layer.mlp_norm.weight,
        gate_up=mlp.gate_up.matrix,
        gating=mlp.gating,
        down=mlp.down.matrix,
        eps=attention.eps,
    )
