"""What goes into a step and what comes out: the scheduler's `StepPlan`, and the device's `StepOutput`."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from leadout.engine.request import FinishReason, TokenLogprobs
from leadout.engine.sequence import Sequence
from leadout.policy.allocation import StopThresholds


class DraftSource(Enum):
    """Where a block of draft tokens comes from."""

    DRAFTER = auto()
    CONTEXT = auto()  # copied from after an n-gram match
    GRAMMAR = auto()  # the only tokens that it allows
    PREDICTION = auto()  # copied from the request's `prediction`


@dataclass(eq=False, slots=True)
class ProposalRequest:
    """Work for a proposer: to prefill a stretch of a sequence, and then perhaps to draft a block."""

    sequence: Sequence
    # The positions to prefill. A request that drafts goes on from `end` to the sequence's newest token.
    start: int
    end: int
    block_size: int = 0  # the most tokens to draft
    thresholds: StopThresholds | None = None  # without them, the drafter never stops early
    is_probe: bool = False  # its purpose is to learn how good the drafter is
    skips_prefix: bool = False  # a draft model's probe leaves out the tokens before `start`, to stay cheap
    follows_target: bool = False  # it needs hidden states from this step's target pass

    # Filled in by the proposer. The lists are empty until the host has seen the draft.
    num_drafted: int = 0
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)  # the drafter's own, from 0 to 1, for each token

    @property
    def is_unread(self) -> bool:
        """Whether the device has draft tokens for it that the host has not seen."""
        return len(self.tokens) < self.num_drafted

    def read(self, draft_token_ids: np.ndarray, draft_confidences: np.ndarray) -> None:
        """Append the draft tokens and confidences that the host has not seen yet.

        The arguments are downloads of the `SequenceState` fields of the same names, [rows, draft tokens].
        """
        unread = slice(len(self.tokens), self.num_drafted)
        self.tokens += draft_token_ids[self.sequence.row, unread].tolist()
        self.confidences += draft_confidences[self.sequence.row, unread].tolist()


@dataclass(eq=False, slots=True)
class ScheduledSequence:
    """One sequence's part in a step."""

    sequence: Sequence
    is_decode: bool
    start: int  # its first position. For a decode with a step in flight, the device has moved on from here.
    num_tokens: int  # of the prefill chunk, or 1 for a decode
    samples_token: bool  # false for a chunk that stops short of the prompt's end
    tokens_to_score: list[int] = field(default_factory=list)  # prompt tokens whose logprobs the chunk gives

    max_draft_tokens: int = 0  # how many draft tokens the target's pages are reserved for
    num_draft_tokens: int = 0  # to verify. The device may find fewer to copy, or have room for fewer.
    draft_source: DraftSource = DraftSource.DRAFTER
    proposal: ProposalRequest | None = None
    predicted_tokens: list[int] = field(default_factory=list)  # the block, if it comes from the prediction
    could_copy: bool = False  # the planner considered n-gram drafting, so the result grades its tokens too
    captures_hidden_states: bool = False  # the target's hidden states are to be buffered for the drafter
    drafts_ahead: bool = (
        False  # a drafter that `works_ahead` is to prepare the sequence's next block meanwhile
    )

    @property
    def end(self) -> int:
        """Where a prefill chunk ends."""
        return self.start + self.num_tokens

    @property
    def is_drafted(self) -> bool:
        """Whether the drafter made tokens for it, verified or not."""
        return self.proposal is not None and self.proposal.num_drafted > 0

    @property
    def max_new_tokens(self) -> int:
        """The most tokens that this step adds to the reply."""
        return 1 + self.num_draft_tokens if self.samples_token else 0

    @property
    def num_samples(self) -> int:
        """The rows of logits that it needs: one for each prompt token to score, and for each new token."""
        return len(self.tokens_to_score) + self.max_new_tokens

    def shorten(self, num_tokens: int) -> None:
        """Cut a prefill chunk that samples no token down to its first `num_tokens`."""
        first_scored = self.num_tokens - len(self.tokens_to_score)
        del self.tokens_to_score[max(num_tokens - first_scored, 0) :]
        self.num_tokens = num_tokens


@dataclass(eq=False, slots=True)
class StepPlan:
    """The sequences of one step, with every page that they need reserved. Prefill chunks come first."""

    scheduled: list[ScheduledSequence] = field(default_factory=list)
    # Whether the next step may be launched before this one is collected. It may not if the host must see the
    # new tokens first: for a grammar, a prediction or a drafter in another process, or if waiting is free.
    overlaps_next: bool = True

    @property
    def decodes(self) -> list[ScheduledSequence]:
        return [scheduled for scheduled in self.scheduled if scheduled.is_decode]

    @property
    def proposals(self) -> list[ProposalRequest]:
        """The drafter's work before the target's pass."""
        requests = (scheduled.proposal for scheduled in self.scheduled)
        return [request for request in requests if request and not request.follows_target]


@dataclass(eq=False, slots=True)
class SequenceOutput:
    """What one step gave one sequence."""

    scheduled: ScheduledSequence
    old_length: int  # of the sequence, before these tokens
    tokens: list[int]  # the accepted draft tokens, and then one of the target's own
    num_verified: int  # draft tokens, accepted or not
    match_start: int  # as in `SequenceState`
    match_length: int
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # of `tokens`
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # of `tokens_to_score`
    finish_reason: FinishReason | None = None  # set on commit, which also drops any tokens beyond the end


@dataclass(eq=False, slots=True)
class StepOutput:
    """The results of one step, for the sequences that are still in the engine."""

    plan: StepPlan
    sequences: list[SequenceOutput] = field(default_factory=list)
    drafting_s: float = 0.0
    verifying_s: float = 0.0
    collected_at: float = 0.0  # by the stream's clock. Any step that is in flight starts about then.


def grade(draft_tokens: list[int], true_tokens: list[int]) -> list[bool]:
    """Whether each draft token was right, up to the first miss or as far as the true tokens are known."""
    hits = []
    for draft_token, true_token in zip(draft_tokens, true_tokens, strict=False):
        hits.append(draft_token == true_token)
        if draft_token != true_token:
            break
    return hits
