import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import InvalidRequestError, StartupError
from leadout.loader.hub import Source
from leadout.text import formats
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer
from tests.real_models import SMALL, chat_templates
from tests.text.families import FAMILIES, USER, calling, prompt, tokenizer, tool

TOOLS = [tool("weather", {"type": "object", "properties": {"city": {"type": "string"}}})]
RESULT = {"role": "tool", "tool_call_id": "id0", "content": "Sleet"}


def text_of(name, messages, **options):
    return tokenizer(name).decode(prompt(name, messages, **options).tokens, skip_special_tokens=False)


def words(folder, config=(), **settings):
    """A tokenizer of the SentencePiece kind."""
    vocabulary = {"<unk>": 0, "▁é": 1, "<0xE4>": 2}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>")).save(
        str(folder / "tokenizer.json")
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **dict(config)})
    )
    return Tokenizer(folder, **settings)


def test_a_plain_chat_has_the_tokens_that_transformers_gives():
    folder = Source.resolve(SMALL, None).folder()
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    ours = chat_prompt(Tokenizer(folder), [{"role": "developer", "content": parts}, USER])
    assert ours.tokens == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "system", "content": "Be\nbrief."}, USER], add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_and_their_history_reach_the_model(name):
    null = calling([("weather", {"city": "Oslo"})])
    missing = {key: value for key, value in null.items() if key != "content"}
    text = text_of(name, [USER, null, RESULT], tools=TOOLS)
    assert text == text_of(name, [USER, missing, RESULT], tools=TOOLS)
    assert text.count("city") == 2 and "Oslo" in text and "Sleet" in text
    assert "None" not in text and '\\"' not in text
    plain = {"role": "assistant", "content": "Hi."}
    assert text_of(name, [USER, plain | {"tool_calls": []}, USER]) == text_of(name, [USER, plain, USER])


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_the_reasoning_behind_a_call_reaches_the_model(name, key):
    call = calling([("weather", {"city": "Oslo"})]) | {key: "Ask the sky"}
    assert text_of(name, [USER, call, RESULT], tools=TOOLS).count("Ask the sky") == 1


def test_a_schema_that_fans_out_is_refused_before_it_fills_the_memory():
    schema = {f"k{i}": 0 for i in range(1000)} | {"anyOf": [{"$ref": "#"}] * 1000}
    with pytest.raises(InvalidRequestError, match="too many alternatives"):
        prompt("gemma4", tools=[tool("f", schema)], tool_choice="required").grammar()


@pytest.mark.parametrize("name", FAMILIES)
def test_parallel_calls_and_their_results_reach_the_model(name):
    results = [RESULT | {"tool_call_id": "id1", "content": "Sun"}, RESULT]
    text = text_of(name, [USER, calling([("f", {"a": "Oslo"}), ("g", {"a": "Rome"})]), *results])
    assert all(text.count(word) == 1 for word in ("Oslo", "Sleet", "Rome", "Sun"))
    if not FAMILIES[name].parallel:
        assert text.index("Oslo") < text.index("Sleet") < text.index("Rome") < text.index("Sun")


@pytest.mark.parametrize(
    ("template", "thinking", "calls"),
    [
        ("llama3_2", None, formats.LLAMA),
        ("llama3", None, formats.HERMES),  # shows no tools, so the prompt explains them
        ("qwen2_5", None, formats.HERMES),
        ("qwen3", formats.THINK_TAGS, formats.HERMES),
        ("qwen3_5_nothink", formats.THINK_TAGS, formats.QWEN_XML),
        ("gemma4_v2", formats.GEMMA_THOUGHT, formats.GEMMA),
        ("gptoss", formats.HARMONY_ANALYSIS, formats.HARMONY),
        ("mistral_medium_3_5", None, None),
    ],
)
def test_formats_are_detected(tmp_path, template, thinking, calls):
    found = words(tmp_path, {"bos_token": "<s>"}, chat_template=str(chat_templates() / f"{template}.jinja"))
    assert (found.thinking, found.calling) == (thinking, calls)
    if not calls:
        with pytest.raises(InvalidRequestError, match="tool_call_parser"):
            chat_prompt(found, [USER], tools=TOOLS)


def test_settings_override_what_is_detected(target):
    template = "<think><tool_call>{{ messages[0].content }}"
    settings = EngineSettings(
        target, chat_template=template, tool_call_parser="qwen3_xml", reasoning_parser="gemma4"
    )
    chosen = ResolvedConfig.resolve(settings).target.tokenizer()
    assert chosen.decode(chat_prompt(chosen, [USER]).tokens) == "<think><tool_call>Go on."
    assert (chosen.thinking, chosen.calling) == (formats.GEMMA_THOUGHT, formats.QWEN_XML)


