"""The bookkeeping of a drafter's KV cache: which sequences have pages in it, and how far each is computed."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Container

from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.sequence import Sequence
from leadout.engine.step_plan import ProposalRequest


class DraftPages(ABC):
    """Reserves a drafter's pages. When they run out, the sequence that drafted longest ago loses its own.

    Position i of the cache goes with token i + `draft.position_offset` of the sequence.
    """

    token_offset = 0  # the position for the target's position p takes token p + token_offset
    end_offset = 0  # the cache can be computed up to the sequence's end plus this, without draft tokens

    def __init__(self, pool: PagePool, max_model_len: int) -> None:
        self.pool = pool
        self.max_model_len = max_model_len
        self._holders: OrderedDict[Sequence, SequenceCache] = OrderedDict()  # least recently used first
        self._num_invalidations = 0

    def reserve(self, request: ProposalRequest, spared: Container[Sequence]) -> bool:
        """Reserve the drafter's pages for a request, and return whether there was room.

        If pages run out, it frees those of the least recently used sequences that are not in `spared`.
        """
        sequence = request.sequence
        cache = self._attach(request)
        self._holders[sequence] = cache
        self._holders.move_to_end(sequence)
        self._add_tokens(sequence, cache)

        offset = sequence.draft.position_offset
        if request.block_size:
            if len(sequence.tokens) - offset >= self.max_model_len:
                return False
            end = len(sequence.tokens) + sequence.num_in_flight + self._draft_positions(request.block_size)
            length = min(end - offset, self.max_model_len)
        else:
            length = request.end + self.token_offset - offset
            if length > self.max_model_len:
                return False
        while not self.pool.reserve(cache, length):
            victims = (holder for holder in self._holders if holder not in spared and holder is not sequence)
            victim = next(victims, None)
            if victim is None:
                if not cache.num_reserved:  # it holds only a cached prefix, which others may need the room of
                    self.free(sequence)
                return False
            self.free(victim)
        return True

    def computed_end(self, sequence: Sequence) -> int:
        """The index of the first token that the drafter has not been launched on."""
        return self._holders[sequence].num_computed + sequence.draft.position_offset

    def limit(self, sequence: Sequence) -> int:
        """The index of the first token that is beyond the drafter's context."""
        return self.max_model_len + sequence.draft.position_offset

    def advance(self, sequence: Sequence, end: int) -> None:
        """Record that the drafter has been launched on the tokens before index `end`."""
        draft = sequence.draft
        end = min(end, self.limit(sequence))
        self.pool.commit(self._holders[sequence], end - draft.position_offset)
        if not self._is_probe(sequence):
            draft.num_prefilled = min(end, len(sequence.tokens)) - self.token_offset

    def advance_to_newest(self, sequence: Sequence, offset: int) -> None:
        """Record that the drafter has been launched up to the sequence's end plus `offset`."""
        if sequence.num_in_flight:
            sequence.draft.pending_offset = offset
        else:
            self.advance(sequence, len(sequence.tokens) + offset)

    def commit(self, sequence: Sequence, valid_end: int) -> None:
        """Add a sequence's new tokens to the drafter's cache, and roll it back past rejected draft tokens.

        `valid_end` is the index of the first draft token that was wrong. A probe's cache is freed instead.
        """
        cache = self._holders.get(sequence)
        if cache is None:
            return
        if self._is_probe(sequence):
            self.free(sequence)
            return
        draft = sequence.draft
        self._add_tokens(sequence, cache)
        if draft.pending_offset is None:
            self.advance(sequence, min(self.computed_end(sequence), valid_end))
        else:  # the step in flight has drafted from these tokens already
            self.advance(sequence, len(sequence.tokens) + draft.pending_offset)
            draft.pending_offset = None
        if not sequence.num_in_flight:
            self.pool.trim(cache)

    def free(self, sequence: Sequence) -> None:
        """Give back a sequence's pages, if it has any."""
        cache = self._holders.pop(sequence, None)
        if cache is None:
            return
        self.pool.free(cache)
        draft = sequence.draft
        draft.cache = None
        draft.pending_offset = None
        draft.num_prefilled = None
        draft.drafted_last_step = False

    def invalidate_prefixes(self) -> None:
        """Make sure that no page which has been cached so far is reused, because the weights are changing."""
        self._num_invalidations += 1

    def _salt(self, sequence: Sequence) -> str:
        return f"{self._num_invalidations} {sequence.request.cache_salt}"

    @abstractmethod
    def _attach(self, request: ProposalRequest) -> SequenceCache:
        """Give the sequence a cache from which the request can go on, and return it."""

    def _is_probe(self, sequence: Sequence) -> bool:
        """Whether the sequence's cache serves only one probe."""
        return False

    def _draft_positions(self, block_size: int) -> int:
        """The positions beyond a sequence's end that drafting takes. The last draft token is not fed back."""
        return block_size - 1

    def _add_tokens(self, sequence: Sequence, cache: SequenceCache) -> None:
        """Append to `cache.tokens` the tokens of the sequence that it does not have yet."""
        first = len(cache.tokens) + sequence.draft.position_offset
        cache.tokens += sequence.tokens[first : len(sequence.tokens) + self.end_offset]


