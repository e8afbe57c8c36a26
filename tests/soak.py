"""`make soak`: kills, cancels and overload on tiny models. Every reply must be right, and memory flat.

python -m tests.soak [MINUTES]
"""

import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openai
import psutil

from leadout import LLM, SamplingParams
from tests.serving import eventually, finish, serving
from tests.tiny import random_llama, save

DEFAULT_MINUTES = 20
STEADY_CLIENTS = 4
SURGE_CLIENTS = 16  # the two targets hold 12 requests between them
SURGE_PERIOD_S = 60
SURGE_S = 15
KILL_PERIOD_S = 50
SAMPLE_PERIOD_S = 5
ALLOWED_GROWTH_MB = 20  # for any one kind of process, from the second quarter of the run to the last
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
    """Clients, a killer of replicas and a sampler of memory, each on its own thread."""

    def __init__(self, server, cases, seconds):
        self.server = server
        self.cases = cases
        self.seconds = seconds
        self.started_at = time.monotonic()
        self.done = threading.Event()
        self.outcomes = Counter()
        self.memory_mb = defaultdict(list)  # by kind of process and quarter of the run

    def run(self):
        num_clients = STEADY_CLIENTS + SURGE_CLIENTS
        with ThreadPoolExecutor(num_clients + 2) as threads:
            futures = [threads.submit(self.run_client, index) for index in range(num_clients)]
            futures.append(threads.submit(self.kill_replicas))
            futures.append(threads.submit(self.sample_memory))
            try:
                time.sleep(self.seconds)
            finally:
                self.done.set()
        for future in futures:
            future.result()
        eventually(self.server.idle)

    def report(self):
        """Print the outcomes and the memory, and return whether the soak passed."""
        print(dict(self.outcomes), f"failovers: {self.server.metric('failovers_total'):.0f}")
        growths = []
        for kind in PROCESS_KINDS:
            medians = [statistics.median(self.memory_mb[kind, quarter] or [0]) for quarter in range(4)]
            print(f"{kind}, MB in each quarter:", *(f"{median:.0f}" for median in medians))
            growths.append(medians[3] - medians[1])
        if any(outcome.startswith(("WRONG", "LOST")) for outcome in self.outcomes):
            return False
        return self.outcomes["right"] > 0 and max(growths) < ALLOWED_GROWTH_MB

    def elapsed_s(self):
        return time.monotonic() - self.started_at

    def run_client(self, index):
        rng = random.Random(index)
        while not self.done.wait(0.1):
            in_surge = self.elapsed_s() % SURGE_PERIOD_S < SURGE_S
            if index >= STEADY_CLIENTS and not in_surge:
                continue
            try:
                outcome = self.send_request(rng)
            except openai.RateLimitError:
                outcome = "refused with 429"
                self.done.wait(1)
            except Exception as error:
                outcome = f"LOST: {error!r}"
            self.outcomes[outcome] += 1

    def send_request(self, rng):
        """Send a request that is read whole, streamed, or cancelled after a chunk. Returns its outcome."""
        options, expected = rng.choice(self.cases)
        block_size = rng.choice([None, None, 0, 3, 8])
        (mode,) = rng.choices(["whole", "cancel", "stream"], weights=[25, 20, 55])
        if mode == "whole":
            text = self.server.complete(block_size, **options).choices[0].text
            return "right" if text == expected else "WRONG"
        with self.server.complete(block_size, stream=True, **options) as stream:
            if mode == "cancel":
                opening = next(stream).choices[0].text
                return "cancelled" if expected.startswith(opening) else "WRONG"
            text, _ = finish(stream)
            return "right" if text == expected else "WRONG"

    def kill_replicas(self):
        rng = random.Random(0)
        while not self.done.wait(KILL_PERIOD_S):
            role = rng.choice(["targets", "targets", "drafters"])
            replicas = self.server.status()[role]
            if replicas:
                psutil.Process(rng.choice(replicas)["pid"]).kill()
                self.outcomes[f"{role} killed"] += 1

    def sample_memory(self):
        while not self.done.wait(SAMPLE_PERIOD_S):
            quarter = int(4 * self.elapsed_s() / self.seconds)
            for kind in PROCESS_KINDS:
                # A replica may have just been killed, and may have been the only one of its kind.
                with suppress(psutil.Error, ValueError):
                    largest = max(private_memory_mb(process) for process in self.server.named(kind))
                    self.memory_mb[kind, quarter].append(largest)


def private_memory_mb(process):
    """Resident memory without shared pages: the object store's are touched in turn, up to its fixed size."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def reference_cases(target):
    """Options of requests, each with the text that an engine with no drafter gives for them."""
    rng = random.Random(0)
    llm = LLM(target)
    cases = []
    for seed in range(60):
        prompt = "".join(rng.choices("ab ", k=rng.randint(1, 200)))
        options = {"seed": seed, "temperature": seed % 2, "max_tokens": rng.randint(1, 200)}
        (reply,) = llm.generate(prompt, SamplingParams(ignore_eos=True, **options), progress=False)
        cases.append((options | {"prompt": prompt}, reply.text))
    return cases


def main(minutes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        target = save(random_llama().bfloat16(), folder / "target")
        drafter = save(random_llama(blur=0.05).bfloat16(), folder / "drafter")
        cases = reference_cases(target)
        args = {
            "model": target,
            "speculative_config": {"model": drafter},
            "max_num_seqs": 4,
            "max_model_len": 512,
            "kv_cache_memory_bytes": 100_000,  # small enough to preempt
        }
        router = {"user_config": {"max_waiting_requests": 2}}
        with serving(folder, args, "--num-gpus", "0", Router=router, Target={"num_replicas": 2}) as server:
            soak = Soak(server, cases, minutes * 60)
            soak.run()
            return soak.report()


if __name__ == "__main__":
    minutes = float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_MINUTES
    if not main(minutes):
        sys.exit("The soak failed.")
