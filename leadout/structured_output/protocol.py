"""The messages that pass between the engine and a grammar's matcher process.

They are plain tuples, because the matcher process imports nothing of leadout's.
"""

import re
from multiprocessing.connection import Connection

# The tokens emitted since the last request, the draft tokens to check, and the most tokens to return.
MaskRequest = tuple[list[int], list[int], int]
# The tokens that may follow (allowed draft tokens, then forced ones), and one bitmask more than there are
# tokens: one before each of them, and one after the last.
MaskResponse = tuple[list[int], list[bytes]]

# How an error begins when the fault is the server's and not the grammar's. matcher_process.py has a copy.
START_FAILURE = "its process could not be started"
TOO_COMPLEX = "it is too complex or too deeply nested"

_MAX_ERROR_LENGTH = 400  # characters
_QUOTED_SOURCE_LINE = re.compile(r"(?m)^ *(\d* \|.*|\^+ *)$")


def receive_acknowledgement(connection: Connection) -> str | None:
    """Wait for a matcher process's first message, which says that it runs. A string is why it does not.

    If the process dies after that message, its grammar is to blame.
    """
    try:
        return connection.recv()
    except (EOFError, OSError):
        return START_FAILURE


def receive_masks(connection: Connection) -> MaskResponse | str:
    """Wait for a matcher process's next response. A string is the reason why its grammar failed."""
    try:
        response = connection.recv()
    except (EOFError, OSError):
        # The process crashed, or ran out of CPU time or memory.
        return TOO_COMPLEX
    if isinstance(response, str) and response.startswith("NoExtension"):
        return "no text can satisfy it"
    return response


def summarize_error(cause: str) -> str:
    """Shorten one of llguidance's error messages to a single sentence on one line."""
    without_source = _QUOTED_SOURCE_LINE.sub("", cause).replace("<non-verbose/>", "")
    one_line = " ".join(without_source.split())
    return one_line[:_MAX_ERROR_LENGTH].rstrip(".") + "."
