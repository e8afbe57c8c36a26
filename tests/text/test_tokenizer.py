import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from leadout.errors import ContextLengthError, InvalidRequestError, StartupError
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer
from tests.text.families import save_tokenizer, tokenizer, word_tokenizer


def test_a_model_with_only_a_sentencepiece_file(tmp_path):
    words = ["the quick brown fox jumps over the lazy dog"] * 20
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_prefix=tmp_path / "tokenizer", vocab_size=40, model_type="bpe"
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert Tokenizer(tmp_path).vocabulary.items() >= {theirs.id_to_piece(at): at for at in range(40)}.items()


@given(st.text("ab \t\n\x7f\xa0\xadéĠ▁你🙂"))
def test_a_tokens_bytes_add_up_to_the_text(text):
    qwen, text = tokenizer("qwen3"), f"<think>\n{text}<|im_end|>"
    assert b"".join(map(qwen.token_bytes, qwen.encode(text))) == text.encode()


def test_the_bytes_of_sentencepiece_and_padding_tokens(tmp_path):
    assert [*map(word_tokenizer(tmp_path).token_bytes, [1, 2, 99])] == [" é".encode(), b"\xe4", b""]


def test_a_prompt_far_over_the_limit_is_refused_from_its_beginning(monkeypatch):
    smol, read = tokenizer("smollm2"), []
    fits = " important" * 5000
    assert smol.encode(fits, limit=5000) == smol.encode(fits)
    encode = smol._tokenizer.encode
    monkeypatch.setattr(smol._tokenizer, "encode", lambda text: read.append(len(text)) or encode(text))
    with pytest.raises(ContextLengthError, match="maximum context length is 8192") as refusal:
        chat_prompt(smol, [{"role": "user", "content": "word " * 2_000_000}], limit=8192)
    assert refusal.value.param == "messages" and sum(read) < 100_000


def test_a_tokenizers_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    with pytest.raises(StartupError, match="trust_remote_code"):
        word_tokenizer(tmp_path, config)
    assert not ran.exists()
    word_tokenizer(tmp_path, config, trust_remote_code=True)
    assert ran.exists()


def code_tokenizer(folder, added=()):
    """A tokenizer with a token for each printable character, which adds a start token."""
    pieces = ["<s>", *map(chr, range(32, 127))]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [])
    )
    backend.add_special_tokens(["<s>"])
    backend.add_tokens(list(added))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = tokenizers.decoders.Fuse()
    return save_tokenizer(folder, backend, {"bos_token": "<s>"})


def test_a_prompt_that_begins_with_the_start_token_does_not_get_a_second(tmp_path):
    adding = code_tokenizer(tmp_path)
    assert adding.encode("a")[0] == 0
    assert adding.encode("<s>a") == adding.encode("a") == adding.encode("<s>a", add_special_tokens=False)
    assert adding.encode("<s><s>a").count(0) == 2
    assert adding.encode("<s><s>a", add_special_tokens=False).count(0) == 2


@pytest.mark.parametrize(
    "markers",
    [
        ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ],
)
def test_an_infill_prompt_holds_the_prefix_and_the_suffix_as_text(tmp_path, markers):
    coder = code_tokenizer(tmp_path, [*markers, "<|endoftext|>"])
    prefix, suffix, middle = markers
    tokens = coder.encode_infill(f"a = '{middle}", "'")
    assert coder.decode(tokens, skip_special_tokens=False) == f"<s>{prefix}a = '{middle}{suffix}'{middle}"
    ids = [coder.added_tokens[marker] for marker in markers]
    assert [token for token in tokens if token in ids] == ids
    assert coder.infill_end_tokens == {coder.added_tokens["<|endoftext|>"]}


def test_a_suffix_is_refused_for_a_model_with_no_infill_tokens(tmp_path):
    with pytest.raises(InvalidRequestError, match="infill tokens") as refusal:
        code_tokenizer(tmp_path).encode_infill("a", "b")
    assert refusal.value.param == "suffix"
