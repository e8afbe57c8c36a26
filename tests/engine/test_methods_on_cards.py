"""Feature drafters through what a GPU adds: padded graphs, ranks, and Triton's kernels in the interpreter."""

from dataclasses import replace

import pytest
import torch

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import model_runner as runner
from leadout.engine.worker.cuda_graph import GraphedPasses
from leadout.errors import StartupError
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.policy.costs import CostCurve
from tests.drafters import GUESSES, make_pair
from tests.passes import CPU, TOKENS, ranks

READERS = {
    "dflash": "qwen3_5",
    "eagle3": "mistral",
    "medusa": "llama",
    "mtp": "qwen3_5",
    "assistant": "gemma4",
}
HOT = SamplingParams(temperature=4, seed=3, max_tokens=20, ignore_eos=True, block_size=GUESSES)
SMALL = {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 3}


def guesses(llm, prompts, params=HOT):
    drafter, drafts = llm._engine.speculator.drafter, []
    propose = drafter.propose
    drafter.propose = lambda asks: drafts.append(propose(asks)) or drafts[-1]
    llm.generate(prompts, params)
    return [draft.tokens for step in drafts for draft in step]


@pytest.mark.parametrize("kind", READERS)
def test_graphs_give_the_same_guesses(kind, tmp_path, monkeypatch):
    pair, prompts = make_pair(kind, READERS[kind], tmp_path), [TOKENS, TOKENS[:3], TOKENS[5:]]
    eager = guesses(LLM(pair.target, speculative_config=pair.speculative, **SMALL), prompts)

    def graphed(model, kernels, stores, vocabulary, aux_layers, capacity, eager):
        return GraphedPasses(model, kernels, stores, vocabulary, capacity, lambda work: work, aux_layers)

    monkeypatch.setattr(runner, "_passes", graphed)
    assert guesses(LLM(pair.target, speculative_config=pair.speculative, **SMALL), prompts) == eager


@pytest.mark.slow
@pytest.mark.parametrize("kind", READERS)
def test_tritons_kernels_give_the_same_guesses(kind, tmp_path, monkeypatch):
    """In float16, where kernels hand each other narrowed results. The noise outweighs the rounding."""
    pair, params = make_pair(kind, READERS[kind], tmp_path), replace(HOT, max_tokens=6)
    settings = SMALL | {"speculative_config": pair.speculative, "dtype": "float16"}
    expected = guesses(LLM(pair.target, **settings), [TOKENS[:5]], params)
    if not torch.cuda.is_available():
        kernels = GpuKernels(Gpu(CPU, 90, 227 << 10, 4), torch.float16)
        monkeypatch.setattr(runner, "kernels_for", lambda *_: kernels)
        monkeypatch.setattr(CostCurve, "measure", lambda *_: CostCurve([1], [1.0]))
    assert guesses(LLM(pair.target, **settings), [TOKENS[:5]], params) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_a_target_on_two_ranks_gives_the_same_guesses(kind, tmp_path):
    pair = make_pair(kind, READERS[kind], tmp_path)
    llm = LLM(pair.target, speculative_config=pair.speculative, **SMALL)
    expected = guesses(llm, [TOKENS])
    with ranks(
        resolved := ResolvedConfig.resolve(replace(llm._resolved.settings, tensor_parallel_size=2))
    ) as (
        first,
        _,
    ):
        llm._engine = Engine.load(resolved, load=lambda *_: first)
        assert guesses(llm, [TOKENS]) == expected


def test_gemmas_assistant_needs_the_whole_cache(tmp_path):
    pair = make_pair("assistant", "gemma4", tmp_path)
    speculative = SpeculativeSettings(method="mtp", **pair.speculative)
    with pytest.raises(StartupError, match="needs a tensor_parallel_size of 1"):
        ResolvedConfig.resolve(
            EngineSettings(pair.target, tensor_parallel_size=2, speculative_config=speculative)
        )
