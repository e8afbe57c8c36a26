"""Checks that a drafter's checkpoint suits its target, and says what to build from it."""

from dataclasses import replace

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import SpeculativeSettings
from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.weights import Inventory
from leadout.models.drafters.detection import method_of, read_raw
from leadout.models.drafters.network import TargetEmbeddings
from leadout.models.drafters.registry import NETWORKS
from leadout.models.layers.basic import amended
from leadout.models.registry import ARCHITECTURES
from leadout.text.tokenizer import Tokenizer


def drafter_for(target: Checkpoint, speculative: SpeculativeSettings, tokenizer: Tokenizer) -> Checkpoint:
    source = Source.resolve(speculative.model, speculative.revision) if speculative.model else target.source
    raw, method = read_raw(source), speculative.method
    built_in = method == "mtp" and source == target.source
    if not built_in and (found := method_of(source.name, raw)) != method:
        raise StartupError(f"speculative_config.method is {method}, but {source.name} is for {found}.")
    if method == "draft_model":
        return _draft_model(source, target, tokenizer, speculative.draft_tensor_parallel_size)
    network = NETWORKS["assistant" if method == "mtp" and not built_in else method]
    try:
        if target.build not in ARCHITECTURES.values():
            raise StartupError("that runs through transformers' own class, which gives no features.")
        if network.draft_style == "kv_sharing" and target.ranks > 1:
            raise StartupError("it reads the target's cache, and so needs a tensor_parallel_size of 1.")
        config, naming = network.design(source, raw, target.config, speculative.num_speculative_tokens)
        # It shares the target's tables, and follows it through its whole context.
        config = amended(config, dtype=target.config.dtype, max_position_embeddings=target.max_model_len)
        drafter = Checkpoint.of(source, network, config, target.settings, target.max_model_len, naming)
    except Exception as error:  # any key may hold any type, and transformers' validators raise their own
        reason = error if isinstance(error, StartupError) else f"its config.json is invalid: {error}"
        pair = f"{source.name} cannot draft for {'itself' if built_in else target.source.name}"
        raise StartupError(f"{pair}: {' '.join(str(reason).split())}") from error
    own_tables = network.draft_style != "heads" and (speculative.in_own_actor or target.ranks > 1)
    return _with_tables(drafter, target) if own_tables else drafter


def _with_tables(drafter: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Counts the copy that it needs where it cannot use the target's own."""
    TargetEmbeddings.load(
        tables := Inventory(target.dtype, None, TensorParallelGroup(), target.bits), target.config
    )
    footprint = drafter.cache_spec._replace(weight_bytes=drafter.cache_spec.weight_bytes + tables.bytes)
    return replace(drafter, cache_spec=footprint, rank_cache_spec=footprint)


def _draft_model(source: Source, target: Checkpoint, tokenizer: Tokenizer, ranks: int) -> Checkpoint:
    drafter = Checkpoint.inspect(source, target.settings, target.max_model_len)
    if difference := _first_difference(drafter.tokenizer(), tokenizer):
        raise StartupError(f"{source.name} has another tokenizer than {target.source.name}: {difference}.")
    return drafter.sharded(ranks, "draft_tensor_parallel_size")


def _first_difference(*tokenizers: Tokenizer) -> str | None:
    """Compares the tokens, not `vocab_size`, which counts padding. Either may add tokens at the end."""
    first, second = ({token: text for text, token in each.vocabulary.items()} for each in tokenizers)
    for token in sorted(first.keys() & second.keys()):
        if first[token] != second[token]:
            return f"token {token} is {first[token]!r} rather than {second[token]!r}"
    return None
