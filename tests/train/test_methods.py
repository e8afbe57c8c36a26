"""Trained drafters, served by the engine and by code that was written elsewhere."""

import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from leadout import LLM, SamplingParams
from leadout.training.optimizer import orthogonalize
from leadout.training.run import TrainingRun
from tests.tiny import random_llama, save


@pytest.fixture
def loops(monkeypatch, untimed_report):
    """The training loops that have run. These tests load the drafter themselves, so the report need not."""
    started = []
    run = TrainingRun.run

    def recording_run(loop):
        started.append(loop)
        run(loop)

    monkeypatch.setattr(TrainingRun, "run", recording_run)
    return started


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """A folder for feature caches of `prompts`, which the first test to name one fills for the others."""
    return tmp_path_factory.mktemp("caches")


def shared_cache(caches, method, dtype):
    """Methods that take the same layers of the target can share a cache."""
    layers = "auxiliary" if method in ("dflash", "eagle3") else "final"
    return caches / f"{layers}-{dtype}"


def served_tokens_per_step(llm, examples, block_size):
    """Generate the examples' replies again with the drafter, and return the mean acceptance length."""
    steps = 0
    accepted = 0
    for example in examples:
        prompt = example.tokens[: example.prompt_length]
        reply = example.tokens[example.prompt_length :]
        params = SamplingParams(
            max_tokens=len(reply),
            temperature=example.sampling.temperature,
            seed=example.sampling.seed,
            ignore_eos=True,
            block_size=block_size,
        )
        (completion,) = llm.generate([prompt], params, progress=False)
        assert completion.outputs[0].token_ids == reply
        steps += completion.speculation.steps
        accepted += completion.speculation.accepted
    return 1 + accepted / steps


@pytest.mark.parametrize("method", ["dflash", "eagle3", "medusa", "draft_model"])
def test_served_acceptance_is_that_of_the_evaluation(
    train, loops, learnable_target, prompts, caches, tmp_path, method, monkeypatch
):
    # Hidden states that were rounded to bfloat16 could turn a near tie.
    monkeypatch.setattr("leadout.training.feature_cache.DTYPE", torch.float32)
    out = tmp_path / "out"
    train(out, method=method, block_size=3, prompts=prompts, cache=shared_cache(caches, method, "float32"))
    evaluated = loops[-1]._best.tokens_per_step()
    assert evaluated > 1.25

    llm = LLM(learnable_target, speculative_config={"model": out, "num_speculative_tokens": 3})
    cache = loops[-1]._plan.cache
    examples = [cache[example_id] for example_id in cache.example_ids(held_out=True)]
    assert served_tokens_per_step(llm, examples, 3) == pytest.approx(evaluated)
    # This time each request finds its own prompt in the prefix cache.
    assert served_tokens_per_step(llm, examples, 3) == pytest.approx(evaluated)


@pytest.mark.parametrize("method", ["dflash", "eagle3", "medusa", "draft_model"])
def test_a_fine_tuned_drafter_starts_where_it_ended_and_never_gets_worse(
    train, loops, prompts, caches, tmp_path, capsys, method
):
    first = tmp_path / "first"
    second = tmp_path / "second"
    options = {"block_size": 3, "prompts": prompts, "cache": shared_cache(caches, method, "bfloat16")}
    train(first, 25, method=method, **options)
    trained = loops[-1]._best.tokens_per_step()
    train(second, 10, initial_drafter=str(first), **options)
    reloaded = float(re.search(r"As given, held-out tokens a step ([\d.]+)", capsys.readouterr().out)[1])
    assert reloaded == pytest.approx(trained, abs=0.006)
    assert loops[-1]._best.tokens_per_step() >= trained
    for file in first.glob("*.safetensors"):
        assert load_file(file).keys() == load_file(second / file.name).keys()


def test_a_draft_model_is_trained_for_a_target_with_tied_embeddings(train, tmp_path):
    target = save(random_llama(tie_word_embeddings=True), tmp_path / "tied")
    train(tmp_path / "out", 3, target, method="draft_model")
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")


@torch.no_grad()
def compare_with_the_dflash_package(loop, target_folder, drafter_folder):
    from dflash.model import DFlashDraftModel

    oracle, loading_info = DFlashDraftModel.from_pretrained(drafter_folder, output_loading_info=True)
    assert not any(loading_info.values())
    target = AutoModelForCausalLM.from_pretrained(target_folder)
    example = loop._plan.cache[1]
    anchor = 50

    hidden_states = target(torch.tensor([example.tokens[:anchor]]), output_hidden_states=True).hidden_states
    aux_hidden_states = torch.cat([hidden_states[layer + 1] for layer in oracle.target_layer_ids], dim=-1)
    cached = example.hidden_states[None, :anchor, :-1].flatten(2).float()
    torch.testing.assert_close(cached, aux_hidden_states, rtol=2**-8, atol=1e-4)

    block = torch.tensor([[example.tokens[anchor]] + [oracle.mask_token_id] * (oracle.block_size - 1)])
    positions = torch.arange(anchor + 5)[None]
    output = oracle(positions, noise_embedding=target.model.embed_tokens(block), target_hidden=cached)
    expected = target.lm_head(output)[0, 1:]
    ours = loop._loop.drafter.forward([example], [torch.tensor([anchor - 3, anchor])])
    logits = loop._loop.drafter.compute_logits(ours, torch.arange(272))[1]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


def test_the_dflash_package_gives_the_same_logits(train, loops, learnable_target, prompts, caches, tmp_path):
    out = tmp_path / "out"
    train(out, 3, block_size=4, prompts=prompts, cache=shared_cache(caches, "dflash", "bfloat16"))
    # The folder holds the best weights, and the loop its last ones.
    loops[-1]._loop.drafter.save(SimpleNamespace(path=out, write_atomically=lambda path, write: write(path)))
    compare_with_the_dflash_package(loops[-1], learnable_target, out)


@pytest.mark.parametrize("shape", [(54, 75), (300, 200), (128, 960)])
def test_an_update_keeps_its_singular_vectors_and_evens_out_its_singular_values(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape) * torch.logspace(0, -1, shape[1]) * 1e-4
    for band, update in zip(gradient.split(128), orthogonalize(gradient).split(128), strict=True):
        left, _, right = torch.linalg.svd(band, full_matrices=False)
        in_singular_basis = left.T @ update @ right.T
        singular_values = in_singular_basis.diag()
        torch.testing.assert_close(in_singular_basis, singular_values.diag(), rtol=0, atol=0.01)
        assert singular_values.min() > 0.6
        assert singular_values.max() < 1.25
