"""Serves a drafter that works ahead. It reads every Target's messages between passes, and waits for none."""

import select
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import cast

from leadout.deployments.channel import Channel
from leadout.deployments.drafter.socket_server import SocketServer
from leadout.deployments.wire import Release
from leadout.engine.spec.ahead.drafter import AheadDrafter
from leadout.engine.spec.ahead.messages import Blocks, DraftRound
from leadout.engine.worker.weight_update import WeightUpdate


class AheadServer(SocketServer):
    """Takes `DraftRound`s and `Release`s, and sends `Blocks`."""

    def __init__(self, drafter: AheadDrafter, host: str) -> None:
        """Listen on a free port of `host`, and start serving."""
        self._drafter = drafter
        self._channels: dict[int, Channel] = {}  # by file descriptor
        super().__init__(host, drafter.costs, drafter.pool)

    @property
    def targets(self) -> int:
        return len(self._channels)

    @property
    def requests(self) -> int:
        return self._drafter.num_requests

    @property
    def pages_used(self) -> int:
        return self._drafter.pages_used

    def _serve(self) -> None:
        while True:
            for descriptor in self._ready(timeout_ms=0 if self._drafter.has_work else None):
                if descriptor in self._channels:
                    self._receive(self._channels[descriptor])
                elif descriptor == self._wake_up_reader.fileno():
                    self._run_next_command()
            with self._watchdog.watching(self._drafter.longest_step):
                answers = self._drafter.step()
            for answer in answers:
                _send(cast(Channel, answer.target), answer.blocks)

    def _add_target(self, connection: Connection) -> None:
        channel = Channel(connection)
        self._channels[channel.fileno()] = channel

    def _update_weights(self, update: WeightUpdate | None) -> None:
        for channel in list(self._channels.values()):
            self._disconnect(channel)
        if update:
            for _ in self._drafter.update_weights(update):
                pass

    def _disconnect(self, channel: Channel) -> None:
        self._drafter.remove_target(channel)
        del self._channels[channel.fileno()]
        channel.close()

    def _ready(self, timeout_ms: int | None) -> list[int]:
        """Wait for a command, a message, or room for one that is queued. Returns the descriptors."""
        poller = select.poll()
        poller.register(self._wake_up_reader, select.POLLIN)
        for channel in self._channels.values():
            poller.register(
                channel, select.POLLIN | select.POLLOUT if channel.is_backed_up else select.POLLIN
            )
        return [descriptor for descriptor, _ in poller.poll(timeout_ms)]

    def _receive(self, channel: Channel) -> None:
        """Pass a Target's messages on to the drafter, or forget the Target if it has gone."""
        try:
            messages: list[DraftRound | Release] = channel.receive()
        except (OSError, EOFError):
            self._disconnect(channel)
            return
        for message in messages:
            if isinstance(message, Release):
                self._drafter.release(channel, message.request_id)
            else:
                self._drafter.add(channel, message)


def _send(channel: Channel, blocks: Blocks) -> None:
    """Send an answer. A Target that is not reading gets only the last of each round."""
    if blocks.is_final or not channel.is_backed_up:
        with suppress(OSError):  # the next read finds that the Target has gone
            channel.send(blocks)
