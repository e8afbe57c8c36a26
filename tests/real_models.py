"""The published models that the tests use. Run as a module, it downloads them."""

import sys

from leadout.engine.hub import Source

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))

if __name__ == "__main__":
    for name in [SMALL, MEDIUM, LARGE] if "--all" in sys.argv else [SMALL, MEDIUM]:
        Source.resolve(name, None).weight_files()
