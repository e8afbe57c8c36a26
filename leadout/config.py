"""The operator's file: a Ray Serve config, or its `args` alone. Validated, and completed here."""

import copy
import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from leadout.autoscale import Autoscaler
from leadout.engine.settings import EngineSettings, SpeculativeSettings
from leadout.errors import StartupError
from leadout.policy.admission import PolicyName, Row

Tree = dict[str, Any]
T = TypeVar("T")

_DEFAULT_ARGS: Tree = {
    "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "speculative_config": {"method": "draft_model", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
}
_IMPORT_PATH, _AUTOSCALER = "leadout:build_app", "leadout.autoscale:Autoscaler"
# Serve's own defaults suit short requests: two to a replica, and ten minutes before scaling down.
_SCALING_DEFAULTS = {
    "target_ongoing_requests": 8,
    "upscale_delay_s": 10,
    "downscale_delay_s": 120,
    "metrics_interval_s": 2,
    "look_back_period_s": 10,
}


class RouterSettings(BaseModel):
    """The Router's `user_config`, which applies live."""

    model_config = ConfigDict(extra="forbid")

    policy: PolicyName | None = None
    table: list[Row] = Field(default_factory=list)

    @field_validator("policy", mode="before")
    @classmethod
    def _read_bare_off(cls, value: object) -> object:
        return "off" if value is False else value  # YAML reads a bare `off` as a boolean

    @field_validator("table")
    @classmethod
    def _refuse_unreachable_rows(cls, rows: list[Row]) -> list[Row]:
        if any(row.max_depth >= following.max_depth for row, following in pairwise(rows)):
            raise ValueError("max_depth must rise from row to row")
        return rows


@dataclass(frozen=True)
class Config:
    """A complete Serve config that holds our application."""

    tree: Tree
    settings: EngineSettings

    @classmethod
    def load(cls, path: Path | None, args: Mapping[str, Any], http_options: Mapping[str, Any]) -> "Config":
        """`args` and `http_options` override the file. With no file, they override the default pair."""
        tree = _read(path) if path else copy.deepcopy(_DEFAULT_ARGS)
        if not tree.keys() & ServeDeploySchema.model_fields.keys():
            tree = {"applications": [{"name": "leadout", "import_path": _IMPORT_PATH, "args": tree}]}
        _validate(ServeDeploySchema, tree, "")
        _refuse_unknown(tree, ServeDeploySchema.model_fields, "")
        tree["http_options"] = {
            "host": "127.0.0.1",
            "port": 8000,
            **tree.get("http_options", {}),
            **http_options,
        }
        _refuse_unknown(tree["http_options"], HTTPOptionsSchema.model_fields, "http_options")
        application = _our_application(tree)
        application["args"] = _override(application.get("args", {}), args)
        settings = engine_settings(application["args"])
        _complete(application, settings)
        _validate(ServeDeploySchema, tree, "")
        return cls(tree, settings)

    @property
    def application(self) -> Tree:
        return _our_application(self.tree)

    def replicas(self, name: str) -> range:
        """From the count that a deployment starts with to the most that it may reach."""
        deployment = next(each for each in self.application["deployments"] if each["name"] == name)
        if "autoscaling_config" not in deployment:
            return range(count := int(deployment.get("num_replicas", 1)), count + 1)
        scaling = AutoscalingConfig(**deployment["autoscaling_config"])
        return range(scaling.initial_replicas or scaling.min_replicas, scaling.max_replicas + 1)


def engine_settings(args: Mapping[str, Any]) -> EngineSettings:
    _refuse_unknown(args, [field.name for field in fields(EngineSettings)], "args")
    if isinstance(speculative := args.get("speculative_config"), dict):
        _refuse_unknown(
            speculative, [field.name for field in fields(SpeculativeSettings)], "speculative_config"
        )
    return _validate(EngineSettings, args, "args")


def router_settings(user_config: Any) -> RouterSettings:
    return _validate(RouterSettings, user_config or {}, "Router.user_config")


