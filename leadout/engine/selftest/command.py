"""`leadout selftest`: runs the chosen items, prints a line for each, and ends with the report."""

import math
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from leadout.errors import LeadoutError
from leadout.machine import cache_home

if TYPE_CHECKING:
    from leadout.engine.selftest.item import Item, Outcome
    from leadout.engine.selftest.results import Results

Part = Literal["start", "kernels", "model", "sweep", "sanitizer", "nccl", "compile"]
PARTS: tuple[Part, ...] = get_args(Part)

_PART_LIMIT_S = 540  # on a GPU, so that a command that is cut off at 10 minutes can run any one part
_STATUS_WORDS = {"ok": "ok", "skipped": "skip"}


def run(only: str = "", parts: Sequence[str] = (), output: Path | None = None) -> int:
    """Run the items of `parts`, or of all parts, whose names contain `only`. Returns the exit status."""
    for part in parts:
        if part not in PARTS:
            raise LeadoutError(f"--part must be one of {', '.join(PARTS)}, not {part!r}.")
    if find_spec("triton") is None:
        print("FAIL  triton is not installed. It is made only for Linux.")
        return 1
    # These take seconds to import.
    from leadout.engine.selftest.machine import Machine, why_cuda_fails
    from leadout.engine.selftest.plan import select_items
    from leadout.engine.selftest.results import Results

    machine = Machine.current()
    print(machine, flush=True)
    cause = None if machine.gpu else why_cuda_fails()
    if cause:
        print(cause, flush=True)
    items = select_items(machine.gpu is not None, only, parts)
    if not items:
        print(f"FAIL  no check that this machine can run has {only!r} in its name.")
        return 1
    results = Results(output or cache_home() / "leadout" / "selftest", machine)
    on_gpu = items[0].name.startswith("gpu ")
    outcomes = _run_parts(items, results, _PART_LIMIT_S if on_gpu else math.inf)
    _print_report(results, on_gpu)

    num_passed = sum(1 for outcome in outcomes if outcome.status == "ok")
    num_failed = sum(1 for outcome in outcomes if outcome.is_failure)
    num_skipped = len(outcomes) - num_passed - num_failed
    summary = f"{num_passed} passed, {num_failed} failed"
    summary += f", {num_skipped} skipped." if num_skipped else "."
    if not on_gpu:
        summary += " None ran on a GPU."
    print(summary)
    return 1 if num_failed else 0


def _run_parts(items: Sequence["Item"], results: "Results", part_limit_s: float) -> list["Outcome"]:
    """Run the items part by part. Each is printed and saved as it ends."""
    from leadout.engine.selftest.processes import run_items

    outcomes = []
    name_width = max(len(item.name) for item in items)
    for _, part_items in groupby(items, key=lambda item: item.part):
        with closing(run_items(list(part_items), part_limit_s)) as all_ended:
            for ended in all_ended:
                results.add(ended)
                outcome = ended.outcome
                print(outcome.traceback, end="", file=sys.stderr, flush=True)
                status = _STATUS_WORDS.get(outcome.status, "FAIL")
                name = ended.item.name.ljust(name_width)
                print(f"{status:<6}{name} {ended.seconds:4.0f} s  {outcome.finding}", flush=True)
                outcomes.append(outcome)
    return outcomes


def _print_report(results: "Results", on_gpu: bool) -> None:
    """Print the tables, and save the files, from this run's results and from those that it adds to."""
    from leadout.engine.selftest.report import Report

    report = Report(results, "gpu" if on_gpu else "interpreter")
    tables = report.text()
    if tables and not on_gpu:
        print("\nThese times are those of tiny models in Triton's interpreter, and say nothing of a GPU.")
    print(tables)

    print(f"Results: {results.path}")
    prefix = "" if on_gpu else "interpreter_"  # so that they never replace a GPU's
    tiles_path = results.folder / f"{prefix}tiles.json"
    if report.save_tiles(tiles_path):
        print(f"Tiles: leadout serve MODEL --tile-config {shlex.quote(str(tiles_path))}")
    profile_path = results.folder / f"{prefix}cost_profile.json"
    if report.save_cost_profile(profile_path):
        print(f"Cost profile: leadout simulate CONFIG --profile {shlex.quote(str(profile_path))}")
