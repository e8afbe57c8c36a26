"""The markers with which each family of models sets reasoning and tool calls apart."""

from dataclasses import dataclass
from typing import Literal

ToolCallParser = Literal["hermes", "llama3_json", "qwen3_coder", "qwen3_xml", "gemma4", "openai"]
ReasoningParser = Literal["qwen3", "deepseek_r1", "gemma4", "openai_gptoss"]


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    switch: str = ""  # what the prompt holds when thinking is on


@dataclass(frozen=True)
class Calling:
    open: str
    close: str
    separator: str = ""  # between parallel calls
    quotes: tuple[str, str] = ('"', '"')  # between these, a marker is only text


THINK_TAGS = Thinking("<think>", "</think>")
GEMMA_THOUGHT = Thinking("<|channel>thought", "<channel|>", switch="<|think|>")
HARMONY_ANALYSIS = Thinking("<|channel|>analysis<|message|>", "<|end|>")

GEMMA_QUOTE = '<|"|>'
HERMES = Calling("<tool_call>", "</tool_call>", "\n")
QWEN_XML = Calling("<tool_call>", "</tool_call>", "\n", ("<parameter=", "</parameter>"))
GEMMA = Calling("<|tool_call>", "<tool_call|>", "", (GEMMA_QUOTE, GEMMA_QUOTE))
LLAMA = Calling("<|python_tag|>", "", "; ")  # the tag is optional, and the calls are the whole reply
HARMONY = Calling("to=functions.", "<|call|>")

# Each row is vLLM's names for a format, and the text that gives it away in a template. The first match wins.
_THINKING = (
    (HARMONY_ANALYSIS, ("openai_gptoss",), "<|channel|>"),
    (GEMMA_THOUGHT, ("gemma4",), "<|channel>"),
    (THINK_TAGS, ("qwen3", "deepseek_r1"), "think>"),
)
_CALLING = (
    (HARMONY, ("openai",), "<|channel|>"),
    (GEMMA, ("gemma4",), "<|tool_call>"),
    (QWEN_XML, ("qwen3_coder", "qwen3_xml"), "<parameter="),
    (HERMES, ("hermes",), "<tool_call>"),
    (LLAMA, ("llama3_json",), "<|start_header_id|>ipython"),
)


def thinking_format(template: str, name: ReasoningParser | None) -> Thinking | None:
    return next((it for it, names, sign in _THINKING if (name in names if name else sign in template)), None)


def calling_format(template: str, name: ToolCallParser | None) -> Calling | None:
    return next((it for it, names, sign in _CALLING if (name in names if name else sign in template)), None)
