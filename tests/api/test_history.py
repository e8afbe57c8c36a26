"""On every published template, Responses and Messages lose no message, and take back whatever they return."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout import SamplingParams
from leadout.api.protocols.adapter import ResponseContext
from leadout.api.protocols.anthropic.messages_body import MessagesBody
from leadout.api.protocols.responses.responses_body import ResponsesBody
from leadout.engine.reply import Reply
from leadout.engine.request import EngineOutput, Limits
from tests.text import families

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
QUESTION = {"role": "user", "content": "Go on."}

pytestmark = pytest.mark.parametrize("family", families.FAMILIES)


class Responses:
    def body(self, history):
        tools = [{"type": "function", "name": "note", "parameters": SCHEMA}]
        return ResponsesBody.parse(json.dumps({"input": history, "tools": tools}).encode())

    def call(self, call_id, text):
        arguments = json.dumps({"text": text})
        return {"type": "function_call", "call_id": call_id, "name": "note", "arguments": arguments}

    def result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def as_history(self, response):
        """A response as input, with the ids of its calls."""
        return response["output"], [item["call_id"] for item in response["output"] if "call_id" in item]


class Messages:
    def body(self, history):
        tools = [{"name": "note", "input_schema": SCHEMA}]
        return MessagesBody.parse(json.dumps({"messages": history, "tools": tools}).encode())

    def call(self, call_id, text):
        block = {"type": "tool_use", "id": call_id, "name": "note", "input": {"text": text}}
        return {"role": "assistant", "content": [block]}

    def result(self, call_id, text):
        return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}

    def as_history(self, response):
        """A response as input, with the ids of its calls."""
        call_ids = [block["id"] for block in response["content"] if block["type"] == "tool_use"]
        return [{"role": "assistant", "content": response["content"]}], call_ids


protocols = st.sampled_from([Responses(), Messages()])


def tokenize(family, body):
    (conversation,) = body.to_request().prompts
    return conversation.tokenize(families.tokenizer(family), limit=None)


def prompt_text(family, body):
    return families.tokenizer(family).decode(tokenize(family, body).tokens, skip_special_tokens=False)


def respond(family, body, tokens):
    """The whole response to a body, had the model written these tokens."""
    tokenizer = families.tokenizer(family)
    prompt = tokenize(family, body)
    params = SamplingParams()
    limits = Limits(vocabulary=10**6, context=10**6, end_tokens=frozenset())
    reply = Reply(limits.build_request(prompt.tokens, params), params, tokenizer, None, prompt.parser())
    writer = body.writer(ResponseContext("id", "tiny", [reply], tokenizer, limits.context))
    writer.collect({0: reply.add(EngineOutput(tokens, 0, False, "length", 0))})
    return json.loads(writer.whole())


@settings(max_examples=15)
@given(protocols, st.lists(st.sampled_from(["system", "user", "assistant", "call", "result"]), max_size=7))
def test_no_message_is_lost(family, protocol, kinds):
    history = []
    texts = [f"text-{index}-end" for index in range(len(kinds))]
    call_id = "of-no-call"
    for kind, text in zip(kinds, texts, strict=True):
        if kind == "call":
            call_id = f"call{len(history)}"
            history.append(protocol.call(call_id, text))
        elif kind == "result":
            history.append(protocol.result(call_id, text))
        else:
            history.append({"role": kind, "content": text})
    prompt = prompt_text(family, protocol.body([*history, QUESTION]))
    assert [text for text in texts if text not in prompt] == []


@settings(max_examples=15)
@given(protocols, st.text(max_size=8), st.data())
def test_any_reply_can_be_sent_back_wherever_it_was_cut(family, protocol, text, data):
    markers = families.FAMILIES[family]
    call = families.written(family, [families.tool("note", SCHEMA)], [("note", {"text": text})])
    pieces = [markers.thought.format(text), markers.answer.format(text), call, *markers.special.split()]
    written = "".join(data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=3)))
    tokens = families.tokenizer(family).encode(written, add_special_tokens=False)
    num_dropped = data.draw(st.integers(0, len(tokens)))
    response = respond(family, protocol.body([QUESTION]), tokens[: len(tokens) - num_dropped])

    turn, call_ids = protocol.as_history(response)
    results = [protocol.result(call_id, f"result-{call_id}") for call_id in call_ids]
    prompt = prompt_text(
        family, protocol.body([QUESTION, *turn, *results, {"role": "user", "content": "And then?"}])
    )
    assert "And then?" in prompt
    assert all(f"result-{call_id}" in prompt for call_id in call_ids)
