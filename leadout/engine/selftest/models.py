"""Engines whose models have random weights, and so need no checkpoint."""

import gc
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput, Limits, Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.interface import Kernels, Matrix
from leadout.loader.hub import Source
from leadout.loader.inventory import WeightInventory
from leadout.loader.weights import Rows, row_shards
from leadout.models.interface import Model
from leadout.policy.costs import CostCurve

Shape = Mapping[str, Any]  # the keys of a Llama's config.json

_DISTINCT_ROWS = 521  # of a weight. Generating all of a large model's would take minutes.
_DRAFTER_BLUR = 0.15  # enough that some of its draft tokens are wrong


def llama(
    hidden: int, inner: int, layers: int, heads: tuple[int, int, int], vocabulary: int, **more: Any
) -> Shape:
    """A Llama's config. `heads` is the number of query heads, the number of KV heads, and their size."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": vocabulary,
        **more,
    }


def load(shape: Shape, kernels: Kernels, drafts: bool, **settings: Any) -> Engine:
    """An engine on random weights. The drafter, if it `drafts`, is a blurred copy of the target."""
    gc.collect()  # an old engine's graphs must not be destroyed during a capture
    speculative = SpeculativeSettings(model="a random drafter", copy_first=False) if drafts else None
    settings.setdefault("max_num_seqs", 4)
    checked = EngineSettings("a random model", speculative_config=speculative, **settings)
    target = _RandomCheckpoint.shaped(shape, checked)
    drafter = _RandomCheckpoint.shaped({**shape, "blur": _DRAFTER_BLUR}, checked) if drafts else None
    limits = Limits(shape["vocab_size"], target.max_model_len, frozenset())
    resolved = ResolvedConfig(checked, target, drafter, limits)
    runner = _UntimedRunner.load(resolved, target, kernels)
    batch = InputBatch(runner.stream, checked, target.max_model_len)
    if drafter is None:
        return Engine(checked, runner, batch)
    draft_runner = _UntimedRunner.load(resolved, drafter, kernels, stream=runner.stream)
    return Engine(checked, runner, batch, DraftModelProposer(draft_runner, batch, checked.token_budget))


def generate(engine: Engine, requests: Sequence[Request]) -> list[list[EngineOutput]]:
    """Run the requests side by side, and return each one's outputs."""
    outputs: dict[str, list[EngineOutput]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.scheduler.depth:
        for request_id, output in engine.step().items():
            outputs[request_id].append(output)
    return list(outputs.values())


class _UntimedRunner(ModelRunner):
    """A model runner that does not time its passes at start-up."""

    def measure_costs(self) -> CostCurve:
        """Return a made-up curve. Block sizes are fixed here, and timing is slow in the interpreter."""
        return CostCurve([1], [1.0])


class _RandomCheckpoint(Checkpoint):
    """A checkpoint that has a config and no weight files."""

    @classmethod
    def shaped(cls, shape: Shape, settings: EngineSettings) -> Checkpoint:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(shape))
            return cls.inspect(Source(folder), settings, None)

    def load(self, kernels: Kernels, group: TensorParallelGroup) -> Model:
        return self.build(self.config, _RandomWeights(self, kernels, group), self.max_model_len)


class _RandomWeights(WeightInventory):
    """Makes up each tensor that a model asks for. Models of one shape differ only by their blur."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, group: TensorParallelGroup) -> None:
        super().__init__(checkpoint.dtype, checkpoint.quant_layout, group)
        self._checkpoint = checkpoint
        self.kernels = kernels
        self._generator = torch.Generator().manual_seed(0)

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        outputs = sum(shard.size for _, shard in row_shards(rows))
        values, blur = torch.randn(2, min(outputs, _DISTINCT_ROWS), inputs.size, generator=self._generator)
        values += getattr(self._checkpoint.config, "blur", 0) * blur
        picks = torch.arange(outputs) % _DISTINCT_ROWS
        scale = inputs.size**-0.5
        if self.quant_layout and "_proj." in next(iter(rows)):
            scales = torch.full([outputs, math.ceil(inputs.size / SCALE_BLOCK)], scale)
            return self.kernels.pack(values[picks].to(torch.float8_e4m3fn), scales)
        return self.kernels.pack((values * scale).to(self._checkpoint.dtype)[picks])

    def vector(self, rows: Rows) -> Tensor:
        size = sum(shard.size for _, shard in row_shards(rows))
        return (1 + 0.2 * torch.randn(size, generator=self._generator)).to(self.kernels.device)
