"""What Ray and HTTP add to a step: the default pair served, beside the same pair in this process.

python -m benchmarks.overhead [--prompts 24] [--max-tokens 16] [--block-sizes 0 4] [--quantization int4]

Three arms take turns on each prompt:

- served, to a client on the same cores;
- in this process, with the server frozen, or its idle load would slow both arms alike and go unseen;
- by the same replicas, with all the server's other processes frozen while they decode.

The second is the whole difference, but it reads another copy of the weights. On a virtual machine one copy
can be a tenth faster than another for as long as it lives, which no interval here covers. The third reads the
same copy, but keeps what Ray's threads cost within the replicas.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest.mock import patch
from urllib.request import urlopen
from uuid import uuid4

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving import ServerProcess, send_requests, serving
from benchmarks.step import DRAFTER, TARGET
from leadout import LLM, SamplingParams
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput
from leadout.prompt_file import Body
from leadout.tools.bench.intervals import ERROR_RATE, Totals, estimate_ratio
from leadout.tools.bench.servers import Arm
from leadout.tools.bench.workloads import built_in

_IDLE_S = 10
_POLL_PERIOD_S = 0.1
_BUSY_CORES = 0.3  # replicas that use more are running a request
_THAW_S = 0.2  # for the timers that fell due while a process was frozen


class Timing(NamedTuple):
    """The seconds that one reply took."""

    whole_reply: float
    decoding: float  # from its first token to its last, by the engine's clock


class ServedArms:
    """Times replies from a running server."""

    def __init__(self, served: ServerProcess, block_size: int, max_tokens: int) -> None:
        self._served = served
        self._arm = Arm("served", served.server, block_size)
        self._options = {"max_tokens": max_tokens, "ignore_eos": True}
        status = json.loads(self._get("/status"))
        replicas = status["targets"] + status["drafters"]
        self._replicas = [psutil.Process(replica["pid"]) for replica in replicas]

    def time_reply(self, body: Body) -> Timing:
        before_s = self._decoding_seconds()
        (reply,) = send_requests(self._arm, [body | self._options])
        return Timing(reply.latency, self._decoding_seconds() - before_s)

    def time_replicas_alone(self, body: Body) -> Timing:
        """Freeze all else from the prefill to the last token. Only `decoding` is of use."""
        with ThreadPoolExecutor(1) as client:
            timing = client.submit(self.time_reply, body)
            while not timing.done() and not self._are_replicas_busy():
                pass
            with self._served.frozen(spared=self._replicas):
                while self._are_replicas_busy():
                    pass
            return timing.result()

    def _are_replicas_busy(self) -> bool:
        """Watch the replicas for a moment."""
        before_s = sum(replica.cpu_times().user for replica in self._replicas)
        time.sleep(_POLL_PERIOD_S)
        after_s = sum(replica.cpu_times().user for replica in self._replicas)
        return after_s - before_s > _BUSY_CORES * _POLL_PERIOD_S

    def _decoding_seconds(self) -> float:
        """The time between the steps of all replies so far."""
        for family in text_string_to_metric_families(self._get("/metrics")):
            for sample in family.samples:
                if sample.name == "leadout:inter_token_latency_seconds_sum":
                    return sample.value
        raise LookupError("/metrics has no inter-token latency")

    def _get(self, path: str) -> str:
        with urlopen(self._served.server.url + path) as response:
            return response.read().decode()


def time_here(served: ServerProcess, llm: LLM, block_size: int, max_tokens: int, body: Body) -> Timing:
    output_times = []
    step = Engine.step

    def timed_step(engine: Engine) -> dict[str, EngineOutput]:
        outputs = step(engine)
        if outputs:
            output_times.append(time.perf_counter())
        return outputs

    params = SamplingParams(
        max_tokens=max_tokens, temperature=0, ignore_eos=True, block_size=block_size, cache_salt=uuid4().hex
    )
    with served.frozen(), patch.object(Engine, "step", timed_step):
        started_at = time.perf_counter()
        llm.chat(body["messages"], params, progress=False)
        return Timing(time.perf_counter() - started_at, output_times[-1] - output_times[0])


def time_by_turns(arms: Sequence[Callable[[Body], Timing]], bodies: Sequence[Body]) -> list[list[Timing]]:
    """Time each prompt in each arm, in reverse order every second time. Returns a list for each arm."""
    timings: list[list[Timing]] = [[] for _ in arms]
    order = list(range(len(arms)))
    for body in bodies:
        for index in order:
            timings[index].append(arms[index](body))
            time.sleep(_THAW_S)
        order.reverse()
    return timings


def describe_excess(timings: Sequence[Timing], baseline: Sequence[Timing], field: str) -> str:
    """Say how much longer one field of `timings` is than that of `baseline`, with a 95% interval."""
    pairs = [
        (Totals(1, getattr(base, field)), Totals(1, getattr(timing, field)))
        for timing, base in zip(timings, baseline, strict=True)
    ]
    estimate = estimate_ratio(pairs)
    assert estimate is not None
    interval = estimate.interval(ERROR_RATE)
    assert interval is not None
    low, high = interval
    return f"{estimate.value - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--prompts", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=16)
    # They are fixed, so that both sides run the same passes.
    parser.add_argument("--block-sizes", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--quantization", choices=["int8", "int4"], help="of the target")
    parser.add_argument("--placement", default="auto", help="of the served drafter")
    arguments = parser.parse_args()
    if arguments.prompts < 2 or arguments.max_tokens < 2:
        parser.error("--prompts and --max-tokens must be at least 2")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    speculative = {"model": DRAFTER, "num_speculative_tokens": 16}
    llm = LLM(TARGET, speculative_config=speculative, quantization=arguments.quantization)
    flags = ["--speculative-config", json.dumps(speculative | {"placement": arguments.placement})]
    if arguments.quantization:
        flags += ["--quantization", arguments.quantization]
    warm_up, *bodies = built_in("mix").take(1 + arguments.prompts, 0)

    with serving(TARGET, *flags) as served:
        print("| block size | a step, over the replicas alone | over this process | a whole reply, over it |")
        print("|---|---|---|---|")
        for block_size in arguments.block_sizes:
            server = ServedArms(served, block_size, arguments.max_tokens)
            in_process = partial(time_here, served, llm, block_size, arguments.max_tokens)
            arms: list[Callable[[Body], Timing]] = [server.time_replicas_alone, server.time_reply, in_process]
            time_by_turns(arms[1:], [warm_up])
            alone, over_http, here = time_by_turns(arms, bodies)
            print(
                f"| {block_size} | {describe_excess(over_http, alone, 'decoding')} "
                f"| {describe_excess(over_http, here, 'decoding')} "
                f"| {describe_excess(over_http, here, 'whole_reply')} |",
                flush=True,
            )
        print(f"The idle server takes {served.idle_cpu_fraction(_IDLE_S):.1%} of a core.")


if __name__ == "__main__":
    main()
