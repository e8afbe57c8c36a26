"""Keeps the running sequences' grammars in step with the engine. A slow one holds up no other sequence."""

import time
from multiprocessing.connection import wait

from leadout.engine.prediction import prediction_block_size
from leadout.engine.sequence import Sequence
from leadout.engine.step_plan import ScheduledSequence
from leadout.policy.costs import CostCurve
from leadout.structured_output.guide import Guide
from leadout.structured_output.matcher_pool import MatcherPool

# How long a step waits for a mask: this share of its own time, but at least so long, or longer if alone.
_WAIT_SHARE = 0.25
_MIN_WAIT_S = 0.004
_MIN_WAIT_ALONE_S = 0.05


class GrammarManager:
    """Starts a `Guide` for each sequence that has a grammar, and waits a bounded time for their masks."""

    def __init__(self, matchers: MatcherPool | None, largest_block: int, costs: CostCurve) -> None:
        """Start with no guides. `costs` are the target's, and set how long a step waits for a mask."""
        self._costs = costs
        self._matchers = matchers
        self._largest_block = largest_block
        self._wait_s = _MIN_WAIT_S
        self.guides: dict[Sequence, Guide] = {}

    def start(self, sequence: Sequence) -> None:
        """Start following a newly admitted sequence's grammar, if it has one."""
        request = sequence.request
        if not request.grammar or sequence.guide:
            return
        assert self._matchers is not None
        max_draft_tokens = prediction_block_size(request, self._largest_block)
        if request.decision.revisable or request.decision.block_size:
            max_draft_tokens = max(max_draft_tokens, self._largest_block)
        reply = sequence.tokens[len(request.prompt) :]
        sequence.guide = Guide(self._matchers, request.grammar, reply, max_draft_tokens)
        self.guides[sequence] = sequence.guide

    def wait_for_masks(self, num_running: int) -> None:
        """Wait briefly for the mask of each grammar's next token. A guide that is late has no `masks`."""
        if not self.guides:
            return
        pass_s = self._costs.seconds(num_running)
        self._wait_s = max(_WAIT_SHARE * pass_s, _MIN_WAIT_S if num_running > 1 else _MIN_WAIT_ALONE_S)
        self._receive()

    def idle(self) -> None:
        """Sleep briefly, or until a grammar answers, when there is nothing else to do."""
        pending = [guide.connection for guide in self._pending() if guide.connection]
        if pending and not self.failures():
            wait(pending, _MIN_WAIT_ALONE_S)

    def check_drafts(self, drafts: dict[ScheduledSequence, list[int]]) -> None:
        """Have each grammar cut a block at the first token that it refuses, and append any that it forces.

        The result is each guide's `tokens`, which stay empty if it does not answer in time.
        """
        for scheduled, draft_tokens in drafts.items():
            guide = scheduled.sequence.guide
            if guide and guide.max_draft_tokens and not guide.tokens:
                guide.check_draft(draft_tokens, scheduled.max_draft_tokens)
        self._receive()

    def failures(self) -> dict[Sequence, str]:
        """The sequences whose grammars have failed, with the reasons."""
        return {sequence: guide.error for sequence, guide in self.guides.items() if guide.error}

    def release(self, sequence: Sequence) -> None:
        guide = self.guides.pop(sequence, None)
        if guide:
            guide.close()

    def _pending(self) -> list[Guide]:
        """Return the guides that are waiting for a response from their matcher process."""
        return [guide for guide in self.guides.values() if guide.num_unanswered]

    def _receive(self) -> None:
        """Read the matchers' responses until all have come, or the wait is over.

        The wait counts from when the latest request was sent, so one slow response delays only one step.
        """
        while pending := self._pending():
            deadline = max(guide.asked_at for guide in pending) + self._wait_s
            connections = [guide.connection for guide in pending if guide.connection]
            readable = wait(connections, max(deadline - time.monotonic(), 0))
            if not readable:
                return
            for guide in pending:
                if guide.connection in readable:
                    guide.receive()
