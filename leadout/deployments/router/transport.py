"""What dispatch needs in order to find the Targets and to reach them."""

from collections.abc import Mapping
from typing import Protocol

from leadout.deployments.link import Address, Link


class Transport(Protocol):
    """Lists the Targets, and connects links to them."""

    def running_targets(self) -> Mapping[str, Address]:
        """The Targets that take new requests, by name. One that has just died may still be listed."""

    def connect(self, link: Link, address: Address) -> None:
        """Start to connect a link to a Target. If that fails, the link is closed."""

    async def wait_for_target(self) -> None:
        """Wait until some Target may be running. Each caller counts as a request for the autoscaler."""
