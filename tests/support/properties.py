"""Settings for property tests that draw the same examples in every run."""

from hypothesis import HealthCheck, settings


def seeded(examples):
    return settings(
        derandomize=True, database=None, deadline=None, max_examples=examples, suppress_health_check=list(HealthCheck)
    )
