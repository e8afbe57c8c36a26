"""The kernels in plain torch: the definition that the faster back ends are tested against.

torch picks its algorithms by shape, so each row is computed alone to keep it batch-invariant.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

from leadout.kernels import constants
from leadout.kernels.composite import CompositeMatrix
from leadout.kernels.constants import PAGE_SIZE, SPLITMIX_GAMMA, SPLITMIX_MULTIPLIER_1, SPLITMIX_MULTIPLIER_2
from leadout.kernels.integer import IntegerWeight
from leadout.kernels.interface import (
    Activation,
    AttentionParams,
    Batch,
    DeltaShape,
    DeltaStates,
    DeltaWeights,
    Gating,
    KVPages,
    Matrix,
    Routes,
    SamplingMetadata,
    StateSlot,
)
from leadout.kernels.reference_step import ReferenceStepKernels
from leadout.kernels.step import StepKernels

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class ReferenceKernels:
    """Implements `Kernels` in plain torch, on any device. The KV cache is [slots, KV heads, head size]."""

    capturable = False
    step: StepKernels = ReferenceStepKernels()

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        if scales is not None:
            scales = scales.to(self.device, copy=True)
        return Matrix(weight.to(self.device, copy=True), len(weight), scales)

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        packed = self.pack(weights, scales)
        return Matrix(packed.data, weights.shape[1], packed.scales)

    def pack_integer(self, parts: Sequence[IntegerWeight]) -> Matrix:
        weight = torch.cat([part.dequantize() for part in parts], dim=-2)
        return Matrix(weight.to(self.device), weight.shape[-2])

    def allocate_pages(self, num_pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        num_slots = num_pages * PAGE_SIZE
        keys, values = torch.empty(2, num_slots, kv_heads, head_size, dtype=dtype, device=self.device)
        return KVPages(keys, values)

    def allocate_states(
        self, shape: DeltaShape, num_slots: int, num_snapshots: int, max_draft_tokens: int
    ) -> DeltaStates:
        return DeltaStates.zeros(shape, num_slots, num_snapshots, max_draft_tokens, self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return _dequantize(table, token_ids)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if isinstance(weight, CompositeMatrix):
            return weight.linear(x, self.linear)
        return _row_by_row(_dequantize(weight, slice(None)).mv, x)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return self.norm(residual[:, None], weight[None], eps)[:, 0]

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        def rms_norm(heads: Tensor) -> Tensor:
            return heads * (heads.square().mean(-1, keepdim=True) + eps).rsqrt() * weight

        normed_heads = len(weight)
        normed = _row_by_row(rms_norm, x[:, :normed_heads])
        return torch.cat([normed, x[:, normed_heads:]], dim=1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _row_by_row(_ACTIVATIONS[activation], x)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        if gating != "clamped":
            return self.activate(gate, gating) * up
        gate = gate.clamp(max=constants.CLAMP_LIMIT)
        up = up.clamp(-constants.CLAMP_LIMIT, constants.CLAMP_LIMIT)
        return (up + 1) * gate * self.activate(constants.CLAMP_SLOPE * gate, "sigmoid")

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        sorted_logits, experts = logits.sort(descending=True, stable=True)
        if renormalize:
            sorted_logits = sorted_logits[:, :top_k]
        probabilities = _row_by_row(lambda row: row.softmax(0), sorted_logits)
        return Routes(experts[:, :top_k].contiguous(), probabilities[:, :top_k].contiguous())

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        if isinstance(weights, CompositeMatrix):
            return weights.linear_experts(x, routes, self.linear_experts)
        experts = routes.experts.flatten()
        x = x.repeat_interleave(len(experts) // len(x), 0)  # a row for each route
        out = x.new_empty(len(experts), weights.outputs)
        for expert in experts.unique().tolist():
            routed_here = experts == expert
            out[routed_here] = _row_by_row(_dequantize(weights, expert).mv, x[routed_here])
        return out

    def combine(self, expert_outputs: Tensor, routes: Routes) -> Tensor:
        weighted = expert_outputs.unflatten(0, routes.weights.shape) * routes.weights[..., None]
        first, *others = weighted.unbind(1)
        return sum(others, first).contiguous()

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        _, value_heads, _, value_size = states.recurrent.shape
        out = x.new_zeros(len(x), value_heads, value_size)
        for table, (start, end) in zip(batch.page_tables, pairwise(batch.starts.tolist()), strict=True):
            if start < end:
                slot = StateSlot(*table[: len(StateSlot._fields)].tolist())
                out[start:end] = _scan_sequence(x[start:end], weights, slot, states)
        return out

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        half = cos_sin.shape[1] // 2
        cos = cos_sin[:, None, :half]
        sin = cos_sin[:, None, half:]
        first, second, unrotated = qkv.tensor_split([half, 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1)
        if pages is None:
            return rotated
        kv_heads = pages.keys.shape[1]
        _write_cache(pages.keys, batch.slots, rotated[:, -2 * kv_heads : -kv_heads])
        _write_cache(pages.values, batch.slots, qkv[:, -kv_heads:])
        return rotated[:, : -2 * kv_heads].contiguous()

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams) -> Tensor:
        positions = batch.positions.tolist()
        offsets = torch.arange(PAGE_SIZE, device=self.device)
        out = torch.zeros_like(queries).flatten(1)
        for page_table, (start, end) in zip(batch.page_tables, pairwise(batch.starts.tolist()), strict=True):
            slots = (page_table[:, None] * PAGE_SIZE + offsets).flatten()
            for row in range(start, end):
                first_key = 0
                last_key = positions[row] if params.causal else positions[end - 1]
                if params.window:
                    first_key = max(first_key, positions[row] - params.window + 1)
                    last_key = min(last_key, positions[row] + params.window - 1)
                visible = slots[first_key : last_key + 1]
                keys = pages.keys[visible].float()
                values = pages.values[visible].float()
                out[row] = _attend_one_token(queries[row].clone(), keys, values, params)
        return out

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        settings_by_row = zip(*(field.tolist() for field in metadata), strict=True)
        rows = zip(logits, settings_by_row, strict=True)
        scores = torch.stack([_noisy_scores(row, *settings) for row, settings in rows])
        return scores.argmax(-1), scores.softmax(-1).amax(-1).float()


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Return the noise that sampling adds for this seed and position, as float64 [vocab size]."""
    # In numpy, because torch has no unsigned 64-bit arithmetic.
    seeds, positions = np.array([[seed], [position]], np.int64).view(np.uint64)
    stream = _splitmix(_splitmix(seeds) + positions * SPLITMIX_GAMMA)
    bits = _splitmix(stream + np.arange(vocab_size, dtype=np.uint64) * SPLITMIX_GAMMA) >> 32
    return torch.from_numpy(-np.log(-np.log((bits + 0.5) / 2**32)))


