"""What a separate Drafter actor costs beside an inline one: `python -m benchmarks.overlap`.

Real Ray actors hold stand-in models that sleep through each pass: 10 ms to verify, and 1.5 ms to draft.
"""

import json
import sys
import time
from typing import Any

from benchmarks.stand_ins import StandIn, stand_in_engine, standalone_drafter
from leadout.cluster.environment import prepare_environment
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.target.draft_client import SocketDraftClient
from leadout.deployments.wire import Address
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.request import Request, Sampling
from leadout.policy.admission import Decision

VERIFY_S = 0.010
DRAFT_S = 0.0015
BLOCK_SIZE = 4
ACCURACY = 0.85
SETTINGS = EngineSettings("target", speculative_config=SpeculativeSettings(model="drafter"))


def draft_model() -> StandIn:
    return StandIn(lambda tokens: DRAFT_S, time.sleep, time.monotonic, lambda seed: ACCURACY)


class DrafterActor:
    """Serves a stand-in draft model over a socket."""

    def __init__(self) -> None:
        self.model = draft_model()
        self.server = DraftServer(standalone_drafter(SETTINGS, self.model), "127.0.0.1")

    def address(self) -> Address:
        return self.server.address

    def passes(self) -> list[tuple[float, float, int]]:
        return self.model.passes


class TargetActor:
    """Runs an engine on a stand-in target."""

    def run(self, address: Address | None, streams: int, length: int) -> dict[str, Any]:
        """Generate with the drafter at `address`, or with an inline one."""
        client = SocketDraftClient()
        client.connect(address)
        target = StandIn(lambda tokens: VERIFY_S, time.sleep, time.monotonic)
        engine = stand_in_engine(SETTINGS, target, client if address else draft_model())
        for seed in range(streams):
            decision = Decision(BLOCK_SIZE, "")
            engine.add(Request([1], length, Sampling(0, 0, 1, seed), decision=decision, id=str(seed)))
        started_at = time.monotonic()
        steps = []
        while engine.scheduler.depth:
            steps.append({request_id: output.tokens for request_id, output in engine.step().items()})
        return {"seconds": time.monotonic() - started_at, "steps": steps, "passes": target.passes}


def compare(length: int) -> None:
    """Print a line of JSON for each placement, at 1 and 4 streams."""
    import ray

    target: Any = ray.remote(num_cpus=0)(TargetActor).remote()
    actors: dict[str, Any] = {name: ray.remote(num_cpus=0)(DrafterActor).remote() for name in ["actor"]}
    addresses = {"inline": None} | {name: ray.get(actor.address.remote()) for name, actor in actors.items()}
    for streams in 1, 4:
        results = {
            name: ray.get(target.run.remote(address, streams, length)) for name, address in addresses.items()
        }
        for name, result in results.items():
            draft_passes = ray.get(actors[name].passes.remote()) if name in actors else []
            overlapped = sum(
                any(
                    verify_start < start and end < verify_end
                    for verify_start, verify_end, _ in result["passes"]
                )
                for start, end, _ in draft_passes
            )
            row = {
                "streams": streams,
                "drafter": name,
                "ms_per_step": round(1000 * result["seconds"] / len(result["steps"]), 2),
                "draft_passes_during_verification": overlapped,
                "same_steps_as_inline": result["steps"] == results["inline"]["steps"],
            }
            print(json.dumps(row))


if __name__ == "__main__":
    prepare_environment(embedded=True)
    from leadout.cluster.connection import embedded_ray

    with embedded_ray(gpus=0):
        compare(length=int(sys.argv[1]) if sys.argv[1:] else 2000)
