"""Reads the footers of a Parquet table's files into a `TableIndex`, which is all that a rank needs to plan an epoch."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from ...protocol.frame_spec import DataError
from ...system.storage import open_storage
from ..stats import RAGGED, ColumnStats, column_stats, is_array, merge_into
from ..table import no_such_column
from . import listing, schemas
from .dealing import choose_mixing
from .row_groups import BLOCK_BYTES, Fetching, FileId, Files, OpenFile, RowGroupReader
from .sortedness import Sortedness

REQUESTS_AT_ONCE = 32
_FILES_AT_ONCE = 256
_SAMPLE_ROWS = 256
_ITEM_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # Others take 8 or more.
_GROUP_BYTES, _CHUNK_BYTES = 32 << 10, 1 << 10  # What it costs to hold a row group open, and each of its columns.
_MOST_SKEW = 2
_LONG_TEXT_BYTES = 8 << 10  # Writers leave out the extremes of a column if one has over 4 KiB.
_PANDAS_INDEX = "__index_level_"


@dataclass(frozen=True)
class TableIndex:
    """A table's files, row groups and columns. It holds only built-in values, so any version of pyarrow can load it."""

    folder: str
    only: str  # The name of the file, if the table is one.
    files: list[tuple[str, int, bytes]]  # Each is a `FileId`.
    groups: list[tuple[int, int, int]]  # The file, the number in it, and the rows.
    schema_bytes: bytes
    partitions: dict[str, list[Any]]  # Each file's value.
    stats: dict[str, tuple[int, tuple[int | None, ...]]]  # Each is a `ColumnStats`.
    sorted_by: dict[str, int]  # Columns, each with its number of values.
    mixing: tuple[int, ...]  # A `Mixing`.
    row_bytes: float
    fingerprint: str  # Of the contents. A copy in another place has the same.

    @property
    def schema(self) -> Any:
        return pa.ipc.read_schema(pa.py_buffer(self.schema_bytes))


class _Counts(NamedTuple):
    """What a footer says of an array or vector column in one row group."""

    file: FileId
    group: int
    items_per_row: float | None  # None if it has null or empty rows, or sparse vectors of several sizes.


def read_index(location: str, columns: Sequence[str] | None, notify: Callable[[str], None]) -> tuple[TableIndex, Files]:
    folder, only = listing.split_location(location)
    listing.refuse_part_of_a_table_format(folder)
    storage, pool = open_storage(folder), ThreadPoolExecutor(REQUESTS_AT_ONCE, "parquet")
    try:
        if not (sizes := listing.list_files(storage, only, pool, must_be_whole=True, notify=notify)):
            raise DataError(f"{location} has no Parquet files. Check the path, and that the table has been written.")
        files = Files(storage, {})
        survey = _Survey(location, columns, listing.partition_values(location, list(sizes)))
        for file in _open_all(files, [FileId(*each) for each in sizes.items()], pool):
            survey.add(file)
        return survey.finish(files, only, pool), files
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _open_all(files: Files, ids: list[FileId], pool: Executor) -> Iterator[OpenFile]:
    for start in range(0, len(ids), _FILES_AT_ONCE):
        yield from pool.map(lambda file: OpenFile(files, file), ids[start : start + _FILES_AT_ONCE])


