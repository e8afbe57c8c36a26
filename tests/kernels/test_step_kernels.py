"""The step kernels of the CPU and of Triton, against the reference and against worked examples."""

import random

import pytest
import torch

from leadout.engine import input_processor, sampling_params
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.kv_cache.pages import UNBOUNDED
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT
from leadout.engine.request import LogitsOptions
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.penalty_state import (
    MAX_BANNED_TOKENS,
    MAX_BIASES,
    allocate_penalty_state,
    upload_penalty_state,
)
from leadout.engine.worker.stream import Stream
from leadout.kernels.cpu.step import CpuStepKernels
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.step import GpuStepKernels
from leadout.kernels.reference_step import ReferenceStepKernels
from leadout.kernels.step import InputFormat, PenaltyState, RowTable, SequenceState

CPU = torch.device("cpu")
GPU = Gpu.of(torch.device("cuda")) if torch.cuda.is_available() else Gpu(CPU, 90, 227 << 10, 4)
BACK_ENDS = {
    "reference": (ReferenceStepKernels(), CPU),
    "cpu": (CpuStepKernels(), CPU),
    "gpu": (GpuStepKernels(GPU), GPU.device),
}
BLOCK = 5
every_back_end = pytest.mark.parametrize("name", BACK_ENDS)


def state_of(texts, device, num_draft_tokens=0):
    """Each text is a sequence's tokens, followed by `num_draft_tokens` draft tokens."""
    speculative = SpeculativeSettings("ngram", num_speculative_tokens=BLOCK)
    settings = EngineSettings("any", max_num_seqs=len(texts), speculative_config=speculative)
    state = InputBatch(Stream(CPU), settings, max(map(len, texts))).state
    for row, text in enumerate(texts):
        state.token_ids[row, : len(text)] = torch.tensor(text)
        state.num_tokens[row] = len(text) - num_draft_tokens
        state.num_draft_tokens[row] = num_draft_tokens
    return SequenceState(*(tensor.to(device) for tensor in state))


def random_step(name, seed, num_sequences):
    """Run every kernel on a random mix of runs, and return all that they wrote."""
    kernels, device = BACK_ENDS[name]
    chance = random.Random(seed)
    texts = [
        chance.choices([0, 1, 1, 9], k=chance.choice([7, 20, 60, 170])) for _ in range(num_sequences + 1)
    ]
    state = state_of(texts, device, BLOCK)
    runs = []
    state_runs = []
    for row in chance.sample(range(len(texts)), num_sequences):
        length = len(texts[row]) - BLOCK
        state.num_draft_tokens[row] = chance.choice([0, 2, BLOCK])
        state.temperatures[row], state.top_ps[row] = chance.random(), chance.random()
        state.top_ks[row], state.seeds[row] = row + 1, chance.getrandbits(64) - 2**63
        size = chance.randint(0, BLOCK)
        start = chance.randrange(1, length)
        end = chance.randint(start + 1, length)
        decode = row, UNBOUNDED, -1, length + chance.randint(-1, BLOCK), size, 0, size + 1
        chunk = row, start, -1, end, 0, chance.randint(0, 1), chance.randint(0, end - start)
        catch_up = row, start, size - 1, UNBOUNDED, size, 0, 1
        runs.append(chance.choice([decode, decode, chunk, catch_up]))
        state_runs.append(
            (row - 1, row, chance.choice([0, UNBOUNDED]), chance.choice([-1, 7]), chance.randint(1, 20))
        )
    runs, state_runs = torch.tensor(runs, device=device), torch.tensor(state_runs, device=device)

    num_samples = int(runs[:, -1].sum()) + chance.randint(0, 3)
    shape = PassShape(sum(map(len, texts)), num_sequences + chance.randint(0, 2), num_samples, 12)
    buffers = PassBuffers.allocate(shape, [FULL_ATTENTION, RECURRENT], device)
    for tensor in (buffers.packed, *buffers.page_tables.values()):
        tensor.fill_(77)
    inputs = buffers.inputs
    input_format = InputFormat(5, chance.choice([-1, -1, 3]), chance.randint(0, 1), chance.randint(-1, 0), 13)
    all_tables = torch.arange(len(texts) * 14, dtype=torch.int32, device=device).view(-1, 14)
    kernels.prepare_inputs(state, runs, input_format, inputs)
    kernels.prepare_pages(
        runs, inputs, all_tables, buffers.slots[FULL_ATTENTION], buffers.page_tables[FULL_ATTENTION]
    )
    kernels.prepare_states(state, runs, state_runs, inputs, buffers.page_tables[RECURRENT])

    sampled = torch.tensor(chance.choices([0, 1, 1, 1], k=num_samples), dtype=torch.int64, device=device)
    if seed % 2:
        kernels.append_drafts(state, runs, inputs, sampled, sampled / 3)
    else:
        kernels.accept(state, runs, inputs, sampled)
    kernels.match_context(state, runs, chance.randint(1, 3), chance.choice([3, 8, 40]))
    return [tensor.tolist() for tensor in (buffers.packed, *buffers.page_tables.values(), *state)]


