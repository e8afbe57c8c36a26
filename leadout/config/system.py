"""`SystemConfig`: all that one config file runs, which is one model or more, and any other applications."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ray.serve.schema import ServeDeploySchema

from leadout.config.defaults import default_args
from leadout.config.schema import IMPORT_PATH, imports_leadout, normalize_other_application
from leadout.config.serve_config import Config
from leadout.config.validation import Tree, validate
from leadout.config.yaml_file import read_yaml
from leadout.errors import StartupError

# The first part of each path under a model's route prefix. An application there would take those requests.
_ROUTE_ROOTS = ("v1", "health", "metrics", "status", "tokenize", "detokenize")


@dataclass(frozen=True)
class SystemConfig:
    """A whole Serve config. Each model is a `Config` of its own, with the file's top-level keys."""

    models: list[Config]
    other_applications: list[Tree] = field(default_factory=list)

    @classmethod
    def load(
        cls, path: Path | None, args: Mapping[str, Any] = {}, http_options: Mapping[str, Any] = {}
    ) -> "SystemConfig":
        """Read a config file, or with no path take the default models. The other arguments override it."""
        tree = read_yaml(path) if path else default_args(args)
        return cls.parse(tree, args, http_options)

    @classmethod
    def parse(
        cls, tree: Tree, args: Mapping[str, Any] = {}, http_options: Mapping[str, Any] = {}
    ) -> "SystemConfig":
        """Validate and complete a copy of `tree`. `args` and `http_options` override its own."""
        applications = tree.get("applications")
        if not isinstance(applications, list) or len(applications) < 2:
            return cls([Config.parse(tree, args, http_options)])

        ours = [application for application in applications if imports_leadout(application)]
        if not ours:
            raise StartupError(f"applications must list at least one with `import_path: {IMPORT_PATH}`.")
        if args and len(ours) > 1:
            flag = "--" + next(iter(args)).replace("_", "-")
            raise StartupError(
                f"The file has {len(ours)} models, so {flag} is ambiguous. Set it in the file."
            )

        models = []
        others = []
        for index, application in enumerate(applications):
            try:
                if imports_leadout(application):
                    models.append(Config.parse(tree | {"applications": [application]}, args, http_options))
                else:
                    others.append(normalize_other_application(application))
            except StartupError as error:
                name = application.get("name") if isinstance(application, dict) else None
                raise StartupError(f"In the application {name or index + 1}: {error}") from error

        system = cls(models, others)
        require_distinct_routes(system.applications)
        validate(ServeDeploySchema, copy.deepcopy(system.tree), "")
        return system

    @property
    def tree(self) -> Tree:
        """The config as it is submitted to Serve."""
        tree = self.models[0].tree | {"applications": self.applications}
        # Placing asks for the head alone on behalf of one model, which must not hold for another's Routers.
        if any(model.tree.get("proxy_location") != tree.get("proxy_location") for model in self.models):
            tree["proxy_location"] = "EveryNode"
        return tree

    @property
    def applications(self) -> list[Tree]:
        return [model.application for model in self.models] + self.other_applications

    @property
    def application_names(self) -> list[str]:
        return [application_name(application) for application in self.applications]

    @property
    def http_options(self) -> Tree:
        return self.models[0].http_options

    def with_models(self, models: Iterable[Config]) -> "SystemConfig":
        return replace(self, models=list(models))

    def set_option(self, key: str, value: Any) -> None:
        """Set a top-level key of the config, such as `http_options`."""
        for model in self.models:
            model.tree[key] = copy.deepcopy(value)


def application_name(application: Tree) -> str:
    return application.get("name", "default")


def require_distinct_routes(applications: Sequence[Tree]) -> None:
    """Refuse a name or a route prefix that is used twice, and a prefix that hides a model's routes."""
    for name, count in Counter(map(application_name, applications)).items():
        if count > 1:
            raise StartupError(f"Two applications are named {name}. Give each a `name` of its own.")

    names_by_prefix: dict[str, str] = {}
    for application in applications:
        name = application_name(application)
        prefix = application.get("route_prefix", "/")
        if prefix in names_by_prefix:
            raise StartupError(
                f"The applications {names_by_prefix[prefix]} and {name} both have the route prefix {prefix}. "
                "Give each a `route_prefix` of its own."
            )
        if prefix is not None:
            names_by_prefix[prefix] = name

    for model in filter(imports_leadout, applications):
        model_prefix = model.get("route_prefix", "/")
        if model_prefix is None:
            continue
        roots = tuple(f"{model_prefix.rstrip('/')}/{root}/" for root in _ROUTE_ROOTS)
        for prefix, name in names_by_prefix.items():
            if f"{prefix}/".startswith(roots):
                raise StartupError(
                    f"The route prefix {prefix} of {name} would take requests that are for "
                    f"{application_name(model)}. Choose another."
                )
