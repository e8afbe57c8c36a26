"""What a GPU of its own gains a draft model, and what a frozen one costs.

    python -m benchmarks.overlap                # through real Ray actors and their socket
    python -m benchmarks.overlap --simulated    # in one thread, on simulated clocks

Both GPUs are stand-ins, which play back the default pair's tokens in the times that recorded_pair.py states.
The arms run by turns, on the same requests. Each stream sends its next request when its last one ends.
"""

import argparse
import gc
import json
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.recorded_pair import SETTINGS, Clock, Recording, ahead_drafter, target_engine
from benchmarks.simulated_hop import SimulatedClient, SimulatedClock
from leadout.cluster.environment import prepare_environment
from leadout.deployments.drafter.ahead_server import AheadServer
from leadout.deployments.target.ahead_client import SocketAheadClient
from leadout.deployments.wire import Address
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.ahead.messages import AheadClient
from leadout.policy.admission import Arrival

_FROZEN_ALLOWANCE_S = 0.002


class Arm(NamedTuple):
    """One way to run the target."""

    placement: str  # inline or dedicated
    block_size: int | None  # None for `auto`

    def __str__(self) -> str:
        return f"{self.placement} {'auto' if self.block_size is None else self.block_size}"


_DEDICATED = Arm("dedicated", None)
_BYPASS = Arm("dedicated", 0)
_INLINE_ARMS = (Arm("inline", None), Arm("inline", 4), Arm("inline", 5))


@dataclass
class Turn:
    """What an arm did with some requests."""

    tokens: int = 0
    seconds: float = 0.0
    decodes: int = 0
    decodes_with_draft_tokens: int = 0
    draft_tokens: int = 0
    step_seconds: list[float] = field(default_factory=list)  # between the ends of steps that only decoded


Run = Callable[[Arm, int, range], Turn]


class Targets:
    """An engine with an inline drafter, and one with a dedicated drafter."""

    def __init__(self, recording: Recording, clock: Clock, client: AheadClient) -> None:
        torch.set_num_threads(1)
        self._recording = recording
        self._clock = clock
        self._salts = map(str, count())
        self._engines = {
            "inline": target_engine(recording, clock, None),
            "dedicated": target_engine(recording, clock, client),
        }
        gc.freeze()

    def run(self, arm: Arm, streams: int, indices: range) -> Turn:
        """Serve the recorded requests at `indices`, and check every reply.

        Only the steps in which all of the streams are busy are counted.
        """
        engine = self._engines[arm.placement]
        waiting = [index % len(self._recording.replies) for index in indices]
        expected: dict[str, list[int]] = {}  # the rest of each reply
        started: set[str] = set()
        turn = Turn()
        ended_at = self._clock.now()
        while waiting or expected:
            while waiting and len(expected) < streams:
                seed = waiting.pop(0)
                request = self._request(arm, seed, len(expected) + 1)
                expected[request.id] = list(self._recording.replies[seed])
                engine.add(request)
            is_full = len(expected) == streams
            outputs = engine.step()
            seconds = self._clock.now() - ended_at
            ended_at += seconds

            decodes = []
            for request_id, output in outputs.items():
                rest = expected[request_id]
                assert output.tokens == rest[: len(output.tokens)], "A drafter has changed the text."
                if request_id in started:
                    decodes.append(output)
                started.add(request_id)
                del rest[: len(output.tokens)]
                if output.finish_reason:
                    del expected[request_id]
            if is_full:
                turn.tokens += sum(len(output.tokens) for output in outputs.values())
                turn.seconds += seconds
                turn.decodes += len(decodes)
                turn.decodes_with_draft_tokens += sum(output.drafted > 0 for output in decodes)
                turn.draft_tokens += sum(output.drafted for output in decodes)
            if len(decodes) == streams:
                turn.step_seconds.append(seconds)
        return turn

    def _request(self, arm: Arm, seed: int, depth: int) -> Request:
        prompt = self._recording.prompts[seed]
        length = len(self._recording.replies[seed])
        arrival = Arrival(depth, len(prompt), length, arm.block_size, self._engines[arm.placement].forecast())
        request = Request(prompt, length, Sampling(0, 0, 1, seed), cache_salt=next(self._salts))
        return request.with_decision(SETTINGS.policy().decide(arrival))


class TargetActor(Targets):
    """`Targets` on the real clock, whose dedicated drafter is behind a socket."""

    def __init__(self, address: Address) -> None:
        client = SocketAheadClient()
        client.connect(address)
        super().__init__(Recording.load(), Clock(), client)


