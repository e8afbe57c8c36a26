"""The seconds from `leadout serve` to `Ready`.

    python -m benchmarks.start [CONFIG] [--starts N]

The first start fills the caches of models, kernels and cost curves, and is reported by itself.
"""

import argparse
import statistics
import time

from benchmarks.serving import serving


def time_start(config: str) -> float:
    started_at = time.monotonic()
    with serving(config):
        return time.monotonic() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="ray_config.yaml")
    parser.add_argument("--starts", type=int, default=5, help="How many follow the first.")
    options = parser.parse_args()

    print(f"first start: {time_start(options.config):.1f} s", flush=True)
    seconds = [time_start(options.config) for _ in range(options.starts)]
    print(f"all cached: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")


if __name__ == "__main__":
    main()
