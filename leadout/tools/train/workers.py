"""Data-parallel training on several devices, through Ray Train."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer, get_device
from ray.util.queue import Queue

from leadout.cluster.connection import embedded_ray, joined_ray
from leadout.errors import LeadoutError
from leadout.machine import usable_cores
from leadout.training.run import TrainingPlan, TrainingRun

_LOG_DRAIN_TIMEOUT_S = 5


class RayTrainWorkers:
    """Runs one training loop on each device, of the cluster at `address` or else of an embedded Ray."""

    def __init__(self, num_workers: int, address: str | None) -> None:
        self._num_workers = num_workers
        self._address = address
        self._connection = ExitStack()

    def check_available(self) -> None:
        """Raise unless each worker can have a free device. This machine's are counted without Ray."""
        if self._address:
            with joined_ray(self._address):
                self._require_devices(ray.cluster_resources(), ray.available_resources())
        else:
            local = {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}
            self._require_devices(local, local)

    def train(self, plan: TrainingPlan, log: Callable[[str], object]) -> None:
        """Run the plan, and pass the workers' progress lines to `log`."""
        # Ray stays up between calls, as a process keeps the token of the first Ray that it starts.
        if not ray.is_initialized():
            self._connection.enter_context(joined_ray(self._address) if self._address else embedded_ray(None))
        total = ray.cluster_resources()
        free = ray.available_resources() if self._address else total
        self._require_devices(total, free)
        use_gpu = int(total.get("GPU", 0)) > 0
        num_threads = 1
        if not (self._address or use_gpu):  # the workers divide this machine's cores
            num_threads = int(total.get("CPU", 0)) // self._num_workers
        log_queue = Queue(actor_options={"num_cpus": 0})

        def train_on_worker() -> None:
            os.environ["NUMBA_NUM_THREADS"] = str(num_threads)
            torch.set_num_threads(num_threads)
            TrainingRun(plan, get_device(), log_queue.put).run()

        def relay_log() -> None:
            for line in iter(log_queue.get, None):
                log(line)

        relay_thread = threading.Thread(target=relay_log, daemon=True)
        relay_thread.start()
        scaling_config = ScalingConfig(num_workers=self._num_workers, use_gpu=use_gpu)
        # By default Ray Train waits for its devices for ever. mypy sees the class of Ray Train 1.
        failure_config = FailureConfig(controller_failure_limit=2)  # type: ignore[call-arg]
        run_config = RunConfig(storage_path=str(plan.folder.work_dir), failure_config=failure_config)
        try:
            TorchTrainer(train_on_worker, scaling_config=scaling_config, run_config=run_config).fit()
        except TrainingFailedError as error:
            raise LeadoutError(f"A worker failed. The same command resumes the run.\n{error}") from error
        finally:
            log_queue.put(None)
            relay_thread.join(_LOG_DRAIN_TIMEOUT_S)

    def close(self) -> None:
        """Leave the cluster, or stop the embedded Ray."""
        self._connection.close()

    def _require_devices(self, total: Mapping[str, float], free: Mapping[str, float]) -> None:
        device_kind = "GPU" if total.get("GPU") else "CPU"
        num_free = int(free.get(device_kind, 0))
        if self._num_workers > num_free:
            raise LeadoutError(
                f"--workers is {self._num_workers}, but the number of free {device_kind}s is {num_free}."
            )
