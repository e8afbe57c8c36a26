"""`leadout apply`: says what a config changes, asks before an outage, submits it, and undoes a failure."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from leadout.api.keys import ApiKey
from leadout.cluster import application
from leadout.cluster.api_keys import KeyChange, load_api_keys, store_api_keys, warn_if_open
from leadout.cluster.capacity import Cluster
from leadout.cluster.connection import joined_ray
from leadout.cluster.discovery import find_local_server
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.key_flags import GivenKeys
from leadout.cluster.progress import Progress
from leadout.cluster.rollout import RunningApplication
from leadout.config import Config, Tree
from leadout.errors import LeadoutError, StartupError

# If one of these changes, an old Target cannot serve the requests of a new Router.
_ARGS_THAT_CHANGE_THE_TEXT = (
    "model",
    "revision",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "tensor_parallel_size",
)


@dataclass
class ApplyCommand:
    """One run of `leadout apply`."""

    address: str | None  # of a Ray cluster, or None for the Ray inside a local `leadout serve`
    api_keys: GivenKeys
    confirm: Callable[[], bool]  # asks the operator to accept an outage
    dry_run: bool
    wait: bool
    _progress: Progress = field(default_factory=Progress, init=False)

    def run(self, config: Config) -> None:
        """Connect to the cluster, and update the application or start it."""
        if self.address is None:
            application.expand_home_in_model_paths(config)
        address = self.address or find_local_server(config.http_options["port"])
        with joined_ray(address):
            details = application.serve_details()
            running = None
            if details:
                _require_other_applications_kept(config, details)
                self._keep_http_options(config, details)
                running = _running_application(config, details)
            if running:
                self._update(running.place(config), running)
            else:
                self._start(Cluster.current().place(config))

    def _keep_http_options(self, config: Config, details: Tree) -> None:
        """Put Serve's present `http_options` in place of any that the config would change."""
        kept = {}
        for key, value in config.http_options.items():
            running_value = details["http_options"].get(key, value)
            if running_value != value:
                kept[key] = running_value
        if kept:
            self._progress.report(f"http_options cannot change while Serve runs, so these stay: {kept}")
            config.http_options.update(kept)

    def _start(self, config: Config) -> None:
        self._progress.report(f"Starts: {', '.join(config.deployments)}.")
        application.resolve_on_head(config)
        if self.dry_run:
            return
        warn_if_open(config.http_options["host"], self.api_keys.source.keys)
        store_api_keys(self.api_keys.source.keys)
        application.submit(config, external_cluster=True)
        if self.wait:
            application.wait_until_serving(config, self._progress.report)
        self._report_result(config)

    def _update(self, config: Config, running: RunningApplication) -> None:
        """Report what a config changes in the running application, and submit it unless this is a dry run.

        It asks first if that would cause an outage or revoke an API key.
        """
        for line in running.changes(config) or ["Nothing in the application changes."]:
            self._progress.report(line)
        old_keys = load_api_keys()
        new_keys = self.api_keys.replacing(old_keys)
        revokes_keys = self._report_key_change(old_keys, new_keys)
        is_outage = self._report_restarts(config, running)
        if self.dry_run:
            return
        if (is_outage or revokes_keys) and not self.confirm():
            raise LeadoutError("Nothing was changed. Answer y, or pass --yes, to accept that.")

        # The keys go first, and stay even if the config is rolled back: a failure must not reopen a server.
        if self.api_keys.source.keys:
            store_api_keys(new_keys)
            application.reload_api_keys(config)
        elif not old_keys and Endpoint.from_config(config).is_open():  # its nodes may have a key of their own
            warn_if_open(config.http_options["host"], [])

        running.keep_replica_counts(config.application)
        running.keep_replica_counts(running.application)
        application.submit(config, external_cluster=True)
        if self.wait:
            self._wait_or_roll_back(config, running)
        self._report_result(config)

    def _report_key_change(self, old_keys: list[ApiKey], new_keys: list[ApiKey]) -> bool:
        """Say how the API keys change, without showing one. Return whether any stops working."""
        change = KeyChange.between(old_keys, new_keys)
        if any(change):
            self._progress.report(str(change))
        if change.revoked:
            self._progress.report("Clients that send a revoked key will get a 401.")
        return change.revoked > 0

    def _report_restarts(self, config: Config, running: RunningApplication) -> bool:
        """Check the new models, plan the restarts and describe them. Return whether they are an outage."""
        report = self._progress.report
        restarts = running.restarts(config)
        if not restarts:
            report("Nothing restarts.")
            return False

        report(f"Checking {config.settings.model}")
        is_local = self.address is None
        has_spare_memory = application.resolve_on_head(
            config, single_machine=is_local, download_weights=is_local and not self.dry_run
        )
        if "Router" in restarts:
            report("Router restarts: a new one starts before an old one drains.")
        if "Drafter" in restarts:
            report("Drafter restarts: speculation pauses meanwhile.")
        if "Target" not in restarts:
            return False

        rollout = running.plan_target_rollout(config, has_spare_memory)
        report(f"Target restarts: {rollout.description}")
        if rollout.is_outage:
            return True
        old_args = running.application["args"]
        new_args = config.application["args"]
        if any(old_args.get(key) != new_args.get(key) for key in _ARGS_THAT_CHANGE_THE_TEXT):
            report("The model changes, so new requests wait until the first new Target has loaded.")
        elif running.num_replicas.get("Target"):
            report("Serving goes on meanwhile.")
        return False

    def _wait_or_roll_back(self, config: Config, running: RunningApplication) -> None:
        """Wait until a submitted config has taken effect. If it fails, submit the previous one and raise."""
        try:
            if running.restarts(config):
                application.wait_until_serving(config, self._progress.report)
            else:
                application.wait_until_reconfigured(config)
        except StartupError as error:
            self._progress.report("That failed. Going back to the previous config.")
            others = [listed for listed in config.tree["applications"] if listed is not config.application]
            previous = replace(config, tree=config.tree | {"applications": [running.application, *others]})
            application.submit(previous, external_cluster=True)
            application.wait_until_serving(previous, self._progress.report)
            raise LeadoutError(f"{error}\nThe previous config is serving again.") from error

    def _report_result(self, config: Config) -> None:
        """Say that the config is in effect, and what is not running yet."""
        report = self._progress.report
        if not self.wait:
            report("Submitted.")
            return
        endpoint = Endpoint.from_config(config)
        if endpoint.reachable and not endpoint.is_healthy():
            report("Applied, but /health fails, as no Target is ready. New requests wait for one.")
        else:
            report("Applied.")
        for name, (num_running, num_wanted) in application.replica_counts(config).items():
            if num_running < num_wanted:
                report(f"{name}: {num_running} of {num_wanted} running so far.")


def _require_other_applications_kept(config: Config, details: Tree) -> None:
    """Refuse a config that would remove another application, or replace one that was deployed from code."""
    for name, running in details["applications"].items():
        is_listed = name in config.application_names
        is_from_config = running["source"] == "declarative"
        if is_listed and not is_from_config:
            fate = "replace, though no config made it"
        elif is_from_config and not is_listed:
            fate = "remove"
        else:
            continue
        raise LeadoutError(f"The cluster runs the application {name}, which this file would {fate}.")


def _running_application(config: Config, details: Tree) -> RunningApplication | None:
    """Return the running application that has the name of the config's, if there is one."""
    running = details["applications"].get(config.application["name"])
    if not running:
        return None
    num_replicas = {}
    for name, deployment in running["deployments"].items():
        num_replicas[name] = sum(replica["state"] != "STOPPING" for replica in deployment["replicas"])
    return RunningApplication(running["deployed_app_config"], num_replicas, Cluster.current())
