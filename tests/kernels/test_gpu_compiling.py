"""Compiles the Triton kernels for GPUs that are not there, beyond what the self-test compiles."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest

pytest.importorskip("triton")

from leadout.engine.selftest.compiling import LAUNCHES, compile_launches
from tests.kernels import launches

pytestmark = pytest.mark.slow

DELTA_RULE = "_delta_rule_kernel"
MOE_MATMUL = "_moe_matmul_kernel"


@pytest.fixture(scope="module")
def in_compiler():
    """A function that calls another in a process where Triton compiles, since here it may interpret."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with patch.dict("os.environ", TRITON_INTERPRET="0"):
            pool.submit(int).result()  # starts the process
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize(
    ("model", "special_kernels"),
    [
        ("Qwen3.6-27B", {DELTA_RULE}),
        ("Qwen3.6-27B-FP8", {DELTA_RULE}),
        ("Qwen3.6-35B-A3B", {DELTA_RULE, MOE_MATMUL}),
        ("Qwen3.6-35B-A3B-FP8", {DELTA_RULE, MOE_MATMUL}),
        ("gemma-4-31B", {"_norm_heads_kernel"}),
        ("gpt-oss-20b", {MOE_MATMUL}),
        ("Llama-3.1-70B", set()),
    ],
)
def test_what_a_published_model_launches_compiles_and_fits_an_h100(in_compiler, model, special_kernels):
    finding, kernel_names = in_compiler(launches.compile_published_model, model)
    assert "of 227 KiB" in finding
    assert {"_matmul_kernel", "_attention_kernel"} | special_kernels <= kernel_names


@pytest.mark.parametrize("name", launches.BLOCK_DRAFTERS)
def test_dflash_2_and_dspark_compile_at_their_published_sizes(in_compiler, name):
    assert "of 227 KiB" in in_compiler(compile_launches, 90, partial(launches.launch_block_drafter, name))


def test_integer_matmuls_compile_and_fit_an_h100(in_compiler):
    assert "of 227 KiB" in in_compiler(compile_launches, 90, launches.launch_integer_matmuls)


@pytest.mark.parametrize("name", ["product", "fp8", "attention", "experts"])
def test_kernels_fit_the_smaller_shared_memory_of_sm_89(in_compiler, name):
    assert "of 99 KiB" in in_compiler(compile_launches, 89, LAUNCHES[name])


def test_too_little_shared_memory_is_noticed(in_compiler):
    with pytest.raises(AssertionError) as failure:
        in_compiler(launches.compile_attention_with_shared_memory, 8192)
    assert re.match(r"_attention_kernel needs \d+ bytes of shared memory, of 8192", str(failure.value))


def test_the_odd_shapes_that_a_gpu_is_checked_on_compile(in_compiler):
    assert "17 binaries" in in_compiler(compile_launches, 90, launches.launch_odd_shapes)


def test_the_branches_that_only_some_models_take_compile(in_compiler):
    """The interpreter accepts Python that the compiler does not."""
    assert "binaries" in in_compiler(compile_launches, 90, launches.launch_rare_branches)
