"""Maps the Arrow types of any writer's Parquet to those that Spark gives a shard, and to Spark's names for them."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from ..stats import is_array

VECTOR_LEAVES = ("type", "size", "indices", "values")
_SPARK_NAMES = {
    "int8": "tinyint",
    "int16": "smallint",
    "int32": "int",
    "int64": "bigint",
    "bool": "boolean",
    "null": "void",
    "large_string": "string",
    "string_view": "string",
    "large_binary": "binary",
    "binary_view": "binary",
    "date32[day]": "date",
    "date64[ms]": "date",
}


def is_vector(kind: Any) -> bool:
    """Whether this is the struct in which Spark stores pyspark.ml's vectors."""
    return bool(pa.types.is_struct(kind)) and tuple(field.name for field in kind) == VECTOR_LEAVES


def plain_type(kind: Any) -> Any:
    """The type with no dictionary or extension, and with times in microseconds, as Spark has them."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_duration(kind):
        return pa.duration("us")
    if is_array(kind) and (item := plain_type(kind.value_type)) != kind.value_type:
        return pa.list_(item, kind.list_size) if pa.types.is_fixed_size_list(kind) else pa.large_list(item)
    if pa.types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if pa.types.is_struct(kind) and not is_vector(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    # The large kinds can hold over 2 GiB.
    return {"string": pa.large_string(), "binary": pa.large_binary()}.get(type_name(kind), kind)


def to_plain(values: Any, kind: Any) -> Any:
    """Convert a column to a type that has the same `type_name`."""
    if isinstance(values, pa.DictionaryArray):
        return to_plain(values.dictionary, kind).take(values.indices)
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    return values if values.type == kind else values.cast(kind, safe=False)  # Nanoseconds are dropped.


def type_name(kind: Any) -> str:
    """A plain type as Spark would show it. Files agree on a column if this is the same."""
    if is_vector(kind):
        return "vector"
    if pa.types.is_fixed_size_list(kind):
        return f"array<{type_name(kind.value_type)},{kind.list_size}>"
    if is_array(kind):
        return f"array<{type_name(kind.value_type)}>"
    if pa.types.is_map(kind):
        return f"map<{type_name(kind.key_type)},{type_name(kind.item_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{','.join(f'{field.name}:{type_name(field.type)}' for field in kind)}>"
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return "timestamp" if pa.types.is_timestamp(kind) else _SPARK_NAMES.get(str(kind), str(kind))


def leaves_by_name(schema: Any) -> dict[str, range]:
    """The numbers of the Parquet columns in which each of a file's fields is stored."""
    found, first = {}, 0
    for name, kind in zip(schema.names, schema.types, strict=True):
        found[name] = range(first, first := first + _count_leaves(kind))
    return found


def _count_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(index).type) for index in range(kind.num_fields)) or 1
