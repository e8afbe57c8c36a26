"""The longest pause in a running stream while a long prompt is prefilled, with and without its drafter.

    python -m benchmarks.pause [TARGET]

The two arms run by turns in one process. The stream itself bypasses.
"""

import random
import sys
import time
from uuid import uuid4

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import GREEDY, Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Decision

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 4000
BLOCK_SIZE = 4
REPEATS = 2


def longest_pause(engine: Engine, block_size: int) -> float:
    """The stream's longest wait for a token, until the prompt's reply has drafted or has a few tokens."""
    stream = Request([1], PROMPT_TOKENS, GREEDY)
    prompt = random.Random(0).choices(range(100, 40_000), k=PROMPT_TOKENS)
    long = Request(prompt, 100, GREEDY, cache_salt=uuid4().hex, decision=Decision(block_size, ""))
    engine.add(stream)
    engine.add(long)
    pauses = []
    num_outputs = 0
    has_drafted = False
    while num_outputs < 4 or (block_size and not has_drafted):
        started_at = time.perf_counter()
        outputs = engine.step()
        pauses.append(time.perf_counter() - started_at)
        assert stream.id in outputs
        if long.id in outputs:
            num_outputs += 1
            has_drafted |= outputs[long.id].drafted > 0
    engine.remove(stream.id)
    engine.remove(long.id)
    return max(pauses)


def main() -> None:
    target = sys.argv[1] if sys.argv[1:] else TARGET
    speculative = SpeculativeSettings(model=DRAFTER, placement="inline")
    engine = Engine.load(ResolvedConfig.resolve(EngineSettings(target, speculative_config=speculative)))
    print("| longest pause in bypass, s | while it starts to draft | ratio |")
    for _ in range(REPEATS):
        bypass_s = longest_pause(engine, 0)
        drafting_s = longest_pause(engine, BLOCK_SIZE)
        print(f"| {bypass_s:.2f} | {drafting_s:.2f} | {drafting_s / bypass_s:.2f} |", flush=True)


if __name__ == "__main__":
    main()
