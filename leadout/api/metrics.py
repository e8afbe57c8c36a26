"""The Prometheus metrics, named after vLLM's where it has one.

Everything is counted in a Router, so a target's death loses nothing. Routers pool their counts, as `Counts`.
"""

from collections import Counter as Sums
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from leadout.policy.admission import Cause

Counts = dict[str, list[tuple[str, dict[str, str], float]]]  # the samples of each family

FAILURES = "invalid", "overloaded", "unavailable", "cancelled", "error"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_BLOCK_SIZES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)


class Metrics:
    def __init__(self, model_name: str, largest_block: int) -> None:
        self._registry, self._model_name = CollectorRegistry(), model_name

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"leadout:{name}", meaning, ["model_name"], registry=self._registry).labels(
                model_name
            )

        def counters(name: str, meaning: str, label: str, values: Iterable[Any]) -> dict[Any, Counter]:
            family = Counter(f"leadout:{name}", meaning, ["model_name", label], registry=self._registry)
            return {value: family.labels(model_name, value) for value in values}

        def histogram(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            family = Histogram(
                f"leadout:{name}", meaning, ["model_name"], registry=self._registry, buckets=buckets
            )
            return family.labels(model_name)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens received.")
        self.generated = counter("generation_tokens", "Tokens sent to clients.")
        self.queried = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.reused = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.preemptions = counter("num_preemptions", "Requests that gave up their pages to older ones.")
        self.failovers = counter("failovers", "Requests that went on at another target replica.")
        self.finished = counters(
            "request_success", "Replies completed.", "finished_reason", ("stop", "length")
        )
        self.failed = counters("request_failure", "Requests that got no whole reply.", "reason", FAILURES)

        guesses, positions = "spec_decode_num", range(largest_block)
        self.bypasses = counters(
            f"{guesses}_bypasses", "Requests admitted at block size 0.", "reason", get_args(Cause)
        )
        self.blocks = counter(f"{guesses}_drafts", "Blocks verified.")
        self.drafted = counter(f"{guesses}_draft_tokens", "Guesses offered to the target.")
        self.verified = counter(f"{guesses}_verified_tokens", "Guesses verified.")
        self.accepted = counter(f"{guesses}_accepted_tokens", "Guesses accepted.")
        self.verified_at = counters(
            f"{guesses}_verified_tokens_per_pos", "Guesses verified.", "position", positions
        )
        self.accepted_at = counters(
            f"{guesses}_accepted_tokens_per_pos", "Guesses accepted.", "position", positions
        )
        self.block_size = histogram("spec_decode_block_size", "Guesses in a request's step.", _BLOCK_SIZES)
        self.draft_time = histogram("spec_decode_draft_time_seconds", "A request's wait for a block.")
        self.verify_time = histogram("spec_decode_verify_time_seconds", "A request's wait for a target pass.")

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "From one piece of a reply to the next."
        )
        self.per_token = histogram(
            "request_time_per_output_token_seconds", "Decode time over tokens decoded."
        )
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to the first pass.")
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From the first pass to the first token."
        )
        self.decode_time = histogram("request_decode_time_seconds", "From the first token to the last.")
        self.inference_time = histogram(
            "request_inference_time_seconds", "From the first pass to the last token."
        )
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.reply_length = histogram("request_generation_tokens", "Tokens in a reply.", _TOKENS)

    def counts(self) -> Counts:
        return {
            family.name: [each[:3] for each in family.samples if not each.name.endswith("_created")]
            for family in self._registry.collect()
        }

    def render(self, pooled: Sequence[Counts], status: Mapping[str, Any]) -> bytes:
        families = [_summed(family, pooled) for family in self._registry.collect()]
        return generate_latest(_Snapshot([*families, *self._gauges(status)]))

    def _gauges(self, status: Mapping[str, Any]) -> Iterator[Metric]:
        def gauge(name: str, meaning: str, *values: float, labels: Sequence[str] = ()) -> GaugeMetricFamily:
            family = GaugeMetricFamily(f"leadout:{name}", meaning, labels=["model_name", *labels])
            for value in values:
                family.add_metric([self._model_name], value)
            return family

        def total(key: str) -> float:
            return sum(target[key] for target in status["targets"])

        waiting = total("waiting") + status["waiting"]
        usage = total("kv_pages_used") / max(total("kv_pages"), 1)
        speedups = [target["speedup"] for target in status["targets"] if target["speedup"]]
        mean = [sum(speedups) / len(speedups)] if speedups else []
        yield gauge("num_requests_running", "Requests in the targets' batches.", total("running"))
        yield gauge("num_requests_waiting", "Requests queued for a target, or on one.", waiting)
        yield gauge("kv_cache_usage_perc", "Share of the targets' pages in use, 0 to 1.", usage)
        yield gauge("spec_decode_speedup", "Of recent decoding over bypass, by the timed costs.", *mean)
        replicas = gauge("num_replicas", "Replicas.", labels=["deployment", "state"])
        for deployment, states in status["replicas"].items():
            for state, count in states.items():
                replicas.add_metric([self._model_name, deployment, state], count)
        yield replicas


class _Snapshot(Collector):
    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Sequence[Metric]:
        return self._families


def _summed(family: Metric, pooled: Sequence[Counts]) -> Metric:
    sums: Any = Sums()
    for counts in pooled:
        for name, labels, value in counts.get(family.name, []):
            sums[name, tuple(labels.items())] += value
    total = Metric(family.name, family.documentation, family.type)
    for (name, pairs), value in sums.items():
        total.add_sample(name, dict(pairs), value)
    return total