class DrafterActor:
    """Serves the stand-in drafter over a socket."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._server = AheadServer(ahead_drafter(Recording.load(), Clock()), "127.0.0.1")
        gc.freeze()

    def address_and_pid(self) -> tuple[Address, int]:
        return self._server.address, os.getpid()


def compare_placements(run: Run, streams: int, num_turns: int) -> dict[str, Any]:
    """Run the arms by turns, after a turn each to warm up, and compare dedicated with the best inline arm."""
    turns: dict[Arm, list[Turn]] = {arm: [] for arm in (_DEDICATED, *_INLINE_ARMS)}
    size = 4 + 4 * streams
    for arm in turns:
        if arm.block_size is None:
            run(arm, streams, range(size // 2))
    for turn in range(num_turns):
        for arm in turns:
            turns[arm].append(run(arm, streams, range(turn * size, (turn + 1) * size)))

    def total(arm: Arm, name: str) -> float:
        return sum(getattr(turn, name) for turn in turns[arm])

    rates = {arm: total(arm, "tokens") / total(arm, "seconds") for arm in turns}
    with_draft_tokens = total(_DEDICATED, "decodes_with_draft_tokens")
    return {
        "streams": streams,
        "tokens_per_second": {str(arm): round(rate) for arm, rate in rates.items()},
        "over_inline_auto": round(rates[_DEDICATED] / rates[_INLINE_ARMS[0]], 3),
        "over_best_inline": round(rates[_DEDICATED] / max(rates[arm] for arm in _INLINE_ARMS), 3),
        "decodes_with_a_block": round(with_draft_tokens / total(_DEDICATED, "decodes"), 3),
        "block_size": round(total(_DEDICATED, "draft_tokens") / max(with_draft_tokens, 1), 2),
    }


def compare_frozen(run: Run, streams: int, num_turns: int) -> dict[str, Any]:
    """Compare the steps of `auto` with the median step of bypass, while the drafter is frozen."""
    steps: dict[Arm, list[float]] = {_DEDICATED: [], _BYPASS: []}
    for turn in range(num_turns):
        for arm, seconds in steps.items():
            seconds += run(arm, streams, range(2 * turn * streams, 2 * (turn + 1) * streams)).step_seconds
    bypass_s = float(np.median(steps[_BYPASS]))
    return {
        "streams": streams,
        "frozen_steps": len(steps[_DEDICATED]),
        "median_ms": {str(arm): round(1e3 * float(np.median(seconds)), 2) for arm, seconds in steps.items()},
        "within_2_ms_of_bypass": {
            str(arm): round(float(np.mean(np.array(seconds) <= bypass_s + _FROZEN_ALLOWANCE_S)), 4)
            for arm, seconds in steps.items()
        },
    }


def through_ray(arguments: argparse.Namespace) -> None:
    prepare_environment(embedded=True)
    import ray

    from leadout.cluster.connection import embedded_ray

    with embedded_ray(gpus=0):
        drafter: Any = ray.remote(num_cpus=0)(DrafterActor).remote()
        address, pid = ray.get(drafter.address_and_pid.remote())
        targets: Any = ray.remote(num_cpus=0)(TargetActor).remote(address)

        def run(arm: Arm, streams: int, indices: range) -> Turn:
            return ray.get(targets.run.remote(arm, streams, indices))

        for streams in arguments.streams:
            print(json.dumps(compare_placements(run, streams, arguments.turns)), flush=True)
        for streams in arguments.frozen_streams:
            run(_DEDICATED, streams, range(streams))  # so that the freeze comes as a surprise
            os.kill(pid, signal.SIGSTOP)
            try:
                print(json.dumps(compare_frozen(run, streams, arguments.turns)), flush=True)
            finally:
                os.kill(pid, signal.SIGCONT)


def simulated(arguments: argparse.Namespace) -> None:
    recording = Recording.load()
    clock = SimulatedClock(is_running=True)
    targets = Targets(recording, clock, SimulatedClient(recording, clock))
    for streams in arguments.streams:
        print(json.dumps(compare_placements(targets.run, streams, arguments.turns)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overlap", description=__doc__.splitlines()[0])
    parser.add_argument("--simulated", action="store_true", help="without Ray, and without freezing")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 4, 8])
    parser.add_argument("--frozen-streams", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--turns", type=int, default=5, help="for each arm")
    arguments = parser.parse_args()
    if arguments.simulated:
        simulated(arguments)
    else:
        through_ray(arguments)


if __name__ == "__main__":
    main()
