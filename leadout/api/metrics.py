"""The Prometheus metrics, named after vLLM's where it has one.

Everything is counted in a Router, so a target's death loses nothing. Routers pool their counts, as `Counts`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from leadout.policy.admission import Cause

Counts = dict[str, list[tuple[str, dict[str, str], float]]]  # each family's samples: name, labels, value

_FAILURE_REASONS = (
    "invalid",
    "overloaded",
    "unavailable",
    "cancelled",
    "error",
    "unauthorized",
    "rate_limited",
)
_MAX_KEY_LABELS = 256
_OTHER_KEYS = "(other)"  # the label of every key beyond those
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_BLOCK_SIZES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 64)


class Metrics:
    """One Router's counters and histograms. Whoever changes one sets `changed`, to have it published."""

    def __init__(self, model_name: str, largest_block: int) -> None:
        self.changed = asyncio.Event()
        self._registry = CollectorRegistry()
        self.model_name = model_name

        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens received.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens sent to clients.")
        self.prefix_cache_queries = self._counter(
            "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        )
        self.prefix_cache_hits = self._counter(
            "prefix_cache_hits", "Prompt tokens found in the prefix cache."
        )
        self.preemptions = self._counter(
            "num_preemptions", "Requests that gave up their pages to older ones."
        )
        self.failovers = self._counter("failovers", "Requests that went on at another target replica.")
        self.request_successes = self._counters(
            "request_success", "Replies completed.", "finished_reason", ("stop", "length")
        )
        self.request_failures = self._counters(
            "request_failure", "Requests that got no whole reply.", "reason", _FAILURE_REASONS
        )

        self._key_labels: set[str] = set()
        self._key_requests = self._key_counter("requests", "HTTP requests that have ended.", "outcome")
        self._key_prompt_tokens = self._key_counter("prompt_tokens", "Prompt tokens of ended requests.")
        self._key_cached_tokens = self._key_counter("cached_tokens", "Those that came from the prefix cache.")
        self._key_generation_tokens = self._key_counter("generation_tokens", "Tokens of ended replies.")

        positions = range(largest_block)
        self.bypasses = self._counters(
            "spec_decode_num_bypasses", "Requests admitted at block size 0.", "reason", get_args(Cause)
        )
        self.speculation_outcomes = self._counters(
            "spec_decode_num_requests",
            "Replies completed, by whether any draft token was verified.",
            "outcome",
            ("speculated", "bypassed"),
        )
        self.drafts = self._counter("spec_decode_num_drafts", "Blocks verified.")
        self.draft_tokens = self._counter("spec_decode_num_draft_tokens", "Draft tokens proposed.")
        self.verified_tokens = self._counter("spec_decode_num_verified_tokens", "Draft tokens verified.")
        self.accepted_tokens = self._counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self.copied_tokens = self._counter(
            "spec_decode_num_copied_tokens", "Accepted draft tokens that came from no drafter."
        )
        self.verified_per_position = self._counters(
            "spec_decode_num_verified_tokens_per_pos", "Draft tokens verified.", "position", positions
        )
        self.accepted_per_position = self._counters(
            "spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted.", "position", positions
        )
        self.block_size = self._histogram(
            "spec_decode_block_size", "Draft tokens in a request's step.", _BLOCK_SIZES
        )
        self.draft_time = self._histogram("spec_decode_draft_time_seconds", "A request's wait for a block.")
        self.verify_time = self._histogram(
            "spec_decode_verify_time_seconds", "A request's wait for a target pass."
        )

        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "From arrival to the first token."
        )
        self.inter_token_latency = self._histogram(
            "inter_token_latency_seconds", "From one step of a reply to the next."
        )
        self.time_per_output_token = self._histogram(
            "request_time_per_output_token_seconds", "Decode time over tokens decoded."
        )
        self.e2e_latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self.queue_time = self._histogram("request_queue_time_seconds", "From arrival to the first pass.")
        self.prefill_time = self._histogram(
            "request_prefill_time_seconds", "From the first pass to the first token."
        )
        self.decode_time = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self.inference_time = self._histogram(
            "request_inference_time_seconds", "From the first pass to the last token."
        )
        self.request_prompt_tokens = self._histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.request_generation_tokens = self._histogram(
            "request_generation_tokens", "Tokens in a reply.", _TOKENS
        )

    def count_for_key(
        self, key_name: str, outcome: str, prompt_tokens: int, cached_tokens: int, generation_tokens: int
    ) -> None:
        """Count a request that has ended under the name of its API key."""
        if len(self._key_labels) < _MAX_KEY_LABELS:
            self._key_labels.add(key_name)
        labels = self.model_name, key_name if key_name in self._key_labels else _OTHER_KEYS
        self._key_requests.labels(*labels, outcome).inc()
        self._key_prompt_tokens.labels(*labels).inc(prompt_tokens)
        self._key_cached_tokens.labels(*labels).inc(cached_tokens)
        self._key_generation_tokens.labels(*labels).inc(generation_tokens)

    def counts(self) -> Counts:
        """This Router's samples, in a form that can be stored and summed."""
        counts: Counts = {}
        for family in self._registry.collect():
            samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            counts[family.name] = [(sample.name, sample.labels, sample.value) for sample in samples]
        return counts

    def render(self, all_counts: Sequence[Counts], status: Mapping[str, Any]) -> bytes:
        """The body of /metrics: the sums of every Router's counts, and gauges read from /status."""
        self._adopt_key_labels(all_counts)
        families = [_sum_family(family, all_counts) for family in self._registry.collect()]
        families += self._gauges(status)
        return generate_latest(_Snapshot(families))

    def _adopt_key_labels(self, all_counts: Sequence[Counts]) -> None:
        """Treat the key names that any Router has counted as taken, so that the bound outlasts restarts."""
        for counts in all_counts:
            for _, labels, _ in counts.get("leadout:key_prompt_tokens", []):
                self._key_labels.add(labels["key"])

    def _counter(self, name: str, description: str) -> Counter:
        family = Counter(f"leadout:{name}", description, ["model_name"], registry=self._registry)
        return family.labels(self.model_name)

    def _counters(self, name: str, description: str, label: str, values: Iterable[Any]) -> dict[Any, Counter]:
        """A counter for each value of a label. All exist from the start, so rates need no first event."""
        family = Counter(f"leadout:{name}", description, ["model_name", label], registry=self._registry)
        return {value: family.labels(self.model_name, value) for value in values}

    def _key_counter(self, name: str, description: str, *more_labels: str) -> Counter:
        labels = ["model_name", "key", *more_labels]
        return Counter(f"leadout:key_{name}", description, labels, registry=self._registry)

    def _histogram(self, name: str, description: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        family = Histogram(
            f"leadout:{name}", description, ["model_name"], registry=self._registry, buckets=buckets
        )
        return family.labels(self.model_name)

    def _gauge(self, name: str, description: str, value: float | None) -> Metric:
        family = GaugeMetricFamily(f"leadout:{name}", description, labels=["model_name"])
        if value is not None:
            family.add_metric([self.model_name], value)
        return family

    def _gauges(self, status: Mapping[str, Any]) -> Iterator[Metric]:
        """Yield the gauges of the whole system, computed from the body of /status."""
        targets = status["targets"]
        running = sum(target["running"] for target in targets)
        yield self._gauge("num_requests_running", "Requests in the targets' batches.", running)

        waiting = status["waiting"] + sum(target["waiting"] for target in targets)
        yield self._gauge("num_requests_waiting", "Requests queued for a target, or on one.", waiting)

        pages_used = sum(target["kv_pages_used"] for target in targets)
        pages = sum(target["kv_pages"] for target in targets)
        yield self._gauge(
            "kv_cache_usage_perc", "Share of the targets' pages in use, 0 to 1.", pages_used / max(pages, 1)
        )

        speedups = [target["speedup"] for target in targets if target["speedup"]]
        mean_speedup = sum(speedups) / len(speedups) if speedups else None
        yield self._gauge(
            "spec_decode_speedup", "Of recent decoding over bypass, by the timed costs.", mean_speedup
        )

        replicas = GaugeMetricFamily(
            "leadout:num_replicas", "Replicas.", labels=["model_name", "deployment", "state"]
        )
        for deployment, states in status["replicas"].items():
            for state, count in states.items():
                replicas.add_metric([self.model_name, deployment, state], count)
        yield replicas
        if status.get("learning"):
            yield from self._learning_gauges(status["learning"])

    def _learning_gauges(self, learning: Mapping[str, Any]) -> Iterator[Metric]:
        """Yield the gauges of a drafter that learns, from its part of /status."""
        yield self._gauge(
            "drafter_version", "The learnt version that the targets serve.", learning["version"]
        )
        yield self._gauge("learning_examples", "Replies that the Trainer holds.", learning["examples"])
        yield self._gauge("learning_faults", "Faults that hold learning up.", len(learning["faults"]))
        changes = GaugeMetricFamily(
            "leadout:drafter_change_timestamp_seconds",
            "When each recent promotion, rollback or removal of a version took place.",
            labels=["model_name", "version", "kind", "reason"],
        )
        for change in learning["changes"]:
            # /metrics needs no key, and the reason for a removal may name a path.
            reason = "" if change["kind"] == "removed" else change["reason"]
            changes.add_metric(
                [self.model_name, str(change["version"]), change["kind"], reason], change["time"]
            )
        yield changes


class _Snapshot(Collector):
    """Hands finished metric families to the exposition code, which takes only a collector."""

    def __init__(self, families: Sequence[Metric]) -> None:
        self._families = families

    def collect(self) -> Sequence[Metric]:
        return self._families


def _sum_family(family: Metric, all_counts: Sequence[Counts]) -> Metric:
    sums: dict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
    for counts in all_counts:
        for name, labels, value in counts.get(family.name, []):
            sums[name, tuple(labels.items())] += value
    total = Metric(family.name, family.documentation, family.type)
    for (name, label_pairs), value in sums.items():
        total.add_sample(name, dict(label_pairs), value)
    return total
