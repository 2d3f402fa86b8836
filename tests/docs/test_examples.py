"""Each code block of the manual and of the docstrings runs, and gives the result that it states."""

import pytest
from helpers.kernels import Kernel
from helpers.manual import Block, examples, run_block, run_example
from helpers.sparks import QUIET, spark_env

from spark_torch_magic.magic.magics import LINE_MAGICS

pytestmark = pytest.mark.long


def each_example(needs):
    return pytest.mark.parametrize("example", examples(needs), ids=lambda example: example.name)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, s3):
    s3.files.mkdirs("bucket", exist_ok=True)
    with Kernel(tmp_path_factory.mktemp("reader"), s3.env) as kernel:
        # A reader takes seconds to type at a prompt, and by then all ranks have paused. These tests type at once.
        kernel.run("from spark_torch_magic.view.debugger import console; console._TIME_TO_GATHER = None")
        yield kernel


@pytest.fixture(scope="module")
def reader_with_spark(tmp_path_factory):
    """The first example starts the session, as a reader's would, and the others find it."""
    settings = "".join(f"--conf '{key}={value}' " for key, value in {**QUIET, "spark.master": "local[2]"}.items())
    env = {**spark_env(), "PYSPARK_SUBMIT_ARGS": f"{settings}pyspark-shell"}
    with Kernel(tmp_path_factory.mktemp("reader"), env) as kernel:
        yield kernel


@each_example("torch")
def test_an_example_gives_its_result(reader, example):
    run_example(reader, example)


@each_example("spark")
@pytest.mark.spark
def test_an_example_on_spark_gives_its_result(reader_with_spark, example):
    run_example(reader_with_spark, example)


def test_a_question_mark_shows_each_public_names_example(reader):
    reader.run("import spark_torch_magic.ml\nfrom spark_torch_magic import *\nfrom spark_torch_magic.ml import *")
    names = reader.value("[*spark_torch_magic.__all__, *spark_torch_magic.ml.__all__]")
    for name in [*names, *(f"%{magic}" for magic in LINE_MAGICS), "%%torch_distribute"]:
        (page,) = reader.client.execute(f"{name}?", reply=True, timeout=60)["content"]["payload"]
        assert "\nExample:\n" in page["data"]["text/plain"], name


@pytest.mark.parametrize(
    ("language", "code", "result"),
    [
        ("python", "6 * 7", "4"),
        ("python", "print('loss 0.5')", "loss 0.5\nloss 1..."),
        ("python", "1 / 0", ""),
        ("python", "print('KeyError: 1')", "KeyError: 1"),
        ("sh", "false\ntrue", ""),
    ],
)
def test_a_block_with_another_result_fails(reader, language, code, result):
    with pytest.raises(AssertionError):
        run_block(reader, Block(language, code, result))
