"""Readers that fetch arbitrary rows of one column straight from memory-mapped files.

Arrow's own `take` joins a column's chunks first, which would copy the whole shard into memory for each batch. A reader
pickles as file paths, for DataLoader workers that are spawned.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..protocol.frame_spec import ColumnSpec, DataError
from .files import MappedFile, MappedShard, write_file
from .stats import SPARSE, is_array

_TILE_ROWS, _TILE_COLUMNS = 1024, 256  # What is transposed at once, so that it stays in the CPU's cache.


class _MappedReader:
    """Base for readers with a cached `_mapped` view of a file, which is left out of pickles and made again."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_mapped"}


class NumberReader(_MappedReader):
    """Reads numeric rows of one shape, stored in runs: run i begins with row `starts[i]`, at item `offsets[i]`."""

    def __init__(
        self, file: MappedFile, dtype: Any, shape: tuple[int, ...], starts: list[int], offsets: list[int]
    ) -> None:
        self._file, self._dtype, self._shape = file, np.dtype(dtype), shape
        self._width = math.prod(shape)
        self._later_starts = np.array(starts[1:], np.int64)
        self._shifts = np.array(offsets, np.int64) - np.array(starts, np.int64) * self._width

    @cached_property
    def _mapped(self) -> Any:
        """A sliding-window view of the file: element i is the row that starts at item i, whichever run that is in."""
        mapping, item_bytes = self._file.data, self._dtype.itemsize
        # A row as one opaque value is gathered with a plain copy.
        row = np.dtype((np.void, self._width * item_bytes)) if self._width > 1 else self._dtype
        return np.ndarray((len(mapping) // item_bytes - self._width + 1,), row, mapping, strides=(item_bytes,))

    def take(self, rows: Any) -> Any:
        if not (self._width and len(rows)):
            return np.empty((len(rows), *self._shape), self._dtype)  # The file may be empty.
        offsets = self._shifts[self._later_starts.searchsorted(rows, "right")] + rows * self._width
        return self._mapped[offsets].view(self._dtype).reshape(len(rows), *self._shape)

    def take_range(self, rows: range) -> Any:
        """Like `take` for consecutive rows, which need only one copy if they are in the same run."""
        run = self._later_starts.searchsorted(rows.start, "right")
        if not self._width or (run < len(self._later_starts) and rows.stop > self._later_starts[run]):
            return self.take(np.arange(rows.start, rows.stop))
        first = int(self._shifts[run]) + rows.start * self._width
        found = self._mapped[first : first + len(rows) * self._width : self._width]
        return found.copy().view(self._dtype).reshape(len(rows), *self._shape)


class SparseVectorReader:
    """Reads a column of vectors that are kept sparse on disk: only a batch is ever made dense."""

    def __init__(self, shard: MappedShard, key: str, size: int) -> None:
        self._size = size
        path = f"{shard.path}.{key}"
        self._spans = _write(f"{path}.spans", np.int64, (2,), _spans(shard.chunks(key)))
        self._indices = _write(f"{path}.indices", np.int32, (), map(_indices, shard.chunks(key)))
        values = (chunk.field("values").flatten().to_numpy() for chunk in shard.chunks(key))
        self._values = _write(f"{path}.values", np.float64, (), values)

    def take(self, rows: Any) -> Any:
        starts, lengths = self._spans.take(rows).T
        entries = np.repeat(starts, lengths) + _count_within(lengths)
        dense = np.zeros((len(rows), self._size))
        dense[np.repeat(np.arange(len(rows)), lengths), self._indices.take(entries)] = self._values.take(entries)
        return dense


class StackReader:
    """Reads rows from several readers, and concatenates them column-wise."""

    def __init__(self, parts: list[Any]) -> None:
        self._parts = parts

    def take(self, rows: Any) -> Any:
        return np.concatenate([part.take(rows) for part in self._parts], axis=1)


class ObjectReader(_MappedReader):
    """Reads a column as Python values, with None for a null."""

    def __init__(self, shard: MappedShard, column: ColumnSpec) -> None:
        self._shard, self._column = shard, column

    @cached_property
    def _mapped(self) -> tuple[list[Any], Any]:
        chunks = list(self._shard.chunks(self._column.key))
        return chunks, np.cumsum([0, *map(len, chunks)])

    def take(self, rows: Any) -> list[Any]:
        chunks, starts = self._mapped
        chunk_numbers = starts.searchsorted(rows, "right") - 1
        offsets = zip(chunk_numbers.tolist(), (rows - starts[chunk_numbers]).tolist(), strict=True)
        if self._column.is_vector:
            vectors = (dense_vector(chunks[chunk][row]) for chunk, row in offsets)
            return [None if vector is None else vector.tolist() for vector in vectors]
        return [chunks[chunk][row].as_py() for chunk, row in offsets]


def dense_vector(vector: Any) -> Any:
    if not vector.is_valid:
        return None
    values = vector["values"].values.to_numpy()
    if vector["type"].as_py() != SPARSE:
        return values.copy()
    dense = np.zeros(vector["size"].as_py())
    dense[vector["indices"].values.to_numpy()] = values
    return dense


def densify(vectors: Any, size: int) -> Any:
    """Convert Spark vectors that all have this size into one dense matrix."""
    values = vectors.field("values").flatten().to_numpy()
    if SPARSE not in vectors.field("type").to_numpy():
        return values.reshape(len(vectors), size)
    dense = np.zeros((len(vectors), size))
    dense[np.repeat(np.arange(len(vectors)), _lengths(vectors)), _indices(vectors)] = values
    return dense


def write_stack(shard: MappedShard, widths: list[tuple[ColumnSpec, int]], dtype: Any) -> NumberReader:
    """Copy these columns, each with its number of items in a row, into one matrix."""
    keys, total = [column.key for column, _ in widths], sum(width for _, width in widths)

    def matrix(batch: Any) -> Any:
        copy_side_by_side(batch.select(keys), joined := np.empty((batch.num_rows, total), dtype))
        return joined

    def matrices() -> Iterator[Any]:
        """Each is made while the one before is written."""
        with ThreadPoolExecutor(1) as pool:
            coming: list[Future[Any]] = []
            for batch in filter(len, shard.batches()):
                coming.append(pool.submit(matrix, batch))
                if coming[1:]:
                    yield coming.pop(0).result()
            yield from (last.result() for last in coming)

    name = hashlib.sha256(repr(widths).encode()).hexdigest()[:16]
    return _write(f"{shard.path}.{name}.{dtype}", dtype, (total,), matrices())


def copy_side_by_side(batch: Any, matrix: Any) -> None:
    """Copy a record batch's numbers and arrays, which have no nulls and no ragged rows, into a matrix."""
    at = 0
    for part in _matrices(batch):
        for row in range(0, len(part), _TILE_ROWS):
            matrix[row : row + _TILE_ROWS, at : at + part.shape[1]] = part[row : row + _TILE_ROWS]
        at += part.shape[1]


def _matrices(batch: Any) -> Iterator[Any]:
    """Scalar columns are joined by Arrow, since a call on numpy for each would cost more than the copy."""
    columns, rows = iter(batch.columns), batch.num_rows
    for kind, run in itertools.groupby(batch.schema.types):
        same = list(itertools.islice(columns, len(list(run))))
        dtype = pa.from_numpy_dtype(storage_dtype(item_type(kind, False)))
        if is_array(kind):
            for items in (flat_items(each, False).cast(dtype) for each in same):
                yield items.to_numpy(zero_copy_only=False).reshape(rows, len(items) // rows)
        else:
            for first in range(0, len(same), _TILE_COLUMNS):
                items = pa.concat_arrays(same[first : first + _TILE_COLUMNS]).cast(dtype)
                yield items.to_numpy(zero_copy_only=False).reshape(-1, rows).T


def item_type(kind: Any, is_vector: bool) -> Any:
    """Return the Arrow type of a column's innermost items."""
    while is_array(kind):
        kind = kind.value_type
    return pa.float64() if is_vector else kind


def storage_dtype(kind: Any) -> Any:
    """Return the numpy dtype for items of this Arrow type, or None if they are not numbers."""
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    if pa.types.is_signed_integer(kind) or pa.types.is_temporal(kind):
        return np.dtype(f"i{kind.bit_width // 8}")
    if pa.types.is_unsigned_integer(kind):  # Older versions of torch have only uint8.
        return np.dtype(f"i{min(kind.bit_width // 4, 8)}")
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    return np.dtype(bool) if pa.types.is_boolean(kind) else None


def open_numbers(
    shard: MappedShard, column: ColumnSpec, shape: tuple[int, ...], dtype: Any
) -> NumberReader | SparseVectorReader:
    """Open a numeric column with no nulls and rows of one shape. If numpy cannot read it in place, convert it once."""
    if column.is_vector and any(SPARSE in chunk.field("type").to_numpy() for chunk in shard.chunks(column.key)):
        return SparseVectorReader(shard, column.key, shape[0])
    starts, offsets, row = [], [], 0
    for chunk in shard.chunks(column.key):
        offset = _offset_in_file(flat_items(chunk, column.is_vector), shard.buffer, dtype)
        if offset is None:
            converted = (to_numbers(chunk, column, dtype) for chunk in shard.chunks(column.key))
            return _write(f"{shard.path}.{column.key}.{dtype}", dtype, shape, converted)
        starts.append(row)
        offsets.append(offset)
        row += len(chunk)
    return NumberReader(shard.file, dtype, shape, starts, offsets)


def flat_items(chunk: Any, is_vector: bool) -> Any:
    """Flatten a chunk of a column, however deeply its arrays nest, into one array of numbers."""
    if is_vector:
        chunk = chunk.field("values")
    while is_array(chunk.type):
        chunk = chunk.flatten()
    return chunk


def _offset_in_file(items: Any, file: Any, dtype: Any) -> int | None:
    """Return the index in the mapped file of the first of these items, or None if numpy cannot read them there."""
    if not len(items) or pa.types.is_boolean(items.type) or pa.types.is_decimal(items.type):
        return None
    offset, misaligned = divmod(items.buffers()[1].address - file.address, dtype.itemsize)
    return None if misaligned or not 0 <= offset * dtype.itemsize < file.size else int(offset + items.offset)


def to_numbers(chunk: Any, column: ColumnSpec, dtype: Any) -> Any:
    """Return all the items of a chunk as one flat numpy array."""
    try:
        return flat_items(chunk, column.is_vector).cast(pa.from_numpy_dtype(dtype)).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        raise DataError(
            f"Column {column.name!r} ({column.spark_type}) has values that do not fit in {dtype}. "
            f"Pass dtypes={{{column.name!r}: list}} for the exact values."
        ) from None


def _write(path: str, dtype: Any, shape: tuple[int, ...], parts: Iterable[Any]) -> NumberReader:
    file = write_file(path, (np.ascontiguousarray(part, dtype) for part in parts))
    return NumberReader(file, dtype, shape, [0], [0])


def _lengths(vectors: Any) -> Any:
    return vectors.field("values").value_lengths().to_numpy().astype(np.int64)


def _spans(chunks: Iterable[Any]) -> Iterator[Any]:
    """Yield where each vector's entries start, and how many it has."""
    done = 0
    for lengths in map(_lengths, chunks):
        yield np.stack([done + lengths.cumsum() - lengths, lengths], axis=1)
        done += int(lengths.sum())


def _indices(vectors: Any) -> Any:
    """Return the index of every stored entry. Dense vectors, which VectorAssembler mixes in, store none."""
    lengths = _lengths(vectors)
    indices = _count_within(lengths)
    is_sparse = vectors.field("type").to_numpy() == SPARSE
    indices[np.repeat(is_sparse, lengths)] = vectors.field("indices").filter(is_sparse).flatten().to_numpy()
    return indices


def _count_within(lengths: Any) -> Any:
    """Count from 0 within each run: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
