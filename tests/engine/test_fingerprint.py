"""A model's identity covers the contents of its files."""

import os
import shutil
from pathlib import Path

import pytest

from leadout import LLM
from leadout.engine import fingerprint
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.fingerprint import ALL_PARTS, ModelFiles
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.resolve import resolve_grammar


@pytest.fixture
def resolved(target, drafter, tmp_path):
    shutil.copytree(target, tmp_path / "target")
    shutil.copytree(drafter, tmp_path / "drafter")
    (tmp_path / "template.jinja").write_text("{{ messages[0].content }}")
    settings = EngineSettings(
        str(tmp_path / "target"),
        chat_template=str(tmp_path / "template.jinja"),
        speculative_config=SpeculativeSettings(model=str(tmp_path / "drafter")),
    )
    return ResolvedConfig.resolve(settings).with_fingerprint()


def flip_last_byte(path):
    """Change a file in place, keeping its size and its time of modification."""
    status = path.stat()
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("target/model.safetensors", "weights"),
        ("target/tokenizer.json", "metadata"),
        ("target/chat_template.jinja", "metadata"),
        ("target/generation_config.json", "metadata"),
        ("template.jinja", "metadata"),
        ("drafter/model.safetensors", "drafter"),
    ],
)
def test_a_changed_file_is_named_and_gives_another_identity(resolved, tmp_path, name, part):
    flip_last_byte(tmp_path / name)
    with pytest.raises(StartupError, match=f"{name} has changed.*leadout apply"):
        resolved.require_files([part])
    resolved.require_files([other for other in ALL_PARTS if other != part])
    moved = resolved.with_fingerprint()
    assert moved.pair_identity != resolved.pair_identity
    assert (moved.target_identity == resolved.target_identity) == (part == "drafter")

    flip_last_byte(tmp_path / name)
    resolved.require_files(ALL_PARTS)


def test_only_contents_count_and_only_those_of_the_model(resolved, tmp_path):
    (tmp_path / "target" / "model.safetensors").touch()
    (tmp_path / "target" / "eval_results.json").write_text("{}")
    assert ModelFiles.from_settings(resolved.settings).fingerprint() == resolved.fingerprint

    (tmp_path / "target" / "chat_template.jinja").unlink()
    with pytest.raises(StartupError, match=r"chat_template\.jinja has changed"):
        resolved.require_files(ALL_PARTS)


def test_a_file_that_changes_and_changes_back_during_loading_is_noticed(resolved, tmp_path):
    weights = tmp_path / "target" / "model.safetensors"
    with pytest.raises(StartupError, match="changed while it was being loaded"):  # noqa: SIM117
        with resolved.unchanged_files(["weights"]):
            weights.write_bytes(weights.read_bytes())


def test_large_files_are_hashed_once_until_they_change_and_a_hub_model_never(resolved, tmp_path, monkeypatch):
    hashed = []
    hash_file = fingerprint._hash_file
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_TIMESTAMP_RESOLUTION_NS", -(10**9))
    monkeypatch.setattr(fingerprint, "_hash_file", lambda path: hashed.append(path.name) or hash_file(path))
    for _ in range(3):
        resolved.require_files(["weights"])
    ModelFiles(Source("some/model", commit="abc"), None, None).fingerprint()
    assert hashed == ["model.safetensors"]

    flip_last_byte(tmp_path / "target" / "model.safetensors")
    with pytest.raises(StartupError, match="has changed"):
        resolved.require_files(["weights"])


def test_grammars_keep_the_deployed_tokenizer_whatever_becomes_of_the_folder(resolved, tmp_path):
    matchers = resolved.matchers()
    shutil.rmtree(tmp_path / "target")
    assert resolve_grammar(matchers, StructuredOutputsParams(choice=["yes", "no"]))


def test_a_loaded_model_does_not_follow_its_file(target, tmp_path):
    llm = LLM(shutil.copytree(target, tmp_path / "target"))
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert llm.generate("Once", progress=False)[0].token_ids
