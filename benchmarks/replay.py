"""Compares `auto` with every fixed block size, free of the machine's noise.

    python -m benchmarks.replay record FILE    # runs the default pair once, and times its passes
    python -m benchmarks.replay compare FILE

The real engine and planner then run on a simulated clock, fed the recorded tokens and drafts.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.stand_ins import StandIn, stand_in_engine
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.engine.sequence import Sequence as EngineSequence
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat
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


class Recorded(NamedTuple):
    """One reply, and what the drafter proposes at each of its positions if it is right until there."""

    prompt: list[int]
    reply: list[int]
    draft_tokens: list[int]
    confidences: list[float]


class Case(NamedTuple):
    name: str
    temperature: str = "0"
    useless: bool = False
    pages: int = 512


CASES = Case("default"), Case("temperature 1", "1"), Case("useless", useless=True), Case("KV full", pages=32)


def record() -> dict[str, Any]:
    """Time the default pair, and record its replies to the mix with the drafter's token at every position."""
    resolved = ResolvedConfig.resolve(SETTINGS)
    assert resolved.drafter is not None
    drafter = ModelRunner.load(resolved, resolved.drafter)
    engine = Engine.load(ResolvedConfig.resolve(EngineSettings(SETTINGS.model)))
    costs = {"verify": asdict(engine.costs), "draft": asdict(drafter.measure_costs())}
    tokenizer = resolved.target.tokenizer()
    prompts = [chat_prompt(tokenizer, body["messages"]).tokens for body in built_in("mix").bodies]

    def record_replies(temperature: float) -> Iterator[Recorded]:
        requests = [
            resolved.limits.build_request(
                prompt, SamplingParams(temperature=temperature, seed=seed, max_tokens=REPLY_TOKENS)
            )
            for seed, prompt in enumerate(prompts)
        ]
        replies: dict[str, list[int]] = {request.id: [] for request in requests}
        for request in requests:
            engine.add(request)
        while engine.scheduler.depth:
            for request_id, output in engine.step().items():
                replies[request_id] += output.tokens
        for request in requests:
            yield _teacher_forced(drafter, request, replies[request.id])

    return costs | {
        "replies": {str(temperature): list(record_replies(temperature)) for temperature in (0, 1)}
    }


def _teacher_forced(drafter: ModelRunner, request: Request, reply: list[int]) -> Recorded:
    """Run the drafter over a whole reply in one pass, and sample after each of its tokens."""
    sequence = EngineSequence(replace(request, resumed=reply[:-1]))
    sequence.row = 0
    batch = InputBatch(drafter.stream, SETTINGS, drafter.max_model_len)
    batch.upload(sequence)
    drafter.pool.reserve(sequence.cache, len(sequence.tokens))
    run = Run.of_chunk(sequence, sequence.cache, 0, len(sequence.tokens), num_samples=len(reply))
    drafter.launch(batch, [run], InputFormat(drafter.loaded.vocab_size))
    tokens, confidences = drafter.stream.download(lambda: drafter.latest.output.samples[:2])()
    drafter.pool.free(sequence.cache)
    return Recorded(request.prompt, reply, tokens[: len(reply)].tolist(), confidences[: len(reply)].tolist())


@dataclass
class Player(StandIn):
    """A stand-in that plays back a recording. A request's seed is the index of its recorded reply."""

    replies: Sequence[Recorded] = ()
    drafts: bool = False
    curve: CostCurve = field(default_factory=CostCurve.free)

    def measure_costs(self) -> CostCurve:
        return CostCurve(**asdict(self.curve))

    def token(self, seed: int, position: int) -> int:
        recorded = self.replies[seed]
        return self._at(recorded, recorded.draft_tokens if self.drafts else recorded.reply, position)

    def confidence(self, seed: int, position: int) -> float:
        return self._at(self.replies[seed], self.replies[seed].confidences, position)

    def _at(self, recorded: Recorded, values: Sequence[Any], position: int) -> Any:
        return values[min(position - len(recorded.prompt), len(values) - 1)]


class Replay:
    """An engine that has just started, on a simulated clock."""

    def __init__(self, recording: dict[str, Any], case: Case, block_size: int | None) -> None:
        self.now = 0.0
        self._block_size = block_size
        self._salts = map(str, count())
        self.replies = [Recorded(*recorded) for recorded in recording["replies"][case.temperature]]
        if case.useless:
            self.replies = [
                recorded._replace(draft_tokens=[0] * len(recorded.draft_tokens)) for recorded in self.replies
            ]

        def player(role: str) -> Player:
            curve = CostCurve(**recording[role])
            return Player(
                curve.seconds,
                self._wait,
                self._clock,
                pages=case.pages,
                replies=self.replies,
                drafts=role == "draft",
                curve=curve,
            )

        self._engine = stand_in_engine(SETTINGS, player("verify"), player("draft"))

    def serve(self, seeds: Sequence[int], streams: int) -> list[float]:
        """The latencies, where each stream sends its next request when its last one ends."""
        queue = iter(seeds)
        began = {}
        latencies: list[float] = []
        while True:
            for seed in islice(queue, streams - self._engine.scheduler.depth):
                began[self._send(seed)] = self.now
            if not self._engine.scheduler.depth:
                return latencies
            for request_id, output in self._engine.step().items():
                if output.finish_reason:
                    latencies.append(self.now - began[request_id])

    def _send(self, seed: int) -> str:
        recorded = self.replies[seed]
        depth = self._engine.scheduler.depth + 1
        ends = frozenset(recorded.reply[-1:] if len(recorded.reply) < REPLY_TOKENS else ())
        request = Request(recorded.prompt, REPLY_TOKENS, Sampling(0, 0, 1, seed), ends, next(self._salts))
        arrival = Arrival(
            depth, len(recorded.prompt), REPLY_TOKENS, self._block_size, self._engine.forecast()
        )
        self._engine.add(request.with_decision(SETTINGS.policy().decide(arrival)))
        return request.id

    def _clock(self) -> float:
        return self.now

    def _wait(self, seconds: float) -> None:
        self.now += seconds


def seconds(recording: dict[str, Any], case: Case, kind: str, streams: int, size: int | None) -> float:
    """To send every prompt of a kind in rounds of `streams` at once, as `leadout bench` does."""
    replay = Replay(recording, case, size)
    seeds = [seed for seed in range(len(replay.replies)) if kind in ("mix", KINDS[seed % len(KINDS)])]
    endless = cycle(seeds)
    for _ in range(0, len(seeds), streams):
        replay.serve([*islice(endless, streams)], streams)
    return replay.now


def swing_latency(recording: dict[str, Any], size: int | None) -> float:
    replay = Replay(recording, CASES[0], size)
    phases = zip(range(0, len(replay.replies), 8), cycle((1, 8)))
    latencies = [
        latency for start, streams in phases for latency in replay.serve(range(start, start + 8), streams)
    ]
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
