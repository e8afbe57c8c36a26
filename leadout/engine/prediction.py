"""Follows a reply through the request's `prediction`, which is a source of draft tokens with any model."""

from leadout.engine.request import Request

MIN_BLOCK_SIZE = 8  # a prediction's blocks may be this long even if a drafter's are shorter, or there is none
EXTRA_TOKENS_PER_STEP = 32  # by how many tokens a step's predicted blocks, together, may exceed a drafter's

_MATCH_LENGTHS = range(8, 1, -1)  # of the n-grams that find the reply's position again, longest first


class PredictionCursor:
    """Tracks the reply's position in the predicted tokens, and proposes those that come next.

    Where the reply departs from the prediction, an n-gram search finds the position again.
    """

    def __init__(self, request: Request) -> None:
        self._prediction = request.prediction
        self._text = _as_text(list(request.prediction))
        self._num_followed = len(request.prompt)  # of the sequence's tokens
        self._reply_start = len(request.prompt)
        self._position = 0  # just after the last predicted token that the reply is known to have had
        self._match_length = MIN_BLOCK_SIZE  # the reply is expected to start where the prediction does

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Up to `limit` tokens that should follow a sequence's `tokens`. A short match gets a short block."""
        for token in tokens[self._num_followed :]:
            if self._match_length and self._text.startswith(chr(token), self._position):
                self._position += 1
                self._match_length += 1
            else:
                self._match_length = 0
        self._num_followed = len(tokens)
        if not self._match_length:
            self._find_place(tokens[max(len(tokens) - _MATCH_LENGTHS[0], self._reply_start) :])
        size = min(limit, self._match_length)
        return list(self._prediction[self._position : self._position + size])

    def _find_place(self, reply_end: list[int]) -> None:
        """Move the cursor to just after the longest match of the reply's last tokens, if there is one.

        Of several such matches it takes the first ahead of the cursor, or else the last in the prediction.
        """
        ending = _as_text(reply_end)
        for length in _MATCH_LENGTHS:
            if length > len(ending):
                continue
            start = self._text.find(ending[-length:], max(self._position - length + 1, 0))
            if start < 0:
                start = self._text.rfind(ending[-length:])
            if start >= 0:
                self._position = start + length
                self._match_length = length
                return


def prediction_block_size(request: Request, largest_block: int) -> int:
    """The longest block that a request's prediction may fill, or 0 if its speculation is switched off."""
    decision = request.decision
    if not request.prediction:
        return 0
    if decision.cause in ("request", "policy") and not decision.revisable:
        return decision.block_size
    return max(largest_block, MIN_BLOCK_SIZE)


def _as_text(tokens: list[int]) -> str:
    """Encode tokens as a string with one character for each, so that the fast `str.find` can search them."""
    return "".join(map(chr, tokens))
