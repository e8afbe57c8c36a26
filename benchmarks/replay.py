"""Compares `auto` with no drafter and with every fixed block size, free of the machine's noise.

    python -m benchmarks.replay [--streams 1 8] [--cache FILE] ...

It replays the default pair's recorded acceptance at simulated lengths, on a simulated clock.
"""

import argparse
import dbm.dumb
import logging
import math
import random
from collections.abc import MutableMapping
from contextlib import nullcontext
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

from benchmarks import recording
from benchmarks.replay_auto import AutoServer
from benchmarks.replay_server import FixedServer, Hardware, Script

FIXED_SIZES = 1, 2, 3, 4, 5, 6, 8
_OPEN_MAX_TOKENS = 4096  # of a reply that ends by itself
_LONG_CONTEXT_BUDGET = 2048  # max_num_batched_tokens for contexts beyond that length

# SmolLM2-1.7B and 135M, as they were timed on 2 cores of an AMD EPYC.
CPU = Hardware(
    lambda _, tokens, attended, kv_tokens: max(0.107, 0.0205 * tokens) + 1e-5 * kv_tokens + 1.2e-6 * attended,
    lambda _, tokens, attended, kv_tokens: 0.006 + 0.0018 * tokens + max(1.9e-6 * kv_tokens, 6e-7 * attended),
    token_budget=128,
    is_cpu=True,
    host_s=2.6e-3,
    planning_s=3e-4,
)
# The 70B and its draft model of `benchmarks.host`, with attention at an H100's bandwidth or arithmetic rate.
GPU = Hardware(
    lambda _, tokens, attended, kv_tokens: (
        max(13e-3, 1e-4 * tokens) + max(5e-8 * kv_tokens, 2.2e-9 * attended)
    ),
    lambda _, tokens, attended, kv_tokens: (
        max(1.5e-3, 4e-6 * tokens) + max(1e-8 * kv_tokens, 2.5e-10 * attended)
    ),
    token_budget=1024,
    is_cpu=False,
)
HARDWARE = {"cpu": CPU, "gpu": GPU}


class Case(NamedTuple):
    """A drafter and a kind of load."""

    temperature: int = 0
    is_useless: bool = False  # its tokens are all wrong, and it is as confident as the real one
    has_full_cache: bool = False  # which holds half of what the streams need
    in_rounds: bool = False  # the streams start together, with replies of one length, as in `leadout bench`


CASES = {
    "greedy": Case(),
    "sampled": Case(temperature=1),
    "useless": Case(is_useless=True),
    "useless-sampled": Case(temperature=1, is_useless=True),
    "full-cache": Case(has_full_cache=True),
    "rounds": Case(in_rounds=True),
}


class Cell(NamedTuple):
    """One point of the grid."""

    hardware: str
    case: str
    context: int
    reply: int
    streams: int
    requests: int


