"""The transport to the Targets that Ray Serve runs."""

from collections.abc import Mapping
from contextlib import suppress
from contextvars import Context

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from leadout.deployments.link import Address, Link
from leadout.deployments.listing import list_replicas


class ServeTransport:
    """Finds the Targets in Serve's list of replicas, and reaches them over TCP."""

    def __init__(self, targets: DeploymentHandle) -> None:
        self._handle = targets

    def running_targets(self) -> Mapping[str, Address]:
        return {replica.name: replica.address for replica in list_replicas(self._handle)}

    def connect(self, link: Link, address: Address) -> None:
        link.connect(address.host, address.port)

    async def wait_for_target(self) -> None:
        """Make a call that Serve queues until a Target runs. That queue scales Targets up from zero."""
        # In the HTTP request's context, all its choices would share the id that Serve routes a call by.
        response = Context().run(self._handle.ping.remote)
        try:
            with suppress(RayError, RayServeException):
                await response
        finally:
            response.cancel()
