"""What every back end provides.

All kernels are batch-invariant: the bits of a row's result depend neither on the rows beside it
nor on whether it came by prefill, decode or verification. "Same text" rests on that.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], in the layout of the back end that packed it."""

    data: Tensor
    outputs: int
    scales: Tensor | None = None  # of a float8 weight


class KVPages(NamedTuple):
    """One layer's keys and values, in the layout of the back end that allocated them."""

    keys: Tensor
    values: Tensor


class Batch(NamedTuple):
    """A ragged batch, flat: each sequence adds a run of consecutive tokens to those it has cached.

    It may be padded to a shape that a CUDA graph has captured. Padding tokens lie from starts[-1] on,
    with id 0, position 0 and slot -1, and their rows of any result are finite. Padding sequences are
    empty, and page tables are filled out with 0.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] page * page size + offset: where each token's key and value go
    starts: Tensor  # [sequences + 1] where each sequence's run begins
    page_tables: Tensor  # [sequences, most pages]


class Draws(NamedTuple):
    """How to draw a token from each row of logits. Every field has one entry a row."""

    temperatures: Tensor  # float32; 0 is greedy
    top_ks: Tensor  # 0 keeps all
    top_ps: Tensor  # float32; 1 keeps all
    seeds: Tensor
    positions: Tensor  # of the token being drawn


class Kernels(Protocol):
    """Activations are float32, with a row for each token. Integers are int64.

    A back end may narrow what its own products will round anyway: the queries, and the results of
    `add_norm`, `gated_silu` and `attend`. Its `linear` takes those as well as float32.
    """

    device: torch.device
    capturable: bool  # no call waits for the device, and launches depend only on shapes

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Copy a weight from the CPU into this back end's layout, losing nothing and growing no wider.

        It is bfloat16, float16, float32, or float8_e4m3fn with float32 `scales` to multiply it by:
        [outputs, 1], or [outputs, ceil(inputs / SCALE_BLOCK)].
        """

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        """Room for one layer's cache, in float32, or in float16 or float8_e4m3fn, which saturate."""

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """The given rows of `table`."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """x @ weight.T"""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the RMS norm of the sum."""

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """silu(first half) * second half"""

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages) -> Tensor:
        """Apply RoPE, write keys and values to their slots, and return the queries.

        `qkv` is [tokens, query heads + 2 * KV heads, head size], and `rotation` is
        [tokens, head size]: cosines, then sines. Element i pairs with i + head size / 2.
        """

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, scale: float) -> Tensor:
        """Causal attention over the cached keys and values, as [tokens, heads * head size]."""

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """argmax(logits / T + noise) among the tokens that top-k and then top-p keep, ties included.

        Also returns each choice's share of softmax(logits / T + noise), where greedy rows have T = 1
        and no noise: how sure a drafter is of its guess.
        """
