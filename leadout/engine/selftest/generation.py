"""Whole generations by small models, which must give the same tokens by different paths."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.selftest.compare import REFERENCE
from leadout.engine.selftest.configs import FP8, TINY_LLAMA_PAIR, Pair
from leadout.engine.selftest.device import Device
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.traffic import (
    Traffic,
    assert_mixed_acceptance,
    assert_same_replies,
    make_request,
    scripted_acceptance,
)
from leadout.engine.worker import memory_budget
from leadout.engine.worker.stream import Stream

_REFERENCE_MEMORY_BYTES = 4 << 30


def against_the_reference(device: Device) -> str:
    """Check that Triton's kernels, with graphs and a drafter, generate what the reference kernels do."""
    settings = {**device.sizes.check_settings, "dtype": "float32"}
    with patch.object(memory_budget, "available_memory", lambda: _REFERENCE_MEMORY_BYTES):
        reference, _ = load_engine(
            device, TINY_LLAMA_PAIR, REFERENCE, Stream(REFERENCE.device), timed=False, **settings
        )
    requests = mixed_requests(reference, prompt_length=9, reply_length=4)
    expected = Traffic(reference, requests).finish()

    # A GPU's generator would give other dummy weights than the reference has.
    dummy_tensors = Checkpoint._dummy_tensors
    with patch.object(Checkpoint, "_dummy_tensors", lambda self, _: dummy_tensors(self, torch.device("cpu"))):
        engine, _ = load_engine(device, TINY_LLAMA_PAIR, **settings)
    traffic = speculate(engine, TINY_LLAMA_PAIR, requests, expected)
    num_tokens = assert_same_replies(traffic.replies, expected, "with the reference kernels")
    return f"{num_tokens} tokens equal the reference's, with {assert_mixed_acceptance(traffic)}"


def graphs_against_eager(device: Device) -> str:
    """Check that CUDA graphs change no token of a target with a draft model."""
    sizes = device.sizes
    eager, _ = load_engine(device, TINY_LLAMA_PAIR, enforce_eager=True, **sizes.check_settings)
    requests = mixed_requests(eager, sizes.check_prompt_length, sizes.check_reply_length)
    expected = Traffic(eager, requests).finish()
    engine, _ = load_engine(device, TINY_LLAMA_PAIR, **sizes.check_settings)
    replies = Traffic(engine, requests, TINY_LLAMA_PAIR.block_size).finish()
    return f"{assert_same_replies(replies, expected, 'without graphs')} tokens equal those without graphs"


def speculation_against_plain(device: Device) -> str:
    """Check that a drafter changes no token, with FP8 weights and an FP8 cache."""
    sizes = device.sizes
    pair = TINY_LLAMA_PAIR._replace(target={**TINY_LLAMA_PAIR.target, **FP8})
    settings: dict[str, Any] = {**sizes.check_settings, "kv_cache_dtype": "fp8"}
    engine, _ = load_engine(device, pair, **settings)
    requests = mixed_requests(engine, sizes.check_prompt_length, sizes.check_reply_length)
    expected = Traffic(engine, requests).finish()
    traffic = speculate(engine, pair, requests, expected)
    num_tokens = assert_same_replies(traffic.replies, expected, "without a drafter")
    return f"{num_tokens} tokens equal plain decoding's, with {assert_mixed_acceptance(traffic)}"


def mixed_requests(engine: Engine, prompt_length: int, reply_length: int) -> list[Request]:
    """Return a greedy request with a short prompt, and a sampled one with a prompt of `prompt_length`."""
    return [
        make_request(engine, 1, 2, reply_length, sampled=False),
        make_request(engine, 2, prompt_length, reply_length, sampled=True),
    ]


def speculate(
    engine: Engine, pair: Pair, requests: Sequence[Request], expected: dict[str, list[int]]
) -> Traffic:
    """Run the requests at the pair's block size, with a drafter that gets every other token right."""
    with scripted_acceptance(engine, requests, expected, tokens_per_step=2):
        traffic = Traffic(engine, requests, pair.block_size)
        traffic.finish()
    return traffic
