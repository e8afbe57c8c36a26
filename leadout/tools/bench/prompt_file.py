"""Reads request bodies, Spec-Bench, ShareGPT or one prompt a line, however the file was saved."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TextIO

from leadout.errors import LeadoutError

Body = dict[str, Any]

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
OPENS_LIKE_JSON = re.compile(r'\s*\[?\s*\{\s*"')
SHAREGPT_REPLIERS = {"gpt", "assistant", "chatgpt", "bing", "bard"}
# The benchmark chooses these for each arm, whatever a logged request said.
NOT_REPLAYED = {"category", "model", "stream", "stream_options", "speculation", "cache_salt", "cache_prompt"}

_RECORDING_VERSION = 1  # as deployments/router/recorder.py writes it
_CHUNK, _LARGEST_ENTRY = 1 << 16, 1 << 25  # characters
_BETWEEN_ENTRIES = re.compile(r"[\s,\]]*")
_UNDECODABLE = "\udcff"  # which no valid text holds
codecs.register_error("leadout.mark", lambda error: (_UNDECODABLE, error.end))


class Prompt(NamedTuple):
    place: str
    category: str  # empty if it has none
    body: Body
    reply: Body | None  # in a Router's recording


def chat(prompt: str) -> Body:
    return {"messages": [{"role": "user", "content": prompt}]}


def read_prompts(path: Path) -> list[tuple[str, Body]]:
    """Each prompt's category and request body. Nothing in the file may be broken."""

    def refuse(fault: str) -> NoReturn:
        raise LeadoutError(f"{path}, {fault}")

    if prompts := [(each.category, each.body) for each in stream_prompts(path, refuse)]:
        return prompts
    raise LeadoutError(f"{path} holds no prompts")


def stream_prompts(path: Path, report: Callable[[str], object]) -> Iterator[Prompt]:
    """Holds one prompt at a time. A broken one is reported with its place, and skipped."""
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors="leadout.mark") as file:
            for place, text, is_json in _pieces(file, path.suffix.lower(), report):
                try:
                    record = _parse(text, is_json)
                    if (body := _to_body(record)) is not None:
                        category = record.get("category") if isinstance(record, dict) else None
                        yield Prompt(place, str(category or "").strip(), body, _take_reply(body))
                except ValueError as error:
                    report(f"{place}: {error}")
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror or error}") from error


def _pieces(file: TextIO, suffix: str, report: Callable[[str], object]) -> Iterator[tuple[str, str, bool]]:
    """Each line or entry that is not blank: its place, its text, and whether that is JSON."""
    head = file.read(_CHUNK).lstrip()
    file.seek(0)
    is_json = suffix in JSON_SUFFIXES or bool(OPENS_LIKE_JSON.match(head))
    if is_json and re.match(r"\[|\{[ \t]*\n", head):
        yield from ((f"entry {number}", text, True) for number, text in enumerate(_entries(file, report), 1))
        return
    for number, line in enumerate(file, 1):
        # Files joined with `cat` have a byte-order mark at each seam.
        if text := line.removeprefix("\ufeff").strip():
            yield f"line {number}", text, is_json


def _entries(file: TextIO, report: Callable[[str], object]) -> Iterator[str]:
    """Those of one JSON document. Nothing after a fault in its syntax can be told apart."""
    text, line, decoder = file.read(_CHUNK), 0, json.JSONDecoder()
    if text.lstrip().startswith("["):
        text = text.replace("[", " ", 1)
    while True:
        start = _BETWEEN_ENTRIES.match(text).end()  # type: ignore[union-attr]
        try:
            end = decoder.raw_decode(text, start)[1]
        except (json.JSONDecodeError, RecursionError) as error:
            if len(text) < _LARGEST_ENTRY and (more := file.read(max(len(text), _CHUNK))):
                text += more
                continue
            if start < len(text):
                line += getattr(error, "lineno", 1)
                report(f"line {line}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")
            return
        yield text[start:end]
        text, line = text[end:], line + text.count("\n", 0, end)


def _parse(text: str, is_json: bool) -> Any:
    if _UNDECODABLE in text:
        raise ValueError("not UTF-8 or UTF-16 text; save the file as UTF-8")
    if "\0" in text:
        raise ValueError("not text; save the file as UTF-8")
    try:
        return json.loads(text) if is_json else text
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}: column {error.colno})") from error
    except RecursionError as error:
        raise ValueError("not valid JSON (nested too deeply)") from error


def _take_reply(body: Body) -> Body | None:
    reply = body.pop("reply", None)
    if isinstance(reply, dict) and reply.get("version", _RECORDING_VERSION) != _RECORDING_VERSION:
        raise ValueError(f"recorded in format {reply['version']!r:.20}, which this release cannot read")
    return reply if isinstance(reply, dict) else None


def _to_body(record: Any) -> Body | None:
    match record:
        case str() if record.strip():
            return chat(record)
        case {"body": dict(body)}:
            return _to_body(body)
        case {"messages": [dict(), *_]} | {"prompt": str() | [_, *_]}:
            body = {key: each for key, each in record.items() if key not in NOT_REPLAYED and each is not None}
            if "max_completion_tokens" in body:
                body["max_tokens"] = body.pop("max_completion_tokens")
            return body
        case {"turns": [str(first), *_]}:
            return chat(first)
        case {"conversations": list(turns)}:
            return _opening_of(turns)
    raise ValueError('expected a prompt: "messages", "prompt", "turns" or "conversations", not empty')


def _opening_of(turns: list[Any]) -> Body | None:
    """A ShareGPT conversation up to the first human turn. Public dumps hold some that have none."""
    messages: list[dict[str, str]] = []
    for turn in turns:
        match turn:
            case {"from": "human" | "user", "value": str(content)}:
                return {"messages": [*messages, {"role": "user", "content": content}]}
            case {"from": "system", "value": str(content)}:
                messages.append({"role": "system", "content": content})
            case {"from": str(speaker)} if speaker in SHAREGPT_REPLIERS:
                continue
            case _:
                raise ValueError(
                    f'each turn needs "from" (system, human or gpt) and "value", not {turn!r:.80}'
                )
    return None
