"""Prometheus metrics for the whole system, gathered in the Router and named after vLLM's."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from leadout.engine.reply import Reply

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._registry, self._model_name = CollectorRegistry(), model_name
        self._preemptions_seen: dict[str, int] = {}

        def family(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            return kind(
                f"leadout:{name}", meaning, ["model_name", *labels], registry=self._registry, **options
            )

        def single(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            return family(kind, name, meaning, **options).labels(model_name)

        self._prompt = single(Counter, "prompt_tokens", "Prompt tokens received.")
        self._generated = single(Counter, "generation_tokens", "Tokens sent to clients.")
        self._queried = single(
            Counter, "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        )
        self._reused = single(Counter, "prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._preempted = single(
            Counter, "num_preemptions", "Requests that gave up their pages to older ones."
        )
        self._finished = family(Counter, "request_success", "Replies completed.", "finished_reason")
        self._blocks = single(Counter, "spec_decode_num_drafts", "Blocks verified.")
        self._drafted = single(Counter, "spec_decode_num_draft_tokens", "Guesses verified.")
        self._accepted = single(Counter, "spec_decode_num_accepted_tokens", "Guesses accepted.")
        self._accepted_at = family(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "Guesses accepted, by position.", "position"
        )
        self._running = single(Gauge, "num_requests_running", "Requests in the targets' batches.")
        self._waiting = single(Gauge, "num_requests_waiting", "Requests queued on the targets.")
        self._cache_usage = single(
            Gauge, "kv_cache_usage_perc", "Share of the targets' pages in use, 0 to 1."
        )
        self._first_token = single(
            Histogram, "time_to_first_token_seconds", "From arrival to the first token.", buckets=_SECONDS
        )
        self._latency = single(
            Histogram, "e2e_request_latency_seconds", "From arrival to the last token.", buckets=_SECONDS
        )

    def count_step(self, reply: Reply, tokens: int, drafted: int, arrived: float) -> None:
        """`tokens` is how many of the reply's tokens the step added."""
        elapsed = time.monotonic() - arrived
        if tokens == len(reply.tokens):
            self._first_token.observe(elapsed)
            self._prompt.inc(len(reply.request.prompt))
            self._queried.inc(len(reply.request.prompt))
            self._reused.inc(reply.reused)
        self._generated.inc(tokens)
        if drafted:
            self._blocks.inc()
            self._drafted.inc(drafted)
            self._accepted.inc(tokens - 1)
            for position in range(tokens - 1):
                self._accepted_at.labels(self._model_name, position).inc()
        if reply.finish_reason:
            self._finished.labels(self._model_name, reply.finish_reason).inc()
            self._latency.observe(elapsed)

    def render(self, targets: Sequence[Mapping[str, Any]]) -> bytes:
        def total(key: str) -> int:
            return sum(target[key] for target in targets)

        self._running.set(total("running"))
        self._waiting.set(total("waiting"))
        self._cache_usage.set(total("kv_pages_used") / max(total("kv_pages"), 1))
        for target in targets:
            seen = self._preemptions_seen.get(target["replica"], 0)
            self._preempted.inc(max(target["preemptions"] - seen, 0))
            self._preemptions_seen[target["replica"]] = max(target["preemptions"], seen)
        return generate_latest(self._registry)
