"""Files from release 0.1.0 must keep working: a config, and what `leadout render` printed in each form."""

import shlex
from pathlib import Path

import pytest
import yaml
from ray._common.utils import import_attr
from typer.main import get_command

from leadout.cli import app
from leadout.cluster.flags import ConfigSource, engine_flag_types
from leadout.cluster.placement import place
from leadout.cluster.resources import gpus_needed
from leadout.config import Config

RELEASED = Path(__file__).parent / "released"


def read(name):
    return yaml.safe_load((RELEASED / name).read_text())


def apply_command_of_the_ray_up_file():
    """Return the config that the head pipes into `leadout`, and the arguments of that command."""
    words = shlex.split(read("ray_up_aws.yaml")["head_start_ray_commands"][-1])
    pipe = words.index("|")
    assert words[pipe + 1] == "leadout"
    return yaml.safe_load(words[pipe - 1]), words[pipe + 2 :]


def test_a_released_config_loads_and_is_placed_as_it_was():
    config = Config.load(RELEASED / "config.yaml")
    assert config.settings.max_model_len == 32768
    assert config.max_gpus == 8
    assert gpus_needed(place(config, 8)) == {"Target": 2, "Drafter": 1}


@pytest.mark.parametrize("form", ["ray up", "kuberay"])
def test_the_config_inside_a_released_cluster_file_runs_unchanged(form):
    if form == "ray up":
        tree, _ = apply_command_of_the_ray_up_file()
    else:
        tree = yaml.safe_load(read("ray_service.yaml")["spec"]["serveConfigV2"])
    config = Config.parse(tree)
    assert place(config, 0).tree == tree
    assert callable(import_attr(config.application["import_path"]))
    assert callable(import_attr(config.application["autoscaling_policy"]["policy_function"]))


def test_the_command_inside_a_released_ray_up_file_still_reads_its_standard_input():
    _, (name, *arguments) = apply_command_of_the_ray_up_file()
    given = get_command(app).commands[name].make_context(name, arguments).params
    source = ConfigSource.from_command_line(given["config"], {key: given[key] for key in engine_flag_types()})
    assert source == ConfigSource(Path("/dev/stdin"), {})
    assert given["address"] == "auto"
    assert given["wait"] is False
