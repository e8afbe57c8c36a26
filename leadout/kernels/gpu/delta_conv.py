"""The part of Gated DeltaNet that is parallel in the tokens: the convolution, the L2 norms and the gates.

A sequence's rows are the replayed ones from its log, then its new tokens. Each program takes a chunk of one
sequence's rows, and some of their columns. Only a sequence's first chunk reads its conv state and its replay
log, so that program can also rewrite them.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import DELTA_EPS
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Batch, DeltaStates, DeltaWeights

_CHUNK_TOKENS = 32
_BLOCK_ROWS = 8
_MIN_BLOCK_COLUMNS = 128
_BLOCK_SEQUENCES = tl.constexpr(128)
_DELTA_EPS = tl.constexpr(DELTA_EPS)


def prepare_rows(
    gpu: Gpu, qkv: Tensor, ba: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates
) -> Tensor:
    """Return what the recurrence needs of each row, and store the new conv states and replay logs.

    A row of the result is the scaled unit queries, the unit keys, the values, each head's beta, and each
    head's decay. Sequence s has its rows from starts[s] + s * (the capacity of a replay log) on.
    """
    num_tokens, channels = qkv.shape
    _, value_heads, key_size, value_size = states.recurrent.shape
    conv_kernel_size = weights.convolution.shape[1]
    _, log_capacity, width = states.replay_log.shape
    num_sequences = len(batch.page_tables)
    value_channels = value_heads * value_size
    chunk_tokens = max(_CHUNK_TOKENS, conv_kernel_size)  # so that no later chunk reaches back into the log

    # A block of columns is one query head or key head, or some values, or some of the gates.
    block_columns = max(triton.next_power_of_2(key_size), _MIN_BLOCK_COLUMNS)
    query_key_blocks = (channels - value_channels) // key_size
    value_blocks = triton.cdiv(value_channels, block_columns)
    gate_blocks = triton.cdiv(2 * value_heads, block_columns)

    prepared = gpu.empty(num_tokens + num_sequences * log_capacity, width)
    max_chunks = num_sequences + num_tokens // chunk_tokens
    gpu.launch(_causal_conv_kernel, max_chunks, query_key_blocks + value_blocks + gate_blocks)(
        qkv,
        qkv.stride(0),
        ba,
        ba.stride(0),
        weights.convolution.contiguous(),
        weights.decay_rates,
        weights.decay_biases,
        states.conv,
        states.replay_log,
        prepared,
        batch.starts,
        batch.page_tables,
        batch.page_tables.stride(0),
        num_sequences,
        LOG_CAPACITY=log_capacity,
        CHANNELS=channels,
        HEADS=value_heads,
        KEY_SIZE=key_size,
        KERNEL_SIZE=conv_kernel_size,
        QUERY_SCALE=key_size**-0.5,
        QUERY_KEY_BLOCKS=query_key_blocks,
        VALUE_BLOCKS=value_blocks,
        CHUNK_TOKENS=chunk_tokens,
        BLOCK_CONV=triton.next_power_of_2(conv_kernel_size),
        BLOCK_LOG=triton.next_power_of_2(max(log_capacity, 1)),
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=block_columns,
    )
    return prepared


@triton.jit(do_not_specialize=["starts", "state_slots", "state_slot_stride", "num_sequences"])
def _causal_conv_kernel(
    qkv: tensor,
    qkv_stride: tensor,
    ba: tensor,
    ba_stride: tensor,
    conv_weight: tensor,
    decay_rates: tensor,
    decay_biases: tensor,
    conv_states: tensor,
    replay_logs: tensor,
    prepared: tensor,
    starts: tensor,
    state_slots: tensor,
    state_slot_stride: tensor,
    num_sequences: tensor,
    LOG_CAPACITY: constexpr,
    CHANNELS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    KERNEL_SIZE: constexpr,
    QUERY_SCALE: constexpr,
    QUERY_KEY_BLOCKS: constexpr,
    VALUE_BLOCKS: constexpr,
    CHUNK_TOKENS: constexpr,
    BLOCK_CONV: constexpr,
    BLOCK_LOG: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Grid: (at least the chunks of all the sequences, blocks of columns)."""
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    sequence = _sequence_of_chunk(tl.program_id(0), starts, num_sequences, CHUNK_TOKENS)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    first_token = (tl.program_id(0) - sequence - start // CHUNK_TOKENS) * CHUNK_TOKENS
    if first_token >= end - start:
        return
    state_slot = state_slots + sequence * state_slot_stride
    source, slot, replayed, certain, snapshot, snapshot_after = load_state_slot(state_slot)
    num_rows = replayed + end - start

    block = tl.program_id(1)
    is_gate = block >= QUERY_KEY_BLOCKS + VALUE_BLOCKS
    if block < QUERY_KEY_BLOCKS:
        first_column = block * KEY_SIZE
        end_column = first_column + KEY_SIZE
    else:
        first_value = QUERY_KEY_BLOCKS * KEY_SIZE + (block - QUERY_KEY_BLOCKS) * BLOCK_COLUMNS
        first_gate = CHANNELS + (block - QUERY_KEY_BLOCKS - VALUE_BLOCKS) * BLOCK_COLUMNS
        first_column = tl.where(is_gate, first_gate, first_value)
        end_column = tl.where(is_gate, WIDTH, CHANNELS)
    column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    column_mask = column < end_column
    is_channel = column < tl.minimum(end_column, CHANNELS)

    new_tokens = tl.where(is_gate, ba + start * ba_stride - CHANNELS, qkv + start * qkv_stride)
    token_stride = tl.where(is_gate, ba_stride, qkv_stride)
    replay_log = replay_logs + slot * LOG_CAPACITY * WIDTH
    conv_state_end = conv_states + (source + 1) * (KERNEL_SIZE - 1) * CHANNELS
    # With no source, the conv state is zeros.
    conv_end_column = tl.where(source < 0, 0, tl.minimum(end_column, CHANNELS))
    inputs = (conv_state_end, conv_end_column, replay_log, replayed, new_tokens, token_stride, num_rows)

    first_chunk_row = tl.where(first_token == 0, 0, replayed + first_token)
    end_chunk_row = tl.minimum(replayed + first_token + CHUNK_TOKENS, num_rows)
    for first_row in range(first_chunk_row, end_chunk_row, BLOCK_ROWS):
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        if is_gate:
            values = _load_inputs(inputs, row, column, end_column, WIDTH, CHANNELS)
            result = _beta_and_decay(values, column - CHANNELS, decay_rates, decay_biases, HEADS)
        else:
            result = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
            for i in tl.static_range(KERNEL_SIZE):
                values = _load_inputs(
                    inputs, row + i - (KERNEL_SIZE - 1), column, end_column, WIDTH, CHANNELS
                )
                result += values * tl.load(conv_weight + column * KERNEL_SIZE + i, column_mask, 0.0)
            result *= tl.sigmoid(result)
            if block < QUERY_KEY_BLOCKS:
                scale = tl.where(2 * block < QUERY_KEY_BLOCKS, QUERY_SCALE, 1.0)
                result *= tl.rsqrt(tl.sum(result * result, 1)[:, None] + _DELTA_EPS) * scale
        offsets = (start + sequence * LOG_CAPACITY + row) * WIDTH + column
        tl.store(prepared + offsets, result, (row < end_chunk_row) & column_mask)

    if first_token == 0:
        log_row = tl.arange(0, BLOCK_LOG)[:, None]
        lag = tl.arange(0, BLOCK_CONV)[:, None] - (KERNEL_SIZE - 1)  # negative for the rows of a conv state
        new_log = _load_inputs(inputs, certain + log_row, column, end_column, WIDTH, CHANNELS)
        new_conv_state = _load_inputs(inputs, certain + lag, column, end_column, WIDTH, CHANNELS)
        snapshot_conv_state = _load_inputs(inputs, snapshot_after + lag, column, end_column, WIDTH, CHANNELS)
        tl.debug_barrier()  # one thread is about to overwrite what another has read

        tl.store(replay_log + log_row * WIDTH + column, new_log, (certain + log_row < num_rows) & column_mask)
        in_slot_0 = conv_states + (KERNEL_SIZE - 1 + lag) * CHANNELS + column
        conv_mask = is_channel & (lag < 0)
        tl.store(in_slot_0 + slot * (KERNEL_SIZE - 1) * CHANNELS, new_conv_state, conv_mask)
        if snapshot >= 0:
            tl.store(in_slot_0 + snapshot * (KERNEL_SIZE - 1) * CHANNELS, snapshot_conv_state, conv_mask)


@triton.jit
def _sequence_of_chunk(
    chunk: tensor, starts: tensor, num_sequences: tensor, CHUNK_TOKENS: constexpr
) -> tensor:
    """Return the sequence that a chunk belongs to.

    Those of sequence s are numbered from s + starts[s] // CHUNK_TOKENS, which leaves room for them all.
    """
    num_begun = 0
    for first_sequence in range(0, num_sequences, _BLOCK_SEQUENCES):
        sequence = first_sequence + tl.arange(0, _BLOCK_SEQUENCES)
        exists = sequence < num_sequences
        first_chunk = sequence + tl.load(starts + sequence, exists, 0) // CHUNK_TOKENS
        num_begun += tl.sum((exists & (first_chunk <= chunk)).to(tl.int32))
    return num_begun - 1


@triton.jit
def load_state_slot(state_slot: tensor) -> tuple[tensor, ...]:
    """Load the fields of a `StateSlot`."""
    source = tl.load(state_slot)
    slot = tl.load(state_slot + 1)
    replayed = tl.load(state_slot + 2)
    certain = tl.load(state_slot + 3)
    snapshot = tl.load(state_slot + 4)
    snapshot_after = tl.load(state_slot + 5)
    return source, slot, replayed, certain, snapshot, snapshot_after


@triton.jit
def _load_inputs(
    inputs: tensor, row: tensor, column: tensor, end_column: tensor, WIDTH: constexpr, CHANNELS: constexpr
) -> tensor:
    """Load rows of a sequence's inputs: its conv state before row 0, then its log, then its new tokens."""
    conv_state_end, conv_end_column, replay_log, replayed, new_tokens, token_stride, num_rows = inputs
    pointers = tl.where(
        row < replayed, replay_log + row * WIDTH, new_tokens + (row - replayed) * token_stride
    )
    pointers = tl.where(row < 0, conv_state_end + row * CHANNELS, pointers)
    row_end_column = tl.where(row < 0, conv_end_column, tl.where(row < num_rows, end_column, 0))
    return tl.load(pointers + column, column < row_end_column, 0.0)


@triton.jit
def _beta_and_decay(
    values: tensor, gate: tensor, decay_rates: tensor, decay_biases: tensor, HEADS: constexpr
) -> tensor:
    """Compute the gates from their inputs. The first HEADS of them are betas, and the next are decays."""
    is_decay = (gate >= HEADS) & (gate < 2 * HEADS)
    biased = values + tl.load(decay_biases + gate - HEADS, is_decay, 0.0)
    softplus = tl.maximum(biased, 0.0) + tl.log(1 + tl.exp(-tl.abs(biased)))
    decay = tl.exp(-tl.load(decay_rates + gate - HEADS, is_decay, 0.0) * softplus)
    return tl.where(is_decay, decay, tl.sigmoid(values))
