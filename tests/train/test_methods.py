"""Trained drafters, served by the engine and by code that we did not write."""

import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from leadout import LLM, SamplingParams
from leadout.training import report
from leadout.training.fitting import Fitting
from leadout.training.optimiser import orthogonalise
from tests.tiny import random_llama, save


@pytest.fixture
def seen(monkeypatch):
    """The last fitting. The report's timing is left out, as these tests load the drafter themselves."""
    last, run = {}, Fitting.run
    monkeypatch.setattr(Fitting, "run", lambda fitting: last.update(fitting=fitting) or run(fitting))
    monkeypatch.setattr(report, "time_steps", lambda settings, _: [1.0] * (settings.largest_block + 1))
    return last


def served(llm, examples, block_size):
    steps = accepted = 0
    for tokens, length, (temperature, _, _, seed), _ in examples:
        options = {"temperature": temperature, "seed": seed, "ignore_eos": True, "block_size": block_size}
        params = SamplingParams(max_tokens=len(tokens) - length, **options)
        (completion,) = llm.generate([tokens[:length]], params, progress=False)
        assert completion.outputs[0].token_ids == tokens[length:]
        steps, accepted = steps + completion.speculation.steps, accepted + completion.speculation.accepted
    return 1 + accepted / steps


@pytest.mark.parametrize("method", ["dflash", "eagle3", "medusa", "draft_model"])
def test_served_acceptance_is_that_of_the_evaluation(
    train, seen, learnable_target, tmp_path, method, monkeypatch
):
    monkeypatch.setattr("leadout.training.cache.DTYPE", torch.float32)  # rounded features may turn a near tie
    train(tmp_path / "out", method=method, block_size=3, cache=tmp_path / "cache")
    cache, best = seen["fitting"]._plan.cache, seen["fitting"]._best
    assert best.tokens_per_step() > 1.25
    llm = LLM(learnable_target, speculative_config={"model": tmp_path / "out", "num_speculative_tokens": 3})
    examples = [cache[number] for number in cache.numbers(held_out=True)]
    for _ in "the first meets no prefix", "all meet their own":
        assert served(llm, examples, 3) == pytest.approx(best.tokens_per_step())


@pytest.mark.parametrize(
    "method",
    ["dflash", *(pytest.param(each, marks=pytest.mark.slow) for each in ("eagle3", "medusa", "draft_model"))],
)
def test_a_given_drafter_starts_where_it_ended_and_never_gets_worse(train, seen, tmp_path, capsys, method):
    train(tmp_path / "first", 25, method=method, block_size=3, cache=tmp_path / "cache")
    first = seen["fitting"]._best.tokens_per_step()
    train(
        tmp_path / "second",
        10,
        initial_drafter=str(tmp_path / "first"),
        block_size=3,
        cache=tmp_path / "cache",
    )
    given = float(re.search(r"As given, held-out tokens a step ([\d.]+)", capsys.readouterr().out)[1])
    assert given == pytest.approx(first, abs=0.006) and seen["fitting"]._best.tokens_per_step() >= first
    for each in (tmp_path / "first").glob("*.safetensors"):
        assert load_file(each).keys() == load_file(tmp_path / "second" / each.name).keys()


def test_a_draft_model_is_trained_for_a_target_with_tied_embeddings(train, tmp_path):
    train(
        tmp_path / "out",
        3,
        save(random_llama(tie_word_embeddings=True), tmp_path / "tied"),
        method="draft_model",
    )
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")


def test_the_dflash_package_gives_the_same_logits(train, seen, learnable_target, tmp_path):
    from dflash.model import DFlashDraftModel

    train(tmp_path / "out", 3, block_size=4, cache=tmp_path / "cache")
    fitting, target = seen["fitting"], AutoModelForCausalLM.from_pretrained(learnable_target)
    fitting._learner.save(
        type("Folder", (), {"path": tmp_path / "out", "write": lambda _, path, save: save(path)})()
    )
    theirs, loading = DFlashDraftModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())
    example, anchor = fitting._plan.cache[1], 50
    with torch.no_grad():
        states = target(torch.tensor([example.tokens[:anchor]]), output_hidden_states=True).hidden_states
        taps = torch.cat([states[layer + 1] for layer in theirs.target_layer_ids], dim=-1)
        cached = example.features[None, :anchor, :-1].flatten(2).float()
        torch.testing.assert_close(cached, taps, rtol=2**-8, atol=1e-4)
        block = torch.tensor([[example.tokens[anchor], *[theirs.mask_token_id] * (theirs.block_size - 1)]])
        positions, embedded = torch.arange(anchor + 5)[None], target.model.embed_tokens(block)
        expected = target.lm_head(theirs(positions, noise_embedding=embedded, target_hidden=cached))[0, 1:]
        hidden = fitting._learner.hidden([example], [torch.tensor([anchor - 3, anchor])])
        torch.testing.assert_close(
            fitting._learner.logits(hidden, torch.arange(272))[1], expected, rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("shape", [(54, 75), (300, 200), (128, 960)])
def test_an_update_keeps_its_directions_and_evens_out_their_sizes(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape) * torch.logspace(0, -1, shape[1]) * 1e-4
    for band, update in zip(gradient.split(128), orthogonalise(gradient).split(128), strict=True):
        left, _, right = torch.linalg.svd(band, full_matrices=False)
        sizes = left.T @ update @ right.T
        torch.testing.assert_close(sizes, sizes.diag().diag(), rtol=0, atol=0.01)
        assert sizes.diag().min() > 0.6 and sizes.diag().max() < 1.25
