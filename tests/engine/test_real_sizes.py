import math
import pickle

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from leadout.distributed.group import TensorParallelGroup
from leadout.loader.inventory import WeightInventory
from leadout.models.gemma4 import layer_config
from leadout.models.hf_config import with_overrides
from leadout.models.layers.rope import rope_table
from tests.real_sizes import CONFIGS, PARAMETERS, inspect
from tests.tiny import FP8_LAYOUTS


@pytest.mark.parametrize("name", CONFIGS)
def test_parameters_and_rotations(tmp_path, name):
    checkpoint = pickle.loads(pickle.dumps(inspect(name, tmp_path).sharded(4, "tensor_parallel_size")))
    checkpoint.build(
        checkpoint.config, inventory := WeightInventory(checkpoint.dtype, None, TensorParallelGroup()), 1
    )
    counted = sum(math.prod(shape) for key, shape in inventory.shapes.items() if "layer_scalar" not in key)
    config = AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        oracle = AutoModelForCausalLM.from_config(config)
    assert counted == sum(each.numel() for each in oracle.parameters()) == PARAMETERS[name]

    positions, ours, kind = torch.arange(0, 9000, 499), checkpoint.config, ()
    if "gemma" in name:
        ours, kind = layer_config(ours, 5), ("full_attention",)
    given = positions.expand(3, 1, -1) if "Qwen" in name else positions[None]
    cos, sin = type(oracle.model.rotary_emb)(config)(torch.zeros(1), given, *kind)
    table = rope_table(ours, 9000)[positions]
    half = table.shape[1] // 2
    assert_close(table, torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1), atol=1e-5, rtol=0)


def test_quantised_weights_are_counted_as_they_are_held(tmp_path):
    packed = inspect("gpt-oss-20b", tmp_path)
    assert packed.cache_spec.weight_bytes == pytest.approx(13.76e9, rel=0.002)  # the size of its files
    assert packed.dtype == torch.bfloat16 and packed.config.dtype is None
    for name in ("Qwen3.6-27B", "Qwen3.6-35B-A3B"):
        narrow = inspect(name, tmp_path, quantization_config=FP8_LAYOUTS["block"][0])
        assert 1 < narrow.cache_spec.weight_bytes / PARAMETERS[name] < 1.15
        assert narrow.sharded(4, "ranks").rank_cache_spec.weight_bytes < 0.26 * narrow.cache_spec.weight_bytes
        assert narrow.dtype == torch.bfloat16


def test_gemma_reads_its_global_heads_where_older_transformers_leave_them(tmp_path):
    config = inspect("gemma-4-31B", tmp_path).config
    older = with_overrides(config, global_head_dim=512, num_global_key_value_heads=4)
    vars(older).pop("per_layer_config", None)
    for each in config, older:
        layers = [layer_config(each, index) for index in (4, 5)]
        assert [(layer.num_key_value_heads, layer.head_dim) for layer in layers] == [(16, 256), (4, 512)]


def test_ranks_share_unquantised_experts_evenly(tmp_path):
    text = CONFIGS["Qwen3.6-35B-A3B"]["text_config"] | {"moe_intermediate_size": 1536, "num_hidden_layers": 4}
    checkpoint = inspect("Qwen3.6-35B-A3B", tmp_path, text_config=text).sharded(8, "ranks")
    assert checkpoint.rank_cache_spec.weight_bytes < 1.05 * checkpoint.cache_spec.weight_bytes / 8
