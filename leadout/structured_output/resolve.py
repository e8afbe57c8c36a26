"""Decides which grammar holds a request's reply, and validates it."""

import re
from dataclasses import replace

from leadout.structured_output.grammar import TOO_LONG, grammar_error, grammar_from_params
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.protocol import TOO_COMPLEX, summarize_error
from leadout.structured_output.tool_grammar import reply_grammar, tool_error
from leadout.text.chat import ChatPrompt

_MAX_SEARCHES = 3  # for a tool at fault. Each compiles several grammars.
_POSITION = re.compile(r"\Aat \d+\(\d+\): ")  # in a grammar that the user never saw


def resolve_grammar(
    matchers: MatcherPool,
    params: StructuredOutputsParams | None,
    chat: ChatPrompt | None = None,
    param: str = "structured_outputs",
) -> str | None:
    """Return the validated grammar of a request's whole reply, or None if the reply is free.

    It blocks while the grammar is compiled. `param` is the sender's name for `params`, for errors.
    """
    answer = None
    if params:
        answer = grammar_from_params(params, param)
        matchers.validate(answer, param)
    if chat is None:
        return answer

    unchecked: set[str] = set()
    searches = 0
    while True:
        grammar = reply_grammar(chat, answer, unchecked)
        cause = matchers.find_error(grammar) if grammar else None
        if not cause:
            return grammar
        fault = None
        if cause not in (TOO_COMPLEX, TOO_LONG):  # these would make the search slow
            fault = _find_faulty_tool(matchers, chat, answer, unchecked)
        if not fault:
            raise grammar_error(param if answer else "tools", _POSITION.sub("", cause))
        name, cause = fault
        if name in chat.strict_tools:
            raise tool_error(name, summarize_error(_POSITION.sub("", cause)))
        unchecked.add(name)
        searches += 1
        if searches == _MAX_SEARCHES:
            unchecked.update(chat.reply_format.tools.keys() - chat.strict_tools)


def _find_faulty_tool(
    matchers: MatcherPool, chat: ChatPrompt, answer: str | None, unchecked: set[str]
) -> tuple[str, str] | None:
    """Find by bisection a tool whose schema does not compile. Return its name and the error."""

    def find_error(names: list[str]) -> str | None:
        tools = {name: chat.reply_format.tools[name] for name in names}
        reduced = replace(chat, reply_format=replace(chat.reply_format, tools=tools))
        grammar = reply_grammar(reduced, answer)
        return matchers.find_error(grammar) if grammar else None

    candidates = [name for name in chat.reply_format.tools if name not in unchecked]
    if not candidates:
        return None
    while len(candidates) > 1:
        middle = len(candidates) // 2
        first_half = candidates[:middle]
        candidates = first_half if find_error(first_half) else candidates[middle:]
    cause = find_error(candidates)
    if not cause:
        return None
    return candidates[0], cause
