"""Reads one row group in order, from a `Storage`, in blocks that are fetched ahead of the decoder."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import io
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...protocol.frame_spec import DataError
from ...system.storage import Result, Storage, StoreUnavailable, is_url
from . import schemas

BLOCK_BYTES = 2 << 20
_TAIL_BYTES = 64 << 10
_GAP_BYTES = 32 << 10  # Reading past this much costs less than another request.
_BUFFER_BYTES = 16 << 10  # pyarrow's own, for each column. Without one it reads a whole column of the row group.
_QUICK_ATTEMPTS = 3


class FileId(NamedTuple):
    """A data file. The digest covers its footer, which has the size and the extremes of each column in each group."""

    name: str
    size: int
    digest: bytes = b""


def changed(location: str, name: str, how: str) -> DataError:
    elsewhere = f" If {socket.gethostname()} does not share the notebook's disk, give a URL or a mounted folder."
    return DataError(
        f"The files of {location} are not those that this ParquetData was made from: {name} {how}. Leave them alone "
        "while a job reads them, and make the ParquetData again once they have been rewritten."
        + elsewhere
        * (how == "is missing" and not is_url(location))
    )


class Files(NamedTuple):
    """A table's folder, with the stamp that each large file had when this machine first opened it."""

    storage: Storage
    stamps: dict[str, tuple[int, str]]


class OpenFile:
    """A Parquet file with its footer. Each read proves that it is still the same file."""

    def __init__(self, files: Files, file: FileId) -> None:
        storage = files.storage
        self._storage, self.name, self.size = storage, file.name, file.size
        self._tail, self._stamp = b"", None
        if file.size > _TAIL_BYTES:
            self._stamp = files.stamps.get(file.name) or self._attempt(lambda: storage.stamp(file.name))
            files.stamps[file.name] = self._stamp
        self._tail = self._fetch(max(file.size - _TAIL_BYTES, 0), file.size, extra=1)
        has_footer = len(self._tail) >= 12 and self._tail.endswith(b"PAR1")
        footer = struct.unpack("<I", self._tail[-8:-4])[0] + 8 if has_footer else 0
        if len(self._tail) < footer <= file.size:
            self._tail = self._fetch(file.size - footer, file.size - len(self._tail)) + self._tail
        self.id = file._replace(digest=hashlib.blake2b(self._tail, digest_size=16).digest())
        if file.digest not in (b"", self.id.digest):
            raise changed(storage.location, self.name, "has changed")
        with self.explaining():
            self.metadata = pq.read_metadata(pa.BufferReader(self._tail))
            self.schema = self.metadata.schema.to_arrow_schema()
        self.leaves = schemas.leaves_by_name(self.schema)

    def read(self, start: int, stop: int) -> bytes:
        tail_start = self.size - len(self._tail)
        return self._tail[start - tail_start : stop - tail_start] if start >= tail_start else self._fetch(start, stop)

    def _fetch(self, start: int, stop: int, extra: int = 0) -> bytes:
        """`extra` asks for bytes past the end, which only a file that has grown has."""

        def fetch() -> bytes:
            data = self._storage.read(self.name, start, stop + extra)
            is_whole = len(data) == stop - start
            if self._stamp or not is_whole:  # A small file is read at once, and its digest is proof enough.
                stamp = self._storage.stamp(self.name)
                if stamp[0] != self.size or self._stamp not in (None, stamp):
                    raise changed(self._storage.location, self.name, "has changed")
            if not is_whole:
                raise StoreUnavailable(f"{self._storage.location}/{self.name} was cut short as it was read.")
            return data

        return self._attempt(fetch)

    def _attempt(self, action: Callable[[], Result]) -> Result:
        """Try a few times at once. A longer outage is for the caller, who can be interrupted, to wait out."""
        for _ in range(_QUICK_ATTEMPTS):
            try:
                return action()
            except FileNotFoundError:
                raise changed(self._storage.location, self.name, "is missing") from None
            except StoreUnavailable as error:
                failure = error
            except OSError as error:
                if isinstance(error, PermissionError) or not error.errno:
                    raise
                failure = StoreUnavailable(f"{self._storage.location}/{self.name} failed to read ({error.strerror}).")
        raise failure

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Put pyarrow's errors in terms of this file."""
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"{self._storage.location}/{self.name} is not Parquet, or is damaged ({str(error).strip()[:200]}). "
                "Write it again, or move it away. Files whose names begin with _ or . are left out."
            ) from None


@dataclass
class Fetching:
    """The threads that fetch blocks, and how far ahead of its decoder each row group may be fetched at present."""

    pool: Executor
    bytes_ahead: float = 0


