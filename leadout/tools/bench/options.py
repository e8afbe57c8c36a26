"""Turns the command's lists and little notations into cells and servers."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from leadout.errors import LeadoutError
from leadout.tools.bench.loads import Load, Poisson, Streams, Swing
from leadout.tools.bench.runner import Cell
from leadout.tools.bench.servers import Server
from leadout.tools.bench.workloads import Workload, built_in

DEFAULT_WORKLOADS = ["code,math,chat,prose,editing@1", "mix@4"]

Number = TypeVar("Number", int, float)


def numbers(option: str, text: str | None, kind: Callable[[str], Number], zero: bool = False) -> list[Number]:
    if text is None:
        return []
    try:
        values = [kind(part) for part in text.split(",")]
        if all(0 < value < math.inf or (zero and value == 0) for value in values):
            return values
    except ValueError:
        pass
    wanted = f"{'whole ' if kind is int else ''}numbers {'from' if zero else 'above'} 0"
    raise LeadoutError(f"{option} takes {wanted}, separated by commas, not {text!r}")


def parse_loads(streams: str | None, rates: str | None, swing: str | None) -> list[Load]:
    loads: list[Load] = [Streams(count) for count in numbers("--streams", streams, int)]
    loads += [Poisson(rate) for rate in numbers("--rate", rates, float)]
    if phases := numbers("--swing", swing, int):
        loads.append(Swing(tuple(phases)))
    return loads


def parse_cells(specs: list[str], from_file: list[Workload], loads: list[Load]) -> list[Cell]:
    """A spec is `NAME[,NAME...][@STREAMS]`. Without `@`, its workloads run under `loads`."""
    if not specs and not from_file:
        specs = ["mix"] if loads else DEFAULT_WORKLOADS
    loads = loads or [Streams(1)]
    cells = []
    for spec in specs:
        names, at, streams = spec.partition("@")
        own_loads = [Streams(count) for count in numbers("--workload NAME@", streams, int)] if at else loads
        cells += [Cell(built_in(name.strip()), load) for name in names.split(",") for load in own_loads]
    if shared := {cell.name for cell in cells} & {workload.name for workload in from_file}:
        raise LeadoutError(
            f"{min(shared)!r} is both a --workload and a category in --prompts; run them apart"
        )
    cells += [Cell(workload, load) for workload in from_file for load in loads]
    return list({(cell.workload.name, cell.load): cell for cell in cells}.values())


def parse_peer(spec: str, api_key: str | None) -> Server:
    name, equals, url = spec.partition("=")
    return Server.at(url, name, api_key) if equals and "://" not in name else Server.at(spec, None, api_key)


def check_outputs(outputs: list[Path], *inputs: Path | None) -> None:
    """A mistake in a path should cost a moment, not a whole run."""
    taken = {path.resolve() for path in inputs if path}
    for path in outputs:
        if path.resolve() in taken:
            raise LeadoutError(f"{path} is given twice; each input and output needs its own file")
        taken.add(path.resolve())
        if not path.parent.is_dir():
            raise LeadoutError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise LeadoutError(f"cannot write {path}: it is a folder, or permission is denied")
