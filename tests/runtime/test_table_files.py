"""An `--out-table`'s writer and folder, in this process. `job/test_out_tables.py` has real ranks and Spark."""

import contextlib
import datetime
import decimal
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from spark_torch_magic.errors import LaunchError
from spark_torch_magic.job.record.job_record import JobRecord
from spark_torch_magic.job.runner import out_tables
from spark_torch_magic.job.storage import table_folder
from spark_torch_magic.magic import options
from spark_torch_magic.runtime.protocol.table_spec import PARTS_NAME, TableSpec
from spark_torch_magic.runtime.rank.results import table_writer
from spark_torch_magic.runtime.rank.results.table_writer import TableWriter
from spark_torch_magic.runtime.system import checkpoint_folder, processes, storage
from spark_torch_magic.settings import Settings, read_tables


def rows_of(writer):
    part = writer.hand_in()
    assert not part.problem
    return pa.ipc.open_stream(part.rows).read_all()


class Job:
    """The kernel's side of a job with one rank. In place of Spark, pyarrow reads the table."""

    def __init__(self, place):
        self.record = JobRecord(1, "", [], "", 1)
        with contextlib.ExitStack() as on_refusal:
            self.tables = out_tables.OutTables(Settings(out_table=read_tables({"t": place})), self.record, on_refusal)
            on_refusal.pop_all()
        (self.spec,) = self.tables.begin(0, None)
        self.write = (writer := TableWriter(self.spec)).write
        self.writer = writer

    def end(self):
        values = [{PARTS_NAME: {"t": self.writer.hand_in()}}]
        self.tables.finish(values, has_failed=False, is_stopped=lambda: False)
        self.tables.tidy()
        self.tables.unlock()
        return values[0].get("t") or str(self.tables.error)


@pytest.fixture(autouse=True)
def _no_spark(monkeypatch):
    monkeypatch.setattr(out_tables, "find_session", lambda _: SimpleNamespace(is_remote=False, spark=None))
    monkeypatch.setattr(out_tables.sessions, "wrap", lambda _: "session")
    monkeypatch.setattr(out_tables.tables, "from_files", lambda _, place, *__: place)


def test_columns_get_the_types_of_predict_and_are_copies():
    writer, weight, ids = TableWriter(TableSpec("t")), torch.ones(2, 1, requires_grad=True), torch.tensor([1, 2])
    moment = datetime.datetime(2020, 1, 2)
    columns = {
        "an id.x": (ids, "int64", [1, 2]),
        "grad": (weight * 2, "list<item: float>", [[2.0], [2.0]]),
        "bf": (torch.tensor([0.5, 2], dtype=torch.bfloat16), "float", [0.5, 2]),
        "half": (np.array([0.5, 2], "float16"), "float", [0.5, 2]),
        "byte": (torch.tensor([255, 0], dtype=torch.uint8), "int16", [255, 0]),
        "collated": (("a", "b"), "string", ["a", "b"]),
        "ragged": ([torch.tensor([1]), torch.tensor([2, 3])], "list<item: int64>", [[1], [2, 3]]),
        "holes": ([None, 1 << 60], "int64", [None, 1 << 60]),
        "pair": ({"a": ids}, "struct<a: int64>", [{"a": 1}, {"a": 2}]),
        "when": (np.array([moment] * 2, "datetime64[ns]"), "timestamp[us]", [moment] * 2),
        "money": ([decimal.Decimal("1.5")] * 2, "decimal128(38, 18)", [decimal.Decimal("1.5")] * 2),
    }
    writer.write({name: given for name, (given, _, _) in columns.items()})
    ids.zero_()
    table = rows_of(writer)
    assert {name: (str(table[name].type), table[name].to_pylist()) for name in columns} == {
        name: tuple(expected) for name, (_, *expected) in columns.items()
    }


