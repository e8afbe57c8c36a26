"""Tiny random drafters, each saved in its published layout by the package that is also its oracle.

An oracle takes the tokens so far, and the draft tokens. It returns the logits of each draft token.
"""

import json
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import torch
import transformers
from safetensors.torch import save_file

from tests import families
from tests.families import FULL, LINEAR, SLIDING, WINDOW, edit_config, edit_tensors, randomise

BLOCK_SIZE = 4


class Pair(NamedTuple):
    target: str
    speculative: dict  # with no method, where the checkpoint tells it
    oracle: Callable


def make_pair(kind, family, folder, **options):
    folder = Path(folder)
    shape = {"layer_types": [LINEAR, LINEAR, FULL]} if "qwen3_5" in family else {}  # as MTP's oracle expects
    target = families.save_family(family, folder / "target", **shape)
    (folder / "drafter").mkdir()
    oracle = KINDS[kind](families.random_model(family, **shape), folder / "drafter", **options)
    named = {"method": "mtp"} if kind == "mtp" else {"model": str(folder / "drafter")}
    return Pair(target, named | {"num_speculative_tokens": BLOCK_SIZE}, torch.no_grad()(oracle))


def read(target, tokens, **options):
    return target(torch.tensor([tokens]), output_hidden_states=True, **options)


def layer_shape(target, **keys):
    text = target.config.get_text_config()
    shape = {"vocab_size": text.vocab_size, "hidden_size": text.hidden_size, "intermediate_size": 40}
    return shape | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 14} | keys


def save(folder, config, tensors, pickled=None):
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: each.detach().clone() for name, each in tensors.items()}
    torch.save(tensors, folder / pickled) if pickled else save_file(tensors, folder / "model.safetensors")


def dflash(target, folder, scale=1.0, **keys):
    """`scale` is what the embeddings must be multiplied by."""
    from dflash.model import DFlashDraftModel, extract_context_feature

    layers = target.config.get_text_config().num_hidden_layers
    config = transformers.Qwen3Config(
        **layer_shape(target, num_hidden_layers=2, layer_types=[SLIDING, FULL], block_size=8),
        use_sliding_window=True,
        sliding_window=WINDOW,
        num_target_layers=layers,
        dflash_config={"mask_token_id": 200, "target_layer_ids": [0, layers - 1]} | keys.pop("nested", {}),
        **keys,
    )
    model = randomise(DFlashDraftModel(config).eval(), seed=1)
    model.save_pretrained(folder)

    def oracle(tokens, draft_tokens):
        block = torch.tensor([[tokens[-1], *[200] * BLOCK_SIZE]])
        hidden = model(
            target_hidden=extract_context_feature(read(target, tokens[:-1]).hidden_states, [0, layers - 1]),
            noise_embedding=target.get_input_embeddings().weight[block] * scale,
            position_ids=torch.arange(len(tokens) + BLOCK_SIZE)[None],
        )
        return model.compute_logits(hidden, target.lm_head)[0, 1:]

    return oracle


@cache
def _speculators():
    """Its package imports a data pipeline, which a forward pass does not use."""
    unused = [name for name in ("datasets", "hs_connectors") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unused, MagicMock()))
    try:
        return import_module("speculators.models.eagle3")
    finally:
        for name in unused:
            del sys.modules[name]


