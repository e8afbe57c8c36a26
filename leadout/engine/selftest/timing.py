"""Times one stream of a random model, beside transformers and the GPU's memory bandwidth."""

import gc
import math
import time
from collections.abc import Callable
from functools import partial

import torch

from leadout.engine.request import GREEDY, Request
from leadout.engine.selftest import models
from leadout.engine.worker.pass_buffers import PassShape
from leadout.engine.worker.profiling import run_made_up_pass
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.machine import gigabytes

# Llamas with the sizes of Qwen3's models.
SHAPES = {
    "0.6B": models.llama(1024, 3072, 28, (16, 8, 128), 151936, tie_word_embeddings=True),
    "8B": models.llama(4096, 12288, 36, (32, 8, 128), 151936),
}
_PROMPT = 256  # tokens, like the next two
_REPLY = 128
_BLOCK = 16
_PROBE_BYTES = 1 << 30
_PROBE_REPEATS = 20
_SPARE_BYTES = 3 << 30


def race(shape: models.Shape, gpu: Gpu) -> str:
    """Time a model here and in transformers. Speed is reported and never judged, since GPUs differ."""
    embedding_size = shape["vocab_size"] * shape["hidden_size"]
    num_heads = shape["num_attention_heads"] + shape["num_key_value_heads"]
    layer_width = 3 * shape["intermediate_size"] + 2 * shape["head_dim"] * num_heads
    # A pass reads every weight but the embedding.
    bytes_read = 2 * (embedding_size + shape["num_hidden_layers"] * shape["hidden_size"] * layer_width)
    needed = bytes_read + 2 * embedding_size + _SPARE_BYTES
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    if free < needed:
        return f"not timed: it needs {gigabytes(needed)}, and {gigabytes(free)} is free"
    bandwidth = _bandwidth(gpu)
    token_s, pass_s, block_pass_s = _leadout(shape, gpu)
    gc.collect()
    share_of_bandwidth = bytes_read / token_s / bandwidth
    return (
        f"{1 / token_s:.0f} tok/s, which is {share_of_bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s; "
        f"{_BLOCK} tokens cost {block_pass_s / pass_s:.2f}x one; "
        f"transformers {1 / _transformers(shape, gpu):.0f} tok/s"
    )


def _bandwidth(gpu: Gpu) -> float:
    """Measure the GPU's memory bandwidth in bytes a second: the better of reading and of copying."""
    source, copy = gpu.empty(2, _PROBE_BYTES // 4).zero_()
    copying_s = _seconds(lambda: [copy.copy_(source) for _ in range(_PROBE_REPEATS)]) / 2
    reading_s = _seconds(lambda: [source.sum() for _ in range(_PROBE_REPEATS)])
    return _PROBE_REPEATS * _PROBE_BYTES / min(copying_s, reading_s)


def _leadout(shape: models.Shape, gpu: Gpu) -> tuple[float, float, float]:
    """Seconds for a token through the whole engine, for a pass of one token, and for a pass of a block."""
    engine = models.load(shape, GpuKernels(gpu, torch.bfloat16), False, dtype="bfloat16", max_num_seqs=_BLOCK)
    assert engine.target.capacity.samples >= _BLOCK, "a block would not be replayed as a graph"

    def pass_seconds(tokens: int) -> float:
        pass_shape = PassShape(tokens, 1, tokens, math.ceil((_PROMPT + tokens) / PAGE_SIZE))
        return _seconds(partial(run_made_up_pass, engine.target.executor, pass_shape, _PROMPT), repeats=20)

    token_s = _per_token(lambda reply: models.generate(engine, [Request([1] * _PROMPT, reply, GREEDY)]))
    return token_s, pass_seconds(1), pass_seconds(_BLOCK)


def _transformers(shape: models.Shape, gpu: Gpu) -> float:
    """Seconds for a token through transformers' `generate`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with gpu.device:
        config = AutoConfig.for_model(**shape, eos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.ones(1, _PROMPT, dtype=torch.int64, device=gpu.device)
    return _per_token(
        lambda reply: model.generate(prompt, attention_mask=prompt, max_new_tokens=reply, do_sample=False)
    )


def _per_token(generate: Callable[[int], object]) -> float:
    """Seconds for each token of a reply, leaving out the prompt."""
    return (_seconds(partial(generate, 1 + _REPLY)) - _seconds(partial(generate, 1))) / _REPLY


def _seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The least time of several tries, since the first may compile, and noise only adds time."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started_at = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started_at)
    return min(times)
