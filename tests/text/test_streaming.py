from bisect import bisect_left

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from leadout.text.detokenizer import Detokenizer
from leadout.text.stops import StopChecker
from tests.tiny import byte_tokenizer

BYTES = byte_tokenizer()


def stream(decode, prompt, tokens):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.rest()]


@given(prompt=st.text(min_size=1), reply=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_characters_split_across_tokens_arrive_whole(prompt, reply):
    pieces = stream(BYTES.decode, BYTES.encode(prompt), BYTES.encode(reply))
    assert "".join(pieces) == reply
    assert not any("\ufffd" in piece for piece in pieces)


@given(st.lists(st.integers(1, 256), max_size=30))
def test_any_bytes_stream_to_what_they_decode_to(tokens):
    assert "".join(stream(BYTES.decode, BYTES.encode("a"), tokens)) == BYTES.decode(tokens)


@pytest.mark.parametrize(("prompt", "reply"), [([1], [2, 3]), ([1], [0, 0, 0, 0, 0, 2, 0, 1]), ([0], [1, 2])])
def test_a_sentencepiece_word_keeps_its_space(prompt, reply):
    words = Tokenizer(models.WordLevel({"<s>": 0, "▁one": 1, "▁two": 2, "s": 3}, "<s>"))
    words.add_special_tokens(["<s>"])
    words.decoder = decoders.Metaspace()
    assert words.decode(prompt) + "".join(stream(words.decode, prompt, reply)) == words.decode(prompt + reply)


@given(pieces=st.lists(st.text("abc", max_size=4)), stops=st.lists(st.text("abc", min_size=1, max_size=4)))
def test_text_ends_before_the_first_stop_to_be_completed_however_it_is_cut(pieces, stops):
    whole = expected = "".join(pieces)
    for end in range(len(whole), -1, -1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
    checker = StopChecker(stops)
    sent = "".join(checker.add(piece) for piece in pieces if not checker.stopped)
    assert sent + checker.held == expected
    assert checker.stopped == any(stop in whole for stop in stops)
    assert not checker.stopped or (whole.startswith(sent + checker.matched) and checker.matched in stops)
    assert not checker.held or any(stop.startswith(checker.held) for stop in stops)


@given(
    st.lists(
        st.sampled_from([b"\xff", b"\xe4\xbd", "你".encode(), "\ufffd".encode(), "🙂".encode()]), max_size=40
    )
)
def test_a_run_of_broken_bytes_keeps_streaming(pieces):
    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    reply = b"".join(pieces) + b"\xff" * 100
    *streamed, rest = stream(decode, b"a", reply)
    assert "".join(streamed) + rest == decode(reply)
    assert len(rest) < 12


def test_long_stops_are_not_compared_at_every_position_of_the_held_text(monkeypatch):
    checker, tried = StopChecker(["a" * 1000 + f"b{number}" for number in range(64)]), []
    monkeypatch.setattr("leadout.text.stops.bisect_left", lambda *args: tried.append(1) or bisect_left(*args))
    assert "".join(checker.add("a") for _ in range(3000)) == "a" * 2000
    assert len(tried) <= 2 * 3000
