"""LoRA folders that peft has saved, against peft's own logits."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from leadout import LLM, StartupError
from tests.drafters import make_pair
from tests.engine.test_same_text import GREEDY, PROMPTS, tokens
from tests.families import edit_config, edit_tensors, random_model, randomise, save_family
from tests.loader.gguf_files import SAMPLES, quantizing, rewrite, save_source
from tests.models.harness import load, logits_of, oracle_logits, resolve
from tests.tiny import byte_tokenizer, quantize, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VARIANTS = {
    "plain": {},
    "ranks and alphas by module": {
        "use_rslora": True,
        "rank_pattern": {"layers.1.self_attn.q_proj": 2},
        "alpha_pattern": {"v_proj": 3, r"layers\.0\.mlp\..*": 20},
    },
    "dora": {"use_dora": True},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "embedding alone": {"target_modules": ["embed_tokens"]},
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "kept tied": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "biases": {"bias": "all"},
    "trainable tokens": {"trainable_token_indices": [3, 200, 77]},
}


@pytest.fixture(autouse=True)
def cache_of_its_own(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("leadout.loader.derived_folder.cache_home", tmp_path_factory.getbasetemp)


def save_adapter(base_folder, folder, added_tokens=(), **options):
    """Save an adapter whose trained tensors are random. Returns peft's model, which is not merged."""
    base = AutoModelForCausalLM.from_pretrained(base_folder, dtype=torch.float32)
    if added_tokens:
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(list(added_tokens), special_tokens=True)
        tokenizer.chat_template = "<new>{{ messages[0].content }}"
        tokenizer.save_pretrained(folder)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": PROJECTIONS, "r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | options
    model = get_peft_model(base, LoraConfig(**options)).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return model


def edit_adapter_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_pefts(tmp_path, variant, is_tied):
    base = save_family("qwen2", tmp_path / "base", tie_word_embeddings=is_tied)
    expected = oracle_logits(save_adapter(base, tmp_path / "adapter", **VARIANTS[variant]))
    assert_close(logits_of(load(tmp_path / "adapter")), expected, atol=2e-3, rtol=0)
    assert (expected - oracle_logits(random_model("qwen2", tie_word_embeddings=is_tied))).abs().max() > 0.1


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("options", [{}, {"trainable_token_indices": [257, 258]}, VARIANTS["saved modules"]])
def test_added_tokens_come_with_their_rows_and_the_adapters_template(tmp_path, options, is_tied):
    base = save_family("llama", tmp_path / "base", tie_word_embeddings=is_tied)
    expected = oracle_logits(save_adapter(base, tmp_path / "adapter", ["<new>", "<newer>"], **options))
    assert expected.shape[1] == 259
    assert_close(logits_of(load(tmp_path / "adapter")), expected, atol=2e-3, rtol=0)
    tokenizer = resolve(tmp_path / "adapter").target.tokenizer()
    assert tokenizer.encode("<newer>") == [258]
    assert tokenizer.template.startswith("<new>")


@pytest.mark.parametrize("variant", ["trainable tokens", "kept tied", "embedding alone"])
def test_a_tied_base_that_stores_its_head_too(tmp_path, variant):
    base = save_family("qwen3", tmp_path / "base", tie_word_embeddings=True)
    expected = oracle_logits(save_adapter(base, tmp_path / "adapter", **VARIANTS[variant]))
    edit_tensors(
        base, lambda stored: stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}
    )
    assert_close(logits_of(load(tmp_path / "adapter")), expected, atol=2e-3, rtol=0)


