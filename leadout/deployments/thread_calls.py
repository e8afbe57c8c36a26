"""Runs a function on a thread that takes commands from a queue, and lets an event loop await the result."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
Command = Callable[[], object]


async def call_through(enqueue: Callable[[Command], object], work: Callable[[], T]) -> T:
    """Have the thread behind `enqueue` call `work`. An exception is raised here, and not on that thread."""
    future: Future[T] = Future()

    def command() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    enqueue(command)
    return await asyncio.wrap_future(future)
