"""Everything that a run found. This model is the JSON report, and the other outputs are drawn from it."""

from datetime import UTC, datetime
from itertools import zip_longest

from pydantic import BaseModel

from leadout.tools.bench.advice import Capacity, PolicyRow, Verdict, capacities, policy_table, verdicts
from leadout.tools.bench.client import Reply
from leadout.tools.bench.figures import Row, summarise
from leadout.tools.bench.loads import Load
from leadout.tools.bench.runner import Cell, Run, Settings
from leadout.tools.bench.servers import BYPASS, Server

FORMAT_VERSION = 1


class Mismatch(BaseModel):
    workload: str
    load: Load
    repeat: int
    request: int
    arms: tuple[str, str]
    character: int


class TextCheck(BaseModel):
    compared: int = 0
    mismatches: list[Mismatch] = []


class Request(Reply):
    workload: str
    load: Load
    arm: str
    repeat: int
    request: int


class Report(BaseModel):
    format_version: int = FORMAT_VERSION
    created: datetime
    complete: bool
    settings: Settings
    servers: list[Server]
    arms: list[str]
    policy_arm: str
    rows: list[Row]
    texts: TextCheck
    verdicts: list[Verdict]
    policy_table: list[PolicyRow] | None
    capacity: list[Capacity]
    warnings: list[str]
    requests: list[Request]


def build_report(run: Run) -> Report:
    rows = summarise(run)
    own_arms = [arm.name for arm in run.arms if arm.server is run.servers[0]]
    goal = run.settings.latency_goal
    return Report(
        created=datetime.now(UTC).replace(microsecond=0),
        complete=run.complete,
        settings=run.settings,
        servers=run.servers,
        arms=[arm.name for arm in run.arms],
        policy_arm=own_arms[-1],
        rows=rows,
        texts=_check_texts(run),
        verdicts=verdicts(rows, set(own_arms[1:]) if own_arms[0] == BYPASS else set()),
        policy_table=policy_table(rows),
        capacity=capacities(rows, goal) if goal else [],
        warnings=_warnings(run),
        requests=[
            Request(
                **dict(reply),
                workload=m.cell.name,
                load=m.cell.load,
                arm=m.arm.name,
                repeat=m.repeat,
                request=i,
            )
            for m in run.measurements
            for i, reply in sorted(m.replies.items())
        ],
    )


def _check_texts(run: Run) -> TextCheck:
    """Only leadout promises equal text, and only for one model."""
    check = TextCheck()
    first: dict[tuple[Cell, int, int, str | None], tuple[str, str]] = {}
    for measurement in run.measurements:
        cell, arm, repeat = measurement.cell, measurement.arm, measurement.repeat
        for index, reply in measurement.succeeded.items() if arm.server.leadout else ():
            first_arm, text = first.setdefault(
                (cell, repeat, index, arm.server.model), (arm.name, reply.text)
            )
            check.compared += first_arm != arm.name
            if reply.text != text:
                mismatch = Mismatch(
                    workload=cell.name,
                    load=cell.load,
                    repeat=repeat,
                    request=index,
                    arms=(first_arm, arm.name),
                    character=next(i for i, (a, b) in enumerate(zip_longest(text, reply.text)) if a != b),
                )
                check.mismatches.append(mismatch)
    return check


def _warnings(run: Run) -> list[str]:
    warnings = [] if run.complete else ["Interrupted: these are the results so far."]
    for server in run.servers:
        replies = [r for m in run.measurements if m.arm.server is server for r in m.succeeded.values()]
        if server.refused_fields:
            warnings.append(f"{server.name} refuses these fields: {', '.join(server.refused_fields)}.")
        if any(reply.tokens_estimated for reply in replies):
            warnings.append(f"{server.name} reports no usage, so each chunk was counted as one token.")
        if cached := sum(reply.cached_tokens for reply in replies):
            warnings.append(f"{server.name} had an advantage: {cached} prompt tokens came from its cache.")
    return warnings
