"""Reads a prompt file: request bodies, a Router's recording, Spec-Bench, ShareGPT or one prompt a line."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TextIO

from leadout.errors import LeadoutError

Body = dict[str, Any]  # of an OpenAI request
ErrorHandler = Callable[[str], object]

_RECORDING_VERSION = 1  # as api/recorder.py writes it
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_SHAREGPT_ASSISTANTS = {"gpt", "assistant", "chatgpt", "bing", "bard"}
# Whoever replays a request chooses these, whatever the logged request said.
_DROPPED_FIELDS = {
    "category",
    "model",
    "stream",
    "stream_options",
    "speculation",
    "cache_salt",
    "cache_prompt",
}

_HEAD_BYTES = 1 << 18
_STARTS_LIKE_JSON = re.compile(r'\[?\s*\{\s*"')
_STARTS_LIKE_MULTILINE_JSON = re.compile(r"\[|\{[ \t]*\n")
_BEFORE_FIRST_ENTRY = re.compile(r"\s*\[?")
_ENTRY_START = re.compile(r"[^\s,\]]")

# "surrogateescape" turns each byte that cannot be decoded into one of these surrogates.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NOT_TEXT_MESSAGE = "not UTF-8 or UTF-16 text; save the file as UTF-8"


class Prompt(NamedTuple):
    location: str  # in the file, as "line 3" or "entry 3"
    category: str  # empty if it has none
    body: Body
    reply: Body | None  # only a Router's recording has one


def chat_body(prompt: str) -> Body:
    """The body of a chat request with one user message."""
    return {"messages": [{"role": "user", "content": prompt}]}


def read_prompts(path: Path) -> list[tuple[str, Body]]:
    """Return each prompt's category and request body. A broken record or an empty file is an error."""

    def refuse(problem: str) -> NoReturn:
        raise LeadoutError(f"{path}, {problem}")

    prompts = [(prompt.category, prompt.body) for prompt in stream_prompts(path, refuse)]
    if not prompts:
        raise LeadoutError(f"{path} holds no prompts")
    return prompts


def stream_prompts(path: Path, on_error: ErrorHandler) -> Iterator[Prompt]:
    """Yield the file's prompts in order. A broken record is described to `on_error`, and skipped.

    A file with one record a line is read a line at a time. A JSON array is read into memory whole.
    """
    try:
        with path.open("rb") as binary_file:
            head_bytes = binary_file.read(_HEAD_BYTES)
        encoding = json.detect_encoding(head_bytes)
        head = head_bytes.decode(encoding, errors="replace").lstrip()
        is_json = path.suffix.lower() in _JSON_SUFFIXES or bool(_STARTS_LIKE_JSON.match(head))
        # Bad bytes are escaped, so that they spoil only their own record.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            if is_json and _STARTS_LIKE_MULTILINE_JSON.match(head):
                records = _split_json_entries(file.read(), on_error)
            else:
                records = _split_lines(file)
            for location, text in records:
                try:
                    prompt = _parse_prompt(location, text, is_json)
                except ValueError as error:
                    on_error(f"{location}: {error}")
                    continue
                if prompt is not None:
                    yield prompt
    except UnicodeDecodeError:  # in UTF-16 and UTF-32, some damage cannot be escaped
        on_error(f"the rest of the file is {_NOT_TEXT_MESSAGE}")
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror or error}") from error


def _split_lines(file: TextIO) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each line that is not blank."""
    for number, line in enumerate(file, 1):
        # Files joined with `cat` have a byte-order mark at each seam.
        text = line.removeprefix("\ufeff").strip()
        if text:
            yield f"line {number}", text


def _split_json_entries(document: str, on_error: ErrorHandler) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each entry of a JSON array, or of a series of objects as jq prints.

    A syntax error ends the file, since the entries after it cannot be told apart.
    """
    decoder = json.JSONDecoder()
    opening = _BEFORE_FIRST_ENTRY.match(document)
    entry = _ENTRY_START.search(document, opening.end() if opening else 0)
    number = 1
    while entry:
        try:
            _, end = decoder.raw_decode(document, entry.start())
        except json.JSONDecodeError as error:
            on_error(f"line {error.lineno}: not valid JSON ({error.msg})")
            return
        except RecursionError:
            on_error(f"entry {number}: not valid JSON (nested too deeply)")
            return
        yield f"entry {number}", document[entry.start() : end]
        entry = _ENTRY_START.search(document, end)
        number += 1


def _parse_prompt(location: str, text: str, is_json: bool) -> Prompt | None:
    """Parse one record. Return None if it has nothing to send, and raise ValueError if it is broken."""
    if _NOT_TEXT.search(text):
        raise ValueError(_NOT_TEXT_MESSAGE)
    try:
        record = json.loads(text) if is_json else text
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}: column {error.colno})") from error
    except RecursionError as error:
        raise ValueError("not valid JSON (nested too deeply)") from error
    body = _request_body(record)
    if body is None:
        return None
    category = record.get("category") if isinstance(record, dict) else None
    reply = _pop_recorded_reply(body)
    return Prompt(location, str(category or "").strip(), body, reply)


def _pop_recorded_reply(body: Body) -> Body | None:
    """Remove and return the reply that a Router's recording keeps in the request body."""
    reply = body.pop("reply", None)
    if not isinstance(reply, dict):
        return None
    if reply.get("version", _RECORDING_VERSION) != _RECORDING_VERSION:
        raise ValueError(f"recorded in format {reply['version']!r:.20}, which this release cannot read")
    return reply


def _request_body(record: Any) -> Body | None:
    """Convert a record of any supported format to a request body."""
    match record:
        case str() if record.strip():
            return chat_body(record)
        case {"body": dict(body)}:  # an OpenAI batch file
            return _request_body(body)
        case {"messages": [dict(), *_]} | {"prompt": str() | [_, *_]}:
            body = {
                key: value
                for key, value in record.items()
                if key not in _DROPPED_FIELDS and value is not None
            }
            if "max_completion_tokens" in body:
                body["max_tokens"] = body.pop("max_completion_tokens")
            return body
        case {"turns": [str(first_turn), *_]}:  # Spec-Bench
            return chat_body(first_turn)
        case {"conversations": list(turns)}:
            return _sharegpt_body(turns)
    raise ValueError('expected a prompt: "messages", "prompt", "turns" or "conversations", not empty')


def _sharegpt_body(turns: list[Any]) -> Body | None:
    """A ShareGPT conversation up to its first human turn. Public dumps hold some that have none."""
    messages: list[dict[str, str]] = []
    for turn in turns:
        match turn:
            case {"from": "human" | "user", "value": str(content)}:
                messages.append({"role": "user", "content": content})
                return {"messages": messages}
            case {"from": "system", "value": str(content)}:
                messages.append({"role": "system", "content": content})
            case {"from": str(speaker)} if speaker in _SHAREGPT_ASSISTANTS:
                continue
            case _:
                raise ValueError(
                    f'each turn needs "from" (system, human or gpt) and "value", not {turn!r:.80}'
                )
    return None
