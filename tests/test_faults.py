"""A short cut of `make faults`."""

import pytest
from helpers.faults import open_arena, strike_a_job

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]


def test_local_jobs_that_are_struck_at_random(tmp_path):
    with open_arena(tmp_path) as place:
        outcomes = {seed: strike_a_job(place, seed) for seed in range(25)}
    assert {seed: outcome for seed, outcome in outcomes.items() if outcome[2]} == {}
    assert {"succeeded", "JobCancelled"} < {ending.partition(" ")[0] for _, ending, _ in outcomes.values()}
