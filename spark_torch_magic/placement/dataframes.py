"""The Spark side of `--data`: prepares DataFrames as the input of a barrier stage, or fetches them for local ranks."""

from __future__ import annotations

import functools
import inspect
import math
import re
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from ..errors import LaunchError
from ..runtime.protocol.frame_spec import FRAME, ColumnSpec, FrameSpec
from ..runtime.system import log
from .spark.session import spark_errors

# Bytes that a value takes in Arrow. Keyed by class name, because not every pyspark has every type.
_FIXED_WIDTHS = {
    "NullType": 0, "BooleanType": 1, "ByteType": 1, "ShortType": 2, "IntegerType": 4, "LongType": 8, "FloatType": 4,
    "DoubleType": 8, "DecimalType": 16, "DateType": 4, "TimestampType": 8, "TimestampNTZType": 8, "TimeType": 8,
    "DayTimeIntervalType": 8,
}  # fmt: skip
_BYTE_STRINGS = ("StringType", "CharType", "VarcharType", "BinaryType")
_OFFSET_BYTES = 4
# The driver holds a few copies of a page, and may have a heap of 1 GiB.
_PAGE_BYTES = 64 << 20
_MOST_SCANS = 8
_BATCH_ROWS = 10_000
_KEY = "row_key"
_ALL_KEYS = range(-1 << 63, 1 << 63)
# Matches a type's JSON if Spark cannot compare its values: maps have no hash, and collations merge strings.
_INCOMPARABLE = re.compile(r'"keyType"|"string collate |"__COLLATIONS"')


def is_dataframe(value: object) -> bool:
    modules = (sys.modules.get(name) for name in ("pyspark.sql.dataframe", "pyspark.sql.connect.dataframe"))
    return any(issubclass(type(value), getattr(module, "DataFrame", ())) for module in modules)


def describe(frames: Mapping[str, Any]) -> tuple[FrameSpec, ...]:
    keys: dict[tuple[str, int], str] = {}
    return tuple(_describe(name, frame, keys) for name, frame in frames.items())


def _describe(name: str, frame: Any, keys: dict[tuple[str, int], str]) -> FrameSpec:
    """Describe one DataFrame's columns, and give each a key under which it is sent.

    The nth column of a type has the same key in every frame, so the union of similar frames needs no padding.
    """
    if not is_dataframe(frame):
        raise LaunchError(
            f"--data takes Spark DataFrames, and `{name}` is a {type(frame).__module__}.{type(frame).__name__}. "
            "Other variables are sent automatically, so remove it from --data."
        )
    try:
        fields, is_streaming = frame.schema.fields, frame.isStreaming
    except Exception as error:  # Connect analyses a query only now.
        raise LaunchError(f"Spark cannot give the schema of {name}: {error}") from error
    if is_streaming:
        raise LaunchError(f"{name} is a streaming DataFrame, which has no end. Read it with spark.read instead.")
    repeated = [column for column, count in Counter(field.name for field in fields).items() if count > 1]
    if repeated:
        raise LaunchError(
            f"{name} has more than one column named {', '.join(map(repr, repeated))}. Drop the copies, or rename "
            f"them with {name}.toDF(...)."
        )
    columns, left_out = [], {}
    seen = Counter[str]()
    for field in fields:
        kind = field.dataType
        if converts_to_arrow(kind):
            signature = kind.json()
            seen[signature] += 1
            key = keys.setdefault((signature, seen[signature]), f"c{len(keys)}")
            columns.append(ColumnSpec(field.name, key, kind.simpleString(), type(kind).__name__ == "VectorUDT"))
        else:
            left_out[field.name] = kind.simpleString()
    return FrameSpec(name, tuple(columns), left_out)


