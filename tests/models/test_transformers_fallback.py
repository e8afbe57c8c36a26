"""Decoders that have no family here, and run through transformers' own class."""

import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.models.transformers_fallback import _initialize_buffers
from leadout.models.transformers_kernels import KernelMode
from tests.families import edit_config, edit_tensors
from tests.passes import TOKENS, load, logits_of
from tests.real_models import DISTILGPT2, GPT2
from tests.tiny import END, save

SHAPE = {
    "vocab_size": 257,
    "hidden_size": 40,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END),
}
GROUPED = {"num_key_value_heads": 2, "sliding_window": 7}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0], "long_factor": [4.0] * 5}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
# By model type, how its config differs from SHAPE.
CLASSES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": GROUPED | {"head_dim": 12, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "phi3": GROUPED | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
    "gpt_neox": {"rotary_pct": 0.4},
    "olmo2": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "cohere": {"logit_scale": 0.3},
    "granite_swa": GROUPED,  # which has sinks
    "mixtral": GROUPED,
    "phimoe": GROUPED | {"lm_head_bias": True, "num_local_experts": 3},  # only its mask knows its window
    "minicpm3": LATENT | {"num_key_value_heads": 4},
}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def random_model(model_type, blur=0.0):
    """transformers' model with random weights, to which `blur` adds noise."""
    config = AutoConfig.for_model(model_type, **SHAPE | CLASSES[model_type])
    model = AutoModelForCausalLM.from_config(config, **EAGER).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        values = 0.25 * (torch.randn_like(weight) + blur * torch.randn_like(weight))
        is_norm = weight.ndim == 1 and name.endswith("weight")
        weight.copy_(1 + values if is_norm else values)
    return model


def generate(llm, prompts, **options):
    """Each reply's token ids, and how many draft tokens were accepted in all."""
    replies = llm.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True, **options), progress=False)
    return [reply.token_ids for reply in replies], sum(reply.speculation.accepted for reply in replies)


@pytest.mark.parametrize("model_type", CLASSES)
def test_logits_match_transformers_and_have_the_same_bits_in_any_pass(tmp_path, model_type):
    model = random_model(model_type)
    runner = load(save(model, tmp_path), max_num_seqs=1)
    logits = logits_of(runner)
    assert_close(logits, model(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0)
    assert torch.equal(logits_of(runner, (1, 2, 21)), logits)


def test_same_text_with_a_drafter_and_in_a_batch(tmp_path):
    target = save(random_model("gemma2").bfloat16(), tmp_path / "target")
    drafter = save(random_model("gemma2", blur=0.1).bfloat16(), tmp_path / "drafter")
    llm = LLM(target, speculative_config={"model": drafter}, max_num_batched_tokens=24)
    prompts = [TOKENS, TOKENS[:3], TOKENS[5:] * 2]
    for options in {"temperature": 0}, {"seed": 3}:
        alone = []
        for prompt in prompts:
            replies, _ = generate(llm, [prompt], block_size=0, **options)
            alone += replies
        together, accepted = generate(llm, prompts, block_size=4, **options)
        assert together == alone
        assert accepted > 0


@pytest.mark.parametrize(
    "function",
    [
        functional.silu,
        functional.gelu,
        functional.softplus,
        torch.sigmoid,
        torch.cos,
        lambda x: x.abs() ** 1.3,
        lambda x: x.mean(-1),
    ],
)
def test_torchs_elementwise_functions_and_reductions_become_batch_invariant(function):
    x = torch.randn(1, 301, 333, generator=torch.manual_seed(0))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with KernelMode(None, {}):
            together = function(x)
            alone = torch.cat([function(row) for row in x.split(1, dim=1)], dim=1)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together, alone)
    assert_close(together, function(x))


