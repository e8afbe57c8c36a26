"""`policy: auto`. Each step it decides which requests draft, which copy from their context, and how much."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leadout.policy.acceptance import NUM_CONFIDENCE_BINS, Acceptance, confidence_bin, with_biases
from leadout.policy.admission import Forecast
from leadout.policy.allocation import Candidates, StepModel, StopThresholds, break_even_survival, net_gains
from leadout.policy.request_view import RequestArrays, RequestView
from leadout.policy.traffic import Traffic

PROBE_WINDOW = 48  # a probe prefills at most this many tokens, so its cost does not grow with the pause
MAX_LAG_IN_STEP = 2  # a drafter that drafted in the last step is at most this many tokens behind

_MARGIN_TO_START = 1.02  # drafting must promise this gain to start, but none to go on, so it cannot flap
# The best that a probe might find: this acceptance, at this fraction of the drafter's timed cost.
_HOPEFUL_PROBABILITY = 0.8
_HOPEFUL_COST_LEVEL = 0.5
_TYPICAL_CONTEXT = 256


class DraftPlan(NamedTuple):
    """The planner's choice for one step. The lists have an entry for each request."""

    draft_sizes: list[int]  # to ask of the drafter
    copy_sizes: list[int]  # to copy from the context
    thresholds: dict[int, StopThresholds]  # by request, if the drafter may stop early
    probe: int | None  # the request to try one draft token on, only to learn whether it is right
    price: float  # of time, in tokens a second

    @property
    def is_empty(self) -> bool:
        """Whether it has no draft tokens to verify."""
        return not any(self.draft_sizes) and not any(self.copy_sizes)


