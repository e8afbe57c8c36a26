"""What every back end provides.

All kernels are batch-invariant: the bits of a row's result depend neither on the rows beside it
nor on whether it came by prefill, decode or verification. "Same text" rests on that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from leadout.kernels.constants import INTEGER_BLOCK

Activation = Literal["silu", "gelu_tanh", "sigmoid", "tanh"]
# What `gated` does to its gate. "clamped" is gpt-oss's: see CLAMP_LIMIT.
Gating = Literal["silu", "gelu_tanh", "clamped"]


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], or one for each expert, in the layout of its back end."""

    data: Tensor
    outputs: int
    scales: Tensor | None = None  # of a float8 or MXFP4 weight


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix(Matrix):
    """One that was rounded to integers. Its products round their tokens too, to 8 bits."""

    bits: int
    inputs: int


class KVPages(NamedTuple):
    """One layer's keys and values, in the layout of the back end that allocated them."""

    keys: Tensor
    values: Tensor


class AttentionParams(NamedTuple):
    """Which keys a query sees, and how it weighs them."""

    scale: float
    window: int = 0  # if set, only keys fewer positions away than this
    causal: bool = True  # otherwise also the later keys of its own run
    softcap: float = 0.0  # if set, a scaled score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads] one more logit in each softmax, which has no value


class Routes(NamedTuple):
    """The experts that each token goes to."""

    experts: Tensor  # [tokens, chosen] likeliest first, and the lower id on a tie
    weights: Tensor  # [tokens, chosen]
    grouping: tuple[Tensor, ...] = ()  # whatever the back end has worked out for its `linear_experts`


class DeltaShape(NamedTuple):
    """A Gated DeltaNet layer. Its channels are all the queries, then the keys, then the values."""

    key_heads: int
    value_heads: int  # a multiple of key_heads; neighbours share a key head
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def state_sizes(self, seats: int, snapshots: int, guesses: int) -> tuple[tuple[int, ...], ...]:
        """The shape of each field of `DeltaStates`."""
        return (
            (seats + snapshots, self.value_heads, self.key_size, self.value_size),
            (seats + snapshots, self.taps - 1, self.channels),
            (seats, guesses, self.channels + 2 * self.value_heads),
        )


class DeltaWeights(NamedTuple):
    convolution: Tensor  # [channels, taps] oldest first
    decay_rates: Tensor  # [value heads] exp(A_log)
    decay_biases: Tensor  # [value heads] dt_bias


class DeltaStates(NamedTuple):
    """One layer's recurrent states, in float32. The first slots are seats, and the rest are snapshots."""

    matrices: Tensor  # [slots, value heads, key size, value size]
    recent: Tensor  # [slots, taps - 1, channels] the convolution's last inputs
    logs: Tensor  # [seats, most guesses, channels + 2 * value heads] inputs that the state has yet to take in

    @classmethod
    def zeros(cls, shape: DeltaShape, seats: int, snapshots: int, guesses: int, device: torch.device) -> Self:
        return cls(
            *(torch.zeros(size, device=device) for size in shape.state_sizes(seats, snapshots, guesses))
        )


class StateSlot(NamedTuple):
    """What stands in a recurrent layer's page table for each sequence.

    A state cannot be truncated, so it is stored only as far as the tokens are certain. The inputs of the
    rest are logged, and the next pass replays those that proved right. A sequence's rows are therefore
    the `replayed` ones from its log, and then its run. Within a pass, no two sequences write the same slot,
    and none writes a slot that is another's `source`.
    """

    source: int  # the slot to start from, or -1 for zeros
    slot: int  # its own, which has its log
    replayed: int
    certain: int  # the state after so many rows goes to `slot`, and the later rows become the log
    snapshot: int = -1  # another slot, or -1
    snapshot_after: int = 0  # which takes the state after so many rows, from 1 to `certain`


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
    page_tables: Tensor  # [sequences, most pages]; a page that no query's window reaches is never read


class SamplingMetadata(NamedTuple):
    """How to draw a token from each row of logits. Every field has one entry a row."""

    temperatures: Tensor  # float32; 0 is greedy
    top_ks: Tensor  # 0 keeps all
    top_ps: Tensor  # float32; 1 keeps all
    seeds: Tensor
    positions: Tensor  # of the token being drawn


