"""Whole tiny models on the Triton back end, in its interpreter."""

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from leadout.engine.selftest.interpreter import INTERPRETER
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.reference import ReferenceKernels
from tests import passes
from tests.families import WINDOW, save_family
from tests.kernels.common import REFERENCE
from tests.loader.gguf_files import SAMPLES, quantizing, rewrite
from tests.loader.test_integer_formats import save_quantized
from tests.models import harness

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret"),
    pytest.mark.usefixtures("patched_interpreter"),
]


class RoundingReference(ReferenceKernels):
    """Rounds a matmul's activations to the weight's dtype, as a GPU does. A tiny model magnifies that."""

    def linear(self, x, weight):
        return super().linear(x.to(weight.data.dtype).float(), weight)


def test_a_llama_gives_the_reference_logits_whatever_the_passes(target):
    kernels = GpuKernels(INTERPRETER, torch.float16)
    logits = passes.logits_of(passes.load(target, kernels, dtype="float16"))
    expected = passes.logits_of(passes.load(target, REFERENCE, dtype="float16"))
    assert_close(logits, expected, atol=0.05, rtol=0)
    assert torch.equal(passes.logits_of(passes.load(target, kernels, dtype="float16"), sizes=[24]), logits)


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
    folder = save_family(family, tmp_path)
    tested = harness.load(folder, GpuKernels(INTERPRETER, getattr(torch, dtype)), dtype=dtype)
    reference = harness.load(folder, RoundingReference(INTERPRETER.device), dtype=dtype)
    # For each pass: tokens that are certain, draft tokens that are accepted, and those that are rejected.
    prefill_verify_decode = [(WINDOW, 0, 0), (1, 1, 2), (1, 0, 0)]
    logits = harness.logits_of(tested, prefill_verify_decode)
    assert_close(logits, harness.logits_of(reference, prefill_verify_decode), atol=tolerance, rtol=0)
    assert torch.equal(harness.logits_of(tested, [(WINDOW + 3, 0, 0)]), logits)


@pytest.mark.parametrize("kind", ["gguf", "gptq", "int4"])
def test_integer_weights_give_the_reference_logits_whatever_the_passes(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"dtype": "float32"}
    if kind == "gguf":
        model = rewrite(
            SAMPLES / "qwen3moe.gguf", tmp_path / "model.gguf", change=quantizing("Q4_1", "Q8_0", "F32")
        )
    elif kind == "gptq":
        model, _ = save_quantized(tmp_path, "gptq in activation order", "qwen3_moe")
    else:
        model = save_family("llama", tmp_path, num_hidden_layers=1)
        settings["quantization"] = kind
    tested = harness.load(model, GpuKernels(INTERPRETER, torch.float32), **settings)
    prefill_verify = [(3, 0, 0), (1, 1, 1)]
    logits = harness.logits_of(tested, prefill_verify)
    expected = harness.logits_of(harness.load(model, REFERENCE, **settings), prefill_verify)
    assert_close(logits, expected, atol=1e-3, rtol=0)
    assert torch.equal(harness.logits_of(tested, [(5, 0, 0)]), logits)
