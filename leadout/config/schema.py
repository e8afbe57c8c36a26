"""Brings a config file into Serve's layout and checks its keys, without filling in any default."""

import copy
from collections import Counter
from typing import Any

from ray.runtime_env import RuntimeEnv
from ray.serve.config import AutoscalingPolicy
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

from leadout.config.settings import ARGS, RouterSettings
from leadout.config.validation import Tree, field_types, normalize, refuse_unknown, validate
from leadout.errors import StartupError

IMPORT_PATH = "leadout:build_app"

_DEPLOYMENT_NAMES = ["Router", "Target", "Drafter", "Trainer"]
# Serve declares these blocks as plain dicts, so their keys would go unchecked.
_UNTYPED_BLOCKS = {
    "autoscaling_policy": AutoscalingPolicy,
    "resources": dict[str, float],
    "runtime_env": dict.fromkeys(sorted(RuntimeEnv.known_fields), Any) | {"env_vars": dict[str, str]},
    "fallback_strategy": list[dict[str, dict[str, str]]],
}


def normalize_serve_config(tree: Tree) -> Tree:
    """Return a checked copy of a config file. One that holds only `args` is wrapped in an application."""
    if tree.keys().isdisjoint(field_types(ServeDeploySchema)):
        refuse_unknown(tree, [*ARGS, "applications"], "")
        tree = {"applications": [{"name": "leadout", "import_path": IMPORT_PATH, "args": tree}]}
    # Deployments are checked one by one below, so that an error names the deployment and not its index.
    tree = normalize(tree, ServeDeploySchema, "", _UNTYPED_BLOCKS | {"deployments": Any})

    application = find_application(tree)
    if "args" in application:
        application["args"] = normalize(application["args"], ARGS, "args")
    deployments = validate(list[Tree], application.get("deployments", []), "deployments")
    application["deployments"] = [_normalize_deployment(deployment) for deployment in deployments]
    for name, count in Counter(deployment["name"] for deployment in deployments).items():
        if count > 1:
            raise StartupError(f"deployments: {name} is repeated.")
    validate(ServeApplicationSchema, copy.deepcopy(application), "")
    return tree


def normalize_other_application(application: Any) -> Tree:
    """Return a checked copy of an application that is not leadout's. Its deployments are Serve's to check."""
    if not isinstance(application, dict):
        raise StartupError("It must hold keys and values, such as `import_path`.")
    application = normalize(application, ServeApplicationSchema, "", _UNTYPED_BLOCKS | {"deployments": Any})
    validate(ServeApplicationSchema, copy.deepcopy(application), "")
    return application


def find_application(tree: Tree) -> Tree:
    """Return leadout's entry in the `applications` of a Serve config, which may list others too."""
    applications = tree.get("applications")
    if isinstance(applications, list):
        matches = [application for application in applications if imports_leadout(application)]
        if len(matches) == 1:
            return matches[0]
    raise StartupError(f"applications must list exactly one with `import_path: {IMPORT_PATH}`.")


def deployments_by_name(application: Tree) -> dict[str, Tree]:
    return {deployment["name"]: deployment for deployment in application.get("deployments", [])}


def imports_leadout(application: Any) -> bool:
    """Whether an entry of `applications` is one of leadout's."""
    if not isinstance(application, dict):
        return False
    # Serve takes both `module:name` and `module.name`.
    return str(application.get("import_path")).replace(".", ":") == IMPORT_PATH


def _normalize_deployment(deployment: Tree) -> Tree:
    name = deployment.get("name", "deployments")
    key_schemas = _UNTYPED_BLOCKS | {"user_config": RouterSettings}
    deployment = normalize(deployment, DeploymentSchema, name, key_schemas)
    refuse_unknown([deployment.get("name", "one with no name")], _DEPLOYMENT_NAMES, "deployments")
    if name != "Router" and deployment.get("user_config"):
        raise StartupError(f"{name}.user_config has no use. Move it to the Router.")
    if name == "Target" and "request_router_config" in deployment:
        raise StartupError(
            "Target.request_router_config has no effect, since the Router chooses the target. Remove it."
        )
    validate(DeploymentSchema, copy.deepcopy(deployment), name)
    return deployment
