"""Renders a model's chat template, and says which part of a request it fails on."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from leadout.errors import InvalidRequestError, StartupError
from leadout.text.control_tokens import unescape
from leadout.text.messages import Message
from leadout.text.reasoning_effort import EffortControls, probe_effort_controls
from leadout.text.template_traits import PROBE_TOOL, TemplateTraits, probe_traits

_PROBE_TEXT = "leadout_question"
_PROBE_MESSAGES = [{"role": "user", "content": _PROBE_TEXT}]


class ChatTemplate:
    """A tokenizer's Jinja template, or the one that the setting `chat_template` replaces it with."""

    def __init__(self, tokenizer: Any, setting: str | None) -> None:
        self._tokenizer = tokenizer
        if setting:
            tokenizer.chat_template = _read_setting(setting)
        templates = tokenizer.chat_template or ""
        # A tokenizer may have several by name, such as one for requests with tools.
        self.source: str = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._traits: dict[bool, TemplateTraits] = {}
        self._needs_content_parts = False
        self._check_syntax()
        if not self._shows(_PROBE_TEXT):
            # A vision model's template may read only lists of parts, and print nothing for a string.
            self._needs_content_parts = True
            self._needs_content_parts = self._shows(_PROBE_TEXT)
        with_tool = self.try_render(_PROBE_MESSAGES, [PROBE_TOOL])
        # If it fails, the template gets the tools anyway, so that each request is told why.
        self.shows_tools = with_tool is None or PROBE_TOOL["function"]["name"] in with_tool

    def traits(self, with_tools: bool) -> TemplateTraits:
        """Return which conversations the template can show. Many take another path when there are tools."""
        if with_tools not in self._traits:
            tools = [PROBE_TOOL] if with_tools else []
            self._traits[with_tools] = probe_traits(
                lambda messages: self.try_render(messages, tools, add_generation_prompt=True)
            )
        return self._traits[with_tools]

    @cached_property
    def effort_controls(self) -> EffortControls:
        """The template's variables that say how much the model thinks."""
        return probe_effort_controls(
            self.source,
            lambda variables: self.try_render(_PROBE_MESSAGES, [], add_generation_prompt=True, **variables),
        )

    def check_request(self, variables: Mapping[str, Any]) -> None:
        """Refuse a chat if there is no template, or if its `chat_template_kwargs` set what is ours to set."""
        if not self.source:
            raise InvalidRequestError("This model has no chat template. Use /v1/completions.", "messages")
        reserved = set(inspect.signature(self._tokenizer.apply_chat_template).parameters) - {"documents"}
        reserved.update(("messages", "conversations"), self._tokenizer.special_tokens_map)
        taken = reserved.intersection(variables)
        if taken:
            message = f"chat_template_kwargs cannot set {min(taken)}."
            raise InvalidRequestError(message, "chat_template_kwargs")

    def try_render(self, messages: Sequence[Message], tools: Sequence[Any], /, **options: Any) -> str | None:
        """Return the prompt's text, or None if the template fails."""
        try:
            return self._apply(messages, tools, **options)
        except Exception:  # a template is a program, and can fail in any way
            return None

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any], variables: Mapping[str, Any], **options: bool
    ) -> str:
        """Return the prompt's text. If the template fails, the error names the field at fault."""
        try:
            return self._apply(messages, tools, **variables, **options)
        except Exception as error:
            if self.try_render(messages, [], **options) is None:
                param = "messages"
            elif self.try_render(messages, tools, **options) is None:
                param = "tools"
            else:
                param = "chat_template_kwargs"
            cause = unescape(str(error))[:300]
            raise InvalidRequestError(
                f"The chat template refused the {param}: {cause}", param, "refused_by_chat_template"
            ) from error

    def _apply(self, messages: Sequence[Message], tools: Sequence[Any], /, **options: Any) -> str:
        if self._needs_content_parts:
            messages = [_with_content_parts(message) for message in messages]
        text = self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
        text.encode()  # fails on a lone surrogate
        return text

    def _shows(self, word: str) -> bool:
        return word in (self.try_render(_PROBE_MESSAGES, []) or "")

    def _check_syntax(self) -> None:
        try:
            self._apply(_PROBE_MESSAGES, [PROBE_TOOL])
        except TemplateSyntaxError as error:
            raise StartupError(f"The chat template is invalid at line {error.lineno}: {error}") from error
        except Exception:
            return  # each request will be told why


def _with_content_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def _read_setting(setting: str) -> str:
    """Return the template that the setting `chat_template` holds, or that is in the file it names."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text("utf-8")
    except (OSError, ValueError) as error:
        raise StartupError(f"chat_template is neither a template nor a readable file: {error}") from error
