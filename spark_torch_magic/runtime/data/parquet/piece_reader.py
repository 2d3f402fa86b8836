"""Picks a piece's rows out of its row group, in the table's schema."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from . import schemas
from .row_groups import RowGroupReader


class PieceReader:
    """Reads the segments of one piece, in their order. There is no `group` if only partitions' columns are wanted.

    `constants` are those columns' values, and `at_once` bounds how many rows are decoded in one call.
    """

    def __init__(
        self, group: RowGroupReader | None, rows: int, schema: Any, constants: dict[str, Any], at_once: range
    ) -> None:
        self._group, self._rows, self._schema, self._constants, self._at_once = group, rows, schema, constants, at_once
        self._decoded = range(0)  # The rows of `_batch`.
        self._batch: Any = None

    def read(self, rows: Any) -> Iterator[Any]:
        """Yield record batches of these rows. Parquet cannot seek to a row, so any before them are decoded too."""
        while len(rows):
            while rows[0] >= self._decoded.stop:
                self._decode(int(rows[-1]) + 1 - self._decoded.stop)
            start, stop, batch = self._decoded.start, self._decoded.stop, self._batch
            count = min(stop - rows[0], len(rows)) if isinstance(rows, range) else rows.searchsorted(stop)
            here, rows = rows[:count], rows[count:]
            self._batch = batch if here[-1] + 1 < stop else None
            yield batch.slice(here[0] - start, count) if isinstance(here, range) else batch.take(here - start)

    def _decode(self, wanted: int) -> None:
        start = self._decoded.stop
        count = min(max(wanted, self._at_once.start), self._at_once.stop, self._rows - start)
        batch = self._group.read(count) if self._group else pa.record_batch([pa.nulls(count)], [""])
        self._decoded = range(start, start + batch.num_rows)
        if self._decoded.stop == self._rows:
            self._group = None  # Its buffers may be as large as the rows.
        if not batch.schema.equals(self._schema):
            batch = pa.record_batch([self._column(batch, field) for field in self._schema], schema=self._schema)
        self._batch = batch

    def _column(self, batch: Any, field: Any) -> Any:
        if field.name in self._constants:
            return pa.repeat(pa.scalar(self._constants[field.name], field.type), batch.num_rows)
        return schemas.to_plain(batch.column(field.name), field.type)
