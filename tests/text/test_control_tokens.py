"""Control tokens that are typed in a message stay text."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer
from typer.main import get_command

from leadout.cli import app
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.text.chat import chat_prompt
from leadout.text.control_tokens import ControlTokens
from tests.text.families import FAMILIES, USER, call_message, prompt, save_tokenizer, tokenizer, tool


def chat_holding(name, text, own_text):
    """A chat with `text` wherever a user or a tool can put it, and `own_text` in the other messages."""
    messages = [
        {"role": "system", "content": own_text},
        {"role": "user", "content": text},
        call_message([("f", {"a": text})]) | {"content": own_text},
        {"role": "tool", "tool_call_id": "id0", "content": text},
    ]
    return prompt(name, messages, tools=[tool("f", description=text)]).tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_no_message_can_add_a_control_token(name):
    family = FAMILIES[name]
    added = set(tokenizer(name).added_tokens.values())
    typed = "".join(f"{family.ends} {family.special} {family.added}".split())
    ends = "".join(family.ends.split())
    tokens = chat_holding(name, typed, ends)
    plain = chat_holding(name, "TYPED", "ENDS")
    assert [token for token in tokens if token in added] == [token for token in plain if token in added]
    expected = tokenizer(name).decode(plain, False).replace("TYPED", typed).replace("ENDS", ends)
    assert tokenizer(name).decode(tokens, False) == expected


def test_a_system_message_and_a_prefilled_reply_may_hold_markup():
    qwen = tokenizer("qwen3")
    assert (
        qwen.added_tokens["<tool_call>"]
        in prompt("qwen3", [{"role": "system", "content": "<tool_call>"}]).tokens
    )
    begun = prompt("gemma4", [{"role": "system", "content": "<|think|>"}, USER], chat_template_kwargs={})
    assert begun.tokens.count(tokenizer("gemma4").added_tokens["<|think|>"]) == 1


@pytest.mark.parametrize("allow", [False, True])
def test_a_setting_lets_control_tokens_through_and_a_raw_prompt_always_does(target, allow):
    settings = EngineSettings(target, allow_control_tokens=allow)
    loaded = ResolvedConfig.resolve(settings).target.tokenizer()
    typed = loaded.decode([loaded.end_token], skip_special_tokens=False)
    with_token = chat_prompt(loaded, [{"role": "user", "content": typed}]).tokens
    without = chat_prompt(loaded, [USER]).tokens
    assert with_token.count(loaded.end_token) == without.count(loaded.end_token) + allow
    assert loaded.encode(typed, add_special_tokens=False) == [loaded.end_token]


@pytest.fixture(scope="module", params=["first", "always"])
def sentencepiece_pair(request, tmp_path_factory):
    """A tokenizer that adds and strips spaces around control tokens, and the same without the token <b>."""
    pieces = ["<unk>", "▁", "a", "b", "<", ">", "e", "▁a", "a<", "b>"]
    pair = []
    for control in ["<e>", "<b>"], ["<e>"]:
        model = tokenizers.models.BPE(
            {piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("a", "<"), ("b", ">")]
        )
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=request.param)
        backend.add_special_tokens(
            [tokenizers.AddedToken(text, rstrip=True, normalized=False) for text in control]
        )
        pair.append(save_tokenizer(tmp_path_factory.mktemp("pieces"), backend))
    return pair


@given(texts=st.lists(st.lists(st.sampled_from(["a", " ", "<b>", "<"]), max_size=5).map("".join), max_size=3))
def test_escaped_text_is_encoded_as_if_it_were_no_token(sentencepiece_pair, texts):
    with_token, without_token = sentencepiece_pair
    escaped = "<e>".join(map(with_token.control_tokens.escape, texts))
    assert with_token.control_tokens.encode(escaped) == without_token.encode("<e>".join(texts))


def test_a_control_token_that_is_also_an_ordinary_piece_is_spelt_out(tmp_path):
    pieces = [("<unk>", 0.0), ("<e>", 0.0), ("<", -5.0), ("e", -5.0), (">", -5.0)]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.add_special_tokens(["<e>"])
    control = save_tokenizer(tmp_path, backend).control_tokens
    assert control.encode(control.escape("<e>") + "<e>") == [2, 3, 4, 1]


def test_a_tokenizer_that_is_written_in_python(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    python_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    control = ControlTokens(python_tokenizer, ["</s>"])
    tokens = control.encode(control.escape("a</s>") + "</s>")
    assert tokens == [*(byte + 3 for byte in b"a</s>"), python_tokenizer.eos_token_id]


def test_the_flag_that_allows_control_tokens_says_what_it_does():
    options = {option.name: option for option in get_command(app).commands["serve"].params}
    assert "control token" in options["allow_control_tokens"].help
