"""`make faults`: 1,000 local jobs and 100 on Spark, each struck once. To replay one, pass `-k "local and seed17-"`."""

import pytest
from helpers.faults import open_arena, strike_a_job
from helpers.kills import assert_survives

# Each part has a kernel of its own, so that two run at once.
PARTS = [("local", range(500)), ("spark", range(50)), ("local", range(500, 1000)), ("spark", range(50, 100))]


@pytest.fixture(scope="module")
def arena(request, tmp_path_factory):
    with open_arena(tmp_path_factory.mktemp("faults"), "local[2]" if request.param[0] == "spark" else None) as place:
        yield place


@pytest.mark.parametrize(
    ("arena", "seed"),
    [
        pytest.param(
            (place, seeds.start), seed, id=f"{place}-seed{seed}-", marks=pytest.mark.part(f"{place}{seeds.start}")
        )
        for place, seeds in PARTS
        for seed in seeds
    ],
    indirect=["arena"],
)
def test_a_struck_job(arena, seed, record_property):
    fault, ending, problems = strike_a_job(arena, seed)
    record_property("fault", (arena.name, ending.partition(" ")[0], sorted(problems)))
    assert not problems, f"{fault}: {ending}"


@pytest.mark.parametrize("_any_place", ["local", "spark-cluster"], indirect=True)
@pytest.mark.parametrize("seed", range(8))
def test_a_restart_ends_with_the_same_weights(place, seed):
    assert_survives(place, seed, ["rank", "agent", *["executor"] * (place.name != "local")])
