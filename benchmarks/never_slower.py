"""Checks over HTTP that `auto` keeps up with bypass and with the best fixed block size.

    python -m benchmarks.never_slower --seconds 1500 --output never_slower.md

It starts the default pair in bfloat16 and then in int8. A cell fails if the 95% interval of auto over bypass
lies wholly below 0.98, or that of auto over the best fixed size wholly below 0.95, or if any text differs.

Turns. In a turn, every stream sends one greedy request, and the arms take turns on the same prompts, with
`auto` between bypass and the fixed sizes. Each cell has a share of the time that is set beforehand, so no
result decides when it stops, and Student's plain interval holds.

Fixed sizes. A cell tries the two sizes that the server's pass times and a measured acceptance rate predict to
be best, or one where none is predicted to pay. The faster counts as the best, so luck works against `auto`.

The prefix cache. Every prompt is prefilled once, unmeasured, and is one token longer than a whole number of
pages. So a measured request prefills one token, and nearly all of the time is decoding, where the arms
differ. That leaves out both models' prefill: the target's, which would only pull each ratio toward 1, and the
drafter's, which bypass does not pay. The long prompts share their first 990 or so tokens. With `--cold`, no
request finds a cached prefix and all of that is measured, but a turn takes several times as long.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving import discover, make_prompt, send_requests, serving
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.constants import PAGE_SIZE
from leadout.prompt_file import Body
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer
from leadout.tools.bench.figures import Ratio, acceptance
from leadout.tools.bench.loads import Streams
from leadout.tools.bench.measurements import Cell
from leadout.tools.bench.prediction import predicted_speedup
from leadout.tools.bench.report import BenchReport, build_report
from leadout.tools.bench.runner import BenchRun, BenchSettings
from leadout.tools.bench.servers import BYPASS, Arm, Server
from leadout.tools.bench.terminal import progress_bar
from leadout.tools.bench.workloads import Workload, built_in

GOAL_OVER_BYPASS = 0.98
GOAL_OVER_BEST_FIXED = 0.95
SERVE_ARGUMENTS = {"bfloat16": [], "int8": ["--quantization=int8"]}
DEFAULT_CELLS = ["short@1", "short@4", "short@8", "short@32", "long@1", "long@4"]
HEADINGS = ["weights", "prompts", "streams", "turns", "bypass tok/s", "auto over bypass", "sizes tried"]
HEADINGS += ["auto over the best size", "texts", "result"]

MIN_TURNS = 3
NUM_PROMPTS = {"short": 32, "long": 8}
WARM_UP_STREAMS = 8
WARM_UP_BLOCK_SIZE = 3


class CellSpec(NamedTuple):
    """A cell as the command line names it: `short@8` is short prompts at 8 streams."""

    prompts: str
    streams: int

    @classmethod
    def parse(cls, text: str) -> "CellSpec":
        prompts, _, streams = text.partition("@")
        if prompts not in NUM_PROMPTS or not streams.isdecimal() or not int(streams):
            raise argparse.ArgumentTypeError(f"{text!r} is not a cell such as short@8 or long@1")
        return cls(prompts, int(streams))

    @property
    def weight(self) -> float:
        """Its claim on the time. More streams take longer turns, and bring a ratio nearer to its goal."""
        return self.streams**0.35

    @property
    def max_tokens(self) -> int:
        """The default length of a reply. Shorter turns give more pairs, and less drift within each."""
        return 24 if self.streams <= 8 else 16


class CellResult(NamedTuple):
    """One row of the table."""

    cells: list[str]
    passed: bool


def page_aligned_prompt(tokenizer: Tokenizer, context: str, question: str) -> list[int]:
    """A chat prompt whose system message is `context`, padded to one token more than some whole pages."""
    for num_fillers in range(4 * PAGE_SIZE):
        system = context + " Be clear." * (num_fillers // 3) + " Thanks" * (num_fillers % 3)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        tokens = chat_prompt(tokenizer, messages).tokens
        if len(tokens) % PAGE_SIZE == 1:
            return tokens
    sys.exit("No padding gave a prompt of the right length with this model's tokenizer.")


def build_workload(name: str, model: str, long_tokens: int, is_cold: bool) -> Workload:
    """The built-in prompts of all kinds, as token ids. The long ones follow a text of `long_tokens`."""
    tokenizer = ResolvedConfig.resolve(EngineSettings(model)).target.tokenizer()
    context = make_prompt(long_tokens, model) if name == "long" else "You help."
    bodies = []
    for chat in built_in("mix").bodies[: NUM_PROMPTS[name]]:
        prompt = page_aligned_prompt(tokenizer, context, chat["messages"][-1]["content"])
        body: Body = {"prompt": prompt, "ignore_eos": True}
        if not is_cold:
            body["cache_salt"] = "never-slower"
        bodies.append(body)
    return Workload(name, bodies)


def fill_prefix_cache(server: Server, workload: Workload) -> None:
    """Have both models prefill every prompt. The first goes alone, so that the rest find what they share."""
    arm = Arm("block 1", server, block_size=1)
    first, *rest = [body | {"max_tokens": 3} for body in workload.bodies]
    send_requests(arm, [first])
    send_requests(arm, rest)


def warm_up(server: Server, workload: Workload, max_tokens: int) -> float:
    """Let the planner see some replies of the usual length, and return the drafter's acceptance rate."""
    bodies = [body | {"max_tokens": max_tokens} for body in workload.take(WARM_UP_STREAMS, 0)]
    results = send_requests(Arm("fixed", server, WARM_UP_BLOCK_SIZE), bodies)
    send_requests(Arm("auto", server), bodies)
    return acceptance([results]) or 0.0


