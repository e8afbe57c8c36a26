"""The report at the end of a job: acceptance, the speed-up to expect, and how to serve the drafter."""

import time
from dataclasses import replace
from itertools import pairwise
from statistics import median

import yaml

from leadout.engine.config import EngineSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Arrival
from leadout.training.evaluation import AcceptanceStats
from leadout.training.feature_cache import Example

_TIMED_STEPS = 5


def time_steps(settings: EngineSettings, example: Example) -> list[float]:
    """Load the drafter into an engine, and return one stream's seconds a step at each block size from 0."""
    resolved = ResolvedConfig.resolve(replace(settings, max_num_seqs=1))
    engine = Engine.load(resolved)
    max_model_len = resolved.limits.context
    step_seconds = []
    for block_size in range(settings.largest_block + 1):
        max_tokens = (_TIMED_STEPS + 2) * (block_size + 1)
        prompt_length = min(example.prompt_length, max(max_model_len - max_tokens, 1))
        prompt = example.tokens[:prompt_length]
        request = Request(prompt, min(max_tokens, max_model_len - prompt_length), example.sampling)
        decision = settings.policy("fixed").decide(Arrival(1, prompt_length, max_tokens, block_size, None))
        step_seconds.append(_median_step_seconds(engine, request.with_decision(decision)))
    return step_seconds


def _median_step_seconds(engine: Engine, request: Request) -> float:
    """Run a request alone for a few steps, and return the median time between its outputs."""
    engine.add(request)
    output_times: list[float] = []
    while engine.scheduler.depth and len(output_times) <= _TIMED_STEPS:
        if engine.step():  # a prefill chunk gives no output
            output_times.append(time.perf_counter())
    engine.remove(request.id)
    return median(later - earlier for earlier, later in pairwise(output_times))


def format_report(
    acceptance: AcceptanceStats, step_seconds: list[float], speculative_config: dict[str, object]
) -> str:
    """A table with a row for each block size, a verdict, and the YAML to paste into a config."""
    lines = [
        f"On held-out prompts, over {acceptance.steps} steps:",
        "position  accepted  tokens a step  step ms  speed-up",
    ]
    speed_ups = {}
    for block_size, num_accepted in enumerate(acceptance.accepted, 1):
        tokens = acceptance.tokens_per_step(block_size)
        speed_ups[block_size] = tokens * step_seconds[0] / step_seconds[block_size]
        rate = num_accepted / acceptance.steps
        step_ms = 1000 * step_seconds[block_size]
        lines.append(
            f"{block_size:8}  {rate:8.0%}  {tokens:13.2f}  {step_ms:7.1f}  {speed_ups[block_size]:7.2f}x"
        )

    best = max(speed_ups, key=lambda block_size: speed_ups[block_size])
    if speed_ups[best] > 1:
        verdict = f"Expect about {speed_ups[best]:.2f}x for one stream's decoding, at block size {best}."
    else:
        verdict = "It does not pay here, so `auto` will leave it unused. More prompts or minutes may help."
    lines += [
        f"A plain step takes {1000 * step_seconds[0]:.1f} ms on this machine. {verdict}",
        "",
        "Put this in `args`, and run `leadout apply`:",
        "",
        yaml.safe_dump({"speculative_config": speculative_config}, sort_keys=False, width=1 << 16),
    ]
    return "\n".join(lines)
