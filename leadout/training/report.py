"""The report at the end of a job: acceptance, the speed-up to expect, and which drafter to keep."""

from typing import NamedTuple

import yaml

from leadout.training.evaluation import AcceptanceStats

_MIN_GAIN = 1.05  # below this, the trial cannot tell two drafters apart


class Comparison(NamedTuple):
    """The speed-ups of the new drafter and of the config's, in the engine and on the same prompts."""

    new: float
    present: float
    present_name: str
    num_prompts: int


def format_report(
    acceptance: AcceptanceStats,
    step_seconds: list[float],
    speculative_config: dict[str, object],
    comparison: Comparison | None,
) -> str:
    """A table with a row for each block size, a verdict, and if the drafter is worth it, its YAML."""
    lines = [
        f"On held-out prompts, over {acceptance.steps} steps:",
        "position  accepted  tokens a step  step ms  speed-up",
    ]
    for block_size, num_accepted in enumerate(acceptance.accepted, 1):
        tokens = acceptance.tokens_per_step(block_size)
        speed_up = acceptance.speed_up(step_seconds, block_size)
        rate = num_accepted / acceptance.steps
        step_ms = 1000 * step_seconds[block_size]
        lines.append(f"{block_size:8}  {rate:8.0%}  {tokens:13.2f}  {step_ms:7.1f}  {speed_up:7.2f}x")
    lines.append(f"A plain step takes {1000 * step_seconds[0]:.1f} ms on this machine.")

    best_size = acceptance.best_block_size(step_seconds)
    speed_up = acceptance.speed_up(step_seconds, best_size)
    if comparison:
        lines.append(
            f"In the engine, on {comparison.num_prompts} of those prompts, it gives {comparison.new:.2f}x, "
            f"and {comparison.present_name} gives {comparison.present:.2f}x."
        )
    if comparison and comparison.new < _MIN_GAIN * comparison.present:
        lines.append("Keep the present drafter. More prompts or minutes may help.")
    elif speed_up < _MIN_GAIN:
        lines.append("It does not pay here, so leave the config as it is. More prompts or minutes may help.")
    else:
        lines += [
            f"Expect about {speed_up:.2f}x for one stream's decoding, at block size {best_size}.",
            "",
            "Use the new drafter. Put this in `args`, and run `leadout apply`:",
            "",
            yaml.safe_dump({"speculative_config": speculative_config}, sort_keys=False, width=1 << 16),
        ]
    return "\n".join(lines)
