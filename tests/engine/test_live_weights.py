"""A running drafter takes other weights, and then drafts exactly as one that was loaded with them."""

import asyncio
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from leadout import LLM
from leadout.deployments.drafter.ahead_server import AheadServer
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.target.ahead_client import SocketAheadClient
from leadout.deployments.target.draft_client import SocketDraftClient
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.loading import load_ahead_drafter, load_standalone_drafter
from leadout.engine.worker import model_runner
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.errors import StartupError
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.loader.hub import Source
from leadout.models.registry import ARCHITECTURES
from leadout.policy.admission import Decision
from leadout.policy.costs import CostCurve
from tests.drafters import BLOCK_SIZE
from tests.engine.test_methods import pair
from tests.engine_runs import run_all, transcript
from tests.families import edit_tensors
from tests.late_stream import late_device
from tests.passes import CPU

SMALL = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 3}
PROMPT = list(range(3, 33))
slow = pytest.mark.slow
KINDS = [
    ("dflash", "llama"),
    ("eagle3", "mistral"),
    ("draft_model", "llama"),
    pytest.param(("medusa", "llama"), marks=slow),
    pytest.param(("draft_model", "qwen3_5_moe"), marks=slow),
    pytest.param(("draft_model", "gemma4_small"), marks=slow),
    pytest.param(("assistant", "gemma4"), marks=slow),
    pytest.param(("dflash2", "llama"), marks=slow),
    pytest.param(("dspark", "qwen3"), marks=slow),
]


def other_version(folder, destination):
    """A copy of a drafter in which every float has changed."""
    generator = torch.Generator().manual_seed(0)

    def blur(tensor):
        if not tensor.is_floating_point():
            return tensor
        return tensor + (0.1 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)

    shutil.copytree(folder, destination)
    pickled = destination / "medusa_lm_head.pt"
    if pickled.exists():
        torch.save({name: blur(tensor) for name, tensor in torch.load(pickled).items()}, pickled)
    else:
        edit_tensors(destination, lambda tensors: {name: blur(tensor) for name, tensor in tensors.items()})
    return str(destination)


def update_for(resolved, runner, folder):
    checkpoint = resolved.drafter.with_source(Source(folder))
    return WeightUpdate(checkpoint, runner.loaded.kernels, runner.stream, resolved.rounds_activations)


def request(max_tokens=20, block_size=BLOCK_SIZE, salt=""):
    hot = Sampling(5.0, 0, 1.0, 3)  # so that a drafter with random weights is often right
    return Request(PROMPT, max_tokens, hot, cache_salt=salt, decision=Decision(block_size, "test"))


def blocks_of(engine, asked):
    """The draft tokens and confidences of each step of a request."""
    learn = engine.speculator.learn
    steps = []
    engine.speculator.learn = lambda step: (steps.append(step), learn(step))
    run_all(engine, [asked])
    engine.speculator.learn = learn
    proposals = [output.scheduled.proposal for step in steps for output in step.sequences]
    return [(each.tokens, each.confidences) for each in proposals if each and each.tokens]


def update_at_once(llm, folder):
    engine = llm._engine
    engine.finish_step()
    for _ in engine.update_drafter(update_for(llm._resolved, engine.target, folder)):
        pass


@pytest.fixture(scope="module", params=KINDS, ids=" on ".join)
def versions(request, tmp_path_factory):
    """A target, and the settings of two versions of one drafter."""
    folder = tmp_path_factory.mktemp("versions")
    target, first = pair(*request.param, folder)
    return target, first, first | {"model": other_version(first["model"], folder / "second")}


def test_an_updated_drafter_drafts_as_one_that_was_loaded_so(versions):
    target, first, second = versions
    llm = LLM(target, speculative_config=first, **SMALL)
    before = blocks_of(llm._engine, request())
    update_at_once(llm, second["model"])
    # A drafter of tokens could find the whole prompt in its cache. One of hidden states needs the target's.
    salt = "again" if llm._resolved.draft_network else ""
    after = blocks_of(llm._engine, request(salt=salt))
    assert after == blocks_of(LLM(target, speculative_config=second, **SMALL)._engine, request())
    assert after != before


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=slow), pytest.param(5, marks=slow)])
def test_a_swap_in_mid_reply_changes_no_token_and_captures_no_graph(versions, seed):
    target, first, second = versions
    with late_device(seed, graphs=True) as stream:
        llm = LLM(target, speculative_config=first, **SMALL)
    stream.capture = None
    engine = llm._engine
    bypassed = request(80, block_size=0, salt="bypass")
    expected = transcript(run_all(engine, [bypassed])[bypassed.id])

    asked = request(80)
    engine.add(asked)
    outputs = []
    for _ in range(4 + seed):
        outputs += engine.step().values()
    outputs += engine.finish_step().values()
    for index, _ in enumerate(
        engine.update_drafter(update_for(llm._resolved, engine.target, second["model"]))
    ):
        if index < 4:
            outputs += engine.step().values()
            outputs += engine.finish_step().values()
    num_before_resuming = len(outputs)
    while engine.scheduler.depth:
        outputs += engine.step().values()

    assert transcript(outputs) == expected
    assert any(output.drafted and not output.copied for output in outputs[num_before_resuming:])
    pages = engine.speculator.drafter.pages
    assert engine.pool.used == 0
    assert pages is None or pages.pool.used == 0


