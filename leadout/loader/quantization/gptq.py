"""GPTQ: 4-bit or 8-bit codes, packed along the inputs into 32-bit words."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from leadout.distributed.shard import Shard
from leadout.kernels.integer import IntegerRows
from leadout.loader.quantization.base import StoredWeight, TensorReader
from leadout.loader.quantization.integer import (
    ReorderableFormat,
    covering_words,
    find_scales,
    group_size_of,
    module_of,
    unpack_words,
)
from leadout.loader.stored_tensor import TORCH_DTYPES, Shape, StoredTensor, require_tensor

_ONE_IN_EVERY_VALUE = {4: 0x11111111, 8: 0x01010101}  # of a word, by the values' bits


@dataclass(frozen=True)
class GptqFormat(ReorderableFormat):
    """`qweight` is [inputs * bits / 32, outputs], `qzeros` [groups, outputs * bits / 32], `scales`
    [groups, outputs], and `g_idx` has each input's group.
    """

    zero_points_less_one: bool = True  # as they are stored, except under `checkpoint_format: gptq_v2`

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        module = module_of(name)
        codes = stored.get(f"{module}.qweight")
        if codes is None:
            return None
        outputs, inputs = shape
        # A config's `dynamic` rules can give a module other bits and groups, so its tensors decide.
        bits = 8 if codes.shape[:1] == (inputs // 4,) else 4
        scales = find_scales(stored, f"{module}.scales", codes)
        num_groups = scales.shape[0]
        require_tensor(stored, f"{module}.qweight", (inputs * bits // 32, outputs), "I32")
        require_tensor(stored, f"{module}.qzeros", (num_groups, outputs * bits // 32), "I32")
        require_tensor(stored, f"{module}.scales", (num_groups, outputs), scales.dtype)
        layout = self.layout._replace(
            bits=bits,
            group_size=group_size_of(scales, num_groups, inputs, self.layout.group_size),
            scale_dtype=TORCH_DTYPES[scales.dtype],
        )
        found = replace(self, layout=layout)
        names = [f"{module}.{suffix}" for suffix in ("qweight", "qzeros", "scales")]
        if f"{module}.g_idx" in stored:
            require_tensor(stored, f"{module}.g_idx", (inputs,), "I32")
            found = replace(found, group_index_suffix=".g_idx")
            names.append(f"{module}.g_idx")
        return StoredWeight(found, names)

    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        module = module_of(name)
        bits = self.layout.bits
        codes = unpack_words(tensors.read(f"{module}.qweight")[:, rows].T, bits)
        scales = tensors.read(f"{module}.scales")[:, rows].T

        words, within_words = covering_words(rows, bits)
        packed_zero_points = tensors.read(f"{module}.qzeros")[:, words]
        if self.zero_points_less_one:
            # A whole word at a time, which also returns what a zero point of 0 borrowed from its neighbour.
            packed_zero_points = packed_zero_points + _ONE_IN_EVERY_VALUE[bits]
        zero_points = unpack_words(packed_zero_points, bits)[:, within_words].T

        whole_rows = IntegerRows(self.layout, codes, scales, zero_points)
        return self.sort_and_cut_inputs(tensors, name, whole_rows, inputs)