@pytest.mark.parametrize(
    ("name", "seeds"), [("cpu", 60), ("gpu", 6), pytest.param("gpu", 40, marks=pytest.mark.slow)]
)
def test_random_steps_equal_the_references(name, seeds):
    for seed in range(seeds):
        assert random_step(name, seed, 1 + seed % 5) == random_step("reference", seed, 1 + seed % 5), seed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_more_sequences_than_a_program_reads_at_once(name):
    assert random_step(name, 0, 140) == random_step("reference", 0, 140)


@every_back_end
@pytest.mark.parametrize(
    ("sampled", "kept"),
    [([5, 6, 7, 8], [5, 6, 7, 8]), ([5, 9, 7, 8], [5, 9]), ([9, 6, 7, 8], [9]), ([5, 6, 7, 0], [5, 6, 7, 0])],
)
def test_accept_keeps_the_targets_tokens_while_the_draft_agreed(name, sampled, kept):
    kernels, device = BACK_ENDS[name]
    state = state_of([[1, 2, 5, 6, 7], [3, 3, 3, 3, 3]], device, num_draft_tokens=3)
    runs = torch.tensor([[0, UNBOUNDED, -1, UNBOUNDED, 3, 0, 4]], device=device)
    inputs = PassBuffers.allocate(PassShape(4, 1, 4, 1), [], device).inputs
    kernels.prepare_inputs(state, runs, InputFormat(10), inputs)
    assert inputs.token_ids.tolist() == [2, 5, 6, 7] and inputs.sampling.positions.tolist() == [2, 3, 4, 5]
    kernels.accept(state, runs, inputs, torch.tensor(sampled, device=device))
    assert state.token_ids[0, : state.num_tokens[0]].tolist() == [1, 2, *kept]
    assert state.num_verified[0] == 3
    assert state.num_tokens[1] == 2 and state.num_draft_tokens[:2].tolist() == [0, 3]


PASSAGE = list(range(10, 60))


@every_back_end
@pytest.mark.parametrize(
    ("tokens", "start", "length"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], 2, 2),
        ([1, 2, 3, 8, 9, 2, 3, 7, 1, 2, 3], 3, 3),  # the longest match beats the latest
        ([1, 2, 5, 1, 2, 6, 0, 1, 2], 5, 2),  # and the latest beats the earliest
        ([7, 8, 7, 8], 2, 2),
        ([200_000, 0xD800, 4, 200_000, 0xD800], 2, 2),
        ([*PASSAGE, 1, *PASSAGE[:20]], 20, 20),  # a match is followed back beyond the longest that is sought
        ([*PASSAGE, 1, *PASSAGE[:40]], 40, 32),
        ([1, 2, *range(100, 2500), 1, 2], 2, 2),
        ([1, 2, 3, 1], 0, 0),
        ([1], 0, 0),
    ],
)
def test_the_match_with_the_context(name, tokens, start, length):
    kernels, device = BACK_ENDS[name]
    state = state_of([tokens], device)
    kernels.match_context(state, torch.tensor([[0, 0, 0, 0, 0, 0, 1]], device=device), 2, 3)
    assert (state.match_starts[0], state.match_lengths[0]) == (start, length)


