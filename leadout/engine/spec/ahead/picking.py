"""Picks the blocks of the outcomes that came true, on the device, before the host has seen those outcomes."""

from functools import partial

import numpy as np
import torch

from leadout.engine.spec.ahead.messages import Blocks
from leadout.engine.worker.input_batch import InputBatch

# An outcome's key holds its row, then its length, and then its last token, in one int64.
_FIELD = 1 << 24


def pick_on_device(batch: InputBatch, blocks: Blocks, rows: dict[int, int]) -> None:
    """Queue the work that gives sequences the draft tokens of their true outcomes, and others none.

    `rows` has the input batch's row for each request of the round that is to be picked for, by its index.
    """
    row_by_index = np.full(max(*rows, blocks.request_indices.max()) + 1, -1, np.int64)
    row_by_index[list(rows)] = list(rows.values())
    keys = (row_by_index[blocks.request_indices] * _FIELD + blocks.lengths) * _FIELD + blocks.last_tokens
    table = np.column_stack([keys, blocks.sizes, blocks.tokens])
    batch.stream.submit(partial(_pick, batch, table, np.array(list(rows.values()), np.int64)))


def _pick(batch: InputBatch, table_array: np.ndarray, row_array: np.ndarray) -> None:
    """`table_array` is [branches, 2 + block size]: an outcome's key, and then its block's size and tokens."""
    state = batch.state
    table = batch.stream.upload(table_array)
    rows = batch.stream.upload(row_array)
    block_size = table.shape[1] - 2

    lengths = state.num_tokens[rows]
    true_keys = (rows * _FIELD + lengths) * _FIELD + state.token_ids[rows, lengths - 1]
    is_found, branches = (true_keys[:, None] == table[:, 0]).max(dim=1)
    # A sequence whose outcome is missing gets some other block, and a count that leaves it unread.
    places = lengths[:, None] + torch.arange(block_size, device=rows.device)
    picked = table[branches]
    state.token_ids[rows[:, None], places] = picked[:, 2:].int()
    state.num_draft_tokens[rows] = is_found * picked[:, 1]
