"""The Ray Serve deployments: a Router in front of Targets, which share a pool of Drafters."""

import os

# A Target and a Drafter take turns on the same cores, so OpenMP's threads should spin through the gap
# between two kernels and then sleep. OpenMP reads this once, when torch loads it.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