def converts_to_arrow(kind: Any) -> bool:
    """Whether Spark can convert values of this type to Arrow."""
    from pyspark.sql import types

    if isinstance(kind, types.UserDefinedType):
        return converts_to_arrow(kind.sqlType())
    if isinstance(kind, types.ArrayType):
        return converts_to_arrow(kind.elementType)
    if isinstance(kind, types.MapType):
        return converts_to_arrow(kind.keyType) and converts_to_arrow(kind.valueType)
    if isinstance(kind, types.StructType):
        return len(set(kind.names)) == len(kind) > 0 and all(converts_to_arrow(field.dataType) for field in kind)
    return type(kind).__name__ in (*_FIXED_WIDTHS, *_BYTE_STRINGS)


def barrier_input(frames: Mapping[str, Any], specs: Sequence[FrameSpec], tasks: int) -> Any:
    """Union all frames into one DataFrame of `tasks` partitions, shuffled and ordered by a hash of each row.

    Each query runs once, before the shuffle, so it need not be deterministic.
    """
    from pyspark.sql import functions as F

    parts = [_with_key(_with_transfer_columns(frames[spec.name], index, spec)) for index, spec in enumerate(specs)]
    # Add a dummy row: if the optimizer knows that a plan is empty, it removes the shuffle and with it the tasks.
    parts.append(parts[0].sparkSession.range(0, 1, 1, 1).select(F.lit(-1).cast("short").alias(FRAME)))
    kinds = {field.name: field.dataType for part in parts for field in part.schema}
    nested = {key: kind for key, kind in kinds.items() if type(kind).__name__ in ("ArrayType", "MapType", "StructType")}
    padded = [
        part.withColumns(missing)
        if (missing := {key: _padding(nested[key]) for key in nested.keys() - {*part.columns}})
        else part
        for part in parts
    ]
    rows = functools.reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), padded)
    return rows.repartition(tasks, _KEY).sortWithinPartitions(_KEY).drop(_KEY)


def _with_key(rows: Any) -> Any:
    """Add a column with a hash of each row's values. Unlike a row's position, it is the same after any shuffle.

    Duplicate rows are numbered first, or they would all end up together, on one page and in one task.
    """
    values = ", ".join(
        f"xxhash64(cast({field.name} as string))" if _INCOMPARABLE.search(field.dataType.json()) else field.name
        for field in rows.schema
        if field.name != FRAME
    )
    hashed = rows.selectExpr("*", f"xxhash64({values or 0}) as row_hash")
    # The values settle ties: (1, null) and (null, 1) have the same hash.
    number = f"row_number() over (partition by row_hash order by {values or 'row_hash'})"
    return hashed.selectExpr("*", f"xxhash64(row_hash, {number}) as {_KEY}").drop("row_hash")


def _padding(kind: Any) -> Any:
    """Return an empty value for rows that lack a column. Spark 4 takes quadratic time to write null arrays."""
    from pyspark.sql import functions as F
    from pyspark.sql import types

    if isinstance(kind, types.ArrayType):
        return F.array_repeat(F.lit(None).cast(kind.elementType), 0)
    if isinstance(kind, types.MapType):
        return F.map_from_arrays(_padding(types.ArrayType(kind.keyType)), _padding(types.ArrayType(kind.valueType)))
    if isinstance(kind, types.StructType):
        return F.struct(*(_padding(field.dataType).alias(field.name) for field in kind))
    return F.lit(None).cast(kind)


def _with_transfer_columns(frame: Any, index: int, spec: FrameSpec) -> Any:
    """Rename a frame's columns to their keys, unwrap its vectors, and add the frame's index as a column."""
    from pyspark.sql import functions as F

    aliases = {field.name: f"_{position}" for position, field in enumerate(frame.schema)}
    renamed = frame.toDF(*aliases.values())
    if vectors := [aliases[column.name] for column in spec.columns if column.is_vector]:
        renamed = renamed.withColumns({alias: unwrap_vector(F.col(alias)) for alias in vectors})
    # As SQL text: each Column object takes several calls into the JVM, and there may be thousands.
    named = [f"{aliases[column.name]} as {column.key}" for column in spec.columns]
    return renamed.selectExpr(f"cast({index} as short) as `{FRAME}`", *named)


