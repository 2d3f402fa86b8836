"""`make faults`: 30 seeded kills at random moments. The contract has one in each place."""

import pytest
from helpers.kills import assert_survives
from helpers.places import open_place


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with open_place("spark-cluster", tmp_path_factory.mktemp("faults")) as place:
        yield place


@pytest.mark.parametrize("seed", range(12))
def test_local(local, seed):
    assert_survives(local, seed, ["rank", "agent"])


@pytest.mark.parametrize("seed", range(12, 30))
def test_spark(cluster, seed):
    assert_survives(cluster, seed, ["rank", "agent", "executor"])
