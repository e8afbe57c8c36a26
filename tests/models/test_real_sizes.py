"""The configs of large published models, built on empty weights."""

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
def test_parameter_counts_and_rope_tables_match_transformers(tmp_path, name):
    checkpoint = inspect(name, tmp_path).sharded(4, "tensor_parallel_size")
    checkpoint = pickle.loads(pickle.dumps(checkpoint))  # as on its way to a replica
    inventory = WeightInventory(checkpoint.dtype, checkpoint.quant_config, TensorParallelGroup())
    checkpoint.build(checkpoint.config, inventory, 1)
    # Gemma's layer scalars are buffers in transformers, and are not counted as parameters.
    counted = sum(math.prod(shape) for key, shape in inventory.shapes.items() if "layer_scalar" not in key)
    oracle_config = AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        oracle = AutoModelForCausalLM.from_config(oracle_config)
    assert counted == sum(weight.numel() for weight in oracle.parameters()) == PARAMETERS[name]

    positions = torch.arange(0, 9000, 499)
    # Qwen's multimodal RoPE takes a position on each of three axes.
    position_ids = positions.expand(3, 1, -1) if "Qwen" in name else positions[None]
    rotary_embedding = type(oracle.model.rotary_emb)(oracle_config)
    if "gemma" in name:
        config = layer_config(checkpoint.config, 5)
        cos, sin = rotary_embedding(torch.zeros(1), position_ids, "full_attention")
    else:
        config = checkpoint.config
        cos, sin = rotary_embedding(torch.zeros(1), position_ids)
    table = rope_table(config, 9000)[positions]
    half = table.shape[1] // 2
    assert_close(table, torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1), atol=1e-5, rtol=0)


def test_quantized_weights_are_counted_as_they_are_held(tmp_path):
    mxfp4 = inspect("gpt-oss-20b", tmp_path)
    assert mxfp4.cache_spec.weight_bytes == pytest.approx(13.76e9, rel=0.002)  # the size of its files
    assert mxfp4.config.dtype is None
    assert mxfp4.dtype == torch.bfloat16
    for name in ("Qwen3.6-27B", "Qwen3.6-35B-A3B"):
        fp8 = inspect(name, tmp_path, quantization_config=FP8_LAYOUTS["block"][0])
        assert 1 < fp8.cache_spec.weight_bytes / PARAMETERS[name] < 1.15
        assert fp8.sharded(4, "ranks").rank_cache_spec.weight_bytes < 0.26 * fp8.cache_spec.weight_bytes
        assert fp8.dtype == torch.bfloat16


def test_gemma_reads_its_global_heads_where_older_transformers_leave_them(tmp_path):
    config = inspect("gemma-4-31B", tmp_path).config
    older = with_overrides(config, global_head_dim=512, num_global_key_value_heads=4)
    vars(older).pop("per_layer_config", None)
    for version in config, older:
        layers = [layer_config(version, index) for index in (4, 5)]
        assert [(layer.num_key_value_heads, layer.head_dim) for layer in layers] == [(16, 256), (4, 512)]


def test_unquantized_experts_are_sharded_evenly(tmp_path):
    text = CONFIGS["Qwen3.6-35B-A3B"]["text_config"] | {"moe_intermediate_size": 1536, "num_hidden_layers": 4}
    checkpoint = inspect("Qwen3.6-35B-A3B", tmp_path, text_config=text).sharded(8, "ranks")
    assert checkpoint.rank_cache_spec.weight_bytes < 1.05 * checkpoint.cache_spec.weight_bytes / 8
