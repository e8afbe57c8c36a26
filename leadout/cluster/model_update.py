"""What `leadout apply` does about one model: it checks the new config, and says what that will change."""

from collections.abc import Callable
from dataclasses import dataclass

from leadout.cluster import application
from leadout.cluster.progress import warn
from leadout.cluster.resolved_config_store import load_deployed_fingerprint
from leadout.cluster.rollout import RunningApplication
from leadout.config import Config, Tree
from leadout.config.schema import deployments_by_name
from leadout.config.settings import APPLIED_WEIGHTS, FILES_VERSION
from leadout.engine.fingerprint import changed_files, summary_digest
from leadout.errors import StartupError

# If one of these changes, an old Target cannot serve the requests of a new Router.
_ARGS_THAT_CHANGE_THE_TEXT = (
    "model",
    "base_model",
    "revision",
    "load_format",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "tensor_parallel_size",
)


@dataclass(frozen=True)
class ChangedFiles:
    """A running model's files that differ, on disk, from those that it was deployed with."""

    paths: list[str]
    changes_the_text: bool  # which a drafter's files do not


def pin_to_present_files(config: Config, running: RunningApplication) -> ChangedFiles | None:
    """Give a config a new `files_version` if its files have changed, so that Serve replaces every replica."""
    old_args = running.application["args"]
    new_args = config.application["args"]
    if FILES_VERSION in old_args:
        new_args.setdefault(FILES_VERSION, old_args[FILES_VERSION])
    deployed = load_deployed_fingerprint(old_args)
    # With other paths, everything restarts anyway.
    if not deployed or not any(deployed.values()) or _paths(old_args) != _paths(new_args):
        return None

    try:
        present = application.fingerprint_on_head(config)
        if any(files and not present[part] for part, files in deployed.items()):
            raise StartupError("A model's folder is missing.")
    except StartupError as error:  # which must not stand in the way of, say, revoking a key
        warn(f"{error} So its files were not compared with the running ones.")
        return None
    paths = changed_files(deployed, present)
    if not paths:
        return None
    new_args[FILES_VERSION] = summary_digest(present)
    changes_the_text = any(deployed[part] != present[part] for part in ("metadata", "weights"))
    return ChangedFiles(paths, changes_the_text)


@dataclass(frozen=True)
class ModelUpdate:
    """A model's new config, placed on the cluster, beside what runs under its name now."""

    config: Config
    running: RunningApplication | None
    changed_files: ChangedFiles | None

    @property
    def starts_replicas(self) -> bool:
        return self.running is None or bool(self.running.restarts(self.config))

    @property
    def applied_weights(self) -> Tree | None:
        """The weights that the drafter is to have in place of those that the submitted `args` name."""
        return applied_weights_of(self.config.application)

    def describe_changes(self) -> list[str]:
        if self.running is None:
            return [f"Starts: {', '.join(self.config.deployments)}."]
        lines = self.running.changes(self.config)
        if not self.starts_replicas and self.applied_weights != applied_weights_of(self.running.application):
            args = self.config.application["args"]
            model = (self.applied_weights or args["speculative_config"])["model"]
            lines.append(f"The drafter takes the weights of {model}, between steps.")
        if self.changed_files:
            lines = [f"{path} has changed on disk." for path in self.changed_files.paths] + lines
        return lines or ["Nothing in the application changes."]

    def prepare(self, report: Callable[[str], None], is_local: bool, dry_run: bool) -> bool:
        """Check the new models, plan the restarts and describe them. Return whether they are an outage.

        `is_local` is true for the Ray inside a `leadout serve`, whose one machine must hold everything.
        """
        if not self.starts_replicas:
            report("Nothing restarts.")
            return False

        report(f"Checking {self.config.settings.model}")
        has_spare_memory = application.resolve_on_head(
            self.config, single_machine=is_local, download_weights=is_local and not dry_run
        )
        if self.running is None:
            if not has_spare_memory:
                raise StartupError(f"{self.config.settings.model} does not fit beside the running models.")
            return False
        return self._report_restarts(self.running, has_spare_memory, report)

    def _report_restarts(
        self, running: RunningApplication, has_spare_memory: bool, report: Callable[[str], None]
    ) -> bool:
        restarts = running.restarts(self.config)
        if "Router" in restarts:
            if self.config.deployments["Router"].get("max_surge_percent") == 0:
                report("Router restarts: an old one drains before a new one starts.")
            else:
                report("Router restarts: a new one starts before an old one drains.")
        if "Drafter" in restarts:
            report("Drafter restarts: speculation pauses meanwhile.")
        if "Trainer" in restarts:
            report("Trainer restarts: learning pauses meanwhile.")
        if "Target" not in restarts:
            return False

        rollout = running.plan_target_rollout(self.config, has_spare_memory)
        report(f"Target restarts: {rollout.description}")
        if rollout.is_outage:
            return True
        if self._changes_the_text(running):
            report("The model changes, so new requests wait until the first new Target has loaded.")
        elif running.num_replicas.get("Target"):
            report("Serving goes on meanwhile.")
        return False

    def _changes_the_text(self, running: RunningApplication) -> bool:
        if self.changed_files and self.changed_files.changes_the_text:
            return True
        old_args = running.application["args"]
        new_args = self.config.application["args"]
        return any(old_args.get(key) != new_args.get(key) for key in _ARGS_THAT_CHANGE_THE_TEXT)


def applied_weights_of(application: Tree) -> Tree | None:
    """Return the weights that an application's drafter has been given live, if any."""
    router = deployments_by_name(application).get("Router", {})
    return (router.get("user_config") or {}).get(APPLIED_WEIGHTS)


def _paths(args: Tree) -> list[str | None]:
    """Return the settings that name a model's files."""
    drafter = (args.get("speculative_config") or {}).get("model")
    return [args.get("model"), args.get("base_model"), drafter, args.get("chat_template")]
