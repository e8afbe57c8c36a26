"""Times several servers by turns on the same requests, and compares them with 95% intervals."""

import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack

from benchmarks.serving import ServerProcess, send_requests
from leadout.prompt_file import Body
from leadout.tools.bench.intervals import ERROR_RATE, Totals, estimate_ratio
from leadout.tools.bench.measurements import Rate
from leadout.tools.bench.servers import Arm
from leadout.tools.bench.workloads import built_in

_THAW_S = 0.3  # for the timers that fell due while a server was frozen


class Comparison:
    """The turns of one cell. In each, every arm is sent the same requests, all at once."""

    def __init__(self, arms: Sequence[Arm], rate: Rate, processes: Collection[ServerProcess]) -> None:
        """`processes` are frozen while another server has its turn, so that it does not bear their load."""
        self._arms = list(arms)
        self._rate = rate
        self._processes = processes
        self._totals: dict[str, list[Totals]] = {arm.name: [] for arm in arms}
        self.texts: dict[str, list[str]] = {arm.name: [] for arm in arms}

    def run_turn(self, bodies: Sequence[Body]) -> None:
        for arm in self._arms:
            with ExitStack() as stack:
                for process in self._processes:
                    if process.server is not arm.server:
                        stack.enter_context(process.mostly_frozen())
                results = send_requests(arm, bodies)
            self._totals[arm.name].append(self._rate(results))
            self.texts[arm.name] += [result.text for result in results]
            time.sleep(_THAW_S)
        self._arms.reverse()  # so that a machine that drifts favours no arm

    def retire(self, name: str) -> None:
        """Give an arm no more turns."""
        self._arms = [arm for arm in self._arms if arm.name != name]

    def rate(self, name: str) -> float:
        """An arm's rate over all its turns."""
        totals = self._totals[name]
        return sum(turn.amount for turn in totals) / sum(turn.seconds for turn in totals)

    def describe_ratio(self, name: str, baseline: str) -> str:
        """Say how many times the baseline's rate an arm's is."""
        estimate = estimate_ratio(list(zip(self._totals[name], self._totals[baseline], strict=True)))
        assert estimate is not None
        interval = estimate.interval(ERROR_RATE)
        assert interval is not None
        return f"{estimate.value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"

    def describe_rates(self) -> str:
        """List every arm's rate, with the number of turns that it had."""
        return ", ".join(
            f"{name}: {self.rate(name):.1f} in {len(turns)}" for name, turns in self._totals.items()
        )


def take_prompts(workload: str, streams: int, turn: int, max_tokens: int) -> list[Body]:
    """The requests of one turn, from the built-in prompts."""
    return [body | {"max_tokens": max_tokens} for body in built_in(workload).take(streams, turn)]


def warm_up(arms: Sequence[Arm]) -> None:
    """Send each arm a request that is in no workload."""
    for arm in arms:
        send_requests(arm, [{"prompt": "Count from one to twenty: one,", "max_tokens": 16}])


def print_row(cells: Sequence[str], heading: bool = False) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)
    if heading:
        print(f"{'|---' * len(cells)}|")
