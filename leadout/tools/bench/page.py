"""The report as one HTML page that needs no other file."""

import io
import warnings
from collections.abc import Callable, Iterator
from importlib.resources import files
from operator import attrgetter

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator, PercentFormatter

from leadout.tools.bench.advice import WORTHWHILE_SPEEDUP
from leadout.tools.bench.figures import Figure, Row
from leadout.tools.bench.report import Report
from leadout.tools.bench.tables import conclusions, policy_yaml, problems, tables

# Okabe and Ito's palette, which colour-blind readers can tell apart, behind grey for the baseline.
COLOURS = ["#999999", "#56b4e9", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#f0e442", "#000000"]
LONGEST_LABEL = 40


def render_page(report: Report) -> str:
    source = files("leadout.tools.bench").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    # Text stays text: dollar signs are not mathematics, and the browser supplies the glyphs.
    with mpl.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plots = [(title, _to_svg(canvas)) for title, canvas in _plots(report)]
    return template.render(
        report=report,
        conclusions=conclusions(report),
        problems=problems(report),
        policy=policy_yaml(report),
        tables=tables(report),
        plots=plots,
    )


def _plots(report: Report) -> Iterator[tuple[str, Canvas]]:
    if report.verdicts:
        canvas = _bars(report, attrgetter("speedup"), f"times as fast as {report.arms[0]}")
        canvas.axes[0].axvline(1, color="black", linewidth=0.8)
        canvas.axes[0].axvline(WORTHWHILE_SPEEDUP, color="black", linewidth=0.8, linestyle="--")
        yield f"Speed-up (a drafter pays beyond the dashed line, at {WORTHWHILE_SPEEDUP}x)", canvas
    if any(row.succeeded for row in report.rows):
        yield "Throughput", _bars(report, attrgetter("tokens_per_second"), "tokens a second, end to end")
        yield "Median latency", _bars(report, attrgetter("latency_median"), "seconds")
    if any(row.acceptance for row in report.rows):
        yield "Acceptance by position", _acceptance(report)


def _bars(report: Report, figure_of: Callable[[Row], Figure | None], unit: str) -> Canvas:
    cells = list(dict.fromkeys((row.workload, row.load) for row in report.rows))
    canvas, axes = _blank(height=1.2 + len(cells) * (0.14 * len(report.arms) + 0.12))
    thickness = 0.8 / len(report.arms)
    legend = {}
    for row in report.rows:
        if figure := figure_of(row):
            place = report.arms.index(row.arm)
            (legend[row.arm[:LONGEST_LABEL]],) = axes.barh(
                cells.index((row.workload, row.load)) - 0.4 + (place + 0.5) * thickness,
                figure.value,
                thickness,
                xerr=[[figure.value - figure.low], [figure.high - figure.value]],
                color=COLOURS[place % len(COLOURS)],
                error_kw={"linewidth": 0.8},
            )
    axes.set_yticks(range(len(cells)), [f"{name[:LONGEST_LABEL]}, {load}" for name, load in cells])
    axes.invert_yaxis()
    axes.set_xlabel(unit)
    canvas.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=6, frameon=False)
    return canvas


def _acceptance(report: Report) -> Canvas:
    """One line a workload, from its largest fixed block: a policy drafts far only when it is sure."""
    drafting = sorted((row for row in report.rows if row.acceptance), key=lambda row: -(row.block_size or 0))
    chosen: dict[str, Row] = {}
    for row in drafting:
        chosen.setdefault(row.workload, row)
    canvas, axes = _blank(height=3.8)
    legend = {}
    for place, row in enumerate(chosen.values()):
        points = [(i, share.value) for i, share in enumerate(row.acceptance_by_position, 1) if share]
        lap, colour = divmod(place, len(COLOURS))
        label = f"{row.workload[:LONGEST_LABEL]}, {row.arm}"
        (legend[label],) = axes.plot(
            *zip(*points, strict=True), "s--" if lap else "o-", color=COLOURS[colour]
        )
    axes.set(xlabel="guess in the block", ylabel="kept", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    canvas.legend(legend.values(), legend.keys(), loc="outside right upper", frameon=False)
    return canvas


def _blank(height: float) -> tuple[Canvas, Axes]:
    canvas = Canvas(figsize=(9, height), layout="constrained")
    axes = canvas.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return canvas, axes


def _to_svg(canvas: Canvas) -> str:
    buffer = io.StringIO()
    canvas.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
