"""AWQ's GEMM layout: 4-bit codes and zero points, with eight outputs to a 32-bit word."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.kernels.integer import IntegerRows
from leadout.loader.quantization.base import StoredWeight, TensorReader
from leadout.loader.quantization.integer import (
    IntegerFormat,
    covering_words,
    find_scales,
    group_size_of,
    module_of,
    unpack_words,
)
from leadout.loader.stored_tensor import TORCH_DTYPES, Shape, StoredTensor, require_tensor

_BITS = 4
# The nibbles of a word hold the even outputs, and then the odd ones.
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class AwqFormat(IntegerFormat):
    """`qweight` is [inputs, outputs / 8], `qzeros` [groups, outputs / 8] and `scales` [groups, outputs]."""

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        module = module_of(name)
        codes = stored.get(f"{module}.qweight")
        if codes is None:
            return None
        outputs, inputs = shape
        scales = find_scales(stored, f"{module}.scales", codes)
        num_groups = scales.shape[0]
        require_tensor(stored, f"{module}.qweight", (inputs, outputs // 8), "I32")
        require_tensor(stored, f"{module}.qzeros", (num_groups, outputs // 8), "I32")
        require_tensor(stored, f"{module}.scales", (num_groups, outputs), scales.dtype)
        layout = self.layout._replace(
            group_size=group_size_of(scales, num_groups, inputs, self.layout.group_size),
            scale_dtype=TORCH_DTYPES[scales.dtype],
        )
        names = [f"{module}.{suffix}" for suffix in ("qweight", "qzeros", "scales")]
        return StoredWeight(replace(self, layout=layout), names)

    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        module = module_of(name)
        codes = _unpack_outputs(tensors.read(f"{module}.qweight"), rows)
        zero_points = _unpack_outputs(tensors.read(f"{module}.qzeros"), rows)
        scales = tensors.read(f"{module}.scales")[:, rows].T
        return self.cut_inputs(IntegerRows(self.layout, codes, scales, zero_points), inputs)


def _unpack_outputs(packed: Tensor, outputs: slice) -> Tensor:
    """Unpack some outputs of int32 [n, all outputs / 8], as uint8 [outputs, n]."""
    words, within_words = covering_words(outputs, _BITS)
    nibbles = unpack_words(packed[:, words], _BITS).T.unflatten(0, (-1, 8))
    return nibbles[:, _NIBBLE_OF_OUTPUT].flatten(0, 1)[within_words].contiguous()
