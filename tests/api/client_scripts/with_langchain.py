"""Asks a server through LangChain, and prints what came back: `python with_langchain.py URL KEY BIAS`."""

import json
import sys

from langchain_openai import ChatOpenAI, OpenAI


def switch(on: bool) -> None:
    """Turns the light on or off."""


url, key, bias = sys.argv[1:]
settings = {"base_url": url, "api_key": key, "model": "tiny", "seed": 1}
chat = ChatOpenAI(**settings, max_tokens=20)
caller = ChatOpenAI(**settings, max_tokens=200, logit_bias=json.loads(bias))
answers = {
    "whole": chat.invoke("Hi").content,
    "streamed": "".join(chunk.content for chunk in chat.stream("Hi")),
    "calls": caller.bind_tools([switch], tool_choice="switch", strict=True).invoke("Hi").tool_calls,
    "batch": OpenAI(**settings, max_tokens=9, temperature=0).batch(["Once", "Twice"]),
}
print(json.dumps(answers))
