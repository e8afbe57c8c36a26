"""Gated DeltaNet against transformers, and bit for bit against itself through rejections and snapshots."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv1d, pad, silu, softplus
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import Batch, DeltaShape, DeltaWeights, StateSlot
from tests.kernels.test_backends import backends, seeds

GUESSES = 4
shapes = st.sampled_from(
    [DeltaShape(1, 1, 3, 5, 2), DeltaShape(2, 6, 16, 16, 4), DeltaShape(2, 2, 20, 40, 4)]
)


def random_weights(shape):
    heads = shape.value_heads
    return DeltaWeights(
        torch.randn(shape.channels, shape.conv_kernel_size), torch.rand(heads), torch.randn(heads) - 1
    )


def random_inputs(shape, tokens):
    return torch.randn(tokens, shape.channels + 2 * shape.value_heads)


def run(kernels, weights, states, seats, runs, padding=0):
    sizes = [len(rows) for rows in runs]
    x = pad(torch.cat(runs), [0, 3, 0, padding])[:, :-3]
    batch = Batch(
        None, None, None, torch.tensor([0, *sizes]).cumsum(0), pad(torch.tensor(seats), [0, padding])
    )
    outputs = kernels.gated_delta(x, weights, batch, states)
    assert len(outputs) == len(x) and outputs.isfinite().all()
    return outputs[: sum(sizes)].split(sizes)


def prefill(kernels, shape, weights, x):
    states = kernels.allocate_states(shape, 1, 0, 0)
    return run(kernels, weights, states, [StateSlot(-1, 0, 0, len(x))], [x])[0], states.recurrent[0]


@backends
@settings(max_examples=20)
@given(shape=shapes, tokens=st.integers(1, 40), seed=seeds)
def test_prefill_matches_transformers(kernels, shape, tokens, seed):
    torch.manual_seed(seed)
    weights, x = random_weights(shape), random_inputs(shape, tokens)
    inputs, beta, decay = x[None].split([shape.channels, shape.value_heads, shape.value_heads], -1)
    mixed = conv1d(
        pad(inputs.mT, [shape.conv_kernel_size - 1, 0]), weights.convolution[:, None], groups=shape.channels
    )
    queries, keys, values = silu(mixed).mT.tensor_split(
        [n * shape.key_heads * shape.key_size for n in (1, 2)], -1
    )
    expected = torch_recurrent_gated_delta_rule(
        queries.unflatten(-1, (-1, shape.key_size)),
        keys.unflatten(-1, (-1, shape.key_size)),
        values.unflatten(-1, (-1, shape.value_size)),
        g=-weights.decay_rates * softplus(decay + weights.decay_biases),
        beta=beta.sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert_close(prefill(kernels, shape, weights, x), tuple(part[0] for part in expected))


@backends
@settings(max_examples=20)
@given(shape=shapes, random=st.randoms(use_true_random=True), seed=seeds)
def test_rejections_and_snapshots_leave_the_bits_of_a_prefill(kernels, shape, random, seed):
    torch.manual_seed(seed)
    weights, texts = random_weights(shape), [random_inputs(shape, 40) for _ in range(2)]
    expected = [prefill(kernels, shape, weights, text)[0] for text in texts]
    states = kernels.allocate_states(shape, 3, 2, GUESSES)
    for part in states:
        part.fill_(torch.nan)
    stored, replayed, snapshots = [0, 0], [0, 0], [0, 0]
    for turn in range(4):
        seats, runs, right = [], [], []
        for i, text in enumerate(texts):
            new, accepted = random.randint(1, 5), random.randint(0, GUESSES)
            certain = replayed[i] + new
            seat = StateSlot(i + 1 if turn else -1, i + 1, replayed[i], certain)
            if turn == 0 or random.random() < 0.5:
                seat = seat._replace(snapshot=3 + i, snapshot_after=random.randint(1, certain))
                snapshots[i] = stored[i] + seat.snapshot_after
            right.append(slice(stored[i] + replayed[i], stored[i] + certain + accepted))
            runs.append(
                torch.cat([text[right[i]], random_inputs(shape, random.randint(0, GUESSES - accepted))])
            )
            seats.append(seat)
            stored[i], replayed[i] = stored[i] + certain, accepted
        outputs = run(kernels, weights, states, [*seats, [0] * 6], [*runs, runs[0][:0]], padding=turn % 2)
        for output, whole, rows in zip(outputs[:2], expected, right, strict=True):
            assert torch.equal(output[: rows.stop - rows.start], whole[rows])
    assert all(part[0].isnan().all() for part in states)  # the empty sequence's slot
    for i, length in enumerate(snapshots):
        (output,) = run(kernels, weights, states, [StateSlot(3 + i, 0, 0, 40 - length)], [texts[i][length:]])
        assert torch.equal(output, expected[i][length:])


def test_guesses_that_would_overrun_the_log_are_refused():
    kernels, shape = CpuKernels(), DeltaShape(1, 1, 4, 4, 4)
    states = kernels.allocate_states(shape, 1, 0, GUESSES)
    with pytest.raises(ValueError, match="do not fit its replay log"):
        run(
            kernels,
            random_weights(shape),
            states,
            [StateSlot(-1, 0, 0, 1)],
            [random_inputs(shape, GUESSES + 2)],
        )
