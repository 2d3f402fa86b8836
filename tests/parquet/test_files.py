"""The files that ParquetData reads, those that it refuses, and reads that fail."""

import datetime
import errno
import itertools
import os
import pickle
import re
import shutil
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers.tables import id_rows, ids_of, small_windows, write_ids

from spark_torch_magic import ParquetData
from spark_torch_magic.runtime.data.parquet import row_groups
from spark_torch_magic.runtime.protocol.frame_spec import DataError
from spark_torch_magic.runtime.system.storage import LocalStorage


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def whole(table, **options):
    (batch,) = table.loader(len(table), **options)
    return {name: each if isinstance(each, list) else (each.dtype, each.tolist()) for name, each in batch.items()}


def test_the_types_of_other_writers_become_a_shards(tmp_path):
    moment = datetime.datetime(1970, 1, 1, 0, 0, 2)
    columns = {
        "a.b": pa.array([250, 1], pa.uint8()),
        "a": [{"b": 1}, {"b": 2}],
        "nanos": pa.array([moment] * 2, pa.timestamp("ns", "UTC")),
        "millis": pa.array([[moment]] * 2, pa.list_(pa.timestamp("ms"))),
        "category": pa.array(["x", "y"]).dictionary_encode(),
        "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.float64(), 2)),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2, dtype="i4")),
        "grid": [[[1], [2]], [[3], [4]]],
        "empty": pa.array([[], []], pa.list_(pa.int32())),
        "price": [Decimal("1.5"), Decimal("2.0")],
        "flag": [True, False],
        "__index_level_0__": [5, 6],
    }
    table = ParquetData(write(tmp_path / "table.parquet", columns))
    assert whole(table) == {
        "a.b": (torch.int64, [250, 1]),
        "a": [{"b": 1}, {"b": 2}],
        "nanos": (torch.int64, [2_000_000] * 2),
        "millis": (torch.int64, [[2_000_000]] * 2),
        "category": ["x", "y"],
        "fixed": (torch.float32, [[1, 2], [3, 4]]),
        "tensor": (torch.int64, [[1, 0], [0, 1]]),
        "grid": (torch.int64, [[[1], [2]], [[3], [4]]]),
        "empty": (torch.int64, [[], []]),
        "price": (torch.float32, [1.5, 2]),
        "flag": (torch.bool, [True, False]),
    }
    stacked = whole(table, columns="price", dtypes={"price": list}, stack={"x": ["flag", "grid", "price", "a.b"]})
    assert stacked == {"x": (torch.float32, [[1, 1, 2, 1.5, 250], [0, 3, 4, 2, 1]]), "price": columns["price"]}


def test_a_stack_has_the_dtype_that_all_its_columns_are_given(tmp_path):
    table = ParquetData(write(tmp_path / "t.parquet", {"plan": [1.0], "region": [2.0], "spend": [0.5]}))
    stacks = {"ids": ["plan", "region"], "mixed": ["plan", "spend"]}
    dtypes = {"plan": torch.int64, "region": torch.int64}
    assert whole(table, stack=stacks, dtypes=dtypes) == {
        "ids": (torch.int64, [[1, 2]]),
        "mixed": (torch.float32, [[1, 0.5]]),
    }
    assert whole(table, stack=stacks, dtypes=dtypes | {"ids": torch.int32})["ids"][0] == torch.int32


def test_partition_folders_markers_and_empty_files(tmp_path):
    write(tmp_path / "n=1/day=2026-01-02/city=S%C3%A3o%20Paulo%2F1/a.snappy.parquet", {"v": [1, 2]})
    write(tmp_path / "n=-20/day=1970-01-02/city=__HIVE_DEFAULT_PARTITION__/000000_0", {"v": [3]})
    write(tmp_path / "n=-30/day=1970-01-02/city=7/none.parquet", {"other": pa.array([], pa.string())})
    write(tmp_path / "_temporary/0/half.parquet", {"v": [9]})
    for name in ("_SUCCESS", "_committed_1", "_metadata", ".a.crc", "n=1/.DS_Store", "b._COPYING_"):
        (tmp_path / name).write_text("marker")
    (tmp_path / "n=1_$folder$").touch()
    table = ParquetData(f"file:{tmp_path}/")
    assert re.fullmatch(
        r"<ParquetData of .*: 3 rows in 3 files; v: bigint, n: bigint, day: date, city: string>", repr(table)
    )
    assert whole(table) == {
        "v": (torch.int64, [3, 1, 2]),
        "n": (torch.int64, [-20, 1, 1]),
        "day": (torch.int64, [1, 20455, 20455]),
        "city": [None, "São Paulo/1", "São Paulo/1"],
    }
    assert sorted(whole(ParquetData(tmp_path, "n"), shuffle=True)["n"][1]) == [-20, 1, 1]
    write(tmp_path / "stray.parquet", {"v": [4]})
    with pytest.raises(DataError, match="not in one layout of partitions"):
        ParquetData(tmp_path)
    (tmp_path / "_SUCCESS").unlink()
    with pytest.raises(DataError, match=r"may lack rows.*delete _temporary"):
        ParquetData(tmp_path)


