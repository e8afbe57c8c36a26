"""A drafter that is grown, promoted, refused and rolled back, on tiny models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from leadout import LLM, SamplingParams
from leadout.config.settings import LearningControl
from leadout.learning import learner
from leadout.learning.following import with_current_version
from leadout.learning.lineage import NUM_VERSIONS_KEPT
from leadout.policy.payoff import ServiceCounts
from leadout.training.loop import TrainingLoop
from tests.engine_runs import run_all, transcript
from tests.learning.conftest import BLOCK_SIZE, STEP_SECONDS, Replica, System, resolve


def drafter_tokens(outputs):
    return sum(len(output.tokens) - 1 for output in outputs if not output.copied)


def promote_again(system):
    """Write the candidate's weights as one more version."""
    system.lineage.promote(system.learner._loaded_loop().drafter.save, "a test")
    return system.lineage.current_number()


def test_a_server_copies_at_first_and_then_serves_the_same_text_with_what_it_has_learnt(system):
    first_outputs = system.serve(8)
    assert drafter_tokens(first_outputs) == 0
    assert any(output.copied and len(output.tokens) > 1 for output in first_outputs)
    assert system.report()["state"] == "waiting for 24 more different prompts"

    assert system.promote() == system.replica.follow() == 1
    (change,) = system.report()["changes"]
    assert "on 16 recent requests that it has not learnt from, against no drafter" in change["reason"]
    assert drafter_tokens(system.serve(8)) > 8

    (asked,) = system.requests(1)
    bypassed = asked.with_decision(asked.decision._replace(block_size=0))
    engine = system.replica.engine
    assert transcript(run_all(engine, [asked])[asked.id]) == transcript(run_all(engine, [bypassed])[asked.id])

    system.now += 61
    point = system.report()["history"][-1]
    assert point["tokens_per_step"] == pytest.approx(1 + point["from_drafter"] + point["copied"], abs=0.02)
    for path in system.lineage.versions.folder.rglob("*"):
        assert path.stat().st_mode & 0o077 == 0, path


