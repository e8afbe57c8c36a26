"""The interface that every kernel back end implements, and the types that cross it.

All kernels are batch-invariant: the bits of a row's result depend neither on the other rows in the batch
nor on whether the row came by prefill, decoding or verification. That is why speculation cannot change
a reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.integer import IntegerWeight

if TYPE_CHECKING:
    from leadout.kernels.step import StepKernels

Activation = Literal["silu", "gelu_tanh", "sigmoid", "tanh"]
# The activation of a gated MLP. "clamped" is the clamped SwiGLU of gpt-oss: see CLAMP_LIMIT.
Gating = Literal["silu", "gelu_tanh", "clamped"]


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], or one for each expert, packed in its back end's layout."""

    data: Tensor
    outputs: int
    scales: Tensor | None = None  # of an FP8 or MXFP4 weight


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix(Matrix):
    """A weight of integer codes, whose `data` is bytes in a layout that is private to its back end."""

    inputs: int


class QuantizedActivations(NamedTuple):
    """Activations that the kernel which computed them has quantized for the matmuls that will read them."""

    data: Tensor  # FP8 [tokens, inputs]
    scales: Tensor  # [blocks of SCALE_BLOCK inputs, tokens]
    unquantized: Tensor | None  # [tokens, inputs] if one of those matmuls has a weight that is not FP8

    def float(self) -> Tensor:
        """Return the float32 values that the FP8 ones stand for, [tokens, inputs]."""
        inputs = self.data.shape[1]
        return self.data.float() * self.scales.T.repeat_interleave(SCALE_BLOCK, dim=1)[:, :inputs]


MatmulInput = Tensor | QuantizedActivations


class KVPages(NamedTuple):
    """One layer's paged KV cache, in the layout of the back end that allocated it."""

    keys: Tensor
    values: Tensor


class AttentionParams(NamedTuple):
    """Which keys a query attends to, and how its scores are scaled."""

    scale: float
    window: int = 0  # sliding window: if set, only keys fewer than this many positions away
    causal: bool = True  # if False, a query also sees the later tokens of its sequence in this batch
    softcap: float = 0.0  # if set, a scaled score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads] attention sinks: one more logit in each softmax, with no value


class Routes(NamedTuple):
    """The MoE router's choice of experts. A route is one (token, expert) pair."""

    experts: Tensor  # [tokens, top_k] expert ids, likeliest first, and the lower id on a tie
    weights: Tensor  # [tokens, top_k]
    grouping: tuple[Tensor, ...] = ()  # the routes sorted by expert, in a form private to the back end


class DeltaShape(NamedTuple):
    """The sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int  # a multiple of key_heads; neighbouring value heads share a key head
    key_size: int
    value_size: int
    conv_kernel_size: int

    @property
    def channels(self) -> int:
        """The width of the convolution: all the queries, then all the keys, then all the values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def state_sizes(
        self, num_slots: int, num_snapshots: int, max_draft_tokens: int
    ) -> tuple[tuple[int, ...], ...]:
        """Return the shape of each field of `DeltaStates`."""
        num_states = num_slots + num_snapshots
        return (
            (num_states, self.value_heads, self.key_size, self.value_size),
            (num_states, self.conv_kernel_size - 1, self.channels),
            (num_slots, max_draft_tokens, self.channels + 2 * self.value_heads),
        )


class DeltaWeights(NamedTuple):
    """The parameters that the Gated DeltaNet kernel applies itself."""

    convolution: Tensor  # [channels, conv kernel size] the oldest token's weight first
    decay_rates: Tensor  # [value heads] exp(A_log)
    decay_biases: Tensor  # [value heads] dt_bias


