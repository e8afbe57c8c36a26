"""A target and its drafter in one thread, on clocks of their own that no other process disturbs."""

import pickle
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.recorded_pair import Clock, Recording, ahead_drafter
from leadout.engine.spec.ahead.messages import AheadClient, Blocks, DraftRound

_HOP_S = 100e-6  # one way, without the pickling


class SimulatedClock(Clock):
    """Advances with this thread's CPU time while it is running, and jumps when it is slept on."""

    def __init__(self, is_running: bool) -> None:
        self._offset_s = 0.0
        self._is_running = False
        self.set_running(is_running)

    def now(self) -> float:
        return self._offset_s + time.thread_time() if self._is_running else self._offset_s

    def sleep_until(self, moment: float) -> None:
        self._offset_s += max(moment - self.now(), 0.0)

    def set_running(self, is_running: bool) -> None:
        now = self.now()
        self._is_running = is_running
        self._offset_s = now - time.thread_time() if is_running else now


class SimulatedClient(AheadClient):
    """Runs the drafter up to the target's time whenever the target looks for answers."""

    is_connected = True
    is_backed_up = False

    def __init__(self, recording: Recording, target_clock: SimulatedClock) -> None:
        self._target_clock = target_clock
        self._drafter_clock = SimulatedClock(is_running=False)
        self._drafter = ahead_drafter(recording, self._drafter_clock)
        self.costs = self._drafter.costs
        self._num_sent: dict[str, int] = {}
        self._to_drafter: deque[tuple[float, bytes]] = deque()  # each with its time of arrival
        self._to_target: deque[tuple[float, bytes]] = deque()

    def send(self, draft_round: DraftRound) -> None:
        requests = []
        for request in draft_round.requests:
            requests.append(
                request._replace(tokens=request.tokens[self._num_sent.get(request.request_id, 0) :])
            )
            self._num_sent[request.request_id] = len(request.tokens)
        self._post(draft_round._replace(requests=requests))

    def release(self, request_id: str) -> None:
        if self._num_sent.pop(request_id, None) is not None:
            self._post(request_id)

    def receive(self, timeout_s: float) -> list[Blocks]:
        gives_up_at = self._target_clock.now() + timeout_s
        with self._as_drafter():
            while self._drafter_clock.now() < self._wakes_at(gives_up_at) and self._step_drafter():
                pass
        self._target_clock.sleep_until(self._wakes_at(gives_up_at))
        return [pickle.loads(message) for message in _arrived(self._to_target, self._target_clock.now())]

    def _post(self, message: DraftRound | str) -> None:
        self._to_drafter.append((self._target_clock.now() + _HOP_S, pickle.dumps(message)))

    def _wakes_at(self, gives_up_at: float) -> float:
        """When the target stops waiting: at the next answer that is on its way, if that comes in time."""
        wakes_at = min(self._to_target[0][0], gives_up_at) if self._to_target else gives_up_at
        return max(wakes_at, self._target_clock.now())

    def _step_drafter(self) -> bool:
        """Do what a Drafter's server does between two passes. Returns False if there is nothing to do."""
        if not self._drafter.has_work:
            if not self._to_drafter:
                return False
            self._drafter_clock.sleep_until(self._to_drafter[0][0])
        for pickled in _arrived(self._to_drafter, self._drafter_clock.now()):
            message = pickle.loads(pickled)
            if isinstance(message, str):
                self._drafter.release(self, message)
            else:
                self._drafter.add(self, message)
        for answer in self._drafter.step():
            self._to_target.append((self._drafter_clock.now() + _HOP_S, pickle.dumps(answer.blocks)))
        return True

    @contextmanager
    def _as_drafter(self) -> Iterator[None]:
        self._target_clock.set_running(False)
        self._drafter_clock.set_running(True)
        yield
        self._drafter_clock.set_running(False)
        self._target_clock.set_running(True)


def _arrived(queue: deque[tuple[float, bytes]], now: float) -> Iterator[bytes]:
    while queue and queue[0][0] <= now + 1e-9:
        yield queue.popleft()[1]
