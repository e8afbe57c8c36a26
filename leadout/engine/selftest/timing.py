"""Times one stream of a random model, beside transformers and the card's memory bandwidth."""

import gc
import time
from collections.abc import Callable
from functools import partial

import torch

from leadout.engine.kv_cache.pages import Context
from leadout.engine.request import GREEDY, Request
from leadout.engine.selftest import models
from leadout.engine.worker.input_batch import Run
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.machine import gigabytes

# Llamas with the sizes of Qwen3's models.
SHAPES = {
    "0.6B": models.llama(1024, 3072, 28, (16, 8, 128), 151936, tie_word_embeddings=True),
    "8B": models.llama(4096, 12288, 36, (32, 8, 128), 151936),
}
_PROMPT, _REPLY, _BLOCK = 256, 128, 16
_PROBE_BYTES, _SPARE_BYTES = 1 << 30, 3 << 30


def race(shape: models.Shape, gpu: Gpu) -> str:
    """Speed is reported and never judged, since cards differ."""
    table = shape["vocab_size"] * shape["hidden_size"]
    layer_width = 3 * shape["intermediate_size"] + 2 * shape["head_dim"] * (
        shape["num_attention_heads"] + shape["num_key_value_heads"]
    )
    # A pass reads every weight but the embedding.
    read = 2 * (table + shape["num_hidden_layers"] * shape["hidden_size"] * layer_width)
    torch.cuda.empty_cache()
    if (free := torch.cuda.mem_get_info()[0]) < (needed := read + 2 * table + _SPARE_BYTES):
        return f"not timed: it needs {gigabytes(needed)}, and {gigabytes(free)} is free"
    bandwidth, (token, one, block) = _bandwidth(gpu), _leadout(shape, gpu)
    gc.collect()
    return (
        f"{1 / token:.0f} tok/s, which is {read / token / bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s; "
        f"{_BLOCK} tokens cost {block / one:.2f}x one; transformers {1 / _transformers(shape, gpu):.0f} tok/s"
    )


def _bandwidth(gpu: Gpu) -> float:
    """In bytes a second: the better of reading and of copying."""
    source, copy = gpu.empty(2, _PROBE_BYTES // 4).zero_()
    copying = _seconds(lambda: [copy.copy_(source) for _ in range(20)]) / 2
    return 20 * _PROBE_BYTES / min(copying, _seconds(lambda: [source.sum() for _ in range(20)]))


def _leadout(shape: models.Shape, gpu: Gpu) -> tuple[float, float, float]:
    """Seconds for a token through the whole engine, for a pass of one token, and for a pass of a block."""
    kernels = GpuKernels(gpu, torch.bfloat16)
    engine, runner = models.load(shape, kernels, False, dtype="bfloat16", max_num_seqs=_BLOCK)
    assert runner.capacity.draws >= _BLOCK, "a block would not be replayed as a graph"
    token = _per_token(lambda reply: models.generate(engine, [Request([1] * _PROMPT, reply, GREEDY)]))
    runner.pool.reserve(context := Context([2] * _PROMPT), _PROMPT + _BLOCK)
    runner.draw([Run(context, context.tokens, 0, GREEDY)])
    context.cached = _PROMPT
    one, block = (_seconds(partial(runner.draw, [Run(context, [3] * n, n, GREEDY)]), 20) for n in (1, _BLOCK))
    return token, one, block


def _transformers(shape: models.Shape, gpu: Gpu) -> float:
    from transformers import AutoConfig, AutoModelForCausalLM

    with gpu.device:
        config = AutoConfig.for_model(**shape, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.ones(1, _PROMPT, dtype=torch.int64, device=gpu.device)
    return _per_token(
        lambda reply: model.generate(prompt, attention_mask=prompt, max_new_tokens=reply, do_sample=False)
    )


def _per_token(generate: Callable[[int], object]) -> float:
    """Leaving out the prompt."""
    return (_seconds(partial(generate, 1 + _REPLY)) - _seconds(partial(generate, 1))) / _REPLY


def _seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The least, since the first may compile, and noise only adds time."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)
