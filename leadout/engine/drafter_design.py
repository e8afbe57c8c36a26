"""The shape of a new drafter, and which existing ones can be trained further."""

from typing import Any

from leadout.engine.checkpoint import Checkpoint
from leadout.loader.json_file import read_json
from leadout.models.drafters.detection import is_dflash2, read_raw_config, samples_from_anchor

DEFAULT_BLOCK_SIZES = {"dflash": 7, "eagle3": 5, "medusa": 3, "draft_model": 5}
# A drafter that learns while it serves is shown at most so many tokens before a reply.
LEARNING_CONTEXT = 512

_DENSE_ARCHITECTURES = [f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")]
TRAINABLE_DRAFTERS = (
    "DFlash in its first version and layout, EAGLE-3, Medusa, or a model that is one of "
    f"{', '.join(_DENSE_ARCHITECTURES)}"
)

# These are in units of the hidden size squared.
_LAYER_PARAMETERS = 4
_GROWN_PARAMETERS = 9.5  # two narrow layers, which learn from a few hundred replies

_MAX_LAYERS = 5


def is_trainable(drafter: Checkpoint, method: str) -> bool:
    """Whether the training kernels can run a drafter's network."""
    if method == "dflash":
        keys = read_raw_config(drafter.source)
        return not is_dflash2(keys) and not samples_from_anchor(keys) and "speculators_model_type" not in keys
    if method == "draft_model":
        return read_json(drafter.source.folder() / "config.json")["architectures"][0] in _DENSE_ARCHITECTURES
    return method in DEFAULT_BLOCK_SIZES


def input_layer_ids(target: Checkpoint, method: str) -> list[int]:
    """The target's layers whose auxiliary hidden states a new drafter takes as input."""
    if method not in ("dflash", "eagle3"):
        return []
    # An early layer tells which token a position holds, and the late ones what is coming.
    num_layers = target.config.num_hidden_layers
    candidates = {min(2, num_layers - 1), num_layers // 2, max(num_layers - 3, 1)}
    layer_ids = sorted(candidates - {0})
    if method == "eagle3":  # it takes exactly three, so a shallow target's are repeated
        return (layer_ids * 3)[:3]
    return layer_ids


def grown_drafter_config(target: Checkpoint, block_size: int) -> dict[str, Any]:
    """The config.json of the DFlash that a server grows from nothing.

    Its shape depends on the target alone, since every replica allocates it before anything is learnt. Its
    window keeps it from meeting a longer context in service than it has learnt from.
    """
    num_parameters = _GROWN_PARAMETERS * target.config.hidden_size**2
    config = new_drafter_config(target, "dflash", block_size, num_parameters)
    return config | {
        "use_sliding_window": True,
        "sliding_window": LEARNING_CONTEXT,
        "layer_types": ["sliding_attention"] * config["num_hidden_layers"],
        "is_causal": False,
    }


def new_drafter_config(
    target: Checkpoint, method: str, block_size: int, num_parameters: float
) -> dict[str, Any]:
    """The config.json of a new drafter with about `num_parameters`, in its method's published layout."""
    target_config = target.config
    if method == "medusa":
        return {
            "medusa_num_heads": block_size,
            "medusa_num_layers": 1,
            "base_model_name_or_path": target.settings.model,
        }
    decoder_config = _decoder_config(target, method, num_parameters)
    if method == "draft_model":
        return decoder_config | {
            "architectures": ["LlamaForCausalLM"],
            "tie_word_embeddings": target_config.tie_word_embeddings,
        }
    # Ours name the layer that a hidden state enters, and the published configs the one that it leaves.
    layer_ids = [layer_id - 1 for layer_id in input_layer_ids(target, method)]
    if method == "eagle3":
        vocab_size = target_config.vocab_size
        return decoder_config | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": min(max(vocab_size // 4, 256), vocab_size, 32000),
            "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": layer_ids},
        }
    dflash_config: dict[str, Any] = {"target_layer_ids": layer_ids, "mask_token_id": _unused_token(target)}
    if target_config.model_type.startswith("gemma"):
        dflash_config["input_embedding_scale"] = 1.0
        dflash_config["final_logit_softcapping"] = target_config.final_logit_softcapping
    return decoder_config | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "attention_bias": True,
        "block_size": block_size + 1,
        "num_target_layers": target_config.num_hidden_layers,
        "dflash_config": dflash_config,
    }


def _decoder_config(target: Checkpoint, method: str, num_parameters: float) -> dict[str, Any]:
    """A Llama config with the target's hidden size, and the depth and MLP size that the budget allows."""
    hidden_size = target.config.hidden_size
    projection_parameters = len(input_layer_ids(target, method)) * hidden_size**2
    decoder_parameters = num_parameters - projection_parameters
    num_layers = 1
    if method != "eagle3":
        affordable_layers = round(decoder_parameters / (_LAYER_PARAMETERS * hidden_size**2))
        num_layers = min(max(affordable_layers, 1), _MAX_LAYERS)

    head_dim = _choose_head_dim(hidden_size)
    num_kv_heads = _choose_num_kv_heads(hidden_size, head_dim)
    num_heads = 2 * num_kv_heads
    attention_parameters = 2 * (num_heads + num_kv_heads) * head_dim * hidden_size
    mlp_parameters = decoder_parameters / num_layers - attention_parameters
    intermediate_size = min(mlp_parameters / (3 * hidden_size), 4 * hidden_size)
    return {
        "model_type": "llama",
        "dtype": str(target.dtype).removeprefix("torch."),
        "vocab_size": target.config.vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": 128 * max(round(intermediate_size / 128), 1),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": target.max_model_len,
        "tie_word_embeddings": False,
    }


def _unused_token(target: Checkpoint) -> int:
    """A token to serve as DFlash's mask: a special one that chats never hold, or else the last."""
    tokenizer = target.tokenizer()
    unused = {
        tokenizer.added_tokens[text] for text in tokenizer.special_tokens if text not in tokenizer.template
    }
    unused -= target.end_tokens(tokenizer)
    return max(unused, default=target.config.vocab_size - 1)


def _choose_head_dim(hidden_size: int) -> int:
    if hidden_size >= 2048:
        return 128
    if hidden_size >= 256:
        return 64
    return 16


def _choose_num_kv_heads(hidden_size: int, head_dim: int) -> int:
    """Enough KV heads to span about a quarter of the hidden size, and about three at the least."""
    wanted = max(hidden_size / 4 / head_dim, 3)
    # transformers' Llama needs the query heads, of which there are twice as many, to divide the hidden size.
    allowed = [count for count in range(1, hidden_size) if hidden_size % (2 * count) == 0]
    return min(allowed, key=lambda count: abs(count - wanted))
