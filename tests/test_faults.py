"""A short cut of `make faults`."""

import random

import pytest
from helpers.faults import open_arena, strike, strike_a_job
from helpers.kernels import Kernel
from helpers.struck_kernels import strike_a_kernel

pytestmark = [pytest.mark.namespaces, pytest.mark.long]


def test_local_jobs_that_are_struck_at_random(tmp_path):
    with open_arena(tmp_path) as place:
        outcomes = {seed: strike_a_job(place, seed) for seed in range(25)}
        # A random strike may always miss, so these show that one can land.
        for fault, error in (("kill", "RankError"), ("interrupt", "JobCancelled")):
            reply = place.kernel.start(f"%%torch_distribute -n 1\ncheck_in({fault!r}); time.sleep(600)")
            place.pids(fault)
            strike(place, fault, random.Random(0), reply, 0, roles={"stm-rank"})
            assert place.kernel.finish(reply).error == error
            place.assert_idle()
    assert {seed: outcome for seed, outcome in outcomes.items() if outcome[2]} == {}


def test_a_detached_job_whose_kernel_is_struck_at_random(tmp_path):
    with Kernel(tmp_path) as kernel:
        assert strike_a_kernel(kernel, 0)["whole"]
