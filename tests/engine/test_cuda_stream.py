"""The CUDA stream's guards, with torch.cuda mocked."""

import gc
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch

from leadout.engine.worker.stream import CudaStream
from leadout.errors import StartupError


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    return CudaStream(torch.device("cuda"))


def test_work_is_warmed_up_and_then_captured_with_no_garbage_collection(stream):
    was_collecting = []
    stream.capture(lambda: was_collecting.append(gc.isenabled()))
    assert was_collecting == [True, False]
    assert gc.isenabled()


def test_a_pass_that_hangs_at_start_up_is_an_error(stream):
    event = torch.cuda.Event.return_value
    event.query.return_value = False
    stream.clock = count().__next__
    with pytest.raises(StartupError, match="within 60 s at start-up"), stream.time_limit(60):
        stream.download(list)()
    stream.download(list)()
    event.synchronize.assert_called_once()
