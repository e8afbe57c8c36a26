"""A Target's view of a Drafter replica. A late or dead one costs a step its guesses, and nothing else."""

import logging
import time
from collections.abc import Sequence

from leadout.deployments.wire import Address, Propose, Release, dial
from leadout.engine.spec.interface import Ask, Draft
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

_GRACE_S, _SLOWDOWN_ALLOWED = 1.0, 4.0
_REST_S = 10.0  # after a late answer, so that a drafter that is often late costs little under any policy


class _Line:
    """One connection, and how much of each request has been sent over it."""

    def __init__(self, address: Address) -> None:
        self.address, self.broken = address, False
        self._connection = dial(address)
        self.costs: CostCurve = self._connection.recv()
        self._sent: dict[str, int] = {}
        self._overdue, self._resting_until = False, 0.0

    def propose(self, asks: Sequence[Ask]) -> list[Draft] | None:
        if self._overdue and (time.monotonic() < self._resting_until or self._receive(0) is None):
            return None
        news = [ask._replace(tokens=ask.tokens[self._sent.get(ask.request_id, 0) :]) for ask in asks]
        self._connection.send(Propose.of(news))
        self._sent.update((ask.request_id, len(ask.tokens)) for ask in asks)
        tokens = sum(len(new.tokens) for new in news)
        attended = sum(len(new.tokens) * len(ask.tokens) for new, ask in zip(news, asks, strict=True))
        self._resting_until = time.monotonic() + _REST_S
        guessing = sum(
            self.costs.guessing(at, len(asks)) for at in range(max(ask.block_size for ask in asks))
        )
        return self._receive(_GRACE_S + _SLOWDOWN_ALLOWED * (self.costs.seconds(tokens, attended) + guessing))

    def release(self, request_id: str) -> None:
        if self._sent.pop(request_id, None) is not None:
            self._connection.send(Release(request_id))

    def _receive(self, timeout: float) -> list[Draft] | None:
        self._overdue = not self._connection.poll(timeout)
        if self._overdue:
            return None
        drafts, self.costs = self._connection.recv()
        return drafts


class RemoteDrafter:
    """The engine's thread drafts through it, while another thread may `connect` it elsewhere."""

    def __init__(self) -> None:
        self._line: _Line | None = None
        self.costs = CostCurve.free()  # until one is met, so that the demand that starts one can arise

    @property
    def address(self) -> Address | None:
        line = self._line
        return line.address if line and not line.broken else None

    def connect(self, address: Address | None) -> None:
        """The old line closes once the engine lets go of it, and its drafter then frees our requests."""
        line = _Line(address) if address else None
        if line:
            self.costs = line.costs
        elif (old := self._line) and not old.broken:
            self._lose(old)
        self._line = line

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        drafts = None
        if (line := self._line) and not line.broken:
            try:
                drafts, self.costs = line.propose(asks), line.costs
            except (OSError, EOFError):
                self._lose(line)
        return drafts or [Draft()] * len(asks)

    def release(self, request_id: str) -> None:
        if (line := self._line) and not line.broken:
            try:
                line.release(request_id)
            except OSError:
                self._lose(line)

    def _lose(self, line: _Line) -> None:
        line.broken = True
        logger.warning("Lost the drafter. Decoding goes on without it until one is back.")
