"""When planned draft tokens give way to prompts, so that speculation does not delay a first token."""

# A shorter prompt rides in one pass beside the decodes, and is seldom among the slowest first tokens.
LONG_PROMPT_TOKENS = 128


def gives_way_to_prompts(drafter_works_ahead: bool, prompt_tokens: int) -> bool:
    """Whether a pass gets no planned draft tokens, while its prompts have `prompt_tokens` left to prefill.

    Draft tokens lengthen the pass that a first token is waiting for. A drafter with a GPU of its own is there
    for latency and never saves a target, so it gives up a little of its gain to leave first tokens alone.
    """
    return drafter_works_ahead and prompt_tokens >= LONG_PROMPT_TOKENS