@every_back_end
def test_rows_are_copied_in_tensors_of_any_shape_and_type(name):
    kernels, device = BACK_ENDS[name]
    generator = torch.Generator().manual_seed(0)
    shapes = {
        torch.float32: (6, 3, 500),
        torch.float16: (7, 2),
        torch.float8_e4m3fn: (6, 4, 8),
        torch.int32: (6, 0),
    }
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for dtype, shape in shapes.items()]
    expected = [tensor.float()[[0, 4, 2, 4, 4, 0, 6][: len(tensor)]] for tensor in tensors]
    table = RowTable.of(tensors, lambda array: torch.from_numpy(array).to(device))
    kernels.copy_rows(table, torch.tensor([[4, 1], [4, 3], [0, 5]], device=device))
    assert [tensor.float().tolist() for tensor in tensors] == [tensor.tolist() for tensor in expected]


def penalised_logits(name, seed, vocab_size=11, longest=40):
    """Apply random options to random logits. Two tokens lie beyond the vocabulary."""
    kernels, device = BACK_ENDS[name]
    chance = random.Random(seed)
    tokens = range(vocab_size + 2)
    texts = [chance.choices(tokens[-5:], k=chance.randint(8, longest)) for _ in range(3)]
    state = state_of(texts, device, num_draft_tokens=2)
    stream = Stream(CPU)
    penalties = allocate_penalty_state(stream, len(texts))
    for row, text in enumerate(texts):
        words = [
            (*text[end - size : end], chance.choice(tokens)) for size in range(4) for end in (5, len(text))
        ]
        options = LogitsOptions(
            prompt_length=chance.randint(1, 5),
            bias={token: chance.uniform(-9, 9) for token in chance.sample(tokens, len(tokens) // 3)},
            repetition=chance.choice([1.0, 0.7, 1.3]),
            frequency=chance.choice([0.0, 0.3]),
            presence=chance.choice([0.0, -1.1]),
            min_p=0.0,
            min_tokens=chance.choice([0, 4, 99]),
            end_tokens=frozenset(chance.sample(tokens, 2)),
            bad_words=tuple(chance.sample(words, chance.choice([0, 4]))),
        )
        upload_penalty_state(stream, penalties, row, options)

    samples = [
        (row, position) for row, text in enumerate(texts) for position in (0, 5, len(text), len(text) + 1)
    ]
    rows, positions = torch.tensor([*samples, (-1, 7)], device=device).T.contiguous()
    logits = torch.randn(len(rows), vocab_size, generator=torch.Generator().manual_seed(seed)).to(device)
    on_device = PenaltyState(*(tensor.to(device) for tensor in penalties))
    kernels.apply_penalties(state, on_device, rows, positions, logits)
    return logits.tolist()


@pytest.mark.parametrize(
    ("name", "seeds"), [("cpu", 20), ("gpu", 1), pytest.param("gpu", 5, marks=pytest.mark.slow)]
)
def test_penalties_equal_the_references_bit_for_bit(name, seeds):
    for seed in range(seeds):
        assert penalised_logits(name, seed) == penalised_logits("reference", seed), seed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_penalties_on_lists_longer_than_a_program_reads_at_once(name):
    assert penalised_logits(name, 1, 5000, 20_000) == penalised_logits("reference", 1, 5000, 20_000)


def test_the_penalty_state_holds_the_most_that_a_request_may_list():
    assert sampling_params._MAX_LISTED_TOKENS <= MAX_BIASES
    assert (
        sampling_params._MAX_LISTED_TOKENS + input_processor._MAX_BAD_WORD_TOKENS + 1000 <= MAX_BANNED_TOKENS
    )


@every_back_end
def test_a_run_of_zeros_is_padding(name):
    """It names row 0, which may be empty or have a run of its own."""
    kernels, device = BACK_ENDS[name]
    state = state_of([[1, 2, 5], [3, 3, 3]], device, num_draft_tokens=1)
    state.num_verified[0] = 2
    runs = torch.zeros(2, 7, dtype=torch.int64, device=device)
    inputs = PassBuffers.allocate(PassShape(4, 2, 4, 1), [], device).inputs
    sampled = torch.ones(4, dtype=torch.int64, device=device)
    for num_tokens in 2, 0:
        state.num_tokens[0] = num_tokens
        before = [tensor.tolist() for tensor in state]
        kernels.prepare_inputs(state, runs, InputFormat(10, mask_token=4), inputs)
        kernels.append_drafts(state, runs, inputs, sampled, sampled / 2)
        kernels.accept(state, runs, inputs, sampled)
        kernels.match_context(state, runs, 1, 2)
        assert not inputs.starts.any()
        assert [tensor.tolist() for tensor in state] == before
