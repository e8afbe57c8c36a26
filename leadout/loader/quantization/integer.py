"""What the integer formats share: sharding by groups, and reading a few rows at a time."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.integer import IntegerLayout, IntegerRows, IntegerWeight
from leadout.loader.quantization.base import Stack, TensorReader, WeightFormat
from leadout.loader.stored_tensor import FLOAT_DTYPES, StoredTensor

# The group size of a weight that has one scale for each output: more than any weight's inputs.
WHOLE_ROW = 1 << 30
_WEIGHTS_PER_READ = 1 << 21


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    """A format of integer codes with a scale for each group. A subclass says how to read its rows."""

    layout: IntegerLayout

    def size_bytes(self, outputs: Shard, inputs: Shard) -> int:
        return outputs.size * self.shard_layout(inputs).row_bytes(inputs.size)

    def read(self, tensors: TensorReader, stack: Stack) -> IntegerWeight:
        return IntegerWeight(self.shard_layout(stack.inputs), stack.shape, self._read_stack(tensors, stack))

    def shard_layout(self, inputs: Shard) -> IntegerLayout:
        """The layout of a shard, whose groups are counted from its own first input.

        A shard that begins within a group gets smaller groups, which repeat the checkpoint's scales.
        """
        group_size = self.layout.group_size
        is_within_one_group = inputs.start // group_size == (inputs.stop - 1) // group_size
        if is_within_one_group and not self.layout.subgroup_size:
            return self.layout._replace(group_size=WHOLE_ROW)
        if inputs.start % QUANT_GROUP_SIZE:
            raise StartupError(
                f"its quantized weights can be cut only every {QUANT_GROUP_SIZE} inputs, and {inputs.total} "
                f"inputs would be cut at {inputs.start}. Use fewer ranks."
            )
        return self.layout._replace(group_size=math.gcd(group_size, inputs.start))

    @abstractmethod
    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        """Read some rows of the weight `name`, cut to a shard of its inputs and in that shard's layout."""

    def cut_inputs(self, rows: IntegerRows, inputs: Shard) -> IntegerRows:
        """Cut whole rows to a shard of their inputs."""
        layout = self.shard_layout(inputs)
        if inputs.size == inputs.total:
            return rows._replace(layout=layout)
        return rows.select_inputs(torch.arange(inputs.start, inputs.stop), layout.group_size)

    def _read_stack(self, tensors: TensorReader, stack: Stack) -> Iterator[IntegerRows]:
        rows_per_read = max(1, _WEIGHTS_PER_READ // stack.inputs.total)
        for name, outputs in stack.shards:
            for start in range(outputs.start, outputs.stop, rows_per_read):
                rows = slice(start, min(start + rows_per_read, outputs.stop))
                yield self.read_rows(tensors, name, rows, stack.inputs)


@dataclass(frozen=True)
class ReorderableFormat(IntegerFormat):
    """An integer format that may have been quantized in activation order.

    A group's inputs are then scattered, and a tensor names each input's group. Its columns are sorted by
    group as they load, and the activations are gathered to match.
    """

    activation_order: bool = False  # what the config says. When a weight is read, its own tensors decide
    group_index_suffix: str | None = None  # of the tensor with each input's group, if there is one

    def size_bytes(self, outputs: Shard, inputs: Shard) -> int:
        if self.activation_order:
            _require_whole(inputs)
        return super().size_bytes(outputs, inputs)

    def input_order(self, tensors: TensorReader, name: str) -> Tensor | None:
        if self.group_index_suffix is None:
            return None
        groups = tensors.read(module_of(name) + self.group_index_suffix).long()
        in_order = torch.arange(len(groups)) // self.layout.group_size
        if torch.equal(groups, in_order):
            return None
        sorted_groups, order = groups.sort(stable=True)
        if not torch.equal(sorted_groups, in_order):
            raise StartupError(f"The groups of {name} are not all of {self.layout.group_size} inputs.")
        return order

    def sort_and_cut_inputs(
        self, tensors: TensorReader, name: str, rows: IntegerRows, inputs: Shard
    ) -> IntegerRows:
        """Put the columns of whole rows in `input_order`, and cut them to a shard of their inputs."""
        order = self.input_order(tensors, name)
        if order is not None:
            _require_whole(inputs)
            rows = rows._replace(codes=rows.codes[:, order])
        return self.cut_inputs(rows, inputs)


def module_of(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Split int32 [..., words] into values of 4 or 8 bits, lowest first: uint8 [..., words * 32 / bits]."""
    values = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 8:
        return values
    return torch.stack([values & 0x0F, values >> 4], dim=-1).flatten(-2)


def covering_words(rows: slice, bits: int) -> tuple[slice, slice]:
    """For values packed into 32-bit words: the words that hold `rows`, and where in those the rows lie."""
    per_word = 32 // bits
    first_word = rows.start // per_word
    skipped = first_word * per_word
    return slice(first_word, math.ceil(rows.stop / per_word)), slice(
        rows.start - skipped, rows.stop - skipped
    )


def group_size_of(scales: StoredTensor, num_groups: int, inputs: int, declared: int) -> int:
    """The group size that a weight's scales imply. It is the `declared` one if that fits them."""
    if num_groups == 1:
        return WHOLE_ROW
    if math.ceil(inputs / declared) == num_groups:
        return declared
    if num_groups == 0 or inputs % (num_groups * QUANT_GROUP_SIZE):
        raise StartupError(
            f"{scales.path}: {scales.key} has {num_groups} groups for {inputs} inputs, and a group must be a "
            f"multiple of {QUANT_GROUP_SIZE} inputs."
        )
    return inputs // num_groups


def find_scales(stored: Mapping[str, StoredTensor], name: str, codes: StoredTensor) -> StoredTensor:
    """The scales `name`, which must be a matrix of floats, of the weight whose codes are `codes`."""
    scales = stored.get(name)
    if scales is None or scales.dtype not in FLOAT_DTYPES or len(scales.shape) != 2:
        raise StartupError(
            f"{codes.path} stores {codes.key} as integers, but has no matrix of scales for it."
        )
    return scales


def _require_whole(inputs: Shard) -> None:
    if inputs.size < inputs.total:
        raise StartupError(
            "it was quantized in activation order (desc_act), which scatters each group over all the ranks. "
            "Use one rank, or a checkpoint without desc_act."
        )
