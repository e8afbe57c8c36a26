"""Compares `auto` with every fixed block size, free of the machine's noise.

    python -m benchmarks.replay record FILE    # runs the default pair once, and times its passes
    python -m benchmarks.replay compare FILE

The real engine and planner then run on a simulated clock, fed the recorded tokens, guesses and confidences.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.stand_ins import StandIn
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.pages import Context, PagePool
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.engine.spec.draft_model import DraftModel
from leadout.engine.worker.input_batch import Run
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.admission import Arrival
from leadout.policy.costs import CostCurve
from leadout.text.chat import chat_prompt
from leadout.tools.bench.workloads import built_in

SETTINGS = EngineSettings(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    speculative_config=SpeculativeSettings(model="HuggingFaceTB/SmolLM2-135M-Instruct"),
)
REPLY_TOKENS = 32
KINDS = "code", "math", "chat", "prose", "editing"  # in the order of the mix
FIXED_SIZES = 1, 2, 3, 4, 5, 6, 8


class Take(NamedTuple):
    """One reply, and what the drafter guesses at each of its positions if it is right until there."""

    prompt: list[int]
    reply: list[int]
    guesses: list[int]
    confidences: list[float]


class Case(NamedTuple):
    name: str
    temperature: str = "0"
    useless: bool = False
    pages: int = 512


CASES = Case("default"), Case("temperature 1", "1"), Case("useless", useless=True), Case("KV full", pages=32)


def record() -> dict[str, Any]:
    resolved = ResolvedConfig.resolve(SETTINGS)
    assert resolved.drafter is not None
    drafter, tokenizer = ModelRunner.load(resolved, resolved.drafter), resolved.target.tokenizer()
    engine = Engine(SETTINGS, ModelRunner.load(resolved, resolved.target), None)
    costs = {"verify": asdict(engine.costs), "draft": asdict(drafter.measure_costs())}
    prompts = [chat_prompt(tokenizer, body["messages"]).tokens for body in built_in("mix").bodies]

    def takes(temperature: float) -> Iterator[Take]:
        replies: dict[str, list[int]] = {}
        requests = [
            resolved.limits.admit(
                prompt, SamplingParams(temperature=temperature, seed=seed, max_tokens=REPLY_TOKENS)
            )
            for seed, prompt in enumerate(prompts)
        ]
        for request in requests:
            engine.add(request)
        while engine.scheduler.depth:
            for request_id, step in engine.step().items():
                replies.setdefault(request_id, []).extend(step.tokens)
        for request in requests:
            reply = replies[request.id]
            drafter.pool.reserve(context := Context([]), len(tokens := request.prompt + reply[:-1]))
            (drawn,) = drafter.draw([Run(context, tokens, len(reply), request.sampling)])
            drafter.pool.free(context)
            yield Take(request.prompt, reply, drawn.tokens, drawn.confidences)

    return costs | {"takes": {str(temperature): [*takes(temperature)] for temperature in (0, 1)}}


@dataclass
class Player(StandIn):
    """A request's seed is the index of its take."""

    takes: Sequence[Take] = ()
    guessing: bool = False
    curve: CostCurve = field(default_factory=CostCurve.free)

    def measure_costs(self) -> CostCurve:
        return CostCurve(**asdict(self.curve))

    def _token(self, seed: int, position: int) -> int:
        take = self.takes[seed]
        return self._at(take, take.guesses if self.guessing else take.reply, position)

    def _confidence(self, seed: int, position: int) -> float:
        return self._at(self.takes[seed], self.takes[seed].confidences, position)

    def _at(self, take: Take, values: Sequence[Any], position: int) -> Any:
        return values[min(position - len(take.prompt), len(values) - 1)]


