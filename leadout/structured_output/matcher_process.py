"""Runs each grammar in a process of its own, because a user's grammar can hang llguidance or crash it.

This file is run as a script, the fork server. It loads the tokenizer once, and forks for each grammar. It
imports nothing of leadout's and has no threads, so forking is quick and safe. protocol.py has the messages.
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
from llguidance.gbnf_to_lark import any_to_lark

_MAX_MEMORY_BYTES = 2 << 30  # for one grammar, with the tokenizer
_START_FAILURE = "its process could not be started"  # as in protocol.py


class Matcher:
    """Follows one reply through its grammar. A mask has a bit for each token, set if it may come next."""

    def __init__(self, tokenizer: LLTokenizer, vocab_size: int, grammar: str) -> None:
        self._end_tokens = tokenizer.eos_tokens
        self._vocab_size = vocab_size
        self._has_extra_tokens = tokenizer.vocab_size > vocab_size
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)

    def respond(
        self, emitted: Sequence[int], draft_tokens: Sequence[int], max_tokens: int
    ) -> tuple[list[int], list[bytes]] | str:
        """Consume the `emitted` tokens, and return (tokens that may follow, masks), or an error message.

        The tokens, at most `max_tokens`, are the draft tokens for as long as those are allowed, and then
        whatever the grammar forces. There is a mask before each of them, and one after the last.
        """
        self._matcher.consume_tokens(list(emitted))
        tokens: list[int] = []
        masks = [self._compute_mask()]
        while len(tokens) < max_tokens:
            token = _next_token(masks[-1], tokens, draft_tokens)
            if token is None or token in self._end_tokens:
                break
            tokens.append(token)
            self._matcher.consume_token(token)
            masks.append(self._compute_mask())
        self._matcher.rollback(len(tokens))
        error = self._matcher.get_error()
        if error:
            return error
        if self._has_extra_tokens and not all(any(mask) for mask in masks):
            return "it needs a token that the model does not have"
        return tokens, masks

    def _compute_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if not self._has_extra_tokens:
            return mask
        # The model has no logits for the tokenizer's last tokens, such as Gemma 3 1B's image token.
        allowed = int.from_bytes(mask, "little") & ((1 << self._vocab_size) - 1)
        num_words = (self._vocab_size + 31) // 32
        return allowed.to_bytes(4 * num_words, "little")


def _next_token(mask: bytes, chosen: list[int], draft_tokens: Sequence[int]) -> int | None:
    """Return the token that a mask forces, or else the next draft token, if that fits and is allowed."""
    allowed = int.from_bytes(mask, "little")
    if allowed.bit_count() == 1:
        return allowed.bit_length() - 1
    position = len(chosen)
    if position >= len(draft_tokens) or draft_tokens[:position] != chosen:
        return None
    if allowed >> draft_tokens[position] & 1:
        return draft_tokens[position]
    return None


def _convert_gbnf(grammar: str) -> str:
    """Convert to Lark each part of a grammar that a user wrote, which may be in GBNF."""
    if not grammar.startswith("{") or '"gbnf_or_lark"' not in grammar:
        return grammar
    parsed = json.loads(grammar)
    for part in parsed["grammars"]:
        if "gbnf_or_lark" in part:
            part["lark_grammar"] = any_to_lark(part.pop("gbnf_or_lark"))
    return json.dumps(parsed)


def _run_matcher(tokenizer: LLTokenizer, vocab_size: int, connection: Connection, arguments_fd: int) -> None:
    """Answer requests until the connection closes. One that takes too much CPU time ends the process."""
    with os.fdopen(arguments_fd, "rb") as file:
        grammar, request, limit_s = pickle.load(file)
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    try:
        grammar = _convert_gbnf(grammar)
    except Exception as error:  # the converter raises the base class
        connection.send(f"it is not GBNF, and has no rule named start to make it Lark: {error}")
        return
    matcher = Matcher(tokenizer, vocab_size, grammar)
    with suppress(EOFError, OSError):
        while True:
            connection.send(matcher.respond(*request))
            request = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, limit_s)


class ForkServer:
    """Forks a matcher process whenever it is sent a socket to answer on and a file of arguments."""

    def __init__(self, path: str, vocab_size: int, end_tokens: list[int]) -> None:
        self._path = Path(path)
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._clients = socket.socket(fileno=0)
        self._tokenizer: LLTokenizer | None = None
        self._unusable = ""  # why this model can have no grammars

    def serve(self) -> None:
        """Serve until the owner's end of the socket closes."""
        with suppress(OSError):  # the first grammar tries again, and reports it
            self._load_tokenizer()
        while True:
            _, descriptors, _, _ = socket.recv_fds(self._clients, 1, 2)
            if not descriptors:
                return
            with Connection(descriptors[0]) as connection, suppress(OSError):
                try:
                    self._load_tokenizer()
                    self._fork(connection, descriptors[1])
                except OSError as error:
                    connection.send(f"{_START_FAILURE}: {error.strerror}")
            os.close(descriptors[1])

    def _fork(self, connection: Connection, arguments_fd: int) -> None:
        if os.fork():
            return
        try:
            self._clients.close()
            connection.send(None)  # the acknowledgement
            if self._tokenizer is None:
                connection.send(self._unusable)
            else:
                _run_matcher(self._tokenizer, self._vocab_size, connection, arguments_fd)
        finally:
            os._exit(0)

    def _load_tokenizer(self) -> None:
        """Load the tokenizer, unless that is done. An OSError may pass, so the next call tries again."""
        if self._tokenizer is not None or self._unusable:
            return
        if self._path.parent.is_dir() and not self._path.exists():
            self._unusable = "this model has no tokenizer.json"
            return
        content = self._path.read_bytes()
        try:
            self._tokenizer = _build_tokenizer(content.decode(), self._vocab_size, self._end_tokens)
        except ValueError as error:
            self._unusable = f"llguidance cannot use this model's tokenizer.json: {error}"


def _build_tokenizer(text: str, vocab_size: int, end_tokens: list[int]) -> LLTokenizer:
    try:
        return LLTokenizer(text, vocab_size, end_tokens)
    except ValueError:
        # llguidance can pad a tokenizer to the model's size, but not cut it. `Matcher` cuts the masks.
        return LLTokenizer(text, None, end_tokens)


def _limit_resources() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child lingers as a zombie
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))


if __name__ == "__main__":
    _limit_resources()
    ForkServer(*json.loads(sys.argv[1])).serve()
