"""Gated DeltaNet against transformers, and bit for bit against itself through rejections and snapshots."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv1d, pad, silu, softplus
from torch.testing import assert_close
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from leadout.kernels.interface import Batch, DeltaShape, DeltaWeights, StateSlot
from tests.kernels.common import CPU_KERNELS, on_cpu_and_reference, seeds

MAX_DRAFT_TOKENS = 4
shapes = st.sampled_from(
    [DeltaShape(1, 1, 3, 5, 2), DeltaShape(2, 6, 16, 16, 4), DeltaShape(2, 2, 20, 40, 4)]
)


def random_weights(shape):
    return DeltaWeights(
        convolution=torch.randn(shape.channels, shape.conv_kernel_size),
        decay_rates=torch.rand(shape.value_heads),
        decay_biases=torch.randn(shape.value_heads) - 1,
    )


def random_inputs(shape, num_tokens):
    return torch.randn(num_tokens, shape.channels + 2 * shape.value_heads)


def run_pass(kernels, weights, states, state_slots, inputs, padding=0):
    """Run one pass with a `StateSlot` and inputs for each sequence, and return each sequence's outputs."""
    lengths = [len(rows) for rows in inputs]
    x = pad(torch.cat(inputs), [0, 3, 0, padding])[:, :-3]  # a strided view
    starts = torch.tensor([0, *lengths]).cumsum(0)
    batch = Batch(None, None, None, starts, pad(torch.tensor(state_slots), [0, padding]))
    outputs = kernels.gated_delta(x, weights, batch, states)
    assert len(outputs) == len(x)
    assert outputs.isfinite().all()
    return outputs[: sum(lengths)].split(lengths)


def prefill(kernels, shape, weights, x):
    """Return the outputs and the final recurrent state of one sequence, run in one pass."""
    states = kernels.allocate_states(shape, num_slots=1, num_snapshots=0, max_draft_tokens=0)
    state_slot = StateSlot(source=-1, slot=0, replayed=0, certain=len(x))
    (outputs,) = run_pass(kernels, weights, states, [state_slot], [x])
    return outputs, states.recurrent[0]


@on_cpu_and_reference
@settings(max_examples=20)
@given(shape=shapes, num_tokens=st.integers(1, 40), seed=seeds)
def test_prefill_matches_transformers(kernels, shape, num_tokens, seed):
    torch.manual_seed(seed)
    weights = random_weights(shape)
    x = random_inputs(shape, num_tokens)
    channels, beta, decay = x[None].split([shape.channels, shape.value_heads, shape.value_heads], -1)
    padded = pad(channels.mT, [shape.conv_kernel_size - 1, 0])
    convolved = silu(conv1d(padded, weights.convolution[:, None], groups=shape.channels)).mT
    key_channels = shape.key_heads * shape.key_size
    queries, keys, values = convolved.tensor_split([key_channels, 2 * key_channels], -1)
    expected_outputs, expected_state = torch_recurrent_gated_delta_rule(
        queries.unflatten(-1, (-1, shape.key_size)),
        keys.unflatten(-1, (-1, shape.key_size)),
        values.unflatten(-1, (-1, shape.value_size)),
        g=-weights.decay_rates * softplus(decay + weights.decay_biases),
        beta=beta.sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    outputs, state = prefill(kernels, shape, weights, x)
    assert_close(outputs, expected_outputs[0])
    assert_close(state, expected_state[0])


@dataclass
class SpeculatingSequence:
    """A sequence that is run with draft tokens, and how far it has come."""

    inputs: torch.Tensor
    expected: torch.Tensor  # the outputs of one prefill
    slot: int
    snapshot_slot: int
    num_stored: int = 0  # tokens in its stored state
    num_accepted: int = 0  # draft tokens of the last pass, to be replayed
    snapshot_length: int = 0

    def next_pass(self, shape, random):
        """Choose a random pass. Returns its `StateSlot`, its inputs, and its accepted tokens' outputs."""
        is_first = self.num_stored == 0
        certain = self.num_accepted + random.randint(1, 5)
        state_slot = StateSlot(-1 if is_first else self.slot, self.slot, self.num_accepted, certain)
        if is_first or random.random() < 0.5:
            snapshot_after = random.randint(1, certain)
            state_slot = state_slot._replace(snapshot=self.snapshot_slot, snapshot_after=snapshot_after)
            self.snapshot_length = self.num_stored + snapshot_after

        num_accepted = random.randint(0, MAX_DRAFT_TOKENS)
        rejected = random_inputs(shape, random.randint(0, MAX_DRAFT_TOKENS - num_accepted))
        right = slice(self.num_stored + self.num_accepted, self.num_stored + certain + num_accepted)
        self.num_stored += certain
        self.num_accepted = num_accepted
        return state_slot, torch.cat([self.inputs[right], rejected]), self.expected[right]


@on_cpu_and_reference
@settings(max_examples=20)
@given(shape=shapes, random=st.randoms(use_true_random=True), seed=seeds)
def test_rejections_and_snapshots_leave_the_bits_of_a_prefill(kernels, shape, random, seed):
    torch.manual_seed(seed)
    weights = random_weights(shape)
    sequences = []
    for slot, snapshot_slot in (1, 3), (2, 4):
        inputs = random_inputs(shape, 40)
        expected, _ = prefill(kernels, shape, weights, inputs)
        sequences.append(SpeculatingSequence(inputs, expected, slot, snapshot_slot))
    states = kernels.allocate_states(shape, num_slots=3, num_snapshots=2, max_draft_tokens=MAX_DRAFT_TOKENS)
    for state in states:
        state.fill_(torch.nan)

    # A third, empty sequence names slot 0, as padding does.
    empty_slot = StateSlot(0, 0, 0, 0, 0, 0)
    no_inputs = random_inputs(shape, 0)
    for step in range(4):
        passes = [sequence.next_pass(shape, random) for sequence in sequences]
        state_slots, inputs, expected_outputs = zip(*passes, strict=True)
        outputs = run_pass(
            kernels, weights, states, [*state_slots, empty_slot], [*inputs, no_inputs], padding=step % 2
        )
        for output, expected in zip(outputs[:2], expected_outputs, strict=True):
            assert torch.equal(output[: len(expected)], expected)
    assert all(state[0].isnan().all() for state in states)

    for sequence in sequences:
        rest = sequence.inputs[sequence.snapshot_length :]
        from_snapshot = StateSlot(source=sequence.snapshot_slot, slot=0, replayed=0, certain=len(rest))
        (output,) = run_pass(kernels, weights, states, [from_snapshot], [rest])
        assert torch.equal(output, sequence.expected[sequence.snapshot_length :])


def test_the_cpu_refuses_draft_tokens_that_would_overrun_the_replay_log():
    shape = DeltaShape(1, 1, 4, 4, 4)
    states = CPU_KERNELS.allocate_states(shape, 1, 0, MAX_DRAFT_TOKENS)
    one_certain = StateSlot(source=-1, slot=0, replayed=0, certain=1)
    inputs = random_inputs(shape, 1 + MAX_DRAFT_TOKENS + 1)
    with pytest.raises(ValueError, match="do not fit its replay log"):
        run_pass(CPU_KERNELS, random_weights(shape), states, [one_certain], [inputs])
