"""A stand-in for Serve's controller: it runs the pickled policy inside Serve's factors, delays and bounds."""

import math

from ray.serve import autoscaling_policy
from ray.serve._private.common import DeploymentID
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from leadout.cluster_store import ClusterStore

UPSCALE_DELAY_S = 10
DOWNSCALE_DELAY_S = 120
PICKLED_POLICY = AutoscalingPolicy(policy_function="leadout.autoscale:Autoscaler")


class Deployment:
    def __init__(self, count, min_replicas=0, max_replicas=6, **config):
        self.ready_at = [0] * count  # for each replica, when it has started
        defaults = {
            "target_ongoing_requests": 4,
            "upscale_delay_s": UPSCALE_DELAY_S,
            "downscale_delay_s": DOWNSCALE_DELAY_S,
        }
        self.config = AutoscalingConfig(
            min_replicas=min_replicas, max_replicas=max_replicas, **(defaults | config)
        )

    def scale_to(self, count, ready_at):
        count = min(max(math.ceil(count), self.config.min_replicas), self.config.max_replicas)
        self.ready_at = (self.ready_at + [ready_at] * count)[:count]


class Controller:
    """Calls the policy once for each simulated second."""

    now = 0  # on the class, where the patched clock of Serve's delays reads it

    def __init__(self, max_gpus=None, goals=None, **deployments):
        self.deployments = deployments
        self.max_gpus = max_gpus
        self.goals = goals or {}
        self.start_up_s = 0
        self.gpus_per_target = 1
        self.reported_by_each = {}  # metrics that are not shares of a total, such as costs
        self.num_silent = 0  # running replicas that report no load
        self.history = []
        self.restart()

    def restart(self):
        self.autoscaler = PICKLED_POLICY.get_policy()(self.max_gpus, **self.goals)
        self.state = {}

    @property
    def counts(self):
        return [len(deployment.ready_at) for deployment in self.deployments.values()]

    def run(self, seconds, queued=0, **load):
        """Run under a steady load, which the running replicas share, and return the replica counts."""
        policy = autoscaling_policy._apply_app_level_autoscaling_config(self.autoscaler)
        for _ in range(seconds):
            Controller.now += 1
            contexts = [self._context(name, queued, load) for name in self.deployments]
            decisions, self.state = policy({context.deployment_id: context for context in contexts})
            for key, count in decisions.items():
                self.deployments[key.name].scale_to(count, ready_at=self.now + self.start_up_s)
            self.history.append(self.counts)
        return self.counts

    def wait_for_publisher(self):
        self.autoscaler._publisher._thread.submit(lambda: None).result()

    def stored_changes(self):
        self.wait_for_publisher()
        return ClusterStore("app", "scaling").read().get("autoscaler", [])

    def _context(self, name, queued, load):
        deployment = self.deployments[name]
        key = DeploymentID(name, "app")
        running = [index for index, ready_at in enumerate(deployment.ready_at) if ready_at <= self.now]
        if name == "Drafter":
            queued = 0
        metrics = {
            "gpus": dict.fromkeys(running, self.gpus_per_target),
            "drafter_gpus": dict.fromkeys(running, 1),
        }
        for metric, value in self.reported_by_each.items():
            metrics[metric] = dict.fromkeys(running, value)
        for metric, total in ({"drafting": 0} | load).items():
            metrics[metric] = {index: total / len(running) for index in running[self.num_silent :]}
        return AutoscalingContext(
            deployment_id=key,
            deployment_name=name,
            app_name="app",
            current_num_replicas=len(running),
            target_num_replicas=len(deployment.ready_at),
            running_replicas=running,
            total_num_requests=queued,
            total_queued_requests=queued,
            aggregated_metrics=metrics,
            raw_metrics=None,
            capacity_adjusted_min_replicas=deployment.config.min_replicas,
            capacity_adjusted_max_replicas=deployment.config.max_replicas,
            policy_state=self.state.get(key, {}),
            last_scale_up_time=None,
            last_scale_down_time=None,
            current_time=self.now,
            config=deployment.config,
        )
