"""The loss: each guess should match the target's token, and its odds for the others."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.training.cache import Example
from leadout.training.learners import Learner

_COMMON, _SAMPLED = 512, 512  # tokens in a step's shortlist, beside those of its examples
_SOFT = 0.5  # the share of a label that is the target's odds, rather than its token
_HOPE = 0.4  # a guess after a hopeless one still counts for this much of it


def loss(learner: Learner, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
    device, steps = learner.device, torch.arange(learner.guesses)
    truths, present, finals = [], [], []
    for example, starts in zip(examples, anchors, strict=True):
        before, last = starts[:, None] + steps, len(example.tokens) - 2
        present.append(before <= last)
        truths.append(torch.tensor(example.tokens)[before.clamp(max=last) + 1])
        finals.append(example.features[before.clamp(max=last), -1])
    tokens, stand_for = _shortlist(learner, examples)
    logits = learner.logits(learner.hidden(examples, anchors), tokens) + stand_for
    odds = (learner.target.logits(torch.cat(finals).to(device).float(), tokens) + stand_for).softmax(-1)
    hits, logprobs = torch.cat(truths).to(device)[..., None] == tokens, logits.log_softmax(-1)
    errors = -(odds.lerp(hits.float(), 1 - _SOFT) * logprobs).sum(-1)
    # A guess matters only as far as those before it are accepted.
    survival = _HOPE + (1 - _HOPE) * (logprobs.detach().exp() * hits).sum(-1)
    weights = survival.cumprod(1) / survival * torch.cat(present).to(device)
    return (errors * weights).sum() / weights.sum()


def _shortlist(learner: Learner, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """The tokens to score, and the log of how many each stands for.

    The whole head would cost more than the drafter. A sample stands for the rare tokens, so that they too
    are pushed down, and the ranking holds over the whole vocabulary.
    """
    certain = torch.zeros_like(learner.known)
    certain[learner.target.by_frequency[:_COMMON]] = True
    certain[[token for example in examples for token in example.tokens]] = True
    kept, rare = ((learner.known & each).nonzero()[:, 0] for each in (certain, ~certain))
    sampled = rare[torch.randperm(len(rare))[:_SAMPLED]]
    stand_for = torch.zeros(len(kept) + len(sampled))
    stand_for[len(kept) :] = math.log(max(len(rare) / _SAMPLED, 1))
    return torch.cat([kept, sampled]).to(learner.device), stand_for.to(learner.device)
