"""The engine's end of one reply's grammar: it asks the matcher process for masks, and never waits for it."""

import time
from contextlib import suppress
from multiprocessing.connection import Connection

from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.protocol import (
    START_FAILURE,
    MaskRequest,
    receive_acknowledgement,
    receive_masks,
    summarize_error,
)

_RESPONSE_LIMIT_S = 5.0  # of CPU time, after which a grammar has failed


class Guide:
    """Follows one reply through its grammar, and holds the masks for its next tokens."""

    def __init__(self, matchers: MatcherPool, grammar: str, reply: list[int], max_draft_tokens: int) -> None:
        """Start a matcher process for `grammar`, and ask it for the first masks.

        `reply` has the tokens that were generated before, if the request has failed over.
        """
        self._matchers = matchers
        self._grammar = grammar
        self._reply = list(reply)
        self.max_draft_tokens = max_draft_tokens
        self.tokens: list[int] = []  # that may come next: those forced, or the draft tokens that were allowed
        self.masks: list[bytes] = []  # before each of those, and after the last; none until it has caught up
        self.error: str | None = None
        self.connection: Connection | None = None
        self.num_unanswered = 0
        self.asked_at = 0.0
        self._num_stale = 0  # of the unanswered requests
        self._acknowledged = False  # whether the matcher process has said that it runs
        self._start()

    def advance(self, tokens: list[int]) -> None:
        """Move past newly generated tokens, and ask for the masks that follow them."""
        self._reply += tokens
        self.tokens = []
        self.masks = []
        self._num_stale = self.num_unanswered  # they are about a place that the reply has now left
        self._send((tokens, [], self.max_draft_tokens))

    def check_draft(self, draft_tokens: list[int], limit: int) -> None:
        """Ask which draft tokens are allowed, and what is forced after those, up to `limit` in all."""
        self._send(([], draft_tokens, limit))

    def receive(self) -> None:
        """Read one message. Call it only when the connection is readable."""
        assert self.connection is not None
        if not self._acknowledged:
            self._acknowledged = True
            start_failure = receive_acknowledgement(self.connection)
            if start_failure:
                self._fail(start_failure)
            return
        self.num_unanswered -= 1
        response = receive_masks(self.connection)
        if isinstance(response, str):
            self._fail(response)
        elif self._num_stale:
            self._num_stale -= 1
        else:
            self.tokens, self.masks = response

    def close(self) -> None:
        """Close the connection, which ends the matcher process."""
        if self.connection:
            self.connection.close()
        self.connection = None
        self.num_unanswered = 0
        self._num_stale = 0

    def _send(self, request: MaskRequest) -> None:
        if self.connection is None:
            return
        self.num_unanswered += 1
        self.asked_at = time.monotonic()
        with suppress(OSError):  # the next read finds that the process has gone
            self.connection.send(request)

    def _start(self) -> None:
        first_request: MaskRequest = (self._reply, [], self.max_draft_tokens)
        try:
            self.connection = self._matchers.start_matcher(self._grammar, first_request, _RESPONSE_LIMIT_S)
        except OSError as error:
            self._fail(f"{START_FAILURE}: {error.strerror}")
            return
        self._acknowledged = False
        self.num_unanswered = 1
        self.asked_at = time.monotonic()

    def _fail(self, cause: str) -> None:
        """Handle a matcher's failure: restart it once without draft tokens, and after that set `error`.

        A draft token may have led the grammar where the reply itself would not go.
        """
        self.close()
        if self.max_draft_tokens:
            self.max_draft_tokens = 0
            self._start()
        else:
            self.error = f"The grammar failed during the reply: {summarize_error(cause)}"