def _read(path: Path) -> Tree:
    try:
        with path.open("rb") as file:
            tree = yaml.load(file, _Loader)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise StartupError(f"{path} must hold keys and values, such as `model: NAME`.")
    return tree


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value} is repeated", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


def _our_application(tree: Tree) -> Tree:
    ours = [each for each in tree["applications"] if each["import_path"].replace(".", ":") == _IMPORT_PATH]
    if len(ours) != 1:
        raise StartupError(f"applications must hold exactly one with `import_path: {_IMPORT_PATH}`.")
    return ours[0]


def _override(args: Mapping[str, Any], overrides: Mapping[str, Any]) -> Tree:
    """What was chosen for one model does not carry over to another: its name, revision and drafter."""
    kept = _without(args, "served_model_name", "revision") if "model" in overrides else dict(args)
    old, new = kept.pop("speculative_config", {}), overrides.get("speculative_config")
    if new is None:
        return kept | dict(overrides) | ({} if "model" in overrides else {"speculative_config": old or None})
    method = old.get("method", "draft_model") if isinstance(old, dict) else None
    if method is None or new.get("method", method) != method:
        old = {}
    elif "model" in overrides or "model" in new:
        old = _without(old, "model", "revision")
    return kept | dict(overrides) | {"speculative_config": old | new}


def _without(settings: Mapping[str, Any], *keys: str) -> Tree:
    return {key: value for key, value in settings.items() if key not in keys}


def _complete(application: Tree, settings: EngineSettings) -> None:
    _refuse_unknown(application, ServeApplicationSchema.model_fields, "applications")
    policy = application.get("autoscaling_policy") or {"policy_function": _AUTOSCALER}
    if policy.get("policy_function") == _AUTOSCALER:
        try:
            Autoscaler(**policy.get("policy_kwargs") or {})
        except (TypeError, ValueError) as error:
            raise StartupError(f"autoscaling_policy.policy_kwargs: {error}") from error
    listed = {each["name"]: dict(each) for each in application.get("deployments", [])}
    _refuse_unknown(listed, ["Router", "Target", "Drafter"], "deployments")
    names = ["Router", "Target", "Drafter"] if settings.has_drafter_actor else ["Router", "Target"]
    deployments = [_complete_deployment(listed.get(name, {"name": name})) for name in names]
    router_settings(deployments[0].get("user_config"))
    application.setdefault("name", "leadout")
    application.update(autoscaling_policy=policy, deployments=deployments)


def _complete_deployment(deployment: Tree) -> Tree:
    name = deployment["name"]
    _refuse_unknown(deployment, DeploymentSchema.model_fields, name)
    if not deployment.get("autoscaling_config"):
        deployment.pop("autoscaling_config", None)
        if name == "Router" and deployment.get("num_replicas") != "auto":
            return deployment
        # Serve shows the policy only those deployments that have bounds.
        count = deployment.pop("num_replicas", None) or 1
        if count == "auto":
            raise StartupError(f"{name}.num_replicas: give a number, or an autoscaling_config with bounds.")
        deployment["autoscaling_config"] = {"min_replicas": count, "max_replicas": count}
    where = f"{name}.autoscaling_config"
    _refuse_unknown(deployment["autoscaling_config"], AutoscalingConfig.model_fields, where)
    deployment["autoscaling_config"] = _SCALING_DEFAULTS | deployment["autoscaling_config"]
    scaling = _validate(AutoscalingConfig, deployment["autoscaling_config"], where)
    if name != "Drafter" and not (scaling.initial_replicas or scaling.min_replicas):
        deployment["autoscaling_config"]["initial_replicas"] = 1  # or start-up would wait for it for ever
    return deployment


def _refuse_unknown(given: Iterable[Any], known: Collection[str], where: str) -> None:
    """Serve drops a misspelt key without a word."""
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(str(key), known, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(known)}."
            raise StartupError(f"{where or 'config'}: {key} is not known. {hint}")


def _validate(kind: type[T], value: Any, where: str) -> T:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in (where, *first["loc"]) if part != "")
        raise StartupError(f"{key or 'config'}: {first['msg'].removeprefix('Value error, ')}") from error
