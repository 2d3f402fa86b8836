"""SPARK_TORCH_MAGIC_LOG=debug."""

import contextlib
import re

import pytest

from spark_torch_magic.runtime.system import log

# The rank's exception cannot be pickled, and the reason, which the rank logs, quotes a secret.
CELL = """
    %%torch_distribute --env TOKEN=hunter2 {}
    class Stubborn(Exception):
        def __reduce__(self):
            raise TypeError("will not travel with " + os.environ["TOKEN"])
    if rank == 1:
        raise Stubborn
"""


@contextlib.contextmanager
def logging_in(kernel):
    kernel.run("os.environ['SPARK_TORCH_MAGIC_LOG'] = 'debug'")
    try:
        yield
    finally:
        kernel.run("del os.environ['SPARK_TORCH_MAGIC_LOG']")


def roles_in(text):
    return set(re.findall(r"^[\d:.]{12} \[(.+?) \d+ on \S+\] ", text, re.MULTILINE))


@pytest.mark.long
def test_it_is_gathered_from_every_local_process_and_holds_no_secret(kernel):
    assert kernel.fail(CELL.format(""), "RankError").stderr == ""
    with logging_in(kernel):
        text = kernel.fail(CELL.format("--env TZ=UTC+1"), "RankError").stderr  # That needs a new warm process.
    assert roles_in(text) >= {"kernel", "warm", "keeper", "agent", "rank 1"}, text
    assert "will not travel with [hidden]" in text
    assert "hunter2" not in text
    assert "UTC+1" not in text


@pytest.mark.repeat("spark-cluster")
def test_it_is_gathered_from_sparks_processes_too(spark_place):
    with logging_in(spark_place.kernel):
        text = spark_place.kernel.fail(CELL.format("--link spark"), "RankError").stderr
    assert roles_in(text) >= {"kernel", "relay", "Spark task 0", "Spark task 1", "keeper", "agent", "rank 1"}, text
    assert "hunter2" not in text


def test_a_handler_on_the_logger_takes_it_and_only_expected_errors_are_ignored(monkeypatch, caplog, capsys):
    monkeypatch.setenv(log.VARIABLE, " Debug")
    monkeypatch.setattr(log.logging.getLogger("spark_torch_magic"), "handlers", [caplog.handler])
    with log.ignoring(OSError, doing="dialling"):
        raise OSError("sc://me:pw@host/;token=abc")
    with pytest.raises(KeyError), log.ignoring(OSError, doing="dialling"):
        raise KeyError
    assert caplog.messages[0].endswith("ignored while dialling: OSError: sc://[hidden]@host/;token=[hidden]")
    assert capsys.readouterr().err == ""
