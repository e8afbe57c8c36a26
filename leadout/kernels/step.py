"""The kernels that carry a sequence from one pass to the next, so that the host need not wait for a result.

The host plans a step before it knows how many draft tokens the last one accepted. It therefore describes
each sequence's run relative to the sequence's length, and these kernels resolve that on the device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from leadout.kernels.interface import SamplingMetadata

# The columns of `runs`, which has one row for each sequence in a pass. For a sequence of n tokens that is
# followed by d draft tokens, the pass takes the tokens from `start` up to `end`:
#     start = min(MAX_START, n + START_OFFSET)
#     end   = min(MAX_END, n + min(END_OFFSET, d))
# The run is empty if end <= start. A row of zeros is padding, which no kernel acts on.
ROW = 0  # the sequence's row of `SequenceState`
MAX_START = 1
START_OFFSET = 2
MAX_END = 3
END_OFFSET = 4
POSITION_OFFSET = 5  # subtracted from a token's index to give its position in this model's cache
NUM_SAMPLES = 6  # rows of logits set aside for the run. Its last tokens fill them, and the rest are padding.
NUM_RUN_COLUMNS = 7

# The columns of `state_runs`, which adds to `runs` what recurrent layers need. Lengths are cache positions.
SOURCE = 0  # as in `StateSlot`
SLOT = 1
MAX_STORED = 2  # the state has taken in this many tokens, or all n if that is fewer
SNAPSHOT = 3  # the slot for a snapshot, or -1
SNAPSHOT_LENGTH = 4  # the snapshot is taken only if this pass advances the state past this many tokens
NUM_STATE_COLUMNS = 5

# The columns of `PenaltyState.lengths`.
PROMPT_LENGTH = 0
MIN_LENGTH = 1  # of the prompt and the reply together, below which the end tokens are banned
NUM_BIASES = 2
NUM_END_TOKENS = 3  # at the start of `banned_tokens`
NUM_BANNED_TOKENS = 4  # the end tokens included
NUM_LENGTH_COLUMNS = 5

# The columns of `PenaltyState.factors`.
REPETITION = 0
FREQUENCY = 1
PRESENCE = 2
NUM_FACTOR_COLUMNS = 3

BAN = -1e24  # added to a logit. It is finite, so that a grammar can overrule min_tokens.

LONGEST_MATCH = 32  # a longer match with the context is reported as this long, unless a longer one is sought


class SequenceState(NamedTuple):
    """What the device knows of the running sequences. Every field has one row for each."""

    token_ids: Tensor  # [rows, width] int32: the prompt, the reply, and then any draft tokens
    num_tokens: Tensor  # prompt and reply
    num_draft_tokens: Tensor  # that follow those in `token_ids`
    num_verified: Tensor  # draft tokens in the target's last pass, accepted or not
    match_starts: Tensor  # where the text went on, the last time that it ended as it does now
    match_lengths: Tensor  # of that match, or 0 if there is none
    draft_token_ids: Tensor  # [rows, most draft tokens] the drafter's last proposal, kept for grading
    draft_confidences: Tensor  # [rows, most draft tokens] float32
    temperatures: Tensor  # as in `SamplingMetadata`, like the next three
    top_ks: Tensor
    top_ps: Tensor
    seeds: Tensor


class PenaltyState(NamedTuple):
    """The options of the logits processors, for each row of `SequenceState`."""

    lengths: Tensor  # [rows, NUM_LENGTH_COLUMNS]
    factors: Tensor  # [rows, NUM_FACTOR_COLUMNS] float32
    bias_tokens: Tensor  # [rows, most biases] int32, with no token twice
    biases: Tensor  # [rows, most biases] float32
    # [rows, most banned tokens] int32: each end token, and then the tokens of each bad word.
    banned_tokens: Tensor
    word_lengths: (
        Tensor  # likewise: a word's length beside its last token, 0 elsewhere, and 1 for an end token
    )


class InputFormat(NamedTuple):
    """How one model reads a sequence's tokens."""

    vocab_size: int  # a token beyond it is read as token 0
    mask_token: int = -1  # if set, every token from index n on is this one, and END_OFFSET is not capped by d
    sample_offset: int = 1  # the logits of token i predict token i + sample_offset
    hidden_state_offset: int = 0  # token i goes with the hidden state of token i + hidden_state_offset
    ring_size: int = 1  # of each sequence's ring in the buffer of hidden states


