"""Compares the simulator's throughput with a running server's.

    leadout bench --workload mix@1,2,4,8 --json bench.json
    leadout status --json > status.json
    python -m benchmarks.simulator_accuracy status.json bench.json

The server is the default pair. Of the report, the simulator is told only how long each reply was.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from leadout.engine.resolved_config import ResolvedConfig
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer
from leadout.tools.bench.figures import Row
from leadout.tools.bench.loads import Streams
from leadout.tools.bench.report import Report
from leadout.tools.bench.workloads import built_in
from leadout.tools.simulate.profile import profile_from_status
from leadout.tools.simulate.simulation import Simulation
from leadout.tools.simulate.system import System
from leadout.tools.simulate.trace import Request


def predict(system: System, tokenizer: Tokenizer, report: Report, row: Row, streams: int) -> float:
    """Tokens a second over all the repeats, each of which starts on an idle server."""
    replies = defaultdict(list)
    for each in report.requests:
        if (each.workload, each.load, each.arm) == (row.workload, row.load, row.arm):
            replies[each.repeat].append(each.tokens)
    arm, runs = system if row.block_size is None else system.with_block(row.block_size), []
    for repeat, lengths in replies.items():
        bodies = built_in(row.workload).take(len(lengths), repeat)
        prompts = [len(chat_prompt(tokenizer, body["messages"]).tokens) for body in bodies]
        requests = [Request(0, prompt, reply) for prompt, reply in zip(prompts, lengths, strict=True)]
        runs.append(Simulation(arm, requests).run(streams))
    return sum(run.tokens for run in runs) / sum(run.now for run in runs)


def main(status: Path, bench: Path) -> None:
    system = System.load(None, profile_from_status(json.loads(status.read_bytes())), 0).with_replicas(1, 1)
    tokenizer = ResolvedConfig.resolve(system.settings).target.tokenizer()
    report = Report.model_validate_json(bench.read_bytes())
    print(
        "| streams | arm | measured tok/s | range of the repeats | simulated | error |\n" + "|---" * 6 + "|"
    )
    for row in report.rows:
        if isinstance(row.load, Streams) and (measured := row.tokens_per_second) and not row.failed:
            simulated = predict(system, tokenizer, report, row, row.load.streams)
            figures = f"{measured.value:.2f} | {measured.low:.1f} to {measured.high:.1f} | {simulated:.2f}"
            print(f"| {row.load.streams} | {row.arm} | {figures} | {simulated / measured.value - 1:+.0%} |")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
