"""Fields and values that other servers accept: only what would give a wrong reply is refused."""

import json
import logging
import re

import pytest

from leadout.api import unknown_fields
from leadout.policy.admission import Decision
from tests.api.protocols import HELLO
from tests.api.scripted_backend import calling, thinking
from tests.tiny import byte_tokenizer

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def chat(server, **fields):
    status, body = server.post(CHAT, {"messages": HELLO, "seed": 1} | fields)
    assert status == 200, body
    return body


def complete(server, **fields):
    status, body = server.post(COMPLETIONS, {"prompt": "Once", "seed": 1} | fields)
    assert status == 200, body
    return body["choices"][0]


def essentials(request):
    return request.prompt, request.max_tokens, request.sampling, request.logits_options, request.grammar


def test_a_clients_own_field_is_ignored_and_its_name_logged_once(scripted, caplog, monkeypatch):
    monkeypatch.setattr(unknown_fields, "_logged_names", set())  # other tests may have filled it
    with caplog.at_level(logging.INFO, "leadout"):
        chat(scripted)
        for _ in range(2):
            chat(scripted, keep_alive="5m", reasoning_format="auto", **{"line\nbreak": "secret"})
    assert len({repr(essentials(request)) for request in scripted.backend.requests}) == 1
    assert caplog.text.count("keep_alive") == 1
    assert "line\\nbreak" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("name", "meant"),
    [("temprature", "temperature"), ("maxTokens", "max_tokens"), ("stops", "stop"), ("sede", "seed")],
)
def test_a_near_miss_is_refused_with_the_option_that_was_meant(scripted, name, meant):
    status, body = scripted.post(CHAT, {"messages": HELLO, name: 1})
    assert (status, body["error"]["param"]) == (400, name)
    assert f"Did you mean {meant}?" in body["error"]["message"]


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        (
            {
                "bad_words": [],
                "stop": "",
                "logit_bias": [],
                "tools": [],
                "tool_choice": "auto",
                "grammar": "",
            },
            {},
        ),
        ({"stop": [""], "add_special_tokens": True, "priority": 3, "typical_p": 1.0, "functions": []}, {}),
        ({"max_tokens": -1}, {}),
        ({"max_completion_tokens": -1, "max_tokens": 5}, {}),
        ({"stream_options": {"include_obfuscation": False, "vendor_flag": 1}}, {}),
        ({"max_tokens": 5.0, "top_k": 3.0}, {"max_tokens": 5, "top_k": 3}),
        ({"n_predict": 5, "repeat_penalty": 1.1}, {"max_tokens": 5, "repetition_penalty": 1.1}),
        ({"top_p": 0}, {"top_p": 1e-30}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"logit_bias": {"7": -1000}}, {"logit_bias": {"7": -100}}),
        ({"logit_bias": [[7, False], [8, 2]]}, {"logit_bias": {"7": -100, "8": 2}}),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"guided_json": {"type": "integer"}}, {"structured_outputs": {"json": {"type": "integer"}}}),
        ({"json_schema": {"type": "integer"}}, {"structured_outputs": {"json": {"type": "integer"}}}),
        ({"guided_grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
    ids=lambda fields: "+".join(fields),
)
def test_a_value_means_what_its_own_server_means_by_it(scripted, given, meaning):
    chat(scripted, **given)
    chat(scripted, **meaning)
    first, second = scripted.backend.requests
    assert essentials(first) == essentials(second)


def test_a_completion_can_have_no_limit_and_a_high_temperature(scripted):
    complete(scripted, max_tokens=-1, temperature=3, logprobs=False)
    (request,) = scripted.backend.requests
    assert (request.max_tokens, request.sampling.temperature, request.logprobs) == (2**17 - 4, 3, None)


def test_a_body_may_begin_with_a_byte_order_mark(scripted):
    assert scripted.call(COMPLETIONS, '{"prompt": "a"}'.encode("utf-8-sig"))[0] == 200


def test_a_huge_limit_gets_a_true_message(scripted):
    _, body = scripted.post(COMPLETIONS, {"prompt": "a", "max_tokens": 10**30})
    assert body["error"]["message"] == f"max_tokens must be an integer from 0 to {2**63 - 1}."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("json_schema", {"type": "integer"}),
        ("grammar", 'root ::= "a"'),
        ("n_predict", 5),
        ("repeat_penalty", 1.1),
        ("documents", [{"text": "a"}]),
        ("continue_final_message", True),
        ("output_format", {"type": "json_schema", "schema": {}}),
    ],
)
def test_another_routes_option_is_not_silently_dropped(scripted, name, value):
    status, body = scripted.post("/v1/responses", {"input": "Hello", name: value})
    assert (status, body["error"]["param"]) == (400, name)


def test_documents_that_the_template_would_not_show_are_refused(scripted):
    status, body = scripted.post(CHAT, {"messages": HELLO, "documents": [{"text": "a"}]})
    assert (status, body["error"]["param"]) == (400, "documents")
    chat(scripted, documents=[])


def test_structured_outputs_may_be_strict(scripted):
    unique = {"json": {"type": "array", "uniqueItems": True}}
    chat(scripted, structured_outputs=unique)
    status, body = scripted.post(CHAT, {"messages": HELLO, "structured_outputs": unique | {"strict": True}})
    assert (status, body["error"]["param"]) == (400, "structured_outputs")
    assert "uniqueItems" in body["error"]["message"]


def test_a_grammar_is_enforced(server):
    text = complete(server, structured_outputs={"grammar": 'root ::= "yes" | "no"'})["text"]
    assert text in ("yes", "no")


