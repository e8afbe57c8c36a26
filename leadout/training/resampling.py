"""How to get another reply to a prompt that has been answered, when a drafter needs more examples."""

from leadout.engine.request import Sampling

# At a lower temperature, another seed would give nearly the same reply.
_MIN_TEMPERATURE = 0.7


def with_other_seed(sampling: Sampling, seed: int) -> Sampling:
    """A request's sampling options with a new seed, and enough temperature for that to matter."""
    if sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1:
        return Sampling(_MIN_TEMPERATURE, top_k=0, top_p=1.0, seed=seed)
    return sampling._replace(seed=seed)
