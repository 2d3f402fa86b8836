"""Each library takes seconds to import, so a job checks many things, and Spark's kernel is shared."""

import os
from unittest import mock

import pytest
from helpers.places import open_place


@pytest.fixture(scope="session", autouse=True)
def _offline_hub(tmp_path_factory):
    """These tests make their own models and metrics, and leave nothing in the user's cache."""
    with mock.patch.dict(
        os.environ, HF_HOME=str(tmp_path_factory.mktemp("hub")), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1"
    ):
        yield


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
