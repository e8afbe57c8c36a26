"""Neither end of a `Channel` can make the other wait."""

import os
import random
from multiprocessing import Pipe

import pytest

from leadout.deployments.channel import Channel


@pytest.fixture
def ends():
    return [Channel(connection) for connection in Pipe()]


def test_what_a_peer_does_not_read_is_queued_and_later_arrives_whole_and_in_order(ends):
    sender, receiver = ends
    rng = random.Random(0)
    messages = [rng.randbytes(rng.choice([0, 10, 100_000, 1_000_000])) for _ in range(20)]
    for message in messages:
        sender.send(message)
    assert sender.is_backed_up

    received = []
    while len(received) < len(messages):
        received += receiver.receive()
        assert sender.receive() == []
    assert received == messages and not sender.is_backed_up


def test_a_peer_that_stops_in_the_middle_of_a_message_delays_nothing(ends):
    sender, receiver = ends
    sender.send("hello")
    framed = os.read(receiver.fileno(), 1000)
    for byte in framed[:-1]:
        os.write(sender.fileno(), bytes([byte]))
        assert receiver.receive(timeout_s=60) == []
    os.write(sender.fileno(), framed[-1:])
    assert receiver.receive(timeout_s=60) == ["hello"]
    assert receiver.receive(timeout_s=0.0005) == receiver.receive(timeout_s=0.002) == []


def test_a_peer_that_has_gone_is_an_error(ends):
    survivor, gone = ends
    gone.close()
    with pytest.raises(EOFError):
        survivor.receive()
    with pytest.raises(BrokenPipeError):
        survivor.send("anyone?")
