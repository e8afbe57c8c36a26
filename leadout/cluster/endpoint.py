"""The HTTP address of a running application, as seen from the machine that runs the command."""

from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

import ray

from leadout.cluster.capacity import Cluster
from leadout.config import Config

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIMEOUT_S = 10


class Endpoint(NamedTuple):
    """The address of the application's HTTP proxy, and whether this machine can reach it."""

    host: str
    port: int
    route_prefix: str  # with no slash at its end
    reachable: bool  # the loopback address of another node is not

    @classmethod
    def from_config(cls, config: Config) -> "Endpoint":
        """Locate the HTTP proxy on the head of the cluster that this process is connected to."""
        head_ip = Cluster.current().head_ip
        on_head = head_ip == ray.util.get_node_ip_address()
        host = config.http_options["host"]
        if host in _LOOPBACK_BY_WILDCARD:
            host = _LOOPBACK_BY_WILDCARD[host] if on_head else head_ip
        route_prefix = config.application.get("route_prefix", "/")
        reachable = route_prefix is not None and (on_head or host == head_ip)
        return cls(host, config.http_options["port"], (route_prefix or "").rstrip("/"), reachable)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}{self.route_prefix}"

    def is_healthy(self) -> bool:
        return self._status_of("/health") == HTTPStatus.OK

    def is_open(self) -> bool:
        """Return whether the server answers a request that has no API key."""
        return self._status_of("/v1/models") == HTTPStatus.OK

    def _status_of(self, path: str) -> int | None:
        """Return the HTTP status of a GET request, or None if there was no answer."""
        with closing(HTTPConnection(self.host, self.port, timeout=_TIMEOUT_S)) as connection:
            try:
                connection.request("GET", f"{self.route_prefix}{path}")
                return connection.getresponse().status
            except (OSError, HTTPException):
                return None
