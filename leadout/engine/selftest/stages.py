"""Runs the self-test's stages, and prints a line for each check.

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

Check = Callable[[], str]  # raises if it fails, and otherwise returns what it found
_MAX_WORKERS = 8
_MAX_ERROR_LENGTH = 300


def run(only: str = "") -> int:
    """Run the checks whose names contain `only`, and return the exit status."""
    if find_spec("triton") is None:
        print("FAIL  triton is not installed. It is made only for Linux.")
        return 1
    from leadout.engine.selftest import checks

    has_gpu = torch.cuda.is_available()
    num_workers = min(usable_cores(), _MAX_WORKERS)
    print(checks.describe_machine(), flush=True)
    results = _run_stage(checks.interpreter_checks(), only, num_workers, interpret=True)
    results += _run_stage(checks.compile_checks(), only, num_workers, interpret=False)
    if has_gpu:
        results += _run_stage(checks.gpu_checks(), only, num_workers=1, interpret=False)
    if not results:
        print(f"FAIL  no check that this machine can run has {only!r} in its name.")
        return 1

    summary = f"{results.count(True)} passed, {results.count(False)} failed."
    if not has_gpu:
        summary += " None ran on a GPU."
    print(summary)
    return 0 if all(results) else 1


def _run_stage(checks: Mapping[str, Check], only: str, num_workers: int, interpret: bool) -> list[bool]:
    """Run the checks whose names contain `only` in fresh processes, and return whether each passed."""
    results = []
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(num_workers, spawn, initializer=partial(_set_up_worker, interpret))
    try:
        futures = {name: pool.submit(_run_check, check) for name, check in checks.items() if only in name}
        for name, future in futures.items():
            try:
                passed, finding = future.result()
            except Exception as crash:  # of the worker process, since `_run_check` catches the rest
                passed = False
                finding = repr(crash)
            status = "ok" if passed else "FAIL"
            print(f"{status:<6}{name:<29}{finding}", flush=True)
            results.append(passed)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _set_up_worker(interpret: bool) -> None:
    """Choose Triton's mode in a new worker process, before it imports Triton."""
    os.environ["TRITON_INTERPRET"] = "1" if interpret else "0"
    if interpret:
        torch.set_num_threads(1)


def _run_check(check: Check) -> tuple[bool, str]:
    """Run one check, and return whether it passed, with its finding or its error on one line."""
    gc.collect()  # the last check's models may still be on the GPU
    try:
        return True, check()
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        one_line = " ".join(f"{type(error).__name__}: {error}".split())
        return False, one_line[:_MAX_ERROR_LENGTH]
