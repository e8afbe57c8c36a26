"""What the Targets collect, and what the Trainer keeps of it."""

import random
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from leadout.engine.request import Request, Sampling
from leadout.learning import collector
from leadout.learning.collector import ServedReply
from leadout.learning.example_store import MAX_REPLIES_PER_PROMPT, ExampleStore
from leadout.policy.admission import Decision
from tests.late_stream import late_device
from tests.learning.conftest import Replica, resolve

HIDDEN_SIZE = 4


@pytest.fixture(scope="module")
def late_replica(learnable_target, tmp_path_factory):
    """A replica on a late device, whose cache is so small that requests are preempted."""
    resolved = resolve(learnable_target, tmp_path_factory.mktemp("drafters"))
    small = replace(
        resolved.settings, kv_cache_memory_bytes=100_000, max_num_batched_tokens=24, max_num_seqs=4
    )
    with late_device(graphs=True) as stream:
        replica = Replica(replace(resolved, settings=small))
    return replica, stream, resolved, AutoModelForCausalLM.from_pretrained(learnable_target)


@settings(max_examples=8)
@given(seed=st.integers(0, 1 << 30))
def test_collected_hidden_states_are_those_of_transformers(late_replica, seed):
    replica, stream, resolved, oracle = late_replica
    stream.reseed(seed)
    rng = random.Random(seed)
    shared = rng.choices(range(1, 257), k=40)
    requests = [
        Request(
            shared[: rng.randrange(41)] + rng.choices(range(1, 257), k=rng.randint(1, 20)),
            rng.randint(8, 60),
            Sampling(rng.choice([0, 1.0]), 0, 1.0, seed),
            end_tokens=frozenset(rng.choice([[], [33]])),
            decision=Decision(rng.choice([0, 3]), "test"),
            may_learn=index > 0,
        )
        for index in range(5)
    ]
    engine = replica.engine
    replica.replies.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collector, "LEARNING_CONTEXT", 30)
        patch.setattr(collector, "MAX_REPLY_TOKENS", 40)
        sequences = [engine.add(request) for request in requests]
        for _ in range(rng.randrange(20)):
            engine.step()
        engine.remove(requests[-1].id)
        while engine.scheduler.depth:
            engine.step()

    assert len(replica.replies) == 4
    assert any(replica.replies)
    for reply in filter(None, replica.replies):
        assert any(sequence.tokens[: len(reply.tokens)] == reply.tokens for sequence in sequences[1:])
        assert reply.prompt_length - 30 <= reply.start < reply.prompt_length
        assert len(reply.tokens) - reply.prompt_length <= 40 + 3
        with torch.no_grad():
            layers = oracle(torch.tensor([reply.tokens[:-1]]), output_hidden_states=True).hidden_states
        expected = torch.cat([layers[layer][0, reply.start :] for layer in resolved.returned_layers], dim=1)
        collected = torch.from_numpy(np.concatenate(reply.hidden_states)).view(torch.bfloat16).float()
        torch.testing.assert_close(collected, expected, rtol=2**-7, atol=1e-3)


def reply_to(prompt, answer=(7, 8, 9, 10), start=0):
    """A reply whose hidden state at each position holds that position, and the first token of the answer."""
    tokens = [*prompt, *answer]
    rows = torch.tensor([[position, answer[0], 0, 0] for position in range(start, len(tokens) - 1)])
    pieces = [rows.bfloat16().view(torch.int16).numpy()]
    return ServedReply(tokens, len(prompt), Sampling(0, 0, 1, 5), [0], False, start, pieces)


@pytest.fixture
def store(tmp_path):
    return ExampleStore(tmp_path, 1e9, HIDDEN_SIZE)


def test_another_reply_to_a_prompt_gets_the_first_ones_context_and_time(store):
    prompt = list(range(20))
    assert store.add(reply_to(prompt, start=4), now=100)
    assert not store.add(reply_to(prompt, start=16), now=200)
    assert store.add(reply_to(prompt, (1, 2, 3, 4), start=16), now=200)
    (entries,) = store.by_prompt()
    _, second = store.read(entries)
    assert (second.num_omitted, second.prompt_length, second.tokens[:2]) == (4, 16, [4, 5])
    assert second.hidden_states[:, 0, 0].tolist() == list(range(4, 23))
    assert second.hidden_states[:, 0, 1].tolist() == [7] * 15 + [1] * 4

    for first_token in range(20, 30):
        store.add(reply_to(prompt, (first_token, 2, 3, 4)), now=200)
    assert len(store) == MAX_REPLIES_PER_PROMPT
    store.expire(served_before=101)
    assert len(store) == 0
    assert not store.add(reply_to(prompt), now=300, is_repeat=True)


def test_the_oldest_go_first_to_keep_within_the_size(tmp_path):
    store = ExampleStore(tmp_path, 5000, HIDDEN_SIZE)
    for index in range(40):
        store.add(reply_to([index, 1]), now=index)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 5000
    kept = [entries[0].served_at for entries in store.by_prompt()]
    assert 5 < len(kept) < 40
    assert kept == list(range(40 - len(kept), 40))
    assert store.is_full
    assert not store.add(reply_to([39, 1], (1, 2, 3, 4)), now=40, is_repeat=True)


def test_damaged_files_are_dropped_as_the_store_opens_and_as_it_reads(store, tmp_path):
    for index in range(4):
        store.add(reply_to([index, 1]), now=0)
    (tmp_path / "1.safetensors").write_bytes(b"")
    (tmp_path / "2.safetensors").write_bytes((tmp_path / "2.safetensors").read_bytes()[:-3])
    (tmp_path / "5.safetensors.partial").write_bytes((tmp_path / "3.safetensors").read_bytes())
    reopened = ExampleStore(tmp_path, 1e9, HIDDEN_SIZE)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["3.safetensors", "4.safetensors"]
    (tmp_path / "3.safetensors").unlink()
    assert {example.tokens[0] for example in islice(reopened.sample(4, random.Random(0)), 20)} == {3}


def test_recent_prompts_are_sampled_most_and_later_ones_never(store):
    for index in range(210):
        store.add(reply_to([index, 1]), now=0)
        if index < 50:  # more replies must not make an old prompt more likely
            store.add(reply_to([index, 1], (1, 2, 3, 4)), now=0, is_repeat=True)
    counts = Counter(example.tokens[0] // 50 for example in islice(store.sample(250, random.Random(0)), 1000))
    assert counts[4] == 0
    assert counts[3] > counts[2] > counts[0] > 0
    assert counts[3] > 2 * counts[0]
