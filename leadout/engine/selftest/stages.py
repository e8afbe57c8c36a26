"""Lists the checks, runs them, and prints a line for each.

Triton settles on interpreting or compiling as it is imported, so each stage has processes of its own.
"""

import gc
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

import torch

from leadout.machine import usable_cores

Check = Callable[[], str]  # raises if it fails, and otherwise says what it found
_MOST_WORKERS = 8


def run(only: str = "") -> int:
    """Runs the checks whose names hold `only`, and returns the exit status."""
    if find_spec("triton") is None:
        print("FAIL  triton is not installed. It is made only for Linux.")
        return 1
    from leadout.engine.selftest import checks

    has_card, workers = torch.cuda.is_available(), min(usable_cores(), _MOST_WORKERS)
    print(checks.describe_machine(), flush=True)
    passed = []
    for stage, interpret, processes in (
        (checks.in_the_interpreter(), True, workers),
        (checks.in_the_compiler(), False, workers),
        (checks.on_the_card() if has_card else {}, False, 1),
    ):
        passed += _run_stage(
            {name: check for name, check in stage.items() if only in name}, interpret, processes
        )
    if not passed:
        print(f"FAIL  no check that this machine can run has {only!r} in its name.")
        return 1
    print(f"{sum(passed)} passed, {passed.count(False)} failed.", *[] if has_card else ["None ran on a GPU."])
    return 0 if all(passed) else 1


def _run_stage(checks: Mapping[str, Check], interpret: bool, workers: int) -> list[bool]:
    passed = []
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), partial(_prepare, interpret))
    try:
        for name, future in {name: pool.submit(_attempt, check) for name, check in checks.items()}.items():
            ok, finding = (False, repr(crash)) if (crash := future.exception()) else future.result()
            print(f"{'ok' if ok else 'FAIL':<6}{name:<29}{finding}", flush=True)
            passed.append(ok)
    finally:
        pool.shutdown(cancel_futures=True)
    return passed


def _prepare(interpret: bool) -> None:
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    if interpret:
        torch.set_num_threads(1)


def _attempt(check: Check) -> tuple[bool, str]:
    gc.collect()  # the last check's models may still be on the card
    try:
        return True, check()
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        return False, " ".join(f"{type(error).__name__}: {error}".split())[:300]