class TokenDraftPages(DraftPages):
    """The pages of a draft model, which can rebuild its cache from tokens alone."""

    def num_reusable(self, sequence: Sequence) -> int:
        """How many of a sequence's tokens the prefix cache could supply."""
        cache = SequenceCache(sequence.tokens, self._salt(sequence))
        return self.pool.num_reusable(cache, len(sequence.tokens) - 1)

    def _attach(self, request: ProposalRequest) -> SequenceCache:
        sequence = request.sequence
        draft = sequence.draft
        offset = request.start if request.skips_prefix else 0
        if draft.position_offset != offset:
            self.free(sequence)
        if draft.cache is None:
            draft.cache = SequenceCache(sequence.tokens[offset:], self._salt(sequence))
            draft.position_offset = offset
            self.pool.reuse(draft.cache, len(draft.cache.tokens) - 1)
        return draft.cache

    def _is_probe(self, sequence: Sequence) -> bool:
        return sequence.draft.position_offset > 0


class HiddenStateDraftPages(DraftPages):
    """The pages of a drafter that reads the target's hidden states, of which only a window is buffered.

    Such a drafter cannot prefill positions that have left the buffer. Its cache leaves them out:
    `position_offset` grows by the gap, so that later tokens follow straight on from the cached ones.
    """

    def _attach(self, request: ProposalRequest) -> SequenceCache:
        sequence = request.sequence
        draft = sequence.draft
        if draft.cache is None:
            draft.cache = self._longest_prefix(sequence, request.start)
            draft.position_offset = self.token_offset
        gap = request.start + self.token_offset - draft.position_offset - draft.cache.num_computed
        if gap > 0:
            draft.cache.drop_uncomputed_tokens()
            draft.position_offset += gap
        return draft.cache

    def _longest_prefix(self, sequence: Sequence, max_length: int) -> SequenceCache:
        """A cache that holds as much of the sequence's start as the prefix cache has, and no other tokens."""
        # Tokens that no position takes still shape the hidden states, so they are part of every digest.
        salt = f"{sequence.tokens[: self.token_offset]} {self._salt(sequence)}"
        tokens = sequence.tokens[self.token_offset : self.token_offset + max_length]
        length = self.pool.num_reusable(SequenceCache(tokens, salt), max_length)
        cache = SequenceCache(tokens[:length], salt)
        self.pool.reuse(cache, length)
        return cache


class EagleDraftPages(HiddenStateDraftPages):
    """The pages of an EAGLE drafter, whose position p takes the target's hidden state p and token p + 1."""

    token_offset = 1


class DFlashDraftPages(HiddenStateDraftPages):
    """The pages of a DFlash drafter, whose position p takes only the target's hidden state p.

    The newest token has no hidden state yet, so it is not cached. It is the first token of the block.
    """

    end_offset = -1

    def __init__(self, pool: PagePool, max_model_len: int, num_masks: int) -> None:
        super().__init__(pool, max_model_len)
        self._num_masks = num_masks

    def _draft_positions(self, block_size: int) -> int:
        return self._num_masks
