"""The report as plain-text tables and sentences, for both the terminal and the page."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from leadout.tools.bench.advice import WORTHWHILE_SPEEDUP, Verdict
from leadout.tools.bench.figures import Figure, Row
from leadout.tools.bench.report import Report

Columns = dict[str, Callable[[Row], str]]

MISSING = "-"
MISMATCHES_SHOWN = 5


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    headings: list[str]
    groups: list[list[list[str]]]  # lines that belong together, such as the arms of one cell
    label_columns: int = 2


def show(figure: Figure | None, unit: str = "") -> str:
    """The value, and half the range of the repeats as a share of it."""
    if figure is None:
        return MISSING
    decimals = sum(figure.value < limit for limit in (0.1, 10, 100))
    value = f"{figure.value:.{decimals}f}{unit}"
    if figure.high == figure.low or not figure.value:
        return value
    return f"{value} ±{(figure.high - figure.low) / 2 / figure.value:.0%}"


def tables(report: Report) -> list[Table]:
    candidates = (
        build(report) for build in (_speed, _latency, _speculation, _policy_against_rest, _capacity)
    )
    return [table for table in candidates if table.groups]


def _by_cell(title: str, caption: str, rows: list[Row], columns: Columns) -> Table:
    groups = [
        [
            ["" if place else f"{workload}, {load}", row.arm, *(column(row) for column in columns.values())]
            for place, row in enumerate(arms)
        ]
        for (workload, load), arms in groupby(rows, lambda row: (row.workload, row.load))
    ]
    return Table(title, caption, ["", "arm", *columns], groups)


def _speed(report: Report) -> Table:
    caption = (
        f"Speed-up is over {report.arms[0]}: in tok/s for steady streams, otherwise in mean latency. "
        "Decode tok/s is per stream, after the first token. ± is half the range of the repeats."
    )
    columns: Columns = {
        "tok/s": lambda row: show(row.tokens_per_second),
        "decode tok/s": lambda row: show(row.decode_tokens_per_second),
        "speed-up": lambda row: show(row.speedup, "x"),
        "failed": lambda row: f"{row.failed}/{row.failed + row.succeeded}",
    }
    return _by_cell("Speed", caption, report.rows, columns)


def _latency(report: Report) -> Table:
    columns: Columns = {
        "mean": lambda row: show(row.latency_mean),
        "median": lambda row: show(row.latency_median),
        "p95": lambda row: show(row.latency_p95),
        "first token": lambda row: show(row.first_token_median),
    }
    return _by_cell("Latency", "In seconds. Time to the first token is a median.", report.rows, columns)


def _speculation(report: Report) -> Table:
    caption = (
        "Predicted is the decode speed-up that acceptance and the server's pass times give for a fixed size. "
        "By position is the share of the guesses there that were kept."
    )
    columns: Columns = {
        "decode speed-up": lambda row: show(row.decode_speedup, "x"),
        "predicted": lambda row: f"{gain:.2f}x" if (gain := row.predicted_decode_speedup) else MISSING,
        "tokens per step": lambda row: show(row.tokens_per_step),
        "acceptance": lambda row: show(row.acceptance),
        "% by position": lambda row: " ".join(
            f"{100 * share.value:.0f}" for share in row.acceptance_by_position if share
        ),
    }
    return _by_cell("Speculation", caption, [row for row in report.rows if row.acceptance], columns)


def _policy_against_rest(report: Report) -> Table:
    others = [arm for arm in report.arms if arm != report.policy_arm]
    lines = [
        [f"{row.workload}, {row.load}", *(show(row.speedup_over.get(arm), "x") for arm in others)]
        for row in report.rows
        if row.arm == report.policy_arm and row.speedup_over
    ]
    title, caption = f"{report.policy_arm} against the rest", f"Above 1, {report.policy_arm} is faster."
    return Table(title, caption, ["", *others], [lines] if lines else [], label_columns=1)


def _capacity(report: Report) -> Table:
    settings = report.settings
    caption = (
        f"The highest measured load with no failure and a p{settings.latency_percentile:g} latency "
        f"of at most {settings.latency_goal or 0:g} s."
    )
    groups = [
        [[workload, entry.arm, str(entry.load or "none")] for entry in entries]
        for workload, entries in groupby(report.capacity, lambda entry: entry.workload)
    ]
    return Table("Latency goal", caption, ["", "arm", "highest load"], groups)


def problems(report: Report) -> list[str]:
    failures: Counter[tuple[str, str]] = Counter()
    for row in report.rows:
        failures.update({(row.arm, error): count for error, count in row.errors.items()})
    lines = [f"{count} failed in {arm}: {error}" for (arm, error), count in failures.most_common()]
    lines += [
        f"{' and '.join(m.arms)} differ from character {m.character}: "
        f"{m.workload}, {m.load}, repeat {m.repeat}, request {m.request}."
        for m in report.texts.mismatches[:MISMATCHES_SHOWN]
    ]
    return report.warnings + lines


def conclusions(report: Report) -> list[str]:
    lines = [_verdict(verdict) for verdict in report.verdicts]
    if not lines:
        lines.append(
            "No verdict on drafting: that takes results with and without a leadout server's drafter."
        )
    compared, different = report.texts.compared, len(report.texts.mismatches)
    if different:
        lines.append(f"Texts DIFFER in {different} of {compared} comparisons.")
    elif compared:
        lines.append(f"Texts are equal in all {compared} comparisons.")
    return lines


def _verdict(verdict: Verdict) -> str:
    best = f"{verdict.speedup:.2f}x with {verdict.arm} at {verdict.load}"
    if verdict.worth_running:
        loads = ", ".join(map(str, verdict.pays_at))
        return f"{verdict.workload}: a drafter is worth running at {loads} (best: {best})."
    return f"{verdict.workload}: a drafter is not worth running (best: {best}, under {WORTHWHILE_SPEEDUP}x)."


def policy_yaml(report: Report) -> str | None:
    if report.policy_table is None:
        return None
    if not report.policy_table:
        return 'user_config:\n  policy: "off"'  # unquoted, YAML reads it as false
    rows = [f"    - {{max_depth: {r.max_depth}, block_size: {r.block_size}}}" for r in report.policy_table]
    return "\n".join(["user_config:", "  policy: table", "  table:", *rows])
