"""leadout against other servers, as at the top of docs/benchmarks.md. The peers must be running.

    make bench PEERS="none=http://127.0.0.1:8100 3=http://127.0.0.1:8103"

The first peer is the one with no drafter. With no peers, leadout is compared with its own bypass.
"""

import argparse
import sys
from collections.abc import Sequence

from benchmarks.limits import print_limits
from benchmarks.serving import ServerProcess, make_prompt, send_requests, serving
from benchmarks.turns import Comparison, print_row, take_prompts, warm_up
from leadout.tools.bench.measurements import decode_rate, inverse_latency, throughput
from leadout.tools.bench.options import parse_peer
from leadout.tools.bench.servers import BYPASS, Arm

WORKLOADS = ["code,editing,prose@1", "mix@8"]
AUTO = "auto"
PLAIN_TOKENS = 12
MIN_TURNS = 3  # for a cell whose turns are long
# A peer that is this far behind the best after its first turns gets no more.
TRIAL_TURNS = 2
CONTENDER_FRACTION = 0.6


class Headline:
    """Measures the table's rows, and prints each."""

    def __init__(self, served: ServerProcess, peers: Sequence[Arm], num_turns: int) -> None:
        self._served = served
        self._auto = Arm(AUTO, served.server)
        self._bypass = Arm(BYPASS, served.server, 0)
        self._peers = peers or [self._bypass]
        self._num_turns = num_turns
        warm_up([self._auto, *self._peers])

    def plain_decoding(self) -> None:
        peer = self._peers[0]
        if peer is self._bypass:
            return
        comparison = Comparison([self._bypass, peer], decode_rate, [self._served])
        for turn in range(self._num_turns):
            comparison.run_turn(take_prompts("mix", 1, turn, PLAIN_TOKENS))
        self._print("plain decoding", comparison, BYPASS, peer.name)

    def workload(self, name: str, streams: int, max_tokens: int | None) -> None:
        """One stream is timed from its first token, and several with their prefill."""
        max_tokens = max_tokens or (48 if streams == 1 else 32)
        rate = decode_rate if streams == 1 else throughput
        comparison = Comparison([self._auto, *self._peers], rate, [self._served])
        contenders = [peer.name for peer in self._peers]
        num_turns = self._num_turns if streams == 1 else max(self._num_turns // 2, MIN_TURNS)
        for turn in range(num_turns):
            if turn == TRIAL_TURNS:
                contenders = _retire_slow_arms(comparison, contenders)
            comparison.run_turn(take_prompts(name, streams, turn, max_tokens))
        self._print(f"{name}@{streams}", comparison, AUTO, max(contenders, key=comparison.rate))
        print(comparison.describe_rates(), file=sys.stderr, flush=True)

        bypassed = send_requests(self._bypass, take_prompts(name, streams, 0, max_tokens))
        if [result.text for result in bypassed] != comparison.texts[AUTO][:streams]:
            sys.exit(f"{name}: bypass gave other text than {AUTO}.")

    def first_token(self, length: int) -> None:
        """A drafter can only delay the first token, so the first peer is the best."""
        peer = self._peers[0]
        body = {"prompt": make_prompt(length, str(self._served.server.model)), "max_tokens": 1}
        comparison = Comparison([self._auto, peer], inverse_latency, [self._served])
        for _ in range(MIN_TURNS):
            comparison.run_turn([body])
        self._print(f"prefill of {length:,} tokens", comparison, AUTO, peer.name, length)

    def _print(
        self, cell: str, comparison: Comparison, ours: str, peer: str, tokens_per_unit: int = 1
    ) -> None:
        rates = [f"{tokens_per_unit * comparison.rate(name):.1f}" for name in (ours, peer)]
        print_row([cell, *rates, peer, comparison.describe_ratio(ours, peer)])


def _retire_slow_arms(comparison: Comparison, names: list[str]) -> list[str]:
    """Retire those that are far behind the best of `names`, and return the rest."""
    slowest_kept = CONTENDER_FRACTION * max(map(comparison.rate, names))
    kept = []
    for name in names:
        if comparison.rate(name) >= slowest_kept:
            kept.append(name)
        else:
            comparison.retire(name)
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other options go to `leadout serve`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--workload", action="append", help=f"by default {' and '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=6, help="turns of one stream; others get half")
    parser.add_argument("--max-tokens", type=int, help="by default 48, and 32 for several streams")
    parser.add_argument("--prompt-lengths", type=int, nargs="*", default=[1000], help="for the first token")
    options, serve_arguments = parser.parse_known_args()
    if options.repeats < MIN_TURNS:
        parser.error(f"--repeats must be at least {MIN_TURNS}")
    peers = [Arm(server.name, server) for server in (parse_peer(spec, None) for spec in options.peer)]

    print_limits()
    with serving(*serve_arguments) as served:
        headline = Headline(served, peers, options.repeats)
        print_row(["tokens a second", "leadout", "the best peer", "which is", "ratio"], heading=True)
        headline.plain_decoding()
        for spec in options.workload or WORKLOADS:
            names, _, streams = spec.partition("@")
            for name in names.split(","):
                headline.workload(name, int(streams or 1), options.max_tokens)
        for length in options.prompt_lengths:
            headline.first_token(length)
        print(f"\nleadout's processes hold {served.memory() / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