def eagle3(target, folder, original=False, model_type="llama", layers=1, rows=100, **variants):
    package, vocabulary = _speculators(), target.config.get_text_config().vocab_size
    shape = layer_shape(target, num_hidden_layers=layers, model_type=model_type)
    layer = transformers.AutoConfig.for_model(**shape, attn_implementation="eager")
    config = package.Eagle3SpeculatorConfig(
        transformer_layer_config=layer,
        draft_vocab_size=rows,
        eagle_aux_hidden_state_layer_ids=[1, 2, 1],
        **variants,
    )
    model = randomise(package.Eagle3DraftModel(config).eval(), seed=1)
    for each in model.layers:  # sharp attention would magnify rounding at each token of a chain
        each.self_attn.q_proj.weight.mul_(0.2)
    ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))[:rows].sort().values
    tensors = {name: each for name, each in model.state_dict().items() if not name.startswith("verifier")}
    if rows < vocabulary:
        tensors |= {"d2t": ids - torch.arange(rows), "t2d": torch.isin(torch.arange(vocabulary), ids)}
    if original:  # a pickle, which borrows the target's embedding and counts layers from their outputs
        model.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        del tensors["embed_tokens.weight"]
        keys = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": rows}
        keys["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
        save(folder, shape | keys, tensors, "pytorch_model.bin")
    else:
        save(folder, json.loads(config.to_json_string()), tensors)

    def oracle(tokens, draft_tokens):
        """Its later steps are fed the tokens that follow, so the draft tokens are put there."""
        states, steps = read(target, tokens[:-1]).hidden_states, []
        hidden_states = torch.cat([states[1], states[2], states[1]], dim=-1)
        hidden_states = torch.nn.functional.pad(hidden_states, (0, 0, 0, len(draft_tokens)))
        shifted = torch.tensor([[*tokens[1:], *draft_tokens]])
        with model.lm_head.register_forward_hook(lambda _, __, out: steps.append(out[0, len(tokens) - 2])):
            model(hidden_states, shifted, torch.zeros_like(shifted), ttt_steps=len(draft_tokens))
        return torch.full((len(draft_tokens), vocabulary), -torch.inf).index_copy_(1, ids, torch.stack(steps))

    return oracle


def medusa(target, folder, blocks=1):
    from medusa.model import medusa_model

    base = MagicMock(lm_head=target.lm_head, dtype=torch.float32, device="cpu")
    with patch.object(medusa_model, "AutoTokenizer"):
        heads = randomise(medusa_model.MedusaModel(base, BLOCK_SIZE + 1, blocks).medusa_head, seed=1)
    save(
        folder, {"medusa_num_heads": 2, "medusa_num_layers": blocks}, heads.state_dict(), "medusa_lm_head.pt"
    )

    def oracle(tokens, draft_tokens):
        last = read(target, tokens[:-1]).hidden_states[-1][0, -1]
        return torch.stack([head(last) for head in heads[:BLOCK_SIZE]])

    return oracle


def mtp(target, folder):
    """The target's class neither builds nor saves the head, so it is added to the target's file."""
    from transformers.modeling_layers import MtpModel

    text, folder = target.config.get_text_config(), folder.parent / "target"
    text.num_mtp_layers, text.mtp_layer_types = 1, [FULL]
    model = MtpModel(target, 1).eval()
    layer = randomise(model.layers[0], seed=1, zero_centred=True)
    published = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "mtp_block": "layers.0",
        "post_norm": "norm",
    }
    parts = ((*name.split(".", 1), each) for name, each in layer.state_dict().items())
    head = {f"mtp.{published[first]}.{rest}": each for first, rest, each in parts}
    edit_tensors(folder, lambda tensors: tensors | head)
    keys, declared = json.loads((folder / "config.json").read_text()), {"mtp_num_hidden_layers": 1}
    edit_config(
        folder, **{"text_config": keys["text_config"] | declared} if "text_config" in keys else declared
    )

    def oracle(tokens, draft_tokens):
        states, logits = read(target, tokens[:-1]).hidden_states[-1], []
        for count in range(len(draft_tokens)):
            shifted = torch.tensor([[*tokens[1:], *draft_tokens[:count]]])
            positions = torch.arange(shifted.shape[1])[None]
            last = model.forward_layer(0, states, positions[None], None, input_ids=shifted)[:, -1:]
            states = torch.cat([states, last], dim=1)
            logits.append(target.lm_head(last[0, 0]))
        return torch.stack(logits)

    return oracle


def assistant(target, folder, **keys):
    text = target.config.get_text_config()
    narrow = families.SHAPE | families.GEMMA4 | {"hidden_size": 24, "vocab_size_per_layer_input": 0}
    narrow |= {"attention_k_eq_v": text.attention_k_eq_v, "model_type": text.model_type}
    name = "Gemma4UnifiedAssistant" if "unified" in text.model_type else "Gemma4Assistant"
    config = getattr(transformers, f"{name}Config")(
        text_config=narrow, backbone_hidden_size=text.hidden_size, **keys
    )
    model = randomise(getattr(transformers, f"{name}ForCausalLM")(config).eval(), seed=1)
    if model.masked_embedding:
        order = torch.randperm(text.vocab_size, generator=torch.Generator().manual_seed(0))
        model.masked_embedding.token_ordering.copy_(order)
    model.save_pretrained(folder)

    def oracle(tokens, draft_tokens):
        out = read(target, tokens[:-1], return_shared_kv_states=True)
        state, shared, logits = out.hidden_states[-1][:, -1:], dict(out.shared_kv_states), []
        shared[SLIDING] = tuple(each[:, :, -WINDOW:] for each in shared[SLIDING])  # it would see one more
        for token in [tokens[-1], *draft_tokens[:-1]]:
            both = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
            at = torch.tensor([[len(tokens) - 1]])
            step = model(inputs_embeds=both, position_ids=at, shared_kv_states=shared)
            state, row = step.last_hidden_state, step.logits[0, 0]
            logits.append(row.masked_fill(row == row.min(), -torch.inf) if model.masked_embedding else row)
        return torch.stack(logits)

    return oracle


KINDS = {"dflash": dflash, "eagle3": eagle3, "medusa": medusa, "mtp": mtp, "assistant": assistant}
