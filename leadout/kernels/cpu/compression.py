"""Compresses bfloat16 panels without loss, so that a pass reads a quarter less memory.

A panel is cut into chunks of `chunk_depth`. A compressed chunk is the groups of `compressed_group.py`, and
then its outliers. Those are the weights that a group garbles, each as its index and its bits. A chunk with
many outliers stays as it is. The order of the weights does not matter, so a panel may hold them singly or in
pairs.

The chunks lie end to end from the start of the panels' memory, since the CPU's prefetcher would read any gap.
Each has a header: its offset and size in bytes, its base, and its number of outliers. The headers are int64
[panels, chunks, 4].
"""

import numpy as np
from numba import prange

from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.compressed_group import (
    GROUP_WEIGHTS,
    NUM_EXPONENTS,
    PACKED_GROUP_ELEMENTS,
    pack_group,
    unpack_group,
)
from leadout.kernels.cpu.memory import Pointer, Streams, at, cast, prefetch
from leadout.kernels.cpu.tasks import cdiv
from leadout.kernels.cpu.tile import CACHE_LINE, PANEL_COLUMNS

Array = np.ndarray

_MAX_CHUNK_WEIGHTS = 256 * PANEL_COLUMNS  # so that a decompressed chunk stays in the L1 cache
_WEIGHT_BYTES = 2
_OFFSET = 0
_SIZE = 1
_BASE = 2
_NUM_OUTLIERS = 3
_UNCOMPRESSED = -1  # in place of a number of outliers
_WEIGHTS_PER_OUTLIER = 64  # at least, or the chunk stays as it is
# Of a bell curve's weights, the smallest lie much further below the mean exponent than the largest above.
_EXPONENTS_BELOW_MEAN = 5
_EXPONENT_BITS = 0x7F  # of a high byte


@kernel
def compress(panels: Array) -> Array:
    """Compress bfloat16 `panels`, [panels, depth, PANEL_COLUMNS], in place. Returns the headers."""
    headers = np.empty((len(panels), cdiv(panels.shape[1], chunk_depth(panels)), 4), np.int64)
    for panel in prange(len(panels)):
        _compress_panel(panels, panel, headers)
    _close_gaps(panels, headers)
    return headers


@helper
def chunk_depth(panels: Array) -> int:
    """Return the depth of each chunk of a panel. The last may have a little less."""
    depth = panels.shape[1]
    num_chunks = cdiv(_num_weights(panels, depth), _MAX_CHUNK_WEIGHTS)
    group_depth = GROUP_WEIGHTS // _num_weights(panels, 1)
    return cdiv(depth, num_chunks * group_depth) * group_depth