class _Survey:
    """Gathers the footers of a table, one file at a time, and refuses files that do not agree."""

    def __init__(self, location: str, columns: Sequence[str] | None, partitions: dict[str, Any]) -> None:
        self._location, self._columns, self._partitions = location, columns, partitions
        self._first: OpenFile | None = None
        self._types: dict[str, Any] = {}  # Of the chosen columns that are in the files.
        self._files: list[FileId] = []
        self._groups: list[tuple[int, int, int]] = []
        self._nulls = Counter[str]()
        self._counts: dict[str, dict[float | None, _Counts]] = {}  # One row group for each count that was seen.
        self._bytes = self._weighted_bytes = self._bytes_open = 0.0
        self._sortedness = Sortedness()

    def add(self, file: OpenFile) -> None:
        if self._first is None or (file.metadata.num_rows and not self._groups):
            self._first, self._types = file, self._chosen_types(file)
        elif file.metadata.num_rows and not file.schema.equals(self._first.schema):
            self._refuse_conflict(self._first, file)
        for number in range(file.metadata.num_row_groups):
            if (group := file.metadata.row_group(number)).num_rows:
                self._groups.append((len(self._files), number, group.num_rows))
                self._add_group(file, number, group)
        self._files.append(file.id)

    def _chosen_types(self, file: OpenFile) -> dict[str, Any]:
        for name, count in Counter(file.schema.names).items():
            if count > 1:
                raise DataError(f"{self._location} has {count} columns named {name!r}. Write it with distinct names.")
        names = set(self._columns or (name for name in file.schema.names if not name.startswith(_PANDAS_INDEX)))
        return {field.name: schemas.plain_type(field.type) for field in file.schema if field.name in names}

    def _refuse_conflict(self, first: OpenFile, file: OpenFile) -> None:
        types = self._chosen_types(file)
        for name in self._types.keys() & types.keys():  # pandas gives no type to a column that has only None.
            if pa.null() in (both := (self._types[name], types[name])) and not any(map(pa.types.is_nested, both)):
                self._types[name] = types[name] = both[both[0] == pa.null()]
        ours, theirs = ({name: schemas.type_name(kind) for name, kind in each.items()} for each in (self._types, types))
        for name in ours | theirs:
            if (one := ours.get(name, "missing")) != (other := theirs.get(name, "missing")):
                raise DataError(
                    f"The files of {self._location} have schemas that conflict: column {name!r} is {one} in "
                    f"{first.name}, and {other} in {file.name}. Leave it out of columns=, or write the table again "
                    "with one schema."
                )

    def _add_group(self, file: OpenFile, number: int, group: Any) -> None:
        chunks = [group.column(leaf) for leaf in range(group.num_columns)]
        # Of all columns, so that the order does not depend on which are loaded.
        size = sum(map(_decoded_bytes, chunks)) + _GROUP_BYTES + _CHUNK_BYTES * len(chunks)
        self._bytes, self._weighted_bytes = self._bytes + size, self._weighted_bytes + size * size / group.num_rows
        self._bytes_open += group.num_rows * sum(min(each.total_uncompressed_size, 2 * BLOCK_BYTES) for each in chunks)
        for name, leaves in file.leaves.items():
            if len(leaves) == 1 and chunks[leaves[0]].num_values == group.num_rows:
                self._sortedness.add_chunk(name, chunks[leaves[0]])
        for name, values in self._partitions.items():
            self._sortedness.add(name, value := values[len(self._files)].as_py(), value)
        for name, kind in self._types.items():
            own = chunks[file.leaves[name].start : file.leaves[name].stop]
            if is_array(kind) or schemas.is_vector(kind):
                count = _vector_size(own, group.num_rows) if schemas.is_vector(kind) else _items(own[0], group.num_rows)
                self._counts.setdefault(name, {}).setdefault(count, _Counts(file.id, number, count))
            else:
                is_void = file.schema.field(name).type == pa.null()
                self._nulls[name] += group.num_rows if is_void else _null_count(own[0])

    def finish(self, files: Files, only: str, pool: Executor) -> TableIndex:
        partitions = {name: values for name, values in self._partitions.items() if name not in self._types}
        types = self._types | {name: values.type for name, values in partitions.items()}
        for name in self._columns or ():
            if name not in types:
                assert self._first is not None
                raise DataError(no_such_column(self._location, name, [*self._first.schema.names, *partitions]))
        types = {name: types[name] for name in self._columns or types}
        partitions = {name: values.to_pylist() for name, values in partitions.items() if name in types}
        for name, values in partitions.items():
            self._nulls[name] = sum(rows for file, _, rows in self._groups if values[file] is None)
        stats = {name: ColumnStats(self._nulls[name], ()) for name in types if name not in self._counts}
        stats |= {name: self._shape(files, name, pool) for name in self._counts}
        rows = sum(group[2] for group in self._groups) or 1
        # The latter is the size of the rows that hold most of the bytes, of which a window must not have too many.
        row_bytes = max(self._bytes / rows, self._weighted_bytes / (self._bytes or 1) / _MOST_SKEW)
        sorted_by = self._sortedness.sorted_columns(rows)
        contents = [[file[1:] for file in self._files], [each.to_pylist() for each in self._partitions.values()]]
        return TableIndex(
            files.storage.location,
            only,
            [(file.name, file.size, file.digest) for file in self._files],
            self._groups,
            pa.schema(types).serialize().to_pybytes(),
            partitions,
            {name: (each.nulls, each.shape) for name, each in stats.items()},
            sorted_by,
            tuple(choose_mixing(row_bytes, self._bytes_open / rows, max(sorted_by.values(), default=0))),
            row_bytes,
            hashlib.sha256(repr(contents).encode()).hexdigest(),
        )

    def _shape(self, files: Files, name: str, pool: Executor) -> ColumnStats:
        """Take a column's shape from its first rows, and read those row groups whose footers contradict that."""
        kind, stats = self._types[name], dict[str, ColumnStats]()

        def scan(counts: _Counts, most_rows: float) -> None:
            file = OpenFile(files, counts.file)
            reader, rows = RowGroupReader(file, counts.group, [name], Fetching(pool)), 0.0
            while rows < min(most_rows, file.metadata.row_group(counts.group).num_rows):
                values = schemas.to_plain(reader.read(_SAMPLE_ROWS).column(0), kind)
                merge_into(stats, name, column_stats(values, schemas.is_vector(kind)))
                rows = math.inf if RAGGED in stats[name].shape else rows + len(values)

        seen = list(self._counts[name].values())
        scan(seen[0], _SAMPLE_ROWS)
        for counts in seen:
            shape = stats[name].shape
            if RAGGED not in shape and counts.items_per_row != math.prod(length or 0 for length in shape):
                scan(counts, math.inf)
        return stats[name]


def _null_count(chunk: Any) -> int:
    statistics = chunk.statistics
    return int(statistics.null_count) if statistics is not None and statistics.has_null_count else 0


def _items(chunk: Any, rows: int) -> float | None:
    return None if _null_count(chunk) else float(chunk.num_values / rows)


def _vector_size(chunks: list[Any], rows: int) -> float | None:
    kinds, sizes, _, values = chunks
    if _null_count(kinds) or sizes.statistics is None:
        return None
    if not sizes.statistics.has_min_max:  # Only sparse vectors have a size.
        return _items(values, rows)
    return float(sizes.statistics.min) if sizes.statistics.min == sizes.statistics.max else None


def _decoded_bytes(chunk: Any) -> int:
    """Estimate a column's bytes in memory. A dictionary can make it far smaller in the file, even uncompressed."""
    width = _ITEM_BYTES.get(chunk.physical_type, 8)
    if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
        if (statistics := chunk.statistics) and statistics.has_min_max:
            width += (len(statistics.min_raw) + len(statistics.max_raw)) // 2
        else:
            width += min(chunk.total_uncompressed_size, _LONG_TEXT_BYTES)
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))
