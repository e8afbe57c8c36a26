"""Drafters that read hidden states, through what a GPU adds: graphs, ranks and Triton's kernels."""

from dataclasses import replace

import pytest
import torch

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import model_runner as runner
from leadout.engine.worker.cuda_graph import GraphExecutor
from leadout.engine.worker.stream import Stream
from leadout.errors import StartupError
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.policy.costs import CostCurve
from tests.drafters import BLOCK_SIZE, make_pair
from tests.passes import CPU, TOKENS, ranks

FAMILIES = {
    "dflash": "qwen3_5",
    "eagle3": "mistral",
    "medusa": "llama",
    "mtp": "qwen3_5",
    "assistant": "gemma4",
}
HOT = SamplingParams(temperature=4, seed=3, max_tokens=20, ignore_eos=True, block_size=BLOCK_SIZE)
SMALL = {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 3}


def drafts(llm, prompts, params=HOT):
    """Every block that the drafter proposed, in the order of the steps."""
    speculator = llm._engine.speculator
    learn = speculator.learn
    steps = []
    speculator.learn = lambda step: (steps.append(step), learn(step))
    llm.generate(prompts, params)
    proposals = [output.scheduled.proposal for step in steps for output in step.sequences]
    return [proposal.tokens for proposal in proposals if proposal and proposal.block_size == BLOCK_SIZE]


@pytest.mark.parametrize("kind", FAMILIES)
def test_graphs_give_the_same_drafts(kind, tmp_path, monkeypatch):
    pair, prompts = make_pair(kind, FAMILIES[kind], tmp_path), [TOKENS, TOKENS[:3], TOKENS[5:]]
    eager = drafts(LLM(pair.target, speculative_config=pair.speculative, **SMALL), prompts)
    monkeypatch.setattr(Stream, "captures_graphs", True)
    monkeypatch.setattr(Stream, "capture", lambda stream, work: work)
    monkeypatch.setattr(CpuKernels, "capturable", True)
    llm = LLM(pair.target, speculative_config=pair.speculative, **SMALL)
    assert isinstance(llm._engine.target.executor, GraphExecutor)
    assert drafts(llm, prompts) == eager != []


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
def test_tritons_kernels_give_the_same_drafts(kind, tmp_path, monkeypatch):
    """In float16, where kernels hand each other narrowed results. The noise outweighs the rounding."""
    pair, params = make_pair(kind, FAMILIES[kind], tmp_path), replace(HOT, max_tokens=6)
    settings = SMALL | {"speculative_config": pair.speculative | {"quantization": "none"}, "dtype": "float16"}
    expected = drafts(LLM(pair.target, **settings), [TOKENS[:5]], params)
    if not torch.cuda.is_available():
        kernels = GpuKernels(Gpu(CPU, 90, 227 << 10, 4), torch.float16)
        monkeypatch.setattr(runner, "kernels_for", lambda *_: kernels)
        monkeypatch.setattr(CostCurve, "measure", lambda *_: CostCurve([1], [1.0]))
    assert drafts(LLM(pair.target, **settings), [TOKENS[:5]], params) == expected


@pytest.mark.slow
def test_an_fp8_drafter_is_often_right_and_changes_no_token(tmp_path, monkeypatch):
    pair = make_pair("dflash", "llama", tmp_path)
    if not torch.cuda.is_available():
        kernels = GpuKernels(Gpu(CPU, 90, 227 << 10, 4), torch.float16)
        monkeypatch.setattr(runner, "kernels_for", lambda *_: kernels)
        monkeypatch.setattr(CostCurve, "measure", lambda *_: CostCurve([1], [1.0]))
    llm = LLM(pair.target, speculative_config=pair.speculative, dtype="float16", **SMALL)
    assert llm._engine.speculator.drafter.runner.loaded.model.target_embeddings.head.scales is not None
    params = replace(HOT, temperature=20, max_tokens=6)
    drafted, plain = llm.generate([TOKENS[:5]] * 2, [params, replace(params, block_size=0)])
    assert drafted.token_ids == plain.token_ids
    assert drafted.speculation.accepted > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_a_target_on_two_ranks_gives_the_same_drafts(kind, tmp_path):
    pair = make_pair(kind, FAMILIES[kind], tmp_path)
    llm = LLM(pair.target, speculative_config=pair.speculative, **SMALL)
    expected = drafts(llm, [TOKENS])
    with ranks(
        resolved := ResolvedConfig.resolve(replace(llm._resolved.settings, tensor_parallel_size=2))
    ) as (
        first,
        _,
    ):
        llm._engine = Engine.load(resolved, load=lambda *_: first)
        assert drafts(llm, [TOKENS]) == expected


def test_gemmas_assistant_needs_the_whole_cache(tmp_path):
    pair = make_pair("assistant", "gemma4", tmp_path)
    speculative = SpeculativeSettings(method="mtp", **pair.speculative)
    with pytest.raises(StartupError, match="needs a tensor_parallel_size of 1"):
        ResolvedConfig.resolve(
            EngineSettings(pair.target, tensor_parallel_size=2, speculative_config=speculative)
        )
