"""The rows of one window in memory, in the form from which a batch is quickest to gather."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...protocol.frame_spec import DataError
from .. import readers
from ..columns import Member, Output, merged_ids_notice
from ..stats import column_stats


class HeldRows:
    """Threads `put` rows in their places. After `finish`, `take` gathers any of them, until it is filled again."""

    def __init__(self, frame: str, outputs: dict[str, Output], rows: int) -> None:
        self._frame, self._outputs = frame, outputs
        self._holders = {name: _holders(output, rows) for name, output in outputs.items()}
        self._notices: set[str] = set()

    def put(self, at: int, batch: Any, file: str) -> None:
        for name, output in self._outputs.items():
            for holder in self._holders[name]:
                columns = batch.select(holder.keys)
                if output.dtype is not None:
                    self._check(columns, holder.members, file)
                holder.put(at, columns)
            if output.may_merge_ids and (notice := merged_ids_notice(self._frame, output, columns.columns)):
                self._notices.add(notice)

    def _check(self, batch: Any, members: Sequence[Member], file: str) -> None:
        """A footer need not count nulls, and gives only the mean length of arrays."""
        for values, (column, shape) in zip(batch.columns, members, strict=True):
            nulls, lengths = column_stats(values, column.is_vector) if shape else (values.null_count, ())
            if nulls or (shape and tuple(length or 0 for length in lengths) != shape):
                problem = "nulls" if nulls else f"rows whose shape is not the others' {shape}"
                raise DataError(
                    f"Column {column.name!r} of {self._frame} has {problem} in {file}, which a tensor cannot hold. Fix "
                    f"them in Spark, leave the column out, or pass dtypes={{{column.name!r}: list}} for lists."
                )

    def finish(self) -> set[str]:
        """Returns the notices about these rows."""
        for holder in itertools.chain.from_iterable(self._holders.values()):
            holder.finish()
        return self._notices

    def take(self, rows: Any) -> dict[str, Any]:
        """A numpy array or a list for each output. They are copies, so a batch that is kept holds no window."""
        return {
            name: np.concatenate([each.take(rows) for each in holders], axis=1)
            if holders[1:]
            else holders[0].take(rows)
            for name, holders in self._holders.items()
        }


# Rows, with the order in which to serve them.
Window = tuple[HeldRows, Any]


class Cursor:
    """Takes batches from one window after another."""

    def __init__(self, windows: Iterator[Window]) -> None:
        self._windows = windows
        self._held: Any = None
        self._order: Any = ()

    def take(self, count: int) -> dict[str, Any]:
        parts = []
        while count:
            while not len(self._order):
                self._held, self._order = next(self._windows)
            rows, self._order = self._order[:count], self._order[count:]
            parts.append(self._held.take(rows))
            count -= len(rows)
        return {name: _join([each[name] for each in parts]) for name in parts[0]} if parts[1:] else dict(parts[0])


def _join(parts: list[Any]) -> Any:
    return list(itertools.chain.from_iterable(parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def _holders(output: Output, rows: int) -> list[_Numbers | _Arrow]:
    holders: list[_Numbers | _Arrow] = []
    for is_vector, run in itertools.groupby(output.members, lambda member: member.column.is_vector):
        if is_vector or output.dtype is None:
            holders += [_Arrow(member, is_tensor=output.dtype is not None) for member in run]
        else:
            holders.append(_Numbers(tuple(run), output, rows))
    return holders


class _Numbers:
    """One column, or several side by side, as a numpy array."""

    def __init__(self, members: tuple[Member, ...], output: Output, rows: int) -> None:
        self.members, self.keys, self._is_stack = members, [each.column.key for each in members], output.is_stack
        shape = (sum(each.width for each in members),) if output.is_stack else members[0].shape
        self._values = np.empty((rows, *shape), output.stored)

    def put(self, at: int, batch: Any) -> None:
        target = self._values[at : at + batch.num_rows]
        if self._is_stack:
            readers.copy_side_by_side(batch, target)
        else:
            target[...] = readers.to_numbers(batch.column(0), self.members[0].column, target.dtype).reshape(
                target.shape
            )

    def finish(self) -> None:
        pass

    def take(self, rows: Any) -> Any:
        return self._values.take(rows, axis=0)


class _Arrow:
    """A column that stays in Arrow: Python values and dense vectors would take many times the memory."""

    def __init__(self, member: Member, *, is_tensor: bool) -> None:
        self.members, self.keys, self._is_tensor = (member,), [member.column.key], is_tensor
        self._chunks: dict[int, Any] = {}
        self._values: Any = None

    def put(self, at: int, batch: Any) -> None:
        self._chunks[at], self._values = batch.column(0), None

    def finish(self) -> None:
        if self._chunks:
            self._values = pa.concat_arrays([self._chunks.pop(at) for at in sorted(self._chunks)])

    def take(self, rows: Any) -> Any:
        (column, shape), values = self.members[0], self._values.take(rows)
        if self._is_tensor:
            return np.require(readers.densify(values, shape[0]), requirements="W")
        if column.is_vector:
            return [None if each is None else each.tolist() for each in map(readers.dense_vector, values)]
        return values.to_pylist()
