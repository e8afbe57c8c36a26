"""`Config`: a Ray Serve config with one model, that has been validated and completed."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema

from leadout.config.defaults import DEFAULT_HTTP_OPTIONS, default_args, fill_in_defaults
from leadout.config.overrides import override_args
from leadout.config.schema import deployments_by_name, find_application, normalize_serve_config
from leadout.config.settings import Device, engine_settings
from leadout.config.validation import Tree, validate
from leadout.config.yaml_file import read_yaml
from leadout.engine.config import EngineSettings, with_checkpoint_defaults
from leadout.errors import StartupError


@dataclass(frozen=True)
class Config:
    """A Serve config that holds one application of leadout's, with every default filled in."""

    tree: Tree  # as it is submitted to Serve
    settings: EngineSettings  # the application's `args`

    @classmethod
    def load(
        cls, path: Path | None, args: Mapping[str, Any] = {}, http_options: Mapping[str, Any] = {}
    ) -> "Config":
        """Read a config file, or with no path take the default models. The other arguments override it."""
        tree = read_yaml(path) if path else default_args(args)
        return cls.parse(tree, args, http_options)

    @classmethod
    def parse(
        cls, tree: Tree, args: Mapping[str, Any] = {}, http_options: Mapping[str, Any] = {}
    ) -> "Config":
        """Validate and complete a copy of `tree`. `args` and `http_options` override its own."""
        tree = normalize_serve_config(tree)

        tree["http_options"] = {**DEFAULT_HTTP_OPTIONS, **tree.get("http_options", {}), **http_options}
        port = validate(int, tree["http_options"]["port"], "http_options.port")
        if not 1 <= port <= 65535:
            raise StartupError("http_options.port must be from 1 to 65535.")

        application = find_application(tree)
        application["args"] = override_args(application.get("args", {}), args)
        speculative = application["args"].get("speculative_config")
        if isinstance(speculative, dict):
            application["args"]["speculative_config"] = with_checkpoint_defaults(speculative)
        settings = engine_settings(application["args"])

        fill_in_defaults(application, settings)
        validate(ServeDeploySchema, copy.deepcopy(tree), "")
        return cls(tree, settings)

    @property
    def http_options(self) -> Tree:
        return self.tree["http_options"]

    @property
    def application(self) -> Tree:
        """leadout's entry in `applications`. Changing it changes `tree`."""
        return find_application(self.tree)

    @property
    def name(self) -> str:
        """The application's name."""
        return self.application["name"]

    @property
    def deployments(self) -> dict[str, Tree]:
        """The Router, the Target, and any Drafter and Trainer, by name."""
        return deployments_by_name(self.application)

    @property
    def device(self) -> Device:
        return self.application["args"].get("device", "auto")

    @property
    def max_gpus(self) -> float | None:
        """The autoscaler's GPU budget, if it has one."""
        return self.application["autoscaling_policy"].get("policy_kwargs", {}).get("max_gpus")

    def initial_replicas(self, name: str) -> int:
        """Return the number of replicas that a deployment starts with."""
        autoscaling = self._autoscaling_config(name)
        if autoscaling is None:
            return self.deployments[name].get("num_replicas", 1)
        return autoscaling.initial_replicas or autoscaling.min_replicas

    def max_replicas(self, name: str) -> int:
        """Return the number of replicas that a deployment may scale up to."""
        autoscaling = self._autoscaling_config(name)
        if autoscaling is None:
            return self.initial_replicas(name)
        return autoscaling.max_replicas

    def _autoscaling_config(self, name: str) -> AutoscalingConfig | None:
        deployment = self.deployments[name]
        if "autoscaling_config" not in deployment:
            return None
        return validate(AutoscalingConfig, deployment["autoscaling_config"], name)
