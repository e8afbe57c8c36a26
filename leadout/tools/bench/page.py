"""The report as one HTML page that needs no other file."""

import io
import warnings
from collections.abc import Callable, Iterator
from importlib.resources import files
from operator import attrgetter

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Plot
from matplotlib.ticker import MaxNLocator, PercentFormatter

from leadout.tools.bench.figures import Figure, Ratio, ResultRow
from leadout.tools.bench.report import BenchReport
from leadout.tools.bench.runner import WORTHWHILE_SPEEDUP
from leadout.tools.bench.tables import build_tables, format_policy_yaml, list_conclusions, list_problems

# Okabe and Ito's palette, which colour-blind readers can tell apart, behind grey for the baseline.
COLOURS = ["#999999", "#56b4e9", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#f0e442", "#000000"]
MAX_LABEL_LENGTH = 40


def render_page(report: BenchReport) -> str:
    source = files("leadout.tools.bench").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    # Text stays text: dollar signs are not mathematics, and the browser supplies the glyphs.
    with mpl.rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plots = [(title, _to_svg(plot)) for title, plot in _plots(report)]
    return template.render(
        report=report,
        conclusions=list_conclusions(report),
        problems=list_problems(report),
        policy=format_policy_yaml(report),
        tables=build_tables(report),
        plots=plots,
    )


def _plots(report: BenchReport) -> Iterator[tuple[str, Plot]]:
    """Yield the title and the plot of each metric that the report has results for."""
    if report.verdicts:
        plot = _bar_plot(report, attrgetter("speedup"), f"times as fast as {report.arms[0]}")
        plot.axes[0].axvline(1, color="black", linewidth=0.8)
        plot.axes[0].axvline(WORTHWHILE_SPEEDUP, color="black", linewidth=0.8, linestyle="--")
        yield f"Speed-up (a drafter pays beyond the dashed line, at {WORTHWHILE_SPEEDUP}x)", plot
    if any(row.succeeded for row in report.rows):
        yield "Throughput", _bar_plot(report, attrgetter("tokens_per_second"), "tokens a second, end to end")
        yield "Median latency", _bar_plot(report, attrgetter("latency_median"), "seconds")
    if any(row.acceptance for row in report.rows):
        yield "Acceptance by position", _acceptance_plot(report)


def _bar_plot(report: BenchReport, figure_of: Callable[[ResultRow], Figure | None], unit: str) -> Plot:
    """One figure of every row as horizontal bars, with a group for each cell and a colour for each arm."""
    cells = list(dict.fromkeys((row.workload, row.load) for row in report.rows))
    plot, axes = _new_plot(height=1.2 + len(cells) * (0.14 * len(report.arms) + 0.12))
    thickness = 0.8 / len(report.arms)
    legend = {}
    for row in report.rows:
        figure = figure_of(row)
        if figure is None:
            continue
        low, high = _error_bar(figure)
        arm_index = report.arms.index(row.arm)
        (bar,) = axes.barh(
            cells.index((row.workload, row.load)) - 0.4 + (arm_index + 0.5) * thickness,
            figure.value,
            thickness,
            xerr=[[figure.value - low], [high - figure.value]],
            color=COLOURS[arm_index % len(COLOURS)],
            error_kw={"linewidth": 0.8},
        )
        legend[row.arm[:MAX_LABEL_LENGTH]] = bar
    axes.set_yticks(range(len(cells)), [f"{name[:MAX_LABEL_LENGTH]}, {load}" for name, load in cells])
    axes.invert_yaxis()
    axes.set_xlabel(unit)
    plot.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=6, frameon=False)
    return plot


def _error_bar(figure: Figure) -> tuple[float, float]:
    """A ratio's confidence interval, cut so that a wide one leaves the bars readable, or else the range."""
    if isinstance(figure, Ratio) and figure.interval:
        low, high = figure.interval
        return low, min(high, 3 * figure.value)
    return figure.low, figure.high


def _acceptance_plot(report: BenchReport) -> Plot:
    """Acceptance by position, with a line for each workload.

    A line comes from the largest fixed block size, since a policy drafts far only when it is confident.
    """
    drafting = sorted((row for row in report.rows if row.acceptance), key=lambda row: -(row.block_size or 0))
    chosen: dict[str, ResultRow] = {}
    for row in drafting:
        chosen.setdefault(row.workload, row)
    plot, axes = _new_plot(height=3.8)
    legend = {}
    for index, row in enumerate(chosen.values()):
        points = [
            (position, rate.value) for position, rate in enumerate(row.acceptance_by_position, 1) if rate
        ]
        positions, rates = zip(*points, strict=True)
        line_style = "o-" if index < len(COLOURS) else "s--"
        (line,) = axes.plot(positions, rates, line_style, color=COLOURS[index % len(COLOURS)])
        legend[f"{row.workload[:MAX_LABEL_LENGTH]}, {row.arm}"] = line
    axes.set(xlabel="position in the block", ylabel="accepted", ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    plot.legend(legend.values(), legend.keys(), loc="outside right upper", frameon=False)
    return plot


def _new_plot(height: float) -> tuple[Plot, Axes]:
    plot = Plot(figsize=(9, height), layout="constrained")
    axes = plot.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return plot, axes


def _to_svg(plot: Plot) -> str:
    buffer = io.StringIO()
    plot.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
