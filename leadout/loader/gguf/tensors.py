"""A GGUF model's tensors, with the changes that llama.cpp's converter made to them undone."""

from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from leadout.kernels.constants import MXFP4_BLOCK
from leadout.loader.gguf.header import FLOAT_TYPES, Header, HeaderFile, TensorInfo, read_header
from leadout.loader.gguf.tensor_names import ROPE_FACTORS, stored_value_heads, transformers_names
from leadout.loader.stored_tensor import MXFP4, TORCH_DTYPES, UINT8, StoredTensor


def list_gguf_tensors(paths: list[Path]) -> dict[str, StoredTensor]:
    """The tensors in a model's files, under the names and in the order of rows that transformers uses."""
    header = read_header([HeaderFile.whole(path) for path in paths])
    architecture = header.metadata["general.architecture"]
    tensors: dict[str, StoredTensor] = {}
    for gguf_name, info in header.tensors.items():
        if gguf_name == ROPE_FACTORS:
            continue
        path = paths[info.part]
        whole = StoredTensor(path, gguf_name, info.shape, info.type_name, partial(_map, path, info))
        for name, tensor in _split_rows(header, whole, transformers_names(header, gguf_name)).items():
            if architecture in ("llama", "mistral3"):
                tensor = _undo_llama(header, name, tensor)
            elif architecture in ("qwen35", "qwen35moe"):
                tensor = _undo_qwen3_5(header, name, tensor)
            for expert_name, expert in _split_experts(name, tensor).items():
                tensors |= _split_mxfp4(expert_name, expert)
    return tensors


def _map(path: Path, info: TensorInfo) -> Tensor:
    """Map one tensor, until the result is dropped. A quantized one is uint8 [..., bytes in a row]."""
    data = torch.from_numpy(np.memmap(path, np.uint8, "c", info.offset, info.num_bytes))
    if info.type_name in FLOAT_TYPES:
        data = data.view(TORCH_DTYPES[info.type_name])
    return data.view(*info.shape[:-1], -1)


def _split_rows(header: Header, tensor: StoredTensor, names: list[str]) -> dict[str, StoredTensor]:
    """Split a tensor that holds the rows of two weights."""
    if len(names) == 1:
        return {names[0]: tensor}
    *experts, rows, inputs = tensor.shape
    second_rows = rows // 2
    if names[1].endswith("in_proj_z.weight"):
        second_rows = _metadata(header, "ssm.inner_size")
    order = torch.arange(rows).split([rows - second_rows, second_rows])
    return {
        name: tensor._replace(shape=(*experts, len(part), inputs), row_order=part)
        for name, part in zip(names, order, strict=True)
    }


def _split_experts(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    if "*" not in name:
        return {name: tensor}
    return {
        name.replace("*", str(expert)): tensor._replace(shape=tensor.shape[1:], view=itemgetter(expert))
        for expert in range(tensor.shape[0])
    }


def _split_mxfp4(name: str, tensor: StoredTensor) -> dict[str, StoredTensor]:
    """Split MXFP4 blocks, which are a byte of scale and then the codes, into the two tensors that we read."""
    if tensor.dtype != MXFP4:
        return {name: tensor}

    def blocks(stored: Tensor) -> Tensor:
        rows = tensor.view(stored) if tensor.view else stored
        return rows.unflatten(1, (-1, 1 + MXFP4_BLOCK // 2))

    def codes(stored: Tensor) -> Tensor:
        """GGUF has a block's first half in the low nibbles. We have neighbours share a byte."""
        packed = blocks(stored)[:, :, 1:]
        in_order = torch.cat([packed & 0x0F, packed >> 4], dim=2)
        return (in_order[:, :, 0::2] | in_order[:, :, 1::2] << 4).flatten(1)

    outputs, inputs = tensor.shape
    scales = tensor._replace(
        shape=(outputs, inputs // MXFP4_BLOCK), dtype=UINT8, view=lambda stored: blocks(stored)[:, :, 0]
    )
    return {name: tensor._replace(view=codes), f"{name}_scale": scales}


def _undo_llama(header: Header, name: str, tensor: StoredTensor) -> StoredTensor:
    """llama.cpp's RoPE turns neighbouring pairs of a head, so it interleaves the halves of each q and k."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return tensor
    architecture = header.metadata["general.architecture"]
    default_size = _metadata(header, "embedding_length") // _metadata(header, "attention.head_count")
    head_size = header.metadata.get(f"{architecture}.attention.key_length", default_size)
    if tensor.shape[0] % head_size or head_size % 2:
        return tensor  # the check of its shape will refuse it
    return _reorder_rows(tensor, torch.arange(tensor.shape[0]).view(-1, head_size // 2, 2).mT.flatten())


def _undo_qwen3_5(header: Header, name: str, tensor: StoredTensor) -> StoredTensor:
    if name.endswith("shared_expert_gate.weight"):
        return tensor._replace(shape=(1, tensor.shape[-1]), view=torch.atleast_2d)
    if ".linear_attn." not in name:
        if "norm" in name:  # the converter has added the 1 that these norms add to their weights
            return tensor._replace(view=lambda weight: weight - 1)
        return tensor

    parameter = name.partition(".linear_attn.")[2]
    heads = torch.tensor(stored_value_heads(header))
    values = torch.arange(_metadata(header, "ssm.inner_size")).view(len(heads), -1)[heads].flatten()
    if parameter == "out_proj.weight" and tensor.dtype in FLOAT_TYPES:
        # A quantized one is reordered by its format, which can move whole blocks.
        return tensor._replace(view=lambda weight: weight[:, values])
    if parameter == "A_log":
        tensor = tensor._replace(view=lambda decay_rates: (-decay_rates).log())
    if parameter == "conv1d.weight":
        channels, kernel_size = tensor.shape
        tensor = tensor._replace(shape=(channels, 1, kernel_size), view=lambda weight: weight[:, None])

    if parameter in ("A_log", "dt_bias", "in_proj_a.weight", "in_proj_b.weight"):
        return _reorder_last_rows(tensor, heads)
    if parameter in ("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight"):
        return _reorder_last_rows(tensor, values)
    return tensor


def _reorder_last_rows(tensor: StoredTensor, order: Tensor) -> StoredTensor:
    """Reorder the rows that belong to the values, which come after any queries and keys."""
    first = tensor.shape[0] - len(order)
    if first < 0:
        return tensor  # the check of its shape will refuse it
    return _reorder_rows(tensor, torch.cat([torch.arange(first), first + order]))


def _reorder_rows(tensor: StoredTensor, order: Tensor) -> StoredTensor:
    if tensor.row_order is not None:
        order = tensor.row_order[order]
    return tensor._replace(row_order=order)


def _metadata(header: Header, key: str) -> int:
    return header.metadata[f"{header.metadata['general.architecture']}.{key}"]
