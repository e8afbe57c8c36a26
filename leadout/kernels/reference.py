"""The kernels in plain torch: the definition that faster back ends are tested against.

torch picks its algorithms by shape, so each row is computed alone to keep it batch-invariant.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

from leadout.kernels import constants
from leadout.kernels.constants import MIX_FIRST, MIX_SECOND, PAGE_SIZE, STRIDE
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

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class ReferenceKernels:
    capturable = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        scales = None if scales is None else scales.to(self.device, copy=True)
        return Matrix(weight.to(self.device, copy=True), len(weight), scales)

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        packed = self.pack(weights, scales)
        return Matrix(packed.data, weights.shape[1], packed.scales)

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        return KVPages(*torch.empty(2, pages * PAGE_SIZE, heads, head_size, dtype=dtype, device=self.device))

    def allocate_states(self, shape: DeltaShape, seats: int, snapshots: int, guesses: int) -> DeltaStates:
        return DeltaStates.zeros(shape, seats, snapshots, guesses, self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return _widen(table, token_ids)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return _row_by_row(_widen(weight, slice(None)).mv, x)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return self.norm(residual[:, None], weight[None], eps)[:, 0]

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed = _row_by_row(
            lambda heads: heads * (heads.square().mean(-1, keepdim=True) + eps).rsqrt() * weight,
            x[:, : len(weight)],
        )
        return torch.cat([normed, x[:, len(weight) :]], dim=1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _row_by_row(_ACTIVATIONS[activation], x)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        if gating != "clamped":
            return self.activate(gate, gating) * up
        limit = constants.CLAMP_LIMIT
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (up + 1) * gate * self.activate(constants.CLAMP_SLOPE * gate, "sigmoid")

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> Routes:
        ranked, experts = logits.sort(descending=True, stable=True)
        shares = _row_by_row(lambda row: row.softmax(0), ranked[:, :chosen] if renormalise else ranked)
        return Routes(experts[:, :chosen].contiguous(), shares[:, :chosen].contiguous())

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        experts = routes.experts.flatten()
        x, out = x.repeat_interleave(len(experts) // len(x), 0), x.new_empty(len(experts), weights.outputs)
        for expert in experts.unique().tolist():
            out[experts == expert] = _row_by_row(_widen(weights, expert).mv, x[experts == expert])
        return out

    def combine(self, products: Tensor, routes: Routes) -> Tensor:
        first, *others = (products.unflatten(0, routes.weights.shape) * routes.weights[..., None]).unbind(1)
        return sum(others, first).contiguous()

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        _, heads, _, value_size = states.matrices.shape
        out = x.new_zeros(len(x), heads, value_size)
        for table, (start, end) in zip(batch.page_tables, pairwise(batch.starts.tolist()), strict=True):
            if start == end:
                continue
            seat = StateSlot(*table[: len(StateSlot._fields)].tolist())
            rows = torch.cat([states.logs[seat.slot, : seat.replayed], x[start:end]])
            matrix, recent = (
                part[seat.source].clone() if seat.source >= 0 else torch.zeros_like(part[0])
                for part in (states.matrices, states.recent)
            )
            outputs = []
            for done in range(len(rows) + 1):
                for slot, after in (seat.slot, seat.certain), (seat.snapshot, seat.snapshot_after):
                    if slot >= 0 and after == done:
                        states.matrices[slot], states.recent[slot] = matrix, recent
                if done < len(rows):
                    output, matrix, recent = _delta_step(rows[done].clone(), weights, matrix, recent)
                    outputs.append(output)
            states.logs[seat.slot, : len(rows) - seat.certain] = rows[seat.certain :]
            out[start:end] = torch.stack(outputs[seat.replayed :])
        return out

    def rope_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        half = rotation.shape[1] // 2
        cos, sin = rotation[:, None, :half], rotation[:, None, half:]
        first, second, rest = qkv.tensor_split([half, 2 * half], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        if pages is None:
            return rotated
        kv_heads, real = pages.keys.shape[1], batch.slots >= 0
        for cache, new in zip(
            pages, (rotated[:, -2 * kv_heads : -kv_heads], qkv[:, -kv_heads:]), strict=True
        ):
            limit = torch.finfo(cache.dtype).max
            cache[batch.slots[real]] = new[real].clamp(-limit, limit).to(cache.dtype)
        return rotated[:, : -2 * kv_heads].contiguous()

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: AttentionParams) -> Tensor:
        positions, offsets = batch.positions.tolist(), torch.arange(PAGE_SIZE, device=self.device)
        out = torch.zeros_like(queries).flatten(1)
        for page_table, (start, end) in zip(batch.page_tables, pairwise(batch.starts.tolist()), strict=True):
            slots = (page_table[:, None] * PAGE_SIZE + offsets).flatten()
            for row in range(start, end):
                first, last = 0, positions[row if sight.causal else end - 1]
                if sight.window:
                    first = max(first, positions[row] - sight.window + 1)
                    last = min(last, positions[row] + sight.window - 1)
                keys, values = (cache[slots[first : last + 1]].float() for cache in pages)
                out[row] = _attend_once(queries[row].clone(), keys, values, sight)
        return out

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> tuple[Tensor, Tensor]:
        settings = zip(*(field.tolist() for field in draws), strict=True)
        scores = torch.stack([_scores(row, *draw) for row, draw in zip(logits, settings, strict=True)])
        return scores.argmax(-1), scores.softmax(-1).amax(-1).float()


def gumbel_noise(seed: int, position: int, vocabulary: int) -> Tensor:
    # In numpy, because torch has no unsigned 64-bit arithmetic.
    seeds, positions = np.array([[seed], [position]], np.int64).view(np.uint64)
    stream = _mix(_mix(seeds) + positions * STRIDE)
    bits = _mix(stream + np.arange(vocabulary, dtype=np.uint64) * STRIDE) >> 32
    return torch.from_numpy(-np.log(-np.log((bits + 0.5) / 2**32)))


def _mix(word: np.ndarray) -> np.ndarray:
    word = (word ^ (word >> 30)) * MIX_FIRST
    word = (word ^ (word >> 27)) * MIX_SECOND
    return word ^ (word >> 31)


def _scores(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int, position: int) -> Tensor:
    logits = logits.double() - logits.max()
    if temperature == 0:
        return logits
    logits /= temperature
    ranked = logits.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        shares = ranked.softmax(0)
        ranked = ranked[shares.cumsum(0) - shares < top_p]
    noise = gumbel_noise(seed, position, len(logits)).to(logits.device)
    return (logits + noise).masked_fill(logits < ranked[-1], -torch.inf)


def _attend_once(query: Tensor, keys: Tensor, values: Tensor, sight: AttentionParams) -> Tensor:
    scores = torch.einsum("hgd,thd->hgt", query.unflatten(0, (keys.shape[1], -1)), keys) * sight.scale
    if sight.softcap:
        scores = sight.softcap * (scores / sight.softcap).tanh()
    if sight.sinks is not None:
        scores = torch.cat([scores, sight.sinks.view(len(scores), -1, 1)], dim=-1)
    return torch.einsum("hgt,thd->hgd", scores.softmax(-1)[..., : len(keys)], values).flatten()


def _delta_step(
    row: Tensor, weights: DeltaWeights, matrix: Tensor, recent: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One token's output, and the state after it."""
    heads, key_size, value_size = matrix.shape
    inputs, beta, decay = row.split([recent.shape[1], heads, heads])
    taps = torch.cat([recent, inputs[None]])
    mixed = silu((taps * weights.convolution.T).sum(0))
    pairs, value = mixed[: -heads * value_size].view(2, -1, key_size), mixed[-heads * value_size :]
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + constants.DELTA_EPS).rsqrt()
    query, key = pairs.repeat_interleave(heads // pairs.shape[1], 1)[..., None]
    matrix = matrix * (-weights.decay_rates * softplus(decay + weights.decay_biases)).exp()[:, None, None]
    change = beta.sigmoid()[:, None] * (value.view(heads, value_size) - (key * matrix).sum(1))
    matrix = matrix + key * change[:, None]
    return (query * key_size**-0.5 * matrix).sum(1), matrix, taps[1:]


def _widen(matrix: Matrix, rows: Tensor | slice | int) -> Tensor:
    """Some rows of a weight, or one expert, in float32."""
    data = matrix.data[rows]
    if matrix.scales is None:
        return data.float()
    scales = matrix.scales[rows]
    if data.dtype == torch.uint8:
        codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(1).long()
        values = torch.tensor(constants.MXFP4_VALUES, device=data.device)[codes]
        return values * torch.exp2(scales.float() - 127).repeat_interleave(constants.MXFP4_BLOCK, 1)
    blocks = torch.arange(data.shape[1], device=data.device) // constants.SCALE_BLOCK
    return data.float() * scales[:, blocks.clamp(max=scales.shape[1] - 1)]


def _row_by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # A fresh copy is always aligned alike, and alignment can change the order of a sum.
    return torch.stack([function(row.clone()) for row in x])
