"""`make faults`: 1,000 local jobs and 100 on Spark, each struck once, and 200 detached ones whose kernel is struck.

To replay one, pass `-k "local and seed17-"`, or `-k "detached and seed17-"`.
"""

import contextlib
import functools

import pytest
from helpers.faults import open_arena, strike_a_job
from helpers.kernels import Kernel
from helpers.kills import assert_survives
from helpers.struck_kernels import strike_a_kernel

# Each part has a kernel of its own, so that two run at once.
PARTS = [("local", range(500)), ("spark", range(50)), ("local", range(500, 1000)), ("spark", range(50, 100))]


@pytest.fixture(scope="module")
def arena_for(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def arena_for(place):
            master = "local[2]" if place == "spark" else None
            return stack.enter_context(open_arena(tmp_path_factory.mktemp("faults"), master))

        yield arena_for


@pytest.mark.parametrize(
    ("place_name", "seed"),
    [
        pytest.param(place, seed, id=f"{place}-seed{seed}-", marks=pytest.mark.part(f"{place}{seeds.start}"))
        for place, seeds in PARTS
        for seed in seeds
    ],
)
def test_a_struck_job(arena_for, place_name, seed, record_property):
    arena = arena_for(place_name)
    fault, ending, problems = strike_a_job(arena, seed)
    record_property("fault", (arena.name, ending.partition(" ")[0], sorted(problems)))
    if problems & {"hangs", "processes left", "files left"}:
        arena_for.cache_clear()  # So that it counts once.
    assert not problems, f"{fault}: {ending}"


@pytest.mark.parametrize("_any_place", ["local", "spark-cluster"], indirect=True)
@pytest.mark.parametrize("seed", range(8))
def test_a_restart_ends_with_the_same_weights(place, seed):
    assert_survives(place, seed, ["rank", "agent", *["executor"] * (place.name != "local")])


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, id=f"seed{seed}-", marks=pytest.mark.part(f"kernels{seed % 2}")) for seed in range(200)]
)
def test_a_detached_job_whose_kernel_is_struck(tmp_path, seed, record_property):
    with Kernel(tmp_path) as kernel:
        record_property("struck kernel", dict(strike_a_kernel(kernel, seed)))
