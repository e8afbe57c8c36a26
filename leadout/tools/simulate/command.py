"""The `leadout simulate` command. Its heavy imports wait until it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from leadout.errors import LeadoutError
from leadout.tools.status import fetch_status

_DEFAULT_PEAK_LOAD = 0.9  # as a fraction of what the largest pool is set to serve


def simulate(
    config: Annotated[Path | None, Argument(help="As for serve. By default 1 to 4 targets.")] = None,
    profile: Annotated[Path | None, Option(help="Saved costs. By default an estimate for H100s.")] = None,
    url: Annotated[str | None, Option(help="Take the costs from this running server instead.")] = None,
    save_profile: Annotated[Path | None, Option(help="Write the profile here, and stop.")] = None,
    trace: Annotated[str, Option(help="burst, daily, steady or a CSV file.")] = "burst",
    rate: Annotated[float | None, Option(min=1e-6, help="A shape's peak, in requests a second.")] = None,
    minutes: Annotated[int, Option(min=1, max=44640, help="A shape's length.")] = 60,
    prompt_tokens: Annotated[int, Option(min=1, help="A shape's mean prompt.")] = 500,
    reply_tokens: Annotated[int, Option(min=1, help="A shape's mean reply.")] = 400,
    seed: Annotated[int, Option(help="For a shape's arrivals and lengths.")] = 0,
    start_up: Annotated[int, Option(min=0, max=86400, help="Seconds that a replica takes to start.")] = 90,
    block_sizes: Annotated[str | None, Option(help="As 2,4,8. By default 3 and the largest.")] = None,
    compare: Annotated[bool, Option(help="Also run fixed pools and fixed block sizes.")] = True,
    json: Annotated[Path, Option(help="Where the JSON report goes.")] = Path("leadout-simulate.json"),
    plot: Annotated[Path, Option(help="A .png, .svg or .pdf file.")] = Path("leadout-simulate.png"),
) -> None:
    """Run the real routing, planning and scaling policies over a traffic trace and a cost profile."""
    from leadout.tools.arguments import check_output_paths, parse_numbers
    from leadout.tools.simulate.profile import profile_from_status, read_profile
    from leadout.tools.simulate.report import SimulationReport, max_request_rate, simulate_arms
    from leadout.tools.simulate.system import System
    from leadout.tools.simulate.trace import SHAPES, TraceRequest, generate_trace, read_trace
    from leadout.tools.simulate.verdict import write_verdict
    from leadout.tools.simulate.views import render_plot, render_table

    outputs = [save_profile] if save_profile else [json, plot]
    check_output_paths(outputs, config, profile, Path(trace))
    if profile and url:
        raise LeadoutError("give --profile or --url, not both")
    costs = profile_from_status(fetch_status(url)) if url else read_profile(profile)
    if save_profile:
        save_profile.write_text(costs.model_dump_json() + "\n", encoding="utf-8")
        return
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise LeadoutError(f"--plot must end in .png, .svg or .pdf, and {plot} does not")

    system = System.load(config, costs, start_up)
    fixed_block_sizes = parse_numbers("--block-sizes", block_sizes, int, allow_zero=True)
    max_block_size = system.policy.largest_block
    if max(fixed_block_sizes, default=0) > max_block_size:
        raise LeadoutError(f"--block-sizes: this config and profile draft at most {max_block_size} tokens")

    if trace in SHAPES:
        typical = TraceRequest(0, prompt_tokens, reply_tokens)
        rate = rate or _DEFAULT_PEAK_LOAD * max_request_rate(system, typical)
        requests = generate_trace(trace, rate, 60 * minutes, typical, costs.kv_tokens, seed)
        origin = f"{trace}, up to {rate:.3g} a second, of about {prompt_tokens} + {reply_tokens} tokens"
    elif rate:
        raise LeadoutError("--rate is for a built-in shape; a file has its own times")
    else:
        requests = read_trace(Path(trace))
        origin = repr(Path(trace).name)
    traffic = f"{len(requests):,} requests in {requests[-1].time / 60:.0f} minutes ({origin})"

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"Simulated: {traffic}\nCosts: {costs.source}\n", soft_wrap=True)
    results = simulate_arms(system, requests, fixed_block_sizes)
    rows = list(results) if compare else [next(results)]
    verdict = write_verdict(rows, system.goals)
    report = SimulationReport(costs=costs.source, traffic=traffic, rows=rows, verdict=verdict)
    console.print(render_table(report))
    json.write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")
    render_plot(report, requests).savefig(plot)
    console.print(f"\nWrote {json} and {plot}\n", soft_wrap=True)
    console.print("\n".join(verdict), soft_wrap=True)
