"""Each option through the `openai` client: speculating, it gives what the library gives with no drafter."""

import asyncio
import json
import re
import string

import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

from leadout import SamplingParams, StructuredOutputsParams
from tests.serving import eventually, finish
from tests.tiny import END, byte_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {"type": "object", "properties": {"unit": {"enum": ["°C", "°F"]}}, "required": ["unit"]}
UNIT["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": name, "parameters": UNIT}} for name in ("heat", "cool")]


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": HELLO, "seed": 1} | options)


def streamed(server, **options):
    """As the client itself puts the chunks together."""
    options = {"model": "tiny", "messages": HELLO, "seed": 1} | options
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("temperature", [0, 1])
def test_text_equals_the_library_at_every_block_size_streamed_or_not(server, llm, temperature):
    params = SamplingParams(temperature=temperature, seed=1, max_tokens=40, ignore_eos=True)
    (expected,) = llm.generate("Once", params)
    for block_size in *range(9), 50:
        whole = server.complete(block_size, temperature=temperature)
        streamed, report = finish(server.complete(block_size, temperature=temperature, stream=True))
        assert whole.choices[0].text == streamed == expected.text
        assert report == whole.speculation
        assert (report["method"], report["block_size"]) == ("draft_model", min(block_size, 8))
        assert (
            report["drafted_per_position"][:1] == []
            or report["drafted_per_position"][0] >= report["steps"] - 1
        )
        assert len(report["drafted_per_position"]) == min(block_size, 8)
        assert whole.usage.completion_tokens == 1 + report["steps"] + report["accepted"] == 40


def test_chat(server):
    options = {"model": "tiny", "seed": 3, "max_completion_tokens": 20}
    whole = server.client.chat.completions.create(messages=HELLO, **options)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    first, *middle, finishing, last = server.client.chat.completions.create(
        messages=in_parts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert first.choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == whole.choices[0].message.content
    assert finishing.choices[0].finish_reason == whole.choices[0].finish_reason
    assert (
        last.usage.prompt_tokens == whole.usage.prompt_tokens == len("user: Hello") + 1 + len("assistant: ")
    )
    assert (last.choices, last.speculation) == ([], whole.speculation)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_a_stop_string_in_the_middle_of_a_block(server):
    text = server.complete(0, max_tokens=200).choices[0].text
    stop = next(text[i : i + 2] for i in range(20, 100) if text[i : i + 2].isascii())
    replies = [server.complete(size, max_tokens=4000, stop=["never", stop]) for size in range(9)]
    assert {(r.choices[0].text, r.choices[0].finish_reason) for r in replies} == {
        (text.partition(stop)[0], "stop")
    }
    assert len({reply.usage.completion_tokens for reply in replies}) == 1
    eventually(server.idle)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "top_p": 0.9},
        {"min_p": 0.2},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -1.5},
        {"repetition_penalty": 1.7},
        {"logit_bias": {65: 4, 66: -100}},
        {"logit_bias": {END: 100}, "min_tokens": 9},
        {"logit_bias": {END: 6}, "ignore_eos": True, "skip_special_tokens": False},
        {"stop_token_ids": list(range(100, 120))},
        {"structured_outputs": {"regex": r"(é\d){3,9}"}},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"structured_outputs": {"json": UNIT}},
    ],
    ids=lambda options: "+".join(options),
)
def test_an_option_does_what_it_does_in_the_library(server, llm, options):
    def library(structured_outputs=None, **options):
        constraint = structured_outputs and StructuredOutputsParams(**structured_outputs)
        params = SamplingParams(seed=1, max_tokens=40, structured_outputs=constraint, **options)
        return llm.generate("Once", params, progress=False)[0]

    expected, body = library(**options), options | {"speculation": {"block_size": 5}}
    assert expected.text != library().text
    whole = server.complete(extra_body=body)
    assert whole.choices[0].text == finish(server.complete(extra_body=body, stream=True))[0] == expected.text
    assert whole.choices[0].finish_reason == expected.finish_reason
    assert whole.usage.completion_tokens == len(expected.token_ids)


