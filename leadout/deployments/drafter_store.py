"""What an application's replicas tell one another about its drafter, through the cluster store."""

from typing import Any, NamedTuple

from leadout.cluster_store import ClusterStore
from leadout.config.settings import DrafterControl
from leadout.deployments.link import Address


class TrainerListing(NamedTuple):
    """Where the Trainer takes links."""

    address: Address
    lineage: str  # what it trains for. In a rolling restart, a Target's may differ


class DrafterStore:
    """The operator's control of the drafter, and the Trainer's address and report. Each call blocks."""

    def __init__(self, application: str) -> None:
        self._store = ClusterStore(application, "drafter")

    def post_control(self, control: DrafterControl) -> None:
        self._store.post("control", control.model_dump(include=set(DrafterControl.model_fields)))

    def read_control(self) -> DrafterControl | None:
        """Return what a Router has last posted, or None if none has started yet."""
        fields = self._store.get("control")
        return DrafterControl(**fields) if fields else None

    def post_trainer(self, listing: TrainerListing) -> None:
        host, port, key = listing.address
        self._store.post("trainer", [host, port, key.hex(), listing.lineage])

    def read_trainer(self) -> TrainerListing | None:
        """Return the listing of the latest Trainer, which may have gone since."""
        fields = self._store.get("trainer")
        if not fields:
            return None
        host, port, key, lineage = fields
        return TrainerListing(Address(host, port, bytes.fromhex(key)), lineage)

    def post_report(self, report: dict[str, Any]) -> None:
        self._store.post("report", report)

    def read_report(self) -> dict[str, Any] | None:
        return self._store.get("report")