def test_a_base_that_stores_its_weights_transposed(tmp_path):
    config = GPT2Config(vocab_size=257, n_embd=24, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    base = save(randomise(GPT2LMHeadModel(config)), tmp_path / "base")
    model = save_adapter(base, tmp_path / "adapter", target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)
    assert_close(logits_of(load(tmp_path / "adapter")), oracle_logits(model), atol=2e-3, rtol=0)


def test_the_base_can_be_overridden_even_by_an_unquantized_gguf_file(tmp_path):
    base = save_source("llama", tmp_path / "base")
    expected = oracle_logits(save_adapter(base, tmp_path / "adapter"))
    shutil.rmtree(base)
    with pytest.raises(StartupError, match=r"base of the adapter .* There is no folder .* set base_model"):
        resolve(tmp_path / "adapter")
    runner = load(tmp_path / "adapter", base_model=str(SAMPLES / "llama.gguf"), dtype="float32")
    assert_close(logits_of(runner), expected, atol=2e-3, rtol=0)

    quantized = rewrite(SAMPLES / "llama.gguf", tmp_path / "q8.gguf", change=quantizing("Q8_0"))
    with pytest.raises(StartupError, match="stores quantized, so it cannot be merged exactly"):
        resolve(tmp_path / "adapter", base_model=quantized)


@pytest.mark.parametrize("added_tokens", [(), ["<new>"]])
@pytest.mark.parametrize("kind", ["draft_model", "dflash", "dspark", "eagle3", "medusa"])
def test_the_bases_drafter_still_works(tmp_path, kind, added_tokens):
    if kind == "draft_model":
        base = save_family("qwen3", tmp_path / "target")
        speculative_config = {"model": base}
    else:
        base, speculative_config, _ = make_pair(kind, "qwen3", tmp_path)
    save_adapter(base, tmp_path / "adapter", added_tokens)
    llm = LLM(str(tmp_path / "adapter"), speculative_config=speculative_config, max_model_len=256)
    prompts = [prompt + [257] * len(added_tokens) for prompt in PROMPTS]
    replies = llm.generate(prompts, replace(GREEDY, block_size=2))
    assert tokens(replies) == tokens(llm.generate(prompts, replace(GREEDY, block_size=0)))
    assert sum(reply.speculation.drafted for reply in replies) > 0


@pytest.fixture(scope="module")
def saved_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_adapter(save_family("llama", folder / "base"), folder / "adapter")
    return folder / "adapter"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "IA3 adapter, not LoRA.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, "is for SEQ_CLS"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights to pissa"),
        ({"a_setting_from_the_future": True}, "sets a_setting_from_the_future"),
        ({"lora_alpha": "large"}, "adapter_config.json .* is invalid"),
        ({"base_model_name_or_path": None}, "does not name its base. Set base_model"),
    ],
)
def test_a_variant_that_cannot_be_merged_is_refused(saved_adapter, tmp_path, change, message):
    edit_adapter_config(shutil.copytree(saved_adapter, tmp_path / "adapter"), **change)
    with pytest.raises(StartupError, match=message):
        resolve(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("make_base", "message"),
    [
        (lambda folder: save_family("llama", folder, hidden_size=48), "is for another base .* lora_"),
        (
            lambda folder: save_family("llama", folder, num_hidden_layers=1),
            "another base .* has no model.layers.1",
        ),
        (lambda folder: quantize(save_family("llama", folder), "channel"), "cannot be merged exactly"),
    ],
)
def test_a_base_that_does_not_suit_is_refused_before_its_weights_are_read(
    saved_adapter, tmp_path, make_base, message
):
    Path(make_base(tmp_path), "model.safetensors").unlink()
    with pytest.raises(StartupError, match=message):
        resolve(saved_adapter, base_model=str(tmp_path))


def test_a_bitsandbytes_base_is_blamed_and_not_its_adapter(saved_adapter, tmp_path):
    base = save_family("llama", tmp_path)
    edit_config(base, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(StartupError, match=r"base of the adapter .* Set base_model to the unquantized"):
        resolve(saved_adapter, base_model=base)


def test_base_model_is_only_for_an_adapter(saved_adapter):
    base = str(saved_adapter.with_name("base"))
    with pytest.raises(StartupError, match="is not a LoRA adapter"):
        resolve(base, base_model=base)


def test_a_change_to_the_adapter_or_to_its_base_is_another_model(saved_adapter, tmp_path):
    def identity():
        return resolve(adapter, base_model=base).with_fingerprint().target_identity

    adapter = shutil.copytree(saved_adapter, tmp_path / "adapter")
    base = save_family("llama", tmp_path / "base")
    identities = [identity()]
    save_family("llama", base, seed=1)
    identities.append(identity())
    edit_adapter_config(adapter, lora_alpha=7)
    assert len({*identities, identity()}) == 3
