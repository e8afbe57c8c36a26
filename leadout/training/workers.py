"""Fitting on several devices, through Ray Train. They share the work of each step, and the output folder."""

import os
import threading
from collections.abc import Callable, Mapping

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer, get_device
from ray.util.queue import Queue

from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.errors import LeadoutError
from leadout.machine import usable_cores
from leadout.training.fitting import Fitting, Plan


def check_workers(workers: int, address: str | None) -> None:
    """Before the prompts are answered. This machine's devices are counted without starting Ray."""
    if address:
        with joined_ray(address):
            _check(workers, ray.cluster_resources(), ray.available_resources())
    else:
        _check(workers, here := {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}, here)


def _check(workers: int, resources: Mapping[str, float], free: Mapping[str, float]) -> None:
    kind = "GPU" if resources.get("GPU") else "CPU"
    if workers > (count := int(free.get(kind, 0))):
        raise LeadoutError(f"--workers is {workers}, but the number of free {kind}s is {count}.")


def fit_on_workers(plan: Plan, workers: int, address: str | None, say: Callable[[str], object]) -> None:
    with joined_ray(address) if address else embedded_ray(None):
        resources = ray.cluster_resources()
        cores, cards = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        _check(workers, resources, ray.available_resources() if address else resources)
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
        # By default it waits for its devices for ever. mypy sees the class of Ray Train 1.
        patience = FailureConfig(controller_failure_limit=2)  # type: ignore[call-arg]
        running = RunConfig(storage_path=str(plan.folder.work), failure_config=patience)
        try:
            TorchTrainer(work, scaling_config=scaling, run_config=running).fit()
        except TrainingFailedError as error:
            raise LeadoutError(f"A worker failed. The same command resumes the run.\n{error}") from error
        finally:
            news.put(None)
            relaying.join(5)
