"""Runs transformers' code with its products and attention on our kernels, and the rest batch-invariant."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode, handle_torch_function

from leadout.kernels.interface import AttentionParams, Kernels, Matrix
from leadout.models.interface import LayerCache

# On a CPU these may round one way in a vector's lanes, and another in the tail of each thread's share.
_CURVES = {"cos", "elu", "erf", "exp", "expm1", "gelu", "log", "log1p", "log_sigmoid", "mish", "pow"}
_CURVES |= {"sigmoid", "silu", "sin", "softplus", "tanh"}
_SUMS = {"mean", "std", "sum", "var"}  # their order depends on the number of rows
_REFUSED = {"baddbmm", "bmm", "conv1d", "cumsum", "einsum", "matmul", "mm", "scaled_dot_product_attention"}
_BLOCK_ROWS, _BLOCK_COLUMNS = 32, 512  # whole vectors, and too few to share among threads


def attention(*args: Any, **kwargs: Any) -> Any:
    """For transformers' attention interface. It hands the call to the `Interception` in force."""
    return handle_torch_function(attention, (), *args, **kwargs)


class Interception(TorchFunctionMode):
    """For one pass. The class's matrices are empty, and `matrices` has ours by the id of each."""

    def __init__(
        self,
        kernels: Kernels,
        matrices: Mapping[int, Matrix],
        layers: Iterable[tuple[LayerCache, AttentionParams]] = (),
    ) -> None:
        self.kernels, self.matrices, self.layers = kernels, matrices, iter(layers)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("addmm", "attention", "embedding", "linear"):
            return getattr(self, name)(*args, **kwargs)
        if name in _REFUSED and not (name == "matmul" and args[0].shape[-1] == 1):  # as in some RoPEs
            raise NotImplementedError(f"it calls {name}, whose result would depend on the batch")
        if name in _SUMS and kwargs.get("dim", args[1] if args[1:] else None) == -1:
            return _in_blocks(lambda block: function(block, *args[1:], **kwargs), args[0])
        if (
            name in _CURVES
            and torch.is_tensor(x := args[0])
            and x.is_cpu
            and not any(map(torch.is_tensor, args[1:]))
        ):
            rows = pad(x.flatten(), (0, -x.numel() % _BLOCK_COLUMNS)).view(-1, _BLOCK_COLUMNS)
            curved = _in_blocks(lambda block: function(block, *args[1:], **kwargs), rows)
            return curved.flatten()[: x.numel()].view(x.shape)
        return function(*args, **kwargs)

    def embedding(self, ids: Tensor, weight: Tensor, *training: Any, **more: Any) -> Tensor:
        return self.kernels.embed(ids.flatten().contiguous(), self.matrices[id(weight)]).view(*ids.shape, -1)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self.kernels.linear(x.reshape(-1, x.shape[-1]).contiguous(), self.matrices[id(weight)])
        return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)

    def addmm(self, bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """What Conv1D calls. Its weight was transposed as it was read."""
        return self.linear(x, weight, bias)

    def attention(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, **options: Any
    ) -> Any:
        """Each is [1, heads, tokens, size], already rotated. Values may be narrower than keys."""
        (batch, pages), sight = next(self.layers)
        size = values.shape[-1]
        qkv = torch.cat(
            [each[0].transpose(0, 1) for each in (queries, keys, pad(values, (0, keys.shape[-1] - size)))], 1
        )
        queries = self.kernels.rope_and_cache(qkv.contiguous(), qkv.new_empty(len(qkv), 0), batch, pages)
        attended = self.kernels.attend(queries, batch, pages, sight)
        return attended.view(1, *queries.shape)[..., :size].float().contiguous(), None


def _in_blocks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function of each row, which torch only ever sees at one shape."""
    rows = x.reshape(-1, x.shape[-1])
    blocks = pad(rows, (0, 0, 0, -len(rows) % _BLOCK_ROWS)).split(_BLOCK_ROWS)
    results = torch.cat([function(block) for block in blocks])[: len(rows)]
    return results.view(x.shape[:-1] + results.shape[1:])