@lru_cache(maxsize=2)
def scripts_for(case: Case, context: int, reply: int, count: int) -> list[Script]:
    """Requests whose replies are recorded ones of one kind, end to end.

    Unless they come in rounds, lengths vary by half either way, and every other reply ends before its limit.
    """
    generator = random.Random(0)
    scripts = []
    for index in range(count):
        spread = 0.0 if case.in_rounds else 0.5
        prompt_tokens = round(context * generator.uniform(1 - spread, 1 + spread))
        length = round(reply * generator.uniform(1 - spread, 1 + spread))
        same_kind = _recorded(case.temperature)[index % recording.NUM_KINDS :: recording.NUM_KINDS]
        hits: list[bool] = []
        confidences: list[float] = []
        for recorded in random.Random(index).choices(same_kind, k=length // 32 + 1):
            pairs = zip(recorded.draft_tokens, recorded.reply, strict=True)
            hits += [draft == true and not case.is_useless for draft, true in pairs]
            confidences += recorded.confidences
        max_tokens = length if case.in_rounds or index % 2 else _OPEN_MAX_TOKENS
        scripts.append(
            Script(prompt_tokens, max_tokens, _right_in_a_row(hits[:length]), confidences[:length])
        )
    return scripts


def seconds(cell: Cell, block_size: int | None) -> float:
    """The simulated time that a server, just started, takes for a cell's requests. None is `auto`."""
    case = CASES[cell.case]
    hardware = HARDWARE[cell.hardware]
    if cell.context > _LONG_CONTEXT_BUDGET:
        hardware = hardware._replace(token_budget=_LONG_CONTEXT_BUDGET)
    cache_tokens = math.inf
    if case.has_full_cache:
        cache_tokens = max(cell.streams / 2, 1.6) * (cell.context + cell.reply)
    if block_size is None:
        server: FixedServer = AutoServer(hardware, cache_tokens)
    else:
        server = FixedServer(hardware, block_size, cache_tokens)
    return server.serve(
        scripts_for(case, cell.context, cell.reply, cell.requests), cell.streams, case.in_rounds
    )


def ratios(cell: Cell, known: MutableMapping[Any, Any]) -> tuple[float, float]:
    """Return `auto`'s speed over no drafter's, and over the best fixed size's, of which 0 is one.

    `known` keeps the times of the fixed sizes, which do not depend on the planner.
    """

    def fixed_seconds(cell: Cell, block_size: int) -> float:
        key = f"{tuple(cell)} {block_size}"
        if key not in known:
            known[key] = str(seconds(cell, block_size))
        return float(known[key])

    case = CASES[cell.case]
    is_like_greedy = not case.has_full_cache and not case.in_rounds
    bypass_s = fixed_seconds(cell._replace(case="greedy") if is_like_greedy else cell, 0)
    # With no token ever right, every other size takes bypass's steps, and each takes longer.
    sizes = () if case.is_useless else FIXED_SIZES
    best_s = min([bypass_s, *(fixed_seconds(cell, size) for size in sizes)])
    auto_s = seconds(cell, None)
    return bypass_s / auto_s, best_s / auto_s


@cache
def _recorded(temperature: int) -> list[recording.Recorded]:
    return recording.load(temperature)


def _right_in_a_row(hits: list[bool]) -> list[int]:
    counts = [0]
    for hit in reversed(hits):
        counts.append(counts[-1] + 1 if hit else 0)
    return counts[:0:-1]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("--hardware", nargs="+", choices=HARDWARE, default=list(HARDWARE))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contexts", nargs="+", type=int, default=[100, 2000, 30_000])
    parser.add_argument("--replies", nargs="+", type=int, default=[32, 500])
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 4, 8, 16, 64])
    parser.add_argument("--requests", type=int, default=200, help="for each cell")
    parser.add_argument("--cache", help="a file that keeps the fixed sizes' times from one run to the next")
    arguments = parser.parse_args()
    logging.getLogger("leadout.policy.payoff").disabled = True  # many cells have a drafter that cannot pay

    print("Each cell is auto over no drafter / over the best fixed size.\n")
    print("| hardware | case | context | reply |", " | ".join(map(str, arguments.streams)), "|")
    results: dict[Cell, tuple[float, float]] = {}
    in_memory: MutableMapping[Any, Any] = {}
    with dbm.dumb.open(arguments.cache, "c") if arguments.cache else nullcontext(in_memory) as known:
        for row in product(arguments.hardware, arguments.cases, arguments.contexts, arguments.replies):
            cells = [Cell(*row, streams, arguments.requests) for streams in arguments.streams]
            for cell in cells:
                if cell.streams > 1 or not (CASES[cell.case].has_full_cache or CASES[cell.case].in_rounds):
                    results[cell] = ratios(cell, known)
            figures = ["{:.3f} / {:.3f}".format(*results[cell]) if cell in results else "" for cell in cells]
            print("|", " | ".join([*map(str, row), *figures]), "|", flush=True)
    for index, name in enumerate(("no drafter", "the best fixed size")):
        worst = min(results, key=lambda cell: results[cell][index])
        print(f"\nThe worst of {len(results)} cells over {name}: {results[worst][index]:.3f}, in {worst}")


if __name__ == "__main__":
    main()
