"""Splits tensors that hold all of an MoE layer's experts into one for each expert and projection."""

import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.constants import SCALE_BLOCK
from leadout.loader.quantization.fp8 import SCALE_SUFFIXES
from leadout.loader.stored_tensor import MXFP4, UINT8, StoredTensor

# By the suffix of a fused tensor's name: the parameter's name in one expert, and the fused tensor's ndim.
_FUSED_PARAMETERS = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight", 4),  # MXFP4: [experts, outputs, blocks, bytes in a block]
    "_scales": ("weight_scale", 3),
    **{suffix: (f"weight{suffix}", 3) for suffix in SCALE_SUFFIXES},
}
_FUSED_NAME = re.compile(rf"(.*\bexperts)\.(gate_up|down)_proj({'|'.join(_FUSED_PARAMETERS)})")


def split_fused_experts(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replace each fused tensor by views of its parts, and keep every other tensor as it is.

    For example, `experts.gate_up_proj`, [experts, 2 * intermediate, hidden], becomes
    `experts.0.gate_proj.weight` and `experts.0.up_proj.weight`, each [intermediate, hidden], and so on.
    """
    result: dict[str, StoredTensor] = {}
    for name in tensors:
        result |= _split(name, tensors)
    return result


def _split(name: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The parts of the tensor `name`, or the tensor itself if it is not fused."""
    fused = tensors[name]
    match = _FUSED_NAME.fullmatch(name)
    if not match:
        return {name: fused}
    prefix, fused_projection, suffix = match.groups()
    parameter, ndim = _FUSED_PARAMETERS[suffix]
    if len(fused.shape) != ndim:
        return {name: fused}

    projections = fused_projection.split("_")
    # gpt-oss, the only family whose experts have biases, has a layout of its own.
    is_gpt_oss = f"{prefix}.{fused_projection}_proj_bias" in tensors
    weight = tensors.get(name.removesuffix(suffix))
    if suffix in SCALE_SUFFIXES and weight:
        if is_gpt_oss:
            raise StartupError(
                f"{fused.path}: {fused.key} holds FP8 scales, which are not supported for gpt-oss's experts. "
                "Use a checkpoint whose experts are MXFP4 or unquantized."
            )
        _check_scales_divide(fused, weight, len(projections))

    num_experts = fused.shape[0]
    if not num_experts:
        return {}
    parts = {}
    for index, projection in enumerate(projections):
        view = partial(_view, index=index, count=len(projections), suffix=suffix, is_gpt_oss=is_gpt_oss)
        shape = tuple(view(torch.empty(fused.shape, device="meta"), expert=0).shape)
        dtype = fused.dtype
        if suffix == "_blocks" and dtype == UINT8:
            shape = (shape[0], 2 * shape[1])
            dtype = MXFP4
        for expert in range(num_experts):
            part = fused._replace(shape=shape, dtype=dtype, view=partial(view, expert=expert))
            parts[f"{prefix}.{expert}.{projection}_proj.{parameter}"] = part
    return parts


def _view(fused: Tensor, *, expert: int, index: int, count: int, suffix: str, is_gpt_oss: bool) -> Tensor:
    """One expert's rows for projection `index`, of the `count` projections that are fused."""
    rows = fused[expert]
    if suffix == "_blocks":
        rows = rows.flatten(1)
    if not is_gpt_oss:
        return rows.tensor_split(count)[index]
    # gpt-oss stores unquantized weights transposed, and interleaves the rows of gate and up.
    if not suffix:
        rows = rows.T
    return rows[index::count]


def _check_scales_divide(scales: StoredTensor, weight: StoredTensor, num_projections: int) -> None:
    """Refuse FP8 scales of which one would cover rows of both gate and up.

    `weight` is [experts, outputs, inputs]. `scales` has a row for each output, or for each block of outputs.
    """
    if num_projections == 1:
        return
    outputs = weight.shape[-2]
    scale_rows = scales.shape[1]
    rows_cover_outputs_exactly = outputs in (scale_rows, scale_rows * SCALE_BLOCK)
    if not rows_cover_outputs_exactly or scale_rows % num_projections:
        raise StartupError(f"{scales.path}: the scales in {scales.key} do not divide between gate and up.")
