"""The markers with which each family of models sets reasoning and tool calls apart from its answer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

# The values of the settings `tool_call_parser` and `reasoning_parser`, which are vLLM's.
ToolCallParser = Literal["hermes", "llama3_json", "qwen3_coder", "qwen3_xml", "gemma4", "openai"]
ReasoningParser = Literal["qwen3", "deepseek_r1", "gemma4", "openai_gptoss"]


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around a model's reasoning."""

    parser_names: tuple[ReasoningParser, ...]
    signature: str  # text by which the format is recognized in a chat template
    open: str
    close: str
    switch: str = ""  # text that the prompt holds only when thinking is on


@dataclass(frozen=True)
class ToolCallFormat:
    """The markers around a model's tool call."""

    parser_names: tuple[ToolCallParser, ...]
    signature: str  # text by which the format is recognized in a chat template
    open: str
    close: str
    separator: str = ""  # between parallel calls


THINK_TAGS = ReasoningFormat(("qwen3", "deepseek_r1"), "think>", open="<think>", close="</think>")
GEMMA_THOUGHT = ReasoningFormat(
    ("gemma4",), "<|channel>", open="<|channel>thought", close="<channel|>", switch="<|think|>"
)
HARMONY_ANALYSIS = ReasoningFormat(
    ("openai_gptoss",), "<|channel|>", open="<|channel|>analysis<|message|>", close="<|end|>"
)

HERMES = ToolCallFormat(("hermes",), "<tool_call>", open="<tool_call>", close="</tool_call>", separator="\n")
QWEN_XML = ToolCallFormat(
    ("qwen3_coder", "qwen3_xml"), "<parameter=", open="<tool_call>", close="</tool_call>", separator="\n"
)
GEMMA = ToolCallFormat(("gemma4",), "<|tool_call>", open="<|tool_call>", close="<tool_call|>")
# Llama's opening tag is optional, and its calls are the whole reply.
LLAMA = ToolCallFormat(
    ("llama3_json",), "<|start_header_id|>ipython", open="<|python_tag|>", close="", separator="; "
)
HARMONY = ToolCallFormat(("openai",), "<|channel|>", open="to=functions.", close="<|call|>")

GEMMA_QUOTE = '<|"|>'  # on both sides of a string
# Jinja prints JSON's constants in Python's spelling, so models trained on its output write them too.
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}

# The order matters: a template in Qwen's XML format also holds Hermes's signature.
_REASONING_FORMATS = (HARMONY_ANALYSIS, GEMMA_THOUGHT, THINK_TAGS)
_TOOL_CALL_FORMATS = (HARMONY, GEMMA, QWEN_XML, HERMES, LLAMA)

_Format = TypeVar("_Format", ReasoningFormat, ToolCallFormat)


def find_reasoning_format(template: str, parser_name: ReasoningParser | None) -> ReasoningFormat | None:
    """Return the format with that parser name or, if no name is given, the one that the template uses."""
    return _find_format(_REASONING_FORMATS, template, parser_name)


def find_tool_call_format(template: str, parser_name: ToolCallParser | None) -> ToolCallFormat | None:
    """Return the format with that parser name or, if no name is given, the one that the template uses."""
    return _find_format(_TOOL_CALL_FORMATS, template, parser_name)


def _find_format(formats: Iterable[_Format], template: str, parser_name: str | None) -> _Format | None:
    for candidate in formats:
        if parser_name in candidate.parser_names:
            return candidate
        if parser_name is None and candidate.signature in template:
            return candidate
    return None
