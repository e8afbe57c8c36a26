"""`leadout apply`: say what a config changes, ask before an outage, submit it, and undo it if it fails."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from leadout.cluster import application
from leadout.cluster.capacity import Cluster
from leadout.cluster.connection import joined_ray
from leadout.cluster.environment import follow_signpost
from leadout.cluster.notes import leave_key
from leadout.cluster.progress import Progress
from leadout.cluster.rollout import Running
from leadout.config import Config, Tree
from leadout.errors import LeadoutError, StartupError

_DECIDE_THE_TEXT = "model", "revision", "dtype", "kv_cache_dtype", "quantization", "tensor_parallel_size"
_HOW = {
    "Router": "a new one starts before an old one drains",
    "Target": "one at a time, each draining first",
    "Drafter": "speculation pauses meanwhile",
}


@dataclass
class Apply:
    address: str | None
    api_key: str | None  # only for an application that is not running yet
    agree: Callable[[], bool]
    dry_run: bool
    wait: bool

    def __post_init__(self) -> None:
        self._narrator = Progress()

    def run(self, config: Config) -> None:
        if self.address is None:
            application.expand_home(config)
        with joined_ray(self.address or follow_signpost(config.tree["http_options"]["port"])):
            details, name = application.serve_details(), config.application["name"]
            if details:
                self._require_no_loss(config, details)
            if found := details and details["applications"].get(name):
                counts = {
                    role: sum(each["state"] != "STOPPING" for each in deployment["replicas"])
                    for role, deployment in found["deployments"].items()
                }
                self._update(config, Running(found["deployed_app_config"], counts, Cluster.joined()))
            else:
                self._start(Cluster.joined().fit(config))

    def _require_no_loss(self, config: Config, details: Tree) -> None:
        for name, running in details["applications"].items():
            if (listed := name in config.application_names) != (running["source"] == "declarative"):
                fate = "replace, though no config made it" if listed else "remove"
                raise LeadoutError(f"The cluster runs the application {name}, which this file would {fate}.")
        ours, theirs = config.tree["http_options"], details["http_options"]
        if kept := {key: theirs[key] for key in ours if key in theirs and ours[key] != theirs[key]}:
            self._narrator.say(f"http_options cannot change while Serve runs, so these stay: {kept}")
            ours.update(kept)

    def _start(self, config: Config) -> None:
        self._narrator.say(f"Starts: {', '.join(config.deployments)}.")
        application.prepare_on_head(config)
        if not self.dry_run:
            application.warn_if_open(config, self.api_key)
            leave_key(self.api_key)
            application.submit(config, joined=True)
            self._await(config)

    def _update(self, config: Config, running: Running) -> None:
        config, say = running.settle(config), self._narrator.say
        for line in running.changes(config) or ["Nothing in the application changes."]:
            say(line)
        outage = self._announce_restarts(config, running)
        if self.dry_run:
            return
        if outage and not self.agree():
            raise LeadoutError("Nothing was changed. Answer y, or pass --yes, to accept that.")
        for each in config.application, running.application:
            running.keep_counts(each)
        application.submit(config, joined=True)
        try:
            self._await(config, live=not running.restarts(config))
        except StartupError as error:
            say("That failed. Going back to the previous config.")
            others = [each for each in config.tree["applications"] if each is not config.application]
            config = replace(config, tree=config.tree | {"applications": [running.application, *others]})
            application.submit(config, joined=True)
            application.wait_until_serving(config, say)
            raise LeadoutError(f"{error}\nThe previous config is serving again.") from error

    def _announce_restarts(self, config: Config, running: Running) -> bool:
        """Returns whether they mean an outage."""
        say = self._narrator.say
        if not (restarts := running.restarts(config)):
            say("Nothing restarts.")
            return False
        say(f"Checking {config.settings.model}")
        local = self.address is None
        room = application.prepare_on_head(config, only_machine=local, fetch=local and not self.dry_run)
        for name in restarts:
            say(f"{name} restarts: {_HOW[name]}.")
        outage = running.roll(config, room) if "Target" in restarts else None
        old, new = running.application["args"], config.application["args"]
        if not outage and any(old.get(key) != new.get(key) for key in _DECIDE_THE_TEXT):
            say("The model changes, so new requests wait until the first new Target has loaded.")
        if outage:
            say(outage)
        return outage is not None

    def _await(self, config: Config, live: bool = False) -> None:
        if self.wait and live:
            application.wait_until_told(config)
        elif self.wait:
            application.wait_until_serving(config, self._narrator.say)
        self._narrator.say("Applied." if self.wait else "Submitted.")
