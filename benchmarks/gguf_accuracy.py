"""A GGUF file in leadout and in llama.cpp: its tokens, top tokens and perplexity, and leadout's memory.

python -m benchmarks.gguf_accuracy LLAMA_PERPLEXITY FILE...

LLAMA_PERPLEXITY is llama.cpp's program of that name. The text is the language reference that ships with
Python. Both sides score the second half of each chunk, as that program does.
"""

import math
import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import NamedTuple

import numpy as np
import psutil

from leadout import LLM, SamplingParams
from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.cpu import CpuKernels
from leadout.machine import return_freed_memory

TEXT = "\n".join(topics[name][:2500] for name in ("assignment", "exceptions", "import", "naming", "objects"))
CHUNK_TOKENS = 256
NUM_CHUNKS = 6
FIRST_SCORED = CHUNK_TOKENS // 2 + 1


class PeerResult(NamedTuple):
    chunks: list[list[int]]
    top_tokens: list[int]
    perplexity: float


def run_llama_cpp(program: str, model: str) -> PeerResult:
    with tempfile.TemporaryDirectory() as scratch:
        text_file = Path(scratch, "text")
        text_file.write_text(TEXT)
        logits_file = Path(scratch, "logits")
        command = [program, "-m", model, "-f", str(text_file), "--kl-divergence-base", str(logits_file)]
        command += ["-c", str(CHUNK_TOKENS), "--chunks", str(NUM_CHUNKS), "--no-escape"]
        log = subprocess.run(command, check=True, capture_output=True, text=True)
        data = logits_file.read_bytes()
    (perplexity,) = re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)
    # After a tag come three counts, the tokens, and a row of 16-bit log-probabilities for each scored token.
    _, vocab_size, num_chunks = np.frombuffer(data, np.int32, 3, offset=8)
    chunks = np.frombuffer(data, np.int32, num_chunks * CHUNK_TOKENS, offset=20).reshape(num_chunks, -1)
    rows = np.frombuffer(data, np.uint16, offset=20 + chunks.nbytes)
    rows = rows.reshape(num_chunks * (CHUNK_TOKENS - FIRST_SCORED), -1)
    top_tokens = rows[:, 4 : 4 + vocab_size].argmax(1)  # a row begins with its scale and its minimum
    return PeerResult(chunks.tolist(), top_tokens.tolist(), float(perplexity))


def memory_of_loading(model: str) -> tuple[int, int]:
    """The resident memory that a model's weights add to this process, and the most that loading adds."""
    checkpoint = ResolvedConfig.resolve(EngineSettings(model, max_model_len=CHUNK_TOKENS)).target
    kernels = CpuKernels()
    return_freed_memory()
    before = psutil.Process().memory_info().rss
    loaded = checkpoint.load(kernels, TensorParallelGroup())
    held = psutil.Process().memory_info().rss - before
    del loaded
    return held, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def compare(program: str, model: str, held: int, peak: int) -> str:
    """One row of the table. `held` and `peak` are from `memory_of_loading`."""
    peer = run_llama_cpp(program, model)

    llm = LLM(model, max_model_len=2 * CHUNK_TOKENS)
    tokens = ResolvedConfig.resolve(EngineSettings(model)).target.tokenizer().encode(TEXT)
    peer_tokens = [token for chunk in peer.chunks for token in chunk]
    losses = []
    top_tokens = []
    for reply in llm.generate(peer.chunks, SamplingParams(max_tokens=1, prompt_logprobs=1), progress=False):
        for position in range(FIRST_SCORED, CHUNK_TOKENS):
            logprobs = (reply.prompt_logprobs or [])[position] or {}
            losses.append(-logprobs[reply.prompt_token_ids[position]].logprob)
            top_tokens.append(max(logprobs, key=lambda token: logprobs[token].logprob))

    perplexity = math.exp(fmean(losses))
    cells = [
        Path(model).name,
        "equal" if tokens[: len(peer_tokens)] == peer_tokens else "differ",
        f"{fmean(ours == theirs for ours, theirs in zip(top_tokens, peer.top_tokens, strict=True)):.1%}",
        f"{perplexity:.3f} / {peer.perplexity:.3f} ({perplexity / peer.perplexity - 1:+.2%})",
        f"{held / Path(model).stat().st_size:.2f}",
        f"{(peak - held) / 1e9:.2f} GB",
    ]
    return f"| {' | '.join(cells)} |"


def main(program: str, models: list[str]) -> None:
    # A process inherits its parent's peak, so this comes before any model is loaded here.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        memory = list(processes.map(memory_of_loading, models))
    print(
        "| file | tokens | same top token | perplexity, ours / theirs | memory over file | peak above that |"
    )
    print("|---|---|---|---|---|---|")
    for model, (held, peak) in zip(models, memory, strict=True):
        print(compare(program, model, held, peak), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