def test_the_planner_forgets_the_old_version(target, drafter):
    llm = LLM(target, speculative_config={"model": drafter}, **SMALL)
    planner = llm._engine.speculator.planner
    unproven = planner.typical_acceptance()
    run_all(llm._engine, [request()])
    assert planner.typical_acceptance() != unproven
    update_at_once(llm, drafter)
    assert planner.typical_acceptance() == unproven
    assert llm._engine.speculator.stats.take_service_counts().decodes == 0


def test_weights_of_another_shape_are_refused_before_anything_changes(tmp_path):
    target, speculative = pair("dflash", "llama", tmp_path)
    llm = LLM(target, speculative_config=speculative, **SMALL)
    other = other_version(speculative["model"], tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors | {"fc.weight": tensors["fc.weight"][1:]})
    with pytest.raises(StartupError, match=r"fc\.weight"):
        update_for(llm._resolved, llm._engine.target, other)


def test_a_drafter_that_is_quantized_as_it_loads_is_updated_alike(target, drafter):
    llm = LLM(target, speculative_config={"model": drafter, "quantization": "int8"}, **SMALL)
    update_at_once(llm, target)
    loaded = LLM(target, speculative_config={"model": target, "quantization": "int8"}, **SMALL)
    assert blocks_of(llm._engine, request()) == blocks_of(loaded._engine, request())


@slow
def test_an_fp8_drafter_on_tritons_kernels_is_updated_alike(tmp_path, monkeypatch):
    target, first = pair("dflash", "llama", tmp_path)
    second = first | {"model": other_version(first["model"], tmp_path / "second")}
    if not torch.cuda.is_available():
        kernels = GpuKernels(Gpu(CPU, 90, 227 << 10, 4), torch.float16)
        monkeypatch.setattr(model_runner, "kernels_for", lambda *_: kernels)
        monkeypatch.setattr("leadout.engine.worker.weight_update.kernels_for", lambda *_, **__: kernels)
        monkeypatch.setattr(CostCurve, "measure", lambda *_: CostCurve([1], [1.0]))
    llm = LLM(target, speculative_config=first, dtype="float16", **SMALL)
    update_at_once(llm, second["model"])
    loaded = LLM(target, speculative_config=second, dtype="float16", **SMALL)
    short = replace(request(6), prompt=PROMPT[:5])
    assert blocks_of(llm._engine, short) == blocks_of(loaded._engine, short) != []


@pytest.mark.parametrize("works_ahead", [False, True])
def test_a_drafter_in_its_actor_drops_its_targets_and_comes_back_with_the_new_weights(
    target, drafter, works_ahead
):
    resolved = LLM(target, speculative_config={"model": drafter}, **SMALL)._resolved
    standalone = load_ahead_drafter(resolved) if works_ahead else load_standalone_drafter(resolved)
    server = (AheadServer if works_ahead else DraftServer)(standalone, "127.0.0.1")
    client = SocketAheadClient() if works_ahead else SocketDraftClient()
    client.connect(server.address)
    engine = Engine.load(resolved, client)
    cold = Sampling(0.0, 0, 1.0, 0)

    def rejected_tokens():
        asked = replace(request(41), sampling=cold)
        outputs = run_all(engine, [asked])[asked.id]
        assert sum(output.drafted for output in outputs) > 0
        return sum(output.drafted + 1 - len(output.tokens) for output in outputs)

    assert rejected_tokens() > 0
    asyncio.run(server.update_weights(update_for(resolved, standalone.runner, target)))
    assert server.targets == 0
    client.connect(server.address)
    engine.reset_drafter()
    assert rejected_tokens() == 0  # as it is now the target itself


def test_every_familys_builder_is_itself_in_a_replica():
    """A replica gets its config pickled, and takes live weights only for a family that it knows."""
    assert pickle.loads(pickle.dumps(ARCHITECTURES)) == ARCHITECTURES


def test_llm_does_not_learn(target, tmp_path):
    with pytest.raises(StartupError, match="needs a server"):
        LLM(target, speculative_config={"learn": {"path": str(tmp_path)}})