def test_a_thousand_tiny_files(tmp_path):
    for row in range(1000):
        pq.write_table(id_rows(row, row + 1), tmp_path / f"{row}.parquet")
    assert sorted(ids_of(ParquetData(tmp_path).loader(64, shuffle=True))) == list(range(1000))


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/00001-a.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "streaming"),
    ],
)
def test_a_table_with_a_log_is_refused_from_above_and_from_inside(tmp_path, log, kind):
    file = write(tmp_path / "t/data/k=1/a.parquet", {"v": [1]})
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    for given in (file, *file.parents[:4]):
        with pytest.raises(DataError, match=rf"{tmp_path}/t is .*{kind}.*write\.parquet"):
            ParquetData(given)


def test_schemas_that_conflict_are_refused_and_those_that_only_differ_in_form_are_not(tmp_path):
    write(tmp_path / "1", {"a": [1], "s": ["x"], "l": [[1.0]], "b": [1], "c": [1]})
    other = {"l": pa.array([[2.0]], pa.large_list(pa.float64())), "s": pa.array(["y"], pa.large_string()), "a": [2]}
    write(tmp_path / "2", other | {"b": ["one"]})
    with pytest.raises(DataError, match="column 'b' is bigint in 1, and string in 2"):
        ParquetData(tmp_path)
    with pytest.raises(DataError, match="column 'c' is bigint in 1, and missing in 2"):
        ParquetData(tmp_path, ["a", "c"])
    expected = {"s": ["x", "y"], "a": (torch.int64, [1, 2]), "l": (torch.float32, [[1], [2]])}
    assert whole(ParquetData(tmp_path, ["s", "a", "l"])) == expected


def test_nulls_and_lengths_are_known_before_the_first_batch_wherever_they_are(tmp_path):
    rows = 1000
    write(tmp_path / "1", {name: [[1, 2]] * rows for name in ("ragged", "gap", "hole", "even")} | {"n": [1] * rows})
    last = {"ragged": [1], "gap": None, "hole": [1, None], "even": [3, 4]}
    write(tmp_path / "2", {name: [[1, 2]] * rows + [row] for name, row in last.items()} | {"n": [1] * rows + [None]})
    table = ParquetData(tmp_path)
    first = next(iter(table.loader(1, ["ragged", "even"])))
    assert (first["ragged"], first["even"].shape) == ([[1, 2]], (1, 2))
    for name in ("gap", "hole", "n"):
        with pytest.raises(DataError, match=f"Column '{name}' of .* has 1 null, which a tensor cannot hold"):
            table.loader(1, name)
    assert whole(table, columns="hole", dtypes={"hole": list})["hole"][-1] == [1, None]


def test_what_a_footer_hides_is_an_error_when_it_is_read(tmp_path, capsys):
    columns = {"n": [1] * 301 + [None], "l": [[1, 2]] * 300 + [[1], [1, 2, 3]], "id": np.arange(302) + 1e10}
    write(tmp_path / "a", columns, write_statistics=["l.list.element", "l.list.item"])
    for name, problem in [("n", "nulls"), ("l", "rows whose shape")]:
        with pytest.raises(DataError, match=f"'{name}' of .* has {problem}.* in a, "):
            list(ParquetData(tmp_path).loader(8, name))
    list(small_windows(tmp_path, 100).loader(8, "id"))
    assert capsys.readouterr().err.count("whole numbers that become equal") == 1


def test_bad_places_and_names(tmp_path):
    with pytest.raises(DataError, match="has no Parquet files"):
        ParquetData(tmp_path)
    write(tmp_path / "a.parquet", {"label": [1]})
    for given, kind, text in [
        ([tmp_path / "no"], FileNotFoundError, "no file or folder at .*/no"),
        ([tmp_path / "*.parquet"], FileNotFoundError, "Give the folder itself"),
        ([" "], ValueError, "empty"),
        (["s3://key:secret@bucket/x"], ValueError, "^(?!.*secret).*password"),
        (["dbfs:/x"], ValueError, "/dbfs/folder"),
        ([[1]], TypeError, "files' folder"),
        ([tmp_path, ["Label"]], DataError, "Did you mean 'label'"),
        ([tmp_path, []], ValueError, "columns is empty"),
    ]:
        with pytest.raises(kind, match=text):
            ParquetData(*given)
    (tmp_path / "b.csv").write_text("label\n1\n")
    with pytest.raises(DataError, match=r"b\.csv is not Parquet"):
        ParquetData(tmp_path)


def rewrite(folder):
    write_ids(folder, [[100]] * 3, start=1)


