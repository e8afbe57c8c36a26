"""Decides which grammar holds a request's reply, and validates it."""

from leadout.structured_output.grammar import grammar_from_params
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.tool_grammar import reply_grammar
from leadout.text.chat import ChatPrompt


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
    whole = reply_grammar(chat, answer)
    if whole and whole != answer:
        matchers.validate(whole, param if answer else "tools")
    return whole
