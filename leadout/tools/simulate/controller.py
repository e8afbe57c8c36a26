"""Serve's controller in simulated time: the real autoscaler, in Serve's own factors, delays and bounds."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from ray.serve import autoscaling_policy as serve
from ray.serve.config import AutoscalingContext

from leadout.autoscale.advisor import Advisor
from leadout.autoscale.journal import Change, Journal
from leadout.tools.simulate.system import System


class Controller:
    def __init__(self, system: System) -> None:
        self._scaling, self._advisor, self._journal = system.scaling, Advisor(system.max_gpus), Journal()
        self._timers: dict[str, dict[str, Any]] = defaultdict(dict)
        self._samples: dict[str, deque[Mapping[str, Any]]] = {}
        self.period = system.scaling["Target"].metrics_interval_s
        self.changes: list[Change] = []
        self.wanted = {
            name: pool.initial_replicas or pool.min_replicas for name, pool in self._scaling.items()
        }

    def tick(self, now: float, loads: Mapping[str, Mapping[str, Any]], drafters: int, queued: int) -> None:
        """`loads` are those of the running targets, and `queued` requests wait for one."""
        contexts = {"Target": self._context("Target", now, [*loads], queued, self._averaged(loads))}
        if "Drafter" in self._scaling:
            contexts["Drafter"] = self._context("Drafter", now, [*range(drafters)], 0, {})
        asks = self._advisor.advise(contexts)
        self.changes += self._journal.changes(contexts, asks)
        for name, context in contexts.items():
            proposal, running = self._advisor.proposal(context, asks[name]), context.current_num_replicas
            config, timers = context.config or self._scaling[name], self._timers[name]
            cold_start = serve._get_cold_start_scale_up_replicas(context)
            count = cold_start or serve._apply_scaling_factors(proposal, running, config)
            if running or not count:  # from none running, Serve does not wait
                count, _ = serve._apply_delay_logic(max(count, 0), self.wanted[name], config, timers, now)
            self.wanted[name] = min(max(count, config.min_replicas), config.max_replicas)

    def _averaged(self, loads: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, float]]:
        kept = max(round(self._scaling["Target"].look_back_period_s / self.period), 1)
        self._samples = {name: self._samples.get(name) or deque(maxlen=kept) for name in loads}
        metrics: dict[str, dict[str, float]] = defaultdict(dict)
        for name, samples in self._samples.items():
            samples.append(loads[name])
            for metric in loads[name]:
                metrics[metric][name] = sum([sample[metric] for sample in samples]) / len(samples)
        return metrics

    def _context(self, name: str, now: float, running: list[Any], queued: int, metrics: Any) -> Any:
        config = self._scaling[name]
        unused: Any = dict.fromkeys(["raw_metrics", "last_scale_up_time", "last_scale_down_time"])
        return AutoscalingContext(
            deployment_id=serve.DeploymentID(name),
            deployment_name=name,
            app_name=None,
            current_num_replicas=len(running),
            target_num_replicas=self.wanted[name],
            running_replicas=running,
            total_num_requests=queued,
            total_queued_requests=queued,
            aggregated_metrics=metrics,
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state={},
            current_time=now,
            config=config,
            **unused,
        )