@helper
def chunk_buffer() -> Array:
    """Allocate room for one chunk's weights, aligned so that no register spans two cache lines."""
    memory = np.empty(_MAX_CHUNK_WEIGHTS + CACHE_LINE, np.uint16)
    padding_bytes = CACHE_LINE - np.int64(memory.ctypes.data) % CACHE_LINE
    return memory[padding_bytes // _WEIGHT_BYTES :]


@helper
def stored_chunk(panels: Array, header: Pointer) -> tuple[Pointer, int]:
    """Return a pointer to a chunk's bytes, and their number."""
    return at(cast(at(panels, 0), np.uint8), header[_OFFSET]), header[_SIZE]


@helper
def decompress(panels: Array, header: Pointer, depth: int, buffer: Array, upcoming: Streams) -> Pointer:
    """Return a chunk's weights, which may be in `buffer`, and meanwhile prefetch `upcoming`."""
    chunk, _ = stored_chunk(panels, header)
    if header[_NUM_OUTLIERS] == _UNCOMPRESSED:
        return cast(chunk, panels.dtype.type)
    packed = cast(chunk, np.uint16)
    base = header[_BASE]
    num_groups = _num_weights(panels, depth) // GROUP_WEIGHTS
    first_stream, stream_bytes, stream_stride = upcoming
    group_stride = cdiv(stream_bytes, num_groups)
    for group in range(num_groups):
        prefetch(at(first_stream, group * group_stride))
        prefetch(at(first_stream, group * group_stride + stream_stride))
        unpack_group(at(packed, group * PACKED_GROUP_ELEMENTS), base, at(buffer, group * GROUP_WEIGHTS))
    outliers = at(packed, num_groups * PACKED_GROUP_ELEMENTS)
    for outlier in range(header[_NUM_OUTLIERS]):
        buffer[outliers[2 * outlier]] = outliers[2 * outlier + 1]
    return cast(at(buffer, 0), panels.dtype.type)


@helper
def _num_weights(panels: Array, depth: int) -> int:
    """Return the weights in this much of a panel's depth."""
    return depth * PANEL_COLUMNS * panels.itemsize // _WEIGHT_BYTES


@helper
def _compress_panel(panels: Array, panel: int, headers: Array) -> None:
    """Compress each chunk of a panel in its own place."""
    packed = chunk_buffer()
    unpacked = chunk_buffer()
    full_depth = chunk_depth(panels)
    for index, start in enumerate(range(0, panels.shape[1], full_depth)):
        depth = min(full_depth, panels.shape[1] - start)
        num_weights = _num_weights(panels, depth)
        chunk = cast(at(panels, (panel, start)), np.uint16)
        header = at(headers, (panel, index))
        header[_BASE] = _choose_base(chunk, num_weights)
        header[_NUM_OUTLIERS] = _pack_chunk(chunk, num_weights, header[_BASE], packed, unpacked)
        length = num_weights
        if header[_NUM_OUTLIERS] != _UNCOMPRESSED:
            length = num_weights // GROUP_WEIGHTS * PACKED_GROUP_ELEMENTS + 2 * header[_NUM_OUTLIERS]
            for i in range(length):
                chunk[i] = packed[i]
        header[_OFFSET] = panel * panels.strides[0] + start * panels.strides[1]
        header[_SIZE] = length * _WEIGHT_BYTES


@helper
def _close_gaps(panels: Array, headers: Array) -> None:
    """Move each chunk down to the end of the one before it."""
    end = 0
    for panel in range(headers.shape[0]):
        for index in range(headers.shape[1]):
            header = at(headers, (panel, index))
            source, size = stored_chunk(panels, header)
            aligned = cdiv(end, CACHE_LINE) * CACHE_LINE
            header[_OFFSET] = min(aligned, header[_OFFSET])  # moved up, it would overwrite itself
            destination, _ = stored_chunk(panels, header)
            for i in range(size):
                destination[i] = source[i]
            end = header[_OFFSET] + size


@helper
def _choose_base(weights: Pointer, num_weights: int) -> int:
    """Return the lowest exponent bits that a chunk's codes will stand for."""
    total = 0
    for i in range(num_weights):
        total += (weights[i] >> 8) & _EXPONENT_BITS
    base = round(total / num_weights) - _EXPONENTS_BELOW_MEAN
    return min(max(base, 0), _EXPONENT_BITS + 1 - NUM_EXPONENTS)


@helper
def _pack_chunk(weights: Pointer, num_weights: int, base: int, packed: Array, unpacked: Array) -> int:
    """Write a chunk's compressed form to `packed`. Returns its number of outliers, or _UNCOMPRESSED."""
    if num_weights % GROUP_WEIGHTS:
        return _UNCOMPRESSED
    num_groups = num_weights // GROUP_WEIGHTS
    outliers = at(packed, num_groups * PACKED_GROUP_ELEMENTS)
    num_outliers = 0
    for group in range(num_groups):
        first = group * GROUP_WEIGHTS
        packed_group = at(packed, group * PACKED_GROUP_ELEMENTS)
        pack_group(at(weights, first), base, packed_group)
        unpack_group(packed_group, base, at(unpacked, 0))
        if _are_equal(at(weights, first), at(unpacked, 0)):
            continue
        for i in range(GROUP_WEIGHTS):
            if unpacked[i] != weights[first + i]:
                outliers[2 * num_outliers] = first + i
                outliers[2 * num_outliers + 1] = weights[first + i]
                num_outliers += 1
        if num_outliers * _WEIGHTS_PER_OUTLIER > num_weights:
            return _UNCOMPRESSED
    return num_outliers


@helper
def _are_equal(first_group: Pointer, second_group: Pointer) -> bool:
    """Compare two groups of weights. With no early exit, the loop is vectorized."""
    differences = np.uint16(0)
    for i in range(GROUP_WEIGHTS):
        differences = np.uint16(differences | (first_group[i] ^ second_group[i]))
    return bool(differences == 0)
