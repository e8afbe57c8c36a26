"""Tokenizers that are built from GGUF metadata, against those that the files were converted from."""

import json
from functools import cache
from io import BytesIO
from pydoc_data.topics import topics

import pytest
import sentencepiece
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from leadout.loader.gguf.header import Header
from leadout.loader.gguf.tokenizer import build_tokenizer, end_tokens
from leadout.loader.hub import Source
from tests.loader.gguf_files import SAMPLES, rewrite
from tests.models.harness import resolve
from tests.real_models import SMALL

FRAGMENTS = ["the", " import", "  ", "\n\n", "\t", "123456", "'s", "'LL", "é", "日本", "🦙", " = ", "_x", " "]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)


def header_of(**keys):
    return Header("test", {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})


def built_from(**keys):
    return build_tokenizer(header_of(**keys))


@cache
def byte_level_pair():
    original = Tokenizer.from_file(str(Source.resolve(SMALL, None).folder() / "tokenizer.json"))
    model = json.loads(original.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    control = original.get_added_tokens_decoder()
    token_types = [
        TokenType.CONTROL if index in control else TokenType.NORMAL for index in range(len(tokens))
    ]
    merges = [" ".join(pair) for pair in model["merges"]]
    return original, built_from(
        model="gpt2", pre="smollm", tokens=tokens, token_type=token_types, merges=merges
    )


@cache
def sentencepiece_pair():
    """A model that is trained with Llama 2's options."""
    trained = BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["import"].splitlines() + topics["assignment"].splitlines()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(original.vocab_size())
    token_types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL]
    token_types += [TokenType.BYTE if original.is_byte(index) else TokenType.NORMAL for index in ids[3:]]
    tokens = [original.id_to_piece(index) for index in ids]
    scores = [original.get_score(index) for index in ids]
    return original, built_from(model="llama", tokens=tokens, scores=scores, token_type=token_types)


@given(texts)
def test_a_byte_level_tokenizer_gives_its_originals_tokens(text):
    original, ours = byte_level_pair()
    text = f"<|im_start|>{text}"
    assert ours.encode(text).ids == original.encode(text).ids


@given(texts.filter(lambda text: "\N{LOWER ONE EIGHTH BLOCK}" not in text))
def test_a_sentencepiece_tokenizer_gives_its_originals_tokens_and_the_text_back(text):
    original, ours = sentencepiece_pair()
    token_ids = ours.encode(text).ids
    assert token_ids == original.encode(text, add_bos=True)
    assert ours.decode(token_ids) == text


def test_transformers_does_not_put_its_own_idea_of_a_family_in_its_place(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = rewrite(SAMPLES / "qwen2.gguf", tmp_path / "model.gguf")
    tokenizer = resolve(path).target.tokenizer()
    decomposed = "e\N{COMBINING ACUTE ACCENT}"
    assert tokenizer.decode(tokenizer.encode(decomposed)) == decomposed


@pytest.mark.parametrize(
    ("adds_start_token", "template", "prompt"),
    [
        (True, "{{ messages[0].content }}", "<end>hi"),
        (True, "{{ bos_token + messages[0].content }}", "<end>hi"),
        (True, "<end>{{ messages[0].content }}", "<end>hi"),
        (False, "{{ messages[0].content }}", "hi"),
    ],
)
def test_a_chat_gets_one_start_token_if_the_file_asks(
    tmp_path, monkeypatch, adds_start_token, template, prompt
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    metadata = {
        "tokenizer.ggml.add_bos_token": adds_start_token,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.chat_template": template,
    }
    tokenizer = resolve(rewrite(SAMPLES / "llama.gguf", tmp_path / "model.gguf", metadata)).target.tokenizer()
    assert tokenizer.chat_template.render([{"role": "user", "content": "hi"}], [], {}) == prompt


def test_gemma_4_gets_a_start_token_whatever_the_file_says():
    keys = {"tokens": ["<unk>", "<bos>", "a"], "bos_token_id": 1, "add_space_prefix": False}
    assert built_from(model="gemma4", add_bos_token=False, **keys).encode("a").ids == [1, 2]


def test_an_end_marker_that_the_file_calls_a_normal_token_ends_a_reply():
    header = header_of(model="gpt2", pre="qwen2", tokens=["a", "</s>", "<|im_end|>"])
    assert end_tokens(header) == [2]
    assert build_tokenizer(header).encode("a<|im_end|>").ids == [0, 2]
