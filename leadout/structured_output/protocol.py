"""The messages that pass between the engine and a grammar's matcher process.

They are plain tuples, because the matcher process imports nothing of leadout's.
"""

from multiprocessing.connection import Connection

# The tokens emitted since the last request, the draft tokens to check, and the most tokens to return.
MaskRequest = tuple[list[int], list[int], int]
# The tokens that may follow (allowed draft tokens, then forced ones), and one bitmask more than there are
# tokens: one before each of them, and one after the last.
MaskResponse = tuple[list[int], list[bytes]]

_MAX_ERROR_LENGTH = 400  # characters


def receive_masks(connection: Connection) -> MaskResponse | str:
    """Wait for a matcher process's next response. A string is the reason why its grammar failed."""
    try:
        response = connection.recv()
    except (EOFError, OSError):
        # The process crashed, or ran out of CPU time or memory.
        return "it is too complex or too deeply nested"
    if isinstance(response, str) and response.startswith("NoExtension"):
        return "no text can satisfy it"
    return response


def summarize_error(cause: str) -> str:
    """Shorten one of llguidance's error messages to a single sentence on one line."""
    one_line = " ".join(cause.replace("<non-verbose/>", "").split())
    return one_line[:_MAX_ERROR_LENGTH].rstrip(".") + "."