@pytest.mark.parametrize(
    ("columns", "mask", "words"),
    [
        (torch.ones(2), None, "dict of columns"),
        ({"a": [1], "A": [1]}, None, "only in case"),
        ({"a": [1, 2], "b": [1]}, None, "a has 2, b has 1"),
        ({"a": [1, 2]}, [True], "the mask has 1"),
        ({"a": [1, 2]}, torch.tensor([1, 0]), "True or False"),
        ({"a": torch.tensor(1)}, None, "'a' is a single value"),
        ({"a": [1, "x"]}, None, "'a' cannot be stored"),
        ({"a": [datetime.time()]}, None, "no type for time"),
        ({"a": np.array([1 << 63], "uint64")}, None, r"2\*\*63"),
        ({"a": [0.5]}, None, "'a' is double, and earlier batches had int64"),
        ({"b": [1]}, None, r"\['b'\], and earlier batches had \['a'\]"),
    ],
)
def test_a_bad_batch_is_refused_and_spoils_the_table_even_if_caught(columns, mask, words):
    (writer := TableWriter(TableSpec("t"))).write({"a": [1]})
    with pytest.raises(ValueError, match=f"^t.write: .*{words}"):
        writer.write(columns, mask)
    assert "a write failed" in writer.hand_in().problem


def test_threads_may_write_but_no_fork_copy_or_later_code():
    writer = TableWriter(TableSpec("t"))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writer.write({"n": [n, -1]}, [True, False]), range(600)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1 << 30)
        with pytest.raises(RuntimeError, match="DataLoader's worker"):
            writer.write({"n": [1]})
    copy = pickle.loads(pickle.dumps(writer))
    assert sorted(rows_of(writer)["n"].to_pylist()) == list(range(600))
    for stale in (copy, writer):
        with pytest.raises(RuntimeError, match="job that has ended"):
            stale.write({"n": [1]})


def test_a_pickled_table_is_that_of_the_task_which_loads_it(monkeypatch):
    earlier = pickle.dumps(TableWriter(TableSpec("t")))
    monkeypatch.setitem(table_writer.current.task.tables, "t", writer := TableWriter(TableSpec("t")))
    pickle.loads(earlier).write({"n": [1]})
    assert rows_of(writer).to_pydict() == {"n": [1]}


def test_a_small_table_is_saved_if_its_session_has_been_stopped(tmp_path, monkeypatch):
    def stopped(_):
        raise LaunchError("The SparkSession has been stopped.")

    monkeypatch.setattr(out_tables.sessions, "wrap", stopped)
    monkeypatch.setattr(out_tables.tempfile, "tempdir", str(tmp_path))
    (job := Job(None)).write({"n": [1]})
    message, (file,) = job.end(), tmp_path.iterdir()
    assert f"has been stopped). The table is whole, as Parquet, in {file}." in message
    assert parquet.read_table(file).to_pydict() == {"n": [1]}


def test_a_folder_that_a_connect_server_cannot_see_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(out_tables, "find_session", lambda _: SimpleNamespace(is_remote=True, spark=None))
    with pytest.raises(LaunchError, match="server cannot see"):
        Job(tmp_path)
    assert os.listdir(tmp_path) == []


def test_rows_are_stored_as_they_come_and_early_files_get_the_types_learnt_later(tmp_path, monkeypatch):
    monkeypatch.setattr(table_writer, "_FILE_BYTES", 8)
    job = Job(tmp_path)
    job.write({"n": [0], "late": [None], "lists": [[]], "never": [None]})
    job.write({"late": ["x"], "n": [1], "lists": [[1.5]], "never": [None]})
    assert len(os.listdir(tmp_path / job.spec.staging)) == 2
    assert len(parquet.read_table(tmp_path)) == 0
    assert job.end() == str(tmp_path)
    marker, *files = sorted(tmp_path.iterdir())
    assert (marker.name, len(files)) == ("_SUCCESS", 2)
    assert parquet.read_schema(files[0]).types == [pa.int64(), pa.string(), pa.list_(pa.float64()), pa.string()]
    assert parquet.read_table(tmp_path).sort_by("n").select(["late", "lists"]).to_pydict() == {
        "late": [None, "x"],
        "lists": [[], [1.5]],
    }
    with pytest.raises(LaunchError, match=r"holds a table.*Delete it"):
        Job(tmp_path)
    assert sorted(tmp_path.iterdir()) == [marker, *files]


def test_a_table_whose_rows_are_all_masked_keeps_its_columns(tmp_path):
    (job := Job(tmp_path)).write({"x": torch.ones(1, 2)}, [False])
    table = parquet.read_table(job.end())
    assert (len(table), table.schema.types) == (0, [pa.list_(pa.float32())])


