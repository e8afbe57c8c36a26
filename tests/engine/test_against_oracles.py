"""Each drafter's logits, as the engine drives it, are its own package's. Equal text would prove nothing."""

import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from leadout import LLM, SamplingParams
from leadout.kernels.reference import gumbel_noise
from tests.drafters import BLOCK_SIZE, make_pair
from tests.families import SLIDING, WINDOW

rng = random.Random(0)
PROMPT = rng.choices(range(1, 257), k=150)  # longer than a window, a pass, and the buffer of hidden states
PARAMS = SamplingParams(temperature=2, seed=5, max_tokens=17, ignore_eos=True, block_size=BLOCK_SIZE)
ACCEPTED = [2, 0, BLOCK_SIZE, 1]
VLLM_KEYS = {
    "layer_types": None,
    "use_sliding_window": False,
    "sliding_window": None,
    "is_causal": None,
    "dflash_config": {
        "mask_token_id": 200,
        "target_layer_ids": [0, 1],
        "use_swa": True,
        "swa_window_size": WINDOW,
        "causal": True,
    },
}

CASES = {
    "dflash": ("dflash", "qwen3_5", {}),
    "dflash, never causal and capped": (
        "dflash",
        "llama",
        {
            "is_causal": False,
            "scale": 3.0,
            "nested": {"input_embedding_scale": 3.0, "output_multiplier": 2, "final_logit_softcapping": 5},
        },
    ),
    "dflash for gemma": ("dflash", "gemma4", {"scale": 54**0.5, "is_causal": True}),
    "dflash with vLLM's keys": (
        "dflash",
        "llama",
        {"layer_types": [SLIDING] * 2, "is_causal": True, "saved_keys": VLLM_KEYS},
    ),
    "dflash, speculators": ("speculators dflash", "llama", {"draft_vocab_size": 100}),
    "dflash 2": ("dflash2", "qwen3_5", {}),
    "dflash 2, speculators": ("speculators dflash2", "llama", {}),
    "dspark, DeepSeek": ("dspark", "qwen3", {"deepseek_layout": True}),
    "dspark, speculators": ("dspark", "llama", {"sample_from_anchor": False, "draft_vocab_size": 100}),
    "eagle3, original": ("eagle3", "llama", {"original": True}),
    "eagle3, speculators": ("eagle3", "qwen3_5", {"model_type": "qwen3", "norm_before_residual": True}),
    "eagle3, one norm": ("eagle3", "gpt_oss", {"norm_before_fc": True, "rows": 257}),
    "eagle3, a norm a tap": ("eagle3", "llama", {"fc_norm": True, "norm_output": True, "layers": 2}),
    "medusa": ("medusa", "llama", {}),
    "medusa, two blocks": ("medusa", "mistral", {"blocks": 2}),
    "mtp": ("mtp", "qwen3_5", {}),
    "mtp with experts": ("mtp", "qwen3_5_moe_text", {}),
    "assistant": ("assistant", "gemma4", {}),
    "assistant, unified": ("assistant", "gemma4_unified", {}),
    "assistant with clusters": (
        "assistant",
        "gemma4_small",
        {"use_ordered_embeddings": True, "num_centroids": 257, "centroid_intermediate_top_k": 30},
    ),
}


def rounds(llm, prompt, monkeypatch):
    """The reply, and the drafter's (tokens, draft, logits, confidences) in rounds as in ACCEPTED."""
    truth = prompt + llm.generate([prompt], replace(PARAMS, block_size=0, cache_salt="truth"))[0].token_ids
    drafter = llm._engine.speculator.drafter
    kernels = llm._engine.target.loaded.kernels
    submit, sample, seen, logits = drafter.submit, kernels.sample, [], []

    def watched(requests):
        logits.clear()
        submit(requests)
        drafter.collect(requests)
        (request,) = requests
        if request.block_size < BLOCK_SIZE or len(seen) == len(ACCEPTED):
            return
        right, known = ACCEPTED[len(seen)], len(request.sequence.tokens)
        seen.append((list(request.sequence.tokens), request.tokens, torch.cat(logits), request.confidences))
        told = [token if at < right else token + 1 for at, token in enumerate(truth[known:][:BLOCK_SIZE])]
        request.tokens = [token % 257 for token in told]
        drafter.batch.upload_drafts({request.sequence: request.tokens})

    with monkeypatch.context() as patch:
        patch.setattr(drafter, "submit", watched)
        patch.setattr(
            kernels, "sample", lambda rows, metadata: (logits.append(rows), sample(rows, metadata))[1]
        )
        (reply,) = llm.generate([prompt], PARAMS)
    assert prompt + reply.token_ids == truth
    assert [len(tokens) - len(prompt) for tokens, *_ in seen] == [1, 4, 5, 10]
    return reply, seen


@pytest.mark.parametrize("case", CASES)
def test_logits_at_first_after_rejections_and_after_a_prefix_hit(case, tmp_path, monkeypatch):
    kind, family, options = CASES[case]
    pair = make_pair(kind, family, tmp_path, **options)
    llm = LLM(pair.target, speculative_config=pair.speculative, max_model_len=256, max_num_batched_tokens=40)
    # The second parts from the first just where a page ends, so that a row that looks ahead would be stale.
    for prompt, hit in (PROMPT, False), ([*PROMPT[:144], 7, 8, 9], True), ([*PROMPT, 1, 2], True):
        reply, seen = rounds(llm, prompt, monkeypatch)
        assert bool(reply.cached_tokens) == hit
        for tokens, draft_tokens, logits, confidences in seen:
            expected = pair.oracle(tokens, draft_tokens)
            if kind == "dflash2":  # its package gives only probabilities
                assert_close(logits.log_softmax(1), expected, atol=1e-3, rtol=0)
            else:
                assert_close(logits, expected, atol=1e-3, rtol=0)
            if kind == "dspark":
                assert confidences == pytest.approx(pair.oracle.confidences[-1].tolist(), abs=1e-4)
            noise = torch.stack(
                [gumbel_noise(PARAMS.seed, len(tokens) + at, 257) for at in range(BLOCK_SIZE)]
            )
            assert draft_tokens == (logits / PARAMS.temperature + noise).argmax(1).tolist()
