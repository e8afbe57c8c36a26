"""Profile runs: passes of made-up tokens at start-up, which show the memory and time that real ones take."""

import math
import random
import time
from functools import partial

import numpy as np
import torch

from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, layer_kind
from leadout.engine.worker.cost_cache import CostCache
from leadout.engine.worker.cpu_turns import loading_turn, timing_turn
from leadout.engine.worker.executor import Executor
from leadout.engine.worker.logits_processor import LogitsProcessor, SampleOptions
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import StateSlot
from leadout.policy.costs import CostCurve

_LONG_CONTEXT = 2048  # at which attention is timed
_GPU_SEQUENCES = 16  # of that length. One would leave most of a GPU idle, and seem slow for its bytes.


def run_largest_passes(executor: Executor, capacity: PassShape) -> None:
    """Run the two passes that take the most memory: a full one, and one that masks and scores every token.

    Every rank but 0 waits for its inputs, as it does in a real pass.
    """
    stream = executor.loaded.stream
    mask = b"\xff" * math.ceil(executor.loaded.vocab_size / 8)
    scored = [SampleOptions(grammar_mask=mask, num_logprobs=0)] * capacity.tokens
    passes = (capacity, None), (capacity._replace(samples=len(scored)), LogitsProcessor(stream, None, scored))
    for shape, processor in passes:
        if executor.loaded.group.rank != 0:
            executor.loaded.group.receive()
        run_made_up_pass(executor, shape, processor=processor)


def clear_timed_pages(executor: Executor, num_pages: int) -> None:
    """Write zeros to the pages that attention is timed on, in a cache of `num_pages`. Every rank must.

    A CPU's pages are all the same piece of memory until they are written to, and a GPU's may hold NaNs.
    """
    num_timed = min(_max_timed_sequences(executor) * _LONG_CONTEXT // PAGE_SIZE, num_pages)

    def clear() -> None:
        for layer in executor.loaded.storage:
            if layer_kind(layer.shape) == FULL_ATTENTION:
                for tensor in layer.tensors:
                    tensor[: len(tensor) * num_timed // num_pages].zero_()

    executor.loaded.stream.submit(clear)


def time_passes(
    executor: Executor,
    capacity: PassShape,
    state_slots: int,
    max_model_len: int,
    num_pages: int,
    cost_cache: CostCache | None = None,
) -> CostCurve:
    """Measure a model's cost curve, on a KV cache that nobody is using yet. This also compiles the kernels.

    A curve that an earlier start left in `cost_cache` is only checked.
    """
    context = min(max_model_len, _LONG_CONTEXT, num_pages * PAGE_SIZE)
    max_sequences = min(capacity.sequences, state_slots)
    num_fitting = num_pages // math.ceil(context / PAGE_SIZE)
    long_sequences = min(_max_timed_sequences(executor), max_sequences, num_fitting)

    def time_pass(tokens: int, cached: int) -> float:
        possible = min(tokens, capacity.tokens)  # no memory was set aside for more
        sequences = long_sequences if cached else min(possible, max_sequences)
        pages = math.ceil((cached + math.ceil(possible / sequences)) / PAGE_SIZE)
        shape = PassShape(possible, sequences, min(possible, capacity.samples), pages)
        started_at = time.perf_counter()
        run_made_up_pass(executor, shape, cached, state_slots, distinct_pages=cached > 0)
        return (time.perf_counter() - started_at) * tokens / possible

    if cost_cache is None:
        time_pass(1, 0)
        return CostCurve.measure(time_pass, context, long_sequences)

    with loading_turn():  # the warm-up loads the kernels, or compiles them
        time_pass(1, 0)
    with timing_turn() as has_turn:
        curve = cost_cache.load_and_check(time_pass)
        if curve is None:
            clear_timed_pages(executor, num_pages)
            curve = CostCurve.measure(time_pass, context, long_sequences)
            if has_turn:
                cost_cache.save(curve)
    return curve


def run_made_up_pass(
    executor: Executor,
    shape: PassShape,
    cached: int = 0,
    state_slots: int = 1,
    processor: LogitsProcessor | None = None,
    distinct_pages: bool = False,
) -> None:
    """Run a pass whose sequences each follow `cached` tokens, and wait for it.

    With `distinct_pages`, full attention reads `shape.pages` pages of each sequence's own, from the start of
    the cache. Otherwise every page is the first, which the processor's own caches then hold.
    """
    stream = executor.loaded.stream
    width = executor.loaded.model.input_hidden_size
    hidden_states = stream.zeros(1, width, dtype=torch.float32) if width else None
    fill = partial(_fill, executor, shape, cached, state_slots, distinct_pages)
    stream.submit(partial(executor.run, shape, fill, hidden_states, processor, returns_hidden_states=True))
    stream.download(list)()


def _max_timed_sequences(executor: Executor) -> int:
    return 1 if executor.loaded.kernels.device.type == "cpu" else _GPU_SEQUENCES


def _fill(
    executor: Executor,
    shape: PassShape,
    cached: int,
    state_slots: int,
    distinct_pages: bool,
    buffers: PassBuffers,
) -> None:
    """Write made-up inputs. The sequences reserve nothing, write to the first page, and sample greedily."""
    starts = [shape.tokens * index // shape.sequences for index in range(shape.sequences + 1)]
    lengths = np.diff(starts).tolist()
    positions = [cached + offset for length in lengths for offset in range(length)]
    # The tokens vary, or they would all go to the same experts, and a wide pass would seem too cheap.
    token_ids = random.Random(0).choices(range(executor.loaded.vocab_size), k=shape.tokens)

    def write(buffer: torch.Tensor, values: object, padding: int = 0) -> None:
        uploaded = executor.loaded.stream.upload(np.array(values, np.int64))
        buffer.fill_(padding)
        buffer[: len(uploaded)] = uploaded

    inputs = buffers.inputs
    buffers.packed.zero_()
    inputs.sampling.top_ps.fill_(1)
    write(inputs.token_ids, token_ids)
    write(inputs.positions, positions)
    write(inputs.starts, starts, padding=shape.tokens)
    write(inputs.logits_indices, range(shape.samples))
    for kind, page_tables in buffers.page_tables.items():
        if kind == RECURRENT:
            slots = [StateSlot(-1, index % state_slots, 0, length) for index, length in enumerate(lengths)]
            write(page_tables, slots)
        else:
            page_tables.zero_()
            write(buffers.slots[kind], [position % PAGE_SIZE for position in positions], padding=-1)
        if kind == FULL_ATTENTION and distinct_pages:
            pages = np.arange(shape.sequences * shape.pages).reshape(shape.sequences, shape.pages)
            page_tables[: shape.sequences, : shape.pages] = executor.loaded.stream.upload(pages)
