"""The report as plain-text tables and sentences, for both the terminal and the page."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from leadout.tools.bench.advice import CellVerdict, Gain
from leadout.tools.bench.figures import Figure, Ratio, ResultRow
from leadout.tools.bench.report import BenchReport
from leadout.tools.bench.runner import WORTHWHILE_SPEEDUP

Columns = dict[str, Callable[[ResultRow], str]]

MISSING = "-"
MAX_MISMATCHES_SHOWN = 5


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    headings: list[str]
    groups: list[list[list[str]]]  # lines that belong together, such as the arms of one cell
    label_columns: int = 2


def format_figure(figure: Figure | None) -> str:
    """A figure as "2.80 ±36%": its value, and half the range of the repeats as a percentage of that."""
    if figure is None:
        return MISSING
    decimals = sum(figure.value < limit for limit in (0.1, 10, 100))
    value = f"{figure.value:.{decimals}f}"
    if figure.high == figure.low or not figure.value:
        return value
    return f"{value} ±{(figure.high - figure.low) / 2 / figure.value:.0%}"


def format_ratio(ratio: Ratio | None) -> str:
    """A ratio as "1.42x (1.31-1.55)", with its confidence interval if it has one."""
    if ratio is None:
        return MISSING
    if ratio.interval is None:
        return f"{ratio.value:.2f}x"
    low, high = ratio.interval
    high_text = f"{high:.2f}" if high < 100 else "inf"
    return f"{ratio.value:.2f}x ({low:.2f}-{high_text})"


def _format_prediction(row: ResultRow) -> str:
    speedup = row.predicted_decode_speedup
    return f"{speedup:.2f}x" if speedup else MISSING


def build_tables(report: BenchReport) -> list[Table]:
    """The report's tables, less those that would be empty."""
    tables = [
        _speed_table(report),
        _latency_table(report),
        _speculation_table(report),
        _policy_table(report),
        _capacity_table(report),
    ]
    return [table for table in tables if table.groups]


def _table_by_cell(title: str, caption: str, rows: list[ResultRow], columns: Columns) -> Table:
    """A table with a line for each row, in a group for each cell. A group's first line names its cell."""
    groups = []
    for (workload, load), cell_rows in groupby(rows, lambda row: (row.workload, row.load)):
        lines = [
            ["", row.arm, *(format_column(row) for format_column in columns.values())] for row in cell_rows
        ]
        lines[0][0] = f"{workload}, {load}"
        groups.append(lines)
    return Table(title, caption, ["", "arm", *columns], groups)


def _speed_table(report: BenchReport) -> Table:
    caption = (
        f"Speed-up is over {report.arms[0]}: in tok/s for steady streams, otherwise in mean latency. "
        "Decode tok/s is per stream, after the first token. ± is half the range of the repeats, and a ratio "
        "has its 95% confidence interval."
    )
    columns: Columns = {
        "tok/s": lambda row: format_figure(row.tokens_per_second),
        "decode tok/s": lambda row: format_figure(row.decode_tokens_per_second),
        "speed-up": lambda row: format_ratio(row.speedup),
        "failed": lambda row: f"{row.failed}/{row.failed + row.succeeded}",
    }
    return _table_by_cell("Speed", caption, report.rows, columns)


def _latency_table(report: BenchReport) -> Table:
    columns: Columns = {
        "mean": lambda row: format_figure(row.latency_mean),
        "median": lambda row: format_figure(row.latency_median),
        "p95": lambda row: format_figure(row.latency_p95),
        "first token": lambda row: format_figure(row.first_token_median),
    }
    return _table_by_cell("Latency", "In seconds. Time to the first token is a median.", report.rows, columns)


def _speculation_table(report: BenchReport) -> Table:
    caption = (
        "Predicted is the decode speed-up that acceptance and the server's pass times give for a fixed size. "
        "By position is the share of the draft tokens there that were accepted."
    )
    columns: Columns = {
        "decode speed-up": lambda row: format_ratio(row.decode_speedup),
        "predicted": _format_prediction,
        "tokens per step": lambda row: format_figure(row.tokens_per_step),
        "acceptance": lambda row: format_figure(row.acceptance),
        "% by position": lambda row: " ".join(
            f"{100 * rate.value:.0f}" for rate in row.acceptance_by_position if rate
        ),
    }
    return _table_by_cell("Speculation", caption, [row for row in report.rows if row.acceptance], columns)


