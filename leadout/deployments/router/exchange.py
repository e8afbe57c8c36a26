"""One HTTP request in flight. Each of its choices runs as a request of its own, beside the others."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import cast

from leadout.api.account import Account
from leadout.api.backend import Admitted, FailedOver, Outputs
from leadout.deployments.router.dispatch import Dispatcher
from leadout.engine.reply import Reply, ReplyDelta
from leadout.engine.request import FinishReason


@dataclass
class Gain:
    """What one choice has gained since the reader last looked."""

    pieces: list[ReplyDelta] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Exchange:
    def __init__(self, dispatcher: Dispatcher, account: Account, block_size: int | None) -> None:
        self._dispatcher, self._account, self._block_size = dispatcher, account, block_size
        self._tasks: list[asyncio.Task[None]] = []
        self._admitted, self._unread = False, dict[int, Gain]()
        self._changed, self._error = asyncio.Event(), cast(Exception | None, None)

    async def begin(self, replies: Sequence[Reply], at_once: int) -> None:
        """Returns once a target has the first, so that a refusal can still be the response's status.

        The others cannot be refused, or a large request would never get through. So they take turns.
        """
        turns = asyncio.Semaphore(at_once)
        for index, reply in enumerate(replies):
            self._tasks.append(asyncio.create_task(self._follow(index, reply, turns)))
            await self._until(lambda: self._admitted)

    async def gains(self) -> AsyncIterator[dict[int, Gain]]:
        """By the index of the choice, until all have finished or one has failed."""
        unfinished = len(self._tasks)
        while unfinished:
            await self._until(lambda: bool(self._unread))
            unread, self._unread = self._unread, {}
            unfinished -= sum(each.finish_reason is not None for each in unread.values())
            yield unread

    def close(self) -> None:
        """Takes back what is still running, which frees its pages."""
        for task in self._tasks:
            task.cancel()

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    async def _follow(self, index: int, reply: Reply, turns: asyncio.Semaphore) -> None:
        request = replace(reply.request, id=f"{self._account.id}-{index}")
        try:
            async with (
                turns,
                aclosing(self._dispatcher.generate(request, self._block_size, not index)) as relayed,
            ):
                reply.note(cast(Admitted, await anext(relayed)).decision)
                account = self._account.open(reply)
                self._admitted = True
                while not reply.finish_reason:
                    self._changed.set()
                    if isinstance(news := await anext(relayed), FailedOver):
                        self._account.note_failover()
                    if not isinstance(news, Outputs):
                        continue
                    gain = self._unread.setdefault(index, Gain())
                    for step in news.outputs:
                        if not reply.finish_reason:
                            gain.pieces.append(reply.add(step))
                            account.note(step)
                    gain.finish_reason = reply.finish_reason
        except Exception as error:
            self._error = error
        self._changed.set()
