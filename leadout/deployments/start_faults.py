"""Why replicas cannot start yet, kept in the cluster store for /status and for the commands that wait."""

from typing import TypedDict

from leadout.cluster_store import ClusterStore


class StartFault(TypedDict):
    """What keeps one replica from starting."""

    replica: str
    cause: str


class StartFaults:
    """One application's start faults: the latest of each deployment. Every call blocks on the head."""

    def __init__(self, application: str) -> None:
        self._store = ClusterStore(application, "start faults")

    def report(self, deployment: str, replica: str, cause: str) -> None:
        self._store.post(deployment, StartFault(replica=replica, cause=cause))

    def clear(self, deployment: str) -> None:
        """Forget a deployment's fault. A replica that still has one reports it again at its next attempt."""
        self._store.delete(deployment)

    def read(self) -> dict[str, StartFault]:
        """Return each deployment's latest fault. The replica that had it may have been stopped since."""
        return self._store.read()