class DeltaStates(NamedTuple):
    """One Gated DeltaNet layer's states, in float32.

    The first slots belong to running sequences, and have a replay log. The rest hold snapshots for the
    prefix cache.
    """

    recurrent: Tensor  # [slots + snapshots, value heads, key size, value size]
    conv: Tensor  # [slots + snapshots, conv kernel size - 1, channels] the convolution's last inputs
    replay_log: Tensor  # [slots, max draft tokens, channels + 2 * value heads] inputs not yet in the state

    @classmethod
    def zeros(
        cls,
        shape: DeltaShape,
        num_slots: int,
        num_snapshots: int,
        max_draft_tokens: int,
        device: torch.device,
    ) -> Self:
        sizes = shape.state_sizes(num_slots, num_snapshots, max_draft_tokens)
        return cls(*(torch.zeros(size, device=device) for size in sizes))


class StateSlot(NamedTuple):
    """Where a sequence's recurrent state is read and written. It is a recurrent layer's page table row.

    A recurrent state cannot be truncated, so it is stored only as far as the tokens are certain. The inputs
    of the draft tokens after that go to a replay log, and the next pass replays those that were accepted.
    The rows that a pass scans are therefore the `replayed` ones from the log, then the new tokens.

    Within a pass, no two sequences write the same slot, and none writes a slot that is another's `source`.
    """

    source: int  # the slot to start from, or -1 to start from zeros
    slot: int  # the sequence's own slot, which has its replay log
    replayed: int  # how many rows of the log were accepted
    certain: int  # the state after this many rows is stored in `slot`, and the later rows become the log
    snapshot: int = -1  # another slot to store a state in, or -1
    snapshot_after: int = 0  # the snapshot is the state after this many rows, from 1 to `certain`


