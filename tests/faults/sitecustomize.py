"""Loaded by every process of a test's server, through PYTHONPATH. See `with_faults` in tests/serving.py.

If FAULTS names a folder, engine steps take STEP_S, and files in that folder hold an engine or shorten the
deployments' timeouts.
"""

import dataclasses
import importlib.machinery
import json
import os
import sys
import time
from pathlib import Path

STEP_S = 0.02


def shorten_timeouts(timeouts):
    path = Path(os.environ["FAULTS"], "timeouts.json")
    if path.exists():
        changes = json.loads(path.read_text())
        timeouts.DEFAULT_TIMEOUTS = dataclasses.replace(timeouts.DEFAULT_TIMEOUTS, **changes)


def slow_down_steps(engine_thread):
    initialize = engine_thread.EngineThread.__init__

    def initialize_with_slow_steps(self, engine, *args):
        engine.step = SlowStep(engine.step)
        initialize(self, engine, *args)

    engine_thread.EngineThread.__init__ = initialize_with_slow_steps


def slow_down_target_passes(decoder):
    """If a file named `slow-passes` exists, each pass of a whole model takes STEP_S longer."""
    forward = decoder.Decoder.forward

    def slow_forward(*args):
        time.sleep(STEP_S)
        return forward(*args)

    if Path(os.environ["FAULTS"], "slow-passes").exists():
        decoder.Decoder.forward = slow_forward


class SlowStep:
    """An engine's step with a sleep before it. A hold file gives the steps left until the file is removed.

    While a file named `full-speed` exists, steps do not sleep.
    """

    def __init__(self, step):
        self._step = step
        self._hold_file = Path(os.environ["FAULTS"], f"hold-{os.getpid()}")
        self._steps_under_hold = 0

    def __call__(self):
        if not self._hold_file.with_name("full-speed").exists():
            time.sleep(STEP_S)
        while self._is_held():
            time.sleep(STEP_S)
        self._steps_under_hold += 1
        return self._step()

    def _is_held(self):
        try:
            return self._steps_under_hold >= int(self._hold_file.read_text())
        except FileNotFoundError:
            self._steps_under_hold = 0
            return False


class PatchOnImport:
    """A finder that runs a function on a module as soon as that has been imported."""

    def __init__(self, patches):
        self._patches = patches

    def find_spec(self, name, path, target=None):
        if name not in self._patches:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patches[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


patches = {}
if "FAULTS" in os.environ:
    patches["leadout.deployments.timeouts"] = shorten_timeouts
    patches["leadout.deployments.target.engine_thread"] = slow_down_steps
    patches["leadout.models.decoder"] = slow_down_target_passes
sys.meta_path.insert(0, PatchOnImport(patches))
