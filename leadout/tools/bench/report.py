"""Everything that a run found. These models are the JSON report's format, and the other outputs show it."""

from datetime import UTC, datetime
from itertools import zip_longest

from pydantic import BaseModel

from leadout.tools.bench.advice import (
    Capacity,
    CellVerdict,
    Gain,
    PolicyRow,
    Verdict,
    find_capacities,
    find_gains,
    judge_cells,
    judge_workloads,
    suggest_policy_table,
)
from leadout.tools.bench.client import RequestResult
from leadout.tools.bench.figures import ResultRow, summarize
from leadout.tools.bench.loads import Load
from leadout.tools.bench.measurements import Cell
from leadout.tools.bench.runner import BenchRun, BenchSettings
from leadout.tools.bench.servers import Server

FORMAT_VERSION = 1


class Mismatch(BaseModel):
    """A request for which two arms gave different texts, and the first character that differs."""

    workload: str
    load: Load
    repeat: int
    request: int
    arms: tuple[str, str]
    character: int


class TextCheck(BaseModel):
    """How many replies were compared with another to the same request, and those that differed."""

    compared: int = 0
    mismatches: list[Mismatch] = []


class RequestRecord(RequestResult):
    """A request's result, and where in the run it belongs."""

    workload: str
    load: Load
    arm: str
    repeat: int
    request: int


class BenchReport(BaseModel):
    """The results of one benchmark run. It is the top level of the JSON report."""

    format_version: int = FORMAT_VERSION
    created: datetime
    complete: bool
    settings: BenchSettings
    servers: list[Server]
    arms: list[str]
    policy_arm: str
    rows: list[ResultRow]
    texts: TextCheck
    verdicts: list[Verdict]
    cell_verdicts: list[CellVerdict] = []
    gains: list[Gain] = []
    policy_table: list[PolicyRow] | None
    capacity: list[Capacity]
    warnings: list[str]
    requests: list[RequestRecord]


def build_report(run: BenchRun) -> BenchReport:
    rows = summarize(run)
    policy_arm = run.policy_arm.name
    policy_rows = [row for row in rows if row.arm == policy_arm and run.has_verdict]
    seconds = {(row.workload, row.load): 0.0 for row in rows}
    for cell, cell_seconds in run.seconds.items():
        seconds[cell.name, cell.load] = cell_seconds
    cell_verdicts = judge_cells(policy_rows, seconds)
    gains = find_gains(rows, policy_arm)
    latency_goal = run.settings.latency_goal
    return BenchReport(
        created=datetime.now(UTC).replace(microsecond=0),
        complete=run.complete,
        settings=run.settings,
        servers=run.servers,
        arms=[arm.name for arm in run.arms],
        policy_arm=policy_arm,
        rows=rows,
        texts=_compare_texts(run),
        verdicts=judge_workloads(cell_verdicts, policy_arm),
        cell_verdicts=cell_verdicts,
        gains=gains,
        policy_table=suggest_policy_table(rows, gains, policy_arm),
        capacity=find_capacities(rows, latency_goal) if latency_goal else [],
        warnings=_list_warnings(run),
        requests=_list_requests(run),
    )


def _list_requests(run: BenchRun) -> list[RequestRecord]:
    return [
        RequestRecord(
            **dict(result),
            workload=measurement.cell.name,
            load=measurement.cell.load,
            arm=measurement.arm.name,
            repeat=measurement.repeat,
            request=index,
        )
        for measurement in run.measurements
        for index, result in sorted(measurement.results.items())
    ]


def _compare_texts(run: BenchRun) -> TextCheck:
    """Compare each reply with the first to the same request, among leadout servers with the same model."""
    check = TextCheck()
    first_replies: dict[tuple[Cell, int, int, str | None], tuple[str, str]] = {}
    for measurement in run.measurements:
        arm = measurement.arm
        if arm.server.leadout is None:
            continue  # other servers do not promise equal text
        for index, result in measurement.succeeded.items():
            key = (measurement.cell, measurement.repeat, index, arm.server.model)
            if key not in first_replies:
                first_replies[key] = (arm.name, result.text)
                continue
            first_arm, first_text = first_replies[key]
            check.compared += 1
            if result.text != first_text:
                mismatch = Mismatch(
                    workload=measurement.cell.name,
                    load=measurement.cell.load,
                    repeat=measurement.repeat,
                    request=index,
                    arms=(first_arm, arm.name),
                    character=_first_difference(first_text, result.text),
                )
                check.mismatches.append(mismatch)
    return check


def _first_difference(text: str, other: str) -> int:
    return next(index for index, (ours, theirs) in enumerate(zip_longest(text, other)) if ours != theirs)


def _list_warnings(run: BenchRun) -> list[str]:
    """What makes the figures incomplete, approximate or unfair."""
    warnings = []
    if not run.complete:
        warnings.append("Interrupted: these are the results so far.")
    for server in run.servers:
        results: list[RequestResult] = []
        for measurement in run.measurements:
            if measurement.arm.server is server:
                results += measurement.succeeded.values()
        if server.refused_fields:
            warnings.append(f"{server.name} refuses these fields: {', '.join(server.refused_fields)}.")
        if any(result.tokens_estimated for result in results):
            warnings.append(f"{server.name} reports no usage, so each chunk was counted as one token.")
        num_cached = sum(result.cached_tokens for result in results)
        if num_cached:
            warnings.append(
                f"{server.name} had an advantage: {num_cached} prompt tokens came from its cache."
            )
    return warnings