def test_prompts_times_n(server, llm):
    prompts = ["Once", "Twice upon"]
    results = llm.generate(
        prompts, SamplingParams(n=3, seed=1, max_tokens=20, ignore_eos=True), progress=False
    )
    expected = [choice.text for result in results for choice in result.outputs]
    assert len(set(expected)) == 6
    for given in prompts, [result.prompt_token_ids for result in results]:
        whole = server.complete(3, given, n=3, max_tokens=20)
        assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (14, 120)
        assert 6 + whole.speculation["steps"] + whole.speculation["accepted"] == 120
    *chunks, last = server.complete(
        3, prompts, n=3, max_tokens=20, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(choice.text for choice in choices if choice.index == i) for i in range(6)] == expected
    assert sorted(choice.index for choice in choices if choice.finish_reason) == list(range(6))
    assert last.usage == whole.usage


def test_more_choices_than_the_queue_holds(server):
    choices = server.complete(0, ["a", "b", "c"], n=110, max_tokens=1).choices
    assert [(choice.index, choice.finish_reason) for choice in choices] == [(i, "length") for i in range(330)]


@pytest.mark.parametrize("max_tokens", [0, 12])
def test_echo_scores_the_prompt_as_transformers_does(server, target, max_tokens):
    prompt, options = (
        "A prompt of more than one page: é",
        {"echo": True, "logprobs": 2, "max_tokens": max_tokens},
    )
    tokens = byte_tokenizer().encode(prompt)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    truth = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    (choice,) = server.complete(4, prompt, **options).choices
    scores, count = choice.logprobs, len(tokens)
    assert choice.text.startswith(prompt) and len(scores.tokens) == count + max_tokens
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:count] == pytest.approx(
        truth[range(count - 1), tokens[1:]].tolist(), abs=0.02
    )
    assert [max(top.values()) for top in scores.top_logprobs[1:count]] == pytest.approx(
        truth.amax(-1).tolist(), abs=0.02
    )
    assert scores.tokens[count - 3 : count] == [" ", r"bytes:\xc3", r"bytes:\xa9"]
    assert scores.text_offset[count - 3 : count] == [31, 32, 32]

    parts = [chunk.choices[0] for chunk in server.complete(0, tokens, stream=True, **options)]
    assert "".join(part.text for part in parts) == choice.text
    for name, column in scores:
        assert [value for part in parts if part.logprobs for value in getattr(part.logprobs, name)] == column


def test_chat_logprobs_with_two_choices(server):
    options = {"n": 2, "logprobs": True, "top_logprobs": 3, "max_tokens": 25, "logit_bias": {str(END): -100}}
    whole = chat(server, **options, extra_body={"speculation": {"block_size": 0}})
    for choice, joined in zip(whole.choices, streamed(server, **options).choices, strict=True):
        entries = choice.logprobs.content
        assert (joined.message.content, joined.logprobs.content) == (choice.message.content, entries)
        spelt = bytes(byte for entry in entries for byte in entry.bytes)
        assert spelt.decode(errors="replace") == choice.message.content
        assert all(len(e.top_logprobs) == 3 and e.logprob <= e.top_logprobs[0].logprob < 0 for e in entries)


def test_response_formats(server):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        years: int = pydantic.Field(ge=0, le=99)

    parsed = server.client.chat.completions.parse(
        model="tiny",
        messages=HELLO,
        seed=1,
        response_format=Verdict,
        extra_body={"continue_final_message": True},
    )
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = {str(byte_tokenizer().encode(text)[0]): 20 for text in '"}'}
    anything = server.complete(logit_bias=closing, extra_body={"response_format": {"type": "json_object"}})
    assert isinstance(json.loads(anything.choices[0].text), dict)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "cool"}}])