def test_bad_settings_are_refused_at_the_start(tmp_path):
    with pytest.raises(StartupError, match="tool_call_parser must be one of hermes"):
        EngineSettings("m", tool_call_parser="mistral")
    with pytest.raises(StartupError, match=r"readable file.*missing\.jinja"):
        words(tmp_path, chat_template="missing.jinja")
    with pytest.raises(StartupError, match="invalid at line 2"):
        words(tmp_path, chat_template="{{ messages }}\n{% if %}")


def test_a_tokenizers_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(ran)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    with pytest.raises(StartupError, match="trust_remote_code"):
        words(tmp_path, config)
    assert not ran.exists()
    words(tmp_path, config, trust_remote_code=True)
    assert ran.exists()


def with_arguments(arguments):
    return [USER, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("name", "param", "value"),
    [
        ("qwen3", "messages", []),
        ("qwen3", "messages", [USER] * 4097),
        ("gptoss", "messages", [USER, calling([("f", {})] * 4096)]),
        ("qwen3", "messages", ["Hi"]),
        ("qwen3", "messages", [{"role": "user"}]),
        ("qwen3", "messages", [{"role": "user", "content": "\ud800"}]),
        ("qwen3", "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        ("qwen3", "messages", with_arguments("{")),
        ("qwen3", "messages", with_arguments("[1]")),
        ("qwen3", "messages", with_arguments("[" * 5000)),
        ("qwen3_5_think", "messages", [USER, {"role": "system", "content": "Late."}]),
        ("smollm2", "messages", [USER, {"role": "assistant", "content": None}]),
        ("gptoss", "messages", [RESULT]),
        ("qwen3", "tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("qwen3", "tools", [tool('a"b')]),
        ("qwen3", "tools", [tool("f"), tool("f")]),
        ("qwen3", "tools", [tool("f", {"type": "array"})]),
        ("qwen3", "tools", [tool("f", description="\ud800")]),
        ("gptoss", "tools", [tool("f", description=1)]),
        ("qwen3", "tool_choice", "required"),
        ("qwen3", "tool_choice", tool("absent")),
        ("qwen3", "tool_choice", {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [1]}}),
        ("llama3_1", "chat_template_kwargs", {"date_string": 1}),
        ("llama3_1", "chat_template_kwargs", {"date_string": "\ud800"}),
        ("qwen3", "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("qwen3", "chat_template_kwargs", {"tokenize": True}),
        ("qwen3", "chat_template_kwargs", {"messages": []}),
        ("qwen3", "chat_template_kwargs", {"add_generation_prompt": False}),
    ],
)
def test_bad_input_is_refused_by_name(name, param, value):
    with pytest.raises(InvalidRequestError) as refusal:
        prompt(name, **{param: value})
    assert refusal.value.param == param
    str(refusal.value).encode()


def test_the_prompt_ends_as_asked():
    begun = [USER, {"role": "assistant", "content": "It is"}]
    assert text_of("smollm2", begun).endswith("It is<|im_end|>\n<|im_start|>assistant\n")
    assert text_of("smollm2", begun, add_generation_prompt=False).endswith("It is<|im_end|>\n")
    assert text_of("smollm2", begun, continue_final_message=True).endswith("assistant\nIt is")
    with pytest.raises(InvalidRequestError, match="add_generation_prompt"):
        prompt("smollm2", begun, continue_final_message=True, add_generation_prompt=True)


@given(st.text("ab \t\n\x7f\xa0\xadéĠ▁你🙂"))
def test_a_tokens_bytes_add_up_to_the_text(text):
    qwen, text = tokenizer("qwen3"), f"<think>\n{text}<|im_end|>"
    assert b"".join(map(qwen.token_bytes, qwen.encode(text))) == text.encode()


def test_the_bytes_of_sentencepiece_and_padding_tokens(tmp_path):
    assert [*map(words(tmp_path).token_bytes, [1, 2, 99])] == [" é".encode(), b"\xe4", b""]


def test_a_prompt_far_over_the_limit_is_refused_from_its_beginning(monkeypatch):
    smol, read = tokenizer("smollm2"), []
    fits = " important" * 5000
    assert smol.encode(fits, limit=5000) == smol.encode(fits)
    encode = smol._tokenizer.encode
    monkeypatch.setattr(smol._tokenizer, "encode", lambda text: read.append(len(text)) or encode(text))
    with pytest.raises(InvalidRequestError, match="maximum context length is 8192") as refusal:
        chat_prompt(smol, [{"role": "user", "content": "word " * 2_000_000}], limit=8192)
    assert refusal.value.param == "messages" and sum(read) < 100_000
