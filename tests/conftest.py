from hypothesis import HealthCheck, settings

# The first example may compile a kernel, so there are no deadlines.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[*HealthCheck],
)
settings.load_profile("seeded")
