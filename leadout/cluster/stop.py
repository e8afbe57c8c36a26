"""`leadout stop`: drains and removes leadout's applications, and no others."""

from collections.abc import Sequence

from leadout.cluster import application
from leadout.cluster.connection import joined_ray
from leadout.cluster.discovery import find_local_server
from leadout.cluster_store import ClusterStore
from leadout.errors import LeadoutError

# Tells a `leadout serve` that it has nothing left to serve.
_STORE = ClusterStore("", "lifecycle")
_ALL_STOPPED = "all stopped"


def stop_models(names: Sequence[str], address: str | None, port: int, wait: bool) -> None:
    """Remove these models, or with no names all of them, from a cluster or from a local `leadout serve`."""
    with joined_ray(address or find_local_server(port)):
        state = application.serve_state()
        running = list(state.models) if state else []
        for name in names:
            if name not in running:
                choices = f"It runs {', '.join(running)}." if running else "It runs none."
                raise LeadoutError(f"The cluster runs no leadout application named {name}. {choices}")
        if state is None or not running:
            print("No leadout application is running.")
            return

        stopping = list(dict.fromkeys(names)) or running
        print(f"Draining {', '.join(stopping)}.", flush=True)
        application.remove(stopping, wait)
        left = [name for name in state.details["applications"] if name not in stopping]
        outcome = "Stopped." if wait else "Submitted."
        print(f"{outcome} Still running: {', '.join(left)}." if left else outcome, flush=True)
        # This comes last, because a `leadout serve` then takes its Ray down.
        if state.configured_applications.keys() <= set(stopping):
            _STORE.post(_ALL_STOPPED, True)


def forget_earlier_stop() -> None:
    _STORE.delete(_ALL_STOPPED)


def has_stopped_everything() -> bool:
    """Whether `leadout stop` has removed the last application of the cluster's config."""
    return bool(_STORE.get(_ALL_STOPPED))
