"""The progress bar and the report, in the terminal."""

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from leadout.tools.bench.report import BenchReport
from leadout.tools.bench.tables import build_tables, format_policy_yaml, list_conclusions, list_problems

WIDTH_IN_A_FILE = 160


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=1,  # the server may be sharing these cores
    )


def print_report(report: BenchReport) -> None:
    # Names and errors are other people's text, so nothing is read as markup.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = WIDTH_IN_A_FILE
    for table in build_tables(report):
        grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(table.headings):
            grid.add_column(
                heading, justify="left" if index < table.label_columns else "right", overflow="fold"
            )
        for group in table.groups:
            for line in group:
                grid.add_row(*line, end_section=line is group[-1])
        console.print(table.title, style="bold")
        console.print(grid)
        console.print(table.caption, style="dim", end="\n\n")
    for problem in list_problems(report):
        console.print(problem, style="yellow", soft_wrap=True)
    console.print("Verdict", style="bold")
    console.print("\n".join(list_conclusions(report)), soft_wrap=True)
    policy = format_policy_yaml(report)
    if policy:
        console.print(f"\nThis measured faster. To use it, paste it under the Router deployment:\n\n{policy}")
