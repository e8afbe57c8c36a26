"""Engines whose models have random weights, and so need no checkpoint."""

import gc
import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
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
from leadout.engine.spec.loading import load_model_drafter
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.interface import Kernels, Matrix
from leadout.loader.hub import Source
from leadout.loader.inventory import WeightInventory
from leadout.loader.weights import Rows, row_shards
from leadout.models.interface import Model
from leadout.policy.costs import CostCurve

Shape = Mapping[str, Any]  # the keys of a Llama's config.json

_DISTINCT_ROWS = 521  # of a weight. Drawing all of a large model's would take minutes.
_DRAFTER_BLUR = 0.15  # enough that some of its guesses are wrong


def llama(
    hidden: int, inner: int, layers: int, heads: tuple[int, int, int], vocabulary: int, **more: Any
) -> Shape:
    return dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        **more,
    }


def load(shape: Shape, kernels: Kernels, drafts: bool, **settings: Any) -> tuple[Engine, ModelRunner]:
    """The drafter, if it `drafts`, is a blurred copy of the target."""
    gc.collect()  # an old engine's graphs must not be destroyed during a capture
    speculative = SpeculativeSettings(model="a random drafter", copy_first=False) if drafts else None
    settings.setdefault("max_num_seqs", 4)
    checked = EngineSettings("a random model", speculative_config=speculative, **settings)
    target = _RandomCheckpoint.shaped(shape, checked)
    drafter = _RandomCheckpoint.shaped({**shape, "blur": _DRAFTER_BLUR}, checked) if drafts else None
    resolved = ResolvedConfig(
        checked, target, drafter, Limits(shape["vocab_size"], target.max_model_len, frozenset())
    )
    load_runner = partial(_UntimedRunner.load, kernels=kernels)
    runner = load_runner(resolved, target)
    return Engine(checked, runner, load_model_drafter(resolved, load_runner) if drafts else None), runner


def generate(engine: Engine, requests: Sequence[Request]) -> list[list[EngineOutput]]:
    steps: dict[str, list[EngineOutput]] = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.scheduler.depth:
        for request_id, step in engine.step().items():
            steps[request_id].append(step)
    return [*steps.values()]


class _UntimedRunner(ModelRunner):
    def measure_costs(self) -> CostCurve:
        """Block sizes are fixed here, and in the interpreter the timing would take longer than the test."""
        return CostCurve([1], [1.0])


class _RandomCheckpoint(Checkpoint):
    @classmethod
    def shaped(cls, shape: Shape, settings: EngineSettings) -> Checkpoint:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(shape))
            return cls.inspect(Source(folder), settings, None)

    def load(self, kernels: Kernels, group: TensorParallelGroup) -> Model:
        return self.build(self.config, _RandomWeights(self, kernels, group), self.max_model_len)


class _RandomWeights(WeightInventory):
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, group: TensorParallelGroup) -> None:
        super().__init__(checkpoint.dtype, checkpoint.quant_layout, group)
        self._checkpoint, self.kernels = checkpoint, kernels
        self._generator = torch.Generator().manual_seed(0)

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        outputs = sum(share.size for _, share in row_shards(rows))
        values, blur = torch.randn(2, min(outputs, _DISTINCT_ROWS), inputs.size, generator=self._generator)
        values += getattr(self._checkpoint.config, "blur", 0) * blur
        picks, scale = torch.arange(outputs) % _DISTINCT_ROWS, inputs.size**-0.5
        if self.quant_layout and "_proj." in next(iter(rows)):
            scales = torch.full([outputs, math.ceil(inputs.size / SCALE_BLOCK)], scale)
            return self.kernels.pack(values[picks].to(torch.float8_e4m3fn), scales)
        return self.kernels.pack((values * scale).to(self._checkpoint.dtype)[picks])

    def vector(self, rows: Rows) -> Tensor:
        size = sum(share.size for _, share in row_shards(rows))
        return (1 + 0.2 * torch.randn(size, generator=self._generator)).to(self.kernels.device)
