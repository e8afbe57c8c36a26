"""The `leadout bench` command. Its heavy imports wait until it runs, so that `leadout --help` is quick."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from leadout.errors import LeadoutError
from leadout.machine import API_KEY

if TYPE_CHECKING:
    from leadout.tools.bench.runner import BenchRun

EXIT_INTERRUPTED = 130
_DEFAULT_REPEATS = 2
_DEFAULT_TIME_LIMIT_S = 600


def _option(panel: str, help: str, *names: str, **limits: Any) -> Any:
    """A typer option that is listed under `panel` in --help, and refuses NaN and infinity."""
    return typer.Option(*names, help=help, rich_help_panel=panel, callback=_require_finite, **limits)


def _require_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise typer.BadParameter("must be a finite number")
    return value


def bench(
    url: Annotated[str, _option("Servers", "The server to measure.")] = "http://127.0.0.1:8000",
    model: Annotated[str | None, _option("Servers", "Its model; by default the first it lists.")] = None,
    api_key: Annotated[str | None, _option("Servers", "Its API key.", envvar=API_KEY)] = None,
    peer: Annotated[
        list[str] | None, _option("Servers", "Another server, as URL or NAME=URL. Repeatable.")
    ] = None,
    peer_api_key: Annotated[str | None, _option("Servers", "The API key for the peers.")] = None,
    block_sizes: Annotated[
        str | None, _option("Servers", "Fixed sizes, as 2,4,8; 0 for none. By default 3 and the largest.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        _option("Requests", "code, math, chat, prose, editing or mix, as code,prose or mix@2,8. Repeatable."),
    ] = None,
    prompts: Annotated[
        Path | None, _option("Requests", "Request bodies, Spec-Bench, ShareGPT or one prompt a line.")
    ] = None,
    sample: Annotated[
        int | None, _option("Requests", "Prompts from each category of the file.", min=1)
    ] = None,
    max_tokens: Annotated[int | None, _option("Requests", "By default the file's, or 32.", min=1)] = None,
    temperature: Annotated[float | None, _option("Requests", "By default the file's, or 0.", min=0)] = None,
    ignore_eos: Annotated[bool, _option("Requests", "Always reach --max-tokens.", "--ignore-eos")] = False,
    seed: Annotated[int, _option("Requests", "For sampling, arrivals and --sample.", min=0)] = 0,
    streams: Annotated[str | None, _option("Load", "Stream counts to sweep, as 1,4,8.")] = None,
    rate: Annotated[str | None, _option("Load", "Poisson arrivals a second, as 0.5,1,2.")] = None,
    swing: Annotated[str | None, _option("Load", "Stream counts within one measurement, as 1,8,1.")] = None,
    requests: Annotated[
        int | None, _option("Load", "Requests in each measurement; at least one a stream.", min=1)
    ] = None,
    repeats: Annotated[
        int | None, _option("Load", "Measurements of each arm in each cell. By default until settled.", min=1)
    ] = None,
    time_limit: Annotated[
        float | None,
        _option("Load", "Seconds for settling verdicts. By default 600 without --repeats.", min=0),
    ] = None,
    warm_up: Annotated[bool, _option("Load", "Send each arm one unmeasured request first.")] = True,
    timeout: Annotated[float, _option("Load", "Seconds before a request has failed.", min=0.001)] = 600,
    latency_goal: Annotated[
        float | None, _option("Report", "Find the highest load served within these seconds.", min=0.001)
    ] = None,
    latency_percentile: Annotated[float, _option("Report", "The goal's percentile.", min=0, max=100)] = 50,
    json: Annotated[Path, _option("Report", "Where the JSON report goes.")] = Path("leadout-bench.json"),
    html: Annotated[Path, _option("Report", "Where the HTML page goes.")] = Path("leadout-bench.html"),
) -> None:
    """Measure a running OpenAI-compatible server. On leadout, compare bypass, fixed sizes and its policy."""
    from leadout.tools.arguments import check_output_paths, parse_numbers
    from leadout.tools.bench import options, workloads
    from leadout.tools.bench.runner import BenchRun, BenchSettings
    from leadout.tools.bench.servers import Server

    if sample and not prompts:
        raise LeadoutError("--sample takes prompts from a file; give one with --prompts")
    check_output_paths([json, html], prompts)
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "ignore_eos": ignore_eos or None}
    if repeats is None and time_limit is None:
        time_limit = _DEFAULT_TIME_LIMIT_S
    settings = BenchSettings(
        block_sizes=parse_numbers("--block-sizes", block_sizes, int, allow_zero=True) or None,
        requests=requests,
        repeats=repeats or _DEFAULT_REPEATS,
        time_limit=time_limit,
        seed=seed,
        warm_up=warm_up,
        timeout=timeout,
        sampling={name: value for name, value in sampling.items() if value is not None},
        latency_goal=latency_goal,
        latency_percentile=latency_percentile,
    )
    file_workloads = workloads.from_file(prompts, sample, seed) if prompts else []
    loads = options.parse_loads(streams, rate, swing)
    cells = options.parse_cells(workload or [], file_workloads, loads)
    peers = [options.parse_peer(spec, peer_api_key) for spec in peer or []]
    main_server = Server.from_url(url, None, api_key, model)
    _run_and_report(BenchRun([main_server, *peers], cells, settings), json, html)


def _run_and_report(run: "BenchRun", json: Path, html: Path) -> None:
    """Run the benchmark and report on it, or after Ctrl-C on as much of it as has finished."""
    import asyncio

    from leadout.tools.bench.report import build_report
    from leadout.tools.bench.terminal import print_report, progress_bar

    with suppress(KeyboardInterrupt):
        asyncio.run(run.execute(progress_bar()))
    if not any(measurement.results for measurement in run.measurements):
        typer.echo("Interrupted before any request had finished.", err=True)
        raise typer.Exit(EXIT_INTERRUPTED)

    report = build_report(run)
    try:
        _write(json, report.model_dump_json(indent=1))
        from leadout.tools.bench.page import render_page  # slow to load, so the figures are saved first

        _write(html, render_page(report))
    finally:
        print_report(report)
    typer.echo(f"\nWrote {json} and {html}", err=True)

    if not run.complete:
        raise typer.Exit(EXIT_INTERRUPTED)
    if not any(row.succeeded for row in report.rows):
        raise LeadoutError("every request failed")
    if report.texts.mismatches:
        raise LeadoutError("the arms did not all give the same text")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise LeadoutError(f"cannot write {path}: {error.strerror}") from error
