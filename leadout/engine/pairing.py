"""Resolves a drafter's checkpoint, and checks that it suits the target."""

from dataclasses import replace
from typing import cast

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import SpeculativeSettings
from leadout.engine.drafter_design import grown_drafter_config
from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.inventory import WeightInventory
from leadout.models.drafters.detection import RawConfig, detect_method, read_raw_config
from leadout.models.drafters.network import DraftNetwork, TargetEmbeddings
from leadout.models.drafters.registry import NETWORKS
from leadout.models.hf_config import with_overrides
from leadout.models.registry import ARCHITECTURES
from leadout.text.tokenizer import Tokenizer


def drafter_for(target: Checkpoint, speculative: SpeculativeSettings, tokenizer: Tokenizer) -> Checkpoint:
    """The checkpoint of the drafter that `speculative` names. `tokenizer` is the target's.

    Raises a StartupError that names the mismatch if the drafter does not suit the target.
    """
    if speculative.learn and not speculative.model:
        return _blank_drafter(target, speculative, Source(speculative.learn.path))
    source = Source.resolve(speculative.model, speculative.revision) if speculative.model else target.source
    raw_config = read_raw_config(source)
    method = speculative.method
    is_built_in = method == "mtp" and source == target.source
    if not is_built_in:
        detected = detect_method(source.name, raw_config)
        if detected != method:
            raise StartupError(f"speculative_config.method is {method}, but {source.name} is for {detected}.")
    if method == "draft_model":
        return _resolve_draft_model(source, target, tokenizer, speculative.draft_tensor_parallel_size)

    network = NETWORKS["assistant" if method == "mtp" and not is_built_in else method]
    try:
        drafter = _resolve_network(network, source, raw_config, target, speculative.num_speculative_tokens)
    except Exception as error:  # any key may hold any type, and transformers' validators raise their own
        reason = str(error) if isinstance(error, StartupError) else f"its config.json is invalid: {error}"
        one_line = " ".join(reason.split())
        target_name = "itself" if is_built_in else target.source.name
        raise StartupError(f"{source.name} cannot draft for {target_name}: {one_line}") from error
    return _with_embedding_bytes(drafter, target, speculative)


def _blank_drafter(target: Checkpoint, speculative: SpeculativeSettings, source: Source) -> Checkpoint:
    """The checkpoint of a DFlash that has yet to be learnt. `source` serves only as its name."""
    block_size = speculative.num_speculative_tokens
    config = grown_drafter_config(target, block_size)
    drafter = _resolve_network(
        NETWORKS["dflash"], source, config | config["dflash_config"], target, block_size
    )
    return _with_embedding_bytes(drafter, target, speculative).blank()


def _resolve_network(
    network: type[DraftNetwork],
    source: Source,
    raw_config: RawConfig,
    target: Checkpoint,
    num_speculative_tokens: int,
) -> Checkpoint:
    """Resolve a drafter that takes the target's hidden states."""
    if target.build not in ARCHITECTURES.values():
        raise StartupError("that runs through transformers' own class, which gives no hidden states.")
    if network.draft_style == "kv_sharing" and target.ranks > 1:
        raise StartupError("it reads the target's cache, and so needs a tensor_parallel_size of 1.")
    files = None if target.settings.has_dummy_weights else source
    config, weights_mapper, subclass = network.configure(
        files, raw_config, target.config, num_speculative_tokens
    )
    # It shares the target's embedding and LM head, and follows the target through its whole context.
    config = with_overrides(config, dtype=target.config.dtype, max_position_embeddings=target.max_model_len)
    return Checkpoint.from_config(
        source, subclass or network, config, target.settings, target.max_model_len, weights_mapper
    )


def _with_embedding_bytes(
    drafter: Checkpoint, target: Checkpoint, speculative: SpeculativeSettings
) -> Checkpoint:
    """Count among a network's weights any copy that it needs of the target's embedding and LM head."""
    network = cast(type[DraftNetwork], drafter.build)
    can_share_them = not speculative.in_own_actor and target.ranks == 1
    if network.draft_style == "heads" or can_share_them:
        return drafter
    inventory = WeightInventory(target.dtype, target.quant_config, TensorParallelGroup(), target.bits)
    TargetEmbeddings.load(inventory, target.config, network.uses_target_head)
    cache_spec = drafter.cache_spec._replace(weight_bytes=drafter.cache_spec.weight_bytes + inventory.bytes)
    return replace(drafter, cache_spec=cache_spec, rank_cache_spec=cache_spec)


def _resolve_draft_model(source: Source, target: Checkpoint, tokenizer: Tokenizer, ranks: int) -> Checkpoint:
    """Resolve a draft model, which is an ordinary model with the target's tokenizer."""
    drafter = Checkpoint.inspect(source, target.settings, target.max_model_len)
    difference = _first_vocabulary_difference(drafter.tokenizer(), tokenizer)
    if difference:
        raise StartupError(f"{source.name} has another tokenizer than {target.source.name}: {difference}.")
    return drafter.sharded(ranks, "draft_tensor_parallel_size")


def _first_vocabulary_difference(drafter: Tokenizer, target: Tokenizer) -> str | None:
    """Describe the lowest token id that means different things to the two, if there is one.

    Either may have extra tokens. `vocab_size` is not compared, because it counts padding.
    """
    drafter_texts = {token_id: text for text, token_id in drafter.vocabulary.items()}
    target_texts = {token_id: text for text, token_id in target.vocabulary.items()}
    for token_id in sorted(drafter_texts.keys() & target_texts.keys()):
        if drafter_texts[token_id] != target_texts[token_id]:
            return f"token {token_id} is {drafter_texts[token_id]!r} rather than {target_texts[token_id]!r}"
    return None
