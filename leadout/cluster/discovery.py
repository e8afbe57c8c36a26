"""The discovery file, by which `leadout apply` finds the embedded Ray of a local `leadout serve`.

The server holds a lock on the file while it runs, so a file that a killed server left behind is ignored.
"""

import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leadout.cluster.environment import PRIVATE_HOME_PREFIX, use_auth_token
from leadout.errors import LeadoutError

FORMAT_VERSION = 1
_FILE_NAME = f"server-{FORMAT_VERSION}.json"


@contextmanager
def discovery_file(port: int, ray_address: str) -> Iterator[None]:
    """Advertise a server's HTTP port and Ray address for the length of the block, within `private_home`."""
    with (Path.home() / _FILE_NAME).open("w") as file:
        print(json.dumps({"port": port, "address": ray_address}), file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def find_local_server(port: int) -> str:
    """Return the Ray address of this user's `leadout serve` on an HTTP port, and switch to its auth token."""
    suggestions = []
    for path in Path(tempfile.gettempdir()).glob(f"{PRIVATE_HOME_PREFIX}*/{_FILE_NAME}"):
        server = _read_if_live(path)
        if server is None:
            continue
        if server["port"] == port:
            use_auth_token(path.parent)
            return server["address"]
        suggestions.append(f"--port {server['port']}")
    suggestions.append("--address for a cluster")
    raise LeadoutError(
        f"No `leadout serve` of this user runs its own Ray for port {port}. Give {' or '.join(suggestions)}."
    )


def _read_if_live(path: Path) -> dict[str, Any] | None:
    """Parse a discovery file, unless it is unreadable, another user's, or its server has gone."""
    try:
        with path.open() as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                return None
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:  # the server still holds its lock
                return json.load(file)
            return None
    except OSError:
        return None
