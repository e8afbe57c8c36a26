"""`leadout apply`: says what a config changes, asks before an outage, submits it, and undoes a failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ray.serve.config import ProxyLocation

from leadout.api.keys import ApiKey
from leadout.cluster import application, waiting
from leadout.cluster.api_keys import KeyChange, load_api_keys, store_api_keys, warn_if_open
from leadout.cluster.capacity import Cluster, place_together
from leadout.cluster.connection import joined_ray
from leadout.cluster.discovery import find_local_server
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.key_flags import GivenKeys
from leadout.cluster.live_weights import with_live_weights
from leadout.cluster.model_update import ModelUpdate, pin_to_present_files
from leadout.cluster.progress import Progress
from leadout.cluster.resolved_config_store import forget_all_but
from leadout.cluster.rollout import RunningApplication, changed_paths
from leadout.cluster.serve_state import ServeState
from leadout.config import Config, SystemConfig
from leadout.config.system import application_name
from leadout.errors import LeadoutError, StartupError


@dataclass
class ApplyCommand:
    """One run of `leadout apply`."""

    address: str | None  # of a Ray cluster, or None for the Ray inside a local `leadout serve`
    api_keys: GivenKeys
    confirm: Callable[[], bool]  # asks the operator to accept an outage
    dry_run: bool
    wait: bool
    _progress: Progress = field(default_factory=Progress, init=False)

    def run(self, system: SystemConfig) -> None:
        """Connect to the cluster, and update the config's applications or start them."""
        if self.address is None:
            system = system.with_models(map(application.expand_home_in_model_paths, system.models))
        with joined_ray(self.address or find_local_server(system.http_options["port"])):
            state = application.serve_state()
            if state is None:
                state = ServeState({"applications": {}})
            else:
                state.require_others_kept(system)
                self._keep_proxy_options(system, state)
            updates = _plan_updates(system, state, self.dry_run)
            self._apply(system.with_models([update.config for update in updates]), updates, state)

    def _apply(self, system: SystemConfig, updates: Sequence[ModelUpdate], state: ServeState) -> None:
        """Report what a placed config changes, and submit it unless this is a dry run.

        It asks first if that would cause an outage or revoke an API key.
        """
        for update in updates:
            self._report_lines(system, update.config.name, update.describe_changes())
        changed_others = self._report_other_applications(system, state)
        old_keys = self._keys_in_use(state)
        new_keys = self.api_keys.replacing(old_keys)
        needs_consent = bool(state.models) and self._report_key_change(old_keys, new_keys)
        for update in updates:
            report = self._reporter(system, update.config.name)
            if update.prepare(report, is_local=self.address is None, dry_run=self.dry_run):
                needs_consent = True
        if self.dry_run:
            return
        if needs_consent and not self.confirm():
            raise LeadoutError("Nothing was changed. Answer y, or pass --yes, to accept that.")

        # The keys go first, and stay even if the config is rolled back: a failure must not reopen a server.
        if self.api_keys.replaces(old_keys) or not state.models:
            store_api_keys(new_keys)
            application.reload_api_keys()
        if not new_keys and _is_open(updates):
            warn_if_open(system.http_options["host"], [])

        for update in updates:
            if update.running:
                update.running.keep_replica_counts(update.config.application)
                update.running.keep_replica_counts(update.running.application)
        application.submit(system, external_cluster=True)
        if not self.wait:
            self._progress.report("Submitted.")
            return
        try:
            self._wait(system, updates, changed_others)
        except StartupError as error:
            if not state.models:
                raise
            self._roll_back(system, updates, state, error)
        forget_all_but(model.application["args"] for model in system.models)
        self._report_result(system)

    def _keys_in_use(self, state: ServeState) -> list[ApiKey]:
        """Return the running server's API keys. The nodes' own count only if this command has keys too."""
        if not state.models:  # any stored keys are left over from a model that has gone
            return []
        stored_keys = load_api_keys()
        if stored_keys or not self.api_keys.source.keys:
            return stored_keys
        return application.api_keys_of_routers(state)

    def _keep_proxy_options(self, system: SystemConfig, state: ServeState) -> None:
        """Put Serve's present `http_options` and `proxy_location` in place of any that would change."""
        kept = {}
        for key, value in system.http_options.items():
            running_value = state.details["http_options"].get(key, value)
            if running_value != value:
                kept[key] = running_value
        if kept:
            self._progress.report(f"http_options cannot change while Serve runs, so these stay: {kept}")
            system.set_option("http_options", system.http_options | kept)
        if state.details.get("proxy_location"):
            system.set_option("proxy_location", ProxyLocation(state.details["proxy_location"]).value)

    def _reporter(self, system: SystemConfig, name: str) -> Callable[[str], None]:
        """Return a function that prints a line about one application, with its name if there are several."""
        if len(system.applications) == 1:
            return self._progress.report
        return lambda line: self._progress.report(f"[{name}] {line}")

    def _report_lines(self, system: SystemConfig, name: str, lines: Sequence[str]) -> None:
        report = self._reporter(system, name)
        for line in lines:
            report(line)

    def _report_other_applications(self, system: SystemConfig, state: ServeState) -> list[str]:
        """Say what changes in the applications that are not leadout's. Return the names of those that do."""
        changed = []
        for other in system.other_applications:
            name = application_name(other)
            running = state.configured_applications.get(name)
            # Their values are not shown, since there is no telling which of them is a secret.
            lines = [f"{path}: changed" for path in changed_paths(running, other)] if running else ["Starts."]
            if lines:
                changed.append(name)
            self._report_lines(system, name, lines or ["Nothing in the application changes."])
        return changed

    def _report_key_change(self, old_keys: list[ApiKey], new_keys: list[ApiKey]) -> bool:
        """Say how the API keys change, without showing one. Return whether any stops working."""
        change = KeyChange.between(old_keys, new_keys)
        if any(change):
            self._progress.report(str(change))
        if change.revoked:
            self._progress.report("Clients that send a revoked key will get a 401.")
        return change.revoked > 0

    def _wait(self, system: SystemConfig, updates: Sequence[ModelUpdate], others: Sequence[str]) -> None:
        """Wait until the config has taken effect in every model, and in these other applications."""
        for name in others:
            waiting.wait_until_running(name, self._reporter(system, name))
        for update in updates:
            if update.starts_replicas:
                waiting.wait_until_serving(update.config, self._reporter(system, update.config.name))
            else:
                waiting.wait_until_reconfigured(update.config)
            if update.applied_weights:
                waiting.wait_until_weights_are_live(update.config.name, update.applied_weights["id"])

    def _roll_back(
        self, system: SystemConfig, updates: Sequence[ModelUpdate], state: ServeState, error: StartupError
    ) -> None:
        """Submit the applications as they were before, and raise with the cause of the failure."""
        self._progress.report("That failed. Going back to the previous config.")
        models = []
        restarted = []
        for update in updates:
            if update.running is None:
                continue
            tree = update.config.tree | {"applications": [update.running.application]}
            models.append(replace(update.config, tree=tree))
            if update.starts_replicas:
                restarted.append(models[-1])
        others = [other for name, other in state.configured_applications.items() if name not in state.models]
        application.submit(SystemConfig(models, others), external_cluster=True)
        try:
            for model in restarted:
                waiting.wait_until_serving(model, self._reporter(system, model.name))
        except StartupError as second_error:  # as when its files are no longer on the disk
            raise LeadoutError(
                f"{error}\nThe previous config does not start either: {second_error}"
            ) from error
        raise LeadoutError(f"{error}\nThe previous config is serving again.") from error

    def _report_result(self, system: SystemConfig) -> None:
        """Say that the config is in effect, and what is not running yet."""
        for model in system.models:
            report = self._reporter(system, model.name)
            endpoint = Endpoint.from_config(model)
            if endpoint.reachable and not endpoint.is_healthy():
                report("Applied, but /health fails, as no Target is ready. New requests wait for one.")
            else:
                report("Applied.")
            for name, (num_running, num_wanted) in application.replica_counts(model.name).items():
                if num_running < num_wanted:
                    report(f"{name}: {num_running} of {num_wanted} running so far.")


