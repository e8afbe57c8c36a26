"""Holds the Trainer's work back, between any two of its tensor operations, while it has to give way."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_MAX_QUEUED_S = 0.002  # the most work that may wait on a shared GPU, by the host's time to launch it


class Gate(TorchDispatchMode):
    """A context in which every tensor operation first waits for the gate to be open.

    That covers the backward pass, the optimizer and the evaluation alike, with no check in any of them.
    """

    def __init__(self) -> None:
        """Start closed."""
        super().__init__()
        self.shares_gpu = False
        self._is_open = threading.Event()
        self._synchronized_at = 0.0

    def set_open(self, is_open: bool) -> None:
        """Open or close the gate. Any thread may call this."""
        if is_open:
            self._is_open.set()
        else:
            self._is_open.clear()

    def wait(self) -> None:
        """Return once the gate is open."""
        if not self._is_open.is_set():
            self._is_open.wait()

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # The host would otherwise queue a whole training step, and closing the gate would stop none of it.
        if self.shares_gpu and time.monotonic() - self._synchronized_at > _MAX_QUEUED_S:
            torch.cuda.synchronize()
            self._synchronized_at = time.monotonic()
        self.wait()
        return func(*args, **(kwargs or {}))