def promising_block_sizes(server: Server, acceptance_rate: float, streams: int) -> list[int]:
    """The two fixed sizes that are predicted to be fastest, or the one if it is predicted not to pay."""
    discover(server)  # for the pass times as they stand now
    assert server.leadout and server.leadout.speculation and server.costs
    speedups = {
        size: predicted_speedup(server.costs, acceptance_rate, size, streams) or 0.0
        for size in range(1, server.leadout.speculation.num_speculative_tokens + 1)
    }
    ranked = sorted(speedups, key=speedups.__getitem__, reverse=True)
    return ranked[:2] if speedups[ranked[0]] > 1 else ranked[:1]


def measure_cell(
    server: Server, cell: Cell, block_sizes: list[int], max_tokens: int, seconds: float
) -> BenchReport:
    settings = BenchSettings(
        block_sizes=block_sizes,
        repeats=MIN_TURNS,
        warm_up=False,
        sampling={"max_tokens": max_tokens},
        time_limit=seconds,
        until_settled=False,
    )
    run = BenchRun([server], [cell], settings)
    asyncio.run(run.execute(progress_bar()))
    return build_report(run)


def judge(weights: str, spec: CellSpec, report: BenchReport) -> CellResult:
    """Compare one cell's ratios with the goals, and format its row."""
    rows = {row.arm: row for row in report.rows}
    errors = [error for row in report.rows for error in row.errors]
    bypass_rate = rows[BYPASS].tokens_per_second
    if errors or bypass_rate is None:
        sys.exit(f"{weights}, {spec.prompts}@{spec.streams}: requests failed: {errors}")
    over = rows[report.policy_arm].speedup_over
    fixed = [row for row in report.rows if row.block_size]
    best = min(fixed, key=lambda row: over[row.arm].value)

    keeps_up = _may_reach(over[BYPASS], GOAL_OVER_BYPASS) and _may_reach(over[best.arm], GOAL_OVER_BEST_FIXED)
    passed = keeps_up and not report.texts.mismatches
    cells = [
        weights,
        spec.prompts,
        str(spec.streams),
        str(over[BYPASS].pairs),
        f"{bypass_rate.value:.1f}",
        _format_ratio(over[BYPASS]),
        ", ".join(str(row.block_size) for row in fixed),
        f"{_format_ratio(over[best.arm])}, {best.arm}",
        f"{len(report.texts.mismatches)} DIFFER" if report.texts.mismatches else "equal",
        "pass" if passed else "**FAIL**",
    ]
    return CellResult(cells, passed)


