"""A Router's links to all the Targets, as they come and go."""

import math
from collections.abc import Callable

from leadout.deployments.router.target_link import TargetLink
from leadout.deployments.router.transport import Transport
from leadout.deployments.timeouts import Timeouts


class TargetPool:
    """Keeps one link to each Target. That of a draining Target lasts for as long as the Target does."""

    def __init__(self, transport: Transport, timeouts: Timeouts, clock: Callable[[], float]) -> None:
        self._transport = transport
        self._timeouts = timeouts
        self._clock = clock
        self._links: dict[str, TargetLink] = {}
        self.num_targets = 1  # while none is running, as many as there last were

    def refresh(self) -> list[TargetLink]:
        """Connect to each running Target that has no link, and return the links that take new requests."""
        running = self._transport.running_targets()
        now = self._clock()
        if running:
            self.num_targets = len(running)
        for name, link in list(self._links.items()):
            # A closed link is kept for a moment, so that a dead Target is not dialled for every request.
            if link.is_closed and now - link.created_at >= self._timeouts.retry_pause_s:
                del self._links[name]
        for name, address in running.items():
            if name not in self._links:
                self._links[name] = TargetLink(name, address.key, self._timeouts, now)
                self._transport.connect(self._links[name], address)
        return [link for link in self._links.values() if link.name in running and not link.is_closed]

    def seconds_since_heartbeat(self) -> float:
        """How long ago a working Target was last heard from. It is infinite if there is none."""
        return min((link.silent_s for link in self.refresh() if link.is_working), default=math.inf)

    def close(self) -> None:
        """Close every link, which makes the Targets abort all of this Router's requests."""
        for link in self._links.values():
            link.close()
