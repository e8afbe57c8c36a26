"""Generation in one process, without Ray: models, the cache, the scheduler and drafters."""
