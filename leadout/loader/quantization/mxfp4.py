"""MXFP4 weights, as in gpt-oss's experts: two 4-bit floats in a byte, and a byte of scale for each block."""

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK


def is_usually_quantized(weight_name: str) -> bool:
    """Whether MXFP4 checkpoints usually quantize this weight, as they do the experts'."""
    return ".experts." in weight_name


def row_bytes(inputs: Shard) -> int:
    """The memory that one output's weights and scales take once loaded."""
    return inputs.size // 2 + _blocks(inputs).size


def shard_weight(weight: Tensor, scales: Tensor, outputs: Shard, inputs: Shard) -> tuple[Tensor, Tensor]:
    """Cut a shard out of a stored weight and its scales.

    Returns the packed weight, [outputs.size, inputs.size / 2], and the scales,
    [outputs.size, inputs.size / MXFP4_BLOCK]. Both are uint8.
    """
    blocks = _blocks(inputs)
    packed_bytes = blocks.times(MXFP4_BLOCK // 2)
    return weight[outputs.indices, packed_bytes.indices], scales[outputs.indices, blocks.indices]


def _blocks(inputs: Shard) -> Shard:
    """The blocks that make up a shard of a weight's inputs. A shard that would cut one is refused."""
    if any(boundary % MXFP4_BLOCK for boundary in inputs):
        raise StartupError(
            f"its MXFP4 scales cover {MXFP4_BLOCK} inputs each, and a rank would hold {inputs.size} of "
            f"{inputs.total}."
        )
    return Shard(inputs.total // MXFP4_BLOCK, inputs.start // MXFP4_BLOCK, inputs.stop // MXFP4_BLOCK)
