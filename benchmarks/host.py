"""How long the host takes over a step, and how long a GPU would stand idle for it. This is a model.

    python -m benchmarks.host [--json FILE]

The real scheduler, planner, proposers, input batch and graph runner drive a stand-in GPU, whose passes take
the times that are stated here for an H100. Each stream sends its next request when its last one ends.
"""

import argparse
import json
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, cast

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.stand_in_gpu import StandInGpu, StandInStepKernels
from benchmarks.stand_ins import VOCAB_SIZE, StandIn
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.dflash import DFlashProposer
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.model_proposer import ModelProposer
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.remote import Draft, DraftRequest, RemoteProposer
from leadout.engine.spec.standalone import StandaloneDrafter
from leadout.engine.worker.input_batch import InputBatch
from leadout.kernels.interface import DeltaShape
from leadout.kernels.step import StepKernels
from leadout.models.drafters.detection import Method
from leadout.models.drafters.network import DraftNetwork
from leadout.models.interface import CacheShape, Inputs, KVShape
from leadout.policy.admission import Arrival
from leadout.policy.costs import CostCurve

LABEL = "A model, not a measurement of a GPU: the host's time is real, and the device's is stated."
STREAMS = (1, 8, 32, 64)
PROMPT_TOKENS = 256
REPLY_TOKENS = (128, 384)  # the least and the most
ACCURACY = 0.8  # of each draft token
MAX_MODEL_LEN = 4096
_HOP_S = 150e-6  # there and back over a Drafter actor's socket, without the pickling
_DFLASH_PREFILL_FRACTION = 0.1
_TIMED_SIZES = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]


@dataclass(frozen=True)
class PassTime:
    """A pass takes the time to read the weights, or that of its arithmetic if that is longer."""

    reading_s: float
    per_token_s: float

    def __call__(self, tokens: int) -> float:
        return max(self.reading_s, self.per_token_s * tokens)


@dataclass(frozen=True)
class Pair:
    """A target and its drafter, as an H100 would run them."""

    name: str
    method: Method
    largest_block: int
    target: PassTime
    drafter: PassTime
    target_layers: tuple[CacheShape, ...]  # one of each kind that it has


_ATTENTION = KVShape(1, 1)
PAIRS = (
    Pair(
        "Qwen3.6-27B-FP8, DFlash",
        "dflash",
        15,
        PassTime(12e-3, 70e-6),
        PassTime(2e-3, 6e-6),
        (_ATTENTION, DeltaShape(1, 1, 1, 1, 2)),
    ),
    Pair(
        "70B FP8 on two, draft model",
        "draft_model",
        8,
        PassTime(13e-3, 100e-6),
        PassTime(1.5e-3, 4e-6),
        (_ATTENTION,),
    ),
)


@dataclass(frozen=True)
class Result:
    """One row of the table."""

    pair: str
    drafter: str  # inline, shared or bypass
    streams: int
    host_ms_per_step: float
    device_ms_per_step: float
    waits_per_step: float
    idle_share: float
    tokens_per_second: float


class _OnGpu(StandIn):
    """A stand-in whose cost curve reaches a GPU's sizes."""

    vocab_size = 1  # the width of its logits, on which the graphs of the logits processors really run

    def measure_costs(self) -> CostCurve:
        return CostCurve(list(_TIMED_SIZES), [self.seconds(size) for size in _TIMED_SIZES])


class _DFlash(_OnGpu):
    """Adds what `DFlashProposer` needs of its network."""

    num_query_tokens = 1
    mask_token = 0
    prefill_cost_fraction = _DFLASH_PREFILL_FRACTION

    def precompute_context_kv(self, inputs: Inputs) -> None:
        self.spend(_DFLASH_PREFILL_FRACTION * self.seconds(len(inputs.token_ids)))


class _SharedActor:
    """A client whose drafter is on the same GPU. The target waits for it, so they can share one clock."""

    def __init__(self, drafter: StandaloneDrafter, gpu: StandInGpu) -> None:
        self._drafter = drafter
        self._gpu = gpu
        self.release = drafter.release

    @property
    def costs(self) -> CostCurve:
        return self._drafter.costs

    def propose(self, requests: list[DraftRequest]) -> list[Draft]:
        self._gpu.spend_on_host(_HOP_S)
        pickle.loads(pickle.dumps([request._replace(tokens=request.tokens[-1:]) for request in requests]))
        return pickle.loads(pickle.dumps(self._drafter.propose(requests)))