def measure_server(
    weights: str, server: Server, options: argparse.Namespace, deadline: float
) -> Iterator[CellResult]:
    """Warm a server up, and then measure each cell in its share of the time until `deadline`."""
    discover(server)
    specs: list[CellSpec] = options.cells
    workloads = {}
    for name in dict.fromkeys(["short", *(spec.prompts for spec in specs)]):
        workloads[name] = build_workload(name, str(server.model), options.long_tokens, options.cold)
        if not options.cold:
            fill_prefix_cache(server, workloads[name])
    acceptance_rate = warm_up(server, workloads["short"], options.max_tokens or specs[0].max_tokens)

    for index, spec in enumerate(specs):
        share = spec.weight / sum(later.weight for later in specs[index:])
        report = measure_cell(
            server,
            Cell(workloads[spec.prompts], Streams(spec.streams)),
            block_sizes=options.block_sizes or promising_block_sizes(server, acceptance_rate, spec.streams),
            max_tokens=options.max_tokens or spec.max_tokens,
            seconds=share * (deadline - time.monotonic()),
        )
        if options.output:
            path = options.output.with_suffix(f".{weights}.{spec.prompts}{spec.streams}.json")
            path.write_text(report.model_dump_json(indent=1) + "\n")
        yield judge(weights, spec, report)


def _may_reach(ratio: Ratio, goal: float) -> bool:
    assert ratio.interval is not None
    return ratio.interval[1] >= goal


def _format_ratio(ratio: Ratio) -> str:
    assert ratio.interval is not None
    low, high = ratio.interval
    return f"{ratio.value:.3f} ({low:.3f} to {high:.3f})"


def _write_row(cells: list[str], output: Path | None) -> None:
    """Print one row of the Markdown table, and append it to `output`."""
    row = f"| {' | '.join(cells)} |"
    print(row, flush=True)
    if output:
        with output.open("a") as file:
            file.write(row + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options go to `leadout serve`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    default_cells = [CellSpec.parse(text) for text in DEFAULT_CELLS]
    parser.add_argument("--seconds", type=float, default=1500, help="for the whole run, start-up included")
    parser.add_argument("--weights", nargs="+", choices=SERVE_ARGUMENTS, default=list(SERVE_ARGUMENTS))
    parser.add_argument("--cells", nargs="+", type=CellSpec.parse, default=default_cells, metavar="short@8")
    parser.add_argument("--block-sizes", nargs="+", type=int, help="in place of the predicted best")
    parser.add_argument("--max-tokens", type=int, help="by default 24, and 16 above 8 streams")
    parser.add_argument(
        "--long-tokens", type=int, default=990, help="the text before a long prompt's question"
    )
    parser.add_argument("--cold", action="store_true", help="prefill every request in full")
    parser.add_argument(
        "--output", type=Path, help="append the table here, and put each cell's report beside"
    )
    options, serve_arguments = parser.parse_known_args()
    end = time.monotonic() + options.seconds

    _write_row(HEADINGS, options.output)
    _write_row(["---"] * len(HEADINGS), options.output)
    all_passed = True
    for index, weights in enumerate(options.weights):
        now = time.monotonic()
        deadline = now + (end - now) / (len(options.weights) - index)
        with serving(*SERVE_ARGUMENTS[weights], *serve_arguments) as served:
            for result in measure_server(weights, served.server, options, deadline):
                _write_row(result.cells, options.output)
                all_passed = all_passed and result.passed
    if not all_passed:
        sys.exit("Some cell failed.")


if __name__ == "__main__":
    main()
