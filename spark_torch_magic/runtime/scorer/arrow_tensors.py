"""Converts Arrow columns to a model's arguments, with `Shard.loader`'s dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..data import readers
from ..data.stats import RAGGED, column_stats, is_array, vector_sizes
from ..protocol.frame_spec import DataError
from ..protocol.scoring_plan import Input, Source


def is_numeric(values: Any, source: Source) -> bool:
    return readers.storage_dtype(readers.item_type(values.type, source.is_vector)) is not None


def has_null(values: Any, *, is_tensor: bool) -> Any:
    """Return a mask of the rows that are null or, if the column is to become a tensor, contain a null."""
    found = values.is_null().to_numpy(zero_copy_only=False)
    if is_tensor and is_array(values.type) and column_stats(values, False).nulls > values.null_count:
        rows = np.repeat(np.arange(len(values)), values.value_lengths().fill_null(0).to_numpy())
        found[rows[has_null(values.flatten(), is_tensor=True)]] = True
    return found


def shapes(values: Any, source: Source) -> list[Any] | None:
    """Return each row's shape, or None if all rows have the same shape."""
    if RAGGED not in column_stats(values, source.is_vector).shape:
        return None
    if source.is_vector:
        return list(vector_sizes(values).to_pylist())
    return [column_stats(values.slice(row, 1), False).shape for row in range(len(values))]


def argument(wanted: Input, columns: list[Any], sources: tuple[Source, ...], float_dtype: Any) -> Any:
    """Build one of the model's arguments from rows that have no nulls and all have the same shape."""
    first, source = columns[wanted.sources[0]], sources[wanted.sources[0]]
    if wanted.dtype == "list" or not is_numeric(first, source):
        return _numbers(first, source).tolist() if source.is_vector else first.to_pylist()
    exact = wanted.dtype == "int64"
    parts = [torch.from_numpy(_numbers(columns[each], sources[each], exact)) for each in wanted.sources]
    default = float_dtype if any(each.is_floating_point() for each in parts) else torch.int64
    default = torch.bool if all(each.dtype == torch.bool for each in parts) else default
    dtype = getattr(torch, wanted.dtype) if wanted.dtype else default
    if len(parts) == 1 and not wanted.is_stacked:
        return parts[0].to(dtype, copy=True)  # Arrow's memory is read-only.
    return torch.cat([each.to(dtype).reshape(len(each), -1) for each in parts], 1)


def _numbers(values: Any, source: Source, is_exact: bool = False) -> Any:
    shape = column_stats(values, source.is_vector).shape
    if RAGGED in shape:
        raise DataError(f"{source.title} has a row whose inner arrays differ in length. Pad it, or ask for a `list`.")
    if source.is_vector:
        return readers.densify(values, shape[0] or 0)
    rows, items = len(values), readers.flat_items(values, is_vector=False)
    is_whole = is_exact and pa.types.is_decimal(items.type) and items.type.scale == 0
    kind = pa.int64() if is_whole else pa.from_numpy_dtype(readers.storage_dtype(items.type))
    return items.cast(kind).to_numpy(zero_copy_only=False).reshape(rows, *(length or 0 for length in shape))
