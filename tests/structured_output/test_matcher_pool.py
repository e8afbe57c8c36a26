"""The processes in which grammars run, without an engine."""

import sys

import pytest

from leadout.errors import InvalidRequestError, UnavailableError
from leadout.structured_output import matcher_pool as pool_module
from leadout.structured_output.matcher_pool import MatcherPool
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.protocol import START_FAILURE, receive_acknowledgement, receive_masks
from leadout.structured_output.resolve import resolve_grammar
from tests.text.families import FAMILIES, matcher_pool, prompt, tokenizer

YES = StructuredOutputsParams(choice=["yes"])


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return matcher_pool("qwen3", tmp_path_factory.mktemp("qwen3"))


def can_end_after(pool, grammar, text):
    """Whether the grammar's own process allows `text`, and then an end token."""
    qwen = tokenizer("qwen3")
    with pool.start_matcher(grammar, (qwen.encode(text), [], 0), 5.0) as connection:
        assert receive_acknowledgement(connection) is None
        response = receive_masks(connection)
    if isinstance(response, str):
        return False
    _, (mask,) = response
    return bool(int.from_bytes(mask, "little") >> qwen.added_tokens["<|im_end|>"] & 1)


@pytest.mark.parametrize(
    "text",
    ['root ::= "SELECT " column-name\ncolumn-name ::= [a-z]+', 'start: "SELECT " NAME\nNAME: /[a-z]+/'],
    ids=["gbnf", "lark"],
)
@pytest.mark.parametrize("in_chat", [False, True])
def test_a_grammar_holds_the_reply_or_what_follows_the_reasoning(pool, text, in_chat):
    chat = prompt("qwen3") if in_chat else None
    thought = FAMILIES["qwen3"].thought.format("Hm.") if in_chat else ""
    grammar = resolve_grammar(pool, StructuredOutputsParams(grammar=text), chat)
    assert can_end_after(pool, grammar, thought + "SELECT age")
    assert not can_end_after(pool, grammar, thought + "SELECT 1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("root ::= missing", "missing"),
        ("start: missing", "missing"),
        ("", "root"),
        (1, "string"),
        ("\n" * 10**6, ""),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_grammar_is_refused(pool, text, cause):
    with pytest.raises(InvalidRequestError, match=f"structured_outputs cannot be enforced: .*{cause}"):
        resolve_grammar(pool, StructuredOutputsParams(grammar=text))


def test_a_tokenizer_may_be_larger_than_the_models_vocabulary(tmp_path):
    matcher_pool("qwen3", tmp_path)
    vocab_size = 5001
    pool = MatcherPool(tmp_path, vocab_size, frozenset([tokenizer("qwen3").added_tokens["<|im_end|>"]]))
    grammar = resolve_grammar(pool, StructuredOutputsParams(regex="(?s:.*)"))
    with pool.start_matcher(grammar, ([], [], 0), 5.0) as connection:
        assert receive_acknowledgement(connection) is None
        _, (mask,) = receive_masks(connection)
    assert len(mask) == 4 * 157  # whole words, as llguidance gives for a tokenizer of that size
    assert int.from_bytes(mask, "little").bit_length() == vocab_size
    assert "does not have" in pool.find_error("start: <[5500]>")


@pytest.mark.parametrize("fault", ["no interpreter", "it exits at once"])
def test_a_process_that_cannot_start_is_the_servers_fault_and_is_tried_again(tmp_path, monkeypatch, fault):
    pool = matcher_pool("qwen3", tmp_path)
    with monkeypatch.context() as patch:
        if fault == "no interpreter":
            patch.setattr(sys, "executable", str(tmp_path / "absent"))
        else:
            patch.setattr(pool_module, "_SCRIPT", tmp_path / "absent.py")
        pool.warm_up()
        with pytest.raises(UnavailableError, match=START_FAILURE):
            resolve_grammar(pool, YES)
        if pool._server:
            pool._server.wait()
    assert can_end_after(pool, resolve_grammar(pool, YES), "yes")


def test_a_model_folder_that_is_away_for_a_while_is_a_passing_fault(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    pool = matcher_pool("qwen3", folder)
    hidden = folder.rename(tmp_path / "hidden")
    with pytest.raises(UnavailableError, match=START_FAILURE):
        resolve_grammar(pool, YES)
    hidden.rename(folder)
    assert can_end_after(pool, resolve_grammar(pool, YES), "yes")


def test_a_model_with_no_tokenizer_json_is_refused(tmp_path):
    with pytest.raises(InvalidRequestError, match=r"no tokenizer\.json"):
        resolve_grammar(MatcherPool(tmp_path, 10, frozenset([0])), YES)
