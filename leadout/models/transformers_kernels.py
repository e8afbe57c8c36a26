"""Runs transformers' modeling code batch-invariantly, with its matmuls and attention on our kernels."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode, handle_torch_function

from leadout.kernels.interface import AttentionParams, Kernels, Matrix
from leadout.models.interface import LayerCache

# `KernelMode` has a method of the same name for each of these.
_REPLACED = {"addmm", "attention", "embedding", "linear"}
# On a CPU, these may round one way in a full SIMD vector, and another way in each thread's scalar tail.
_ELEMENTWISE = {
    "cos",
    "elu",
    "erf",
    "exp",
    "expm1",
    "gelu",
    "log",
    "log1p",
    "log_sigmoid",
    "mish",
    "pow",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "tanh",
}
# The order in which these add depends on the number of rows.
_REDUCTIONS = {"mean", "std", "sum", "var"}
# We have no batch-invariant form of these.
_UNSUPPORTED = {
    "baddbmm",
    "bmm",
    "conv1d",
    "cumsum",
    "einsum",
    "matmul",
    "mm",
    "scaled_dot_product_attention",
}
# A tile is a whole number of SIMD vectors, and too small for torch to split among threads.
_TILE_ROWS = 32
_TILE_COLUMNS = 512


def attention(*args: Any, **kwargs: Any) -> Any:
    """The function for transformers' attention interface. It forwards to the active `KernelMode`."""
    return handle_torch_function(attention, (), *args, **kwargs)


class KernelMode(TorchFunctionMode):
    """Intercepts torch's functions during one forward pass of a transformers model.

    The model's own matrices are placeholders on the meta device, and `matrices` maps the `id` of each to
    the packed weight. `attention_layers` has an entry for each call to attention, in order.
    """

    def __init__(
        self,
        kernels: Kernels,
        matrices: Mapping[int, Matrix],
        attention_layers: Iterable[tuple[LayerCache, AttentionParams]] = (),
    ) -> None:
        self.kernels = kernels
        self.matrices = matrices
        self._attention_layers = iter(attention_layers)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function batch-invariantly: on our kernels, in fixed tiles, or as it is.

        Raises NotImplementedError for one whose result would depend on the batch.
        """
        name = function.__name__
        kwargs = kwargs or {}

        def apply_to_tile(tile: Tensor) -> Tensor:
            return function(tile, *args[1:], **kwargs)

        if name in _REPLACED:
            return getattr(self, name)(*args, **kwargs)
        if name in _UNSUPPORTED:
            # Some RoPE classes write an outer product as a matmul, which then adds nothing up.
            is_outer_product = name == "matmul" and args[0].shape[-1] == 1
            if not is_outer_product:
                raise NotImplementedError(f"it calls {name}, whose result would depend on the batch")
        if name in _REDUCTIONS and _reduces_last_dim(args, kwargs):
            return _map_row_tiles(apply_to_tile, args[0])
        if name in _ELEMENTWISE and _is_unary_on_cpu(args):
            return _map_element_tiles(apply_to_tile, args[0])
        return function(*args, **kwargs)

    def embedding(self, ids: Tensor, weight: Tensor, *training_args: Any, **training_kwargs: Any) -> Tensor:
        """Replaces `torch.nn.functional.embedding`."""
        embeddings = self.kernels.embed(ids.flatten().contiguous(), self.matrices[id(weight)])
        return embeddings.view(*ids.shape, -1)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Replaces `torch.nn.functional.linear`."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        output = self.kernels.linear(rows, self.matrices[id(weight)])
        if bias is not None:
            output.add_(bias)
        return output.view(*x.shape[:-1], -1)

    def addmm(self, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Replaces `torch.addmm`, which GPT-2's Conv1D calls. Its weight was transposed as it loaded."""
        return self.linear(x, weight, bias)

    def attention(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, **options: Any
    ) -> Any:
        """Cache the keys and values, and attend. Each input is [1, heads, tokens, size], with RoPE applied.

        Returns the output, [1, tokens, heads, value size], and None for the attention weights.
        """
        cache, params = next(self._attention_layers)
        # Latent attention's values are narrower than its keys, and the cache has one size for both.
        value_size = values.shape[-1]
        values = pad(values, (0, keys.shape[-1] - value_size))
        qkv = torch.cat([heads[0].transpose(0, 1) for heads in (queries, keys, values)], dim=1)
        no_rope = qkv.new_empty(len(qkv), 0)
        queries = self.kernels.rope_and_cache(qkv.contiguous(), no_rope, cache.batch, cache.store)
        output = self.kernels.attend(queries, cache.batch, cache.store, params)
        return output.view(1, *queries.shape)[..., :value_size].float().contiguous(), None


def _reduces_last_dim(args: Any, kwargs: Mapping[str, Any]) -> bool:
    positional_dim = args[1] if len(args) > 1 else None
    return kwargs.get("dim", positional_dim) == -1


def _is_unary_on_cpu(args: Any) -> bool:
    """Whether the first argument is a CPU tensor, and no other is a tensor."""
    first, *others = args
    return torch.is_tensor(first) and first.is_cpu and not any(torch.is_tensor(other) for other in others)


def _map_row_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a row-wise function in tiles of `_TILE_ROWS` rows, so that torch sees only one shape."""
    rows = x.reshape(-1, x.shape[-1])
    padded = pad(rows, (0, 0, 0, -len(rows) % _TILE_ROWS))
    results = torch.cat([function(tile) for tile in padded.split(_TILE_ROWS)])[: len(rows)]
    return results.view(x.shape[:-1] + results.shape[1:])


def _map_element_tiles(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply an elementwise function in tiles of one fixed shape, whatever the shape of `x`."""
    padded = pad(x.flatten(), (0, -x.numel() % _TILE_COLUMNS))
    results = _map_row_tiles(function, padded.view(-1, _TILE_COLUMNS))
    return results.flatten()[: x.numel()].view(x.shape)
