"""The disk cache of Numba's machine code: what makes a kernel compile again, and what does not."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import leadout.kernels
from leadout.kernels.cpu import compiler, sampling

KERNELS_FOLDER = Path(leadout.kernels.__file__).parent


@pytest.fixture
def hash_after_editing(tmp_path_factory, monkeypatch):
    """A function that edits a file in a fresh copy of the kernels, and hashes one module there."""

    def edit_and_hash(edited, module):
        folder = tmp_path_factory.mktemp("copy") / "kernels"
        shutil.copytree(KERNELS_FOLDER, folder, ignore=shutil.ignore_patterns("__pycache__"))
        with (folder / edited).open("a") as file:
            file.write("\nEDITED = True\n")
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "_PACKAGE_FOLDER", folder)
            return compiler.source_hash(folder / module)

    return edit_and_hash


@pytest.mark.parametrize(
    ("edited", "module"),
    [
        ("cpu/sampling.py", "cpu/sampling.py"),
        ("cpu/vector.py", "cpu/sampling.py"),
        ("cpu/codegen.py", "cpu/sampling.py"),  # only by way of other modules
        ("constants.py", "cpu/sampling.py"),
        ("cpu/quantized_matmul.py", "cpu/dense_layer.py"),  # by `from package import module`
    ],
)
def test_editing_what_a_kernel_imports_compiles_it_again(hash_after_editing, edited, module):
    assert hash_after_editing(edited, module) != compiler.source_hash(KERNELS_FOLDER / module)


@pytest.mark.parametrize("edited", ["cpu/sampling.py", "cpu/__init__.py", "cpu/new.py", "interface.py"])
def test_other_edits_and_another_install_path_keep_the_machine_code(hash_after_editing, edited):
    module = "cpu/dense_layer.py"
    assert hash_after_editing(edited, module) == compiler.source_hash(KERNELS_FOLDER / module)


def test_a_kernel_is_cached_under_the_hash_of_its_module():
    source_hash = compiler.source_hash(Path(sampling.__file__))
    assert Path(sampling.sample.stats.cache_path).name == f"sampling-{source_hash}"


def test_the_users_own_numba_settings_are_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "the user's folder")
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "InTreeCacheLocator")
    decorated = compiler.kernel(sampling.sample.py_func)
    assert Path(decorated.stats.cache_path).parent == tmp_path
    assert numba.config.CACHE_DIR == "the user's folder"
    assert numba.config.CACHE_LOCATOR_CLASSES == "InTreeCacheLocator"


@pytest.mark.slow
def test_tiles_that_different_processes_compiled_are_not_taken_for_each_other(tmp_path):
    program = """
import sys
from leadout.kernels.cpu.integer_layout import TileKind
from leadout.kernels.cpu.quantized_tile import tile_address
print(len({tile_address(TileKind(int(bits), 0, 0, 0)) for bits in sys.argv[1:]}))
"""

    def count_distinct_tiles(*bits):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", program, *bits], env=environment))

    count_distinct_tiles("4")
    count_distinct_tiles("8")
    assert count_distinct_tiles("4", "8") == 2
