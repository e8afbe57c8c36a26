"""Runs the self-test on a machine that has the engine's dependencies, but not those of the CLI."""

import argparse
import sys

from leadout.engine.selftest.stages import run

parser = argparse.ArgumentParser("python -m leadout.engine.selftest", description="Check the GPU path.")
parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names hold this")
sys.exit(run(parser.parse_args().only))
