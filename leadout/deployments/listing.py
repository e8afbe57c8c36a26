"""How a replica publishes the address of its `LinkServer` through Serve, and how its callers find it."""

from typing import Any

from ray.serve.handle import DeploymentHandle

from leadout.deployments.link import Address, ListedReplica

_ADDRESS = "leadout_link"


def replica_metadata(address: Address) -> dict[str, Any]:
    """What a replica returns from `record_replica_metadata`, which Serve passes to all its callers."""
    # A plain tuple, so that a proxy can unpickle it on a node that does not have leadout.
    return {_ADDRESS: tuple(address)}


def list_replicas(deployment: DeploymentHandle) -> list[ListedReplica]:
    """The running replicas that have published an address. This never waits, even if the head is down.

    Serve keeps the list up to date in every handle, but has no public way to read it.
    """
    router: Any = deployment._init_router()
    request_router = router._asyncio_router._request_router
    if request_router is None:  # the handle has not heard from the controller yet
        return []
    listed = []
    for replica in list(request_router.curr_replicas.values()):  # a copy, since another thread updates it
        address = replica.replica_metadata.get(_ADDRESS)
        if address is not None:
            listed.append(ListedReplica(replica.replica_id.unique_id, replica.node_id, Address(*address)))
    return listed