def _plan_updates(system: SystemConfig, state: ServeState, dry_run: bool) -> list[ModelUpdate]:
    """Place every model on the cluster. Those that run already choose first, so that they keep their GPUs."""
    cluster = Cluster.current()
    updates = {}

    def place_one(config: Config, gpus_of_others: int) -> Config:
        beside_others = replace(cluster, gpus_of_others=gpus_of_others)
        if config.name not in state.models:
            updates[config.name] = ModelUpdate(beside_others.place(config), None, None)
        else:
            running = RunningApplication.from_state(state, config.name, beside_others)
            changed_files = pin_to_present_files(config, running)
            live = with_live_weights(config, running, changed_files, dry_run)
            if live:
                updates[config.name] = ModelUpdate(live, running, None)
            else:
                updates[config.name] = ModelUpdate(running.place(config), running, changed_files)
        return updates[config.name].config

    running_first = sorted(system.models, key=lambda model: model.name not in state.models)
    place_together(running_first, cluster.num_gpus, place_one)
    return [updates[model.name] for model in system.models]


def _is_open(updates: Sequence[ModelUpdate]) -> bool:
    """Whether a cluster with no stored keys takes requests without one. Its nodes may have their own."""
    running = [update.config for update in updates if update.running]
    return not running or Endpoint.from_config(running[0]).is_open()
