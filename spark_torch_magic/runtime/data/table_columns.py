"""Turns the arguments of an `--out-table`'s `write` into Arrow rows, and reconciles the types of its batches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..protocol.frame_spec import DataError
from .outputs import to_arrow

_PLAIN_TYPES = (
    *(pa.null(), pa.bool_(), pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64()),
    *(pa.string(), pa.binary(), pa.date32()),
)


def to_rows(columns: Any, mask: Any) -> Any:
    """Return a `pyarrow.Table` with a copy of the rows whose mask is true."""
    if not (isinstance(columns, Mapping) and columns and all(isinstance(name, str) and name for name in columns)):
        raise DataError('it takes a dict of columns by name, such as {"id": ids, "score": scores}.')
    if len({name.lower() for name in columns}) < len(columns):
        raise DataError(f"two of the columns {', '.join(columns)} differ only in case, which Spark ignores.")
    arrays = {name: _to_array(value, f"the column {name!r}") for name, value in columns.items()}
    flags = {} if mask is None else {"the mask": _to_array(mask, "the mask")}
    lengths = {name: len(array) for name, array in [*arrays.items(), *flags.items()]}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise DataError(f"all columns need the same number of rows, and {listed}.")
    table = pa.table(arrays)
    kept = np.arange(len(table))
    for each in filter(len, flags.values()):
        if each.type != pa.bool_() or each.null_count:
            raise DataError(f"the mask needs True or False for each row, and has {each.type}.")
        kept = np.flatnonzero(each.to_numpy(zero_copy_only=False))
    return table.take(kept)  # It copies, even if all rows are kept. Until here they may share a tensor's memory.


def _to_array(value: Any, title: str) -> Any:
    if isinstance(value, range) or (
        isinstance(value, tuple) and all(each is None or np.isscalar(each) for each in value)
    ):
        value = list(value)  # A DataLoader gives strings as a tuple.
    try:
        array = to_arrow(value, _count_rows(value, title), title)
        kind = _storable(array.type, title)
        return array if kind == array.type else array.cast(kind, safe=False)
    except DataError:
        raise
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise DataError(f"{title} cannot be stored ({error}). Convert it to numbers, text or lists of those.") from None


def _count_rows(value: Any, title: str) -> int:
    """Count a column's rows, and refuse what the conversion would get wrong in silence."""
    if isinstance(value, Mapping | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return max((_count_rows(each, title) for each in parts if each is not None), default=0)
    if hasattr(value, "full_tensor"):
        raise DataError(f"{title} is a DTensor. Write to_local() on each rank, or full_tensor() on only one.")
    if not (isinstance(value, list) or len(getattr(value, "shape", ()))):
        raise DataError(f"{title} is a single value. Give a tensor, an array or a list, with an item for each row.")
    return len(value)


def _storable(kind: Any, title: str) -> Any:
    """The type as Spark can read it from Parquet."""
    if pa.types.is_list(kind):
        return pa.list_(_storable(kind.value_type, title))
    if pa.types.is_struct(kind) and kind.num_fields:
        return pa.struct([(each.name, _storable(each.type, title)) for each in kind])
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_decimal128(kind) and kind.scale <= 18 and kind.precision - kind.scale <= 20:
        return pa.decimal128(38, 18)  # Spark's own choice. Arrow's depends on each batch's digits.
    if kind not in _PLAIN_TYPES:
        raise TypeError(f"Spark has no type for {kind}")
    return kind


def merged(known: Any, new: Any, others: str) -> Any:
    """Return the schema that holds both. `others` says where `known`, which may be None, has come from."""
    if known is None or known == new:
        return new
    if set(known.names) != set(new.names):
        raise DataError(f"the columns are {new.names}, and {others} {known.names}. Write the same ones each time.")
    kinds = {each.name: _common_type(each.type, new.field(each.name).type) for each in known}
    for name in (name for name, kind in kinds.items() if kind is None):
        raise DataError(
            f"the column {name!r} is {new.field(name).type}, and {others} {known.field(name).type}. Convert it to "
            "one type."
        )
    return pa.schema(kinds.items())


def _common_type(one: Any, other: Any) -> Any:
    """Only the unknown type of None, and of an empty list's items, gives way. None if the two conflict."""
    if one == other or pa.null() in (one, other):
        return other if one == pa.null() else one
    if pa.types.is_list(one) and pa.types.is_list(other):
        return None if (item := _common_type(one.value_type, other.value_type)) is None else pa.list_(item)
    if pa.types.is_struct(one) and pa.types.is_struct(other) and [f.name for f in one] == [f.name for f in other]:
        fields = {ours.name: _common_type(ours.type, theirs.type) for ours, theirs in zip(one, other, strict=True)}
        return None if any(each is None for each in fields.values()) else pa.struct(fields.items())
    return None


def settled(schema: Any) -> Any:
    """Return the schema with text in place of each type that is still unknown, which Spark cannot store."""

    def settle(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return pa.struct([(each.name, settle(each.type)) for each in kind])
        return (
            pa.list_(settle(kind.value_type)) if pa.types.is_list(kind) else pa.string() if kind == pa.null() else kind
        )

    return pa.schema([(each.name, settle(each.type)) for each in schema])


def joined(tables: list[Any], schema: Any) -> Any:
    """Join batches whose schemas have been merged into this one."""
    return pa.concat_tables(
        each if each.schema == schema else each.select(schema.names).cast(schema) for each in tables
    )


def read_schema(serialized: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(serialized))


def to_bytes(table: Any, *, as_parquet: bool) -> bytes:
    """Encode rows as a Parquet file, or as an Arrow stream."""
    sink = pa.BufferOutputStream()
    if as_parquet:
        from pyarrow import parquet

        texts = [each.name for each in table.schema if each.type == pa.string()]
        parquet.write_table(table, sink, use_dictionary=texts)  # For a model's numbers, a dictionary only costs time.
    else:
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table.combine_chunks())
    return bytes(sink.getvalue())
