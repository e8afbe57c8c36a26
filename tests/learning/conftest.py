import asyncio
import random
import shutil

import pytest
import torch

from leadout.config import Config
from leadout.config.settings import DrafterControl, LearningControl
from leadout.deployments.weight_follower import WeightFollower
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.learning import learner, repeats, service
from leadout.learning.collector import ReplyCollector
from leadout.learning.learner import Learner
from leadout.learning.service import LearningService
from leadout.policy.admission import Decision
from tests.engine_runs import run_all
from tests.train.conftest import learnable_target  # noqa: F401

BLOCK_SIZE = 3
STEP_SECONDS = [1.0, 1.05, 1.1, 1.15]  # on a device where verifying is cheap
SHARED_PREFIX = list(range(100, 132))


def resolve(target, path, speculative=None, **learn):
    speculative_config = {"num_speculative_tokens": BLOCK_SIZE, "learn": {"path": str(path), **learn}}
    args = {
        "model": target,
        "max_model_len": 128,
        "speculative_config": speculative_config | (speculative or {}),
    }
    return ResolvedConfig.resolve(Config.parse(args).settings).with_fingerprint()


class Replica:
    """A Target's engine and its follower, with no Ray and no thread."""

    def __init__(self, resolved):
        self.replies = []
        collector = ReplyCollector(lambda: True, self.replies.append)
        self.engine = Engine.load(resolved, observer=collector)
        self.follower = WeightFollower(resolved, self.engine.target, self._install)

    def follow(self, pin=None):
        """Take the weights that are wanted, and return their version."""
        asyncio.run(self.follower.follow(DrafterControl(learning=LearningControl(pin=pin))))
        return self.follower.state.version

    async def _install(self, update):
        for _ in self.engine.update_drafter(update):
            pass


class System:
    """One replica and a Trainer's service, on a clock that only a test moves."""

    def __init__(self, resolved, seed=0):
        self.resolved = resolved
        self.now = 1e9
        self.replica = Replica(resolved)
        self._rng = random.Random(seed)
        self.start_trainer()

    def start_trainer(self):
        self.service = LearningService(self.resolved, has_own_device=False, clock=lambda: self.now)
        self.service.set_control(LearningControl())
        self.service.maintain()
        self.service.note_service(0, self.replica.engine.speculator.stats.take_service_counts(), STEP_SECONDS)

    @property
    def lineage(self):
        return self.service._lineage

    @property
    def learner(self):
        """The service's learner, which is made now if no work has been done yet."""
        if self.service._learner is None:
            self.service._learner = Learner(self.resolved, self.lineage, torch.device("cpu"), lambda: None)
        return self.service._learner

    def requests(self, count, block_size=BLOCK_SIZE):
        prompts = [SHARED_PREFIX + self._rng.choices(range(1, 90), k=9) for _ in range(count)]
        decision = Decision(block_size, "test")
        return [
            Request(prompt, 16, Sampling(0, 0, 1, 0), decision=decision, may_learn=True) for prompt in prompts
        ]

    def serve(self, count):
        """Serve new prompts, and tell the Trainer all about them. Returns the engine's outputs."""
        replica = self.replica
        outputs = run_all(replica.engine, self.requests(count))
        for reply in replica.replies:
            self.service.add_reply(reply)
        replica.replies.clear()
        counts = replica.engine.speculator.stats.take_service_counts()
        self.service.note_service(replica.follower.state.version, counts, STEP_SECONDS)
        return [output for each in outputs.values() for output in each]

    def learn_until(self, condition, max_pieces=12):
        for _ in range(max_pieces):
            if condition():
                return
            self.service.work()
        assert condition(), self.report()

    def promote(self):
        """Serve and learn until there is a new version, and return its number."""
        before = self.lineage.current_number()
        self.serve(40)
        self.learn_until(lambda: self.lineage.current_number() > before)
        return self.lineage.current_number()

    def report(self):
        self.service.maintain()
        return self.service.report()

    def changes(self):
        return [(change["kind"], change["version"]) for change in self.report()["changes"]]


def shorten_rounds(monkeypatch):
    monkeypatch.setattr(learner, "_STEPS_PER_ROUND", 20)
    monkeypatch.setattr(learner, "_USES_PER_EXAMPLE", 2)
    # A full garbage collection of the test process takes longer than a round.
    for module in learner, service:
        monkeypatch.setattr(module, "free_memory", lambda: None)
    monkeypatch.setattr(repeats, "available_memory", lambda: 1e12)


@pytest.fixture
def short_rounds(monkeypatch):
    shorten_rounds(monkeypatch)


@pytest.fixture(scope="session")
def learnt_folder(learnable_target, tmp_path_factory):  # noqa: F811
    """What a Trainer leaves after 40 prompts and one promotion."""
    folder = tmp_path_factory.mktemp("drafters")
    with pytest.MonkeyPatch.context() as patch:
        shorten_rounds(patch)
        first = System(resolve(learnable_target, folder))
        first.promote()
        first.service.close()
    return folder


@pytest.fixture
def learnt(learnable_target, learnt_folder, tmp_path, short_rounds):  # noqa: F811
    """A system that has version 1 on its disk."""
    return System(resolve(learnable_target, shutil.copytree(learnt_folder, tmp_path / "drafters")), seed=1)


@pytest.fixture
def system(learnable_target, tmp_path, short_rounds):  # noqa: F811
    return System(resolve(learnable_target, tmp_path / "drafters"))
