"""Stands in for a two-rank replica, since the API gives out no logits.

`python -m tests.deployments.rank_leader MODEL RESULTS` saves the logits, and the error of a failed start.
It needs the environment that tests/conftest.py prepares for Ray.
"""

import sys

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from leadout.cluster.connection import embedded_ray
from leadout.deployments import ranks
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from tests.passes import logits_of


class FailingWorker(ranks.RankWorker):
    def run(self, *_):
        raise StartupError("Its GPU is full.")


@ray.remote(num_cpus=0.1)
class Leader:
    def logits(self, resolved):
        self.ranks = ranks.Ranks()
        # Dropping the runner would close its connection, which the other rank takes for a failure.
        self.runner = self.ranks.load(resolved, resolved.target)
        return logits_of(self.runner)

    def start_up_error(self, resolved):
        ranks.RankWorker = FailingWorker
        try:
            ranks.Ranks().load(resolved, resolved.target)
        except StartupError as error:
            return str(error)


def start_leader():
    group = ray.util.placement_group([{"CPU": 0.1}] * 2)
    return Leader.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()


def main(model, results_path):
    resolved = ResolvedConfig.resolve(EngineSettings(model, max_model_len=64, tensor_parallel_size=2))
    with embedded_ray(gpus=0):
        working = start_leader()
        failing = start_leader()
        results = ray.get([working.logits.remote(resolved), failing.start_up_error.remote(resolved)])
    torch.save(results, results_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
