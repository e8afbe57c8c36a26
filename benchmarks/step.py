"""Where the time of one stream's step goes, for the default pair in one process, beside the machine's limits.

python -m benchmarks.step [--quantization int4] [--no-limits]
"""

import argparse
import time
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch
from uuid import uuid4

from benchmarks.limits import print_limits
from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings, Quantization
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.model_proposer import ModelProposer
from leadout.kernels.cpu import dense_layer, linear, matmul, norm, quantized_matmul, sampling
from leadout.tools.bench.workloads import built_in

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
KERNELS = {
    "layers": [(dense_layer, "forward")],
    "head": [(linear, "multiply")],
    "embedding, last norm and sampling": [
        (matmul, "embed"),
        (matmul, "gather"),
        (quantized_matmul, "embed"),
        (norm, "add_norm"),
        (sampling, "sample"),
    ],
}


class Profile:
    """Seconds by what was running. A step that prefills is left out."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.counts: Counter[str] = Counter()
        self._step: dict[str, float] = {}
        self._model = "target"

    def kernel(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            key = f"{self._model}: {name}"
            self._step[key] = self._step.get(key, 0) + time.perf_counter() - began
            return result

        return timed

    def drafting(self, propose: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any) -> Any:
            with patch.object(self, "_model", "drafter"):
                return propose(*args)

        return marked

    def stepping(self, step: Callable[[Engine], Any]) -> Callable[[Engine], Any]:
        def timed(engine: Engine) -> Any:
            settled = any(sequence.num_generated > 1 for sequence in engine.scheduler.running)
            self._step = {}
            began = time.perf_counter()
            steps = step(engine)
            self._step["Python"] = time.perf_counter() - began - sum(self._step.values())
            if settled:
                self.seconds = {
                    key: self.seconds.get(key, 0) + self._step.get(key, 0)
                    for key in self.seconds | self._step
                }
                self.counts.update(steps=1, tokens=sum(len(output.tokens) for output in steps.values()))
            return steps

        return timed


def print_rates(llm: LLM, quantization: Quantization | None) -> None:
    """Print the rates of plain decoding and of prefill. Each is the best of a few tries."""
    target = ResolvedConfig.resolve(EngineSettings(TARGET, quantization=quantization)).target
    weight_bytes = target.cache_spec.weight_bytes
    bfloat16_bytes = ResolvedConfig.resolve(EngineSettings(TARGET)).target.cache_spec.weight_bytes
    embedding_size = target.config.vocab_size * target.config.hidden_size

    def seconds(prompt: int, reply: int) -> float:
        def once() -> None:
            params = SamplingParams(max_tokens=reply, block_size=0, ignore_eos=True, cache_salt=uuid4().hex)
            llm.generate([[*range(100, 100 + prompt)]], params, progress=False)

        return min(timeit.repeat(once, number=1, repeat=4))

    bytes_per_s = 8 * weight_bytes / seconds(1, 8)
    flops = 128 * (bfloat16_bytes - 2 * embedding_size) / seconds(128, 1)
    print(f"Decoding reads {bytes_per_s / 1e9:.1f} GB/s, and prefill does {flops / 1e9:.0f} GFLOP/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quantization", choices=["int8", "int4"], help="of the target")
    parser.add_argument("--no-limits", action="store_true", help="print only the steps' profiles")
    arguments = parser.parse_args()

    speculative = {"model": DRAFTER, "num_speculative_tokens": 16}
    llm = LLM(TARGET, speculative_config=speculative, quantization=arguments.quantization)
    if not arguments.no_limits:
        for _ in range(3):  # by turns, since a shared host's limits drift
            print_limits()
            print_rates(llm, arguments.quantization)
    # A kernel is loaded on its first call, which would count as Python's time.
    llm.generate(["Count to ten."], SamplingParams(max_tokens=8, ignore_eos=True), progress=False)
    for name, size in ("bypass", 0), ("auto", None):
        profile = Profile()
        params = SamplingParams(max_tokens=32, temperature=0, block_size=size)
        with ExitStack() as patches:
            patches.enter_context(patch.object(Engine, "step", profile.stepping(Engine.step)))
            patches.enter_context(
                patch.object(ModelProposer, "submit", profile.drafting(ModelProposer.submit))
            )
            for kind, places in KERNELS.items():
                for place in places:
                    patches.enter_context(patch.object(*place, profile.kernel(kind, getattr(*place))))
            for body in built_in("mix").take(5 if size is None else 1, 0):
                llm.chat(body["messages"], params, progress=False)
        steps = profile.counts["steps"]
        total = sum(profile.seconds.values())
        print(
            f"\n{name}: {1e3 * total / steps:.1f} ms and {profile.counts['tokens'] / steps:.2f} tokens a step"
        )
        for key, seconds in sorted(profile.seconds.items()):
            print(f"| {key} | {1e3 * seconds / steps:.1f} | {seconds / total:.1%} |")


if __name__ == "__main__":
    main()
