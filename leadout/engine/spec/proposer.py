"""The one interface through which the engine gets draft tokens, whatever the method and wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from leadout.engine.sequence import Sequence
from leadout.engine.spec.draft_pages import DraftPages
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.step_plan import ProposalRequest, StepOutput, StepPlan
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.policy.costs import CostCurve


class Proposer(ABC):
    """Puts draft tokens after a sequence's tokens in the input batch.

    Its state is only a cache: it may forget any sequence, and it may always draft fewer tokens, or none.
    """

    costs: CostCurve  # of its passes, which it keeps current
    pages: DraftPages | None = None  # its cache, for the scheduler to reserve, if that is in this process
    hidden_states: HiddenStateBuffer | None = None  # if it drafts from the target's hidden states
    keeps_kv_cache = False  # so that it has a prompt to prefill
    stops_early = False  # it shows the host each token's confidence as it drafts, and obeys `StopThresholds`
    needs_host_tokens = False  # it cannot draft for a sequence that has a step in flight
    works_ahead = False  # it drafts on another device while the target verifies, so its time costs nothing

    @abstractmethod
    def submit(self, requests: list[ProposalRequest]) -> None:
        """Start on the requests, whose pages are reserved, and set each one's `num_drafted`.

        Their draft tokens are in the input batch for any work that is queued afterwards.
        """

    @abstractmethod
    def collect(self, requests: list[ProposalRequest]) -> None:
        """Fill in the `tokens` and `confidences` of submitted requests, waiting for the device if need be."""

    def adapt_plan(self, plan: StepPlan, in_flight: StepPlan | None) -> None:
        """Fit a plan, whose block sizes are chosen, to what this proposer can do in that step."""
        return

    def before_target_pass(self, plan: StepPlan) -> None:
        """Take note of a step whose blocks are settled, just before the target's pass is launched."""
        return

    def after_target_pass(self, plan: StepPlan) -> None:
        """Take note that the target's pass of a step has been launched."""
        return

    def after_commit(self, step: StepOutput) -> None:
        """Take note of a step whose tokens have been committed."""
        return

    def num_cached(self, sequence: Sequence) -> int:
        """How many of a new sequence's tokens its prefix cache probably holds."""
        return 0

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has left the batch."""
        if self.pages:
            self.pages.free(sequence)

    def update_weights(self, update: WeightUpdate) -> Iterator[None]:
        """Overwrite the weights that this process holds, yielding now and then. It must hold no sequence."""
        if self.pages:
            self.pages.invalidate_prefixes()
        if self.hidden_states and self.hidden_states.projection:
            yield from update.overwrite_projection(self.hidden_states.projection)

    def reset(self) -> None:
        """Forget what the drafter had cached, because its process has been replaced."""
        return