class PassInputs(NamedTuple):
    """The flat inputs of one pass. They may be longer than the runs need, and the rest is padding.

    Padding tokens are as in `Batch`, and their hidden state is the one after the last ring. A padding sample
    is greedy, with position 0, and takes the logits of the first token.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    hidden_state_indices: Tensor  # [tokens] each token's row in the buffer of hidden states
    starts: Tensor  # [sequences + 1]
    logits_indices: Tensor  # [samples] the token whose logits each sample is taken from
    sampling: SamplingMetadata  # [samples]; its positions are indices in `SequenceState.token_ids`


class RowTable(NamedTuple):
    """Contiguous tensors whose rows one launch can copy, such as the pages of every layer."""

    tensors: Sequence[Tensor]
    layout: Tensor  # [tensors, 2] int64 on their device: each one's address, and the 32-bit words in a row

    @classmethod
    def of(cls, tensors: Sequence[Tensor], upload: Callable[[np.ndarray], Tensor]) -> "RowTable":
        assert all(tensor.is_contiguous() and tensor[:1].nbytes % 4 == 0 for tensor in tensors)
        layout = [(tensor.data_ptr(), tensor[:1].nbytes // 4) for tensor in tensors]
        return cls(tensors, upload(np.array(layout, np.int64)))


class StepKernels(Protocol):
    """None of these waits for the device. They write in place, and touch only the rows that `runs` names."""

    def prepare_inputs(
        self, state: SequenceState, runs: Tensor, input_format: InputFormat, inputs: PassInputs
    ) -> None:
        """Fill `inputs` with each run's tokens and samples, and then with padding."""

    def prepare_pages(
        self, runs: Tensor, inputs: PassInputs, all_tables: Tensor, slots: Tensor, page_tables: Tensor
    ) -> None:
        """Fill a `Batch`'s `slots` and `page_tables` from `all_tables`, [rows, pages] int32."""

    def prepare_states(
        self, state: SequenceState, runs: Tensor, state_runs: Tensor, inputs: PassInputs, state_slots: Tensor
    ) -> None:
        """Fill `state_slots`, [sequences, 6], with a `StateSlot` for each run."""

    def append_drafts(
        self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor, confidences: Tensor
    ) -> None:
        """Record a drafter's samples as draft tokens. Samples for positions before n are ignored."""

    def accept(self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor) -> None:
        """Append the target's samples to each sequence, up to the first that differs from its draft token.

        Samples for positions before n, which only score a prompt, are ignored, as is a run with no samples.
        """

    def match_context(self, state: SequenceState, runs: Tensor, min_length: int, max_length: int) -> None:
        """Find where each sequence that has samples last ended as it does now, for n-gram drafting.

        The longest match wins, counting up to `max_length` tokens, and then the latest.
        """

    def copy_rows(self, table: RowTable, copies: Tensor) -> None:
        """Copy rows within each tensor of a table.

        `copies` is [copies, 2]: a source, and a destination that no other copy reads or writes.
        """

    def apply_penalties(
        self, state: SequenceState, penalties: PenaltyState, rows: Tensor, positions: Tensor, logits: Tensor
    ) -> None:
        """Apply biases, then penalties, then bans to contiguous float32 `logits`, [samples, vocabulary].

        `rows` has each sample's row of both states, or -1 to leave it alone. A sample sees the tokens and
        draft tokens before its position, as far as there are any. Tokens beyond the vocabulary are ignored.
        """
