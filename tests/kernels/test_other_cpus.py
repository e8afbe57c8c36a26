"""The kernels built for other x86 CPUs: run where this one can, and otherwise only compiled."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 only")]

HERE = Path(__file__).parent
WITH_WIDE_TILES = """
import sys, numba, pytest
from llvmlite import binding
numba.njit(lambda: 0)()  # fixes the real target
features = binding.get_host_cpu_features()
flatten = type(features).flatten
# Claimed only while the tile's shape is chosen. LLVM then splits its vectors to fit the real registers.
type(features).flatten = lambda self: flatten(self) + ",+avx512f"
from leadout.kernels.cpu import tile
type(features).flatten = flatten
assert (tile.PANEL_COLUMNS, tile.TILE_ROWS) == (32, 12)
sys.exit(pytest.main(sys.argv[1:]))
"""
COMPILE_PRODUCT = """
from numba import types
from leadout.kernels.cpu import attention, matmul, quantized_matmul as integer
floats, halves, ints = types.float32[:, ::1], types.int16[:, :, :, ::1], types.int64[::1]
queries, tables = types.float32[:, :, ::1], types.int64[:, ::1]
matmul.multiply.compile((floats, tables, types.uint16[:, :, ::1], types.none, types.int64, types.int64))
sinks, sight = types.float32[::1], types.Tuple([types.float64, types.int64, types.boolean, types.float64])
attention.attend.compile((queries, ints, ints, tables, halves, halves, sinks, sight, types.int64))
for function in matmul._multiply_panel, attention._multiply_by_keys:
    lines = function.inspect_asm(function.signatures[0]).splitlines()
    print(sum("vfmadd" in line and "zmm" in line for line in lines))
integer.multiply.compile((floats, tables, types.uint8[:, :, ::1], types.int64, types.int64, types.int64))
print(integer._multiply_panel.inspect_asm(integer._multiply_panel.signatures[0]).count("vpdpbusd"))
"""


def python(tmp_path, *arguments, **variables):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), **variables}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_cpu_with_only_sse2(tmp_path):
    tests = [HERE / f"test_{name}.py" for name in ("backends", "delta", "experts", "sampling")]
    chosen = *tests, HERE / "test_integers.py", "-k", "cpu or integers"
    assert " passed" in python(tmp_path, "-m", "pytest", *chosen, NUMBA_CPU_NAME="generic")


def test_the_tile_shape_of_avx512(tmp_path):
    tests = HERE / "test_backends.py", HERE / "test_experts.py", HERE / "test_integers.py"
    assert " passed" in python(tmp_path, "-c", WITH_WIDE_TILES, *tests, "-k", "cpu or integers")


def test_avx512_code_uses_its_wide_registers(tmp_path):
    features = "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
    counts = python(
        tmp_path, "-c", COMPILE_PRODUCT, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features
    )
    product, scores, integers = map(int, counts.split())
    assert product >= 2 * sum(range(13)) and scores >= sum(range(13)) and integers >= 32
