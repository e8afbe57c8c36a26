"""Speculation samples the target's exact distribution, by a test that is sharp enough to catch a cheat."""

from collections import Counter
from itertools import product

import pytest
import torch
from scipy.stats import chisquare

from leadout import LLM, SamplingParams
from leadout.kernels.cpu.step import CpuStepKernels
from leadout.kernels.step import NUM_SAMPLES, ROW
from tests.tiny import random_llama, save

VOCABULARY, LENGTH, SAMPLES, TEMPERATURE, PROMPT = 4, 4, 4000, 1.5, [1, 2, 3]


@pytest.fixture(scope="module")
def p_value(tmp_path_factory):
    target, poor_drafter = (random_llama(seed, vocab_size=VOCABULARY) for seed in (1, 2))
    folders = [save(model, tmp_path_factory.mktemp("model")) for model in (target, poor_drafter)]
    llm = LLM(folders[0], speculative_config={"model": folders[1]}, policy="fixed")

    replies = [*product(range(VOCABULARY), repeat=LENGTH)]
    sequences = torch.tensor([[*PROMPT, *reply] for reply in replies])
    with torch.no_grad():
        steps = (target(sequences).logits[:, -LENGTH - 1 : -1].double() / TEMPERATURE).softmax(-1)
    expected = SAMPLES * steps.gather(2, sequences[:, -LENGTH:, None]).prod(1).flatten()

    def measure():
        params = [
            SamplingParams(temperature=TEMPERATURE, seed=seed, max_tokens=LENGTH, ignore_eos=True)
            for seed in range(SAMPLES)
        ]
        results = llm.generate([PROMPT] * SAMPLES, params, progress=False)
        counts = Counter(tuple(result.token_ids) for result in results)
        seen, rare = torch.tensor([float(counts[reply]) for reply in replies]), expected < 5
        pooled = [[*cells[~rare].tolist(), cells[rare].sum().item()] for cells in (seen, expected)]
        accepted, drafted = (
            sum(getattr(r.speculation, key) for r in results) for key in ("accepted", "drafted")
        )
        return chisquare(*pooled).pvalue, accepted / drafted

    return measure


def test_samples_follow_the_target(p_value):
    p, acceptance = p_value()
    assert 0.05 < acceptance < 0.7
    assert p > 0.01


def test_a_control_that_accepts_every_draft_token_fails(p_value, monkeypatch):
    accept = CpuStepKernels.accept

    def accept_everything(kernels, state, runs, inputs, sampled):
        """Replace each sample that has a draft token with that token, as if the target had agreed."""
        first = 0
        for row, num_samples in runs[:, [ROW, NUM_SAMPLES]].tolist():
            verified = slice(first, first + max(num_samples - 1, 0))
            sampled[verified] = state.token_ids[row, inputs.sampling.positions[verified]]
            first += num_samples
        accept(kernels, state, runs, inputs, sampled)

    monkeypatch.setattr(CpuStepKernels, "accept", accept_everything)
    p, acceptance = p_value()
    assert acceptance == 1
    assert p < 1e-9
