"""Reads files that Spark has sent to an executor into rows, so that Spark's own writer can store them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ..protocol.scoring_plan import PackedFile

ROW_BYTES = 4 << 20
SCHEMA = "file int, part long, data binary"


def open_packed(packed: PackedFile) -> Any:
    from pyspark import SparkFiles

    return io.BytesIO(packed.data) if packed.data else open(SparkFiles.get(packed.name), "rb")


def read(pickled_files: bytes, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield a row for each number that is given. The parts of all the files are numbered in one run."""
    files: list[tuple[PackedFile, int]] = pickle.loads(pickled_files)
    places = [(index, start) for index, (_, size) in enumerate(files) for start in range(0, size, ROW_BYTES)]
    for number in (each for batch in batches for each in batch.column(0).to_pylist()):
        index, start = places[number]
        with open_packed(files[index][0]) as file:
            file.seek(start)
            columns = [pa.array([index], pa.int32()), pa.array([number]), pa.array([file.read(ROW_BYTES)])]
        yield pa.RecordBatch.from_arrays(columns, ["file", "part", "data"])
