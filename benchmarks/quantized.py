"""What `quantization` gains in speed: the default pair served in bfloat16, int8 and int4, by turns.

python -m benchmarks.quantized [--repeats 8]
"""

import argparse
from contextlib import ExitStack

from benchmarks.serving import PORT, ServerProcess, serving
from benchmarks.turns import Comparison, print_row, take_prompts, warm_up
from leadout.tools.bench.measurements import decode_rate
from leadout.tools.bench.servers import Arm

BASELINE = "bfloat16"
QUANTIZATIONS = ("int8", "int4")


def compare(
    title: str, servers: dict[str, ServerProcess], block_size: int | None, max_tokens: int, num_turns: int
) -> None:
    """Time one stream's decoding on the mix, and print the table's row."""
    arms = [Arm(name, served.server, block_size) for name, served in servers.items()]
    warm_up(arms)
    comparison = Comparison(arms, decode_rate, servers.values())
    for turn in range(num_turns):
        comparison.run_turn(take_prompts("mix", 1, turn, max_tokens))
    rates = [f"{comparison.rate(name):.1f}" for name in servers]
    ratios = [comparison.describe_ratio(name, BASELINE) for name in QUANTIZATIONS]
    print_row([title, *rates, *ratios])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `leadout serve`.")
    parser.add_argument("--repeats", type=int, default=8)
    options, serve_arguments = parser.parse_known_args()

    with ExitStack() as stack:
        servers = {BASELINE: stack.enter_context(serving(*serve_arguments))}
        for port, name in enumerate(QUANTIZATIONS, PORT + 1):
            servers[name] = stack.enter_context(
                serving(*serve_arguments, f"--quantization={name}", port=port)
            )
        ratios = [f"{name} over {BASELINE}" for name in QUANTIZATIONS]
        print_row(["tokens a second", *servers, *ratios], heading=True)
        compare("plain decoding", servers, 0, 16, options.repeats)
        compare("with the drafter", servers, None, 48, options.repeats)


if __name__ == "__main__":
    main()
