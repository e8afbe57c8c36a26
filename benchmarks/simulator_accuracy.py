"""Compares the simulator's throughput with a running server's.

    leadout bench --workload mix@1,2,4,8 --repeats 2 --json bench.json
    leadout status --json > status.json
    python -m benchmarks.simulator_accuracy status.json bench.json

The server is the default pair. Of the report, the simulator is told only how long each reply was.
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from leadout.engine.resolved_config import ResolvedConfig
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer
from leadout.tools.bench.figures import ResultRow
from leadout.tools.bench.loads import Streams
from leadout.tools.bench.report import BenchReport
from leadout.tools.bench.workloads import built_in
from leadout.tools.simulate.profile import profile_from_status
from leadout.tools.simulate.simulation import Simulation
from leadout.tools.simulate.system import System
from leadout.tools.simulate.trace import TraceRequest


def simulated_throughput(
    system: System, tokenizer: Tokenizer, report: BenchReport, row: ResultRow, streams: int
) -> float:
    """The simulated tokens a second for one row of the report. Each repeat starts on an idle server."""
    if row.block_size is not None:
        system = system.with_block_size(row.block_size)
    reply_lengths_by_repeat = defaultdict(list)
    for request in report.requests:
        if (request.workload, request.load, request.arm) == (row.workload, row.load, row.arm):
            reply_lengths_by_repeat[request.repeat].append(request.tokens)
    num_tokens = 0
    seconds = 0.0
    for repeat, reply_lengths in reply_lengths_by_repeat.items():
        bodies = built_in(row.workload).take(len(reply_lengths), repeat)
        requests = [
            TraceRequest(0, len(chat_prompt(tokenizer, body["messages"]).tokens), reply_length)
            for body, reply_length in zip(bodies, reply_lengths, strict=True)
        ]
        simulation = Simulation(system, requests).run(streams)
        num_tokens += sum(simulation.reply_lengths)
        seconds += simulation.now
    return num_tokens / seconds


def main(status_path: Path, report_path: Path) -> None:
    profile = profile_from_status(json.loads(status_path.read_bytes()))
    system = System.load(None, profile, start_up_seconds=0).with_replicas(1, 1)
    system = replace(system, drafter_gpus=0)  # on a CPU the target waits for its drafter
    tokenizer = ResolvedConfig.resolve(system.settings).target.tokenizer()
    report = BenchReport.model_validate_json(report_path.read_bytes())
    print("| streams | arm | measured tok/s | range of the repeats | simulated | error |")
    print("|---|---|---|---|---|---|")
    for row in report.rows:
        measured = row.tokens_per_second
        if not isinstance(row.load, Streams) or measured is None or row.failed:
            continue
        simulated = simulated_throughput(system, tokenizer, report, row, row.load.streams)
        figures = f"{measured.value:.2f} | {measured.low:.1f} to {measured.high:.1f} | {simulated:.2f}"
        print(f"| {row.load.streams} | {row.arm} | {figures} | {simulated / measured.value - 1:+.0%} |")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
