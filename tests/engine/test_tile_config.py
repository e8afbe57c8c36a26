"""`tile_config`: the file of measured tiles, from the disk to a launch."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

triton = pytest.importorskip("triton")

from leadout.engine.config import EngineSettings  # noqa: E402
from leadout.engine.resolved_config import ResolvedConfig  # noqa: E402
from leadout.engine.selftest.interpreter import INTERPRETER  # noqa: E402
from leadout.engine.worker import model_runner  # noqa: E402
from leadout.errors import StartupError  # noqa: E402
from leadout.kernels.backends import kernels_for  # noqa: E402
from leadout.kernels.gpu.device import Gpu  # noqa: E402
from leadout.kernels.tile_config import MeasuredTile, TileConfig  # noqa: E402

# As version 1 stores it.
SAMPLE = """{"format_version": 1, "gpu": "NVIDIA H200", "triton": "3.6.0", "tiles": [
 {"outputs": 256, "inputs": 64, "weight_dtype": "float16", "activation_dtype": "float16", "max_tokens": 16,
  "block_m": 32, "block_n": 128, "num_warps": 8, "num_stages": 4}]}"""
TILE = MeasuredTile(256, 64, "float16", "float16", 16, 32, 128, 8, 4)
MEASURED_HERE = TileConfig("NVIDIA H200", triton.__version__, (TILE,))


def kernels_on_an_h200(config):
    with (
        patch.object(Gpu, "of", lambda _: INTERPRETER),
        patch.object(torch.cuda, "get_device_name", lambda _: "NVIDIA H200"),
    ):
        return kernels_for(torch.device("cuda"), torch.float16, tile_config=config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_however_an_editor_saved_it(tmp_path, encoding):
    path = tmp_path / "tiles.json"
    path.write_text(SAMPLE + " \n\n", encoding=encoding, newline="\r\n")
    config = TileConfig.read(str(path))
    assert config == TileConfig("NVIDIA H200", "3.6.0", (TILE,))
    config.save(path)
    assert json.loads(path.read_text()) == json.loads(SAMPLE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        ("", "not valid JSON"),
        ("[]", "format_version 1"),
        (SAMPLE.replace('"format_version": 1', '"format_version": 2'), "format_version 1"),
        (SAMPLE.replace('"block_m"', '"split_k"'), "must have exactly outputs, inputs"),
        (SAMPLE.replace('"block_m": 32', '"block_m": "32"'), "block_m in .* must be a positive integer"),
        (SAMPLE.replace('"float16"', '"cuda"', 1), "weight_dtype in .* must be one of"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path, content, cause):
    path = tmp_path / "tiles.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(StartupError, match=f"tile_config: .*{cause}"):
        ResolvedConfig.resolve(EngineSettings("/no/such/model", tile_config=str(path)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gpu": "NVIDIA L4"}, "measured on NVIDIA L4 with .* this is NVIDIA H200"),
        ({"triton": "3.1.0"}, "with Triton 3.1.0"),
        ({"tiles": (TILE._replace(block_n=32),)}, "could change the text"),
        ({"tiles": (TILE._replace(num_stages=99),)}, "does not fit"),
    ],
)
def test_tiles_that_are_not_known_to_keep_the_bits_are_refused(changes, cause):
    with pytest.raises(StartupError, match=cause):
        kernels_on_an_h200(replace(MEASURED_HERE, **changes))


def test_a_tile_is_launched_for_its_shape_and_tokens_only():
    kernels = kernels_on_an_h200(MEASURED_HERE)
    weight = kernels.pack(torch.zeros(256, 64, dtype=torch.float16))
    launches = []
    with patch.object(Gpu, "launch", lambda *_: lambda *args, **options: launches.append(options)):
        for num_tokens in 1, 16, 17:
            kernels.linear(torch.zeros(num_tokens, 64), weight)
    assert [options["num_warps"] for options in launches] == [8, 8, 4]


def test_a_replica_gets_the_tiles_without_the_file(target, tmp_path):
    path = tmp_path / "tiles.json"
    MEASURED_HERE.save(path)
    resolved = ResolvedConfig.resolve(EngineSettings(target, max_model_len=32, tile_config=str(path)))
    path.unlink()
    with patch.object(model_runner, "kernels_for", wraps=kernels_for) as spy:
        model_runner.ModelRunner.load(resolved, resolved.target)
    assert MEASURED_HERE in spy.call_args.args
