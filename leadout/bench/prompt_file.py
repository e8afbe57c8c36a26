"""Reads request bodies, Spec-Bench, ShareGPT or one prompt a line, however the file was saved."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError

Body = dict[str, Any]

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
OPENS_LIKE_JSON = re.compile(r'\s*\[?\s*\{\s*"')
SHAREGPT_REPLIERS = {"gpt", "assistant", "chatgpt", "bing", "bard"}
# The benchmark chooses these for each arm, whatever a logged request said.
NOT_REPLAYED = {"category", "model", "stream", "stream_options", "speculation", "cache_salt", "cache_prompt"}


def chat(prompt: str) -> Body:
    return {"messages": [{"role": "user", "content": prompt}]}


def read_prompts(path: Path) -> list[tuple[str, Body]]:
    """Each prompt's category (empty if it has none) and request body."""
    try:
        prompts = list(_parse(_decode(path.read_bytes()), path.suffix.lower()))
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LeadoutError(f"{path}, {error}") from error
    if not prompts:
        raise LeadoutError(f"{path} holds no prompts")
    return prompts


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len(_lines(error.object[: error.start].decode(error.encoding, errors="replace")))
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from error
    # Files joined with `cat` have a byte-order mark at each seam.
    return "\n".join(line.removeprefix("\ufeff") for line in _lines(text))


def _lines(text: str) -> list[str]:
    # Not splitlines(), which also breaks at characters that are legal inside a JSON string.
    return re.split(r"\r\n|\r|\n", text)


def _parse(text: str, suffix: str) -> Iterator[tuple[str, Body]]:
    is_json = suffix in JSON_SUFFIXES or OPENS_LIKE_JSON.match(text)
    for place, record in _json_records(text) if is_json else _filled_lines(text):
        try:
            body = _to_body(record)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        if body is not None:
            category = record.get("category") if isinstance(record, dict) else None
            yield str(category or "").strip(), body


def _filled_lines(text: str) -> list[tuple[str, str]]:
    lines = [(f"line {number}", line.strip()) for number, line in enumerate(_lines(text), 1)]
    for place, line in lines:
        if "\0" in line:
            raise ValueError(f"{place}: not text; save the file as UTF-8")
    return [(place, line) for place, line in lines if line]


def _json_records(text: str) -> list[tuple[str, Any]]:
    lines = _filled_lines(text)
    if lines and (lines[0][1].startswith("[") or lines[0][1] == "{"):
        document = _load_json(text)
        entries = document if isinstance(document, list) else [document]
        return [(f"entry {number}", entry) for number, entry in enumerate(entries, 1)]
    return [(place, _load_json(line, place)) for place, line in lines]


def _load_json(text: str, place: str | None = None) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = place or f"line {error.lineno}"
        raise ValueError(f"{place}: not valid JSON ({error.msg}: column {error.colno})") from error


def _to_body(record: Any) -> Body | None:
    match record:
        case str() if record.strip():
            return chat(record)
        case {"body": dict(body)}:
            return _to_body(body)
        case {"messages": [dict(), *_]} | {"prompt": str() | [_, *_]}:
            body = {key: value for key, value in record.items() if key not in NOT_REPLAYED}
            if "max_completion_tokens" in body:
                body["max_tokens"] = body.pop("max_completion_tokens")
            return {key: value for key, value in body.items() if value is not None}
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
