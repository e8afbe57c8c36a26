"""Runs a tiny checkpoint through prefill, decoding and verification, for comparison with an oracle."""

import torch

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from tests.direct_passes import logits_after

# Longer than any sliding window in the tests.
TOKENS = torch.randint(1, 257, [60], generator=torch.Generator().manual_seed(0)).tolist()
# For each pass: tokens that are certain, draft tokens that are accepted, and draft tokens that are rejected.
PASSES = (27, 0, 0), (1, 0, 0), (1, 3, 2), (1, 0, 5), (1, 5, 0), (1, 0, 0), (1, 2, 1), (17, 0, 0)
ONE_PREFILL = [(len(TOKENS), 0, 0)]


def resolve(folder, **settings):
    """Resolve a config for one short sequence, with room in the cache for five draft tokens."""
    speculative = SpeculativeSettings(method="ngram", num_speculative_tokens=5)
    small = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 64}
    return ResolvedConfig.resolve(
        EngineSettings(str(folder), speculative_config=speculative, **small, **settings)
    )


def load(folder, kernels=None, **settings):
    """Load a checkpoint into a model runner."""
    resolved = resolve(folder, **settings)
    return ModelRunner.load(resolved, resolved.target, kernels)


def logits_of(runner, passes=PASSES):
    """Our logits for TOKENS, [tokens, vocabulary], computed in these passes."""
    cache, rows = SequenceCache([]), []
    for certain, right, wrong in passes:
        cache.tokens.extend(TOKENS[cache.num_computed : cache.num_computed + certain])
        run = TOKENS[cache.num_computed : (end := cache.num_computed + certain + right)] + [7] * wrong
        assert runner.pool.reserve(cache, end + wrong)
        rows.append(logits_after(runner, cache, run)[: certain + right])
        cache.tokens.extend(TOKENS[end - right : end])
        runner.pool.commit(cache, end)
        runner.pool.trim(cache)
    runner.pool.free(cache)
    return torch.cat(rows)


def oracle_logits(model):
    """The logits of a transformers model for TOKENS, [tokens, vocabulary]."""
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]
