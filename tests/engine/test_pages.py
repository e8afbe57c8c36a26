"""The pool and the scheduler, against a model of what every page holds."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from leadout.engine.kv_cache.pages import Context, PagePool
from leadout.engine.request import Request, Sampling
from leadout.engine.scheduler import Job, Scheduler
from leadout.kernels.constants import PAGE_SIZE

prompts = st.lists(st.sampled_from([[1] * 16, [2] * 16, [3] * 5]), min_size=1, max_size=4).map(
    lambda pieces: [token for piece in pieces for token in piece]
)


@given(
    requests=st.lists(st.tuples(prompts, st.integers(1, 30), st.sampled_from(["", "salt"])), max_size=10),
    pages=st.integers(6, 14),
    most_tokens=st.integers(1, 50),
    usual=st.none() | st.integers(1, 20),
)
def test_every_request_finishes_and_only_ever_reads_its_own_history(requests, pages, most_tokens, usual):
    pool, contents, most_used = PagePool(pages, reuse_prefixes=True, usual=usual), {}, 0
    scheduler = Scheduler(pool, 4, most_tokens)
    scheduler.waiting.extend(
        Job(Request(prompt, length, Sampling(0, 0, 1, 0), cache_salt=salt))
        for prompt, length, salt in requests
    )
    while scheduler.depth:
        chunks = scheduler.schedule()
        assert 0 < sum(chunks.values()) <= most_tokens
        assert pool.used == len(Counter(page for job in scheduler.running for page in job.context.pages))
        most_used = max(most_used, pool.used)
        for job, size in chunks.items():
            context, finishes_prompt = job.context, size == job.uncached
            for position in range(context.cached + size):
                slot = context.pages[position // PAGE_SIZE], position % PAGE_SIZE
                history = context.salt, context.tokens[: position + 1]
                if position >= context.cached:
                    contents[slot] = history
                assert contents[slot] == history
            context.tokens += [1] * finishes_prompt
            pool.commit(context, context.cached + size)
            if job.generated == job.request.max_tokens:
                scheduler.remove(job)
    assert pool.used == 0
    assert len({page for page, _ in contents}) <= max(usual or pages, most_used)


def test_the_least_recent_prefix_is_evicted_first_and_from_its_end():
    pool = PagePool(4, reuse_prefixes=True)

    def run(token, length):
        pool.reuse(context := Context([token] * length))
        reused = context.cached
        assert pool.reserve(context, length)
        pool.commit(context, length)
        pool.free(context)
        return reused

    assert [run(1, 32), run(2, 32), run(3, 16)] == [0, 0, 0]
    assert [run(1, 33), run(2, 17)] == [16, 0]
