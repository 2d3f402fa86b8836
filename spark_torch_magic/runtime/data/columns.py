"""Decides what a table's columns become in a batch: tensors of which dtype and shape, or lists."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..protocol.frame_spec import ColumnSpec, DataError
from . import readers
from .stats import RAGGED, ColumnStats


class Member(NamedTuple):
    """A column, with the shape of each of its rows."""

    column: ColumnSpec
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class Output(NamedTuple):
    """One item of a batch: a column, or a stack of them."""

    members: tuple[Member, ...]
    dtype: Any = None  # Of its tensors, or None if it comes as lists.
    stored: Any = None  # The numpy dtype in which its numbers are held.
    is_stack: bool = False
    may_merge_ids: bool = False  # The default dtype is narrower than the column's.


class ColumnTypes:
    """Checks that columns can become tensors, from their Arrow types and their statistics over the whole table."""

    def __init__(self, frame: str, schema: Any, stats: Mapping[str, Any]) -> None:
        self._frame, self._types = frame, dict(zip(schema.names, schema.types, strict=True))
        self._stats = {key: ColumnStats(*values) for key, values in stats.items()}

    def column(self, column: ColumnSpec, wanted: Any) -> Output:
        """`wanted` is the user's dtype: a torch dtype, `list`, or None for the default."""
        if not (wanted is None or wanted is list or isinstance(wanted, torch.dtype)):
            raise TypeError(f"dtypes[{column.name!r}] must be a torch dtype or `list`, not {wanted!r}.")
        nulls, lengths = self._stats[column.key]
        kind = readers.item_type(self._types[column.key], column.is_vector)
        stored = readers.storage_dtype(kind)
        title = f"Column {column.name!r} of {self._frame}"
        if wanted is list or stored is None or RAGGED in lengths:
            if isinstance(wanted, torch.dtype):
                cause, remedy = ("holds no numbers", "Encode") if stored is None else ("varies in length", "Pad")
                raise DataError(
                    f"{title} ({column.spark_type}) {cause}, so it cannot become a {wanted} tensor. "
                    f"{remedy} it in Spark or in a collate_fn, and take it out of dtypes."
                )
            return Output((Member(column, ()),))
        if nulls:
            tools = "array_compact, transform, dropna" if lengths and not column.is_vector else "fillna, dropna"
            raise DataError(
                f"{title} has {nulls:,} null{'s' * (nulls != 1)}, which a tensor cannot hold. Fill or drop them in "
                f"Spark ({tools}), leave the column out of columns=, or pass dtypes={{{column.name!r}: list}} "
                "for lists with None."
            )
        is_narrowed = False
        if wanted is None:
            wanted = _default_dtype({stored.kind})
            is_narrowed = stored == np.float64 and (pa.types.is_decimal(kind) or wanted != torch.float64)
        elif wanted == torch.int64 and pa.types.is_decimal(kind) and kind.scale == 0:
            stored = np.dtype(np.int64)  # Long ids would lose digits in a float64.
        return Output((self._member(column),), wanted, stored, may_merge_ids=is_narrowed)

    def stack(self, name: str, columns: Sequence[ColumnSpec], wanted: Any) -> Output:
        """Several columns as one tensor, each flattened."""
        if not (wanted is None or isinstance(wanted, torch.dtype)):
            raise TypeError(f"dtypes[{name!r}] must be a torch dtype, since a stack is a tensor, not {wanted!r}.")
        default = _default_dtype({self._stackable_dtype(name, column).kind for column in columns})
        wanted = default if wanted is None else wanted
        stored = np.dtype("f8" if wanted == torch.float64 else "f4" if wanted.is_floating_point else "i8")
        return Output(tuple(map(self._member, columns)), wanted, stored, is_stack=True)

    def _member(self, column: ColumnSpec) -> Member:
        return Member(column, tuple(length or 0 for length in self._stats[column.key].shape))

    def _stackable_dtype(self, name: str, column: ColumnSpec) -> Any:
        """Return the numpy dtype in which a column is stored. Raise a DataError if it cannot be stacked."""
        nulls, lengths = self._stats[column.key]
        stored = readers.storage_dtype(readers.item_type(self._types[column.key], column.is_vector))
        title = f"Column {column.name!r} of {self._frame} ({column.spark_type}) cannot be stacked into {name!r}"
        if stored is None or RAGGED in lengths:
            cause, remedy = ("holds no numbers", "Encode") if stored is None else ("varies in length", "Pad")
            raise DataError(f"{title}, as it {cause}. {remedy} it in Spark, or leave it out.")
        if nulls:
            raise DataError(f"{title}, as it has {nulls:,} null{'s' * (nulls != 1)}. Use fillna or dropna in Spark.")
        return stored


def _default_dtype(kinds: set[str]) -> Any:
    """The dtype for numbers of these numpy kinds. int64 is what losses and embeddings take."""
    return torch.get_default_dtype() if "f" in kinds else torch.int64 if "i" in kinds else torch.bool


def merged_ids_notice(frame: str, output: Output, chunks: Iterable[Any]) -> str | None:
    """A notice if an output's default dtype makes different whole numbers equal in any of these chunks."""
    column = output.members[0].column
    numbers = (readers.flat_items(chunk, column.is_vector) for chunk in chunks)
    if not (output.may_merge_ids and any(_loses_distinct_integers(each, output.dtype) for each in numbers)):
        return None
    return (
        f"Column {column.name!r} of {frame} ({column.spark_type}) has whole numbers that become equal as "
        f"{output.dtype}. To keep them apart, pass dtypes={{{column.name!r}: torch.int64}}."
    )


def _loses_distinct_integers(items: Any, dtype: Any) -> bool:
    """Whether these are all whole numbers, and converting them to `dtype` would make some of them equal."""
    extremes = pc.min_max(items).as_py()
    if not len(items) or not max(abs(extremes["min"]), abs(extremes["max"])) > 2 / torch.finfo(dtype).eps:
        return False
    values = torch.tensor(items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    # From 2**53 on every double is whole, so that tells nothing.
    is_whole = (values == values.round()) & ((values.abs() < 2.0**53) | pa.types.is_decimal(items.type))
    return bool(is_whole.all()) and len(values.to(dtype).unique()) < len(items.unique())
