"""What the operator learns at the end: acceptance, the speed-up to expect, and how to serve the drafter."""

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
from leadout.training.cache import Example
from leadout.training.evaluation import Acceptance

_TIMED_STEPS = 5


def time_steps(settings: EngineSettings, example: Example) -> list[float]:
    """The seconds that one stream's step takes with each block size from 0. It also proves that it loads."""
    resolved = ResolvedConfig.resolve(replace(settings, max_num_seqs=1))
    engine, seconds = Engine.load(resolved), []
    for size in range(settings.largest_block + 1):
        prompt, longest = example.tokens[: example.prompt_length], (_TIMED_STEPS + 2) * (size + 1)
        prompt = prompt[: max(resolved.limits.context - longest, 1)]
        decision = settings.policy("fixed").decide(Arrival(1, len(prompt), longest, size, None))
        request = Request(prompt, min(longest, resolved.limits.context - len(prompt)), example.sampling)
        engine.add(request.decided(decision))
        ends: list[float] = []
        while engine.scheduler.depth and len(ends) <= _TIMED_STEPS:
            ends += [time.perf_counter() for _ in engine.step()]
        engine.remove(request.id)
        seconds.append(median(later - earlier for earlier, later in pairwise(ends)))
    return seconds


def describe(best: Acceptance, seconds: list[float], speculative: dict[str, object]) -> str:
    lines = [
        f"On held-out prompts, over {best.steps} steps:",
        "guess  accepted  tokens a step  step ms  speed-up",
    ]
    speed_ups = {}
    for size, accepted in enumerate(best.accepted, 1):
        speed_ups[size] = (tokens := best.tokens_per_step(size)) * seconds[0] / seconds[size]
        share, ms = accepted / best.steps, 1000 * seconds[size]
        lines.append(f"{size:5}  {share:8.0%}  {tokens:13.2f}  {ms:7.1f}  {speed_ups[size]:7.2f}x")
    size = max(speed_ups, key=speed_ups.__getitem__)
    verdict = f"Expect about {speed_ups[size]:.2f}x for one stream's decoding, at block size {size}."
    if speed_ups[size] <= 1:
        verdict = "It does not pay here, so `auto` will leave it unused. More prompts or minutes may help."
    config = yaml.safe_dump({"speculative_config": speculative}, sort_keys=False, width=1 << 16)
    plain = f"A plain step takes {1000 * seconds[0]:.1f} ms on this machine."
    return "\n".join(
        [*lines, f"{plain} {verdict}", "", "Put this in `args`, and run `leadout apply`:", "", config]
    )
