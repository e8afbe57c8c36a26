"""What a separate Drafter actor costs beside an inline one: `python -m benchmarks.overlap`.

Real Ray actors hold stand-in models that sleep as a GPU would: 10 ms to verify, and 1.5 ms to guess.
"""

import json
import sys
import time
from typing import Any

from benchmarks.stand_ins import StandIn
from leadout.cluster.environment import prepare_environment
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.target.draft_client import RemoteDrafter
from leadout.deployments.wire import Address
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.draft_model import DraftModel
from leadout.engine.spec.interface import Drafter
from leadout.policy.admission import Decision

VERIFY_S, GUESS_S, BLOCK_SIZE, ACCURACY = 0.010, 0.0015, 4, 0.85


def small_model() -> StandIn:
    return StandIn(lambda _: GUESS_S, time.sleep, time.monotonic, lambda _: ACCURACY)


class DrafterActor:
    def __init__(self, overlap: bool) -> None:
        self.model = small_model()
        self.server = DraftServer(DraftModel(self.model.as_runner(), 128), "127.0.0.1", overlap)

    def address(self) -> Address:
        return self.server.address

    def passes(self) -> list[tuple[float, float, int]]:
        return self.model.passes


class TargetActor:
    def run(self, address: Address | None, streams: int, length: int) -> dict[str, Any]:
        drafter: Drafter = DraftModel(small_model().as_runner(), 128)
        if address:
            (drafter := RemoteDrafter()).connect(address)
        model = StandIn(lambda _: VERIFY_S, time.sleep, time.monotonic)
        settings = EngineSettings("target", speculative_config=SpeculativeSettings(model="drafter"))
        engine = Engine(settings, model.as_runner(), drafter)
        for seed in range(streams):
            engine.add(
                Request([1], length, Sampling(0, 0, 1, seed), decision=Decision(BLOCK_SIZE, ""), id=str(seed))
            )
        began, steps = time.monotonic(), []
        while engine.scheduler.depth:
            steps.append({name: step.tokens for name, step in engine.step().items()})
        return {"seconds": time.monotonic() - began, "steps": steps, "passes": model.passes}


def compare(length: int) -> None:
    import ray

    target: Any = ray.remote(num_cpus=0)(TargetActor).remote()
    actors: dict[str, Any] = {
        name: ray.remote(num_cpus=0)(DrafterActor).remote(overlap)
        for name, overlap in (("actor", False), ("actor with overlap", True))
    }
    addresses = {"inline": None} | {name: ray.get(actor.address.remote()) for name, actor in actors.items()}
    for streams in 1, 4:
        results = {name: ray.get(target.run.remote(at, streams, length)) for name, at in addresses.items()}
        for name, result in results.items():
            guesses = ray.get(actors[name].passes.remote()) if name in actors else []
            hidden = sum(
                any(a < start and end < b for a, b, _ in result["passes"]) for start, end, _ in guesses
            )
            row = {
                "streams": streams,
                "drafter": name,
                "ms_per_step": round(1000 * result["seconds"] / len(result["steps"]), 2),
                "guesses_during_verification": hidden,
                "same_steps_as_inline": result["steps"] == results["inline"]["steps"],
            }
            print(json.dumps(row))


if __name__ == "__main__":
    prepare_environment(embedded=True)
    from leadout.cluster.connection import embedded_ray

    with embedded_ray(gpus=0):
        compare(length=int(sys.argv[1]) if sys.argv[1:] else 2000)
