"""Runs each grammar in a process of its own, because a user's grammar can hang llguidance or crash it.

This file is run as a script. It loads the tokenizer once, and forks for each grammar. It imports nothing of
leadout's, and has no threads, so forking is quick and safe.
"""

import json
import os
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_MOST_BYTES = 2 << 30  # for one grammar, with the tokenizer

Masks = tuple[list[int], list[bytes]]  # some tokens, with a mask before each and one after the last


class Matcher:
    """A mask has a bit for each token, set if the grammar allows that token next."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._ends = tokenizer.eos_tokens
        self._matcher = LLMatcher(
            tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )

    def answer(self, emitted: Sequence[int], guesses: Sequence[int], most: int) -> Masks | str:
        """Moves on by `emitted`. Returns up to `most` tokens that could follow, or else what went wrong.

        They are the guesses for as long as those are allowed, and then whatever the grammar forces.
        """
        matcher, tokens = self._matcher, list[int]()
        matcher.consume_tokens(list(emitted))
        masks = [matcher.compute_bitmask()]
        while len(tokens) < most:
            allowed, at = int.from_bytes(masks[-1], "little"), len(tokens)
            if allowed.bit_count() == 1:
                token = allowed.bit_length() - 1
            elif at < len(guesses) and guesses[:at] == tokens and allowed >> guesses[at] & 1:
                token = guesses[at]
            else:
                break
            if token in self._ends:
                break
            tokens.append(token)
            matcher.consume_token(token)
            masks.append(matcher.compute_bitmask())
        matcher.rollback(len(tokens))
        return matcher.get_error() or (tokens, masks)


def _follow(tokenizer: LLTokenizer, line: Connection, opening: int) -> None:
    """Answers until the line closes. A question that takes too much CPU time ends the process."""
    with os.fdopen(opening, "rb") as file:
        grammar, question, limit_s = pickle.load(file)
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    matcher = Matcher(tokenizer, grammar)
    with suppress(EOFError, OSError):
        while True:
            line.send(matcher.answer(*question))
            question = line.recv()
            signal.setitimer(signal.ITIMER_PROF, limit_s)


def _serve(path: str, vocabulary: int, end_tokens: list[int]) -> None:
    """Each caller hands over a socket to answer on, and a file with its grammar and first question."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child lingers as a zombie
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    callers, tokenizer, fault = socket.socket(fileno=0), None, ""
    try:
        tokenizer = LLTokenizer(Path(path).read_text("utf-8"), vocabulary, end_tokens)
    except (OSError, ValueError) as error:
        fault = f"llguidance cannot use this model's tokenizer.json: {getattr(error, 'strerror', error)}"
    while descriptors := socket.recv_fds(callers, 1, 2)[1]:
        with Connection(descriptors[0]) as line, suppress(OSError):
            if tokenizer is None:
                line.send(fault)
            elif not os.fork():
                try:
                    callers.close()
                    _follow(tokenizer, line, descriptors[1])
                finally:
                    os._exit(0)
        os.close(descriptors[1])


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
