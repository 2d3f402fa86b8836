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


def argument(
    wanted: Input, columns: list[Any], sources: tuple[Source, ...], float_dtype: Any, notices: set[str]
) -> Any:
    """Build one of the model's arguments from rows that have no nulls and all have the same shape.

    A notice is added if the default dtype cannot hold its values.
    """
    first, source = columns[wanted.sources[0]], sources[wanted.sources[0]]
    if wanted.dtype == "list" or not is_numeric(first, source):
        return _numbers(first, source).tolist() if source.is_vector else first.to_pylist()
    exact = wanted.dtype == "int64"
    parts = [torch.from_numpy(_numbers(columns[each], sources[each], exact)) for each in wanted.sources]
    default = float_dtype if any(each.is_floating_point() for each in parts) else torch.int64
    default = torch.bool if all(each.dtype == torch.bool for each in parts) else default
    dtype = getattr(torch, wanted.dtype) if wanted.dtype else default
    made = [each.to(dtype, copy=not wanted.is_stacked) for each in parts]  # Arrow's memory is read-only.
    for index, before, after in zip(wanted.sources, parts, made, strict=True):
        _check_conversion(before, after, sources[index].title, wanted, notices)
    return torch.cat([each.reshape(len(each), -1) for each in made], 1) if wanted.is_stacked else made[0]


def _check_conversion(before: Any, after: Any, title: str, wanted: Input, notices: set[str]) -> None:
    """Refuse whole numbers that are not the column's, and note a default float that is off by a whole number."""
    if before.dtype in (after.dtype, torch.bool) or after.dtype == torch.bool or not before.numel():
        return
    if not after.is_floating_point():
        for value in before[after.to(before.dtype) != before][:1].tolist():
            raise DataError(
                f"{title} has the value {value}, which is no {after.dtype}. Round it, or use another dtype."
            )
        return
    limit = 2 / torch.finfo(after.dtype).eps  # From here on it lacks some whole numbers.
    if wanted.dtype is not None or all(abs(each) < limit for each in torch.aminmax(after)):
        return
    if ((after.abs() >= limit) & (after.to(before.dtype) != before)).any():
        column = "COLUMN" if wanted.name.startswith("stack ") else wanted.name
        notices.add(
            f"{title} has numbers too large for {after.dtype} to tell apart, so the model gets them rounded. To keep "
            f"them, pass dtypes={{{column!r}: torch.float64}}, or torch.int64 for ids."
        )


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
