"""Reads a rank's `Part` one window ahead of the training, on threads, and hands out its rows in their order."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from ...system.storage import Storage
from ..columns import Output
from . import listing, schemas
from .dealing import Part, Segment
from .held_rows import HeldRows, Window
from .index import REQUESTS_AT_ONCE, TableIndex
from .row_groups import Fetching, FileId, OpenFile, RowGroupReader, changed

_DECODE_BYTES = 8 << 20  # The most at one time, unless that leaves a column less than the next.
_COLUMN_BYTES = 128 << 10  # A call on pyarrow has a cost for each column.
_MOST_DECODERS = 4
_FOOTERS_KEPT = 32


class _PieceReader:
    """Reads the segments of one piece, in their order."""

    def __init__(self, group: RowGroupReader | None, rows: int, constants: dict[str, Any], at_once: range) -> None:
        self._group, self._rows, self._constants, self._at_once = group, rows, constants, at_once
        # The rows that were decoded last. With no column in the files, they are only a count.
        self._batch = pa.record_batch([pa.nulls(0 if group else rows)], [""])
        self._start = 0

    def read(self, rows: Any) -> Iterator[Any]:
        """Yield record batches of these rows. Parquet cannot seek to a row, so any before them are decoded too."""
        while len(rows):
            start, stop = self._start, self._start + self._batch.num_rows
            count = min(max(stop - rows[0], 0), len(rows)) if isinstance(rows, range) else rows.searchsorted(stop)
            if count:
                here, rows = rows[:count], rows[count:]
                batch = (
                    self._batch.slice(here[0] - start, count) if type(here) is range else self._batch.take(here - start)
                )
                yield self._with_constants(batch) if self._constants else batch
            else:
                assert self._group is not None
                wanted = min(max(int(rows[-1]) + 1 - stop, self._at_once.start), self._at_once.stop)
                self._start, self._batch = stop, self._group.read(wanted)
                if stop + self._batch.num_rows >= self._rows:
                    self._group = None  # Its buffers may be as large as the rows.
        if here[-1] + 1 == stop:
            self._start, self._batch = stop, pa.record_batch([pa.nulls(0)], [""])

    def _with_constants(self, batch: Any) -> Any:
        added = [pa.repeat(value, batch.num_rows) for value in self._constants.values()]
        return pa.record_batch([*batch.columns, *added], [*batch.schema.names, *self._constants])


class RowStream:
    """A part's rows from some place on. Only its threads read files, and `close` stops them."""

    def __init__(
        self, index: TableIndex, storage: Storage, outputs: dict[str, Output], notify: Callable[[str], None]
    ) -> None:
        self._index, self._storage, self._outputs, self._notify = index, storage, outputs, notify
        names, schema = {each.column.key: 0 for output in outputs.values() for each in output.members}, index.schema
        self._schema = pa.schema([schema.field(name) for name in names])
        self._in_files = [name for name in names if name not in index.partitions]
        self._fetchers = ThreadPoolExecutor(REQUESTS_AT_ONCE, "parquet fetch")
        self._fetching, self._lanes = Fetching(self._fetchers), 1
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_DECODERS), "parquet decode")
        self._footer = functools.lru_cache(_FOOTERS_KEPT)(functools.partial(_Footer, storage))
        self._footer_lock = threading.Lock()
        self._pieces: dict[tuple[int, int], Future[_PieceReader]] = {}
        self._notices: set[str] = set()
        self._is_closed, self._pid = False, os.getpid()

    def windows(self, part: Part, served: int, filler: int | None, *, compares_files: bool) -> Iterator[Window]:
        """Yield a part's windows without its first `served` rows, and then the first row of the group `filler`."""
        self._lanes = part.lanes
        numbers = range(part.window_at(served), part.windows) if served < part.rows else ()
        last = [] if filler is None else [([Segment((-1, 0), filler, range(1), True)], np.arange(1))]
        plans = itertools.chain((part.unserved(number, served) for number in numbers), last)
        # One is served while the other is filled. New memory for each window would cost more than the copy into it.
        room = min(part.most_rows, part.rows + 1)
        buffers = itertools.cycle([HeldRows(self._storage.location, self._outputs, room) for _ in range(2)])
        coming = self._start(*next(plans), next(buffers))
        if compares_files:
            self._compare_files()
        for segments, order in plans:
            for segment in segments:
                self._open_early(segment)
            ready, coming = coming(), self._start(segments, order, next(buffers))
            yield ready
        yield coming()

    def _start(self, segments: Sequence[Segment], order: Any, held: HeldRows) -> Callable[[], Window]:
        """Begin to decode a window, and return the function that waits for it. The next one is fetched meanwhile."""
        self._fetching.bytes_ahead = min(len(order), self._index.mixing[0]) * self._index.row_bytes / self._lanes
        starts, jobs = itertools.accumulate((len(segment.rows) for segment in segments), initial=0), []
        for segment, at in zip(segments, starts, strict=False):
            piece = self._open_early(segment)
            if segment.ends_piece:
                del self._pieces[segment.piece]
            jobs.append(self._decoders.submit(self._decode, piece, segment, held, at))

        def wait() -> Window:
            for job in jobs:
                job.result()
            for notice in held.finish() - self._notices:
                self._notices.add(notice)
                self._notify(notice)
            return held, order

        return wait

    def _open_early(self, segment: Segment) -> Future[_PieceReader]:
        if segment.piece not in self._pieces:
            self._pieces[segment.piece] = self._fetchers.submit(self._open, segment.group)
        return self._pieces[segment.piece]

    def _open(self, group: int) -> _PieceReader:
        file, number, rows = self._index.groups[group]
        with self._footer_lock:
            footer = self._footer(FileId(*self._index.files[file]))
        names, partitions = self._in_files, self._index.partitions
        reader = RowGroupReader(footer.open(), number, names, self._fetching) if names else None
        constants = {
            name: pa.scalar(values[file], self._schema.field(name).type)
            for name, values in partitions.items()
            if name in self._schema.names
        }
        fewest, most = (int(size / self._index.row_bytes) + 1 for size in (_COLUMN_BYTES * len(names), _DECODE_BYTES))
        return _PieceReader(reader, rows, constants, range(fewest, max(fewest, most)))

    def _decode(self, piece: Future[_PieceReader], segment: Segment, held: HeldRows, at: int) -> None:
        for batch in piece.result().read(segment.rows):
            if self._is_closed:
                return
            if not batch.schema.equals(self._schema):
                plain = [schemas.to_plain(batch.column(field.name), field.type) for field in self._schema]
                batch = pa.record_batch(plain, schema=self._schema)
            held.put(at, batch, self._index.files[self._index.groups[segment.group][0]][0])
            at += batch.num_rows

    def _compare_files(self) -> None:
        """Fail now, and not hours into the epoch, if a file has gone or has another size."""
        index, location = self._index, self._storage.location
        try:
            sizes = listing.list_files(self._storage, index.only, self._fetchers, must_be_whole=False)
        except FileNotFoundError:
            sizes = {}
        for name, size, _ in index.files:
            if (now := sizes.pop(name, None)) != size:
                raise changed(location, name, "is missing" if now is None else "has changed")
        for name in sizes:
            raise changed(location, name, "is new")

    def close(self) -> None:
        self._is_closed = True
        if self._pid == os.getpid():  # A fork has the pools' locks, and none of their threads.
            for pool in (self._decoders, self._fetchers):
                pool.shutdown(wait=False, cancel_futures=True)


class _Footer:
    """A file that is opened once, by the first of its row groups to need it."""

    def __init__(self, storage: Storage, file: FileId) -> None:
        self._storage, self._id, self._lock = storage, file, threading.Lock()
        self._file: OpenFile | None = None

    def open(self) -> OpenFile:
        with self._lock:
            self._file = self._file or OpenFile(self._storage, self._id)
            return self._file
