"""Puts the options of a request's logits processors on the device, where `apply_penalties` reads them."""

import numpy as np
import torch
from torch import Tensor

from leadout.engine.request import LogitsOptions
from leadout.engine.worker.stream import Stream
from leadout.kernels.step import NUM_FACTOR_COLUMNS, NUM_LENGTH_COLUMNS, PenaltyState

# The most that a valid request can list. Banned tokens are its stop tokens, the model's, and its bad words'.
MAX_BIASES = 4096
MAX_BANNED_TOKENS = 3 * 4096
_MAX_REPETITION_PENALTY = 1e15  # beyond which a logit could overflow


def allocate_penalty_state(stream: Stream, num_rows: int) -> PenaltyState:
    return PenaltyState(
        lengths=stream.zeros(num_rows, NUM_LENGTH_COLUMNS),
        factors=stream.zeros(num_rows, NUM_FACTOR_COLUMNS, dtype=torch.float32),
        bias_tokens=stream.zeros(num_rows, MAX_BIASES, dtype=torch.int32),
        biases=stream.zeros(num_rows, MAX_BIASES, dtype=torch.float32),
        banned_tokens=stream.zeros(num_rows, MAX_BANNED_TOKENS, dtype=torch.int32),
        word_lengths=stream.zeros(num_rows, MAX_BANNED_TOKENS, dtype=torch.int32),
    )


def upload_penalty_state(stream: Stream, penalties: PenaltyState, row: int, options: LogitsOptions) -> None:
    """Queue the copies that write one request's options to its row."""
    end_tokens = sorted(options.end_tokens) if options.min_tokens else []
    banned_tokens = list(end_tokens)
    word_lengths = [1] * len(end_tokens)
    for word in options.bad_words:
        banned_tokens += word
        word_lengths += [*[0] * (len(word) - 1), len(word)]

    min_length = options.prompt_length + options.min_tokens
    lengths = [options.prompt_length, min_length, len(options.bias), len(end_tokens), len(banned_tokens)]
    repetition = min(max(options.repetition, 1 / _MAX_REPETITION_PENALTY), _MAX_REPETITION_PENALTY)
    copies: list[tuple[Tensor, np.ndarray]] = [
        (penalties.lengths, np.array(lengths, np.int64)),
        (penalties.factors, np.array([repetition, options.frequency, options.presence], np.float32)),
        (penalties.bias_tokens, np.array(list(options.bias), np.int32)),
        (penalties.biases, np.array(list(options.bias.values()), np.float32)),
        (penalties.banned_tokens, np.array(banned_tokens, np.int32)),
        (penalties.word_lengths, np.array(word_lengths, np.int32)),
    ]

    def write() -> None:
        for tensor, array in copies:
            if len(array):
                stream.upload_to(tensor[row, : len(array)], array)

    stream.submit(write)
