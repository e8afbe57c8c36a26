"""A Target's side of learning: it sends the Trainer a sample of its replies, and says when it is busy."""

import asyncio
import threading
from collections.abc import Callable

import numpy as np

from leadout.deployments.link import Address, Link
from leadout.deployments.timeouts import Timeouts
from leadout.deployments.trainer_messages import (
    Activity,
    HiddenStates,
    ReplyEnd,
    ReplyTaken,
    ServiceReport,
    TrainerMessage,
    WantsReplies,
)
from leadout.learning.collector import ReplyCollector, ServedReply

# Replies that are being collected or sent. Any request that starts meanwhile is not learnt from.
_MAX_REPLIES = 4
_PART_BYTES = 1 << 20


class _TrainerLink(Link):
    """A Target's end of its link to the Trainer."""

    def __init__(self, address: Address, timeouts: Timeouts) -> None:
        super().__init__(address.key, timeouts, is_client=True)
        self.address = address
        self.wants_replies = False
        self.is_ready = asyncio.Event()  # for the next reply
        self.connect(address.host, address.port)

    def message_received(self, message: TrainerMessage) -> None:
        match message:
            case WantsReplies(is_wanted):
                self.wants_replies = is_wanted
            case ReplyTaken():
                self.is_ready.set()

    def closed(self) -> None:
        self.wants_replies = False
        self.is_ready.set()


class TrainerFeed:
    """Feeds whichever Trainer it is told of. With none, or a slow one, it collects nothing, at no cost."""

    def __init__(self, node: str, timeouts: Timeouts) -> None:
        loop = asyncio.get_running_loop()
        self._node = node
        self._timeouts = timeouts
        self._link: _TrainerLink | None = None
        self._is_busy = False
        self._slots = threading.Semaphore(_MAX_REPLIES)
        self._replies: asyncio.Queue[ServedReply | None] = asyncio.Queue()
        deliver: Callable[[ServedReply | None], object] = self._replies.put_nowait
        self.collector = ReplyCollector(
            self._take_slot, lambda reply: loop.call_soon_threadsafe(deliver, reply)
        )

    def connect(self, address: Address) -> None:
        """Make sure of a link to the Trainer at `address`."""
        if self._link and self._link.address == address and not self._link.is_closed:
            return
        if self._link:
            self._link.close()
        self._link = _TrainerLink(address, self._timeouts)
        self.set_busy(self._is_busy)

    def set_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        if self._link:
            self._link.send(Activity(self._node, is_busy))
            self._link.flush()  # before the step that this is about takes the GIL

    def report(self, report: ServiceReport) -> None:
        if self._link:
            self._link.send(report)

    async def send_replies(self) -> None:
        """Send each collected reply in turn, for ever."""
        while True:
            reply = await self._replies.get()
            if reply and self._link and self._link.wants_replies:
                await _send(self._link, reply)
            self._slots.release()

    def _take_slot(self) -> bool:
        link = self._link
        return link is not None and link.wants_replies and self._slots.acquire(blocking=False)


async def _send(link: _TrainerLink, reply: ServedReply) -> None:
    """Send a reply in parts, and wait until the Trainer has taken it or has gone."""
    link.is_ready.clear()
    part: list[np.ndarray] = []
    part_bytes = 0
    for piece in reply.hidden_states:
        part.append(piece)
        part_bytes += piece.nbytes
        if part_bytes >= _PART_BYTES:
            link.send(HiddenStates(part))
            part = []
            part_bytes = 0
            await asyncio.sleep(0)
    link.send(HiddenStates(part))
    link.send(ReplyEnd(reply._replace(hidden_states=[])))
    await link.is_ready.wait()