@torch.no_grad()
def test_a_version_is_a_drafter_that_the_dflash_package_and_llm_load(learnt, learnable_target):
    from dflash.model import DFlashDraftModel

    folder = with_current_version(learnt.resolved.settings).speculative_config.model
    assert folder == str(learnt.lineage.versions.folder / "v1")
    oracle, loading_info = DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
    assert not any(loading_info.values())

    target = AutoModelForCausalLM.from_pretrained(learnable_target)
    llm = LLM(learnable_target, speculative_config={"model": folder}, max_model_len=640)
    proposals = []
    submit = llm._engine.speculator.drafter.submit
    llm._engine.speculator.drafter.submit = lambda batch: (proposals.extend(batch), submit(batch))
    prompt = torch.randint(
        1, 257, [560], generator=torch.Generator().manual_seed(0)
    ).tolist()  # past the window
    params = SamplingParams(temperature=0, max_tokens=BLOCK_SIZE + 2, block_size=BLOCK_SIZE, ignore_eos=True)
    (reply,) = llm.generate([prompt], params, progress=False)
    proposal = next(proposal for proposal in proposals if proposal.tokens)

    layers = target(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    context = torch.cat([layers[layer + 1] for layer in oracle.target_layer_ids], dim=-1)
    block = torch.tensor([[reply.token_ids[0]] + [oracle.mask_token_id] * BLOCK_SIZE])
    positions = torch.arange(len(prompt) + 1 + BLOCK_SIZE)[None]
    output = oracle(positions, noise_embedding=target.model.embed_tokens(block), target_hidden=context)
    confidences, tokens = target.lm_head(output)[0, 1:].softmax(-1).max(-1)
    assert proposal.tokens == tokens.tolist()
    assert proposal.confidences == pytest.approx(confidences.tolist(), abs=1e-3)


@pytest.mark.slow
def test_no_candidate_learns_from_the_requests_that_judge_it(system, monkeypatch):
    trained = set()
    judged = set()
    step = TrainingLoop._step
    judge = learner.Learner._judge_candidate

    def prompts(examples):
        return {tuple(example.tokens[: example.prompt_length]) for example in examples}

    def recording_step(loop, batch, progress):
        trained.update(prompts(batch))
        return step(loop, batch, progress)

    def checking_judge(self, loop, held_out):
        assert not prompts(held_out) & trained
        judged.update(prompts(held_out))
        judge(self, loop, held_out)

    monkeypatch.setattr(TrainingLoop, "_step", recording_step)
    monkeypatch.setattr(learner.Learner, "_judge_candidate", checking_judge)
    for _ in range(2):
        system.serve(40)
        system.service.work()
    assert len(judged) == 32
    assert judged & trained  # as the first round's have since joined the rest


def test_a_worse_candidate_is_refused_and_more_examples_come_before_more_steps(learnt, monkeypatch):
    learnt.learner._uses_left = 800

    def ruinous_step(loop, batch, progress):
        for parameter in loop.parameters:
            parameter.data.normal_()
        return 1.0

    monkeypatch.setattr(TrainingLoop, "_step", ruinous_step)
    learnt.service.work()
    assert learnt.changes() == [("promoted", 1)]
    assert learnt.learner._loop is None  # so that the next round starts from version 1

    num_prompts = len(learnt.lineage.examples.by_prompt())
    learnt.service.work()
    repeated = [entries for entries in learnt.lineage.examples.by_prompt() if len(entries) > 1]
    assert repeated
    assert len(learnt.lineage.examples.by_prompt()) == num_prompts
    assert all(len(entries) == 1 for entries in learnt.lineage.examples.by_prompt()[-learner.NUM_HELD_OUT :])


@pytest.mark.slow
def test_with_no_new_traffic_the_trainer_comes_to_rest(system, monkeypatch):
    monkeypatch.setattr(learner, "_STEPS_PER_ROUND", 2)
    monkeypatch.setattr(learner, "_USES_PER_EXAMPLE", 0.25)
    system.serve(32)
    system.learn_until(lambda: system.service.work() > 0)
    assert system.report()["state"] == "waiting for new prompts"
    assert system.report()["faults"] == []
    assert 32 < system.report()["examples"] <= 16 + 4 * 16


@pytest.mark.parametrize(
    ("right_blocks", "rate_of_its_time", "returns"),
    [
        (40, 0.0, True),
        pytest.param(155, 0.0, False, marks=pytest.mark.slow),
        pytest.param(40, 9.0, False, marks=pytest.mark.slow),
    ],
    ids=["worse", "alike", "worse on traffic that is harder for both"],
)
def test_a_version_that_does_worse_in_service_gives_way_to_the_earlier_one(
    learnt, monkeypatch, right_blocks, rate_of_its_time, returns
):
    learnt.replica.follow()
    learnt.service.note_service(1, ServiceCounts(200, 0, 0, 200, 160), STEP_SECONDS)
    judge = learner.promotion.judge_candidate
    monkeypatch.setattr(
        learner.promotion, "judge_candidate", lambda *args: judge(*args)._replace(is_faster=True)
    )
    monkeypatch.setattr(learner, "_STEPS_PER_ROUND", 1)
    learnt.learner._uses_left = 4
    learnt.service.work()
    assert learnt.replica.follow() == 2

    the_learner = learnt.learner
    if rate_of_its_time:
        the_learner._fallback = the_learner._fallback._replace(held_out_rate=rate_of_its_time)

    def step_while_it_serves(loop, batch, progress):
        learnt.service.note_service(2, ServiceCounts(200, 0, 0, 200, right_blocks), STEP_SECONDS)
        return 1.0

    monkeypatch.setattr(TrainingLoop, "_step", step_while_it_serves)
    the_learner._uses_left = 4
    learnt.service.work()
    assert learnt.replica.follow() == (1 if returns else 3)
    if returns:
        assert learnt.changes()[-1] == ("rolled back", 2)
        assert "was right in 20% of 200 blocks" in learnt.report()["changes"][-1]["reason"]
        assert promote_again(learnt) == 3


def test_a_restart_goes_on_from_the_current_version_and_its_examples(system):
    system.promote()
    trained = system.learner._loop.drafter
    before = system.report()
    system.service.close()

    system.start_trainer()
    after = system.report()
    assert after["faults"] == []
    assert [after[key] for key in ("versions", "examples", "changes")] == [[1], 40, before["changes"]]
    resumed = system.learner._loaded_loop().drafter
    (example,) = system.learner._newest_examples(1)
    anchors = [torch.tensor(example.anchors)]
    torch.testing.assert_close(resumed.forward([example], anchors), trained.forward([example], anchors))
    assert Replica(system.resolved).follow() == 1


def test_a_pin_holds_and_keeps_its_version_and_few_others_are_kept(learnt):
    learnt.service.set_control(LearningControl(pin=1))
    assert learnt.report()["state"] == "pinned to version 1"
    for _ in range(4):
        promote_again(learnt)
    assert learnt.report()["versions"] == [1, *range(6 - NUM_VERSIONS_KEPT, 6)]
    assert [learnt.replica.follow(pin) for pin in (1, None, 0, 4, 2)] == [1, 5, 0, 4, 5]

    num_examples = learnt.report()["examples"]
    learnt.serve(2)
    assert learnt.report()["examples"] == num_examples
    learnt.service.set_control(LearningControl(pin=9))
    assert learnt.report()["faults"] == ["There is no version 9 to pin, so the newest serves."]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dflash", "eagle3", "medusa", "draft_model"])
def test_a_given_drafter_serves_at_once_and_is_learnt_on_from_there(method, tmp_path, short_rounds):
    samples = Path(__file__).parents[1] / "train" / "samples"
    given = {"model": str(samples / "drafters" / method), "num_speculative_tokens": 2}
    resolved = resolve(str(samples / "target"), tmp_path, given)
    system = System(resolved)
    system.requests = lambda count, make=system.requests: make(count, block_size=2)
    assert system.replica.follow() == 0
    assert any(output.drafted and not output.copied for output in system.serve(40))
    system.service.work()
    assert system.report()["faults"] == []
    assert "against no drafter" not in system.report()["last_candidate"]

    number = promote_again(system)
    assert system.replica.follow() == number
    folder = system.lineage.versions.folder / f"v{number}"
    assert {path.name for path in folder.iterdir()} == {
        path.name for path in Path(given["model"]).iterdir()
    } | {"version.json"}
    assert system.replica.follow(pin=0) == 0


def test_a_stored_version_and_example_still_open(tmp_path, short_rounds):
    """`samples/` was written by the first release that learnt, for the sample target of `leadout train`."""
    shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "drafters")
    target = Path(__file__).parents[1] / "train" / "samples" / "target"
    system = System(resolve(str(target), tmp_path / "drafters"))
    assert system.replica.follow() == 1
    report = system.report()
    assert (report["versions"], report["examples"], report["faults"]) == ([1], 1, [])
    assert system.changes() == [("promoted", 1)]
    (example,) = system.lineage.examples.read(system.lineage.examples.by_prompt()[0])
    assert len(example.hidden_states) == len(example.tokens) - 1
    assert json.loads((system.lineage.versions.folder / "journal.json").read_text())["highest_version"] == 1
