import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.errors import LeadoutError
from leadout.prompt_file import chat_body, read_prompts, stream_prompts

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    prompts=st.lists(st.text(min_size=1), min_size=1, max_size=4),
    encoding=st.sampled_from(ENCODINGS),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\r\n \t\r\n"]),
)
def test_json_lines_read_the_same_however_they_were_saved(tmp_path_factory, prompts, encoding, newline):
    text = newline.join(json.dumps({"turns": [prompt]}, ensure_ascii=False) for prompt in prompts) + newline
    path = saved(tmp_path_factory.getbasetemp(), "prompts.jsonl", text.encode(encoding))
    assert read_prompts(path) == [("", chat_body(prompt)) for prompt in prompts]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_one_prompt_a_line(tmp_path, encoding):
    path = saved(tmp_path, "prompts.txt", "[draft] café\r\n\r\n 猫\u2028dog \r\n".encode(encoding))
    assert read_prompts(path) == [("", chat_body("[draft] café")), ("", chat_body("猫\u2028dog"))]


def test_request_bodies_keep_their_settings_but_not_their_routing(tmp_path):
    logged = {"prompt": "a", "model": "m", "speculation": {}, "max_completion_tokens": 5, "seed": None}
    path = saved(tmp_path, "log", json.dumps(logged) + "\n" + json.dumps({"body": chat_body("b")}))
    assert read_prompts(path) == [("", {"prompt": "a", "max_tokens": 5}), ("", chat_body("b"))]


def test_sharegpt_is_cut_after_the_first_human_turn(tmp_path):
    turns = [{"from": who, "value": who} for who in ("system", "gpt", "human", "gpt", "human")]
    path = saved(tmp_path, "s.json", json.dumps([{"conversations": turns}, {"conversations": []}], indent=1))
    messages = [{"role": "system", "content": "system"}, {"role": "user", "content": "human"}]
    assert read_prompts(path) == [("", {"messages": messages})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\r\n\r\n{"prompt": ', "line 3: not valid JSON"),
        ("a.jsonl", 'oops\n{"prompt": "a"}', "line 1: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"messages": []}', "line 2: expected a prompt"),
        ("a.jsonl", '{"conversations": [7]}', "line 1: each turn"),
        ("a.jsonl", '{"conversations": [{"from": "humna", "value": "a"}]}', "line 1: each turn .*humna"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "a"}, 7]', "entry 2: expected a prompt"),
        ("a.txt", "tea\ncafé au lait".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", b"PK\x03\x04\x00\x00", "line 1: not UTF-8"),
        ("a.txt", "\ufeff\n \n", "holds no prompts"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(LeadoutError, match=message):
        read_prompts(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    "content",
    [
        '[{"prompt": "a"}, {"prompt": "b"}]',
        '\n [\n{"prompt": "a"},\n{"prompt": "b"},\n]\n',
        '[{"prompt": "a"}, {"prompt": "b"}',
        '{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}\n',
        '\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n',
    ],
    ids=["array", "trailing comma", "unclosed array", "from jq", "joined by cat"],
)
def test_json_opens_in_the_forms_that_tools_leave_it_in(tmp_path, content):
    assert read_prompts(saved(tmp_path, "a.json", content)) == [("", {"prompt": "a"}), ("", {"prompt": "b"})]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"a\ncaf\xe9\n\xef\xbf\xbd\n", "line 2: not UTF-8"),
        ("a\n\ufffd\n".encode("utf-16") + b"b", "the rest of the file is not UTF-8"),
    ],
    ids=["a bad byte", "truncated UTF-16"],
)
def test_undecodable_bytes_cost_only_their_own_line(tmp_path, content, problem):
    problems = []
    prompts = list(stream_prompts(saved(tmp_path, "a.txt", content), problems.append))
    assert [prompt.body for prompt in prompts] == [chat_body("a"), chat_body("\ufffd")]
    (reported,) = problems
    assert reported.startswith(problem)
