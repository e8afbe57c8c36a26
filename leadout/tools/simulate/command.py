"""The `leadout simulate` command. Its heavy imports wait until it runs, so that `--help` is quick."""

from itertools import islice
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from leadout.errors import LeadoutError
from leadout.tools.status import fetch_status

_PEAK_SHARE = 0.9  # of what the largest pool is set to serve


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
    from leadout.tools.bench.options import check_outputs, numbers
    from leadout.tools.simulate import report, views
    from leadout.tools.simulate.profile import profile_from_status, read_profile
    from leadout.tools.simulate.system import System
    from leadout.tools.simulate.trace import SHAPES, Request, read_trace, shaped

    check_outputs([save_profile] if save_profile else [json, plot], config, profile, Path(trace))
    if profile and url:
        raise LeadoutError("give --profile or --url, not both")
    costs = profile_from_status(fetch_status(url)) if url else read_profile(profile)
    if save_profile:
        save_profile.write_text(costs.model_dump_json() + "\n", encoding="utf-8")
        return
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise LeadoutError(f"--plot must end in .png, .svg or .pdf, and {plot} does not")
    system, sizes = System.load(config, costs, start_up), numbers("--block-sizes", block_sizes, int, True)
    if max(sizes, default=0) > (largest := system.policy.largest_block):
        raise LeadoutError(f"--block-sizes: this config and profile draft at most {largest} tokens")
    if trace in SHAPES:
        typical = Request(0, prompt_tokens, reply_tokens)
        rate = rate or _PEAK_SHARE * report.full_rate(system, typical)
        requests = shaped(trace, rate, 60 * minutes, typical, costs.kv_tokens, seed)
        traffic = f"{trace}, up to {rate:.3g} a second, of about {prompt_tokens} + {reply_tokens} tokens"
    elif rate:
        raise LeadoutError("--rate is for a built-in shape; a file has its own times")
    else:
        requests, traffic = read_trace(Path(trace)), repr(Path(trace).name)
    traffic = f"{len(requests):,} requests in {requests[-1].time / 60:.0f} minutes ({traffic})"

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"Simulated: {traffic}\nCosts: {costs.source}\n", soft_wrap=True)
    rows = [*islice(report.compare(system, requests, sizes), None if compare else 1)]
    result = report.Report(costs=costs.source, traffic=traffic, rows=rows)
    console.print(views.table(result))
    json.write_text(result.model_dump_json(indent=1) + "\n", encoding="utf-8")
    views.picture(result, requests).savefig(plot)
    console.print(f"\nWrote {json} and {plot}", soft_wrap=True)