class Replay:
    """A server that has just started."""

    def __init__(self, recording: dict[str, Any], case: Case, block_size: int | None) -> None:
        self.now, self._block_size, self._salts = 0.0, block_size, map(str, count())
        self.takes = [Take(*take) for take in recording["takes"][case.temperature]]
        if case.useless:
            self.takes = [take._replace(guesses=[0] * len(take.guesses)) for take in self.takes]

        def runner(role: str) -> ModelRunner:
            curve, pool = CostCurve(**recording[role]), PagePool(case.pages, reuse_prefixes=True)
            playing: dict[str, Any] = {"takes": self.takes, "guessing": role == "draft", "curve": curve}
            return Player(curve.seconds, self._wait, self._clock, pool=pool, **playing).as_runner()

        drafter = DraftModel(runner("draft"), SETTINGS.token_budget, self._clock)
        self._engine = Engine(SETTINGS, runner("verify"), drafter, self._clock)

    def serve(self, seeds: Sequence[int], streams: int) -> list[float]:
        """The latencies, where each stream sends its next request when its last one ends."""
        queue, began = iter(seeds), {}
        latencies: list[float] = []
        while True:
            for seed in islice(queue, streams - self._engine.scheduler.depth):
                began[self._send(seed)] = self.now
            if not self._engine.scheduler.depth:
                return latencies
            steps = self._engine.step()
            latencies += [self.now - began[each] for each, step in steps.items() if step.finish_reason]

    def _send(self, seed: int) -> str:
        take, depth = self.takes[seed], self._engine.scheduler.depth + 1
        ends = frozenset(take.reply[-1:] if len(take.reply) < REPLY_TOKENS else ())
        request = Request(take.prompt, REPLY_TOKENS, Sampling(0, 0, 1, seed), ends, next(self._salts))
        arrival = Arrival(depth, len(take.prompt), REPLY_TOKENS, self._block_size, self._engine.forecast())
        self._engine.add(request.decided(SETTINGS.policy().decide(arrival)))
        return request.id

    def _clock(self) -> float:
        return self.now

    def _wait(self, seconds: float) -> None:
        self.now += seconds


def seconds(recording: dict[str, Any], case: Case, kind: str, streams: int, size: int | None) -> float:
    """To send every prompt of a kind in rounds of `streams` at once, as `leadout bench` does."""
    replay = Replay(recording, case, size)
    seeds = [seed for seed in range(len(replay.takes)) if kind in ("mix", KINDS[seed % len(KINDS)])]
    endless = cycle(seeds)
    for _ in range(0, len(seeds), streams):
        replay.serve([*islice(endless, streams)], streams)
    return replay.now


def swing_latency(recording: dict[str, Any], size: int | None) -> float:
    replay = Replay(recording, CASES[0], size)
    phases = zip(range(0, len(replay.takes), 8), cycle((1, 8)))
    latencies = [each for start, streams in phases for each in replay.serve(range(start, start + 8), streams)]
    return sum(latencies) / len(latencies)


def compare(recording: dict[str, Any]) -> None:
    cells = [(kind, 1) for kind in ("code", "prose", "editing")] + [("mix", n) for n in (2, 4, 8, 32)]
    print("auto over bypass / over the best fixed size")
    print("| |", " | ".join(f"{kind}@{streams}" for kind, streams in cells), "|")
    for case in CASES:
        ratios = []
        for cell in cells:
            auto, *fixed = (seconds(recording, case, *cell, size) for size in (None, 0, *FIXED_SIZES))
            ratios.append(f"{fixed[0] / auto:.2f} / {min(fixed) / auto:.2f}")
        print(f"| {case.name} |", " | ".join(ratios), "|")
    latencies = {size: round(swing_latency(recording, size), 2) for size in (0, *FIXED_SIZES, None)}
    print("mean latency in a swing between 1 and 8 streams, by block size (None is auto):", latencies)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", path]:
            Path(path).write_text(json.dumps(record()))
        case ["compare", path]:
            compare(json.loads(Path(path).read_text()))
        case _:
            sys.exit(__doc__)
