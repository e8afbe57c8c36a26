"""Each family's published chat template, on SmolLM2's tokenizer with that family's markers added."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from leadout.loader.hub import Source
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.text.chat import chat_prompt
from leadout.text.parser import merge_tool_calls
from leadout.text.tokenizer import Tokenizer
from tests.real_models import SMALL, chat_templates

USER = {"role": "user", "content": "Go on."}

_FRAGMENTS = r"""
    <think> </think> <tool_call> </tool_call> <function=f> </function> <parameter=a> <parameter=n>
    <|tool_call> call:f <tool_call|> <|"|> <|channel>thought <channel|> <|python_tag|> <|channel|>
    analysis final <|message|> <|end|> <|start|> <|call|> to=functions.f {"name":"f","arguments": {"name":"f"}
    </parameter> { } [ ] " \ \ud800 : , ; a: 1 1e999 NaN None < <| é
"""
_FRAGMENTS = [*_FRAGMENTS.split(), " ", "\n", "\n\n"]


@dataclass(frozen=True)
class Family:
    ends: str  # its end tokens
    special: str = ""
    added: str = ""  # tokens that survive skip_special_tokens
    parallel: bool = True  # whether its template writes more than one call
    thought: str = ""  # reasoning as the model writes it, from where the prompt ends
    answer: str = "{}"


_QWEN = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_GEMMA = Family(
    "<turn|> <|tool_response>",
    '<|turn> <|think|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <tool_response|>',
    thought="<|channel>thought\n{}\n<channel|>",
)
_LLAMA = Family(
    "<|eot_id|> <|eom_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|>", parallel=False
)
FAMILIES = {
    "smollm2": Family("<|im_end|>"),
    "llama3_1": _LLAMA,
    "llama3_2": _LLAMA,
    "qwen3": Family("<|im_end|>", added=_QWEN, thought="<think>\n{}\n</think>\n\n"),
    "qwen3_5_think": Family("<|im_end|>", added=_QWEN, thought="{}\n</think>\n\n"),
    "qwen3_6": Family("<|im_end|>", thought="{}\n</think>\n\n"),  # with its markers as plain text
    "gemma4": _GEMMA,
    "gemma4_v10": _GEMMA,
    "gptoss": Family(
        "<|return|> <|call|>",
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        parallel=False,
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
}
THINKERS = [name for name, family in FAMILIES.items() if family.thought]


@cache
def _common_tokens():
    """A whole vocabulary takes a second to load. These are enough to straddle the grammars' lexemes."""
    whole = json.loads((Source.resolve(SMALL, None).folder() / "tokenizer.json").read_text())
    model = whole["model"]
    model["vocab"] = {text: token for text, token in model["vocab"].items() if token < 6000}
    model["merges"] = [pair for pair in model["merges"] if pair.replace(" ", "") in model["vocab"]]
    return json.dumps(whole)


@cache
def _vocabulary(ends, special, added):
    backend = tokenizers.Tokenizer.from_str(_common_tokens())
    backend.add_special_tokens(f"{ends} {special}".split())
    backend.add_tokens(added.split())
    text = backend.to_str()
    return text, LLTokenizer(text, eos_token=[*map(backend.token_to_id, ends.split())], slices=[])


@cache
def tokenizer(name):
    family = FAMILIES[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(_vocabulary(family.ends, family.special, family.added)[0])
        Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
        return Tokenizer(Path(folder), chat_template=str(chat_templates() / f"{name}.jinja"))


def matcher(name, grammar):
    family = FAMILIES[name]
    return LLMatcher(_vocabulary(family.ends, family.special, family.added)[1], grammar, log_level=0)


def accepts(name, grammar, reply):
    grammar_matcher = matcher(name, grammar)
    tokens = tokenizer(name).encode(reply, add_special_tokens=False)
    assert not grammar_matcher.is_error(), grammar_matcher.get_error()
    return grammar_matcher.try_consume_tokens(tokens) == len(tokens) and grammar_matcher.is_accepting()


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def prompt(name, messages=(USER,), **options):
    return chat_prompt(
        tokenizer(name), messages, **{"chat_template_kwargs": {"enable_thinking": True}} | options
    )


def call_message(calls):
    listed = [
        {
            "id": f"id{index}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def written(name, tools, calls):
    """The calls as the family's template writes them, with no reasoning and no end token."""
    whole = prompt(name, [USER, call_message(calls)], tools=tools, add_generation_prompt=False).tokens
    text = tokenizer(name).decode(whole, skip_special_tokens=False).split(USER["content"])[-1].rstrip("\n")
    for opening in (
        "<|im_start|>assistant\n",
        "<|end_header_id|>\n\n",
        "<|turn>model\n",
        "<|start|>assistant",
    ):
        text = text.split(opening, 1)[-1]
    for end in FAMILIES[name].ends.split():
        text = text.removesuffix(end)
    return text.removeprefix("<think>\n\n</think>\n\n")


def parse_to_text(chat, pieces):
    """The reasoning, content and calls that the deltas add up to, with each call's arguments as text."""
    parser = chat.parser()
    deltas = [parser.add(piece) for piece in ([pieces] if isinstance(pieces, str) else pieces)]
    deltas.append(parser.finish())
    call_pieces = [piece for delta in deltas for piece in delta.tool_calls]
    calls = merge_tool_calls(call_pieces)
    assert [call.index for call in calls] == list(range(len(calls)))
    assert [piece.index for piece in call_pieces] == sorted(piece.index for piece in call_pieces)
    assert len({piece.id for piece in call_pieces}) == len(calls)
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(call.name, call.arguments) for call in calls],
    )


def parse(chat, pieces):
    """As `parse_to_text`, for a reply whose calls all have valid JSON as their arguments."""
    reasoning, content, calls = parse_to_text(chat, pieces)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def prompt_text(name, messages=(USER,), **options):
    return tokenizer(name).decode(prompt(name, messages, **options).tokens, skip_special_tokens=False)


def damaged_reply(name, call, random):
    """Reasoning, an answer and `call` in a random order, with random fragments of every syntax let in."""
    family = FAMILIES[name]
    reply = "".join(random.choices([family.thought.format("Hm."), call, family.answer.format("So.")], k=3))
    for _ in range(random.randrange(8)):
        position = random.randrange(len(reply) + 1)
        noise = "".join(random.choices(_FRAGMENTS, k=random.randrange(4)))
        reply = reply[:position] + noise + reply[position + random.choice([0, 0, 1, 20]) :]
    return reply


def word_tokenizer(folder, config=(), **settings):
    """A tokenizer of the SentencePiece kind with three words, which loads in no time."""
    vocabulary = {"<unk>": 0, "▁é": 1, "<0xE4>": 2}
    return save_tokenizer(
        folder, tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>")), config, **settings
    )


def save_tokenizer(folder, backend, config=(), **settings):
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **dict(config)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder, **settings)


def as_decoded(name, chat, tokens):
    """The text that the parser is given for these tokens."""
    return tokenizer(name).decode(tokens, skip_special_tokens=not chat.parser().needs_special_tokens)


@cache
def published_tokenizer(template):
    """One of the published chat templates, on a tokenizer with a token for each byte."""
    backend = tokenizers.Tokenizer.from_str(_byte_vocabulary())
    with tempfile.TemporaryDirectory() as folder:
        path = chat_templates() / f"{template}.jinja"
        config = {"bos_token": "<s>", "eos_token": "</s>"}
        return save_tokenizer(Path(folder), backend, config, chat_template=str(path))


@cache
def _byte_vocabulary():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend.to_str()


def matcher_pool(name, folder):
    """A pool of real matcher processes for a family's tokenizer."""
    family = FAMILIES[name]
    text, loaded = _vocabulary(family.ends, family.special, family.added)
    (folder / "tokenizer.json").write_text(text)
    return MatcherPool(folder, loaded.vocab_size, frozenset(loaded.eos_tokens))
