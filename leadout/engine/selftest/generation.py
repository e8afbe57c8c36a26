"""Whole generations through the engine, which must give the same tokens by different roads."""

from collections.abc import Sequence
from typing import Any

import torch

from leadout.engine.request import GREEDY, EngineOutput, Request, Sampling
from leadout.engine.selftest import models
from leadout.engine.selftest.compare import REFERENCE
from leadout.engine.worker.cuda_graph import GraphedPasses
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Kernels
from leadout.policy.admission import Decision

_TINY = models.llama(32, 48, 2, (2, 1, 16), 97)
_SMALL = models.llama(1024, 3072, 4, (16, 8, 128), 8192)  # the layers of Qwen3-0.6B
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_SAMPLINGS = GREEDY, Sampling(0.8, 20, 0.9, 7), Sampling(1.0, 0, 1.0, -3)
# The lengths of the prompts and of the replies, and the block sizes.
_SHORT, _LONG = ((14, 3), 7, (2, 3)), ((5, 250, 700), 80, (8, 3, 5))


def against_the_reference(gpu: Gpu) -> str:
    ours, theirs = (
        _generate(_TINY, kernels, _SHORT, True, dtype="float32")
        for kernels in (GpuKernels(gpu, torch.float32), REFERENCE)
    )
    return f"{_same_tokens(ours, theirs)} the reference's, {_guesses(ours)}"


def graphs_against_eager(gpu: Gpu) -> str:
    graphed, eager = (_on_a_card(gpu, _SMALL, True, enforce_eager=each) for each in (False, True))
    return f"{_same_tokens(graphed, eager)} those without graphs"


def speculation_against_plain(gpu: Gpu) -> str:
    speculative, plain = (
        _on_a_card(gpu, _SMALL, drafts) + _on_a_card(gpu, {**_SMALL, **_FP8}, drafts, kv_cache_dtype="fp8")
        for drafts in (True, False)
    )
    return (
        f"{_same_tokens(speculative, plain)} plain decoding's, in bfloat16 and FP8, {_guesses(speculative)}"
    )


def _on_a_card(gpu: Gpu, shape: models.Shape, drafts: bool, **settings: Any) -> list[list[EngineOutput]]:
    return _generate(shape, GpuKernels(gpu, torch.bfloat16), _LONG, drafts, dtype="bfloat16", **settings)


def _generate(
    shape: models.Shape, kernels: Kernels, load: Any, drafts: bool, **settings: Any
) -> list[list[EngineOutput]]:
    (lengths, reply, blocks), generator = load, torch.Generator().manual_seed(0)
    engine, runner = models.load(shape, kernels, drafts, **settings)
    if kernels.device.type == "cuda" and isinstance(runner.passes, GraphedPasses) == bool(
        settings.get("enforce_eager")
    ):
        raise AssertionError("graphs do not follow enforce_eager")
    prompts = [
        torch.randint(shape["vocab_size"], [length], generator=generator).tolist() for length in lengths
    ]
    requests = [
        Request(prompt, reply, sampling, decision=Decision(block if drafts else 0, "set by the self-test"))
        for prompt, sampling, block in zip(prompts, _SAMPLINGS, blocks, strict=False)
    ]
    return models.generate(engine, requests)


def _same_tokens(*runs: Sequence[Sequence[EngineOutput]]) -> str:
    first, second = ([token for steps in run for step in steps for token in step.tokens] for run in runs)
    if first != second:
        at = next(i for i, pair in enumerate(zip(first, second, strict=True)) if pair[0] != pair[1])
        raise AssertionError(f"token {at} of {len(first)} is {first[at]} one way and {second[at]} the other")
    return f"{len(first)} tokens equal"


def _guesses(run: Sequence[Sequence[EngineOutput]]) -> str:
    steps = [step for steps in run for step in steps]
    accepted, drafted = sum(len(step.tokens) - 1 for step in steps), sum(step.drafted for step in steps)
    if not 0 < accepted < drafted:
        raise AssertionError(f"{accepted} of {drafted} guesses were accepted, which leaves a case untested")
    return f"with {accepted} of {drafted} guesses accepted"