class DenseLayer(NamedTuple):
    """The commonest layer: a norm and attention, then a norm and a gated MLP."""

    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor | None
    head_norms: Tensor | None  # as for `norm`
    sight: AttentionParams
    out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    gating: Gating
    down: Matrix
    eps: float


# Runs a range of the layers. It takes `x`, the residual stream that is added to in place, the rotation, and
# every layer's batch and pages. It returns the next `x`.
FusedLayers = Callable[[range, Tensor, Tensor, Tensor, Sequence[tuple[Batch, KVPages]]], Tensor]


class Kernels(Protocol):
    """Activations are float32, with a row for each token. Integers are int64.

    A back end may narrow what its own products will round anyway: the queries, and the results of
    `add_norm`, `gated` and `attend`. Its products take those as well as float32.
    """

    device: torch.device
    capturable: bool  # no call waits for the device, and launches depend only on shapes

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Copy a weight from the CPU into this back end's layout, losing nothing and growing no wider.

        It is bfloat16, float16, float32, or float8_e4m3fn with float32 `scales` to multiply it by:
        [outputs, 1], or [outputs, ceil(inputs / SCALE_BLOCK)].
        """

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        """As `pack`, with a first dimension for the experts.

        They may also be MXFP4, which stays packed: uint8 [experts, outputs, inputs / 2], low nibble first,
        with uint8 `scales` [experts, outputs, inputs / MXFP4_BLOCK] that stand for 2 ** (scale - 127).
        """

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        """Room for one layer's cache, in float32, or in float16 or float8_e4m3fn, which saturate."""

    def allocate_states(self, shape: DeltaShape, seats: int, snapshots: int, guesses: int) -> DeltaStates: ...

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """The given rows of `table`."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """x @ weight.T"""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the RMS norm of the sum."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of each head of `x`, [tokens, heads, size], which may be a slice of wider rows.

        `weight` has a row for each of the first heads. Any further heads are only copied.
        """

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """`x` is [tokens, width], and may be a slice of wider rows. torch's own depend on the batch."""

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        """activation(first half) * second half"""

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> Routes:
        """The largest shares of softmax(logits), scaled to add up to 1 if `renormalise`."""

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        """[tokens * chosen, outputs]: a product for each route. `x` has a row for each token, or route."""

    def combine(self, products: Tensor, routes: Routes) -> Tensor:
        """[tokens, outputs]: the weighted sum of each token's routes, in their order."""

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        """Gated DeltaNet, from its convolution to its outputs, [tokens, value heads, value size].

        `x` may be a slice of wider rows. Its columns are the channels, then each value head's input to
        beta, then each one's input to the decay. The page tables hold a `Seat` for each sequence, and an
        empty sequence touches no state.
        """

    def rope_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        """Apply RoPE, write keys and values to their slots, and return the queries.

        `qkv` is [tokens, query heads + 2 * KV heads, head size], perhaps with no query heads. With no
        `pages`, all are query heads. `rotation` is [tokens, rotated]: cosines, then sines. Element i pairs
        with i + rotated / 2, and those from `rotated` on, which may be all, are left as they are.
        """

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: AttentionParams) -> Tensor:
        """Attention over the cached keys and values, as [tokens, heads * head size]."""

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> tuple[Tensor, Tensor]:
        """argmax(logits / T + noise) among the tokens that top-k and then top-p keep, ties included.

        Also returns each choice's share of softmax(logits / T + noise), where greedy rows have T = 1
        and no noise: how sure a drafter is of its guess.
        """


@runtime_checkable
class QuantizingKernels(Protocol):
    """What a back end adds if it can serve `quantization`."""

    def pack_quantized(self, weights: Tensor, bits: int) -> Matrix:
        """[experts, outputs, inputs], in 8 or 4 bits each. A plain weight is a single expert."""


@runtime_checkable
class FusingKernels(Protocol):
    """What a back end adds if its calls are dear, and it has no graphs to hide that."""

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers:
        """The result has the same bits as that of the separate calls."""


def quantized_bytes(inputs: int, bits: int) -> int:
    """Of one output's weights. Each block has a step, and with 4 bits a lowest value too."""
    return math.ceil(inputs / INTEGER_BLOCK) * (INTEGER_BLOCK * bits // 8 + (2 if bits == 8 else 4))
