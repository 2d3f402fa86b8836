"""Makes the DataFrame of an `--out-table`. None of this runs a Spark job, since kept ranks may hold every slot."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from ...runtime.system.storage import is_url
from .session import Session, spark_errors

_CHUNK_BYTES = 16 << 20


def _spark_schema(schema: Any) -> Any:
    from pyspark.sql.pandas.types import from_arrow_schema

    return from_arrow_schema(schema, prefer_timestamp_ntz=True)


def _spellings(place: str) -> list[str]:
    """How Spark may know a place. It takes a bare path for one on its default file system, and any path for a glob."""
    escaped = re.sub(r"([\\*?\[\]{}])", r"\\\1", place)
    return [escaped] if is_url(place) else [f"file://{escaped}", escaped]


def can_see(session: Session, path: str) -> bool:
    """Whether Spark's driver has this folder of the notebook's machine."""
    for spelling in _spellings(path):
        try:
            session.spark.read.schema("x int").parquet(spelling).inputFiles()
        except spark_errors():
            continue
        return True
    return False


def from_files(session: Session, place: str, schema: Any, files: Collection[str]) -> Any:
    """Open a folder of Parquet files, and check that Spark finds these files there and no others."""
    errors: list[Exception] = []
    for spelling in _spellings(place):
        try:
            frame = session.spark.read.schema(_spark_schema(schema)).parquet(spelling)
            if {path.rpartition("/")[2] for path in frame.inputFiles()} == set(files):
                return frame
            errors.append(OSError("it finds other files there than the notebook does"))
        except spark_errors() as error:
            errors.append(error)
    raise errors[0]


def from_rows(session: Session, table: Any) -> Any:
    """Give Spark a copy of a `pyarrow.Table`."""
    import pyarrow as pa

    from ...runtime.data.table_columns import to_bytes

    spark, schema = session.spark, _spark_schema(table.schema)
    if not len(table):
        return spark.createDataFrame([], schema)
    # Spark counts a chunk's rows and not its bytes, and one chunk must fit a task's message.
    chunks = table.to_batches(max(1, len(table) * _CHUNK_BYTES // max(1, table.nbytes)))
    if int(sys.modules["pyspark"].__version__.partition(".")[0]) >= 4:
        return spark.createDataFrame(pa.Table.from_batches(chunks), schema)

    # pyspark 3.5 takes Arrow only through pandas, which would make floats of whole numbers that have nulls.
    def unpack(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for batch in batches:
            for chunk in batch.column(0):
                yield from pa.ipc.open_stream(chunk.as_buffer())

    rows = [(bytearray(to_bytes(pa.Table.from_batches([each]), as_parquet=False)),) for each in chunks]
    source = rows if session.is_remote else spark.sparkContext.parallelize(rows, len(rows))
    return spark.createDataFrame(source, "chunk binary").mapInArrow(unpack, schema)
