"""The prompts with which code models fill in the text between a prefix and a suffix."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class InfillFormat:
    """The tokens that come before the prefix, before the suffix, and before the text to be filled in."""

    prefix: str
    suffix: str
    middle: str

    @property
    def markers(self) -> tuple[str, str, str]:
        return self.prefix, self.suffix, self.middle

    def prompt(self, before: str, after: str) -> str:
        return self.prefix + before + self.suffix + after + self.middle


_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat(f"<{_BAR}fim▁begin{_BAR}>", f"<{_BAR}fim▁hole{_BAR}>", f"<{_BAR}fim▁end{_BAR}>"),  # DeepSeek
)
# Models end the filled-in text with these, which an instruction-tuned model may not list as end tokens.
END_MARKERS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<fim_pad>",
    "<file_sep>",
)


def find_infill_format(added_tokens: Container[str]) -> InfillFormat | None:
    """Return the format whose tokens a tokenizer has, if there is one."""
    for candidate in _FORMATS:
        if all(marker in added_tokens for marker in candidate.markers):
            return candidate
    return None
