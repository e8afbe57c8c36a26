"""Runs a tiny model of each family, with each drafter, under NVIDIA's compute-sanitizer."""

import sys
from collections.abc import Sequence
from typing import Any

from leadout.engine.selftest.configs import TINY_PAIRS, Pair
from leadout.engine.selftest.device import CudaDevice, Device
from leadout.engine.selftest.generation import mixed_requests, speculate
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.traffic import Traffic, assert_same_replies

# Small, since the sanitizer slows each launch.
SETTINGS: dict[str, Any] = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 16}


def check_memory_accesses(pair: Pair, device: Device) -> str:
    """Check that a pair's kernels touch no memory outside their tensors, and that no reply changes."""
    return device.run_sanitized(__name__, [pair.name])


def main(arguments: Sequence[str], device: Device) -> None:
    """Generate with the pair that `arguments` names. This is what the sanitizer runs."""
    (pair,) = (pair for pair in TINY_PAIRS if pair.name == arguments[0])
    stream = device.new_stream_without_graphs()  # none can be captured without torch's allocator
    engine, _ = load_engine(device, pair, stream=stream, timed=False, **SETTINGS)
    requests = mixed_requests(
        engine, device.sizes.sanitizer_prompt_length, device.sizes.sanitizer_reply_length
    )
    expected = Traffic(engine, requests).finish()
    assert_same_replies(speculate(engine, pair, requests, expected).replies, expected, "without a drafter")


if __name__ == "__main__":
    main(sys.argv[1:], CudaDevice())
