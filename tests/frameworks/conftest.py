"""Each library takes seconds to import, so a job checks many things, and Spark's kernel is shared."""

import pytest
from helpers.places import open_place


@pytest.fixture(scope="session")
def _spark(tmp_path_factory):
    with open_place("spark-local", tmp_path_factory.mktemp("spark")) as place:
        yield place


@pytest.fixture
def on_spark(_spark):
    yield from _spark.lend()


@pytest.fixture(params=["local", pytest.param("on_spark", marks=pytest.mark.spark)])
def either(request):
    return request.getfixturevalue(request.param)
