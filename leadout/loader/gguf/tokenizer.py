"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's tokens."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from leadout.errors import StartupError
from leadout.loader.gguf.header import Header

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells one
# llama.cpp ends a reply at these too, since many files name only one end token.
_END_MARKERS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "</s>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
}

# The pieces of the regexes that cut text into words before any merge.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}"
)


class _PreTokenizer(NamedTuple):
    """What `tokenizer.ggml.pre` names."""

    splits: tuple[str, ...]  # regexes, applied in turn
    prefers_whole_words: bool = False  # a word that is in the vocabulary is not merged from its parts
    adds_start_token: bool = False  # unless the file says


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2)),
    "qwen2": _PreTokenizer((_QWEN2,)),
    "deepseek-r1-qwen": _PreTokenizer((_QWEN2,)),
    "gpt-4o": _PreTokenizer((_GPT4O,)),
    "qwen35": _PreTokenizer((_QWEN35,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _PreTokenizer((_LLAMA3,), True, True)),
    **dict.fromkeys(("tekken", "pixtral"), _PreTokenizer((_TEKKEN,), True, True)),
}


def build_tokenizer(header: Header) -> Tokenizer:
    """The tokenizer, with its control tokens and any start or end token that it adds."""
    tokens = _tokens(header)
    kind = _get(header, "model")
    if kind in ("llama", "gemma4"):
        tokenizer = _sentencepiece(header, tokens)
    elif kind == "gpt2":
        tokenizer = _byte_level(header, tokens, _pre_tokenizer(header))
    else:
        raise StartupError(f"{header.name} has a tokenizer of the kind {kind}, which leadout cannot build.")

    added_tokens = [
        AddedToken(text, normalized=False, special=token_type != TokenType.USER_DEFINED)
        for text, token_type in tokens
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    tokenizer.add_tokens(added_tokens)

    template = ["$A"]
    special_tokens = []
    if _adds_start_token(header):
        template.insert(0, "start")
        special_tokens.append(("start", _get(header, "bos_token_id", 1)))
    if _get(header, "add_eos_token", False):
        template.append("end")
        special_tokens.append(("end", _get(header, "eos_token_id", 2)))
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special_tokens)
    return tokenizer


def tokenizer_config(header: Header) -> dict[str, Any]:
    """The tokenizer_config.json: the start and end tokens' text, and the chat templates."""
    texts = _get(header, "tokens")
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "from_gguf": True}
    for name, key in (("bos_token", "bos_token_id"), ("eos_token", "eos_token_id")):
        if _get(header, key) is not None:
            config[name] = texts[_get(header, key)]

    templates = {"default": header.metadata.get("tokenizer.chat_template")}
    for name in header.metadata.get("tokenizer.chat_templates", ()):
        templates[name] = header.metadata.get(f"tokenizer.chat_template.{name}")
    named = []
    for name, template in templates.items():
        if template:
            named.append({"name": name, "template": _with_start_token(header, template)})
    if len(named) == 1:
        config["chat_template"] = named[0]["template"]
    elif named:
        config["chat_template"] = named
    return config


def end_tokens(header: Header) -> list[int]:
    """The ids of all the tokens that end a reply."""
    token_ids = {_get(header, f"{name}_token_id") for name in ("eos", "eot", "eom")} - {None}
    for token_id, (text, token_type) in enumerate(_tokens(header)):
        if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED) and text in _END_MARKERS:
            token_ids.add(token_id)
    return sorted(token_ids)


def _adds_start_token(header: Header) -> bool:
    """Whether llama.cpp puts a start token before every prompt."""
    kind = _get(header, "model")
    if kind == "gemma4":
        return True  # the first files say otherwise, and llama.cpp overrules them
    by_default = _pre_tokenizer(header).adds_start_token if kind == "gpt2" else True
    return _get(header, "add_bos_token", by_default)


def _with_start_token(header: Header, template: str) -> str:
    """A chat template that writes the start token, if llama.cpp would add one.

    llama.cpp adds it to a chat too, so some tools take it out of the template as they convert a model.
    """
    token_id = _get(header, "bos_token_id")
    if token_id is None or not _adds_start_token(header):
        return template
    if "bos_token" in template or _get(header, "tokens")[token_id] in template:
        return template
    return "{{ bos_token }}" + template


def _sentencepiece(header: Header, tokens: list[tuple[str, int]]) -> Tokenizer:
    from transformers.convert_slow_tokenizer import generate_merges

    vocabulary = {text: token_id for token_id, (text, _) in enumerate(tokens)}
    scores = _get(header, "scores") or [0.0] * len(tokens)
    merges = _merges(header) if _get(header, "model") == "gemma4" else None  # Llama's go by their scores
    if not merges:
        merges = generate_merges(
            vocabulary, [(text, scores[token_id]) for text, token_id in vocabulary.items()]
        )
    unknown_token = tokens[_get(header, "unknown_token_id", 0)][0]
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown_token, fuse_unk=True, byte_fallback=True))

    normalizing: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _get(header, "add_space_prefix", True):
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _byte_level(header: Header, tokens: list[tuple[str, int]], pre_tokenizer: _PreTokenizer) -> Tokenizer:
    vocabulary = {text: token_id for token_id, (text, _) in enumerate(tokens)}
    tokenizer = Tokenizer(BPE(vocabulary, _merges(header), ignore_merges=pre_tokenizer.prefers_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _merges(header: Header) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in _get(header, "merges", ())]


def _pre_tokenizer(header: Header) -> _PreTokenizer:
    name = _get(header, "pre")
    if name not in _PRE_TOKENIZERS:
        raise StartupError(
            f"{header.name} has the pre-tokenizer {name}, and leadout knows {', '.join(_PRE_TOKENIZERS)}. "
            "Name the model that this file was converted from."
        )
    return _PRE_TOKENIZERS[name]


def _tokens(header: Header) -> list[tuple[str, int]]:
    """Each token's text and type, without the unused ones that pad the vocabulary to the embedding's size."""
    texts = _get(header, "tokens")
    if not texts:
        raise StartupError(f"{header.name} has no tokenizer.")
    token_types = _get(header, "token_type") or [TokenType.NORMAL] * len(texts)
    tokens = list(zip(texts, token_types, strict=True))
    while tokens and tokens[-1][1] == TokenType.UNUSED:
        tokens.pop()
    for token_id, (text, _) in enumerate(tokens):
        # Some fine-tunes' files call their end marker a normal token, and llama.cpp overrules them.
        if text in _END_MARKERS and text.endswith("|>"):
            tokens[token_id] = (text, TokenType.CONTROL)
    return tokens


def _get(header: Header, key: str, default: Any = None) -> Any:
    return header.metadata.get(f"tokenizer.ggml.{key}", default)
