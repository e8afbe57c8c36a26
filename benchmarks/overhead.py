"""What Ray and HTTP add to a step: the default pair served, beside the same pair in this process.

python -m benchmarks.overhead [--prompts 24] [--max-tokens 16] [--block-sizes 0 4] [--quantization int4]

The two take turns on each prompt. The server is frozen during this process's turns, or its idle load would
slow both sides alike and go unseen. The client shares the server's cores, and so counts against it.
"""

import argparse
import json
import time
from collections.abc import Sequence
from typing import NamedTuple
from unittest.mock import patch
from uuid import uuid4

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


class Timing(NamedTuple):
    """The seconds that one reply took."""

    whole_reply: float
    decoding: float  # from its first token to its last


def time_served(served: ServerProcess, body: Body, block_size: int, max_tokens: int) -> Timing:
    arm = Arm("served", served.server, block_size)
    (reply,) = send_requests(arm, [body | {"max_tokens": max_tokens, "ignore_eos": True}])
    assert reply.decode_time is not None
    return Timing(reply.latency, reply.decode_time)


def time_here(llm: LLM, body: Body, block_size: int, max_tokens: int) -> Timing:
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
    with patch.object(Engine, "step", timed_step):
        started_at = time.perf_counter()
        llm.chat(body["messages"], params, progress=False)
        return Timing(time.perf_counter() - started_at, output_times[-1] - output_times[0])


def time_by_turns(
    served: ServerProcess, llm: LLM, bodies: Sequence[Body], block_size: int, max_tokens: int
) -> list[tuple[Timing, Timing]]:
    """Time each prompt served and in this process. The side that goes first alternates."""
    pairs = []
    for turn, body in enumerate(bodies):
        serves_first = turn % 2 == 0
        if serves_first:
            over_http = time_served(served, body, block_size, max_tokens)
        with served.frozen():
            here = time_here(llm, body, block_size, max_tokens)
        if not serves_first:
            over_http = time_served(served, body, block_size, max_tokens)
        pairs.append((over_http, here))
    return pairs


def describe_excess(pairs: Sequence[tuple[float, float]]) -> str:
    """Say how much longer the first of each pair takes than the second, with a 95% interval."""
    estimate = estimate_ratio([(Totals(1, here), Totals(1, over_http)) for over_http, here in pairs])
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
    speculative = {"model": DRAFTER, "num_speculative_tokens": 8}
    llm = LLM(TARGET, speculative_config=speculative, quantization=arguments.quantization)
    flags = ["--speculative-config", json.dumps(speculative | {"placement": arguments.placement})]
    if arguments.quantization:
        flags += ["--quantization", arguments.quantization]
    warm_up, *bodies = built_in("mix").take(1 + arguments.prompts, 0)

    with serving(TARGET, *flags) as served:
        print("| block size | s served | s in this process | added to a step | added to a whole reply |")
        for block_size in arguments.block_sizes:
            time_by_turns(served, llm, [warm_up], block_size, arguments.max_tokens)
            pairs = time_by_turns(served, llm, bodies, block_size, arguments.max_tokens)
            decoding = [(over_http.decoding, here.decoding) for over_http, here in pairs]
            whole = [(over_http.whole_reply, here.whole_reply) for over_http, here in pairs]
            served_s, here_s = (sum(column) for column in zip(*whole, strict=True))
            print(
                f"| {block_size} | {served_s:.1f} | {here_s:.1f} "
                f"| {describe_excess(decoding)} | {describe_excess(whole)} |",
                flush=True,
            )
        print(f"The idle server takes {served.idle_cpu_fraction(_IDLE_S):.1%} of a core.")


if __name__ == "__main__":
    main()