@dataclass
class _Block:
    """A range of a file that is fetched with one request, and dropped once its wanted bytes have been read."""

    start: int
    stop: int
    wanted: int
    needed_at: float  # How much of the row group has been decoded by then.
    data: Future[bytes] | None = None


def _plan_blocks(group: Any, leaves: Sequence[int]) -> list[_Block]:
    """Cut long columns into blocks, and join short ones that are neighbours."""
    blocks: list[_Block] = []
    for start, size in sorted(_byte_range(group.column(leaf)) for leaf in leaves):
        last = blocks[-1] if blocks else None
        if last and not last.needed_at and start - last.stop <= _GAP_BYTES and start + size - last.start <= BLOCK_BYTES:
            last.stop, last.wanted = start + size, last.wanted + size
            continue
        for at in range(0, size, BLOCK_BYTES):
            length = min(BLOCK_BYTES, size - at)
            blocks.append(_Block(start + at, start + at + length, length, at / size))
    return blocks


def _byte_range(chunk: Any) -> tuple[int, int]:
    first, dictionary = chunk.data_page_offset, chunk.dictionary_page_offset
    return dictionary if dictionary and dictionary < first else first, chunk.total_compressed_size


class _Blocks(io.RawIOBase):
    """The file that pyarrow reads some columns of one row group from."""

    def __init__(self, file: OpenFile, blocks: list[_Block], fetching: Fetching) -> None:
        self._file, self._blocks, self._fetching = file, blocks, fetching
        self._starts = [block.start for block in blocks]
        self._coming = iter(sorted(blocks, key=lambda block: block.needed_at))
        self._at = self._unread = 0  # The latter counts the blocks that have been asked for and not touched.
        self._untouched: set[int] = set()
        self.error: BaseException | None = None  # pyarrow would replace it with one of its own.
        self._fetch_ahead()

    def _fetch_ahead(self) -> None:
        while self._unread < self._fetching.bytes_ahead and (block := next(self._coming, None)):
            if block.data is None and block.wanted > 0:
                block.data = self._fetching.pool.submit(self._file.read, block.start, block.stop)
                self._untouched.add(block.start)
                self._unread += block.stop - block.start

    def read(self, size: int = -1) -> Any:
        parts, stop = [], min(self._at + size, self._file.size)
        try:
            while self._at < stop:
                parts.append(self._read_from_block(stop))
                self._at += len(parts[-1])
        except BaseException as error:
            self.error = error
            raise
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _read_from_block(self, stop: int) -> Any:
        block = self._blocks[bisect.bisect_right(self._starts, self._at) - 1]
        if not block.start <= self._at < block.stop:  # pyarrow reads a little more of old writers' files.
            return self._file.read(self._at, stop)
        data = block.data = block.data or self._fetching.pool.submit(self._file.read, block.start, block.stop)
        if block.start in self._untouched:
            self._untouched.remove(block.start)
            self._unread -= block.stop - block.start
            self._fetch_ahead()
        part = memoryview(data.result())[self._at - block.start : stop - block.start]
        block.wanted -= len(part)
        block.data = data if block.wanted > 0 else None
        return part

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._file.size}[whence]
        return self._at

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at


class RowGroupReader:
    """Decodes some columns of one row group, from its first row on. Making one starts to fetch them."""

    def __init__(self, file: OpenFile, group: int, names: Sequence[str], fetching: Fetching) -> None:
        self._file, self._group = file, group
        self._leaves = [leaf for name in names for leaf in file.leaves[name]]
        self._source = _Blocks(file, _plan_blocks(file.metadata.row_group(group), self._leaves), fetching)
        self._reader: Any = None
        self._batches: Iterator[Any] = iter(())

    def read(self, rows: int) -> Any:
        """Return the next rows as a record batch. It may have fewer than were asked for, but has at least one."""
        try:
            with self._file.explaining():
                if self._reader is None:
                    self._reader = pq.ParquetReader()
                    self._reader.open(
                        pa.PythonFile(self._source, mode="r"),
                        metadata=self._file.metadata,
                        buffer_size=_BUFFER_BYTES,
                        pre_buffer=False,
                        coerce_int96_timestamp_unit="us",  # Spark's timestamps. As nanoseconds they end in 2262.
                    )
                    self._batches = self._reader.iter_batches(rows, [self._group], self._leaves, use_threads=False)
                self._reader.set_batch_size(rows)
                if (batch := next(self._batches, None)) is None:
                    raise OSError("it has fewer rows than its footer says")
                return batch
        except DataError as error:
            raise self._source.error or error from None
