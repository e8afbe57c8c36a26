"""Reading, overriding and validating config files."""

import json
import re
from datetime import date
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from leadout.cluster.placement import place
from leadout.config import Config, router_settings
from leadout.errors import StartupError

REPOSITORY = Path(__file__).parents[1]
SHIPPED = (REPOSITORY / "ray_config.yaml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(content, encoding="utf-8", **args):
        (tmp_path / "config.yaml").write_bytes(content.encode(encoding))
        return Config.load(tmp_path / "config.yaml", args, {})

    return load


@pytest.mark.parametrize(("name", "largest_block"), [("ray_config.yaml", 16), ("ray_config_small.yaml", 8)])
def test_the_shipped_configs_suit_both_serve_and_us(name, largest_block):
    ServeDeploySchema.model_validate(yaml.safe_load((REPOSITORY / name).read_text()))
    assert Config.load(REPOSITORY / name, {}, {}).settings.largest_block == largest_block


def test_no_file_means_the_shipped_pair_and_a_model_alone_means_no_drafter(load):
    assert Config.load(None, {}, {}).settings == load(SHIPPED).settings
    for config in Config.load(None, {"model": "m"}, {}), load(SHIPPED, model="m"):
        assert config.settings.speculative_config is None
        assert list(config.deployments) == ["Router", "Target"]


@pytest.mark.parametrize("target", [{}, {"model": "m"}])
def test_another_pair_does_not_inherit_the_default_pairs_largest_block(target):
    flags = target | {"speculative_config": {"method": "draft_model", "model": "d"}}
    assert Config.load(None, flags, {}).settings.largest_block == 8


def test_flags_override_the_file(load):
    drafter = load(SHIPPED, speculative_config={"num_speculative_tokens": 3}).settings.speculative_config
    assert (drafter.model, drafter.num_speculative_tokens) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 3)
    assert load(SHIPPED, speculative_config={"method": "ngram"}).settings.speculative_config.model is None
    other = load("{model: a, revision: v1, served_model_name: a1}", model="b").settings
    assert (other.revision, other.model_name) == (None, "b")
    with pytest.raises(StartupError, match=r"speculative_config\.model is needed"):
        load(SHIPPED, model="b", speculative_config={"num_speculative_tokens": 3})
    assert Config.load(None, {}, {"port": 9}).tree["http_options"] == {"host": "127.0.0.1", "port": 9}