def test_bad_words_reach_the_engine_as_tokens(scripted):
    complete(scripted, bad_words=[" no", "\n"])
    encode = byte_tokenizer().encode
    assert set(scripted.backend.requests[0].logits_options.bad_words) == {
        tuple(encode("no")),
        tuple(encode("\n")),
    }


def test_a_prompt_is_truncated_from_the_left(scripted):
    assert complete(scripted, prompt="Once upon", truncate_prompt_tokens=4, echo=True)["text"] == "uponFine."
    complete(scripted, prompt="x" * 140_000 + "y", truncate_prompt_tokens=-1, max_tokens=10)
    short, long = scripted.backend.prompts
    assert (short, len(long), long[-1]) == ("upon", 2**17 - 10, "y")


def test_a_stop_string_can_be_kept(scripted):
    scripted.backend.replies = ["One. Two. Three."]
    assert complete(scripted, stop="Two", include_stop_str_in_output=True)["text"] == "One. Two"


def test_a_suffix_asks_for_the_middle(scripted):
    scripted.backend.replies = ["b<|fim_pad|>"]
    assert complete(scripted, prompt="a", suffix="c")["text"] == "b"
    assert scripted.backend.prompts == ["<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"]


def test_token_ids_are_returned_streamed_or_not(scripted):
    expected = byte_tokenizer().encode("Fine.<end>")
    whole = chat(scripted, return_token_ids=True)
    chunks = scripted.events(CHAT, {"messages": HELLO, "return_token_ids": True})
    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == scripted.backend.requests[0].prompt
    assert whole["choices"][0]["token_ids"] == expected
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])] == expected
    choice = complete(scripted, return_token_ids=True)
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (byte_tokenizer().encode("Once"), expected)


def test_prompt_logprobs_are_those_of_an_echo(server):
    listed = complete(server, prompt_logprobs=1, max_tokens=0)["prompt_logprobs"]
    echoed = complete(server, echo=True, logprobs=1, max_tokens=0)["logprobs"]["token_logprobs"]
    tokens = byte_tokenizer().encode("Once")
    assert listed[0] is None
    assert [
        entry[str(token)]["logprob"] for entry, token in zip(listed[1:], tokens[1:], strict=True)
    ] == echoed[1:]
    body = chat(server, prompt_logprobs=0, max_tokens=1)
    assert len(body["prompt_logprobs"]) == body["usage"]["prompt_tokens"]


def test_reasoning_is_counted_and_can_be_left_out(scripted):
    scripted.backend.replies = [thinking("Hmm.") + "Yes."] * 2
    whole = chat(scripted, include_reasoning=False)
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": "Yes."}
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] == len("<think>\nHmm.")
    assert "reasoning" not in json.dumps(
        scripted.events(CHAT, {"messages": HELLO, "include_reasoning": False})
    )


def test_the_first_chunk_waits_for_the_first_token(scripted):
    scripted.service.keep_alive_interval_s = 0.02
    scripted.backend.prefill_s = 0.1
    _, text = scripted.call(CHAT, {"messages": HELLO, "stream": True})
    assert re.match(
        r'(: keep-alive\n\n)+data: [^\n]*"role":"assistant"[^\n]*\n\ndata: [^\n]*"content":"F', text
    )


def test_a_calls_arguments_stream_and_join_to_the_whole(scripted):
    scripted.backend.replies = [calling("write", text="a long enough argument " * 3)] * 2
    scripted.backend.step_s = 0.001
    tools = [{"type": "function", "function": {"name": "write"}}]
    (call,) = chat(scripted, tools=tools)["choices"][0]["message"]["tool_calls"]
    chunks = scripted.events(CHAT, {"messages": HELLO, "tools": tools})
    first, *rest = [piece for chunk in chunks for piece in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert first["function"]["name"] == "write" and first["id"]
    assert len(rest) > 3 and all(piece.keys() == {"index", "function"} for piece in rest)
    assert (
        "".join(piece["function"]["arguments"] for piece in [first, *rest]) == call["function"]["arguments"]
    )
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


def test_a_prediction_is_reported_in_the_usage(scripted):
    parts = [{"type": "text", "text": "Fi"}, {"type": "text", "text": "ne!"}]
    body = chat(scripted, prediction={"type": "content", "content": parts}, return_token_sources=True)
    assert list(scripted.backend.requests[0].prediction) == byte_tokenizer().encode("Fine!")
    details = body["usage"]["completion_tokens_details"]
    assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (3, 3)
    assert body["choices"][0]["token_sources"] == ["target", "copy", "copy", "copy", "target", "target"]
    assert chat(scripted)["usage"]["completion_tokens_details"]["rejected_prediction_tokens"] == 0


def test_a_reply_that_was_admitted_in_bypass_and_then_copied_says_so(scripted, caplog):
    def counts():
        outcomes = [
            scripted.metric("spec_decode_num_requests_total", outcome=name)
            for name in ("speculated", "bypassed")
        ]
        return [*outcomes, scripted.metric("spec_decode_num_copied_tokens_total")]

    scripted.backend.decision = Decision(0, "drafting does not pay", "acceptance")
    scripted.backend.copied = True
    scripted.backend.replies = ["12345678"]
    before = counts()
    with caplog.at_level(logging.INFO, "leadout"):
        report = chat(scripted)["speculation"]
    assert report["summary"] == "6 of 6 draft tokens were accepted (6 copied), for 4.00 tokens a step"
    assert report["reason"] == "drafting does not pay (at admission only: the reply then speculated)"
    assert "copied=6 steps=2" in caplog.text
    bypassed = chat(scripted, speculation={"block_size": 0})["speculation"]
    assert (bypassed["summary"], bypassed["reason"]) == (
        "no draft tokens were verified",
        "drafting does not pay",
    )
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [1, 1, 6]
