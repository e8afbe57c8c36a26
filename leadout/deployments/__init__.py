"""The Ray Serve deployments: a Router in front of Targets, which share a pool of Drafters."""

import os

# Target and Drafter use the same cores by turns, so OpenMP's threads must sleep soon after a pass:
# they wait out the gap between two kernels, and no longer. It reads this once, when torch loads it.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