def test_args_alone_are_completed_with_our_scaling_policy(load):
    config = load("model: m\nmax_model_len: '512'")
    assert config.settings.max_model_len == 512
    assert config.application["autoscaling_policy"] == {"policy_function": "leadout.autoscale:Autoscaler"}
    assert config.initial_replicas("Target") == config.max_replicas("Target") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_with_a_bare_off(load, encoding):
    config = load(SHIPPED.replace("policy: auto ", "policy: off ").replace("\n", "\r\n"), encoding)
    assert router_settings(config.application["deployments"][0]["user_config"]).policy == "off"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_speculative_tokens", "num_speculative_token", "Did you mean num_speculative_tokens"),
        (
            "num_speculative_tokens: 16",
            "num_speculative_tokens: many",
            "speculative_config.num_speculative_tokens: ",
        ),
        ("method: draft_model", "method: eagle9", "speculative_config.method: "),
        ("min_replicas: 1, ", "min_replica: 1, ", "Target.autoscaling_config: .* Did you mean min_replicas"),
        ("min_replicas: 1, ", "min_replicas: 2, ", r"Target.autoscaling_config: max_replicas \(1\) must be"),
        ("name: Drafter", "name: Draftr", "Did you mean Drafter"),
        ("port: 8000", "port: 8000, port: 1", "port is repeated"),
        ("port: 8000", "prot: 8000", "Did you mean port"),
        ("policy: auto ", "policy: fast ", "Router.user_config.policy"),
        ("policy: auto ", "table: [{max_depth: 0, block_size: 1}] ", "table.0: max_depth must be at least 1"),
        ("    args:", "\targs:", "line 9, column 1: it has a tab"),
        ("leadout:build_app", "other:app", "import_path"),
        ("Autoscaler\n", "Autoscaler\n      policy_kwargs: {max_gpu: 1}\n", "Did you mean max_gpus"),
        ("  - name: leadout\n", "  - name: leadout\n    route_prefx: /\n", "Did you mean route_prefix"),
        ("policy: auto ", "polcy: auto ", "Router.user_config: polcy is not known. Did you mean policy"),
        ("policy: auto ", "policy: on ", "Router.user_config.policy"),
        ("name: Drafter", "name: Target", "Target is repeated"),
        ("name: Target", "name: Target\n        ray_actor_options: {num_gpu: 1}", "Did you mean num_gpus"),
        ("name: Target", "name: Target\n        num_replicas: 2", "Target: .*num_replicas"),
        ("name: Router", "name: Router\n        graceful_shutdown_timeout_s: 60", "above the Target's"),
        ("name: leadout", "name:\N{NO-BREAK SPACE}leadout", "has a no-break space"),
        ("port: 8000", "port: yes", "http_options.port must be a finite number"),
        ("    args: ", "    args: &a\n      revision: *a\n     ", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(load, old, new, message):
    assert old in SHIPPED
    with pytest.raises(StartupError, match=message):
        load(SHIPPED.replace(old, new))


def test_vllms_sizes_per_batch_are_read_as_a_table(load):
    text = "{model: m, speculative_config: {method: ngram, num_speculative_tokens_per_batch_size: %s}}"
    policy = load(text % "[[1, 2, 6], [5, 8, 2]]").settings.policy()
    assert policy.name == "table"
    assert [(row.max_depth, row.block_size) for row in policy.table] == [(4, 6), (8, 2)]
    for rows in "[[1, 4, 6], [3, 8, 2]]", "[[2, 4, 6]]", "[[1, 4, -1]]":
        with pytest.raises(StartupError, match="start at 1 and do not overlap"):
            load(text % rows)


def test_a_target_that_may_scale_to_zero_starts_with_one_replica(load):
    config = load(SHIPPED.replace("min_replicas: 1", "min_replicas: 0"))
    assert config.initial_replicas("Target") == 1
    assert config.initial_replicas("Drafter") == 0


def test_a_row_that_could_never_be_reached_is_refused():
    with pytest.raises(StartupError, match="must rise"):
        router_settings({"table": [{"max_depth": 4, "block_size": 1}, {"max_depth": 1, "block_size": 8}]})


def test_quoted_numbers_and_anchors_read_as_the_plain_file_does(load):
    one = "{min_replicas: 1, max_replicas: 1}"
    quoted = re.sub(r": (\d+)\b(?!\.)", r": '\1'", SHIPPED)
    anchored = f"x-one: &one {one}\n" + SHIPPED.replace(one, "*one", 1).replace(
        one, "{<<: *one, max_replicas: 1}"
    )
    assert "'8000'" in quoted and "<<" in anchored
    assert load(quoted).tree == load(anchored).tree == load(SHIPPED).tree


def test_the_router_drains_for_longer_than_the_target(load):
    config = load(SHIPPED.replace("name: Target", "name: Target\n        graceful_shutdown_timeout_s: 300"))
    assert config.deployments["Router"]["graceful_shutdown_timeout_s"] == 305


def every_entry(tree):
    """Yield the container and the key of every value in nested dicts and lists."""
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    for key in keys:
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from every_entry(tree[key])


@pytest.mark.parametrize(
    "junk", [None, True, -1, 0, 1.5, "", "x", [], ["x"], {}, {1: None}, date(2026, 1, 1)]
)
def test_no_value_in_any_place_gives_a_traceback(junk):
    tree = yaml.safe_load((REPOSITORY / "examples/autoscaled_pool.yaml").read_text())
    refused = 0
    for container, key in list(every_entry(tree)):
        original = container[key]
        container[key] = junk
        try:
            json.dumps(place(Config.parse(tree), 8).tree)
        except StartupError:
            refused += 1
        container[key] = original
    assert refused


def test_a_gpu_prefills_longer_chunks_unless_told_otherwise(load):
    unset = load("model: m").settings
    given = load("{model: m, max_num_batched_tokens: 64}").settings
    assert [unset.for_device(kind).token_budget for kind in ("cpu", "gpu")] == [128, 1024]
    assert given.for_device("gpu").token_budget == 64


def test_several_served_model_names_are_kept_and_the_first_is_the_main_one(load):
    settings = load("{model: m, served_model_name: [small, house]}").settings
    assert settings.model_name == "small"
    assert settings.model_names == ["small", "house"]
    assert load("{model: m, served_model_name: []}").settings.model_names == ["m"]
    with pytest.raises(StartupError, match=r"served_model_name\.1 must be text"):
        load("{model: m, served_model_name: [small, 7]}")


@pytest.mark.parametrize(
    ("written", "method"),
    [
        ({"method": "qwen3_next_mtp"}, "mtp"),
        ({"method": "qwen3_5_mtp"}, "mtp"),
        ({"method": "deepseek_mtp"}, "mtp"),
        ({"method": "ngram_gpu"}, "ngram"),
        ({"method": "[ngram]"}, "ngram"),
        ({"model": "[ngram]"}, "ngram"),
        ({"model": "ngram", "method": "ngram"}, "ngram"),
    ],
)
def test_vllms_other_names_for_a_method(load, written, method):
    from_file = Config.parse({"model": "m", "speculative_config": written}).settings.speculative_config
    assert from_file.method == method
    assert from_file.model is None

    # As a flag it names the file's own method, so the rest of the file's block is kept.
    file = f"{{model: m, speculative_config: {{method: {method}, num_speculative_tokens: 3}}}}"
    from_flag = load(file, speculative_config=written).settings.speculative_config
    assert from_flag.method == method
    assert from_flag.num_speculative_tokens == 3
