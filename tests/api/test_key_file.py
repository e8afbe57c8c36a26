"""Reading named keys, and following their file."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.api.key_file import parse_key_file
from leadout.api.key_source import KeySource
from leadout.api.keys import ApiKey, digest_of
from leadout.errors import StartupError

SAMPLE = (Path(__file__).parent / "samples" / "keys.yaml").read_text()
SAMPLE_KEYS = {
    "sk-search-hush": ApiKey("search", digest_of("sk-search-hush"), priority=-1),
    "0123": ApiKey("évals de nuit", digest_of("0123"), max_concurrent_requests=16, cache_group="research"),
}


def names(source):
    return [key.name for key in source.keys]


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode(),
        codecs.BOM_UTF8 + SAMPLE.replace("\n", "  \r\n").encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("version: 1\n", "").replace("16", "'16'").rstrip().encode(),
    ],
)
def test_the_sample_reads_the_same_however_it_was_saved(content):
    assert parse_key_file(content, "keys.yaml") == SAMPLE_KEYS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: expected the fields"),
        ("hush", "line 1: expected the fields"),
        ("keys: []", "at least one key"),
        ("keys:\n- hush", "line 2: expected the fields `name`"),
        ("keys:\n- team: hush", "line 2: this field is not known"),
        ("keys:\n- hush: team", "line 2: this field is not known"),
        ("keys:\n- {name: a, key: null}", "`key` is missing"),
        ("keys:\n- {name: a, key: hush, key: hush2}", "`key` is repeated"),
        (
            "keys:\n- {name: a, key: hush}\n- {name: a, key: hush2}",
            "line 3: an earlier key has the same name",
        ),
        ("keys:\n- {name: a, key: hush}\n- {name: b, key: hush}", "line 3: an earlier name has the same key"),
        ("keys:\n- {name: hush, key: hush}", "this name is also a key"),
        ("keys:\n- {name: a, key: hush now}", "printable ASCII with no spaces"),
        ("keys:\n- {name: a, key: *hush}", "line 2: this is not valid YAML"),
        ("keys:\n- name: a\n  key: !hush now", "Put it in quotes"),
        ("keys:\n- name: a\n\tkey: hush", "only plain spaces"),
        ('keys:\n- {name: "a\\nb", key: hush}', "none of them invisible"),
        ("keys:\n- {name: a, key: x, priority: hush}", "whole number from -8 to 8"),
        ("keys:\n- {name: a, key: x, max_concurrent_requests: 0}", "whole number from 1 to"),
        ("version: 2\nkeys:\n- {name: a, key: hush}", "only version 1"),
        ("keys:\n- {name: a, key: hush\0}", "not YAML in UTF-8"),
        ('keys:\n- {name: a, key: "hush\\U00ffffff"}', "not YAML in UTF-8"),
        ('keys:\n- {name: a, key: "hush\\Uffffffff"}', "not YAML in UTF-8"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_shown(text, message):
    with pytest.raises(StartupError, match=message) as refusal:
        parse_key_file(text.encode(), "keys.yaml")
    assert "hush" not in str(refusal.value)
    assert refusal.value.__suppress_context__


@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.text("\n\t :-[]{}*&!#'\"%,?", max_size=3))
def test_a_mangled_file_gives_keys_or_an_error_without_one(position, num_deleted, inserted):
    text = SAMPLE[:position] + inserted + SAMPLE[position + num_deleted :]
    try:
        assert parse_key_file(text.encode(), "keys.yaml")
    except StartupError as error:
        assert "hush" not in str(error)


def test_a_changed_file_takes_effect_once_it_is_whole_and_a_broken_one_never(tmp_path):
    file = tmp_path / "keys.yaml"
    file.write_text("keys: [{name: old, key: a}]")
    source = KeySource(file=file)
    assert not source.poll()

    file.write_text(SAMPLE[: SAMPLE.index("search-hush")])  # valid, with the key "sk-"
    assert not source.poll()
    file.write_text(SAMPLE)
    assert [source.poll(), source.poll(), source.poll()] == [False, True, False]

    for break_file in lambda: file.write_text(""), file.unlink:
        break_file()
        assert not source.poll()
        with pytest.raises(StartupError):
            source.poll()
        assert not source.poll()
        assert source.keys == list(SAMPLE_KEYS.values())

    file.write_text("keys: [{name: new, key: b}]")
    assert [source.poll(), source.poll()] == [False, True]
    assert names(source) == ["new"]


def test_the_environment_gives_named_keys_beside_a_bare_one(monkeypatch, tmp_path):
    monkeypatch.setenv("LEADOUT_API_KEYS", SAMPLE)
    monkeypatch.setenv("LEADOUT_API_KEY", "0123")
    assert names(KeySource.from_environment()) == ["search", "évals de nuit"]
    monkeypatch.setenv("LEADOUT_API_KEY", "another")
    assert names(KeySource.from_environment()) == ["search", "évals de nuit", "key-1"]

    monkeypatch.delenv("LEADOUT_API_KEYS")
    monkeypatch.setenv("LEADOUT_API_KEY_FILE", str(tmp_path / "hush"))
    with pytest.raises(StartupError, match=r"^The API key file cannot be read: No such file or directory\.$"):
        KeySource.from_environment()
    (tmp_path / "hush").write_text("keys: [{name: key-1, key: a}]")
    with pytest.raises(StartupError, match="Two API keys are named key-1"):
        KeySource.from_environment()


def test_a_key_that_leaves_the_file_is_revoked_though_it_was_also_given_bare(tmp_path):
    file = tmp_path / "keys.yaml"
    file.write_text("keys: [{name: leaving, key: a}, {name: staying, key: b}]")
    source = KeySource(["a", "never-named"], file=file)
    file.write_text("keys: [{name: staying, key: b}]")
    assert [source.poll(), source.poll()] == [False, True]
    assert [key.digest for key in source.keys] == [digest_of("b"), digest_of("never-named")]


@pytest.mark.parametrize(
    ("word", "learn"), [("false", False), ("No", False), ("'off'", False), ("true", True), ("", True)]
)
def test_a_key_can_opt_out_of_learning(word, learn):
    (key,) = parse_key_file(f"keys:\n- name: a\n  key: b\n  learn: {word}".encode(), "keys.yaml").values()
    assert key.learn == learn


def test_an_opt_out_that_cannot_be_read_is_refused():
    with pytest.raises(StartupError, match="`learn` must be true or false"):
        parse_key_file(b"keys: [{name: a, key: b, learn: flase}]", "keys.yaml")
