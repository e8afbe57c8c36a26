"""`leadout status`: a running server's /status, for people."""

import json
import math
import os
import time
from contextlib import suppress
from datetime import datetime
from http.client import HTTPException
from typing import Annotated, Any
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from leadout.errors import LeadoutError
from leadout.machine import API_KEY

_REFRESH_INTERVAL_S = 2
_TIMEOUT_S = 15
_FETCH_ERRORS = (OSError, ValueError, HTTPException)
_METRICS_OPENING = b"# HELP leadout:"
_NUM_CHANGES_SHOWN = 5
_NUM_POINTS_SHOWN = 6
_COLUMNS = "role", "node", "pid", "GPUs", "running", "waiting", "KV used", "block", "accepted", "speed-up"


def status(
    url: Annotated[
        str, typer.Option(help="The server, or one model's route prefix on it.")
    ] = "http://127.0.0.1:8000",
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
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(url, api_key, as_json, console)
    elif as_json:
        print(json.dumps(_fetch_system(url, api_key), indent=2))
    else:
        console.print(_render_status(_fetch_system(url, api_key)))


def _watch(url: str, api_key: str | None, as_json: bool, console: Console) -> None:
    """Show the status again and again: in place on a terminal, and otherwise one after another."""
    with Live(console=Console(quiet=as_json), redirect_stdout=False) as live:
        while True:
            try:
                current = _fetch_system(url, api_key)
            except LeadoutError as error:  # keep going, since a restart is the very thing that one watches
                current = {"error": str(error)}
            if as_json:
                print(json.dumps(current), flush=True)
            elif console.is_terminal:
                live.update(_render_status(current))
            else:
                console.print(_render_status(current))
            time.sleep(_REFRESH_INTERVAL_S)


def fetch_status(url: str, api_key: str | None = None) -> dict[str, Any]:
    """Fetch one model's /status. Without `api_key`, the key comes from the environment."""
    if not url.startswith(("http://", "https://")):
        raise LeadoutError(f"--url must start with http:// or https://, and {url} does not.")
    key = (api_key or os.environ.get(API_KEY, "")).strip()
    if not key.isprintable():
        raise LeadoutError("The API key holds a character that cannot be sent.")
    try:
        current = _get_json(f"{_without_v1(url)}/status", key)
    except _FETCH_ERRORS as error:
        raise LeadoutError(f"{url} gave no status: {getattr(error, 'reason', error)}.") from error
    if not isinstance(current, dict) or "targets" not in current:
        raise LeadoutError(f"{url} is not a leadout server.")
    return current


def _fetch_system(url: str, api_key: str | None) -> dict[str, Any]:
    """Fetch the status of the model at `url`, or of every application if that is the root of several."""
    root = _without_v1(url)
    names_by_prefix = _list_routes(root)
    if len(names_by_prefix) == 1:
        return fetch_status(root + next(iter(names_by_prefix)), api_key)

    applications: dict[str, dict[str, Any]] = {}
    for prefix, name in names_by_prefix.items():
        application_url = root + prefix.rstrip("/")
        current = None
        if _is_leadout(application_url):
            try:
                current = fetch_status(application_url, api_key)
            except LeadoutError as error:  # the others may be fine
                current = {"error": str(error)}
        applications[name] = {"route_prefix": prefix, "status": current}

    statuses = [application["status"] for application in applications.values() if application["status"]]
    if not applications:
        return fetch_status(url, api_key)
    if not statuses:
        raise LeadoutError(
            f"None of the applications at {url} answers as leadout's: {', '.join(applications)}."
        )
    if all("error" in current for current in statuses):
        raise LeadoutError(statuses[0]["error"])
    # With one model, its own keys stay at the top, where scripts look for them.
    top_level = statuses[0] if len(statuses) == 1 else {}
    return top_level | {"applications": applications}


def _list_routes(root: str) -> dict[str, str]:
    """Return the names of Serve's applications by route prefix. It is empty unless `root` is Serve's root."""
    with suppress(*_FETCH_ERRORS):
        if root.startswith(("http://", "https://")) and not urlsplit(root).path:
            routes = _get_json(f"{root}/-/routes")
            if isinstance(routes, dict) and all(prefix.startswith("/") for prefix in routes):
                return {prefix: str(name) for prefix, name in routes.items()}
    return {}


def _is_leadout(url: str) -> bool:
    """Whether an application is leadout's. This asks without the key, which must not go to any other."""
    try:
        with urlopen(f"{url}/metrics", timeout=_TIMEOUT_S) as response:
            return response.read(len(_METRICS_OPENING)) == _METRICS_OPENING
    except _FETCH_ERRORS:
        return False


def _get_json(url: str, key: str | None = None) -> Any:
    request = Request(url)
    if key is not None:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    with urlopen(request, timeout=_TIMEOUT_S) as response:
        return json.load(response)


def _without_v1(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _render_status(current: dict[str, Any]) -> RenderableType:
    """The status of one model, or of each application under its name."""
    if "applications" not in current:
        return _render_model(current)
    parts: list[RenderableType] = []
    for name, application in current["applications"].items():
        heading = f"[{name}] at {application['route_prefix']}"
        if application["status"] is None:
            parts.append(Text(f"{heading}: another application, or one that does not answer"))
        else:
            parts += [Text(heading), _render_model(application["status"])]
    return Group(*parts)


def _render_model(current: dict[str, Any]) -> RenderableType:
    """A summary, a table with a row for each replica, and the latest scaling changes."""
    if "error" in current:
        return Text(current["error"])
    drafter = "no drafter"
    if current["speculation"]:
        drafter = "{method}, up to {num_speculative_tokens}".format(**current["speculation"])
    summary = [f"{current['model']}: policy {current['policy']}, {drafter}"]
    for deployment, states in current["replicas"].items():
        counts = [f"{count} {state}" for state, count in states.items() if count]
        summary.append(f"{deployment}: {', '.join(counts) or 'none'}")
    for deployment, cause in current.get("start_faults", {}).items():
        summary.append(f"A {deployment} cannot start: {cause}")
    if current["waiting"]:
        summary.append(f"Waiting for a target: {current['waiting']}")

    table = Table(*_COLUMNS, box=box.SIMPLE_HEAD, padding=0)
    for role in "target", "drafter":
        for replica in current[f"{role}s"]:
            table.add_row(*map(Text, _replica_row(role, replica)))
    changes = [_format_change(change) for change in current["scaling"][-_NUM_CHANGES_SHOWN:]]
    learning = _describe_learning(current["learning"]) if current.get("learning") else []
    return Group(*map(Text, summary), table, *map(Text, changes + learning))


def _describe_learning(learning: dict[str, Any]) -> list[str]:
    """Lines on a drafter that learns: its version, its tokens a step over time, and its latest changes."""
    version = "no version is loaded" if learning["version"] is None else f"version {learning['version']}"
    lines = [f"Learning: {version}, {learning['examples']} examples, {learning['state']}"]
    lines += [f"Fault: {fault}" for fault in learning["faults"]]
    history = learning["history"]
    if history:
        stride = math.ceil(len(history) / _NUM_POINTS_SHOWN)
        points = history[::-stride][::-1]
        figures = [
            f"{datetime.fromtimestamp(point['time']):%H:%M} {point['tokens_per_step']:.1f}"
            for point in points
        ]
        lines.append(f"Tokens a step: {', '.join(figures)}")
        lines.append(
            "Of the last, {from_drafter:.1f} came from the drafter, and {copied:.1f} were copied".format(
                **history[-1]
            )
        )
    for change in learning["changes"][-_NUM_CHANGES_SHOWN:]:
        when = datetime.fromtimestamp(change["time"])
        lines.append("{:%m-%d %H:%M:%S} version {version} {kind}: {reason}".format(when, **change))
    return lines


def _format_change(change: dict[str, Any]) -> str:
    when = datetime.fromtimestamp(change["time"])
    return "{:%m-%d %H:%M:%S} {deployment} {from} -> {to}: {reason}".format(when, **change)


def _replica_row(role: str, replica: dict[str, Any]) -> list[str]:
    def cell(key: str, template: str = "{}") -> str:
        return "-" if replica.get(key) is None else template.format(replica[key])

    gpus = [str(gpu) for rank in (replica, *replica["ranks"]) for gpu in rank["gpus"]]
    return [
        f"{role} (hung)" if replica.get("hung") else role,
        replica["node"][:8],
        cell("pid"),
        ",".join(gpus) or "-",
        cell("running"),
        cell("waiting"),
        f"{replica['kv_pages_used'] / replica['kv_pages']:.0%}",
        cell("block_size", "{:.1f}"),
        cell("acceptance", "{:.0%}"),
        cell("speedup", "{:.2f}x"),
    ]
