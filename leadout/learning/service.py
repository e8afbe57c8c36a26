"""The Trainer's work, without Ray: one thread that learns, and calls through which it is fed and steered."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from leadout.config.settings import LearningControl
from leadout.engine.resolved_config import ResolvedConfig
from leadout.kernels.backends import default_device
from leadout.learning.collector import ServedReply
from leadout.learning.example_store import NoExamplesError
from leadout.learning.gate import Gate
from leadout.learning.journal import Journal
from leadout.learning.learner import MIN_PROMPTS, Learner
from leadout.learning.lineage import Lineage, describe_error
from leadout.machine import usable_cores
from leadout.policy.payoff import ServiceCounts
from leadout.training.memory import free_memory

_IDLE_PAUSE_S = 1.0
_FAULT_PAUSE_S = 30.0
_LOWEST_PRIORITY = 19
_CUDA_CONTEXT_BYTES = 1 << 30


class LearningService:
    """Learns whenever it may, and turns every failure into a fault in the journal. Any thread may call it."""

    def __init__(
        self, resolved: ResolvedConfig, has_own_device: bool, clock: Callable[[], float] = time.time
    ) -> None:
        self._resolved = resolved
        self._has_own_device = has_own_device
        self._clock = clock
        self._journal = Journal(clock)
        self._gate = Gate()
        self._lineage: Lineage | None = None
        self._learner: Learner | None = None
        self._control: LearningControl | None = None  # until the operator's wishes are known
        self._must_yield = False
        self._step_seconds: Sequence[float] = ()

    def start(self) -> None:
        """Start the thread that learns."""
        threading.Thread(target=self._run, name="learner", daemon=True).start()

    def close(self) -> None:
        """Stop working, and give the folder up, because this process is about to end."""
        self._control = None
        self._update_gate()
        if self._lineage:
            self._lineage.close()

    def set_control(self, control: LearningControl) -> None:
        self._control = control
        self._update_gate()

    def set_targets_busy(self, are_busy: bool) -> None:
        """Say whether any Target on this node has a request. A Trainer with its own GPU need not care."""
        self._must_yield = are_busy and not self._has_own_device
        self._update_gate()

    def add_reply(self, reply: ServedReply) -> None:
        """Store a reply that a Target has served. This waits for the disk."""
        if self._lineage and self._control and self._control.is_active:
            self._lineage.add_example(reply)

    def note_service(self, version: int, counts: ServiceCounts, step_seconds: Sequence[float]) -> None:
        """Take a Target's report on a version, with its time for a step at each block size."""
        self._journal.note_service(version, counts)
        self._step_seconds = step_seconds

    def maintain(self) -> None:
        """Take the folder if need be, and keep it in order. This goes on while the thread has to wait."""
        if self._control is None:  # without the pin, a pinned version might be deleted
            return
        try:
            if self._lineage and not self._lineage.is_intact:
                self._lineage.close()
                self._lineage = None
            lineage = self._lineage or Lineage(self._resolved, self._journal, self._clock)
            lineage.pin = self._control.pin
            self._lineage = lineage
            lineage.maintain()
        except Exception as error:
            self._journal.note_fault("folder", describe_error(error))
        else:
            self._journal.clear_fault("folder")

    def report(self) -> dict[str, Any]:
        """The Trainer's fields of /status."""
        lineage = self._lineage
        learner = self._learner
        return {
            "state": self._describe_state(),
            "folder": str(lineage.versions.folder) if lineage else None,
            "versions": lineage.version_numbers if lineage else [],
            "examples": len(lineage.examples) if lineage else 0,
            "last_candidate": learner.last_verdict if learner else None,
            **self._journal.report(),
        }

    def work(self) -> float:
        """Do one piece of work, once the gate is open. Returns the seconds to pause before the next."""
        self._gate.wait()
        lineage = self._lineage
        if lineage is None:
            return _IDLE_PAUSE_S
        try:
            if self._learner is None or self._learner.lineage is not lineage:
                self._learner = Learner(self._resolved, lineage, self._prepare_device(), self._gate.wait)
            self._learner.step_seconds = self._step_seconds
            with self._gate:
                has_worked = self._learner.work()
        except NoExamplesError:
            return _IDLE_PAUSE_S
        except Exception as error:
            self._journal.note_fault("training", describe_error(error))
        else:
            return 0.0 if has_worked else _IDLE_PAUSE_S

        if self._learner:
            self._learner.unload()
        free_memory()
        return _FAULT_PAUSE_S

    def _run(self) -> None:
        # On Linux this holds for the calling thread, and for the threads that torch then starts from it.
        os.nice(_LOWEST_PRIORITY)
        torch.set_num_threads(usable_cores())
        while True:
            time.sleep(self.work())

    def _prepare_device(self) -> torch.device:
        """Find the device. On a Target's GPU, keep to the memory that the Target leaves."""
        device = default_device()
        if device.type == "cuda" and not self._has_own_device:
            self._gate.shares_gpu = True
            context_share = _CUDA_CONTEXT_BYTES / torch.cuda.get_device_properties(device).total_memory
            share = 1 - self._resolved.settings.gpu_memory_utilization - context_share
            torch.cuda.set_per_process_memory_fraction(max(share, 0.0))
        return device

    def _update_gate(self) -> None:
        self._gate.set_open(self._control is not None and self._control.is_active and not self._must_yield)

    def _describe_state(self) -> str:
        if self._control is None or self._lineage is None:
            return "starting"
        if self._control.pin is not None:
            return f"pinned to version {self._control.pin}"
        if self._control.paused:
            return "paused"
        num_missing = MIN_PROMPTS - len(self._lineage.examples.by_prompt())
        if num_missing > 0 and self._lineage.examples.is_full:
            return f"stopped, as max_examples_gb holds fewer than {MIN_PROMPTS} prompts"
        if num_missing > 0:
            return f"waiting for {num_missing} more different prompts"
        if self._must_yield:
            return "waiting for the targets to be idle"
        if self._learner is None or self._learner.activity == "waiting":
            return "waiting for new prompts"
        return self._learner.activity
