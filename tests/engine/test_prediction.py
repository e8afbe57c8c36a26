"""`prediction` changes the number of steps, and never the reply."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.prediction import steps_to_rewrite
from leadout import LLM, SamplingParams, StructuredOutputsParams
from leadout.engine.prediction import PredictionCursor
from leadout.engine.request import GREEDY, Request
from leadout.policy.admission import Decision
from tests.engine_runs import run_all, transcript
from tests.families import save_family
from tests.late_stream import late_device

FILE = list(range(100, 400))
NO_DRAFTER = Decision(0, "no drafter", "no_drafter")


@pytest.mark.parametrize(
    "reply",
    [
        FILE,
        [*FILE[:150], 1, 2, 3, *FILE[151:]],
        [*FILE[:150], 1, 2, 3, *FILE[150:]],
        [*FILE[:100], *FILE[160:]],
        [*FILE[150:], *FILE[:150]],
        [1, 2, *FILE, 3],
    ],
    ids=["the same", "replaced", "inserted", "deleted", "reordered", "fenced"],
)
def test_the_place_is_found_again_after_an_edit(reply):
    assert steps_to_rewrite(FILE, reply) <= len(reply) / 5


def test_a_repeated_passage_is_taken_from_its_next_place():
    cursor = PredictionCursor(Request([0], 99, GREEDY, prediction=[1, 2, 3, 4, 1, 2, 5, 6, 1, 2, 7, 8]))
    assert cursor.propose([0, 1, 2, 3], 2) == [4, 1]
    assert cursor.propose([0, 1, 2, 3, 9], 8) == []
    assert cursor.propose([0, 1, 2, 3, 9, 1, 2], 8) == [5, 6]


@given(st.lists(st.integers(0, 3), max_size=30), st.lists(st.integers(0, 3), min_size=1, max_size=30))
def test_a_proposal_is_a_stretch_of_the_prediction_after_the_replys_last_token(prediction, reply):
    cursor = PredictionCursor(Request([0], 99, GREEDY, prediction=prediction))
    for length in range(1, len(reply) + 1):
        block = cursor.propose([0, *reply[:length]], 4)
        assert len(block) <= 4
        assert not block or bytes([reply[length - 1], *block]) in bytes(prediction)


@pytest.mark.parametrize("on_a_late_device", [False, True])
@pytest.mark.parametrize(("family", "drafts"), [("qwen3_5_text", False), ("mistral", False), ("llama", True)])
def test_the_reply_is_the_same_with_any_prediction(tmp_path, family, drafts, on_a_late_device):
    folder = save_family(family, tmp_path)
    speculative = {"model": folder, "num_speculative_tokens": 2} if drafts else None
    with late_device(graphs=True) if on_a_late_device else nullcontext():
        llm = LLM(
            folder,
            speculative_config=speculative,
            max_model_len=128,
            max_num_seqs=6,
            max_num_batched_tokens=32,
        )
    params = SamplingParams(seed=1, max_tokens=70, ignore_eos=True, logprobs=0, repetition_penalty=1.1)
    plain = llm._resolved.limits.build_request([1, 2, 3], params)
    (outputs,) = run_all(llm._engine, [plain]).values()
    reply = [token for output in outputs for token in output.tokens]

    chance = random.Random(0)
    predictions = [reply, reply[:30] + reply[40:], reply[::-1], reply[:5], reply * 3]
    predictions.append([token if chance.random() < 0.8 else 1 for token in reply])
    decision = Decision(2, "", "load", revisable=True) if drafts else NO_DRAFTER
    requests = [
        replace(plain, prediction=tokens, decision=decision, id=str(index))
        for index, tokens in enumerate(predictions)
    ]
    results = run_all(llm._engine, requests)
    assert all(transcript(result) == transcript(outputs) for result in results.values())
    assert len(results["0"]) <= 10 and all(output.predicted for output in results["0"][1:] if output.drafted)
    assert llm._engine.pool.used == 0


def test_with_a_grammar_and_when_speculation_is_switched_off(target, drafter):
    guided = SamplingParams(
        seed=2, max_tokens=60, structured_outputs=StructuredOutputsParams(regex="([a-z]{9}, ){5}")
    )
    for llm in LLM(target), LLM(target, speculative_config={"model": drafter}):
        (plain,) = llm.generate("Hi", guided)
        for prediction in plain.text, plain.text.replace(", ", "!!"), "?":
            (reply,) = llm.generate("Hi", replace(guided, prediction=prediction))
            assert reply.token_ids == plain.token_ids
    (bypassed,) = llm.generate("Hi", replace(guided, prediction=plain.text, block_size=0))
    assert bypassed.speculation.drafted == 0
