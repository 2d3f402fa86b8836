"""Branches that need no process, and that ordinary jobs never take."""

import ast
import functools
import pickle
import socket

import pytest

from spark_torch_magic import RankError
from spark_torch_magic.cell.names import analyse
from spark_torch_magic.distributors.common import read_options
from spark_torch_magic.placement.spark.stage_errors import explain
from spark_torch_magic.runtime.pickling import payload, unpicklable
from spark_torch_magic.runtime.rank.debugging import failure


def test_an_error_crosses_a_process_pool_without_its_job():
    error = RankError("failed", 1, "node", 3)
    error.job = socket
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.rank, copy.host, copy.exit_code, copy.job) == ("failed", 1, "node", 3, None)


def test_a_function_too_deep_to_compile_from_its_tree_still_sends_its_names():
    usage = analyse(ast.parse("def f():\n global total\n total = " + " + ".join(["a"] * 1500) + " + last\nf()"))
    assert ({"a", "last"} <= usage.reads.keys(), "total" in usage.binds) == (True, True)


def test_keywords_take_what_the_magics_options_take(monkeypatch, tmp_path):
    monkeypatch.setenv("KEPT", "1")
    given = {"env": ["KEPT", "SET=a=b"], "files": tmp_path, "checkpoint_dir": tmp_path, "timeout": None}
    expected = {"env": {"KEPT": "1", "SET": "a=b"}, "files": (str(tmp_path),), "checkpoint_dir": str(tmp_path)}
    assert read_options("Class", given) == expected | {"out_table": {}}
    with pytest.raises(ValueError, match="NEVER_SET=VALUE"):
        read_options("Class", {"env": "NEVER_SET"})
    with pytest.raises(TypeError, match="maps names"):
        read_options("Class", {"data": ["df"]})


@pytest.mark.parametrize(
    ("hold", "path"),
    [
        (lambda bad: [0, (bad,)], "x[1][0]"),
        (lambda bad: lambda: bad, "x.<closure bad>"),
        (lambda bad: functools.partial(print, end=bad), "x.keywords['end']"),
    ],
)
def test_the_part_that_cannot_travel_is_found(hold, path):
    value = hold(row for row in ())
    with pytest.raises(payload.Unsendable) as refusal:
        payload.dumps(value, payload.Context())
    assert unpicklable.explain("x", value, refusal.value).startswith(f"`{path}` is a generator")


def test_a_ranks_traceback_keeps_its_chain_and_cuts_a_huge_message():
    first, second, third = KeyError("first"), OSError("second"), ValueError("x" * 50_000)
    second.__context__, third.__cause__ = first, second
    text = failure.describe(third, 0).traceback
    assert text.index("first") < text.index("During handling") < text.index("second") < text.index("direct cause")
    assert text.endswith("x [cut]")


@pytest.mark.parametrize(
    ("said", "kind", "words"),
    [
        ("Total size is bigger than spark.driver.maxResultSize", "results", "use a live --link"),
        ("BarrierJobSlotsNumberCheckFailed: [SPARK-24819]", "launch", "fewer task slots"),
        ("[SPARK-24942]: Barrier execution mode", "launch", "dynamicAllocation"),
        ("(TID 1) (node7 executor 2): No module named 'pyarrow'", "launch", "on node7 has no pyarrow"),
        ("UNAVAILABLE: failed to connect", "failure", "driver was lost"),
    ],
)
def test_sparks_errors_become_one_sentence(said, kind, words):
    lost = explain(RuntimeError(said))
    assert (lost.kind, words in lost.reason) == (kind, True)
