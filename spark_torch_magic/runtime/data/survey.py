"""Nulls and shapes, found while dealing and merged over all nodes.

One shard cannot tell whether an array column is ragged, and ranks must agree on what is a tensor.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

RAGGED = -1
# pyspark.ml's vectors arrive as struct<type, size, indices, values>, where only sparse ones have a size and indices.
SPARSE = 0


class Survey(NamedTuple):
    """The nulls and the shape of one column."""

    nulls: int  # Inside arrays too.
    shape: tuple[int | None, ...]  # Of one row. None where no array of that depth was seen.


def is_array(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def survey_column(values: Any, is_vector: bool) -> Survey:
    nulls = values.null_count
    if is_vector:
        kinds, sizes, _, numbers = values.flatten()
        return Survey(nulls, (_common(pc.if_else(pc.equal(kinds, SPARSE), sizes, pc.list_value_length(numbers))),))
    shape = []
    while is_array(values.type):
        shape.append(_common(pc.list_value_length(values)))
        values = values.flatten()
        nulls += values.null_count
    return Survey(nulls, tuple(shape))


def merge_into(surveys: dict[str, Survey], key: str, other: Survey) -> None:
    if key in surveys:
        nulls, shape = surveys[key]
        other = Survey(nulls + other.nulls, tuple(map(_agreed, shape, other.shape)))
    surveys[key] = other


def _common(lengths: Any) -> int | None:
    extremes = pc.min_max(lengths).as_py()
    return _agreed(extremes["min"], extremes["max"])


def _agreed(one: int | None, other: int | None) -> int | None:
    if one is None or other is None:
        return other if one is None else one
    return one if one == other else RAGGED
