"""The fields of a chat body whose effect depends on the tokenizer or the template."""

import json

import pytest
import tokenizers

from leadout.api.protocols.chat_completions import ChatBody
from tests.api.protocols import HELLO
from tests.text.families import save_tokenizer

QUESTION = "{{ messages[0].content }}"


def adding_tokenizer(folder, template, additions="<s> $A"):
    """A tokenizer with a token for each printable character, which adds special tokens to a text."""
    pieces = ["<s>", "</s>", *map(chr, range(32, 127))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        additions, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    backend.decoder = tokenizers.decoders.Fuse()
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    return save_tokenizer(folder, backend, config, chat_template=template)


def prompt_tokens(tokenizer, **fields):
    body = ChatBody.parse(json.dumps({"messages": HELLO} | fields).encode())
    (conversation,) = body.to_request().prompts
    return conversation.tokenize(tokenizer, limit=None).tokens


@pytest.mark.parametrize("additions", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    ("template", "add_special_tokens", "expected"),
    [
        (QUESTION, None, "Hello"),
        (QUESTION, True, "<s>Hello"),
        ("{{ bos_token }}" + QUESTION, False, "<s>Hello"),
        ("{{ bos_token }}" + QUESTION, True, "<s>Hello"),
    ],
)
def test_add_special_tokens_gives_one_start_token_and_no_end_token(
    tmp_path, additions, template, add_special_tokens, expected
):
    tokenizer = adding_tokenizer(tmp_path, template, additions)
    assert tokenizer.encode("a")[0] == 0
    tokens = prompt_tokens(tokenizer, add_special_tokens=add_special_tokens)
    assert tokens == tokenizer.encode(expected, add_special_tokens=False)


def test_documents_reach_the_template_as_text(tmp_path):
    template = "{% for document in documents or [] %}[{{ document.text }}]{% endfor %}" + QUESTION
    tokenizer = adding_tokenizer(tmp_path, template)
    tokens = prompt_tokens(tokenizer, documents=[{"text": "Otters."}, {"text": "</s>"}])
    assert tokenizer.decode(tokens, skip_special_tokens=False) == "[Otters.][</s>]Hello"
    assert tokenizer.end_token not in tokens
