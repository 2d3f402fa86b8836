"""The manual's examples that need a framework. tests/docs/ runs the others."""

import os

import pytest
from helpers.kernels import Kernel
from helpers.manual import examples, run_example

# Read before conftest.py takes the hub offline: one example downloads a model, as the example notebooks do.
HUB = {"HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")), "HF_HUB_OFFLINE": "0"}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("reader"), HUB) as kernel:
        yield kernel


@pytest.mark.parametrize("example", examples("frameworks"), ids=lambda example: example.name)
def test_an_example_gives_its_result(reader, example):
    run_example(reader, example)