def _splitmix(word: np.ndarray) -> np.ndarray:
    """Scramble uint64 words with SplitMix64's finalizer."""
    word = (word ^ (word >> 30)) * SPLITMIX_MULTIPLIER_1
    word = (word ^ (word >> 27)) * SPLITMIX_MULTIPLIER_2
    return word ^ (word >> 31)


def _noisy_scores(
    logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int, position: int
) -> Tensor:
    """Return logits / T + noise for one row, with -inf for the tokens that top-k and top-p remove."""
    logits = logits.double() - logits.max()
    if temperature == 0:
        return logits
    logits /= temperature
    kept = logits.sort(descending=True).values
    if 0 < top_k < len(kept):
        kept = kept[kept >= kept[top_k - 1]]
    if top_p < 1:
        probabilities = kept.softmax(0)
        kept = kept[probabilities.cumsum(0) - probabilities < top_p]
    noise = gumbel_noise(seed, position, len(logits)).to(logits.device)
    return (logits + noise).masked_fill(logits < kept[-1], -torch.inf)


def _write_cache(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Store `rows` in their slots, saturating, and skip padding tokens."""
    is_real = slots >= 0
    limit = torch.finfo(cache.dtype).max
    cache[slots[is_real]] = rows[is_real].clamp(-limit, limit).to(cache.dtype)


def _attend_one_token(query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
    """Attend from `query`, [heads, head size], to `keys` and `values`, [length, KV heads, head size]."""
    grouped_query = query.unflatten(0, (keys.shape[1], -1))
    scores = torch.einsum("hgd,thd->hgt", grouped_query, keys) * params.scale
    if params.softcap:
        scores = params.softcap * (scores / params.softcap).tanh()
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks.view(len(scores), -1, 1)], dim=-1)
    probabilities = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgt,thd->hgd", probabilities, values).flatten()


def _scan_sequence(x: Tensor, weights: DeltaWeights, slot: StateSlot, states: DeltaStates) -> Tensor:
    """Run Gated DeltaNet over one sequence's replayed and new tokens, and return the new tokens' outputs."""
    rows = torch.cat([states.replay_log[slot.slot, : slot.replayed], x])
    if slot.source >= 0:
        recurrent = states.recurrent[slot.source].clone()
        conv = states.conv[slot.source].clone()
    else:
        recurrent = torch.zeros_like(states.recurrent[0])
        conv = torch.zeros_like(states.conv[0])

    outputs = []
    for num_done in range(len(rows) + 1):
        for destination, store_after in (slot.slot, slot.certain), (slot.snapshot, slot.snapshot_after):
            if destination >= 0 and store_after == num_done:
                states.recurrent[destination] = recurrent
                states.conv[destination] = conv
        if num_done < len(rows):
            output, recurrent, conv = _delta_step(rows[num_done].clone(), weights, recurrent, conv)
            outputs.append(output)
    states.replay_log[slot.slot, : len(rows) - slot.certain] = rows[slot.certain :]
    return torch.stack(outputs[slot.replayed :])


def _delta_step(
    row: Tensor, weights: DeltaWeights, recurrent: Tensor, conv: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the gated delta rule to one token. Returns its output, and the next recurrent and conv states."""
    value_heads, key_size, value_size = recurrent.shape
    channels, beta_input, decay_input = row.split([conv.shape[1], value_heads, value_heads])
    conv_window = torch.cat([conv, channels[None]])
    convolved = silu((conv_window * weights.convolution.T).sum(0))

    value = convolved[-value_heads * value_size :].view(value_heads, value_size)
    query_key = convolved[: -value_heads * value_size].view(2, -1, key_size)
    query_key = query_key * (query_key.square().sum(-1, keepdim=True) + constants.DELTA_EPS).rsqrt()
    query, key = query_key.repeat_interleave(value_heads // query_key.shape[1], 1)[..., None]

    decay = (-weights.decay_rates * softplus(decay_input + weights.decay_biases)).exp()
    recurrent = recurrent * decay[:, None, None]
    delta = beta_input.sigmoid()[:, None] * (value - (key * recurrent).sum(1))
    recurrent = recurrent + key * delta[:, None]
    output = (query * key_size**-0.5 * recurrent).sum(1)
    return output, recurrent, conv_window[1:]


def _dequantize(matrix: Matrix, index: Tensor | slice | int) -> Tensor:
    """Return some rows of a weight, or one expert's weight, in float32."""
    data = matrix.data[index]
    if matrix.scales is None:
        return data.float()
    scales = matrix.scales[index]
    if data.dtype == torch.uint8:  # MXFP4
        codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(1).long()
        values = torch.tensor(constants.MXFP4_VALUES, device=data.device)[codes]
        return values * torch.exp2(scales.float() - 127).repeat_interleave(constants.MXFP4_BLOCK, 1)
    blocks = torch.arange(data.shape[1], device=data.device) // constants.SCALE_BLOCK
    return data.float() * scales[:, blocks.clamp(max=scales.shape[1] - 1)]


def _row_by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` to each row of `x` alone."""
    # A fresh copy is always aligned alike, and alignment can change the order of a sum.
    return torch.stack([function(row.clone()) for row in x])
