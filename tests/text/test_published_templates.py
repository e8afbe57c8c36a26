"""Seeded properties of every published chat template: no message is lost, and any reply can be sent back."""

import itertools
import json
import random

import pytest

from leadout.text.chat import chat_prompt
from tests.real_models import chat_templates
from tests.text.families import (
    FAMILIES,
    USER,
    damaged_reply,
    parse_to_text,
    prompt,
    published_tokenizer,
    tool,
    written,
)

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "Text."}}}
TOOLS = [tool("f", PARAMETERS, description="Does it.")]
# TRL's own variants for training are left out. `make test` takes one template of each supported family.
QUICK = {*FAMILIES, "gemma3", "qwen2_5", "llama3", "mistral", "deepseekv3", "phi3", "smolvlm"}
TEMPLATES = [
    pytest.param(path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)
    for path in sorted(chat_templates().glob("*.jinja"))
    if "training" not in path.stem
]


def render(template, messages, with_tools):
    tokenizer = published_tokenizer(template)
    # A model whose calls cannot be parsed may still be shown tools.
    chat = chat_prompt(tokenizer, messages, tools=TOOLS if with_tools else None, tool_choice="none")
    return tokenizer.decode(chat.tokens, skip_special_tokens=False)


def random_conversation(rng):
    """Messages of every role in any order, and the words in them, each of which occurs once."""
    messages = []
    words = []
    call_ids = (f"call_{number}" for number in itertools.count())

    def new_word():
        words.append(f"word{len(words)}x")
        return words[-1]

    for _ in range(rng.randint(1, 7)):
        kind = rng.choice(
            ["system", "developer", "user", "user", "assistant", "tool", "empty", "call", "call"]
        )
        if kind == "empty":
            messages.append({"role": "assistant", "content": rng.choice([None, ""])})
        elif kind == "tool":
            messages.append({"role": "tool", "tool_call_id": "call_lost", "content": new_word()})
        elif kind == "call":
            message = {"role": "assistant", "content": None, "reasoning": rng.choice([None, "Hm."])}
            if rng.random() < 0.5:
                message["content"] = new_word()
            message["tool_calls"] = [
                {"id": next(call_ids), "function": {"name": "f", "arguments": json.dumps({"a": new_word()})}}
                for _ in range(rng.randint(1, 2))
            ]
            messages.append(message)
            for call in rng.sample(message["tool_calls"], len(message["tool_calls"])):
                if rng.random() < 0.85:
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": new_word()})
        else:
            messages.append({"role": kind, "content": new_word()})
    return messages, words


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_message_is_lost(template):
    rng = random.Random(template)
    for _ in range(60):
        messages, words = random_conversation(rng)
        text = render(template, messages, with_tools=rng.random() < 0.5)
        assert [word for word in words if word not in text] == [], (messages, text)


@pytest.fixture(scope="module")
def replies():
    """What the parser of each family makes of damaged replies, as the messages that a client sends back."""
    rng = random.Random(0)
    messages = []
    for name in FAMILIES:
        chat = prompt(name, tools=TOOLS)
        call = written(name, TOOLS, [("f", {"a": "x y"})])
        for _ in range(40):
            reply = damaged_reply(name, call, rng)
            reasoning, content, calls = parse_to_text(chat, reply[: rng.randint(0, 2 * len(reply))])
            tool_calls = [
                {
                    "id": f"call_{index}",
                    "type": "function",
                    "function": {"name": called, "arguments": arguments},
                }
                for index, (called, arguments) in enumerate(calls)
            ]
            message = {"content": content or None, "reasoning_content": reasoning, "tool_calls": tool_calls}
            messages.append({"role": "assistant"} | message)
    return messages


@pytest.mark.parametrize("template", TEMPLATES)
def test_any_reply_can_be_sent_back(template, replies):
    rng = random.Random(template)
    for reply in rng.sample(replies, 40):
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"result_of_{call['id']}"}
            for call in reply["tool_calls"]
        ]
        following = [*results, {"role": "user", "content": "Next."}]
        if results and rng.random() < 0.5:
            following = results
        text = render(template, [USER, reply, *following], with_tools=True)
        assert all(message["content"] in text for message in [USER, *following]), (reply, text)
