"""Fills in what a config file leaves out, wherever Serve's own default would not suit an LLM server."""

from collections.abc import Mapping
from typing import Any, get_type_hints

from ray.serve.config import AutoscalingConfig

from leadout.autoscale import Autoscaler
from leadout.autoscale.capacity import LatencyGoals
from leadout.config.schema import deployments_by_name
from leadout.config.settings import router_settings
from leadout.config.validation import Tree, normalize, validate
from leadout.engine.config import EngineSettings
from leadout.errors import StartupError

_DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_PAIR_LARGEST_BLOCK = 16
DEFAULT_HTTP_OPTIONS: Tree = {"host": "127.0.0.1", "port": 8000}
DEFAULT_DRAIN_LIMIT_S = 60
# The Router outlives the Target, or it would cut off replies that the Target is still allowed to finish.
ROUTER_EXTRA_DRAIN_S = 5

_AUTOSCALER_PATH = "leadout.autoscale:Autoscaler"
# Serve's own defaults suit short requests: two to a replica, and ten minutes before scaling down.
_DEFAULT_AUTOSCALING = {
    "target_ongoing_requests": 8,
    "upscale_delay_s": 10,
    "downscale_delay_s": 120,
    "metrics_interval_s": 2,
    "look_back_period_s": 10,
}
_MAX_SLOT_USE = 0.75  # of `max_num_seqs`, on average, so that a request seldom waits for a slot


def default_args(overrides: Mapping[str, Any]) -> Tree:
    """Return the `args` of the default pair, for `overrides` to be laid over when there is no config file."""
    speculative: Tree = {"method": "draft_model", "model": _DEFAULT_DRAFTER}
    changes_pair = "model" in overrides or "model" in (overrides.get("speculative_config") or {})
    if not changes_pair:
        speculative["num_speculative_tokens"] = _DEFAULT_PAIR_LARGEST_BLOCK
    return {"model": _DEFAULT_TARGET, "speculative_config": speculative}


def fill_in_defaults(application: Tree, settings: EngineSettings) -> None:
    """Complete an application in place, so that it lists exactly the deployments that `settings` need."""
    policy = _autoscaling_policy(application)

    names = ["Router", "Target"]
    if settings.has_drafter_actor:
        names.append("Drafter")
    listed = deployments_by_name(application)
    deployments = {}
    for name in names:
        defaults = _autoscaling_defaults(name, policy, settings)
        deployments[name] = _with_replica_bounds(listed.get(name, {"name": name}), defaults)
    if settings.learn:
        deployments["Trainer"] = _trainer_deployment(listed.get("Trainer", {"name": "Trainer"}))
    _fill_in_user_config(deployments["Router"])
    _fill_in_drain_limits(deployments["Router"], deployments["Target"])

    application.setdefault("name", "leadout")
    application["autoscaling_policy"] = policy
    application["deployments"] = list(deployments.values())


def default_drafter_deployment() -> Tree:
    """Return the Drafter deployment as it is filled in for a file that gives it no options."""
    return _with_replica_bounds({"name": "Drafter"}, _DEFAULT_AUTOSCALING)


def _trainer_deployment(deployment: Tree) -> Tree:
    """Complete the Trainer's options. There is one Trainer, or none while others need its GPU."""
    if "num_replicas" not in deployment:
        deployment = {"autoscaling_config": {"min_replicas": 0, "max_replicas": 1}} | deployment
    deployment = _with_replica_bounds(deployment, _DEFAULT_AUTOSCALING)
    if deployment["autoscaling_config"].get("max_replicas", 1) > 1:
        raise StartupError("There can be only one Trainer. Leave its replica counts out.")
    return deployment


def _autoscaling_policy(application: Tree) -> Tree:
    """Return the application's `autoscaling_policy`, by default leadout's, with its arguments checked."""
    policy = {"policy_function": _AUTOSCALER_PATH} | application.get("autoscaling_policy", {})
    if policy["policy_function"] != _AUTOSCALER_PATH or "policy_kwargs" not in policy:
        return policy

    path = "autoscaling_policy.policy_kwargs"
    parameter_types = get_type_hints(Autoscaler.__init__)
    del parameter_types["return"]
    policy["policy_kwargs"] = normalize(policy["policy_kwargs"], parameter_types, path)
    try:
        Autoscaler(**policy["policy_kwargs"])
    except (TypeError, ValueError) as error:
        raise StartupError(f"{path}: {error}") from error
    return policy


def _autoscaling_defaults(name: str, policy: Tree, settings: EngineSettings) -> Tree:
    """Return the defaults of a deployment's `autoscaling_config`.

    With a latency goal, that decides how many requests a target has, so queue depth only guards its slots.
    """
    options = policy.get("policy_kwargs", {})
    has_goal = any(options.get(key) for key in LatencyGoals._fields)
    if name == "Target" and has_goal:
        depth = max(int(_MAX_SLOT_USE * settings.max_num_seqs), 1)
        return _DEFAULT_AUTOSCALING | {"target_ongoing_requests": depth}
    return _DEFAULT_AUTOSCALING


def _with_replica_bounds(deployment: Tree, defaults: Tree) -> Tree:
    """Give a deployment a full `autoscaling_config`, since Serve hides any other from the autoscaler."""
    name = deployment["name"]
    if not deployment.get("autoscaling_config"):
        deployment.pop("autoscaling_config", None)
        if name == "Router" and deployment.get("num_replicas") != "auto":
            return deployment
        count = deployment.pop("num_replicas", 1)
        if count == "auto":
            raise StartupError(f"{name}.num_replicas: give a number, or an autoscaling_config with bounds.")
        deployment["autoscaling_config"] = {"min_replicas": count, "max_replicas": count}

    path = f"{name}.autoscaling_config"
    autoscaling = defaults | validate(Tree, deployment["autoscaling_config"], path)
    checked = validate(AutoscalingConfig, autoscaling, path)
    if name != "Drafter" and not checked.initial_replicas and not checked.min_replicas:
        autoscaling["initial_replicas"] = 1  # or start-up would wait for it for ever
    return deployment | {"autoscaling_config": autoscaling}


def _fill_in_user_config(router: Tree) -> None:
    # Serve tells a running Router of a change only when there is a user_config.
    user_config = router.setdefault("user_config", {})
    if router_settings(user_config).policy == "off":
        user_config["policy"] = "off"  # YAML may have read it as False


def _fill_in_drain_limits(router: Tree, target: Tree) -> None:
    target_limit_s = target.setdefault("graceful_shutdown_timeout_s", DEFAULT_DRAIN_LIMIT_S)
    router_limit_s = router.setdefault("graceful_shutdown_timeout_s", target_limit_s + ROUTER_EXTRA_DRAIN_S)
    if router_limit_s <= target_limit_s:
        raise StartupError(
            f"Router.graceful_shutdown_timeout_s must be above the Target's, which is {target_limit_s:g}. "
            "Leave it out, and it follows."
        )
