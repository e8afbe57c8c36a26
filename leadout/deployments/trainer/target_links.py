"""The Trainer's side of its links to the Targets. It needs no Ray."""

import asyncio

import numpy as np

from leadout.config.settings import LearningControl
from leadout.deployments.link import Link
from leadout.deployments.timeouts import Timeouts
from leadout.deployments.trainer_messages import (
    Activity,
    HiddenStates,
    ReplyEnd,
    ReplyTaken,
    ServiceReport,
    TargetMessage,
    WantsReplies,
)
from leadout.learning.collector import ServedReply
from leadout.learning.service import LearningService

# Of all Targets together. It bounds what sampling costs them, and what the Trainer writes to its disk.
_MAX_BYTES_PER_S = 4e6


class _TargetLink(Link):
    """The Trainer's end of its link to one Target."""

    def __init__(self, links: "TargetLinks", key: bytes, timeouts: Timeouts) -> None:
        super().__init__(key, timeouts, is_client=False)
        self._links = links
        self._pieces: list[np.ndarray] = []
        self.activity: Activity | None = None

    def authenticated(self) -> None:
        self._links.add(self)

    def message_received(self, message: TargetMessage) -> None:
        match message:
            case Activity():
                self.activity = message
                self._links.note_activity()
            case HiddenStates(pieces):
                self._pieces += pieces
            case ReplyEnd(reply):
                self._links.replies.put_nowait((self, reply._replace(hidden_states=self._pieces)))
                self._pieces = []
            case ServiceReport(version, counts, step_seconds):
                self._links.service.note_service(version, counts, step_seconds)

    def closed(self) -> None:
        self._links.remove(self)


class TargetLinks:
    """Passes what the Targets send on to a `LearningService`, and tells them whether it wants replies."""

    def __init__(self, service: LearningService, node: str, timeouts: Timeouts) -> None:
        self.service = service
        self.replies: asyncio.Queue[tuple[_TargetLink, ServedReply]] = asyncio.Queue()
        self._node = node
        self._timeouts = timeouts
        self._links: set[_TargetLink] = set()
        self._wants_replies = False

    def accept(self, key: bytes) -> Link:
        """Make this end of a new link from a Target."""
        return _TargetLink(self, key, self._timeouts)

    def add(self, link: _TargetLink) -> None:
        self._links.add(link)
        link.send(WantsReplies(self._wants_replies))

    def remove(self, link: _TargetLink) -> None:
        self._links.discard(link)
        self.note_activity()

    def set_control(self, control: LearningControl) -> None:
        self.service.set_control(control)
        if control.is_active != self._wants_replies:
            self._wants_replies = control.is_active
            for link in self._links:
                link.send(WantsReplies(self._wants_replies))

    def note_activity(self) -> None:
        busy_here = Activity(self._node, is_busy=True)
        self.service.set_targets_busy(any(link.activity == busy_here for link in self._links))

    async def store_replies(self) -> None:
        """Store each reply in turn, for ever. Its Target sends no other until then."""
        while True:
            link, reply = await self.replies.get()
            await asyncio.to_thread(self.service.add_reply, reply)
            await asyncio.sleep(sum(piece.nbytes for piece in reply.hidden_states) / _MAX_BYTES_PER_S)
            link.send(ReplyTaken())
