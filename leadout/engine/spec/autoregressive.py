"""Drafting one token a pass, each of which is fed back for the next."""

from abc import abstractmethod

from leadout.engine.spec.model_proposer import ModelProposer
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.run import Run


class AutoregressiveProposer(ModelProposer):
    """A proposer that drafts one token a pass, and feeds it back for the next.

    It runs passes until every block is full or, if it `stops_early`, until the next is not worth its time.
    """

    def _draft(self, requests: list[ProposalRequest]) -> None:
        while self._draft_next_token(requests):
            pass

    def _draft_next_token(self, candidates: list[ProposalRequest]) -> bool:
        """Launch one pass for the requests that want another token. Returns False if that would not pay."""
        gains = {request: self._marginal_gain(request) for request in candidates}
        if sum(gains.values()) < 1:
            return False
        requests = [request for request, gain in gains.items() if gain > 0]
        self._launch_next_token(requests, [self._next_run(request) for request in requests])
        for request in requests:
            request.num_drafted += 1
        if self.stops_early:
            self.collect(requests)
        return True

    @abstractmethod
    def _next_run(self, request: ProposalRequest) -> Run:
        """The run whose one sample is the request's next draft token."""

    @abstractmethod
    def _launch_next_token(self, requests: list[ProposalRequest], runs: list[Run]) -> None:
        """Launch the pass that drafts one token for each request. `runs` has the `_next_run` of each."""

    def _marginal_gain(self, request: ProposalRequest) -> float:
        """Expected gain of one more draft token, as a fraction of one draft pass's cost."""
        if request.num_drafted >= request.block_size:
            return 0.0
        sequence = request.sequence
        if self.pages and len(sequence.tokens) + request.num_drafted > self.pages.limit(sequence):
            return 0.0
        if request.thresholds is None:
            return 1.0
        return request.thresholds.marginal_gain(request.confidences)
