"""`leadout status`: a running server's /status, for people."""

import json
import os
import time
from contextlib import suppress
from datetime import datetime
from http.client import HTTPException
from typing import Annotated, Any
from urllib.request import Request, urlopen

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from leadout.errors import LeadoutError
from leadout.machine import API_KEY

_PERIOD_S, _TIMEOUT_S, _CHANGES_SHOWN = 2, 15, 5
_COLUMNS = "role", "node", "pid", "GPUs", "running", "waiting", "KV used", "block", "accepted", "speed-up"


def status(
    url: Annotated[str, typer.Option(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every 2 s, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: with --watch, a line each time.")
    ] = False,
    api_key: Annotated[
        str | None, typer.Option(help="The server's key. By default $LEADOUT_API_KEY.")
    ] = None,
) -> None:
    """Show a running server's replicas, GPUs, queues, block sizes and acceptance."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not watch:
        current = fetch_status(url, api_key)
        return print(json.dumps(current, indent=2)) if as_json else console.print(_page(current))
    with suppress(KeyboardInterrupt), Live(console=Console(quiet=as_json), redirect_stdout=False) as live:
        while True:
            try:
                current = fetch_status(url, api_key)
            except LeadoutError as error:  # a restart is the very thing that one watches
                current = {"error": str(error)}
            if as_json:
                print(json.dumps(current), flush=True)
            elif console.is_terminal:
                live.update(_page(current))
            else:
                console.print(_page(current))
            time.sleep(_PERIOD_S)


def fetch_status(url: str, api_key: str | None = None) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        raise LeadoutError(f"--url must start with http:// or https://, and {url} does not.")
    if not (key := (api_key or os.environ.get(API_KEY, "")).strip()).isprintable():
        raise LeadoutError("The API key holds a character that cannot be sent.")
    try:
        request = Request(f"{url.rstrip('/').removesuffix('/v1')}/status")
        request.add_unredirected_header("Authorization", f"Bearer {key}")
        with urlopen(request, timeout=_TIMEOUT_S) as response:
            current = json.load(response)
    except (OSError, ValueError, HTTPException) as error:
        raise LeadoutError(f"{url} gave no status: {getattr(error, 'reason', error)}.") from error
    if not isinstance(current, dict) or "targets" not in current:
        raise LeadoutError(f"{url} is not a leadout server.")
    return current


def _page(current: dict[str, Any]) -> RenderableType:
    if "error" in current:
        return Text(current["error"])
    speculation = current["speculation"]
    drafting = (
        "{method}, up to {num_speculative_tokens}".format(**speculation) if speculation else "no drafter"
    )
    lines = [f"{current['model']}: policy {current['policy']}, {drafting}"]
    for name, states in current["replicas"].items():
        counts = [f"{count} {state}" for state, count in states.items() if count]
        lines.append(f"{name}: {', '.join(counts) or 'none'}")
    if current["waiting"]:
        lines.append(f"Waiting for a target: {current['waiting']}")
    table = Table(*_COLUMNS, box=box.SIMPLE_HEAD, padding=0)
    for role in "target", "drafter":
        for replica in current[f"{role}s"]:
            table.add_row(*map(Text, _row(role, replica)))
    changes = [
        "{:%m-%d %H:%M:%S} {deployment} {from} -> {to}: {reason}".format(
            datetime.fromtimestamp(each["time"]), **each
        )
        for each in current["scaling"][-_CHANGES_SHOWN:]
    ]
    return Group(*map(Text, lines), table, *map(Text, changes))


def _row(role: str, replica: dict[str, Any]) -> list[str]:
    def shown(key: str, form: str = "{}") -> str:
        return "-" if replica.get(key) is None else form.format(replica[key])

    gpus = [str(gpu) for rank in (replica, *replica["ranks"]) for gpu in rank["gpus"]]
    return [
        f"{role} (hung)" if replica.get("hung") else role,
        replica["node"][:8],
        shown("pid"),
        ",".join(gpus) or "-",
        shown("running"),
        shown("waiting"),
        f"{replica['kv_pages_used'] / replica['kv_pages']:.0%}",
        shown("block_size", "{:.1f}"),
        shown("acceptance", "{:.0%}"),
        shown("speedup", "{:.2f}x"),
    ]
