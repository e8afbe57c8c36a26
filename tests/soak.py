"""`make soak`: faults, cancels and bursts on tiny models. Every reply must be right, and memory flat.

python -m tests.soak [MINUTES]
"""

import itertools
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.serving import BIN, eventually, serving
from tests.soak_clients import Clients, reference_cases
from tests.tiny import random_llama, save

DEFAULT_MINUTES = 20
PAUSES_PER_RUN = 60  # the time between two faults is the run's over this: 20 s in 20 minutes
SAMPLE_PERIOD_S = 5
RECOVERY_LIMIT_S = 180
IDLE_LIMIT_S = 10  # with no client waiting, a request that is still there after this long is an orphan
ALLOWED_GROWTH_MB = 20  # for any one kind of process, from the second quarter of the run to the last
REPLICAS = {"Router": 2, "Target": 2, "Drafter": 1}
PROCESS_KINDS = (
    "leadout:Router",
    "leadout:Target",
    "leadout:Drafter",
    "ServeController",
    "ProxyActor",
    "gcs_server",
    "raylet/raylet",
)


class Soak:
    """Clients, a maker of faults and a sampler of memory, each on threads of its own."""

    def __init__(self, server, clients, weight_files, seconds):
        """`weight_files` has the served file under "served", and the versions "old" and "new" of it."""
        self.server = server
        self.clients = clients
        self.weight_files = weight_files
        self.seconds = seconds
        self.done = threading.Event()
        self.memory_mb = defaultdict(list)  # by kind of process: the samples, in order

    def run(self):
        with ThreadPoolExecutor() as threads, self.clients.running():
            # This replaces every replica, so it comes before memory is watched.
            self.suffer(self.move_to_new_weights)
            sampling = threads.submit(self.sample_memory)
            try:
                self.suffer_faults()
            finally:
                self.done.set()
            sampling.result()

    def report(self):
        """Print the outcomes and the memory, and return whether the soak passed."""
        outcomes = self.clients.outcomes
        print(dict(outcomes), f"failovers: {self.server.metric('failovers_total'):.0f}")
        growths = []
        for kind in PROCESS_KINDS:
            medians = quarterly_medians(self.memory_mb[kind])
            print(f"{kind}, MB in each quarter:", *(f"{median:.0f}" for median in medians))
            growths.append(medians[3] - medians[1])
        if any(outcome.startswith(("WRONG", "LOST", "ORPHANED")) for outcome in outcomes):
            return False
        return outcomes["right"] > 0 and max(growths) < ALLOWED_GROWTH_MB

    def suffer_faults(self):
        """Go through the faults until the time is up, and through each at least once."""
        faults = [
            self.kill_target,
            self.send_burst,
            self.kill_router,
            self.change_weights_on_disk,
            self.kill_controller,
            self.kill_drafter,
        ]
        deadline = time.monotonic() + self.seconds
        for count, fault in enumerate(itertools.cycle(faults)):
            if count >= len(faults) and time.monotonic() > deadline:
                return
            time.sleep(self.seconds / PAUSES_PER_RUN)
            self.suffer(fault)

    def suffer(self, fault):
        """Cause a fault, wait until the system is whole again, and check that no request is left behind."""
        started_at = time.monotonic()
        fault()
        eventually(self.is_whole, RECOVERY_LIMIT_S)
        with self.clients.paused():
            try:
                eventually(self.server.idle, IDLE_LIMIT_S)
            except AssertionError:
                self.clients.count(f"ORPHANED by {fault.__name__}")
        print(f"{fault.__name__}: whole again after {time.monotonic() - started_at:.0f} s", flush=True)

    def status(self):
        """Return /status, or nothing while the Router that was asked is dying."""
        with suppress(OSError, ValueError):
            return self.server.status()
        return {}

    def is_whole(self):
        wanted = {name: {"starting": 0, "running": count, "stopping": 0} for name, count in REPLICAS.items()}
        has_processes = all(
            len(self.server.named(f"leadout:{name}")) == count for name, count in REPLICAS.items()
        )
        return has_processes and self.status().get("replicas") == wanted

    def kill_youngest(self, title):
        """Kill the newest such process, so that an older one lives long enough to show a leak."""
        process = max(self.server.named(title), key=psutil.Process.create_time)
        process.kill()
        eventually(lambda: process not in self.server.named(title))

    def kill_target(self):
        self.kill_youngest("leadout:Target")

    def kill_drafter(self):
        self.kill_youngest("leadout:Drafter")

    def kill_controller(self):
        self.kill_youngest("ServeController")

    def kill_router(self):
        with self.clients.expecting_cuts():
            self.kill_youngest("leadout:Router")

    def send_burst(self):
        self.clients.send_burst()

    def change_weights_on_disk(self):
        """Overwrite the weights and kill a target. Its successor must stay out until they are put back."""
        self.put_on_disk("old")
        self.kill_target()
        eventually(lambda: "has changed" in str(self.status().get("start_faults")), RECOVERY_LIMIT_S)
        self.put_on_disk("new")

    def move_to_new_weights(self):
        """Overwrite the weights and apply them. Meanwhile a reply may be either model's, but no mixture."""
        self.put_on_disk("new")
        with self.clients.moving_to("new"):
            config = self.server.log.with_name("config.yaml")
            subprocess.run([BIN / "leadout", "apply", config], stdin=subprocess.DEVNULL, check=True)
            eventually(self.is_whole, RECOVERY_LIMIT_S)

    def put_on_disk(self, version):
        shutil.copyfile(self.weight_files[version], self.weight_files["served"])

    def sample_memory(self):
        while not self.done.wait(SAMPLE_PERIOD_S):
            for kind in PROCESS_KINDS:
                # A replica may have just been killed, and may have been the only one of its kind.
                with suppress(psutil.Error, ValueError):
                    largest = max(private_memory_mb(process) for process in self.server.named(kind))
                    self.memory_mb[kind].append(largest)


def quarterly_medians(samples):
    bounds = [len(samples) * quarter // 4 for quarter in range(5)]
    return [statistics.median(samples[start:end] or [0]) for start, end in itertools.pairwise(bounds)]


def private_memory_mb(process):
    """Resident memory without shared pages: the object store's are touched in turn, up to its fixed size."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def main(minutes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = {
            "old": save(random_llama(blur=0.1).bfloat16(), folder / "old"),
            "new": save(random_llama().bfloat16(), folder / "new"),
        }
        cases = reference_cases(models, random.Random(0))
        models["served"] = str(shutil.copytree(models["old"], folder / "served"))
        args = {
            "model": models["served"],
            "speculative_config": {"model": save(random_llama(blur=0.05).bfloat16(), folder / "drafter")},
            "max_num_seqs": 4,
            "max_model_len": 512,
            "kv_cache_memory_bytes": 100_000,  # small enough to preempt
        }
        deployments = {name: {"num_replicas": count} for name, count in REPLICAS.items()}
        deployments["Router"]["user_config"] = {"max_waiting_requests": 2}
        with serving(folder, args, "--num-gpus", "0", **deployments) as server:
            weight_files = {version: Path(model, "model.safetensors") for version, model in models.items()}
            soak = Soak(server, Clients(server, cases, "old"), weight_files, minutes * 60)
            soak.run()
            return soak.report()


if __name__ == "__main__":
    minutes = float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MINUTES
    if not main(minutes):
        sys.exit("The soak failed.")