def test_a_file_in_gpt2s_published_layout_is_read_whole_and_held_once(tmp_path):
    model = random_model("gpt2")
    folder = save(model, tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 128, 128)}, file)
    assert_close(logits_of(load(folder)), model(torch.tensor([TOKENS])).logits[0], atol=2e-4, rtol=0)
    checkpoint = pickle.loads(pickle.dumps(ResolvedConfig.resolve(EngineSettings(folder)).target))
    assert checkpoint.cache_spec.weight_bytes == 4 * model.num_parameters()
    del tensors["h.1.ln_2.bias"]
    save_file(tensors, file)
    with pytest.raises(StartupError, match=r"lacks 1 of its tensors, such as transformer.h.1.ln_2.bias"):
        checkpoint.fetch_weights()


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    text = SHAPE | GROUPED | {"head_dim": 12}
    vision = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    model = AutoModelForCausalLM.from_config(config, **EAGER).eval().requires_grad_(False)
    assert_close(logits_of(load(save(model, tmp_path))), model(torch.tensor([TOKENS])).logits[0])


@pytest.mark.parametrize(
    ("model_type", "architecture", "keys", "message"),
    [
        ("t5", "T5ForConditionalGeneration", {}, "has the architecture T5.*supports Llama"),
        ("gpt2", "GPT2ForSequenceClassification", {}, "has the architecture GPT2ForSeq"),
        ("bart", "BartForCausalLM", {}, "needs an encoder"),
        ("mamba", "MambaForCausalLM", {}, "MambaForCausalLM has no family in leadout, and cannot run"),
        ("lfm2", "Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
        ("mpt", "MptForCausalLM", {}, "does not support transformers' attention interface"),
        ("doge", "DogeForCausalLM", {}, "a mask or a bias of its own"),
        ("bert", "BertLMHeadModel", {}, "not causal"),
    ],
)
def test_what_cannot_be_right_is_refused_before_any_weight_is_read(
    tmp_path, model_type, architecture, keys, message
):
    config = AutoConfig.for_model(model_type, architectures=[architecture], **SHAPE | keys)
    with pytest.raises(StartupError, match=message):
        ResolvedConfig.resolve(EngineSettings(save(config, tmp_path)))


def test_several_ranks_and_a_context_that_would_change_the_rope_frequencies_are_refused(tmp_path):
    folder = save(random_model("phi3"), tmp_path)
    with pytest.raises(StartupError, match=r"tensor_parallel_size 2 does not suit.*cannot be divided"):
        ResolvedConfig.resolve(EngineSettings(folder, tensor_parallel_size=2))
    with pytest.raises(StartupError, match=r"max_model_len.*64"):
        ResolvedConfig.resolve(EngineSettings(folder, max_model_len=65))


@pytest.mark.slow
def test_gpt2_with_distilgpt2_on_real_weights():
    llm = LLM(GPT2, speculative_config={"model": DISTILGPT2})
    prompts = ["The capital of France is", "def add(a, b):\n", "Once upon a time, " * 30]
    greedy, accepted = generate(llm, prompts, temperature=0, block_size=4)
    assert accepted > 15
    assert greedy == generate(llm, prompts, temperature=0, block_size=0)[0]
    assert generate(llm, prompts, seed=5, block_size=3)[0] == generate(llm, prompts, seed=5, block_size=0)[0]
    oracle = AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False)
    for reply in llm.generate(prompts, SamplingParams(max_tokens=20, temperature=0), progress=False):
        logits = oracle(torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]])).logits[0]
        logits = logits[-len(reply.token_ids) :]
        assert (logits.amax(-1) - logits[range(len(logits)), reply.token_ids]).max() < 1e-3


def test_what_the_class_ignores_may_be_stored_and_a_tied_head_that_differs_is_used(tmp_path, monkeypatch):
    model = random_model("gemma2")
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    target = ResolvedConfig.resolve(EngineSettings(save(model, tmp_path))).target
    edit_tensors(tmp_path, lambda old: old | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    target.fetch_weights()
    edit_tensors(tmp_path, lambda old: old | {"lm_head.weight": -old["model.embed_tokens.weight"]})
    edit_config(tmp_path, final_logit_softcapping=None)
    negated = logits_of(load(tmp_path))
    edit_tensors(tmp_path, lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"].clone()})
    assert torch.equal(negated, -logits_of(load(tmp_path)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_buffer_that_nothing_fills_is_refused(dtype):
    model = random_model("gpt2")
    model.transformer.register_buffer("table", torch.ones(3, dtype=dtype), persistent=False)
    with pytest.raises(NotImplementedError, match=r"nothing gives transformer\.table a value"):
        _initialize_buffers(model, torch.device("cpu"))
