"""Serve's controller in simulated time: the real autoscaler, under Serve's own factors, delays and bounds."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from ray.serve import autoscaling_policy as serve
from ray.serve.config import AutoscalingContext

from leadout.autoscale.advisor import Advisor, remove_delays
from leadout.autoscale.journal import Change, Journal
from leadout.tools.simulate.system import System


class SimulatedServeController:
    """Decides the replica counts of a simulation, as Serve's controller does those of a cluster.

    The simulation calls `tick` every `interval` seconds, and starts or stops replicas to match
    `desired_replicas`. `changes` collects what the autoscaler's journal records.
    """

    def __init__(self, system: System) -> None:
        self.interval = system.scaling["Target"].metrics_interval_s
        self.changes: list[Change] = []
        self.desired_replicas = {
            name: config.initial_replicas or config.min_replicas for name, config in system.scaling.items()
        }
        self._scaling = system.scaling
        self._advisor = Advisor(system.max_gpus, system.goals)
        self._journal = Journal()
        self._delay_states: dict[str, dict[str, Any]] = defaultdict(dict)  # Serve's, for each deployment
        self._recent_loads: dict[str, deque[Mapping[str, Any]]] = {}  # for each target

    def tick(
        self, now: float, loads: Mapping[str, Mapping[str, Any]], num_drafters: int, num_queued: int
    ) -> None:
        """Update `desired_replicas` from the running targets' loads and the requests that wait for one."""
        metrics = self._average_loads(loads)
        contexts = {"Target": self._context("Target", now, list(loads), num_queued, metrics)}
        if "Drafter" in self._scaling:
            contexts["Drafter"] = self._context("Drafter", now, list(range(num_drafters)), 0, {})
        advice = self._advisor.advise(contexts)
        self.changes += self._journal.changes(contexts, advice)
        for name, context in contexts.items():
            if advice[name].skip_delay:
                remove_delays(context)
            requested = self._advisor.count_to_request(context, advice[name].replicas)
            self.desired_replicas[name] = self._apply_serve_rules(name, context, requested, now)

    def _apply_serve_rules(self, name: str, context: Any, requested: float, now: float) -> int:
        """Apply Serve's scaling factors, delays and bounds to the count that the autoscaler requests."""
        config = context.config or self._scaling[name]
        num_running = context.current_num_replicas
        count = serve._get_cold_start_scale_up_replicas(context)
        if not count:
            count = serve._apply_scaling_factors(requested, num_running, config)
        if num_running or not count:  # Serve does not delay scaling up from zero
            current = self.desired_replicas[name]
            count, _ = serve._apply_delay_logic(max(count, 0), current, config, self._delay_states[name], now)
        return min(max(count, config.min_replicas), config.max_replicas)

    def _average_loads(self, loads: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, float]]:
        """Record the targets' loads, and return each metric's mean over the look-back period, by target."""
        num_samples = max(round(self._scaling["Target"].look_back_period_s / self.interval), 1)
        self._recent_loads = {
            name: self._recent_loads.get(name) or deque(maxlen=num_samples) for name in loads
        }
        means: dict[str, dict[str, float]] = defaultdict(dict)
        for name, samples in self._recent_loads.items():
            samples.append(loads[name])
            for metric in loads[name]:
                means[metric][name] = sum([sample[metric] for sample in samples]) / len(samples)
        return means

    def _context(self, name: str, now: float, running: list[Any], queued: int, metrics: Any) -> Any:
        """What Serve would pass to the autoscaling policy about one deployment."""
        config = self._scaling[name]
        unused: Any = dict.fromkeys(["raw_metrics", "last_scale_up_time", "last_scale_down_time"])
        return AutoscalingContext(
            deployment_id=serve.DeploymentID(name),
            deployment_name=name,
            app_name=None,
            current_num_replicas=len(running),
            target_num_replicas=self.desired_replicas[name],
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
