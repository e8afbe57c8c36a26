"""Runs the self-test on a machine that has the engine's dependencies, but not those of the CLI."""

import argparse
import sys
from pathlib import Path

from leadout.engine.selftest.command import PARTS, run
from leadout.errors import LeadoutError

parser = argparse.ArgumentParser("python -m leadout.engine.selftest", description="Check the GPU path.")
parser.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names hold this")
parser.add_argument(
    "--part", action="append", default=[], help=f"run only this part; repeat for more: {', '.join(PARTS)}"
)
parser.add_argument("--output", type=Path, metavar="FOLDER", help="where to add the results")
arguments = parser.parse_args()
try:
    sys.exit(run(arguments.only, arguments.part, arguments.output))
except LeadoutError as error:
    sys.exit(f"error: {error}")