def remove(folder):
    (folder / "part-00002.parquet").unlink()


def add(folder):
    shutil.copy(folder / "part-00000.parquet", folder / "more.parquet")


@pytest.mark.parametrize(("change", "text"), [(rewrite, "has changed"), (remove, "is missing"), (add, "is new")])
def test_files_that_have_changed_fail_the_next_pass_at_once(tmp_path, change, text):
    loader = small_windows(write_ids(tmp_path, [[100]] * 3), 16).loader(4)
    change(tmp_path)
    with pytest.raises(DataError, match=f"parquet {text}. .* make the ParquetData again"):
        next(iter(loader))


def test_a_file_that_is_written_while_it_is_read_is_an_error(tmp_path):
    def columns(seed):
        return {"v": np.r_[0, 2**62, np.random.default_rng(seed).integers(2**62, size=100_000), np.ones(10_000, int)]}

    options = {"compression": "none", "use_dictionary": False, "data_page_size": 8192}
    write(tmp_path / "a", columns(0), **options)
    with mock.patch.object(row_groups, "BLOCK_BYTES", 8192):
        batches = iter(small_windows(tmp_path, 1000).loader(100))
        next(batches)
        shutil.move(
            write(tmp_path / "_next", columns(1), **options), tmp_path / "a"
        )  # Its size and footer are the same.
        os.utime(tmp_path / "a", (1, 1))
        with pytest.raises(DataError, match="a has changed"):
            list(batches)


@pytest.mark.parametrize("failures", [2, 13])
def test_failed_reads_are_tried_again_and_change_no_row(tmp_path, failures, capsys):
    table, real = small_windows(write_ids(tmp_path, [[30, 30]] * 4), 16, lanes=1), LocalStorage.read
    expected, calls = ids_of(table.loader(7, shuffle=True)), itertools.count()

    def read(*arguments):
        if arguments[1] == "part-00002.parquet" and (call := next(calls)) < failures:
            if call % 2:
                raise OSError(errno.EIO, "Input/output error")
            return real(*arguments)[:-1]
        return real(*arguments)

    with mock.patch.object(LocalStorage, "read", read):
        assert ids_of(table.loader(7, shuffle=True)) == expected
    assert ("Trying again" in capsys.readouterr().err) == (failures > 2)


def test_a_damaged_page_names_its_file(tmp_path):
    path = write(tmp_path / "a.parquet", {"v": np.arange(50_000)})
    with path.open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 100)
    with pytest.raises(DataError, match=r"a\.parquet is not Parquet, or is damaged"):
        list(ParquetData(tmp_path).loader(100))


def test_a_file_that_is_rewritten_with_the_same_size_and_end_fails_the_next_pass(tmp_path):
    labels, noise = np.arange(50_000) % 2, np.random.default_rng(0).random(50_000)
    os.utime(write(tmp_path / "a", {"y": labels, "x": noise}), (1, 1))
    table = ParquetData(tmp_path)
    write(tmp_path / "a", {"y": 1 - labels, "x": noise})
    assert ParquetData(tmp_path)._index.files == table._index.files
    with pytest.raises(DataError, match="a has changed"):
        next(iter(pickle.loads(pickle.dumps(table)).loader(10)))


def test_files_as_pandas_and_polars_write_them(tmp_path):
    for number, note in enumerate([None, "note"]):
        frame = pd.DataFrame(
            {"note": [note] * 2, "bin": pd.IntervalIndex.from_breaks([0, 5, 10]), "id": [2 * number, 2 * number + 1]}
        )
        table = pa.Table.from_pandas(frame).append_column("view", [pa.array(["a", "b"], pa.string_view())])
        word = pa.array([f"w{number}"] * 2).dictionary_encode()
        pair = pa.StructArray.from_arrays([word], fields=[pa.field("w", word.type, nullable=bool(number))])
        pq.write_table(table.append_column("pair", [pair]), tmp_path / str(number))
    rows = whole(small_windows(tmp_path, 2), shuffle=True)
    found = sorted(zip(rows["id"][1], rows["note"], rows["view"], rows["pair"], rows["bin"], strict=True))
    assert found[::3] == [
        (0, None, "a", {"w": "w0"}, {"left": 0, "right": 5}),
        (3, "note", "b", {"w": "w1"}, {"left": 5, "right": 10}),
    ]


def test_a_folder_beside_data_files_is_left_out_as_by_spark_and_may_appear_later(tmp_path, capsys):
    write(tmp_path / "train/part-0", {"id": [1, 2]})
    table = ParquetData(tmp_path)
    write(tmp_path / "train/val/part-0", {"id": [3], "other": [0]})
    assert (whole(table)["id"][1], "".join(capsys.readouterr())) == ([1, 2], "")
    assert len(ParquetData(tmp_path)) == 2
    assert "leaves out train/val" in "".join(capsys.readouterr())
