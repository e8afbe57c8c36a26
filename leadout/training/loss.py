"""The loss: a cross-entropy against both the target's token and its distribution, at each draft position."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.training.feature_cache import Example
from leadout.training.methods import TrainableDrafter

# A step's softmax covers its examples' tokens, the most frequent tokens, and a sample of the others.
_NUM_FREQUENT_TOKENS = 512
_NUM_SAMPLED_TOKENS = 512

_SOFT_LABEL_WEIGHT = 0.5  # of the target's distribution in a label; the rest is its token, one-hot
_MIN_ACCEPTANCE = 0.4  # so that the positions after a hopeless one are still trained


def distillation_loss(
    drafter: TrainableDrafter, examples: Sequence[Example], anchors: Sequence[Tensor]
) -> Tensor:
    """The weighted mean loss of the blocks that follow `anchors`, which has a tensor for each example."""
    device = drafter.device
    label_ids, final_hidden_states, in_reply = _gather_labels(examples, anchors, drafter.block_size)
    candidates, log_weights = _sample_candidates(drafter, examples)

    # All of these are [anchors, block size, candidates].
    draft_logits = drafter.compute_logits(drafter.forward(examples, anchors), candidates)
    draft_logprobs = (draft_logits + log_weights).log_softmax(-1)
    target_logits = drafter.target.compute_logits(final_hidden_states.to(device).float(), candidates)
    target_probs = (target_logits + log_weights).softmax(-1)
    one_hot = label_ids.to(device)[..., None] == candidates
    labels = target_probs.lerp(one_hot.float(), 1 - _SOFT_LABEL_WEIGHT)

    cross_entropy = -(labels * draft_logprobs).sum(-1)
    # A draft token matters only if those before it are accepted, so weigh it by the probability of that.
    label_probs = (draft_logprobs.detach().exp() * one_hot).sum(-1)
    acceptance = _MIN_ACCEPTANCE + (1 - _MIN_ACCEPTANCE) * label_probs
    weights = acceptance.cumprod(1) / acceptance * in_reply.to(device)
    return (cross_entropy * weights).sum() / weights.sum()


def _gather_labels(
    examples: Sequence[Example], anchors: Sequence[Tensor], block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Look up what the target produced at each draft position.

    Returns its tokens, [anchors, block size]; the final hidden states that it sampled them from, [anchors,
    block size, hidden size]; and a mask, [anchors, block size], that is False past the end of a reply.
    """
    label_ids = []
    final_hidden_states = []
    in_reply = []
    for example, example_anchors in zip(examples, anchors, strict=True):
        last_input = len(example.tokens) - 2
        positions = example_anchors[:, None] + torch.arange(block_size)  # of the token before each label
        in_reply.append(positions <= last_input)
        positions = positions.clamp(max=last_input)
        label_ids.append(torch.tensor(example.tokens)[positions + 1])
        final_hidden_states.append(example.hidden_states[positions, -1])
    return torch.cat(label_ids), torch.cat(final_hidden_states), torch.cat(in_reply)


def _sample_candidates(drafter: TrainableDrafter, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Choose the tokens of a sampled softmax. Return their ids, and the log of how many each stands for.

    The whole LM head would cost more than the drafter. A sample stands for the rare tokens, so that they too
    are pushed down, and the ranking holds over the whole vocabulary.
    """
    always_included = torch.zeros_like(drafter.in_vocabulary)
    always_included[drafter.target.tokens_by_frequency[:_NUM_FREQUENT_TOKENS]] = True
    always_included[[token for example in examples for token in example.tokens]] = True
    included = (drafter.in_vocabulary & always_included).nonzero()[:, 0]
    rare = (drafter.in_vocabulary & ~always_included).nonzero()[:, 0]
    sampled = rare[torch.randperm(len(rare))[:_NUM_SAMPLED_TOKENS]]
    log_weights = torch.zeros(len(included) + len(sampled))
    log_weights[len(included) :] = math.log(max(len(rare) / _NUM_SAMPLED_TOKENS, 1))
    return torch.cat([included, sampled]).to(drafter.device), log_weights.to(drafter.device)
