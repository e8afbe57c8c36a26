"""MXFP4 weights, as in gpt-oss's experts: two 4-bit floats in a byte, and a byte of scale for each block."""

from collections.abc import Mapping
from dataclasses import dataclass

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK
from leadout.loader.quantization.base import ScaledWeight, Stack, StoredWeight, TensorReader, WeightFormat
from leadout.loader.stored_tensor import MXFP4, UINT8, Shape, StoredTensor, require_tensor


@dataclass(frozen=True)
class Mxfp4Format(WeightFormat):
    """The weight is uint8 [outputs, inputs / 2], and its scales are uint8 [outputs, inputs / MXFP4_BLOCK]."""

    def is_usual_for(self, name: str) -> bool:
        return ".experts." in name

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        if name not in stored or stored[name].dtype != MXFP4:
            return None
        weight = require_tensor(stored, name, shape, MXFP4)
        scales = stored.get(f"{name}_scale")
        if scales is None:
            raise StartupError(f"{weight.path} stores {weight.key} as MXFP4, but it has no scales.")
        if scales.dtype != UINT8 or scales.shape != (shape[0], shape[1] // MXFP4_BLOCK):
            raise StartupError(
                f"{scales.path}: {scales.key} is {scales.shape} of {scales.dtype}, which is not a byte for "
                f"each block of a weight that is {shape}."
            )
        return StoredWeight(self, [name, f"{name}_scale"])

    def size_bytes(self, outputs: Shard, inputs: Shard) -> int:
        return outputs.size * (inputs.size // 2 + _blocks(inputs).size)

    def read(self, tensors: TensorReader, stack: Stack) -> ScaledWeight:
        blocks = _blocks(stack.inputs)
        packed_bytes = blocks.times(MXFP4_BLOCK // 2)
        values = []
        scales = []
        for name, outputs in stack.shards:
            values.append(tensors.read(name, outputs.indices)[:, packed_bytes.indices])
            scales.append(tensors.read(f"{name}_scale", outputs.indices)[:, blocks.indices])
        return ScaledWeight.concatenate(stack, values, scales)


def _blocks(inputs: Shard) -> Shard:
    """The blocks that make up a shard of a weight's inputs. A shard that would cut one is refused."""
    if any(boundary % MXFP4_BLOCK for boundary in inputs):
        raise StartupError(
            f"its MXFP4 scales cover {MXFP4_BLOCK} inputs each, and a rank would hold {inputs.size} of "
            f"{inputs.total}."
        )
    return Shard(inputs.total // MXFP4_BLOCK, inputs.start // MXFP4_BLOCK, inputs.stop // MXFP4_BLOCK)