class Planner:
    """Chooses the draft tokens of each step, to generate the most tokens a second.

    docs/architecture.md gives the formula. Three terms recur here. The "price" of time is the tokens a second
    that the batch can reach, which a draft token must beat for the time that it adds. To "copy" is to draft
    from an n-gram match. A "probe" drafts one token while drafting is off, only to measure acceptance.
    """

    def __init__(
        self, largest_block: int, smallest_block: int, clock: Callable[[], float], has_drafter: bool = True
    ) -> None:
        self._has_drafter = has_drafter
        self._largest_block = largest_block
        self._smallest_block = smallest_block
        self._positions = np.arange(largest_block)
        self._clock = clock
        self.drafted = Acceptance(largest_block, clock)
        self.copied = Acceptance(largest_block, clock)
        self.traffic = Traffic()

    def plan(
        self,
        views: Sequence[RequestView],
        step: StepModel,
        steady: StepModel,
        stops_early: bool,
        may_probe: bool = False,
    ) -> DraftPlan:
        """Choose each request's source of draft tokens, and their number.

        `step` models this step, with its prefill chunks. `steady` models a step once every prompt now in hand
        is decoding, and it sets the price of time. If the drafter `stops_early`, its sizes are upper limits,
        and `resize_by_confidence` chooses the final ones.
        """
        nothing = [0] * len(views)
        if not views or steady.saturated:
            return DraftPlan(nothing, nothing, {}, None, steady.plain_rate)
        requests = RequestArrays(views, self.traffic)
        probabilities = with_biases(self.drafted.by_position(), requests.position_biases) * requests.luck
        candidates, price = self._choose_sources(requests, probabilities, steady, self.drafted.trust)
        if steady.prefill_steps >= 1:
            price = 1 / self.traffic.token_seconds(steady, 1 / price)

        sizes = step.allocate(candidates, price).sizes
        sizes[sizes < self._smallest_block] = 0
        draft_sizes = sizes * candidates.needs_drafter
        copy_sizes = (sizes - draft_sizes).tolist()
        if not draft_sizes.any():
            probe = self._choose_probe(requests, steady) if may_probe else None
            return DraftPlan(nothing, copy_sizes, {}, probe, price)
        if not stops_early:
            return DraftPlan(draft_sizes.tolist(), copy_sizes, {}, None, price)
        limits, thresholds = self._stop_thresholds(requests, candidates, draft_sizes, step, price)
        return DraftPlan(limits, copy_sizes, thresholds, None, price)

    def resize_by_confidence(
        self,
        views: Sequence[RequestView],
        confidences: Sequence[Sequence[float]],
        step: StepModel,
        price: float,
    ) -> list[int]:
        """Return how many draft tokens to verify for each request, given the drafter's `confidences`.

        For a request that has no confidences, it is how many tokens to copy.
        """
        requests = RequestArrays(views, self.traffic)
        candidates = self._copy_candidates(requests)
        by_bin = with_biases(self.drafted.by_confidence(), requests.confidence_biases)
        for index, block in enumerate(confidences):
            if block:
                bins = [confidence_bin(confidence) for confidence in block]
                candidates.probabilities[index, : len(block)] = by_bin[index, bins]
                candidates.probabilities[index, len(block) :] = 0
        sizes = step.allocate(candidates, price).sizes
        sizes[sizes < self._smallest_block] = 0
        return sizes.tolist()

    def is_prefill_worthwhile(self, view: RequestView, steady: StepModel) -> bool:
        """Whether a request that is still in prefill is likely to repay the drafter's prefill too."""
        if steady.saturated:
            return False
        saving_s = self._typical_saving_s(steady, view.context)
        requests = RequestArrays([view], self.traffic)
        return bool(self._repays_prefill(requests, steady, saving_s, self.drafted.trust)[0])

    def forecast(self, empty: StepModel, max_depth: int) -> Forecast:
        """The best block size for a typical request at each queue depth, for admission to decide by."""
        sizes = []
        savings = []
        for rates in self._rates_by_depth_and_block_size(
            empty, np.arange(1, max_depth + 1), _TYPICAL_CONTEXT
        ).tolist():
            size = max(range(self._smallest_block, len(rates)), key=rates.__getitem__)
            if rates[size] < _MARGIN_TO_START * rates[0]:
                break
            sizes.append(size)
            savings.append(1 / rates[0] - 1 / rates[size])
        catch_up = empty.draft.prefill_seconds(_TYPICAL_CONTEXT) / _TYPICAL_CONTEXT
        return Forecast(tuple(sizes), tuple(savings), catch_up, self.typical_acceptance()[0])

    def typical_acceptance(self) -> list[float]:
        """The acceptance at each position, for a request with no bias. With no drafter, it is of copies."""
        source = self.drafted if self._has_drafter else self.copied
        return with_biases(source.by_position(), np.zeros(1))[0].tolist()

    def forget_drafter(self, has_drafter: bool) -> None:
        """Drop what is known of the drafter's acceptance, because it has gone or has other weights."""
        self._has_drafter = has_drafter
        self.drafted = Acceptance(self._largest_block, self._clock)

    def note_reply(self, tokens: int) -> None:
        """Update the typical length of a reply with one that has ended."""
        self.traffic.note_reply(tokens)

    def _choose_sources(
        self, requests: RequestArrays, probabilities: np.ndarray, steady: StepModel, trust: float
    ) -> tuple[Candidates, float]:
        """Choose between the drafter and copying for each request. Returns the candidates and their rate.

        `probabilities` are those of the drafter's tokens, [requests, positions], and `trust` is as in
        `Acceptance`. The rate is the tokens a second that the candidates reach together.
        """
        copies = self._copy_candidates(requests)
        can_copy = requests.copy_limits > 0
        drafts = copies._replace(
            probabilities=probabilities * (self._positions < requests.draft_limits[:, None]),
            needs_drafter=requests.draft_limits > 0,
        )
        prefers_drafter = drafts.needs_drafter
        rate_with_drafter = steady.allocate(drafts).rate
        rate_without = steady.plain_rate
        if can_copy.any():
            copy_gains, draft_gains = (
                net_gains(source.probabilities, steady.token_costs(source, len(can_copy), rate_with_drafter))
                for source in (copies, drafts)
            )
            prefers_drafter = prefers_drafter & (~can_copy | (draft_gains > copy_gains))
            rate_with_drafter = steady.allocate(_either(prefers_drafter, drafts, copies)).rate
            rate_without = steady.allocate(copies).rate

        pays = np.full(len(can_copy), rate_with_drafter > rate_without)
        behind = requests.lags > MAX_LAG_IN_STEP
        if behind.any():
            saving_s = 1 / rate_without - _MARGIN_TO_START / rate_with_drafter
            pays = np.where(behind, self._repays_prefill(requests, steady, saving_s, trust), pays)
        uses_drafter = prefers_drafter & pays
        if not uses_drafter.any():
            return copies, rate_without
        candidates = _either(uses_drafter, drafts, copies)
        if (uses_drafter == prefers_drafter).all():
            return candidates, rate_with_drafter
        return candidates, steady.allocate(candidates).rate

    def _repays_prefill(
        self, requests: RequestArrays, steady: StepModel, saving_s: float, trust: float
    ) -> np.ndarray:
        """Whether the rest of each reply wins back the drafter's catching up.

        `saving_s` is for each token that bypass would decode in a `steady` step.
        """
        likely_left = self.traffic.likely_left(requests.generated, requests.left)
        shared = self.traffic.shared_fraction(likely_left, steady)
        savings_s = (1 - shared) * saving_s
        if shared.any():
            savings_s += shared * self._shared_saving_s(steady)
        # A long prefill is not risked on an estimate without evidence. A short one is the way to find out.
        savings_s *= np.where(requests.lags > 2 * PROBE_WINDOW, trust, 1.0)
        attended = requests.lags * (requests.contexts - requests.lags // 2)
        if steady.draft.block_rows:
            prefill_s = steady.draft.seconds_of(requests.lags) * steady.draft.prefill_fraction
        else:
            prefill_s = steady.draft.seconds_of(requests.lags, attended)
        extra_s = np.maximum(prefill_s - steady.draft.prefill_seconds(1), 0.0)
        return likely_left * savings_s > extra_s

    def _typical_saving_s(self, steady: StepModel, context: int) -> float:
        """The seconds that drafting saves on each token of a typical request, in `steady` steps."""
        rates = self._rates_by_depth_and_block_size(steady, np.array([steady.tokens]), context)[0]
        return 1 / rates[0] - _MARGIN_TO_START / rates[self._smallest_block :].max()

    def _shared_saving_s(self, steady: StepModel) -> float:
        """The seconds that drafting saves on each token of a typical request, in passes that prompts fill.

        There only the read of its KV cache can be saved, so this is 0 unless contexts are long.
        """
        row_s = steady.shared_token_seconds
        read_s = steady.verify.seconds(0, 0, steady.kv_tokens) / steady.tokens
        seconds = row_s
        tokens = 1.0
        survival = 1.0
        least_s = row_s
        for position, probability in enumerate(self.typical_acceptance()):
            drafting_s = steady.draft.draft_seconds(position, steady.tokens, steady.kv_tokens)
            seconds += row_s - read_s + drafting_s / steady.tokens
            survival *= probability
            tokens += survival
            if seconds / tokens > least_s:
                break
            least_s = seconds / tokens
        return row_s - least_s

    def _stop_thresholds(
        self,
        requests: RequestArrays,
        candidates: Candidates,
        sizes: np.ndarray,
        step: StepModel,
        price: float,
    ) -> tuple[list[int], dict[int, StopThresholds]]:
        """Return each request's limit on draft tokens, and the thresholds at which its drafter stops early.

        A limit may exceed the planned size in `sizes`, so that a confident drafter can go on. The thresholds
        are keyed by the index of each request that drafts.
        """
        drafting = sizes.nonzero()[0].tolist()
        to_join, to_run = (
            break_even_survival(
                candidates.probabilities, step.token_costs(candidates, len(drafting), price, share)
            )
            for share in (0.0, 1.0)
        )
        to_run[:, : self._smallest_block] = 0.0
        allowed = (self._positions < sizes[:, None]) | (to_join <= 1)
        limits = np.logical_and.accumulate(allowed, axis=1).sum(axis=1) * (sizes > 0)
        by_bin = with_biases(self.drafted.by_confidence(), requests.confidence_biases)
        thresholds = {
            index: StopThresholds(by_bin[index].tolist(), to_join[index].tolist(), to_run[index].tolist())
            for index in drafting
        }
        return limits.tolist(), thresholds

    def _choose_probe(self, requests: RequestArrays, steady: StepModel) -> int | None:
        """Return the index of the request to probe the drafter on, or None for no probe in this step.

        There is a probe only if a good result could make drafting pay. It goes to the request on which the
        drafter is least behind.
        """
        if not requests.draft_limits.any():
            return None
        cheaper = replace(steady.draft, level=min(steady.draft.level, _HOPEFUL_COST_LEVEL))
        hopeful_step = replace(steady, draft=cheaper, delay=0.0)
        hopes = np.full((len(requests.lags), self._largest_block), _HOPEFUL_PROBABILITY)
        candidates, _ = self._choose_sources(requests, hopes, hopeful_step, trust=1.0)
        if not candidates.needs_drafter.any():
            return None
        return int(np.where(candidates.needs_drafter, requests.lags, np.inf).argmin())

    def _copy_candidates(self, requests: RequestArrays) -> Candidates:
        """The tokens that each request could copy from its context."""
        num_requests = len(requests.contexts)
        probabilities = np.zeros((num_requests, self._largest_block))
        if requests.copy_limits.any():
            matched = requests.match_lengths[:, None] + self._positions
            bins = (NUM_CONFIDENCE_BINS * (matched / (matched + 2))).astype(np.int64)  # as `copy_confidence`
            probabilities = with_biases(np.array(self.copied.by_confidence())[bins], requests.copy_biases)
            probabilities *= self._positions < requests.copy_limits[:, None]
        return Candidates(probabilities, requests.contexts, np.zeros(num_requests, bool), requests.weights)

    def _rates_by_depth_and_block_size(self, step: StepModel, depths: np.ndarray, context: int) -> np.ndarray:
        """Predict the tokens a second at each queue depth and block size, [depths, largest block + 1].

        It supposes that every request has typical acceptance, `context` tokens and the same block size.
        """
        survival = np.cumprod([1.0, *self.typical_acceptance()])
        peers = depths[:, None]
        attended = peers * context
        sizes = np.arange(self._largest_block + 1)
        seconds = step.verify.seconds_of(peers * (1 + sizes), attended * (1 + sizes), attended)
        seconds += step.overhead
        seconds[:, 1:] += step.delay + step.draft.draft_seconds_of(self._positions, peers, attended).cumsum(1)
        return peers * survival.cumsum() / seconds


def _either(uses_drafter: np.ndarray, drafts: Candidates, copies: Candidates) -> Candidates:
    """Each request's `drafts` where it uses the drafter, and otherwise its `copies`."""
    probabilities = np.where(uses_drafter[:, None], drafts.probabilities, copies.probabilities)
    return copies._replace(probabilities=probabilities, needs_drafter=uses_drafter)
