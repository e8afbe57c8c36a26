"""The kernels built for other x86 CPUs: run where this one can, and otherwise only compiled."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from leadout.kernels.compile_cache import cache_folder

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 only")]

HERE = Path(__file__).parent
TESTS_OF_TILES = ["test_matmul.py", "test_attention.py", "test_moe.py", "test_quantization.py"]
OTHER_TESTS = [
    "test_bfloat16_dot.py",
    "test_compression.py",
    "test_norms_and_activations.py",
    "test_gated_delta.py",
    "test_sampling.py",
]

PYTEST_WITH_WIDE_TILES = """
import sys

import numba
import pytest
from llvmlite import binding

numba.njit(lambda: 0)()  # fixes the real target
feature_map = type(binding.get_host_cpu_features())
flatten = feature_map.flatten
# AVX-512 is claimed only while the tile's shape is chosen. LLVM splits vectors to fit the real registers.
feature_map.flatten = lambda self: flatten(self) + ",+avx512f"
from leadout.kernels.cpu import tile
feature_map.flatten = flatten

assert (tile.PANEL_COLUMNS, tile.TILE_ROWS) == (32, 12)
sys.exit(pytest.main(sys.argv[1:]))
"""

COUNT_WIDE_INSTRUCTIONS = """
from numba.types import CPointer, Tuple, boolean, float32, float64, int16, int64, none, uint8, uint16

from numba import from_dtype

from leadout.kernels.cpu import attention, integer_layout, matmul, quantized_matmul

rows = float32[:, ::1]
heads = float32[:, :, ::1]
integers = int64[::1]
table = int64[:, ::1]
cache = int16[:, :, :, ::1]
bfloat16_panels = uint16[:, :, ::1]
integer_panels = uint8[::1]
headers = int64[:, :, ::1]
buffer = uint16[::1]
part = from_dtype(integer_layout.PART)
params = Tuple([float64, int64, boolean, float64])

matmul.multiply.compile((rows, table, bfloat16_panels, none, headers, int64, int64))
attention.attend.compile((heads, integers, integers, table, cache, cache, float32[::1], params, int64))
quantized_matmul.multiply.compile((rows, table, integer_panels, part[::1], int64, int64))


def count(function, signature, instruction):
    # A kernel from the cache has no assembly to show, but its helpers can be compiled alone.
    function.compile(signature)
    lines = function.inspect_asm(signature).splitlines()
    print(sum(instruction in line and "zmm" in line for line in lines))


count(
    matmul._multiply_panel,
    (heads, int64, int64, bfloat16_panels, none, headers, buffer, int64, int64, CPointer(float32), int64),
    "vfmadd",
)
count(attention._multiply_by_keys, (rows, int64, cache, int64, CPointer(int64), int64, rows), "vfmadd")
"""

PRINT_PAIRED_ASSEMBLY = """
from numba.types import CPointer, float32, int64, none, uint16, uint32

from leadout.kernels.cpu.matmul import _multiply_panel

weight = (uint32[:, :, ::1], none, none, uint16[::1])
signature = (float32[:, :, ::1], int64, int64, *weight, int64, int64, CPointer(float32), int64)
_multiply_panel.compile(signature)
print(_multiply_panel.inspect_asm(signature))
"""

PRINT_INTEGER_ASSEMBLY = """
import numba
import torch

from leadout.kernels.cpu.integer_layout import TileKind
from leadout.kernels.cpu.quantized_tile import _OPERAND_TYPES, tile_kernel
from leadout.kernels.integer import IntegerLayout

q8_0 = IntegerLayout(8, 32, torch.float16, "midpoint")
q4_k = IntegerLayout(4, 256, torch.float16, "value", 32)
for layout in q8_0, q4_k:
    uncached = numba.njit(tile_kernel(TileKind.of(layout)).py_func)
    uncached.compile(tuple(_OPERAND_TYPES))
    print(uncached.inspect_asm(tuple(_OPERAND_TYPES)))
"""


def run_python(variant, *arguments, **variables):
    """Run Python and return its output. Each variant of the kernels keeps a compile cache of its own."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_folder() / f"test-{variant}"), **variables}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def cpu_tests_in(file_names):
    """Return pytest's arguments for these files, without the cases that run only the reference back end."""
    return [*(HERE / name for name in file_names), "-k", "not reference] and not [reference"]


def test_a_cpu_with_only_sse2():
    tests = cpu_tests_in(TESTS_OF_TILES + OTHER_TESTS)
    assert " passed" in run_python("sse2", "-m", "pytest", *tests, NUMBA_CPU_NAME="generic")


def test_the_tile_shape_of_avx512():
    assert " passed" in run_python("wide-tiles", "-c", PYTEST_WITH_WIDE_TILES, *cpu_tests_in(TESTS_OF_TILES))


@pytest.mark.parametrize(
    ("cpu", "features", "instruction", "register"),
    [
        ("skylake-avx512", "+avx512f,+avx512bw,+avx512dq,+avx512vl", "vpmaddubsw", "zmm"),
        ("cascadelake", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni", "vpdpbusd", "zmm"),
        ("alderlake", "+avxvnni", "vpdpbusd", "ymm"),
    ],
)
def test_integer_products_use_the_best_instruction_of_the_cpu(cpu, features, instruction, register):
    features = f"+avx,+avx2,+fma,+f16c,{features}"
    assembly = run_python(cpu, "-c", PRINT_INTEGER_ASSEMBLY, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    uses = [line for line in assembly.splitlines() if instruction in line]
    assert len(uses) >= 2 * 16 * sum(range(1, 6))  # two tiles, with 16 for each row of each height
    assert all(register in line for line in uses)


def test_avx512_code_uses_its_wide_registers():
    features = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
    output = run_python(
        "avx512", "-c", COUNT_WIDE_INSTRUCTIONS, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features
    )
    in_matmul, in_attention = (int(count) for count in output.split())
    rows_of_all_tiles = sum(range(1, 13))
    assert in_matmul >= 2 * rows_of_all_tiles  # a row of a panel takes two registers
    assert in_attention >= rows_of_all_tiles


def test_pairs_use_the_bfloat16_dot_instruction():
    features = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"
    output = run_python(
        "znver4", "-c", PRINT_PAIRED_ASSEMBLY, NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES=features
    )
    assert output.count("vdpbf16ps") >= 2 * sum(range(1, 13))
