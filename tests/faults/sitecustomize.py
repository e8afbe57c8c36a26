"""On a server's PYTHONPATH, it slows the tiny models down, and makes two seeds break the engine."""

import os
import sys
import threading
import time
from pathlib import Path

DEADLY_SEED, HANGING_SEED = 666, 777


def _break_the_engine():
    while not hasattr(sys.modules.get("leadout.deployments.target.engine_thread"), "EngineThread"):
        time.sleep(0.2)
    engine = sys.modules["leadout.engine.engine"].Engine
    step = engine.step

    def faulty_step(self):
        seeds = {job.request.sampling.seed for job in self.scheduler.running if job.generated >= 10}
        seeds |= {job.request.sampling.seed for job in self.scheduler.waiting if job.generated >= 10}
        if DEADLY_SEED in seeds:
            raise RuntimeError("This request kills its engine.")
        if HANGING_SEED in seeds and not (hung := Path(os.environ["FAULTS"], "hung")).exists():
            hung.touch()
            threading.Event().wait()
        time.sleep(0.02)
        return step(self)

    engine.step = faulty_step


if "FAULTS" in os.environ:
    threading.Thread(target=_break_the_engine, daemon=True).start()