def build_engine(pair: Pair, placement: str, gpu: StandInGpu) -> tuple[Engine, EngineSettings]:
    """The engine of a pair on a stand-in GPU, with its drafter inline or in a shared actor."""
    speculative = SpeculativeSettings(pair.method, "drafter", num_speculative_tokens=pair.largest_block)
    settings = EngineSettings("target", speculative_config=speculative).for_device("cuda")
    common: dict[str, Any] = {
        "spend": gpu.queue,
        "clock": gpu.clock,
        "max_model_len": MAX_MODEL_LEN,
        "step": cast(StepKernels, StandInStepKernels(gpu)),
    }
    reads_hidden_states = pair.method == "dflash"

    def hidden_state_buffer(batch: InputBatch) -> HiddenStateBuffer:
        return HiddenStateBuffer(batch, DraftNetwork.hidden_state_window, pair.largest_block, width=1)

    def proposer_on(batch: InputBatch) -> ModelProposer:
        kind = _DFlash if reads_hidden_states else _OnGpu
        model = kind(pair.drafter, accuracy=lambda seed: ACCURACY, cache_shapes=[_ATTENTION], **common)
        if isinstance(model, _DFlash):
            model.num_query_tokens = pair.largest_block + 1
            return DFlashProposer(
                model.runner(settings, gpu), batch, settings.token_budget, hidden_state_buffer(batch)
            )
        return DraftModelProposer(
            model.runner(settings, gpu, whole_blocks=False), batch, settings.token_budget
        )

    target = _OnGpu(pair.target, cache_shapes=pair.target_layers, **common)
    target.aux_layers = (0,) if reads_hidden_states else ()
    batch = InputBatch(gpu, settings, MAX_MODEL_LEN)
    proposer: Proposer
    if placement == "shared":
        actor = _SharedActor(StandaloneDrafter(proposer_on(InputBatch(gpu, settings, MAX_MODEL_LEN))), gpu)
        proposer = RemoteProposer(
            actor, batch, target.pages, hidden_state_buffer(batch) if reads_hidden_states else None
        )
    else:
        proposer = proposer_on(batch)
    return Engine(settings, target.runner(settings, gpu), batch, proposer), settings


def measure(pair: Pair, placement: str, streams: int, steps: int) -> Result:
    """Run one load under `auto`, or in bypass. A first third as many steps warm up, and are not counted."""
    gpu = StandInGpu()
    engine, settings = build_engine(pair, placement, gpu)
    run = _closed_loop(engine, settings, streams, 0 if placement == "bypass" else None, gpu)
    run(steps // 3)
    started_at = gpu.drain()
    gpu.busy_s = gpu.waited_s = gpu.num_waits = 0
    tokens = run(steps)
    host_s = gpu.clock() - started_at - gpu.waited_s
    elapsed_s = gpu.drain() - started_at
    return Result(
        pair=pair.name,
        drafter=placement,
        streams=streams,
        host_ms_per_step=round(1e3 * host_s / steps, 2),
        device_ms_per_step=round(1e3 * gpu.busy_s / steps, 2),
        waits_per_step=round(gpu.num_waits / steps, 2),
        idle_share=round(1 - gpu.busy_s / elapsed_s, 4),
        tokens_per_second=round(tokens / elapsed_s),
    )


def _closed_loop(
    engine: Engine, settings: EngineSettings, streams: int, block_size: int | None, gpu: StandInGpu
) -> Callable[[int], int]:
    """A function that runs so many steps with `streams` requests in the engine, and counts their tokens."""
    requests = _requests()
    policy = settings.policy()

    def run(steps: int) -> int:
        tokens = 0
        for _ in range(steps):
            while engine.scheduler.depth < streams:
                with gpu.launching(0.0):  # a server builds and admits requests on other threads
                    request = next(requests)
                    depth = engine.scheduler.depth + 1
                    arrival = Arrival(depth, PROMPT_TOKENS, request.max_tokens, block_size, engine.forecast())
                    request = request.with_decision(policy.decide(arrival))
                engine.add(request)
            tokens += sum(len(output.tokens) for output in engine.step().values())
        return tokens

    return run


def _requests() -> Iterator[Request]:
    generator = random.Random(0)
    for seed in count():
        prompt = generator.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS)
        yield Request(prompt, generator.randint(*REPLY_TOKENS), Sampling(0.0, 0, 1.0, seed))


def print_table(results: list[Result]) -> None:
    headings = "pair", "drafter", "streams", "host ms", "device ms", "waits", "idle", "tokens/s"
    table = Table(*headings, title="For each step", caption=LABEL)
    for result in results:
        figures = (
            f"{result.host_ms_per_step:.1f}",
            f"{result.device_ms_per_step:.1f}",
            f"{result.waits_per_step:.1f}",
            f"{result.idle_share:.1%}",
            f"{result.tokens_per_second:,}",
        )
        table.add_row(result.pair, result.drafter, str(result.streams), *figures)
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=LABEL)
    parser.add_argument("--steps", type=int, default=600, help="to measure for each row")
    parser.add_argument("--json", type=Path, help="a file for the results, which otherwise follow the table")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = [
        measure(pair, placement, streams, arguments.steps)
        for pair in PAIRS
        for placement in ("inline", "shared", "bypass")
        for streams in STREAMS
    ]
    print_table(results)
    report = json.dumps(
        {"format_version": 1, "label": LABEL, "results": [asdict(result) for result in results]}
    )
    if arguments.json:
        arguments.json.write_text(report + "\n")
    else:
        print(report)


if __name__ == "__main__":
    main()
