"""A request inside the engine, with all of its state."""

from dataclasses import dataclass, field
from typing import NamedTuple

from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.prediction import PredictionCursor
from leadout.engine.request import FinishReason, Request, TokenLogprobs
from leadout.policy.acceptance import RequestBias
from leadout.policy.fairness import clamp_client_priority
from leadout.structured_output.guide import Guide


class Owner(NamedTuple):
    """Whose share of the engine a sequence counts against. A client's flex sequences count apart."""

    client: str
    client_priority: int
    flex: bool


@dataclass(slots=True)
class DraftState:
    """The state of speculation for one sequence: the drafter's progress, its n-gram match and its biases."""

    # How far the drafter has come.
    num_prefilled: int | None = None  # tokens that it has prefilled, once that has been looked up
    drafted_last_step: bool = (
        False  # it drafted for the sequence's last step, so it has next to nothing to catch up on
    )
    has_drafted: bool = False  # the target has verified some of its tokens

    # Its cache, if it has one in this process.
    cache: SequenceCache | None = None
    position_offset: int = 0  # token i is at position i - position_offset of `cache`
    # Set while the drafter is launched on tokens that the host has not seen. Once the host has seen them,
    # `cache` is computed up to the sequence's length plus this.
    pending_offset: int | None = None

    # The target's hidden states are buffered from this position on, for a drafter that reads them.
    hidden_states_start: int | None = None
    is_capturing: bool = False

    # The latest n-gram match, as the fields of `SequenceState` have it.
    match_start: int = 0
    match_length: int = 0

    drafter_bias: RequestBias = field(default_factory=RequestBias)
    copy_bias: RequestBias = field(default_factory=RequestBias)


class Sequence:
    """One request's tokens, cache and progress.

    `tokens` has what the host has seen. While a step is in flight, the device has up to `num_in_flight` more.
    """

    def __init__(self, request: Request, arrival_time: float = 0.0) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.resumed]
        self.num_in_flight = 0
        self.cache = SequenceCache(self.tokens, request.cache_salt)
        self.draft = DraftState()
        self.guide: Guide | None = None  # follows the request's grammar
        self.prediction = PredictionCursor(request) if request.prediction else None

        scheduling = request.scheduling
        client_priority = clamp_client_priority(scheduling.client_priority)
        self.owner = Owner(scheduling.client, client_priority, scheduling.flex)
        self.num_to_prefill = len(self.tokens)  # less those that were in the prefix cache when it was queued

        self.row = -1  # of the input batch, while it is running
        self.is_uploaded = False  # to that row
        self.is_removed = False  # it has finished or was cancelled, so any late result is dropped

        self.num_scored = 0  # prompt tokens whose logprobs a launched pass computes
        self.prompt_logprobs: list[TokenLogprobs] = []  # held until its first output

        self.arrival_time = arrival_time
        self.start_time: float | None = None  # of its first pass
        self.output_time: float | None = None  # of its latest output
        self.num_reused = 0  # prompt tokens that came from the prefix cache
        self.num_preemptions = 0  # that no output has reported yet

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def min_generated(self) -> int:
        """The reply's least length once the step in flight has ended, since that adds at least one token."""
        return self.num_generated + (1 if self.num_in_flight else 0)

    @property
    def max_left(self) -> int:
        """The most tokens that further steps could add to the reply."""
        return self.request.max_tokens - self.min_generated

    @property
    def max_computed(self) -> int:
        """The most positions that the target ever computes. The reply's last token is never fed back."""
        return len(self.request.prompt) + max(self.request.max_tokens, 1) - 1

    @property
    def num_uncomputed(self) -> int:
        """How many tokens the target has yet to be launched on, apart from draft tokens."""
        return 1 if self.num_in_flight else len(self.tokens) - self.cache.num_computed

    @property
    def is_decoding(self) -> bool:
        """Whether prefill is over, so that the next pass takes only the newest token and any draft tokens."""
        return self.min_generated > 0 and self.num_uncomputed == 1

    @property
    def scores_prompt(self) -> bool:
        """Whether the request wants `prompt_logprobs`, and the prefill that computes them is not over."""
        return self.request.prompt_logprobs is not None and self.min_generated == 0

    @property
    def max_reusable(self) -> int:
        """The most tokens that the prefix cache may supply, since it has no logits."""
        return self.num_scored if self.scores_prompt else len(self.tokens) - 1

    def append(self, tokens: list[int]) -> tuple[list[int], FinishReason | None]:
        """Append sampled tokens, up to the one that ends the reply. Returns those, and why it ended."""
        left = self.request.max_tokens - self.num_generated
        for count, token in enumerate(tokens[:left], 1):
            if token in self.request.end_tokens:
                self.tokens += tokens[:count]
                return tokens[:count], "stop"
        self.tokens += tokens[:left]
        if tokens and len(tokens) >= left:
            return tokens[:left], "length"
        return tokens, None
