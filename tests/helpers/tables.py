"""Writes Parquet tables, and plays a job's ranks one after another in this process."""

import contextlib
import os
import threading
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from helpers.support import wait_until
from spark_torch_magic import ParquetData
from spark_torch_magic.runtime.data.parquet import dealing
from spark_torch_magic.runtime.system.storage import LocalStorage


def write_ids(folder, files, start=0):
    """`files` has the sizes of each file's row groups. Rows count up, and `x` and `text` follow from `id`."""
    os.makedirs(folder, exist_ok=True)
    for number, groups in enumerate(files):
        with pq.ParquetWriter(f"{folder}/part-{number:05}.parquet", id_rows(0, 0).schema) as writer:
            for rows in groups:
                writer.write_table(id_rows(start, start := start + rows))
    return folder


def id_rows(start, stop):
    ids = np.arange(start, stop)
    x = pa.ListArray.from_arrays(np.arange(0, 2 * len(ids) + 1, 2, dtype="i4"), np.repeat(ids, 2).astype("f4"))
    return pa.table({"id": ids, "x": x, "text": pa.array([f"row {each}" for each in ids], pa.string())})


def small_windows(folder, window_rows, lanes=4, **options):
    """A ParquetData that treats a small table as it would a large one."""
    with mock.patch.multiple(dealing, _MOST_WINDOW_ROWS=window_rows, _FEWEST_WINDOW_ROWS=1, _MOST_LANES=lanes):
        return ParquetData(folder, **options)


def as_rank(rank, ranks):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks))


def on_ranks(ranks, function):
    found = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            found.append(function())
    return found


def ids_of(batches):
    """The rows that are not filler, having checked that each row's columns belong together."""
    found = []
    for batch in batches:
        ids = batch["id"].tolist()
        assert batch["x"].tolist() == [[each, each] for each in ids]
        assert batch["text"] == [f"row {each}" for each in ids]
        found += batch["id"][batch["_valid"]].tolist() if "_valid" in batch else ids
    return found


def wait_for_readers():
    wait_until(lambda: not [each for each in threading.enumerate() if each.name.startswith("parquet")], 10)


@contextlib.contextmanager
def recording_reads():
    """Yields a list of the name and the length of each read of a local file."""
    reads, real = [], LocalStorage.read

    def read(self, name, *span):
        reads.append((name, len(data := real(self, name, *span))))
        return data

    with mock.patch.object(LocalStorage, "read", read):
        yield reads
        wait_for_readers()
