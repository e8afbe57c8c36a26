"""Llama against transformers: tiny variants by their logits, and real weights by their text."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.reference import ReferenceKernels
from tests.direct_passes import logits_after
from tests.real_models import LARGE, MEDIUM, SMALL
from tests.tiny import random_llama, save

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
NEAR_TIE = 0.02  # in logits; the cache is float16


@pytest.mark.parametrize(
    "kernels", [CpuKernels(), ReferenceKernels(torch.device("cpu"))], ids=["cpu", "reference"]
)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ({}, torch.float32),
        ({}, torch.bfloat16),
        ({"tie_word_embeddings": True}, torch.float16),
        ({"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}, torch.float32),
        ({"rope_parameters": LLAMA_3_ROPE}, torch.float32),
        ({"rope_parameters": YARN}, torch.float32),
    ],
)
def test_logits_by_prefill_decode_and_verification(tmp_path, kernels, shape, dtype):
    folder = save(random_llama(**shape).to(dtype), tmp_path, max_shard_size="30KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    tokens = torch.randint(257, [60], generator=torch.manual_seed(0)).tolist()
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = oracle(torch.tensor([tokens])).logits[0]

    resolved = ResolvedConfig.resolve(EngineSettings(folder, max_num_seqs=1))
    runner, cache, rows = ModelRunner.load(resolved, resolved.target, kernels), SequenceCache(tokens), []
    for size, rejected in (25, 0), (17, 0), (1, 0), (3, 5), (1, 8), (13, 0):
        run = tokens[cache.num_computed : cache.num_computed + size] + [7] * rejected
        runner.pool.reserve(cache, cache.num_computed + len(run))
        rows.append(logits_after(runner, cache, run)[:size])
        runner.pool.commit(cache, cache.num_computed + size)
    assert_close(torch.cat(rows), expected, atol=2e-4 if dtype == torch.float32 else 0.03, rtol=0)


def texts(replies):
    return [reply.text for reply in replies]


@pytest.mark.parametrize("name", [MEDIUM, pytest.param(LARGE, marks=pytest.mark.slow)])
def test_greedy_text_on_real_weights(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    questions = ["Write a Python function that adds two numbers.", "Why is the sky blue?", "Say 你好 and 🙂."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    llm = LLM(name, speculative_config={"model": SMALL}, max_model_len=256, cpu_activation_dtype="float32")

    def generate(**options):
        return llm.generate(prompts, SamplingParams(max_tokens=24, **options), progress=False)

    replies = generate(temperature=0, block_size=4)
    assert sum(reply.speculation.accepted for reply in replies) > 15
    assert texts(replies) == texts(generate(temperature=0, block_size=0))
    assert texts(generate(seed=5)) == texts(generate(seed=5, block_size=0))

    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for reply in replies:
        with torch.no_grad():
            logits = oracle(torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])).logits
        logits = logits[0, -len(reply.token_ids) :]
        assert (logits.amax(-1) - logits[range(len(logits)), reply.token_ids]).max() < NEAR_TIE
        assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)


def test_bfloat16_activations_keep_the_same_text_and_err_less_than_transformers_in_bfloat16():
    llm = LLM(
        SMALL, speculative_config={"method": "ngram"}, max_model_len=256, cpu_activation_dtype="bfloat16"
    )
    prompt = "def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n    return a - b\n\n\ndef"

    def generate(block_size):
        params = SamplingParams(max_tokens=48, seed=5, temperature=0.5, logprobs=0, block_size=block_size)
        return llm.generate([prompt], params, progress=False)[0]

    reply = generate(4)
    assert reply.speculation.accepted > 0
    assert reply.logprobs == generate(0).logprobs

    def oracle_logprobs(dtype):
        oracle = AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype)
        with torch.no_grad():
            logits = oracle(torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])).logits
        logprobs = logits[0, -len(reply.token_ids) :].float().log_softmax(-1)
        return logprobs[range(len(logprobs)), reply.token_ids]

    exact = oracle_logprobs(torch.float32)
    ours = torch.tensor(
        [step[token].logprob for step, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    )
    assert (ours - exact).abs().mean() < (oracle_logprobs(torch.bfloat16) - exact).abs().mean()
