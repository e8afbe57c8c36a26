"""Runs passes of chosen tokens on a model runner, with no scheduler."""

from types import SimpleNamespace
from typing import NamedTuple

import torch

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.kv_cache.pages import UNBOUNDED
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.request import GREEDY, Sampling
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.logits_processor import LogitsProcessor, SampleOptions
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat


class Chunk(NamedTuple):
    """Tokens that follow those that `cache` has computed. Any beyond its own tokens are draft tokens."""

    cache: SequenceCache
    tokens: list
    num_samples: int = 0
    sampling: Sampling = GREEDY


class _KeepsLogits(LogitsProcessor):
    def __init__(self, stream, num_samples):
        super().__init__(stream, None, [SampleOptions()] * num_samples)
        self.logits = []

    def apply(self, raw_logits, positions, rows):
        self.logits.append(raw_logits)
        return raw_logits


def run_pass(runner, chunks, **options):
    """Run one pass, whose pages are reserved. Returns its tokens, their confidences and any hidden states."""
    settings = EngineSettings(
        "any", max_num_seqs=len(chunks), speculative_config=SpeculativeSettings("ngram")
    )
    batch = InputBatch(runner.stream, settings, runner.max_model_len)
    runs = []
    for row, (cache, tokens, num_samples, sampling) in enumerate(chunks):
        start = cache.num_computed
        end = start + len(tokens)
        known = [0] * start + list(tokens)
        num_certain = min(len(cache.tokens), end)
        request = SimpleNamespace(sampling=sampling, logits_options=None)
        sequence = _Row(row=row, request=request, tokens=known[:num_certain], num_in_flight=0)
        batch.upload(sequence)
        batch.upload_drafts({sequence: known[num_certain:]})
        cache.mark_not_uploaded()
        runs.append(Run(sequence, cache, start, UNBOUNDED, end, UNBOUNDED, num_samples))
    runner.launch(batch, runs, InputFormat(runner.loaded.vocab_size), **options)
    runner.stream.download(list)()
    _, samples, hidden_states = runner.latest.output
    num_samples = sum(chunk.num_samples for chunk in chunks)
    if hidden_states is not None:
        hidden_states = hidden_states[: sum(len(chunk.tokens) for chunk in chunks)].clone()
    return samples.tokens[:num_samples].tolist(), samples.confidences[:num_samples].tolist(), hidden_states


def logits_after(runner, cache, tokens):
    """Run one pass of one sequence, whose pages are reserved. Returns the logits after each of its tokens."""
    processor = _KeepsLogits(runner.stream, len(tokens))
    run_pass(runner, [Chunk(cache, tokens, len(tokens))], processor=processor)
    return torch.cat(processor.logits)


class _Row(SimpleNamespace):
    __hash__ = object.__hash__
