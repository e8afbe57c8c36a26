"""What Ray and HTTP add to a reply: the default pair served, beside the same pair in this process.

python -m benchmarks.overhead
"""

import time
from functools import partial
from statistics import fmean, stdev
from uuid import uuid4

from benchmarks.serving import send_requests, serving
from benchmarks.step import DRAFTER, TARGET
from leadout import LLM, SamplingParams
from leadout.prompt_file import Body
from leadout.tools.bench.servers import Arm
from leadout.tools.bench.workloads import built_in

# Fixed sizes, so that both sides run the same passes.
BLOCK_SIZES, PROMPTS, MAX_TOKENS = (0, 4), 16, 32


def seconds_served(arm: Arm, body: Body) -> float:
    (reply,) = send_requests(arm, [body | {"max_tokens": MAX_TOKENS}])
    return reply.latency


def seconds_here(llm: LLM, size: int, body: Body) -> float:
    params = SamplingParams(max_tokens=MAX_TOKENS, temperature=0, block_size=size, cache_salt=uuid4().hex)
    began = time.perf_counter()
    llm.chat(body["messages"], params, progress=False)
    return time.perf_counter() - began


def main() -> None:
    llm = LLM(TARGET, speculative_config={"model": DRAFTER, "num_speculative_tokens": 8})
    warm_up, *bodies = built_in("mix").take(1 + PROMPTS, 0)
    with serving() as served:
        print("| block size | s served | s in this process | served takes more by |")
        for size in BLOCK_SIZES:
            ways = (
                partial(seconds_served, Arm("served", served.server, size)),
                partial(seconds_here, llm, size),
            )
            for way in ways:
                way(warm_up)
            far: list[float] = []
            near: list[float] = []
            for turn, body in enumerate(bodies):
                for times, way in [*zip((far, near), ways, strict=True)][:: -1 if turn % 2 else 1]:
                    times.append(way(body))
            excess = [one / other - 1 for one, other in zip(far, near, strict=True)]
            print(
                f"| {size} | {fmean(far):.2f} | {fmean(near):.2f} "
                f"| {fmean(excess):.1%} ±{stdev(excess) / len(excess) ** 0.5:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
