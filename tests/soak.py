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

STEADY_CLIENTS, SURGE_CLIENTS = 4, 16  # the two targets have 12 places between them
CYCLE_S, SURGE_S, KILL_PERIOD_S, SAMPLE_PERIOD_S = 60, 15, 50, 5
ALLOWED_GROWTH_MB = 20  # for any one kind of process, from the second quarter of the run to the last
KINDS = (
    "leadout:Router",
    "leadout:Target",
    "leadout:Drafter",
    "ServeController",
    "ProxyActor",
    "gcs_server",
    "raylet/raylet",
)


class Soak:
    def __init__(self, server, cases, seconds):
        self.server, self.cases, self.seconds = server, cases, seconds
        self.began, self.over = time.monotonic(), threading.Event()
        self.outcomes, self.memory = Counter(), defaultdict(list)

    def ask(self, client):
        chance = random.Random(client)
        while not self.over.wait(0.1):
            if client < STEADY_CLIENTS or (time.monotonic() - self.began) % CYCLE_S < SURGE_S:
                try:
                    outcome = self.ask_once(chance)
                except openai.RateLimitError:
                    outcome = "refused with 429"
                    self.over.wait(1)
                except Exception as error:
                    outcome = f"LOST: {error!r}"
                self.outcomes[outcome] += 1

    def ask_once(self, chance):
        options, expected = chance.choice(self.cases)
        block_size, manner = chance.choice([None, None, 0, 3, 8]), chance.random()
        if manner < 0.25:
            text = self.server.complete(block_size, **options).choices[0].text
            return "right" if text == expected else "WRONG"
        with self.server.complete(block_size, stream=True, **options) as stream:
            if manner < 0.45:
                return "cancelled" if expected.startswith(next(stream).choices[0].text) else "WRONG"
            return "right" if finish(stream)[0] == expected else "WRONG"

    def kill(self):
        chance = random.Random(0)
        while not self.over.wait(KILL_PERIOD_S):
            role = chance.choice(["targets", "targets", "drafters"])
            if replicas := self.server.status()[role]:
                psutil.Process(chance.choice(replicas)["pid"]).kill()
                self.outcomes[f"{role} killed"] += 1

    def sample_memory(self):
        while not self.over.wait(SAMPLE_PERIOD_S):
            quarter = int(4 * (time.monotonic() - self.began) / self.seconds)
            for kind in KINDS:
                with suppress(psutil.Error, ValueError):
                    # Shared pages are left out: the object store's are touched in turn, up to its fixed size.
                    sizes = (process.memory_info() for process in self.server.named(kind))
                    self.memory[kind, quarter].append(max(each.rss - each.shared for each in sizes) / 1e6)

    def run(self):
        with ThreadPoolExecutor(STEADY_CLIENTS + SURGE_CLIENTS + 2) as pool:
            jobs = [pool.submit(self.ask, client) for client in range(STEADY_CLIENTS + SURGE_CLIENTS)]
            jobs += pool.submit(self.kill), pool.submit(self.sample_memory)
            try:
                time.sleep(self.seconds)
            finally:
                self.over.set()
        for job in jobs:
            job.result()
        eventually(self.server.idle)

    def passed(self):
        print(dict(self.outcomes), f"failovers: {self.server.metric('failovers_total'):.0f}")
        growths = []
        for kind in KINDS:
            medians = [statistics.median(self.memory[kind, quarter] or [0]) for quarter in range(4)]
            print(f"{kind}, MB in each quarter:", *(f"{each:.0f}" for each in medians))
            growths.append(medians[3] - medians[1])
        faulty = any(outcome.startswith(("WRONG", "LOST")) for outcome in self.outcomes)
        return self.outcomes["right"] and not faulty and max(growths) < ALLOWED_GROWTH_MB


def reference_cases(target):
    chance, llm, cases = random.Random(0), LLM(target), []
    for seed in range(60):
        prompt = "".join(chance.choices("ab ", k=chance.randint(1, 200)))
        options = {"seed": seed, "temperature": seed % 2, "max_tokens": chance.randint(1, 200)}
        (reply,) = llm.generate(prompt, SamplingParams(ignore_eos=True, **options), progress=False)
        cases.append((options | {"prompt": prompt}, reply.text))
    return cases


def main(minutes):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        target = save(random_llama().bfloat16(), folder / "target")
        drafter = save(random_llama(blur=0.05).bfloat16(), folder / "drafter")
        cases = reference_cases(target)
        args = {"model": target, "max_num_seqs": 4, "speculative_config": {"model": drafter}}
        args |= {"max_model_len": 512, "kv_cache_memory_bytes": 100_000}  # small enough to preempt
        router = {"user_config": {"max_waiting_requests": 2}}
        with serving(folder, args, "--num-gpus", "0", Router=router, Target={"num_replicas": 2}) as server:
            (soak := Soak(server, cases, minutes * 60)).run()
            return soak.passed()


if __name__ == "__main__":
    sys.exit(0 if main(float(sys.argv[1]) if sys.argv[1:] else 20) else "The soak failed.")
