"""Times the reference pair through the whole engine. Speed is only reported, since GPUs differ."""

import time
from typing import Any

import torch

from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.selftest.device import Device
from leadout.engine.selftest.item import Finding
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.traffic import Interval, Traffic, make_request, scripted_acceptance
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import DeltaShape
from leadout.machine import gigabytes
from leadout.policy import cost_profile


def measure_decoding(device: Device) -> Finding:
    """Time plain steps and steps that draft, at each number of streams, greedy and sampled."""
    sizes = device.sizes
    started_at = time.perf_counter()
    engine, resolved = load_engine(device, sizes.pair, **sizes.settings)
    start_up_s = time.perf_counter() - started_at
    warm_up(device, engine)

    rows = []
    for num_streams in sizes.streams:
        for sampled in False, True:
            rows += _time_streams(device, engine, resolved, num_streams, sampled)
    figures = {
        "model": sizes.pair.name,
        "start_up_s": start_up_s,
        "rows": rows,
        "costs": _costs(engine, sizes.tokens_per_step),
        "kv_tokens": engine.pool.size * PAGE_SIZE,
    }
    if not all(row["same_tokens"] for row in rows):
        return Finding("the drafter changed a reply", figures, passed=False)
    plain, drafting = rows[:2]
    return Finding(
        f"one stream's step takes {plain['step_s'] * 1e3:.2f} ms, or {drafting['step_s'] * 1e3:.2f} ms with "
        f"{drafting['block_size']} draft tokens, and no reply changes",
        figures,
    )


def measure_prefill(device: Device) -> Finding:
    """Time prompts of several lengths, and check that the GPU's share of memory has held."""
    sizes = device.sizes
    before = device.memory()
    engine, resolved = load_engine(device, sizes.pair, **sizes.settings)
    warm_up(device, engine)
    rows = []
    for length in sizes.prefill_lengths:
        request = make_request(engine, 0, length, 1, sampled=False)
        times = []
        for _ in range(min(sizes.repeats, 2)):
            started_at = time.perf_counter()
            Traffic(engine, [request]).finish()
            times.append(time.perf_counter() - started_at)
        rows.append({"tokens": length, "seconds": min(times)})

    # The widest passes: every stream verifies a whole block, while later prompts are prefilled.
    requests = [
        make_request(engine, seed, sizes.prefill_lengths[0], sizes.check_reply_length, sampled=True)
        for seed in range(max(sizes.streams))
    ]
    Traffic(engine, requests, sizes.pair.block_size).finish()
    # torch keeps what it has reserved, so what is taken now is the peak since the engine started.
    after = device.memory()
    peak_bytes = before.free - after.free
    share_bytes = int(after.total * resolved.settings.gpu_memory_utilization)
    figures = {
        "rows": rows,
        "peak_bytes": peak_bytes,
        "peak_torch_bytes": after.peak_reserved,
        "share_bytes": share_bytes,
    }
    first = rows[0]
    return Finding(
        f"{first['tokens'] / first['seconds']:,.0f} tok/s for {first['tokens']} tokens; it took "
        f"{gigabytes(peak_bytes)} of memory, and its share is {gigabytes(share_bytes)}",
        figures,
        passed=peak_bytes <= share_bytes,
    )


def warm_up(device: Device, engine: Engine) -> None:
    """Run a short reply that drafts, so that no timing includes a kernel's first launch."""
    request = make_request(engine, 0, device.sizes.prompt_length, 3, sampled=True)
    Traffic(engine, [request], device.sizes.pair.block_size).finish()


def _time_streams(
    device: Device, engine: Engine, resolved: ResolvedConfig, num_streams: int, sampled: bool
) -> list[dict[str, Any]]:
    """Time the same requests without and with drafting, and return a row of the table for each."""
    sizes = device.sizes
    requests = [
        make_request(engine, seed, sizes.prompt_length, sizes.reply_length, sampled)
        for seed in range(num_streams)
    ]
    plain = Traffic(engine, requests)
    plain_interval = _time_decoding(plain)
    with scripted_acceptance(engine, requests, plain.replies, sizes.tokens_per_step):
        drafting = Traffic(engine, requests, sizes.pair.block_size)
        drafting_interval = _time_decoding(drafting)

    mean_context = sizes.prompt_length + sizes.reply_length // 2
    return [
        {
            "streams": num_streams,
            "sampled": sampled,
            "block_size": block_size,
            "step_s": interval.seconds / interval.steps,
            "tokens_per_s": interval.tokens / interval.seconds,
            "tokens_per_step": interval.tokens / interval.steps / num_streams,
            "bytes_per_step": _bytes_per_step(resolved, num_streams, mean_context),
            "same_tokens": drafting.replies == plain.replies,
        }
        for block_size, interval in ((0, plain_interval), (sizes.pair.block_size, drafting_interval))
    ]


def _costs(engine: Engine, tokens_per_step: int) -> dict[str, Any]:
    """The measured fields of a cost profile. Its acceptance gives about the scripted tokens a step."""
    speculator = engine.speculator
    assert speculator is not None
    acceptance = [round(1 - 1 / tokens_per_step, 3)]
    return cost_profile.measured_fields(engine.costs, speculator.drafter_costs, 0.0, acceptance)


def _time_decoding(traffic: Traffic) -> Interval:
    traffic.prefill()
    interval = traffic.decode()
    traffic.finish()
    return interval


def _bytes_per_step(resolved: ResolvedConfig, num_streams: int, context: int) -> int:
    """The bytes that a pass of a Qwen3.6 in FP8 must move: weights, KV cache, and states in and out.

    Scales, norms and activations are left out, so that it is a true floor.
    """
    target = resolved.target
    config = target.config
    spec = target.cache_spec
    weight_columns = config.vocab_size * target.dtype.itemsize  # each of hidden_size bytes
    stream_bytes = context * spec.page_bytes // PAGE_SIZE
    for shape in spec.shapes:
        weight_columns += 3 * config.intermediate_size
        if isinstance(shape, DeltaShape):
            value_width = shape.value_heads * shape.value_size
            weight_columns += shape.channels + 2 * value_width  # with the gate and the output projection
            stream_bytes += 2 * value_width * shape.key_size * torch.float32.itemsize
        else:
            # Queries, their gates and the output projection, and then keys and values.
            weight_columns += (
                3 * config.num_attention_heads + 2 * config.num_key_value_heads
            ) * config.head_dim
    return weight_columns * config.hidden_size + num_streams * stream_bytes
