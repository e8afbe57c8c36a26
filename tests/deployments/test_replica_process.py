"""What `prepare_process` does to a replica's process."""

import subprocess
import sys

# Ray is not started: its two answers are given here, and its handler of SIGTERM is imitated.
REPLICA = """
import signal, sys
import ray
from leadout.deployments.replicas import prepare_process

ray.get_gpu_ids = lambda: []
ray.util.get_node_ip_address = lambda: "127.0.0.1"
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
prepare_process()

class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

class Faulty:
    def __del__(self):
        raise ValueError("a real fault")

Interrupted()
Faulty()
"""


def test_a_sigterm_in_a_destructor_prints_nothing_and_a_fault_there_still_does():
    errors = subprocess.run(
        [sys.executable, "-c", REPLICA], capture_output=True, text=True, check=True
    ).stderr
    assert "SystemExit" not in errors
    assert "ValueError: a real fault" in errors
