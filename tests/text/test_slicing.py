import random
from functools import partial

import pytest
import tokenizers

from leadout.text import slicing
from tests.text.families import tokenizer

WORDS = [
    "the",
    " the",
    "ing",
    "'s",
    " ",
    "   ",
    "\n",
    "\n\n",
    "1234",
    ".",
    "?!",
    "é",
    "你好",
    "🙂",
    "<|im_end|>",
]


def random_text(seed):
    return "".join(random.Random(seed).choices(WORDS, k=3000))


def sentencepiece_style_encoder():
    """An encoder that puts a space before a text, and whose tokens may span words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.train_from_iterator([random_text("training")], tokenizers.trainers.BpeTrainer(vocab_size=80))
    return lambda text: backend.encode(text).ids


@pytest.mark.parametrize("kind", ["raw", "escaped", "sentencepiece"])
def test_a_text_encoded_in_slices_has_the_tokens_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_LENGTH", 300)
    qwen = tokenizer("qwen3")
    for seed in range(3):
        text = random_text(seed)
        if kind == "raw":
            encode = partial(qwen.encode, add_special_tokens=False)
        elif kind == "escaped":
            encode = qwen.control_tokens.encode
            text = qwen.control_tokens.escape(text[:4000]) + text[4000:]
        else:
            encode = sentencepiece_style_encoder()
        lengths = []

        def recorded(piece, encode=encode, lengths=lengths):
            lengths.append(len(piece))
            return encode(piece)

        assert slicing.encode_in_slices(recorded, text) == encode(text)
        assert max(lengths) < 1000