def unwrap_vector(vector: Any) -> Any:
    """Return the struct inside a pyspark.ml vector, with empty indices for a dense one's slow nulls (`_padding`)."""
    from pyspark.sql import functions as F
    from pyspark.sql import types

    value, no_indices = F.unwrap_udt(vector), _padding(types.ArrayType(types.IntegerType()))
    return value.withField("indices", F.coalesce(value.getField("indices"), no_indices))


def stream(frames: Mapping[str, Any], specs: Sequence[FrameSpec], cancelled: Callable[[], bool]) -> Iterator[Any]:
    """Yield every row once, as Arrow batches in key order, until `cancelled()`. Spark's jobs run on this thread.

    Classic Spark hands a client whole partitions, and Connect whole results. To bound the driver's memory, each query
    is run once onto the executors' disks, and fetched from there in pages. No Python runs on the executors.
    """
    from pyspark.sql import functions as F

    for index, spec in enumerate(specs):
        if cancelled():
            return
        rows = _with_transfer_columns(frames[spec.name], index, spec)
        if not _can_checkpoint(rows):
            yield from collect(_with_key(rows).orderBy(_KEY).drop(_KEY))
            continue
        row_bytes = _bytes_of_fields(F.col, rows.schema)
        # Store before adding keys: the query may be long, and is harder to cancel inside their shuffle.
        with _checkpointed(rows) as stored:
            size = stored.select(F.sum(row_bytes)).collect()[0][0] or 0
            pages, keyed = math.ceil(size / page_bytes(rows.sparkSession)), _with_key(stored)
            with _checkpointed(keyed) if pages > 1 else nullcontext(keyed) as table:
                yield from _fetch_pages(table, pages, cancelled)