class Batch(NamedTuple):
    """A flat, ragged batch, in which each sequence adds consecutive tokens to those that it has cached.

    It may be padded to a shape that a CUDA graph has captured. Padding tokens lie from starts[-1] on,
    with id 0, position 0 and slot -1, and their rows of any result are finite. Padding sequences are
    empty, and page tables are filled out with 0.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens] the slot mapping: page * PAGE_SIZE + offset, where a token's key and value go
    starts: Tensor  # [sequences + 1] each sequence's first token in the batch (query_start_loc)
    page_tables: Tensor  # [sequences, max pages]; a page outside every query's window is never read


class SamplingMetadata(NamedTuple):
    """How to sample a token from each row of logits. Every field is [rows]."""

    temperatures: Tensor  # float32; 0 is greedy
    top_ks: Tensor  # 0 keeps all
    top_ps: Tensor  # float32; 1 keeps all
    seeds: Tensor
    positions: Tensor  # of the token being sampled; with the seed, it keys the noise


class DenseLayer(NamedTuple):
    """The weights of a Llama-style decoder layer: a norm and attention, then a norm and a gated MLP."""

    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor | None
    head_norms: Tensor | None  # QK norm, as the weight of `Kernels.norm`
    attention_params: AttentionParams
    out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    gating: Gating
    down: Matrix
    eps: float


# Runs a range of decoder layers. Its arguments are the layer indices, the hidden states, the residual (which
# is updated in place), RoPE's cosines and sines, and every layer's batch and KV cache. It returns the hidden
# states that the next layer adds to the residual.
FusedLayers = Callable[[range, Tensor, Tensor, Tensor, Sequence[tuple[Batch, KVPages]]], Tensor]


class Kernels(Protocol):
    """The operations that models are built from.

    Activations are float32, with a row for each token. Integers are int64. A back end may return a narrower
    type where its own matmuls would round anyway: for the queries, and from `add_norm`, `gated` and
    `attend`. Its matmuls accept that type as well as float32.
    """

    device: torch.device
    capturable: bool  # by a CUDA graph: no call waits for the device, and launches depend only on shapes
    step: "StepKernels"

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        """Copy a weight, [outputs, inputs], from the CPU into this back end's layout, keeping its dtype.

        It is bfloat16, float16, float32, or float8_e4m3fn with float32 `scales` to multiply it by:
        [outputs, 1], or [outputs, ceil(inputs / SCALE_BLOCK)].
        """

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        """Copy an MoE layer's weights, [experts, outputs, inputs], into this back end's layout.

        They have any format that `pack` takes, or MXFP4, which stays packed: uint8 [experts, outputs,
        inputs / 2], low nibble first, with uint8 `scales` [experts, outputs, inputs / MXFP4_BLOCK] that
        stand for 2 ** (scale - 127).
        """

    def pack_integer(self, parts: Sequence[IntegerWeight]) -> Matrix:
        """Read integer weights, dense or of experts, into one matrix with their outputs side by side.

        They keep their codes and scales. The CPU quantizes activations to int8 to multiply by them.
        """

    def allocate_pages(self, num_pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        """Allocate one layer's KV cache: float32, or float16 or float8_e4m3fn, which saturate."""

    def allocate_states(
        self, shape: DeltaShape, num_slots: int, num_snapshots: int, max_draft_tokens: int
    ) -> DeltaStates:
        """Allocate one Gated DeltaNet layer's states, filled with zeros."""

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        """Look up rows of an embedding table: [tokens] -> [tokens, hidden size]."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """Compute x @ weight.T: [tokens, inputs] -> [tokens, outputs]."""

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the RMS norm of the sum, [tokens, hidden size]."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Return the RMS norm of each head of `x`, [tokens, heads, size], which may be a strided view.

        `weight` is [normed heads, size], for the first heads. Any further heads are only copied.
        """

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Apply an activation function to `x`, [tokens, width], which may be a strided view.

        torch's own activations are not batch-invariant.
        """

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        """Compute activation(gate) * up: [tokens, 2 * width] -> [tokens, width]."""

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        """Choose each token's `top_k` experts from the router's logits, [tokens, experts].

        The weights are their softmax probabilities, scaled to add up to 1 if `renormalize`.
        """

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        """Multiply each route's input by its expert's weight, giving [tokens * top_k, outputs].

        `x` is [tokens, inputs], or [tokens * top_k, inputs] with a row for each route.
        """

    def combine(self, expert_outputs: Tensor, routes: Routes) -> Tensor:
        """Add up each token's weighted routes, in order: [tokens * top_k, outputs] -> [tokens, outputs]."""

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        """Run Gated DeltaNet's convolution and recurrence, giving [tokens, value heads, value size].

        `x` is [tokens, channels + 2 * value heads], and may be a strided view. After the channels come each
        value head's input to beta, then each one's input to the decay. Each row of the batch's page tables
        is a `StateSlot`. An empty sequence touches no state.
        """

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        """Apply RoPE, write keys and values to the KV cache, and return the queries.

        `qkv` is [tokens, query heads + 2 * KV heads, head size], perhaps with no query heads. With no
        `pages`, all are query heads. `cos_sin` is [tokens, rotary dim]: cosines, then sines. RoPE is
        NeoX-style: element i pairs with i + rotary dim / 2. Elements from rotary dim on, which may be all
        of them, are left as they are.
        """

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams) -> Tensor:
        """Run paged attention: [tokens, heads, head size] -> [tokens, heads * head size]."""

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        """Sample a token from each row of `logits`, [rows, vocab size], with the Gumbel-max trick.

        The token is argmax(logits / T + noise) among those that top-k and then top-p keep, ties included.
        Returns the token ids and their confidences, both [rows]. A confidence is the token's probability
        under softmax(logits / T + noise), where greedy rows have T = 1 and no noise. It tells how sure a
        drafter is of a draft token.
        """


@runtime_checkable
class Float8Kernels(Protocol):
    """A back end that can quantize a weight to FP8 on its device."""

    has_float8: bool  # whether the device has FP8 tensor cores

    def quantize_float8(self, weight: Matrix) -> Matrix:
        """Return an FP8 copy of a packed, unquantized weight, with a scale for each square block."""


@runtime_checkable
class FusingKernels(Protocol):
    """A back end that can run a whole decoder layer in one call, since no CUDA graph hides its overhead."""

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers:
        """Return a function that runs these layers, and gives the same bits as the separate kernels."""
