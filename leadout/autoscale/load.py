"""What a Target reports to the autoscaler. A real Target and a simulated one both build it from here."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from leadout.policy.admission import Forecast
    from leadout.policy.costs import CostCurve

STEP_METRIC_PREFIX = "step_s_at_"  # followed by a number of sequences

_MAX_DRAFTER_SAVING = 0.9


class TrafficRates(NamedTuple):
    """A Target's traffic since its last report. Each field is a count for each second."""

    arrival_rate: float
    finish_rate: float  # of requests that ended, in any way
    prompt_token_rate: float  # of those requests, without the tokens that came from the prefix cache
    reply_token_rate: float  # of those requests


class BypassCosts(NamedTuple):
    """What a target's passes cost with no draft tokens."""

    step_s: dict[int, float]  # of a decoding step, by its number of sequences, from 1 up to `max_num_seqs`
    prefill_s: float  # that one prompt token adds to a step
    token_budget: float  # the most prompt tokens in one step


class TargetLoad(NamedTuple):
    """One report of a Target. Serve averages each number over `look_back_period_s`."""

    queue_depth: float
    drafting: float  # requests that want a drafter, whether or not there is one
    fixed_drafting: float  # those of them whose block size the planner may not change
    drafter_saving: float  # the share of a token's time that a drafter is expected to save
    kv_pressure: float  # the pages that running and waiting requests need, over those it has
    gpus: float  # the whole GPUs that one more Target takes
    drafter_gpus: float  # the whole GPUs that one more Drafter takes
    traffic: TrafficRates
    costs: BypassCosts
    trainer_gpus: float = 0.0  # the whole GPUs that the Trainer takes

    def as_metrics(self) -> dict[str, float]:
        """This report as a flat dict of numbers, which is all that Serve carries."""
        metrics = self._asdict()
        del metrics["traffic"]
        del metrics["costs"]
        metrics.update(self.traffic._asdict())
        metrics["prefill_s"] = self.costs.prefill_s
        metrics["token_budget"] = self.costs.token_budget
        for num_sequences, seconds in self.costs.step_s.items():
            metrics[f"{STEP_METRIC_PREFIX}{num_sequences}"] = seconds
        return {name: float(value) for name, value in metrics.items()}


class TrafficMeter:
    """Counts the requests that reach a Target and those that end there, from one report to the next."""

    def __init__(self, now: float) -> None:
        self._restart(now)

    def note_arrival(self) -> None:
        self._arrived += 1

    def note_finish(self, prompt_tokens: int, reply_tokens: int) -> None:
        """Count a request that has ended, with the tokens that were prefilled and generated for it."""
        self._finished += 1
        self._prompt_tokens += prompt_tokens
        self._reply_tokens += reply_tokens

    def take_rates(self, now: float) -> TrafficRates:
        """Return the rates since the last call, and start counting again."""
        seconds = now - self._since
        if seconds <= 0:
            return TrafficRates(0.0, 0.0, 0.0, 0.0)
        rates = TrafficRates(
            arrival_rate=self._arrived / seconds,
            finish_rate=self._finished / seconds,
            prompt_token_rate=self._prompt_tokens / seconds,
            reply_token_rate=self._reply_tokens / seconds,
        )
        self._restart(now)
        return rates

    def _restart(self, now: float) -> None:
        self._since = now
        self._arrived = 0
        self._finished = 0
        self._prompt_tokens = 0
        self._reply_tokens = 0


def bypass_costs(
    costs: "CostCurve", context: int, max_num_seqs: int, token_budget: int, overhead_s: float = 0.0
) -> BypassCosts:
    """Read a target's cost curve for sequences of `context` tokens, at each power of two of their number.

    `overhead_s` is what a step takes beyond its pass.
    """
    batch_sizes = [1 << power for power in range((max_num_seqs - 1).bit_length())] + [max_num_seqs]
    step_s = {size: overhead_s + costs.seconds(size, size * context, size * context) for size in batch_sizes}
    # On average, a prompt token attends to half of its prompt.
    chunk_s = overhead_s + costs.seconds(token_budget, token_budget * context // 2, context)
    return BypassCosts(step_s, max(chunk_s - step_s[1], 0.0) / token_budget, token_budget)


def drafter_saving(forecast: "Forecast | None", costs: "CostCurve", depth: int) -> float:
    """The share of a token's time that the planner expects a drafter to save at this queue depth."""
    depth = max(depth, 1)
    if forecast is None or depth > len(forecast.savings):
        return 0.0
    bypass_s = costs.seconds(depth) / depth
    return min(forecast.savings[depth - 1] / bypass_s, _MAX_DRAFTER_SAVING)
