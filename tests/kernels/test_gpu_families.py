"""Whole models on the Triton back end: tiny ones are interpreted, and published sizes are compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from leadout.engine.selftest.interpreter import INTERPRETER, interpreting
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.reference import ReferenceKernels
from tests.families import WINDOW, save_family
from tests.models.harness import logits_of, resolve

pytestmark = pytest.mark.slow
SPECIAL_KERNELS = {
    "Qwen3.6-27B": {"_recur"},
    "Qwen3.6-27B-FP8": {"_recur", "_quantize"},
    "Qwen3.6-35B-A3B": {"_recur", "_multiply_experts"},
    "Qwen3.6-35B-A3B-FP8": {"_recur", "_multiply_experts", "_quantize"},
    "gemma-4-31B": {"_norm"},
    "gpt-oss-20b": {"_multiply_experts"},
    "Llama-3.1-70B": set(),
}


class RoundingReference(ReferenceKernels):
    """Rounds a product's tokens to the weight's type, as a card does. A tiny model magnifies that."""

    def linear(self, x, weight):
        return super().linear(x.to(weight.data.dtype).float(), weight)


def test_what_the_published_models_launch_compiles_and_fits_an_h100():
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.real_launches", *SPECIAL_KERNELS],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for line, special in zip(result.stdout.splitlines(), SPECIAL_KERNELS.values(), strict=True):
        assert {"_multiply", "_attend", *special} <= set(line.split()) and "of 227 KiB" in line


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a card, Triton does not interpret")
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("qwen3_5_moe_text", "float32", 1e-3),
        ("gemma4_small", "float32", 1e-3),
        ("gpt_oss_mxfp4", "float32", 1e-3),
        ("qwen3_5_text", "float16", 0.02),  # which narrows what passes between the kernels
    ],
)
def test_a_family_gives_the_reference_logits_whatever_the_passes(tmp_path, family, dtype, tolerance):
    resolved = resolve(save_family(family, tmp_path), dtype=dtype)
    ours, theirs = (
        ModelRunner.load(resolved, resolved.target, kernels)
        for kernels in (GpuKernels(INTERPRETER, getattr(torch, dtype)), RoundingReference(INTERPRETER.device))
    )
    passes = (WINDOW, 0, 0), (1, 1, 2), (1, 0, 0)
    with interpreting():
        assert_close(logits := logits_of(ours, passes), logits_of(theirs, passes), atol=tolerance, rtol=0)
        assert torch.equal(logits_of(ours, [(WINDOW + 3, 0, 0)]), logits)
