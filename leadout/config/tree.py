"""A whole Serve config, with our defaults filled in."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from ray.runtime_env import RuntimeEnv
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

from leadout.autoscale import Autoscaler
from leadout.config.reading import read
from leadout.config.settings import ARGS, Device, RouterSettings, engine_settings, router_settings
from leadout.config.validation import Tree, conform, keys_of, refuse_unknown, validate
from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.errors import StartupError

IMPORT_PATH, AUTOSCALER = "leadout:build_app", "leadout.autoscale:Autoscaler"
DRAIN_LIMIT_S = 60
_ROUTER_LINGERS_S = 5  # or it would cut off replies that their Target is still allowed to finish

_DEFAULT_ARGS: Tree = {
    "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "speculative_config": {"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
}
# Serve's own defaults suit short requests: two to a replica, and ten minutes before scaling down.
_SCALING_DEFAULTS = {
    "target_ongoing_requests": 8,
    "upscale_delay_s": 10,
    "downscale_delay_s": 120,
    "metrics_interval_s": 2,
    "look_back_period_s": 10,
}
_OPEN_BLOCKS = {
    "autoscaling_policy": AutoscalingPolicy,
    "resources": dict[str, float],
    "runtime_env": dict.fromkeys(sorted(RuntimeEnv.known_fields), Any) | {"env_vars": dict[str, str]},
    "fallback_strategy": list[dict[str, dict[str, str]]],
}


@dataclass(frozen=True)
class Config:
    """A complete Serve config that holds our application."""

    tree: Tree
    settings: EngineSettings

    @classmethod
    def load(
        cls, path: Path | None, args: Mapping[str, Any] = {}, http_options: Mapping[str, Any] = {}
    ) -> "Config":
        """`args` and `http_options` override the file. With no file, they override the default pair."""
        return cls.parse(read(path) if path else _DEFAULT_ARGS, args, http_options)

    @classmethod
    def parse(
        cls, tree: Tree, args: Mapping[str, Any] = {}, http_options: Mapping[str, Any] = {}
    ) -> "Config":
        tree = as_written(tree)
        tree["http_options"] = {
            "host": "127.0.0.1",
            "port": 8000,
            **tree.get("http_options", {}),
            **http_options,
        }
        if not 0 < validate(int, tree["http_options"]["port"], "http_options.port") < 1 << 16:
            raise StartupError("http_options.port must be from 1 to 65535.")
        application = our_application(tree)
        application["args"] = _override(application.get("args", {}), args)
        if isinstance(speculative := application["args"].get("speculative_config"), dict):
            application["args"]["speculative_config"] = with_checkpoint_defaults(speculative)
        settings = engine_settings(application["args"])
        _complete(application, settings)
        validate(ServeDeploySchema, copy.deepcopy(tree), "")
        return cls(tree, settings)

    @property
    def application(self) -> Tree:
        return our_application(self.tree)

    @property
    def application_names(self) -> list[str]:
        return [each.get("name", "default") for each in self.tree["applications"]]

    @property
    def deployments(self) -> dict[str, Tree]:
        return {each["name"]: each for each in self.application["deployments"]}

    @property
    def device(self) -> Device:
        return self.application["args"].get("device", "auto")

    @property
    def max_gpus(self) -> float | None:
        return self.application["autoscaling_policy"].get("policy_kwargs", {}).get("max_gpus")

    def replicas(self, name: str) -> range:
        """From the count that a deployment starts with to the most that it may reach."""
        deployment = self.deployments[name]
        if "autoscaling_config" not in deployment:
            return range(count := deployment.get("num_replicas", 1), count + 1)
        scaling = validate(AutoscalingConfig, deployment["autoscaling_config"], name)
        return range(scaling.initial_replicas or scaling.min_replicas, scaling.max_replicas + 1)


def as_written(tree: Tree) -> Tree:
    """A copy in Serve's layout whose keys are all known. Nothing has been filled in."""
    if "applications" not in tree and not tree.keys() & keys_of(ServeDeploySchema).keys():
        refuse_unknown(tree, [*ARGS, "applications"], "")
        tree = {"applications": [{"name": "leadout", "import_path": IMPORT_PATH, "args": tree}]}
    tree = conform(tree, ServeDeploySchema, "", _OPEN_BLOCKS | {"deployments": Any})
    application = our_application(tree)
    if "args" in application:
        application["args"] = conform(application["args"], ARGS, "args")
    listed = validate(list[Tree], application.get("deployments", []), "deployments")
    application["deployments"] = [_deployment_as_written(each) for each in listed]
    if repeated := [name for name, count in Counter(each["name"] for each in listed).items() if count > 1]:
        raise StartupError(f"deployments: {repeated[0]} is repeated.")
    validate(ServeApplicationSchema, copy.deepcopy(application), "")
    return tree