def _fetch_pages(stored: Any, pages: int, cancelled: Callable[[], bool], keys: range = _ALL_KEYS) -> Iterator[Any]:
    """Fetch a stored table in this many pages. `keys` is the range of keys that it holds.

    Each page costs a scan, so a large table is first split into smaller stored ones.
    """
    import pyarrow as pa

    parts = pages if pages <= _MOST_SCANS else min(_MOST_SCANS, math.ceil(math.sqrt(pages)))
    width = keys.stop - keys.start
    for part in range(parts):
        if cancelled():
            return
        page_keys = keys[width * part // parts : width * (part + 1) // parts]
        rows = stored if parts == 1 else stored.where(stored[_KEY].between(page_keys[0], page_keys[-1]))
        if parts < pages:
            with _checkpointed(rows) as smaller:
                yield from _fetch_pages(smaller, math.ceil(pages / parts), cancelled, page_keys)
        elif batches := collect(rows):
            yield from pa.Table.from_batches(batches).sort_by(_KEY).drop([_KEY]).to_batches(_BATCH_ROWS)


def _is_connect(frame: Any) -> bool:
    return type(frame).__module__.startswith("pyspark.sql.connect")


def _can_checkpoint(frame: Any) -> bool:
    import pyspark

    return not (_is_connect(frame) and pyspark.__version__.startswith("3."))


@contextmanager
def _checkpointed(frame: Any) -> Iterator[Any]:
    """Compute a DataFrame once, onto the executors' disks.

    Unlike `persist`, a checkpoint is never computed again with other random numbers.
    """
    from pyspark import StorageLevel

    has_levels = "storageLevel" in inspect.signature(frame.localCheckpoint).parameters
    stored = frame.localCheckpoint(**({"storageLevel": StorageLevel.DISK_ONLY} if has_levels else {}))
    try:
        yield stored
    finally:
        # Connect releases it when the DataFrame is collected as garbage.
        if not _is_connect(stored):
            # The session may have been stopped.
            with log.ignoring(*spark_errors(), doing="freeing a stored DataFrame"):
                rdd = stored._jdf.queryExecution().analyzed().rdd()
                rdd.context().unpersistRDD(rdd.id(), False)  # `rdd.unpersist` prints a warning in the notebook.


@contextmanager
def cached(frame: Any) -> Iterator[Any]:
    """Yield the same rows as a DataFrame that the executors keep on disk, once an action has computed it.

    Unlike a checkpoint, it outlasts the loss of an executor, whose part is computed again.
    """
    from pyspark import StorageLevel

    # Spark caches by plan. With a plan of its own, this neither uses nor drops an entry of the user's.
    own = frame.where(f"'{secrets.token_hex(8)}' is not null").persist(StorageLevel.DISK_ONLY)
    try:
        yield own
    finally:
        with log.ignoring(*spark_errors(), doing="freeing a cached DataFrame"):  # The session may have been stopped.
            own.unpersist()


def collect(frame: Any) -> list[Any]:
    # `toArrow` is new in 4.0, and its cast refuses the null children of a null struct.
    return list(frame._to_table()[0].to_batches() if _is_connect(frame) else frame._collect_as_arrow())


def page_bytes(session: Any) -> int:
    setting = re.fullmatch(r"(\d+)([kmgtp]?)b?", session.conf.get("spark.driver.maxResultSize", "1g").strip().lower())
    limit = int(setting[1]) << 10 * " kmgtp".index(setting[2] or " ") if setting else 0
    # Pages vary in size, so leave a margin. A limit of 0 means no limit.
    return min(_PAGE_BYTES, limit // 4) or _PAGE_BYTES


def _bytes_of(value: Any, kind: Any) -> Any:
    """Estimate a value's size in Arrow: a number for a fixed-width type, and otherwise a Column that is never null."""
    from pyspark.sql import functions as F
    from pyspark.sql import types

    if type(kind).__name__ in _FIXED_WIDTHS:
        return _FIXED_WIDTHS[type(kind).__name__]
    if isinstance(kind, types.UserDefinedType):
        return _bytes_of(F.unwrap_udt(value), kind.sqlType())
    if isinstance(kind, types.StructType):
        if len({name.lower() for name in kind.names}) < len(kind):  # Spark finds such fields ambiguous.
            kind = types.StructType([types.StructField(f"_{at}", field.dataType) for at, field in enumerate(kind)])
            value = value.cast(kind)
        return _bytes_of_fields(value.getField, kind)
    if isinstance(kind, types.MapType):
        keys = _bytes_of(F.map_keys(value), types.ArrayType(kind.keyType))
        return keys + _bytes_of(F.map_values(value), types.ArrayType(kind.valueType))
    if not isinstance(kind, types.ArrayType):
        size = F.octet_length(value)
    elif type(kind.elementType).__name__ in _FIXED_WIDTHS:
        size = F.size(value).cast("long") * _bytes_of(None, kind.elementType)
    else:
        zero = F.lit(0).cast("long")
        size = F.aggregate(value, zero, lambda total, item: total + _bytes_of(item, kind.elementType))
    # The size of a null is null or -1.
    return F.greatest(size.cast("long"), F.lit(0)) + _OFFSET_BYTES


def _bytes_of_fields(field_of: Callable[[str], Any], kind: Any) -> Any:
    from pyspark.sql import functions as F

    varying = [field for field in kind if type(field.dataType).__name__ not in _FIXED_WIDTHS]
    sizes = [_bytes_of(field_of(field.name), field.dataType) for field in varying]
    sizes.append(F.lit(sum(_FIXED_WIDTHS.get(type(field.dataType).__name__, 0) for field in kind)).cast("long"))
    # Summed as a tree: a chain of thousands of additions overflows the analyser's stack.
    while len(sizes) > 1:
        sizes = [*sizes[2:], sizes[0] + sizes[1]]
    return sizes[0]