def _policy_table(report: BenchReport) -> Table:
    """The speed-up of the main server's own policy over each other arm."""
    others = [arm for arm in report.arms if arm != report.policy_arm]
    lines = [
        [f"{row.workload}, {row.load}", *(format_ratio(row.speedup_over.get(arm)) for arm in others)]
        for row in report.rows
        if row.arm == report.policy_arm and row.speedup_over
    ]
    title = f"{report.policy_arm} against the rest"
    caption = f"Above 1, {report.policy_arm} is faster."
    return Table(title, caption, ["", *others], [lines] if lines else [], label_columns=1)


def _capacity_table(report: BenchReport) -> Table:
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


def list_problems(report: BenchReport) -> list[str]:
    """A line for each warning, each cause of failure and each of the first texts that differ."""
    failures: Counter[tuple[str, str]] = Counter()
    for row in report.rows:
        failures.update({(row.arm, error): count for error, count in row.errors.items()})
    lines = [f"{count} failed in {arm}: {error}" for (arm, error), count in failures.most_common()]
    lines += [
        f"{' and '.join(mismatch.arms)} differ from character {mismatch.character}: "
        f"{mismatch.workload}, {mismatch.load}, repeat {mismatch.repeat}, request {mismatch.request}."
        for mismatch in report.texts.mismatches[:MAX_MISMATCHES_SHOWN]
    ]
    return report.warnings + lines


def list_conclusions(report: BenchReport) -> list[str]:
    """A line for each cell's verdict and each gain, and one on whether the texts were equal."""
    lines = [_format_verdict(verdict, report.policy_arm) for verdict in report.cell_verdicts]
    lines += [_format_gain(gain, report.policy_arm) for gain in report.gains]
    if not lines:
        lines.append(
            "No verdict on drafting: that takes results with and without a leadout server's drafter."
        )
    compared = report.texts.compared
    different = len(report.texts.mismatches)
    if different:
        lines.append(f"Texts DIFFER in {different} of {compared} comparisons.")
    elif compared:
        lines.append(f"Texts are equal in all {compared} comparisons.")
    return lines


def _format_verdict(verdict: CellVerdict, policy_arm: str) -> str:
    cell = f"{verdict.workload}, {verdict.load}"
    measured = f"{policy_arm} is {format_ratio(verdict.speedup)} bypass"
    if verdict.outcome == "worth running":
        return f"{cell}: a drafter is worth running. {measured}."
    if verdict.outcome == "not worth running":
        return f"{cell}: a drafter is not worth running. {measured}, under {WORTHWHILE_SPEEDUP}x."
    if verdict.more_repeats is None or verdict.more_seconds is None:
        return f"{cell}: not enough data. {measured}, too near {WORTHWHILE_SPEEDUP}x for more to settle it."
    repeats = "1 more repeat" if verdict.more_repeats == 1 else f"{verdict.more_repeats} more repeats"
    needed = f"about {repeats}, or {math.ceil(verdict.more_seconds)} s"
    return f"{cell}: not enough data. {measured}; to tell it from {WORTHWHILE_SPEEDUP}x takes {needed}."


def _format_gain(gain: Gain, policy_arm: str) -> str:
    cell = f"{gain.workload}, {gain.load}"
    return f"{cell}: {gain.arm} is faster than {policy_arm}, at {format_ratio(gain.speedup)}."


def format_policy_yaml(report: BenchReport) -> str | None:
    """The suggested policy as the Router's `user_config`, or None if none was shown to be better."""
    if report.policy_table is None:
        return None
    if not report.policy_table:
        return 'user_config:\n  policy: "off"'  # unquoted, YAML reads it as false
    rows = [
        f"    - {{max_depth: {row.max_depth}, block_size: {row.block_size}}}" for row in report.policy_table
    ]
    return "\n".join(["user_config:", "  policy: table", "  table:", *rows])
