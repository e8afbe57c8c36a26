"""Stand-ins for models, whose passes take a stated time and whose draft tokens are right at a stated rate.

They replace only the arithmetic. The scheduler, the planner, the proposers and the step kernels are real.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize, LayerStorage
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.spec.remote import DraftClient, RemoteProposer
from leadout.engine.spec.standalone import StandaloneDrafter
from leadout.engine.worker.cuda_graph import executor_for
from leadout.engine.worker.executor import ModelOnDevice
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.page_tables import DevicePageTables
from leadout.engine.worker.pass_buffers import PassShape
from leadout.engine.worker.stream import Stream
from leadout.kernels.cpu.step import CpuStepKernels
from leadout.kernels.interface import Kernels, SamplingMetadata
from leadout.kernels.step import StepKernels
from leadout.models.interface import CacheShape, Inputs, Model
from leadout.policy.costs import CostCurve

CPU = torch.device("cpu")
VOCAB_SIZE = 1 << 20
_TIMED_SIZES = [*range(1, 17), 32]


@dataclass
class StandIn(Model):
    """A model and its sampler. The true token depends only on the seed and the position."""

    seconds: Callable[[int], float]  # for a pass of that many tokens
    spend: Callable[[float], object]  # lets so many seconds pass
    clock: Callable[[], float]
    accuracy: Callable[[int], float] = lambda seed: 1.0
    pages: int = 4096
    max_model_len: int = 1 << 17
    cache_shapes: Sequence[CacheShape] = ()
    step: StepKernels = field(default_factory=CpuStepKernels)
    passes: list[tuple[float, float, int]] = field(default_factory=list)  # start, end, tokens

    hidden_size = 1
    vocab_size = VOCAB_SIZE
    device = CPU

    def runner(self, settings: EngineSettings, stream: Stream, whole_blocks: bool = True) -> ModelRunner:
        """A real runner, with this in place of both its model and its kernels."""
        storage = [LayerStorage(shape, cast(Any, None)) for shape in self.cache_shapes]
        loaded = ModelOnDevice(
            self,
            cast(Kernels, self),
            stream,
            TensorParallelGroup(),
            storage,
            self.vocab_size,
            self.aux_layers,
        )
        capacity = PassShape.largest(settings, self.max_model_len, whole_blocks)
        executor = executor_for(loaded, capacity, enforce_eager=False)
        size = CacheSize(self.pages, settings.max_num_seqs)
        pool = CacheLayout(settings, self.max_model_len).pool(self.cache_shapes, size, None, 0)
        page_tables = DevicePageTables(stream, executor.kinds, capacity.sequences, capacity.pages)
        return _StandInRunner(executor, pool, page_tables, capacity, self.max_model_len, size.state_slots)

    def measure_costs(self) -> CostCurve:
        return CostCurve(list(_TIMED_SIZES), [self.seconds(size) for size in _TIMED_SIZES])

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        num_tokens = inputs.token_ids.shape[0]
        started_at = self.clock()
        self.spend(self.seconds(num_tokens))
        self.passes.append((started_at, self.clock(), num_tokens))
        hidden = torch.zeros(num_tokens, 1)
        return hidden, [hidden] * len(aux_layers)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        samples = list(zip(metadata.seeds.tolist(), metadata.positions.tolist(), strict=True))
        tokens = [self.token(seed, position) for seed, position in samples]
        confidences = [self.confidence(seed, position) for seed, position in samples]
        return torch.tensor(tokens), torch.tensor(confidences)

    def token(self, seed: int, position: int) -> int:
        true_token, luck = _true_token_and_luck(seed, position)
        return true_token if luck < self.accuracy(seed) else true_token + 1

    def confidence(self, seed: int, position: int) -> float:
        return 0.75


class _StandInRunner(ModelRunner):
    def measure_costs(self) -> CostCurve:
        return cast(StandIn, self.loaded.kernels).measure_costs()


def stand_in_engine(
    settings: EngineSettings, target: StandIn, drafter: StandIn | DraftClient | None
) -> Engine:
    """An engine on a CPU's stream and the target's clock, with an inline draft model or a remote one."""
    stream = Stream(CPU, target.clock)
    runner = target.runner(settings, stream)
    batch = InputBatch(stream, settings, target.max_model_len)
    if drafter is None:
        return Engine(settings, runner, batch)
    if isinstance(drafter, StandIn):
        draft_runner = drafter.runner(settings, stream, whole_blocks=False)
        return Engine(settings, runner, batch, DraftModelProposer(draft_runner, batch, settings.token_budget))
    return Engine(settings, runner, batch, RemoteProposer(drafter, batch, target.pages))


def standalone_drafter(settings: EngineSettings, drafter: StandIn) -> StandaloneDrafter:
    """A draft model as a Drafter actor runs it."""
    stream = Stream(CPU, drafter.clock)
    runner = drafter.runner(settings, stream, whole_blocks=False)
    batch = InputBatch(stream, settings, drafter.max_model_len)
    return StandaloneDrafter(DraftModelProposer(runner, batch, settings.token_budget))


@lru_cache(maxsize=1 << 16)
def _true_token_and_luck(seed: int, position: int) -> tuple[int, float]:
    generator = random.Random(f"{seed} {position}")
    return generator.randrange(VOCAB_SIZE - 1), generator.random()