def test_a_machine_with_another_folder_of_that_name_is_refused(tmp_path):
    with pytest.raises(OSError, match="not the same place"):
        TableWriter(TableSpec("t", str(tmp_path), "_staging/a/attempt-0", "_staging/a/_job"))


@pytest.mark.parametrize("can_undo", [True, False])
def test_a_publishing_that_fails_midway_keeps_the_rows_and_blocks_no_rerun(tmp_path, monkeypatch, can_undo):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(table_writer, "_FILE_BYTES", 8)
    job, copy = Job(tmp_path), storage.LocalStorage.copy
    for n in (1, 2):
        job.write({"n": [n]})
    with monkeypatch.context() as patch:
        patch.setattr(storage.LocalStorage, "copy", lambda *names: (fail if "0-00001-" in names[2] else copy)(*names))
        if not can_undo:
            patch.setattr(storage.LocalStorage, "remove", fail)
        assert f"are in {tmp_path}/{job.spec.staging}," in job.end()
    assert parquet.read_table(tmp_path / job.spec.staging)["n"].to_pylist() == [1, 2]
    assert len(parquet.read_table(tmp_path)) == (not can_undo)
    (again := Job(tmp_path)).write({"n": [3]})
    assert parquet.read_table(again.end())["n"].to_pylist() == [3]
    assert len(os.listdir(tmp_path)) == 2


def test_only_what_ended_jobs_have_left_is_deleted_and_a_live_publisher_is_respected(tmp_path):
    host = table_folder._owner().partition("-")[0]
    with subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE) as child:
        dead = f"{host}-{processes.identity(child.pid)}-aa"
        child.communicate(b"\n")
    live, far = f"{host}-{processes.identity(os.getppid())}-bb", "0-1-2-cc"
    for token in (dead, live, far):
        (tmp_path / "_staging" / token).mkdir(parents=True)
    (tmp_path / f"part-0-{far}.parquet").touch()
    (claim := tmp_path / f"_publishing-{far}").write_text(f"{time.time():.0f}")
    with pytest.raises(LaunchError, match="another job is putting"):
        Job(tmp_path)
    claim.write_text("0")
    (job := Job(tmp_path)).write({"n": [1]})
    assert parquet.read_table(job.end())["n"].to_pylist() == [1]
    assert set(os.listdir(tmp_path / "_staging")) == {live, far}
    assert "another job's files" in job.record.notices[0]


@pytest.mark.slow
def test_two_jobs_at_one_url_never_mix_and_an_outage_is_waited_out(s3, s3_proxy, monkeypatch):
    url = f"{s3.new_bucket()}/t"
    first = Job(typed := url.replace("s3:", "s3a:"))
    with pytest.raises(LaunchError, match="another running job"):
        Job(url)
    checkpoint_folder._urls_in_use.clear()  # As for a job of another kernel.
    monkeypatch.setattr(table_folder, "_owner", lambda: "0-1-2")
    second = Job(url)
    monkeypatch.setattr(table_folder, "_owner", lambda: "3-4-5")
    first.write({"n": [1]})
    second.write({"n": [2]})
    monkeypatch.setattr(table_writer.uplink, "notify", lambda _: s3_proxy.open())
    s3_proxy.close()
    assert first.end() == typed
    assert s3_proxy.failed
    assert "holds a table" in second.end()
    stored = {
        name.rpartition("/")[0]: parquet.read_table(pa.BufferReader(s3.files.cat(f"{url}/{name}")))["n"].to_pylist()
        for name in s3.names(url)
        if name.endswith(".parquet")
    }
    assert stored == {"": [1], second.spec.staging: [2]}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--out-table s3://me:hunter2@b/t", "starts with one variable's name"),
        ("--out-table t=s3://me:hunter2@b/t", "password"),
        ("--out-table t=", "empty URL"),
        ("--out-table t --out-table t=x", "given twice"),
        ("--out-table t --out t", "both --out-table and --out"),
        ("--out-table t --data t", "both --out-table and --data"),
        ("--out-table t=x --out-table u=x/inner", "a folder of its own"),
    ],
)
def test_a_bad_option_is_refused(line, words):
    with pytest.raises(LaunchError, match=words) as caught:
        Settings(out_table=options.parse(line, {}, cell=True).out_table)
    assert "hunter2" not in str(caught.value)
