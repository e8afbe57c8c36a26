"""Runs each item in a process of its own, with a time limit, so that a crash or a hang loses nothing else."""

import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

from leadout.engine.selftest.item import CannotRunError, Finding, Item, Outcome
from leadout.machine import usable_threads

# The fork server imports these once. None may start CUDA, which does not survive a fork, or import Triton,
# which settles on interpreting or compiling as it is imported.
PRELOADED_MODULES = [__name__, "leadout.engine.engine", "transformers.models.auto.configuration_auto"]
_MAX_PROCESSES = 8
_MAX_ERROR_LENGTH = 300
_STACK_DUMP_AT = 0.98  # of the time limit


class Ended(NamedTuple):
    """An item that has run."""

    item: Item
    outcome: Outcome
    seconds: float


class _Running:
    """An item's process, as the command sees it."""

    def __init__(self, item: Item, limit_s: float, num_threads: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        self.item = item
        self._limit_s = limit_s
        self._receiver, sender = context.Pipe(duplex=False)
        # Pickled here, because unpickling it imports Triton, whose mode the process must choose first.
        arguments = (pickle.dumps(item.run), item.interprets, limit_s, num_threads, sender)
        self._process = context.Process(target=_main, args=arguments)
        self._process.start()
        sender.close()
        self._started_at = time.monotonic()
        self.deadline = self._started_at + limit_s

    @property
    def waitables(self) -> list[Connection | int]:
        """What becomes ready when the process reports or dies."""
        return [self._receiver, self._process.sentinel]

    def poll(self) -> Ended | None:
        """If the item has reported, died or run out of time, end its processes and say which."""
        is_ready = bool(wait(self.waitables, timeout=0))
        if not is_ready and time.monotonic() < self.deadline:
            return None
        outcome = None
        if self._receiver.poll():
            with suppress(EOFError):
                outcome = self._receiver.recv()
        if is_ready and outcome is None:
            self._process.join(timeout=5)  # for its own exit code, and not that of the kill
        self.kill()
        if outcome is None and is_ready:
            outcome = Outcome("crashed", _describe_exit(self._process.exitcode))
        elif outcome is None:
            outcome = Outcome("timed out", f"it was stopped after {self._limit_s:.0f} s")
        return Ended(self.item, outcome, time.monotonic() - self._started_at)

    def kill(self) -> None:
        """End the process and any that it started, and wait until it has given its GPU memory back."""
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has not made its group yet
        self._process.join(timeout=30)
        self._receiver.close()


def run_items(items: Sequence[Item], limit_s: float) -> Generator[Ended, None, None]:
    """Run the items in order, side by side where they allow it, and yield each as it ends.

    Together they get `limit_s`, however much their own limits add up to.
    """
    # Should a preloaded module ask whether there is a GPU, this lets torch answer without starting CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    deadline = time.monotonic() + limit_s
    all_threads = usable_threads()
    max_processes = min(all_threads, _MAX_PROCESSES)
    waiting = deque(items)
    running: list[_Running] = []
    try:
        while waiting or running:
            if waiting and _may_start(waiting[0], running, max_processes):
                item = waiting.popleft()
                left_s = deadline - time.monotonic()
                if left_s <= 0:
                    yield Ended(item, Outcome("timed out", "its part had used up its time"), 0.0)
                    continue
                num_threads = all_threads if item.runs_alone else all_threads // max_processes
                running.append(_Running(item, min(item.limit_s, left_s), num_threads))
                continue
            waitables = [waitable for process in running for waitable in process.waitables]
            wait(waitables, timeout=min(process.deadline for process in running) - time.monotonic())
            for process in list(running):
                ended = process.poll()
                if ended:
                    running.remove(process)
                    yield ended
    finally:
        for process in running:
            process.kill()


def outcome_of(run: Callable[[], Finding | str]) -> Outcome:
    """Run an item in this process, and turn its finding or its error into an outcome."""
    try:
        finding = run()
    except CannotRunError as reason:
        return Outcome("skipped", str(reason))
    except Exception as error:
        one_line = " ".join(f"{type(error).__name__}: {error}".split())
        return Outcome("failed", one_line[:_MAX_ERROR_LENGTH], traceback=traceback.format_exc())
    if isinstance(finding, str):
        return Outcome("ok", finding)
    return Outcome("ok" if finding.passed else "failed", finding.text, finding.figures)


def _may_start(item: Item, running: Sequence[_Running], max_processes: int) -> bool:
    if not running:
        return True
    if item.runs_alone or any(process.item.runs_alone for process in running):
        return False
    return len(running) < max_processes


def _describe_exit(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"its process was ended by {signal.Signals(-exit_code).name}"
    return f"its process exited with status {exit_code}"


def _main(pickled_run: bytes, interprets: bool, limit_s: float, num_threads: int, sender: Connection) -> None:
    """Run one item in this new process, and send its outcome."""
    os.setsid()  # so that one signal ends whatever it starts
    threading.Thread(target=_exit_with_command, daemon=True).start()
    os.environ["TRITON_INTERPRET"] = "1" if interprets else "0"
    faulthandler.enable()
    faulthandler.dump_traceback_later(_STACK_DUMP_AT * limit_s)  # shows where it hangs
    logging.disable(logging.WARNING)  # that the weights are dummies, for one
    torch.set_num_threads(1 if interprets else num_threads)
    gc.freeze()  # or each collection would go through all of torch and transformers

    outcome = outcome_of(lambda: pickle.loads(pickled_run)())
    sys.stdout.flush()
    sender.send(outcome)


def _exit_with_command() -> None:
    """Wait for the command to die, and then end this item, which would otherwise keep the GPU."""
    command = multiprocessing.parent_process()
    assert command is not None
    command.join()
    os.killpg(0, signal.SIGKILL)
