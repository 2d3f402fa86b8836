"""Statistics of a column, its nulls and its shape, collected while shards are written and merged over all nodes.

One shard cannot tell whether an array column is ragged, and all ranks must agree on which columns are tensors.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

RAGGED = -1
# pyspark.ml's vectors arrive as struct<type, size, indices, values>, where only sparse ones have a size and indices.
SPARSE = 0


class ColumnStats(NamedTuple):
    """The number of nulls in one column, and the shape of its rows."""

    nulls: int  # Inside arrays too.
    shape: tuple[int | None, ...]  # RAGGED where lengths vary, and None where no array of that depth was seen.


def is_array(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def vector_sizes(vectors: Any) -> Any:
    kinds, sizes, _, numbers = vectors.flatten()
    return pc.if_else(pc.equal(kinds, SPARSE), sizes, pc.list_value_length(numbers))


def column_stats(values: Any, is_vector: bool) -> ColumnStats:
    nulls = values.null_count
    if is_vector:
        return ColumnStats(nulls, (_common_length(vector_sizes(values)),))
    shape = []
    while is_array(values.type):
        shape.append(_common_length(pc.list_value_length(values)))
        values = values.flatten()
        nulls += values.null_count
    return ColumnStats(nulls, tuple(shape))


def merge_into(stats: dict[str, ColumnStats], key: str, other: ColumnStats) -> None:
    if key in stats:
        nulls, shape = stats[key]
        other = ColumnStats(nulls + other.nulls, tuple(map(_merge_lengths, shape, other.shape)))
    stats[key] = other


def _common_length(lengths: Any) -> int | None:
    extremes = pc.min_max(lengths).as_py()
    return _merge_lengths(extremes["min"], extremes["max"])


def _merge_lengths(one: int | None, other: int | None) -> int | None:
    if one is None or other is None:
        return other if one is None else one
    return one if one == other else RAGGED
