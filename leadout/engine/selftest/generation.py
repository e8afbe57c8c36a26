"""Whole generations through the engine, which must give the same tokens by different paths."""

from typing import Any, NamedTuple

import torch

from leadout.engine.request import GREEDY, EngineOutput, Request, Sampling
from leadout.engine.selftest import models
from leadout.engine.selftest.compare import REFERENCE
from leadout.engine.worker.cuda_graph import GraphExecutor
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Kernels
from leadout.policy.admission import Decision


class _Workload(NamedTuple):
    """Requests that run side by side. Request `i` has `prompt_lengths[i]` and `block_sizes[i]`."""

    prompt_lengths: tuple[int, ...]
    reply_length: int
    block_sizes: tuple[int, ...]


_TINY = models.llama(32, 48, 2, (2, 1, 16), 97)
_SMALL = models.llama(1024, 3072, 4, (16, 8, 128), 8192)  # the layers of Qwen3-0.6B
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_SAMPLINGS = GREEDY, Sampling(0.8, 20, 0.9, 7), Sampling(1.0, 0, 1.0, -3)
_SHORT = _Workload((14, 3), 7, (2, 3))
_LONG = _Workload((5, 250, 700), 80, (8, 3, 5))

Replies = list[list[EngineOutput]]


def against_the_reference(gpu: Gpu) -> str:
    """Check that Triton's kernels generate what the reference kernels do."""
    ours = _generate(_TINY, GpuKernels(gpu, torch.float32), _SHORT, drafts=True, dtype="float32")
    theirs = _generate(_TINY, REFERENCE, _SHORT, drafts=True, dtype="float32")
    num_tokens = _assert_same_tokens(ours, theirs)
    accepted, drafted = _assert_mixed_acceptance(ours)
    return f"{num_tokens} tokens equal the reference's, with {accepted} of {drafted} draft tokens accepted"


def graphs_against_eager(gpu: Gpu) -> str:
    """Check that CUDA graphs change no token."""
    graphed = _generate_long(gpu, _SMALL, drafts=True, enforce_eager=False)
    eager = _generate_long(gpu, _SMALL, drafts=True, enforce_eager=True)
    num_tokens = _assert_same_tokens(graphed, eager)
    return f"{num_tokens} tokens equal those without graphs"


def speculation_against_plain(gpu: Gpu) -> str:
    """Check that a drafter changes no token."""

    def in_both_formats(drafts: bool) -> Replies:
        in_fp8 = _generate_long(gpu, {**_SMALL, **_FP8}, drafts, kv_cache_dtype="fp8")
        return _generate_long(gpu, _SMALL, drafts) + in_fp8

    speculative = in_both_formats(drafts=True)
    plain = in_both_formats(drafts=False)
    num_tokens = _assert_same_tokens(speculative, plain)
    accepted, drafted = _assert_mixed_acceptance(speculative)
    return (
        f"{num_tokens} tokens equal plain decoding's, in bfloat16 and FP8, "
        f"with {accepted} of {drafted} draft tokens accepted"
    )


def _generate_long(gpu: Gpu, shape: models.Shape, drafts: bool, **settings: Any) -> Replies:
    return _generate(shape, GpuKernels(gpu, torch.bfloat16), _LONG, drafts, dtype="bfloat16", **settings)


def _generate(
    shape: models.Shape, kernels: Kernels, workload: _Workload, drafts: bool, **settings: Any
) -> Replies:
    """Run a workload of seeded prompts on a new engine with random weights, and return each one's outputs.

    With `drafts`, the requests speculate at the workload's block sizes. `settings` are `EngineSettings`.
    """
    engine = models.load(shape, kernels, drafts, **settings)
    has_graphs = isinstance(engine.target.executor, GraphExecutor)
    expects_graphs = not settings.get("enforce_eager", False)
    if kernels.device.type == "cuda" and has_graphs != expects_graphs:
        raise AssertionError("graphs do not follow enforce_eager")
    generator = torch.Generator().manual_seed(0)
    requests = []
    for length, sampling, block_size in zip(
        workload.prompt_lengths, _SAMPLINGS, workload.block_sizes, strict=False
    ):
        prompt = torch.randint(shape["vocab_size"], [length], generator=generator).tolist()
        decision = Decision(block_size if drafts else 0, "set by the self-test")
        requests.append(Request(prompt, workload.reply_length, sampling, decision=decision))
    return models.generate(engine, requests)


def _assert_same_tokens(one_way: Replies, other_way: Replies) -> int:
    """Raise unless the replies have the same tokens. Returns the number of tokens compared."""
    first = _tokens_of(one_way)
    second = _tokens_of(other_way)
    for index, (token, other_token) in enumerate(zip(first, second, strict=True)):
        if token != other_token:
            raise AssertionError(
                f"token {index} of {len(first)} is {token} one way and {other_token} the other"
            )
    return len(first)


def _tokens_of(replies: Replies) -> list[int]:
    return [token for outputs in replies for output in outputs for token in output.tokens]


def _assert_mixed_acceptance(replies: Replies) -> tuple[int, int]:
    """Raise unless some draft tokens were accepted and some rejected. Returns (accepted, drafted)."""
    outputs = [output for reply in replies for output in reply]
    accepted = sum(len(output.tokens) - 1 for output in outputs)
    drafted = sum(output.drafted for output in outputs)
    if not 0 < accepted < drafted:
        raise AssertionError(
            f"{accepted} of {drafted} draft tokens were accepted, which leaves a case untested"
        )
    return accepted, drafted