def our_application(tree: Tree) -> Tree:
    applications = tree.get("applications")
    ours = [
        each
        for each in (applications if isinstance(applications, list) else [])
        if isinstance(each, dict) and str(each.get("import_path")).replace(".", ":") == IMPORT_PATH
    ]
    if len(ours) != 1:
        raise StartupError(f"applications must list exactly one with `import_path: {IMPORT_PATH}`.")
    return ours[0]


def _deployment_as_written(deployment: Tree) -> Tree:
    name = deployment.get("name", "deployments")
    deployment = conform(deployment, DeploymentSchema, name, _OPEN_BLOCKS | {"user_config": RouterSettings})
    refuse_unknown(
        [deployment.get("name", "one with no name")], ["Router", "Target", "Drafter"], "deployments"
    )
    if name != "Router" and deployment.get("user_config"):
        raise StartupError(f"{name}.user_config has no use. Move it to the Router.")
    if name == "Target" and "request_router_config" in deployment:
        raise StartupError(
            "Target.request_router_config would replace the Router's choice of target. Remove it."
        )
    validate(DeploymentSchema, copy.deepcopy(deployment), name)
    return deployment


def _override(args: Mapping[str, Any], overrides: Mapping[str, Any]) -> Tree:
    """What was chosen for one model does not carry over to another: its name, revision and drafter."""
    kept = _without(args, "served_model_name", "revision") if "model" in overrides else dict(args)
    old, new = kept.pop("speculative_config", None) or {}, overrides.get("speculative_config")
    if new is None:
        return (
            kept | dict(overrides) | ({"speculative_config": old} if old and "model" not in overrides else {})
        )
    new = with_checkpoint_defaults(new) if "method" not in new else new
    method = with_checkpoint_defaults(old).get("method", SpeculativeSettings.method)
    if new.get("method", method) != method:
        old = {}
    elif "model" in overrides or "model" in new:
        old = _without(old, "model", "revision")
    return kept | dict(overrides) | {"speculative_config": old | new}


def _without(settings: Mapping[str, Any], *keys: str) -> Tree:
    return {key: value for key, value in settings.items() if key not in keys}


def _complete(application: Tree, settings: EngineSettings) -> None:
    policy = {"policy_function": AUTOSCALER} | application.get("autoscaling_policy", {})
    if policy["policy_function"] == AUTOSCALER and "policy_kwargs" in policy:
        where, known = "autoscaling_policy.policy_kwargs", get_type_hints(Autoscaler.__init__)
        policy["policy_kwargs"] = conform(policy["policy_kwargs"], _without(known, "return"), where)
        try:
            Autoscaler(**policy["policy_kwargs"])
        except (TypeError, ValueError) as error:
            raise StartupError(f"{where}: {error}") from error
    listed = {each["name"]: each for each in application["deployments"]}
    names = ["Router", "Target", "Drafter"] if settings.has_drafter_actor else ["Router", "Target"]
    router, target, *_ = deployments = [_bounded(listed.get(name, {"name": name})) for name in names]
    # Serve tells a running Router of a change only when there is a user_config.
    if router_settings(router.setdefault("user_config", {})).policy == "off":
        router["user_config"]["policy"] = "off"
    drain_limit = target.setdefault("graceful_shutdown_timeout_s", DRAIN_LIMIT_S)
    if router.setdefault("graceful_shutdown_timeout_s", drain_limit + _ROUTER_LINGERS_S) <= drain_limit:
        raise StartupError(
            f"Router.graceful_shutdown_timeout_s must be above the Target's, which is {drain_limit:g}. "
            "Leave it out, and it follows."
        )
    application.setdefault("name", "leadout")
    application.update(autoscaling_policy=policy, deployments=deployments)


def _bounded(deployment: Tree) -> Tree:
    name = deployment["name"]
    if not deployment.get("autoscaling_config"):
        deployment.pop("autoscaling_config", None)
        if name == "Router" and deployment.get("num_replicas") != "auto":
            return deployment
        # Serve shows the policy only those deployments that have bounds.
        count = deployment.pop("num_replicas", 1)
        if count == "auto":
            raise StartupError(f"{name}.num_replicas: give a number, or an autoscaling_config with bounds.")
        deployment["autoscaling_config"] = {"min_replicas": count, "max_replicas": count}
    where = f"{name}.autoscaling_config"
    bounds = _SCALING_DEFAULTS | validate(Tree, deployment["autoscaling_config"], where)
    scaling = validate(AutoscalingConfig, bounds, where)
    if name != "Drafter" and not (scaling.initial_replicas or scaling.min_replicas):
        bounds["initial_replicas"] = 1  # or start-up would wait for it for ever
    return deployment | {"autoscaling_config": bounds}
