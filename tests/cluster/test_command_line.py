"""The arguments of `leadout serve`, up to the config and the keys that it would start with."""

import os
import shlex
import socket
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from leadout.api.keys import numbered_keys
from leadout.cli import app, main
from leadout.cluster import foreground
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.flags import engine_flag_types
from leadout.cluster.key_flags import GivenKeys
from leadout.config import Config
from leadout.config.settings import ARGS
from leadout.errors import LeadoutError
from tests.configs import EXAMPLES


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("LEADOUT_API_KEY", raising=False)


@pytest.fixture
def serve(monkeypatch):
    """Return a function that runs `leadout serve` with a command line, and returns what it would start."""
    started = SimpleNamespace()

    def record(system, address, num_gpus, api_keys, progress):
        (config,) = system.models
        started.config = config
        started.settings = config.settings
        started.api_keys = api_keys.keys

    def run(command_line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(command_line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return started

    monkeypatch.setattr(foreground, "serve_in_foreground", record)
    return run


def test_the_version_is_the_packages():
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]
    assert CliRunner().invoke(app, ["--version"]).output == f"{project['version']}\n"


def test_the_positional_argument_may_be_a_hub_name_or_a_folder(serve, tmp_path):
    settings = serve("""Qwen/Qwen3-8B --speculative-config '{"method": "ngram"}'""").settings
    assert settings.model == "Qwen/Qwen3-8B"
    assert settings.speculative_config.method == "ngram"

    folder = tmp_path / "model.yaml"
    folder.mkdir()
    for model in "gpt2", "Qwen/Qwen2.5-0.5B", str(folder):
        settings = serve(model).settings
        assert settings.model == model
        assert settings.speculative_config is None


def test_the_positional_argument_is_a_config_if_it_is_a_file_with_any_name(serve, tmp_path):
    (tmp_path / "production").write_text("{model: from-the-file, max_num_seqs: 3, dtype: float16}")
    settings = serve(f"{tmp_path}/production --max-num-seqs 5").settings
    assert (settings.model, settings.max_num_seqs, settings.dtype) == ("from-the-file", 5, "float16")


def test_every_key_of_args_is_a_flag_of_the_same_type():
    assert engine_flag_types() == ARGS | {"draft_model": str}


@pytest.mark.parametrize(
    ("flags", "args"),
    [
        ("", {}),
        ("--tensor-parallel-size 2", {"tensor_parallel_size": 2}),
        ("-tp 2 -q int8", {"tensor_parallel_size": 2, "quantization": "int8"}),
        ("--max_model_len=32K --max_num_seqs 8", {"max_model_len": 32768, "max_num_seqs": 8}),
        ("--kv-cache-memory-bytes 1.5g", {"kv_cache_memory_bytes": 1_500_000_000}),
        ("--dtype bfloat16 --device cpu", {"dtype": "bfloat16", "device": "cpu"}),
        ("--gpu-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        ("--load-format dummy", {"load_format": "dummy"}),
        ("--enforce-eager", {"enforce_eager": True}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
        ("--revision 123", {"revision": "123"}),
        ("--served-model-name a", {"served_model_name": "a"}),
        ("--served-model-name a --served-model-name b", {"served_model_name": ["a", "b"]}),
        ("--served-model-name a b c --port 9", {"served_model_name": ["a", "b", "c"]}),
    ],
)
def test_flags_become_the_args_that_a_file_would_have(serve, flags, args):
    assert serve(f"big {flags}").config.application["args"] == {"model": "big", **args}


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("big --dtype bf16", "args.dtype: bf16 is not known"),
        ("big --max-model-len 0", "max_model_len must be at least 1"),
        ("big --model other", "--model names the model already"),
        ("--api-key first second", "Put the model first, or repeat --api-key"),
        ("--api-key 'two words'", "printable ASCII with no spaces"),
        ("--address auto --num-gpus 1", "applies only to an embedded Ray"),
        ("--speculative-config []", "must be a JSON object"),
    ],
)
def test_a_bad_flag_is_named(serve, command_line, message):
    with pytest.raises(LeadoutError, match=message):
        serve(command_line)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "model.gguf"], "There is no file model.gguf"),
        (["model.gguf"], "There is no file model.gguf"),
        (["./no/such/folder"], "There is no folder"),
        (["--speculative-config", "{"], "not valid JSON"),
        (["missing.yaml"], "cannot be read: No such file"),
    ],
)
def test_a_mistake_stops_start_up_with_one_line_before_ray_starts(monkeypatch, capsys, arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    monkeypatch.setattr(sys, "argv", ["leadout", "serve", *arguments, "--port", str(free_port)])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which Typer replaces
    monkeypatch.setattr(foreground, "_interrupt_on_signals", lambda: None)
    monkeypatch.setattr(foreground, "embedded_ray", lambda gpus: pytest.fail("Ray was started"))
    with pytest.raises(SystemExit) as stop:
        main()
    (line,) = stop.value.code.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("command_line", "keys"),
    [
        ("big", ["from-the-environment"]),
        ("--api-key a --api-key b", ["a", "b"]),
        ("big --api-key a b", ["a", "b"]),
        (f"--api-key a {EXAMPLES / 'one_gpu.yaml'}", ["a"]),
    ],
)
def test_every_key_that_is_given_is_kept(serve, monkeypatch, command_line, keys):
    monkeypatch.setenv("LEADOUT_API_KEY", "from-the-environment")
    assert serve(command_line).api_keys == numbered_keys(keys)


@pytest.mark.parametrize(
    ("old", "variable", "flags", "new"),
    [
        (["a"], "", None, ["a"]),
        ([], "a", None, ["a"]),
        (["a", "b"], "b", None, ["a", "b"]),
        (["a", "b"], "c", None, ["c"]),
        (["a", "b"], "a", ["b"], ["b"]),
    ],
)
def test_the_keys_that_apply_leaves_a_server_with(monkeypatch, old, variable, flags, new):
    monkeypatch.setenv("LEADOUT_API_KEY", variable)
    assert GivenKeys.from_command_line(flags).replacing(numbered_keys(old)) == numbered_keys(new)


def test_the_curl_line_reads_the_key_from_a_private_file_that_goes_with_the_server():
    endpoint = Endpoint("127.0.0.1", 8000, "", reachable=True)
    with foreground.example_curl_command(Config.parse({"model": "m"}), endpoint, "hush") as line:
        assert "hush" not in line
        *_, flag, header = shlex.split(line)
        header_file = Path(header.removeprefix("@"))
        assert flag == "-H"
        assert header_file.read_text() == "Authorization: Bearer hush\n"
        assert header_file.stat().st_mode & 0o777 == 0o600
        assert header_file.stat().st_uid == os.getuid()
    assert not header_file.exists()
