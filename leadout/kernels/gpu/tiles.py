"""The tiles of a matmul, which decide its speed and cannot change a bit of its result.

What does decide the bits is in `matmul.py`, and follows from the weight alone: the length of a block of K,
and the splits of split-K.
"""

from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import torch
import triton

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Matrix

MAX_BLOCK_M = 128

# Every tile has a multiple of 64 outputs and of 4 warps, so Triton gives all of them the same kind of
# tensor core instruction. Another kind could round differently.
_BLOCK_MS = (16, 32, 64, MAX_BLOCK_M)
_BLOCK_NS = (64, 128)
_WARPS = (4, 8)
_STAGES = (3, 4, 6)
_MAX_SUMS_PER_THREAD = 64  # a program keeps up to three such accumulators in its 255 registers a thread
_LARGE_TILE_SHARED_BYTES = 128 << 10


class MatmulShape(NamedTuple):
    """What the best tile for a matmul depends on, beside the GPU and the number of tokens."""

    outputs: int
    inputs: int
    weight_dtype: str  # as torch names it: "bfloat16", "float8_e4m3fn"
    activation_dtype: str

    @classmethod
    def of(cls, weight: Matrix, inputs: int, activation_dtype: torch.dtype) -> "MatmulShape":
        """Describe a packed weight's matmul with activations of `inputs` columns."""
        return cls(weight.outputs, inputs, _dtype_name(weight.data.dtype), _dtype_name(activation_dtype))

    @property
    def block_k(self) -> int:
        """How many inputs one step of the loop multiplies. It affects rounding, so no tile chooses it."""
        return 32 if self.activation_dtype == "float32" else SCALE_BLOCK

    def stage_bytes(self, block_m: int, block_n: int) -> int:
        """Return the shared memory that one pipeline stage of a tile takes."""
        activation_bytes = block_m * getattr(torch, self.activation_dtype).itemsize
        weight_bytes = block_n * getattr(torch, self.weight_dtype).itemsize
        return self.block_k * (activation_bytes + weight_bytes)


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, and the resources that it gets."""

    block_m: int  # tokens
    block_n: int  # outputs
    num_warps: int
    num_stages: int

    @property
    def launch_arguments(self) -> dict[str, int]:
        """The keyword arguments that give a kernel this tile."""
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "NUM_STAGES": self.num_stages,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


# Measured tiles by shape, and then by the most tokens that each is for.
TileTable = Mapping[MatmulShape, Mapping[int, Tile]]


def choose_tile(gpu: Gpu, table: TileTable, shape: MatmulShape, num_tokens: int) -> Tile:
    """Return the table's tile for the fewest tokens that are at least `num_tokens`, or else the default."""
    tiles = table.get(shape, {})
    token_counts = [count for count in tiles if count >= num_tokens]
    if token_counts:
        return tiles[min(token_counts)]
    return default_tile(gpu, shape, num_tokens)


def default_tile(gpu: Gpu, shape: MatmulShape, num_tokens: int) -> Tile:
    """Choose a tile by rule: narrow until wide ones fill the GPU twice over, in half the shared memory."""
    has_room = gpu.shared_bytes > _LARGE_TILE_SHARED_BYTES
    block_m = min(_block_m_to_hold(num_tokens), 128 if has_room else 64)
    num_wide_tiles = triton.cdiv(num_tokens, 128) * triton.cdiv(shape.outputs, 128)
    is_large = has_room and num_tokens > 128
    block_n = 128 if is_large and num_wide_tiles >= 2 * gpu.multiprocessors else 64
    num_warps = 8 if is_large else 4  # on 4, a program that adds up its own splits runs out of registers
    num_stages = gpu.shared_bytes // 2 // shape.stage_bytes(block_m, block_n)
    return Tile(block_m, block_n, num_warps, min(max(num_stages, min(_STAGES)), max(_STAGES)))


def candidate_tiles(gpu: Gpu, shape: MatmulShape, num_tokens: int) -> list[Tile]:
    """Return the tiles that are worth timing for this many tokens, the default first."""
    default = default_tile(gpu, shape, num_tokens)
    tallest = _block_m_to_hold(num_tokens)
    candidates = [default]
    for choices in product(_BLOCK_MS, _BLOCK_NS, _WARPS, _STAGES):
        tile = Tile(*choices)
        suits_tokens = tile.block_m in (tallest, tallest // 2)
        suits_warps = tile.num_warps == 4 or tile.block_n == 128
        if tile != default and suits_tokens and suits_warps and is_valid_tile(gpu, shape, tile):
            candidates.append(tile)
    return candidates


def is_valid_tile(gpu: Gpu, shape: MatmulShape, tile: Tile) -> bool:
    """Return whether a tile keeps the bits of the default one, and fits this GPU's registers and memory."""
    if tile.block_m not in _BLOCK_MS or tile.block_n not in _BLOCK_NS or tile.num_warps not in _WARPS:
        return False
    if tile.block_m * tile.block_n > _MAX_SUMS_PER_THREAD * 32 * tile.num_warps:
        return False
    shared_bytes = tile.num_stages * shape.stage_bytes(tile.block_m, tile.block_n)
    return tile.num_stages >= min(_STAGES) and shared_bytes <= gpu.shared_bytes


def _block_m_to_hold(num_tokens: int) -> int:
    """Return the smallest height of tile that holds `num_tokens`, or the largest if none does."""
    return min(max(triton.next_power_of_2(num_tokens), min(_BLOCK_MS)), MAX_BLOCK_M)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
