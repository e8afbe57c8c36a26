"""Each bad request gets a 4xx in OpenAI's shape that names the parameter, and harms no other."""

import json

import openai
import pytest

from tests.serving import finish

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
IMPOSSIBLE = {"type": "integer", "minimum": 2, "maximum": 1}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


SHARED = [
    ("temperature", -1),
    ("temperature", "hot"),
    ("top_p", -0.1),
    ("top_k", 2**70),
    ("min_p", 1.5),
    ("seed", 2**64),
    ("n", 0),
    ("n", 129),
    ("max_tokens", 0),
    ("min_tokens", -1),
    ("stop", ["a" * 1025]),
    ("stop", ["a"] * 65),
    ("stop_token_ids", [257]),
    ("logit_bias", {"257": 1}),
    ("logit_bias", {"a": 1}),
    ("logit_bias", {"1": "a"}),
    ("frequency_penalty", 2.5),
    ("repetition_penalty", 0),
    ("speculation", {"block_size": -1}),
    ("speculation", {"blocksize": 1}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", schema_format({}) | {"type": "json_object"}),
    ("response_format", schema_format(IMPOSSIBLE)),
    ("response_format", schema_format({"$ref": "#/nowhere"})),
    ("structured_outputs", {"regex": "("}),
    ("structured_outputs", {"choice": []}),
    ("structured_outputs", {}),
    ("best_of", 2),
    ("use_beam_search", True),
    ("bad_words", [""]),
    ("bad_words", ["a" * 1000 + str(number) for number in range(9)]),
    ("allowed_token_ids", [1]),
    ("truncate_prompt_tokens", 0),
    ("prompt_logprobs", 21),
    ("logit_bias", [1]),
    ("guided_regex", "("),
    ("prediction", {"type": "content", "content": [{"type": "image_url"}]}),
    ("stream_options", {"include_usge": True}),
    ("stop_sequences", ["a"]),
]
COMPLETIONS = [
    *(("prompt", prompt) for prompt in (None, "", [], [[]], [257], [-1], ["a", 1], "x" * 4096, ["a"] * 1025)),
    ("logprobs", 21),
    ("suffix", "a"),
]
CHAT = [
    ("messages", None),
    ("messages", []),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "robot", "content": "Hello"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("messages", [{"role": "user", "content": "x" * 8_000_000}]),
    ("top_logprobs", 2),
    ("max_completion_tokens", 0),
    ("tools", [{"type": "function"}]),
    ("tool_choice", "required"),
    ("reasoning_effort", "frantic"),
    ("previous_response_id", "resp_1"),
    ("functions", [{"name": "f"}]),
    ("chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
]


def refusal(server, path, body):
    status, text = server.call(path, body)
    error = json.loads(text)["error"]
    assert error["type"] == "invalid_request_error"
    assert 0 < len(error["message"]) <= 1000 and ".str" not in error["message"]
    return status, error["param"]


def brief(value):
    return str(value)[:30]


@pytest.mark.parametrize(("name", "value"), SHARED + COMPLETIONS, ids=brief)
def test_a_bad_option_of_a_completion(server, name, value):
    assert refusal(server, "/v1/completions", {"prompt": "a", name: value}) == (400, name)


@pytest.mark.parametrize(("name", "value"), SHARED + CHAT, ids=brief)
def test_a_bad_option_of_a_chat(server, name, value):
    assert refusal(server, "/v1/chat/completions", {"messages": HELLO, name: value}) == (400, name)


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (b"{", 400, None),
        (b"[]", 400, None),
        (b'{"prompt": "\xff"}', 400, "prompt"),
        (rb'{"prompt": "a", "stop": ["\ud800"]}', 400, "stop"),
        (rb'{"\ud800": 1}', 400, None),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "a", "logit_bias": {"1": NaN}}', 400, "logit_bias"),
        (b'{"prompt": "a", "seed": %s}' % (b"9" * 5000), 400, None),
        (b'{"prompt": "a", "metadata": %s}' % (b"[" * 5000 + b"]" * 5000), 400, None),
        ({"prompt": "a", "temperature" + "_" * 5000: 1}, 400, "temperature".ljust(100, "_")),
        ({"prompt": "a"} | {f"field_{number}": 1 for number in range(65)}, 400, None),
        (b'{"prompt": [%s1]}' % (b"1," * 2**20), 413, None),
        ({"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 4000}, 400, "logprobs"),
        ({"prompt": "a", "model": "m" * 5000}, 404, "model"),
        ({"prompt": ["a" * 4000] * 30, "echo": True, "logprobs": 20}, 400, "logprobs"),
        ({"prompt": ["a" * 4000] * 30, "prompt_logprobs": 20, "logprobs": 0}, 400, "prompt_logprobs"),
    ],
    ids=brief,
)
def test_a_bad_body(server, body, status, param):
    assert refusal(server, "/v1/completions", body) == (status, param)


@pytest.mark.parametrize(
    ("path", "mib"),
    [(f"/v1/{name}", 16) for name in ("completions", "chat/completions", "responses", "messages")]
    + [(path, 4) for path in ("/tokenize", "/detokenize", "/v1/messages/count_tokens")],
)
def test_a_body_over_the_limit(server, path, mib):
    status, body = server.post(path, b" " * ((mib << 20) + 1))
    assert (status, body["error"]["message"]) == (413, f"The body is larger than {mib} MiB.")
    assert server.post(path, b"[" * (2**20 + 1))[0] == 413


@pytest.mark.parametrize("length", [4096, 1_000_000])
def test_a_prompt_over_the_limit_has_the_code_that_clients_act_on(server, length):
    text = "x" * length
    bodies = {
        "/v1/completions": {"prompt": text},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
        "/v1/responses": {"input": text},
    }
    for path, body in bodies.items():
        status, refused = server.post(path, body)
        assert (status, refused["error"]["code"]) == (400, "context_length_exceeded")
        assert refused["error"]["param"] in body


def test_an_unknown_route_lists_the_real_ones(server):
    status, body = server.post("/v1/embeddings", {})
    assert status == 404
    for route in ("POST /v1/chat/completions", "POST /v1/responses", "POST /v1/messages", "GET /health"):
        assert route in body["error"]["message"]
    assert server.post("/v1/messages/batches", {})[1]["error"]["type"] == "not_found_error"
    assert server.call("/v1/responses")[0] == 405


def test_bad_tokenizing(server):
    assert refusal(server, "/tokenize", {}) == (400, "prompt")
    assert refusal(server, "/tokenize", {"prompt": "a", "model": "other"}) == (404, "model")
    assert refusal(server, "/detokenize", {"tokens": [2**40]}) == (400, "tokens")


def test_other_requests_carry_on_beside_bad_ones(server):
    expected = server.complete(max_tokens=150)
    stream = server.complete(max_tokens=150, stream=True)
    with pytest.raises(openai.NotFoundError, match="serves tiny"):
        server.client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError):
        server.complete(prompt=["fine", "x" * 4096])
    assert server.complete(best_of=1, user="u", logprobs=None).choices[0].finish_reason == "length"
    assert finish(stream)[0] == expected.choices[0].text
