"""Starts requests that may be poison one at a time, so that a crash can be laid to one of them."""

from collections.abc import Callable


class Quarantine:
    """A queue of requests, of which only the first may run until it leaves."""

    def __init__(self) -> None:
        self._start_by_request: dict[str, Callable[[], None]] = {}

    def __len__(self) -> int:
        return len(self._start_by_request)

    def enter(self, request_id: str, start: Callable[[], None]) -> None:
        """Queue a request. `start` is called when its turn comes, which may be at once."""
        self._start_by_request[request_id] = start
        if len(self) == 1:
            start()

    def leave(self, request_id: str) -> None:
        """Take out a request, if it is here, because it has given an output or has been aborted."""
        if request_id not in self._start_by_request:
            return
        had_turn = request_id == next(iter(self._start_by_request))
        del self._start_by_request[request_id]
        if had_turn and self._start_by_request:
            start_next = next(iter(self._start_by_request.values()))
            start_next()
