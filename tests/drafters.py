"""Tiny random drafters, each saved in its published layout by the package that is also its oracle.

An oracle takes the tokens so far, and the draft tokens. It returns the logits of each draft token.
"""

import json
import sys
from collections.abc import Callable
from functools import cache, partial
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
DFLASH2_KEYS = {"conv_kernel_size": 3, "conv_group_size": 2, "selector_rank": 12, "selector_top_k": 40}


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


def dflash(target, folder, scale=1.0, version=1, saved_keys=None, **keys):
    """`scale` is what the embeddings must be multiplied by. `saved_keys` say the same in vLLM's words."""
    from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature

    layers = target.config.get_text_config().num_hidden_layers
    config = transformers.Qwen3Config(
        **layer_shape(
            target, num_hidden_layers=2, layer_types=keys.pop("layer_types", [SLIDING, FULL]), block_size=8
        ),
        use_sliding_window=True,
        sliding_window=WINDOW,
        num_target_layers=layers,
        dflash_config={"mask_token_id": 200, "target_layer_ids": [0, layers - 1]} | keys.pop("nested", {}),
        **keys,
    )
    model = randomise((DFlash2DraftModel if version == 2 else DFlashDraftModel)(config).eval(), seed=1)
    model.save_pretrained(folder)
    edit_config(folder, **saved_keys or {})

    def oracle(tokens, draft_tokens):
        block = torch.tensor([[tokens[-1], *[200] * BLOCK_SIZE]])
        hidden = model(
            target_hidden=extract_context_feature(read(target, tokens[:-1]).hidden_states, [0, layers - 1]),
            noise_embedding=target.get_input_embeddings().weight[block] * scale,
            position_ids=torch.arange(len(tokens) + BLOCK_SIZE)[None],
        )
        logits = model.compute_logits(hidden, target.lm_head)[0, 1:]
        if version == 1:
            return logits
        # The package gives each slot's probabilities after its own choices, so each slot is asked for alone.
        scores = torch.full_like(logits, -torch.inf)
        for slot, previous in enumerate([tokens[-1], *draft_tokens[:-1]]):
            inputs = hidden[:, [slot + 1]], logits[None, [slot]], torch.tensor([previous])
            _, candidates, probabilities = model.candidate_selector.select(*inputs, temperature=1.0)
            scores[slot, candidates.flatten()] = probabilities.flatten().log()
        return scores

    return oracle


def dflash2(target, folder, **keys):
    return dflash(target, folder, version=2, nested=DFLASH2_KEYS, is_causal=False, **keys)


def in_speculators_layout(kind, target, folder, deepseek_layout=False, **keys):
    """DFlash, DFlash 2 or DSpark as speculators saves it, or else DSpark with DeepSeek's keys and tensors."""
    package = _speculators(kind)
    name = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[kind]
    vocabulary = target.config.get_text_config().vocab_size
    shape = layer_shape(target, num_hidden_layers=2, layer_types=[FULL, SLIDING])
    # Its window counts from the anchor, and vLLM's from each token, so this one is never reached.
    layer = transformers.Qwen3Config(
        **shape, use_sliding_window=True, sliding_window=999, attn_implementation="eager"
    )
    keys = {"draft_vocab_size": vocabulary, "mask_token_id": 200, "aux_hidden_state_layer_ids": [1, 2]} | keys
    config = getattr(package, f"{name}SpeculatorConfig")(transformer_layer_config=layer, **keys)
    config.block_size = BLOCK_SIZE + (0 if config.sample_from_anchor else 1)
    model = randomise(getattr(package, f"{name}DraftModel")(config).eval(), seed=1)

    ids = (
        torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))[: config.draft_vocab_size]
        .sort()
        .values
    )
    tensors = {
        key: x for key, x in model.state_dict().items() if not key.startswith(("verifier", "t2d", "d2t"))
    }
    if deepseek_layout:
        own_keys = {
            key: getattr(config, key) for key in ("block_size", "markov_rank", "enable_confidence_head")
        }
        flat = {"architectures": ["Qwen3DSparkModel"], "mask_token_id": 200, "target_layer_ids": [0, 1]}
        save(folder, layer.to_diff_dict() | own_keys | flat, tensors)
    else:
        model.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        del tensors["embed_tokens.weight"]
        if len(ids) < vocabulary:
            tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(vocabulary), ids)}
        else:
            model.lm_head.weight.copy_(target.lm_head.weight)
            del tensors["lm_head.weight"]
        save(folder, json.loads(config.to_json_string()), tensors)

    def oracle(tokens, draft_tokens):
        """Its forward pass is for training: it takes whole texts, and a mask of the blocks' places."""
        text = torch.tensor([[*tokens, *draft_tokens, 0, 0]])
        states = read(target, text[0].tolist()).hidden_states
        only_the_anchor = (torch.arange(text.shape[1]) == len(tokens) - 1)[None].float()
        inputs = (
            torch.cat([states[1], states[2]], dim=-1),
            text,
            only_the_anchor,
            states[-1],
            torch.zeros_like(text),
        )
        hidden, logits, *_ = model._backbone_forward(*inputs, max_anchors=1)
        hidden, logits = hidden[:, -BLOCK_SIZE:], logits[:, -BLOCK_SIZE:]
        previous = torch.tensor([[tokens[-1], *draft_tokens[:-1]]])
        if kind == "dflash2":
            candidates, scores = model.candidate_selector.select(logits, hidden, previous)
            return torch.full_like(logits, -torch.inf).scatter(2, candidates, scores)[0]
        if getattr(model, "markov_head", None):
            logits = logits + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
            features = torch.cat([hidden, model.markov_head.prev_embeddings(previous)], dim=-1)
            confidences.append(model.confidence_head(features)[0].sigmoid())
        return torch.full((BLOCK_SIZE, vocabulary), -torch.inf).index_copy_(1, ids, logits[0])

    confidences = oracle.confidences = []  # of DSpark, one for each call
    return oracle


@cache
def _speculators(name="eagle3"):
    """Its package imports a data pipeline, which a forward pass does not use."""
    unused = [name for name in ("datasets", "hs_connectors") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unused, MagicMock()))
    try:
        return import_module(f"speculators.models.{name}")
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


KINDS = {
    "dflash": dflash,
    "eagle3": eagle3,
    "medusa": medusa,
    "mtp": mtp,
    "assistant": assistant,
    "dflash2": dflash2,
    "dspark": partial(in_speculators_layout, "dspark", markov_rank=12),
    "speculators dflash": partial(in_speculators_layout, "dflash"),
    "speculators dflash2": partial(in_speculators_layout, "dflash2", **DFLASH2_KEYS),
}
