import pytest
from transformers import AutoTokenizer

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import InvalidRequestError, StartupError
from leadout.loader.hub import Source
from leadout.text import formats
from leadout.text.chat import chat_prompt
from leadout.text.tokenizer import Tokenizer
from tests.real_models import SMALL, chat_templates
from tests.text.families import (
    FAMILIES,
    THINKERS,
    USER,
    call_message,
    prompt,
    prompt_text,
    published_tokenizer,
    tool,
    word_tokenizer,
)

TOOLS = [tool("weather", {"type": "object", "properties": {"city": {"type": "string"}}})]
RESULT = {"role": "tool", "tool_call_id": "id0", "content": "Sleet"}


def test_a_plain_chat_has_the_tokens_that_transformers_gives():
    folder = Source.resolve(SMALL, None).folder()
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    ours = chat_prompt(Tokenizer(folder), [{"role": "developer", "content": parts}, USER])
    assert ours.tokens == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "system", "content": "Be\nbrief."}, USER], add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_tools_and_their_history_reach_the_model(name):
    null = call_message([("weather", {"city": "Oslo"})])
    missing = {key: value for key, value in null.items() if key != "content"}
    text = prompt_text(name, [USER, null, RESULT], tools=TOOLS)
    assert text == prompt_text(name, [USER, missing, RESULT], tools=TOOLS)
    assert text.count("city") == 2 and "Oslo" in text and "Sleet" in text
    assert "None" not in text and '\\"' not in text
    plain = {"role": "assistant", "content": "Hi."}
    assert prompt_text(name, [USER, plain | {"tool_calls": []}, USER]) == prompt_text(
        name, [USER, plain, USER]
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_the_reasoning_behind_a_call_reaches_the_model(name, key):
    call = call_message([("weather", {"city": "Oslo"})]) | {key: "Ask the sky"}
    assert prompt_text(name, [USER, call, RESULT], tools=TOOLS).count("Ask the sky") == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_parallel_calls_and_their_results_reach_the_model(name):
    results = [RESULT | {"tool_call_id": "id1", "content": "Sun"}, RESULT]
    text = prompt_text(name, [USER, call_message([("f", {"a": "Oslo"}), ("g", {"a": "Rome"})]), *results])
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
    found = word_tokenizer(
        tmp_path, {"bos_token": "<s>"}, chat_template=str(chat_templates() / f"{template}.jinja")
    )
    assert (found.reasoning_format, found.tool_call_format) == (thinking, calls)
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
    assert (chosen.reasoning_format, chosen.tool_call_format) == (formats.GEMMA_THOUGHT, formats.QWEN_XML)


def test_bad_settings_are_refused_at_the_start(tmp_path):
    with pytest.raises(StartupError, match="tool_call_parser must be one of hermes"):
        EngineSettings("m", tool_call_parser="mistral")
    with pytest.raises(StartupError, match=r"readable file.*missing\.jinja"):
        word_tokenizer(tmp_path, chat_template="missing.jinja")
    with pytest.raises(StartupError, match="invalid at line 2"):
        word_tokenizer(tmp_path, chat_template="{{ messages }}\n{% if %}")


def with_arguments(arguments):
    return [USER, {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("name", "param", "value"),
    [
        ("qwen3", "messages", []),
        ("qwen3", "messages", [USER] * 4097),
        ("gptoss", "messages", [USER, call_message([("f", {})] * 4096)]),
        ("qwen3", "messages", ["Hi"]),
        ("qwen3", "messages", [{"role": "user"}]),
        ("qwen3", "messages", [{"role": "user", "content": "\ud800"}]),
        ("qwen3", "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        ("qwen3", "messages", with_arguments({"a": float("nan")})),
        ("qwen3", "messages", [USER, {"role": "assistant", "tool_calls": [{"function": {}}]}]),
        ("qwen3", "reasoning_effort", "frantic"),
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
    assert prompt_text("smollm2", begun).endswith("It is<|im_end|>\n<|im_start|>assistant\n")
    assert prompt_text("smollm2", begun, add_generation_prompt=False).endswith("It is<|im_end|>\n")
    assert prompt_text("smollm2", begun, continue_final_message=True).endswith("assistant\nIt is")
    with pytest.raises(InvalidRequestError, match="add_generation_prompt"):
        prompt("smollm2", begun, continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("arguments", ['{"text": "buy mi', "[1]", "[" * 5000, '{"a": "\\ud800"}'], ids=len)
def test_a_past_call_with_broken_arguments_is_shown_as_such(name, arguments):
    text = prompt_text(name, [*with_arguments(arguments), RESULT | {"tool_call_id": None}, USER])
    assert "INVALID_JSON" in text and arguments.split('"')[-1] in text and "Sleet" in text


@pytest.mark.parametrize("name", FAMILIES)
def test_several_system_messages_are_all_shown_and_a_late_one_keeps_its_place(name):
    opening = [{"role": "system", "content": "AAA"}, {"role": "developer", "content": "BBB"}, USER]
    text = prompt_text(name, [*opening, {"role": "system", "content": "CCC"}])
    assert text.index("AAA") < text.index("BBB") < text.index(USER["content"]) < text.index("CCC")
    assert text.startswith(prompt_text(name, opening).split(USER["content"])[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_turn_with_text_reasoning_and_a_call_can_be_sent_back(name):
    turn = call_message([("weather", {"city": "Oslo"})]) | {
        "content": "One moment",
        "reasoning": "Ask the sky",
    }
    during = prompt_text(name, [USER, turn, RESULT], tools=TOOLS)
    after = prompt_text(
        name, [USER, turn, RESULT, {"role": "assistant", "content": "Cold."}, USER], tools=TOOLS
    )
    for text in during, after:
        assert [text.count(word) for word in ("One moment", "Oslo", "Sleet")] == [1, 1, 1]
    assert "Ask the sky" in during or name not in THINKERS


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
def test_an_answer_that_mentions_the_close_of_reasoning_is_not_cut_there(name):
    text = prompt_text(name, [USER, {"role": "assistant", "content": "Write </think> last."}, USER])
    assert "Write </think> last." in text
    unparsed = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    assert "Hm." not in prompt_text(name, [USER, unparsed, USER])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gptoss"])
def test_reasoning_effort_sets_the_templates_switch_if_it_has_one(name):
    def text(effort, **variables):
        return prompt_text(name, reasoning_effort=effort, chat_template_kwargs=variables)

    assert text("none") == text(None, enable_thinking=False)
    assert text("medium") == text(None, enable_thinking=True)
    assert text("none", enable_thinking=True) == text("medium")
    assert (text("none") != text("medium")) == (name in THINKERS)


@pytest.mark.parametrize(
    ("template", "effort", "shown"),
    [
        ("gptoss", "none", "Reasoning: low"),
        ("gptoss", "high", "Reasoning: high"),
        ("gptoss", "xhigh", "Reasoning: high"),
        ("gptoss", "default", "Reasoning: medium"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"'),
    ],
)
def test_reasoning_effort_becomes_the_nearest_level_that_the_template_has(template, effort, shown):
    published = published_tokenizer(template)
    assert shown in published.decode(chat_prompt(published, [USER], reasoning_effort=effort).tokens)
