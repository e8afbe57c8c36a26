"""A drafter that works ahead, in this process, behind a connection that misbehaves as a test wants."""

import pickle
import random
from unittest.mock import patch

from leadout.engine.spec.ahead import proposer
from leadout.engine.spec.ahead.messages import AheadClient

# For a test on the real clock, where a busy machine must not make the drafter time out.
without_timeouts = patch.object(proposer, "timeout_for", lambda expected_s: 600.0)


class LocalClient(AheadClient):
    """An `AheadClient` that runs its drafter whenever the target looks for answers.

    With a `seed`, the drafter gets only a few passes each time, and its answers come late and out of order.
    """

    is_backed_up = False
    is_connected = True

    def __init__(self, drafter, seed=None):
        self.drafter = drafter
        self.costs = drafter.costs
        self.is_frozen = False
        self.rounds = []
        self._random = None if seed is None else random.Random(seed)
        self._num_sent = {}
        self._inbox = []
        self._answers = []

    def send(self, draft_round):
        if not self.is_connected:
            return
        requests = []
        for request in draft_round.requests:
            sent = self._num_sent.get(request.request_id, 0)
            requests.append(request._replace(tokens=request.tokens[sent:]))
            self._num_sent[request.request_id] = len(request.tokens)
        # A tiny model's step is too short to draft anything in.
        message = pickle.loads(pickle.dumps(draft_round._replace(requests=requests, seconds=60.0)))
        self.rounds.append(message)
        self._inbox.append(message)

    def release(self, request_id):
        if self._num_sent.pop(request_id, None) is not None:
            self._inbox.append(request_id)

    def receive(self, timeout_s):
        if self.is_frozen or not self.is_connected:
            return []
        if self._random is None:
            self.run()
            count = len(self._answers)
        else:
            self.run(self._random.choice([0, 1, 2, 3, 8]))
            self._random.shuffle(self._answers)
            count = self._random.choice([0, 1, 100, 100])
        answers = self._answers[:count]
        del self._answers[:count]
        return answers

    def run(self, max_passes=1000):
        """Deliver what has been sent, and let the drafter work."""
        for message in self._inbox:
            if isinstance(message, str):
                self.drafter.release(self, message)
            else:
                self.drafter.add(self, message)
        self._inbox.clear()
        for _ in range(max_passes):
            if not self.drafter.has_work:
                break
            for client, blocks in self.drafter.step():
                client._answers.append(blocks)

    def disconnect(self):
        self.is_connected = False
        self.drafter.remove_target(self)
        self._num_sent.clear()
        self._inbox.clear()
        self._answers.clear()
