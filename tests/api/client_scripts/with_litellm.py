"""Runs a tool loop with LiteLLM, whole and then streamed, for each protocol, and prints the answers."""

import json

import litellm

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
QUESTION = {"role": "user", "content": "How is the weather?"}


def run_loop(model, stream):
    messages = [QUESTION]
    while True:
        response = litellm.completion(model=model, messages=messages, tools=TOOLS, stream=stream)
        if stream:
            response = litellm.stream_chunk_builder(list(response))
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            city = json.loads(call.function.arguments)["city"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"sun in {city}"})


def expect_error(error_type, **options):
    try:
        litellm.completion(**options)
    except error_type:
        return
    raise AssertionError(f"There was no {error_type.__name__}.")


for model in ("openai/tiny", "anthropic/tiny"):
    expect_error(litellm.AuthenticationError, model=model, messages=[QUESTION], api_key="wrong")
    expect_error(
        litellm.ContextWindowExceededError, model=model, messages=[{"role": "user", "content": "x" * 2**20}]
    )
models = ("openai/tiny", "openai/responses/tiny", "anthropic/tiny")
print(json.dumps([run_loop(model, stream) for model in models for stream in (False, True)]))
