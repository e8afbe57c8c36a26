"""Parses the options of `leadout bench` into loads, cells and servers."""

from leadout.errors import LeadoutError
from leadout.tools.arguments import parse_numbers
from leadout.tools.bench.loads import Load, Poisson, Streams, Swing
from leadout.tools.bench.measurements import Cell
from leadout.tools.bench.servers import Server
from leadout.tools.bench.workloads import Workload, built_in

DEFAULT_WORKLOADS = ["code,math,chat,prose,editing@1", "mix@4"]


def parse_loads(streams: str | None, rates: str | None, swing: str | None) -> list[Load]:
    loads: list[Load] = [Streams(count) for count in parse_numbers("--streams", streams, int)]
    loads += [Poisson(rate) for rate in parse_numbers("--rate", rates, float)]
    phases = parse_numbers("--swing", swing, int)
    if phases:
        loads.append(Swing(tuple(phases)))
    return loads


def parse_cells(specs: list[str], file_workloads: list[Workload], loads: list[Load]) -> list[Cell]:
    """Pair workloads with loads. A spec is `NAME[,NAME...][@STREAMS]`, and without `@` runs under `loads`."""
    if not specs and not file_workloads:
        specs = ["mix"] if loads else DEFAULT_WORKLOADS
    loads = loads or [Streams(1)]
    cells = []
    for spec in specs:
        names, has_streams, streams = spec.partition("@")
        spec_loads = loads
        if has_streams:
            spec_loads = [Streams(count) for count in parse_numbers("--workload NAME@", streams, int)]
        cells += [Cell(built_in(name.strip()), load) for name in names.split(",") for load in spec_loads]
    clashes = {cell.name for cell in cells} & {workload.name for workload in file_workloads}
    if clashes:
        raise LeadoutError(
            f"{min(clashes)!r} is both a --workload and a category in --prompts; run them apart"
        )
    cells += [Cell(workload, load) for workload in file_workloads for load in loads]
    unique_cells = {(cell.workload.name, cell.load): cell for cell in cells}
    return list(unique_cells.values())


def parse_peer(spec: str, api_key: str | None) -> Server:
    """Parse `URL` or `NAME=URL`."""
    name, has_equals, url = spec.partition("=")
    if has_equals and "://" not in name:
        return Server.from_url(url, name, api_key)
    return Server.from_url(spec, None, api_key)
