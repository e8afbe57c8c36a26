"""Time per token and memory as a hybrid model's context grows, beside those of its attention layers alone.

python -m benchmarks.long_context [LENGTH ...]
"""

import random
import statistics
import sys
import time
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import psutil
import torch

from leadout.engine.config import EngineSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.machine import return_freed_memory
from tests.families import FULL, LINEAR, save_family

LENGTHS = (2_000, 5_000, 10_000, 20_000)
REPLY_TOKENS = 200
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


class Subject:
    """One model in an engine of its own, and the RAM that its steps have gained."""

    def __init__(self, layers: Sequence[str]) -> None:
        with TemporaryDirectory() as folder:
            shape = SHAPE | {"layer_types": layers, "num_hidden_layers": len(layers)}
            save_family("qwen3_5_text", folder, dtype=torch.bfloat16, **shape)
            self._engine = Engine.load(ResolvedConfig.resolve(EngineSettings(folder, max_num_seqs=1)))
        self._gained = 0

    def submit(self, prompt: list[int]) -> None:
        """Start a request, and the timing of it."""
        self._engine.add(Request(prompt, REPLY_TOKENS, Sampling(1.0, 0, 1.0, 0)))
        self._prefill_tokens = len(prompt)
        self._prefill_s = 0.0
        self._decode_times: list[float] = []
        self._is_decoding = False

    def step(self) -> bool:
        """Time one step. False once the reply has ended."""
        if not self._engine.scheduler.depth:
            return False
        resident = _resident()
        started_at = time.perf_counter()
        outputs = self._engine.step()
        seconds = time.perf_counter() - started_at
        self._gained += _resident() - resident
        if self._is_decoding:
            self._decode_times.append(seconds)
            return True
        self._prefill_s += seconds
        for output in outputs.values():
            self._is_decoding = True
            self._prefill_tokens -= output.reused
        return True

    def figures(self) -> str:
        """The last request's cells of the table."""
        prefill_ms = 1e3 * self._prefill_s / self._prefill_tokens
        decode_ms = 1e3 * statistics.median(self._decode_times)
        return f"{prefill_ms:.3f} | {decode_ms:.2f} | {self._gained / 1e6:.0f}"


def _resident() -> int:
    return_freed_memory()
    return psutil.Process().memory_info().rss


if __name__ == "__main__":
    lengths = [int(length) for length in sys.argv[1:]] or LENGTHS
    text = random.Random(0).choices(range(1, 257), k=max(lengths))
    subjects = {name: Subject(layers) for name, layers in MODELS.items()}
    print("| model | context | ms a prompt token | ms a reply token | MB gained |\n|---|---|---|---|---|")
    for length in lengths:
        for subject in subjects.values():
            subject.submit(text[:length])  # it extends the last prompt, so only the new stretch is prefilled
        # They step in turn, so that the host's noise falls on both alike.
        while sum(subject.step() for subject in subjects.values()):
            pass
        for name, subject in subjects.items():
            print(f"| {name} | {length:,} | {subject.figures()} |", flush=True)