def test_tool_calls(server, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 200}
    options["logit_bias"] = {str(byte_tokenizer().encode("h")[0]): -100}  # so no <think>, and no heat
    for reply in chat(server, **options), streamed(server, **options):
        (call,), finish_reason = reply.choices[0].message.tool_calls, reply.choices[0].finish_reason
        assert (call.function.name, finish_reason) == ("cool", "tool_calls")
        assert re.fullmatch(r"call_\w+", call.id) and not reply.choices[0].message.content
        jsonschema.validate(json.loads(call.function.arguments), UNIT)
    history = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]}, *HELLO]
    after = chat(server, messages=history, tools=TOOLS, tool_choice="none", max_tokens=3)
    assert after.choices[0].message.tool_calls is None


def test_reasoning_is_a_field_of_its_own(server, llm):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    (expected,) = llm.chat(HELLO, SamplingParams(seed=1, max_tokens=20), progress=False, **thinking)
    for ask in chat, streamed:
        message = ask(server, max_tokens=20, extra_body=thinking).choices[0].message
        assert message.reasoning == message.reasoning_content == expected.reasoning != ""
        assert not message.content


def test_tokenize_and_detokenize(server):
    tokenized = json.loads(server.call("/tokenize", {"prompt": "é<end>", "return_token_strs": True})[1])
    assert tokenized == {
        "count": 3,
        "max_model_len": 4096,
        "tokens": byte_tokenizer().encode("é<end>"),
        "token_strs": [r"bytes:\xc3", r"bytes:\xa9", "<end>"],
    }
    messages = [{"role": "developer", "content": "Be brief"}, *HELLO]
    tokens = json.loads(server.call("/tokenize", {"messages": messages})[1])["tokens"]
    text = json.loads(server.call("/detokenize", {"tokens": tokens})[1])["prompt"]
    assert text == "system: Be brief<end>user: Hello<end>assistant: "


def test_the_async_client_gets_the_same(server):
    cases = [
        {"n": 2, "presence_penalty": 1, "stop": ["a", "b"]},
        {"logprobs": True, "top_logprobs": 2},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "unit", "schema": UNIT}}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}, "min_p": 0.1}},
    ]

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key) as client:
            common = {"model": "tiny", "messages": HELLO, "seed": 1, "max_tokens": 30}
            create = client.chat.completions.create
            wholes = await asyncio.gather(*(create(**common, **case) for case in cases))
            options = {"continuous_usage_stats": True}
            return wholes, [
                chunk async for chunk in await create(**common, stream=True, stream_options=options)
            ]

    wholes, chunks = asyncio.run(ask_all())
    assert [whole.choices for whole in wholes] == [
        chat(server, max_tokens=30, **case).choices for case in cases
    ]
    plain, counts = chat(server, max_tokens=30), [chunk.usage.completion_tokens for chunk in chunks]
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    )
    assert counts == sorted(counts) and counts[-1] == plain.usage.completion_tokens


def test_an_old_file_as_prediction_gives_the_new_one_at_copying_speed(server):
    letters = {str(token): 100 for token in byte_tokenizer().encode(string.ascii_letters)}
    options = {"max_tokens": 300, "logit_bias": letters, "temperature": 2}
    new_file = chat(server, **options).choices[0].message.content
    old_file = new_file[:150] + "0123456789" + new_file[155:]
    reply = chat(server, **options, prediction={"type": "content", "content": old_file})
    assert reply.choices[0].message.content == new_file
    assert reply.speculation["steps"] <= 300 / 5
    details = reply.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == reply.speculation["copied"] > 200
    assert 0 < details.rejected_prediction_tokens < 30


def test_a_bad_word_is_never_written(server):
    letters = {str(token): 100 for token in byte_tokenizer().encode("ab")}
    assert "ab" in server.complete(logit_bias=letters).choices[0].text
    assert "ab" not in server.complete(logit_bias=letters, extra_body={"bad_words": ["ab"]}).choices[0].text
