"""The table at the top of docs/benchmarks.md. It starts leadout itself; the peers must be running.

make bench PEERS="none=http://127.0.0.1:8100 3=http://127.0.0.1:8103"
"""

import argparse
import asyncio
from collections.abc import Sequence
from statistics import fmean

from benchmarks.limits import print_limits
from benchmarks.serving import ServerProcess, make_prompt, send_requests, serving
from leadout.tools.bench.figures import Figure, ResultRow
from leadout.tools.bench.loads import Streams
from leadout.tools.bench.options import parse_cells, parse_peer
from leadout.tools.bench.report import BenchReport, build_report
from leadout.tools.bench.runner import BenchRun, BenchSettings
from leadout.tools.bench.servers import Arm, Server
from leadout.tools.bench.terminal import progress_bar

WORKLOADS = ["code,prose,editing@1", "mix@8"]
IDLE_S = 30


def measure_throughput(
    servers: list[Server], workloads: list[str], repeats: int, max_tokens: int
) -> BenchReport:
    settings = BenchSettings(block_sizes=[0], repeats=repeats, sampling={"max_tokens": max_tokens})
    run = BenchRun(servers, parse_cells(workloads, [], []), settings)
    asyncio.run(run.execute(progress_bar()))
    return build_report(run)


def print_throughput(report: BenchReport) -> None:
    """Print each arm's tokens a second: for one stream after its first token, for several with prefill."""
    peers = [server.name for server in report.servers[1:]]
    _print_row(["tokens a second", *report.arms, "over the best peer"], heading=True)
    for workload, load in dict.fromkeys((row.workload, row.load) for row in report.rows):
        rates = {row.arm: _rate(row) for row in report.rows if (row.workload, row.load) == (workload, load)}
        best = max((rates[peer].value for peer in peers), default=0)
        ratio = f"{rates[report.policy_arm].value / best:.2f}x" if best else ""
        _print_row([f"{workload}, {load}", *(_format_figure(rates[arm]) for arm in report.arms), ratio])
    print(
        f"\nOf {report.texts.compared} texts compared, {len(report.texts.mismatches)} differed.",
        *report.warnings,
    )


def print_first_tokens(servers: Sequence[Server], lengths: Sequence[int], repeats: int) -> None:
    """Print each server's time to the first token, by prompt length. Longer prompts get fewer repeats."""
    arms = [Arm(server.name, server) for server in servers]
    _print_row(["seconds to the first token", *(arm.name for arm in arms)], heading=True)
    for length in lengths:
        body = {"prompt": make_prompt(length, str(servers[0].model)), "max_tokens": 1}
        times: dict[str, list[float]] = {arm.name: [] for arm in arms}
        num_repeats = max(repeats * min(lengths) // length, 2)
        for repeat in range(num_repeats):
            ordered_arms = reversed(arms) if repeat % 2 else arms  # so that drift favours no arm
            for arm in ordered_arms:
                times[arm.name] += [reply.latency for reply in send_requests(arm, [body])]
        figures = (
            Figure(value=fmean(samples), low=min(samples), high=max(samples)) for samples in times.values()
        )
        _print_row([f"{length:,} tokens", *map(_format_figure, figures)])


def print_idle(served: ServerProcess) -> None:
    print(
        f"Idle, it takes {served.idle_cpu_fraction(IDLE_S):.1%} of a core and {served.memory() / 1e9:.1f} GB."
    )


def _rate(row: ResultRow) -> Figure:
    rate = row.decode_tokens_per_second if row.load == Streams(1) else row.tokens_per_second
    if rate is None or row.failed:
        raise SystemExit(f"{row.arm} failed: {row.errors}")
    return rate


def _format_figure(figure: Figure) -> str:
    spread = (figure.high - figure.low) / 2 / figure.value
    return f"{figure.value:.1f}" + (f" ±{spread:.0%}" if spread else "")


def _print_row(cells: Sequence[str], heading: bool = False) -> None:
    """Print one row of a Markdown table."""
    row = f"| {' | '.join(cells)} |"
    if heading:
        row = f"\n{row}\n{'|---' * len(cells)}|"
    print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `leadout serve`.")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--workload", action="append", help=f"by default {' and '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument(
        "--prompt-lengths", type=int, nargs="*", default=[200, 2000], help="for the first token"
    )
    options, serve_arguments = parser.parse_known_args()
    peers = [parse_peer(spec, None) for spec in options.peer]

    print_limits()
    with serving(*serve_arguments) as served:
        servers = [served.server, *peers]
        print_idle(served)
        workloads = options.workload or WORKLOADS
        print_throughput(measure_throughput(servers, workloads, options.repeats, options.max_tokens))
        if options.prompt_lengths:  # a drafter can only delay the first token, so the first peer will do
            print_first_tokens(servers[:2], options.prompt_lengths, options.repeats)


if __name__ == "__main__":
    main()
