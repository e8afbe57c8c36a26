"""Time per token and memory as a hybrid model's context grows, beside those of its attention layers alone.

python -m benchmarks.long_context [LENGTH ...]
"""

import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from tempfile import TemporaryDirectory

import psutil
import torch

from leadout.engine.blueprint import Blueprint
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.settings import EngineSettings
from leadout.machine import return_freed_memory
from tests.families import FULL, LINEAR, save_family

LENGTHS, REPLY_TOKENS = (2_000, 5_000, 10_000, 20_000), 200
MODELS = {"hybrid": [LINEAR, LINEAR, LINEAR, FULL] * 2, "attention alone": [FULL] * 2}
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 32_768,
}


def measure(layers: Sequence[str], lengths: Sequence[int]) -> Iterator[tuple[float, float, float]]:
    """Milliseconds for a token of the prompt and one of the reply, and MB of RAM gained since loading.

    Each prompt extends the one before, so only its new stretch is read.
    """
    with TemporaryDirectory() as folder:
        shape = SHAPE | {"layer_types": layers, "num_hidden_layers": len(layers)}
        save_family("qwen3_5_text", folder, dtype=torch.bfloat16, **shape)
        engine = Engine.load(Blueprint.draw_up(EngineSettings(folder, max_num_seqs=1)))
    text, loaded = random.Random(0).choices(range(1, 257), k=max(lengths)), _resident()
    for length in lengths:
        engine.add(request := Request(text[:length], REPLY_TOKENS, Sampling(1.0, 0, 1.0, 0)))
        began = time.perf_counter()
        while not (steps := engine.step()):
            pass
        reading, decoding = (time.perf_counter() - began) / (length - steps[request.id].reused), []
        while engine.scheduler.depth:
            began = time.perf_counter()
            engine.step()
            decoding.append(time.perf_counter() - began)
        yield 1e3 * reading, 1e3 * statistics.median(decoding), (_resident() - loaded) / 1e6


def _resident() -> int:
    return_freed_memory()
    return psutil.Process().memory_info().rss


if __name__ == "__main__":
    lengths = [*map(int, sys.argv[1:])] or LENGTHS
    print("| model | context | ms a prompt token | ms a reply token | MB gained |\n|---|---|---|---|---|")
    for name, layers in MODELS.items():
        for length, (reading, decoding, memory) in zip(lengths, measure(layers, lengths), strict=True):
            print(f"| {name} | {length:,} | {reading:.2f} | {decoding:.2f} | {memory:.0f} |", flush=True)
