"""Fitting on several devices, through Ray Train. They share the work of each step, and the output folder."""

import os
import threading
from collections.abc import Callable

import ray
import torch
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer, get_device
from ray.util.queue import Queue

from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.errors import LeadoutError
from leadout.train.fitting import Fitting, Plan


def fit_on_workers(plan: Plan, workers: int, address: str | None, say: Callable[[str], object]) -> None:
    with joined_ray(address) if address else embedded_ray(None):
        resources = ray.cluster_resources()
        cores, cards = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        if workers > (cards or cores):
            raise LeadoutError(f"--workers is {workers}, but Ray has {cards} GPUs and {cores} CPUs.")
        threads, news = 1 if address or cards else cores // workers, Queue(actor_options={"num_cpus": 0})

        def work() -> None:
            os.environ["NUMBA_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)
            Fitting(plan, get_device(), news.put).run()

        def relay() -> None:
            for line in iter(news.get, None):
                say(line)

        (relaying := threading.Thread(target=relay, daemon=True)).start()
        scaling = ScalingConfig(num_workers=workers, use_gpu=bool(cards))
        try:
            TorchTrainer(
                work, scaling_config=scaling, run_config=RunConfig(storage_path=str(plan.folder.work))
            ).fit()
        except TrainingFailedError as error:
            raise LeadoutError(f"A worker failed. The same command resumes the run.\n{error}") from error
        finally:
            news.put(None)
            relaying.join(5)
