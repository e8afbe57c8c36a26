"""Turns a file of measured tiles into a table for this GPU, unless it was measured on another."""

import triton

from leadout.errors import StartupError
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.tiles import MatmulShape, Tile, TileTable, is_valid_tile
from leadout.kernels.tile_config import REMEDY, TileConfig


def tile_table(config: TileConfig, gpu: Gpu, gpu_name: str) -> TileTable:
    """Return the tiles by shape and tokens. They are known to keep the bits only where they were measured."""
    if (config.gpu, config.triton) != (gpu_name, triton.__version__):
        raise StartupError(
            f"tile_config was measured on {config.gpu} with Triton {config.triton}, and this is {gpu_name} "
            f"with Triton {triton.__version__}. {REMEDY}"
        )
    table: dict[MatmulShape, dict[int, Tile]] = {}
    for measured in config.tiles:
        shape = MatmulShape(
            measured.outputs, measured.inputs, measured.weight_dtype, measured.activation_dtype
        )
        tile = Tile(measured.block_m, measured.block_n, measured.num_warps, measured.num_stages)
        if not is_valid_tile(gpu, shape, tile):
            raise StartupError(
                f"tile_config has {tile} for a weight of {shape.outputs} x {shape.inputs}, which could "
                f"change the text or does not fit this GPU. {REMEDY}"
            )
        table.setdefault(shape, {})[measured.max_tokens] = tile
    return table
