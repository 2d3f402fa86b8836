"""Reads a rank's `Part` one window ahead of the training, on threads, and hands out its rows in their order."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from ...protocol.frame_spec import DataError
from ..columns import Output
from . import listing
from .dealing import Part, Segment
from .held_rows import HeldRows, Window
from .index import REQUESTS_AT_ONCE, TableIndex
from .piece_reader import PieceReader
from .row_groups import Fetching, FileId, Files, OpenFile, RowGroupReader, changed

_DECODE_BYTES = 8 << 20  # The most at one time, unless that leaves a column less than the next.
_COLUMN_BYTES = 128 << 10  # A call on pyarrow has a cost for each column.
_MOST_DECODERS = 4
_FOOTERS_KEPT = 32


class RowStream:
    """A part's rows from some place on. Only its threads read files, and `close` stops them."""

    def __init__(
        self, index: TableIndex, files: Files, outputs: dict[str, Output], notify: Callable[[str], None]
    ) -> None:
        self._index, self._storage, self._outputs, self._notify = index, files.storage, outputs, notify
        names, schema = {each.column.key: 0 for output in outputs.values() for each in output.members}, index.schema
        self._schema = pa.schema([schema.field(name) for name in names])
        self._fetchers = ThreadPoolExecutor(REQUESTS_AT_ONCE, "parquet fetch")
        self._fetching, self._lanes = Fetching(self._fetchers), 1
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_DECODERS), "parquet decode")
        self._footer = functools.lru_cache(_FOOTERS_KEPT)(functools.partial(_Footer, files))
        self._footer_lock = threading.Lock()
        self._pieces: dict[tuple[int, int], Future[PieceReader]] = {}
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

    def _open_early(self, segment: Segment) -> Future[PieceReader]:
        if segment.piece not in self._pieces:
            self._pieces[segment.piece] = self._fetchers.submit(self._open, segment.group)
        return self._pieces[segment.piece]

    def _open(self, group: int) -> PieceReader:
        index = self._index
        file, number, rows = index.groups[group]
        with self._footer_lock:
            footer = self._footer(FileId(*index.files[file]))
        constants = {name: values[file] for name, values in index.partitions.items()}
        names = [name for name in self._schema.names if name not in constants]
        reader = RowGroupReader(footer.open(), number, names, self._fetching) if names else None
        fewest, most = (int(size / index.row_bytes) + 1 for size in (_COLUMN_BYTES * len(names), _DECODE_BYTES))
        return PieceReader(reader, rows, self._schema, constants, range(fewest, max(fewest, most)))

    def _decode(self, piece: Future[PieceReader], segment: Segment, held: HeldRows, at: int) -> None:
        file = self._index.files[self._index.groups[segment.group][0]][0]
        try:
            for batch in piece.result().read(segment.rows):
                if self._is_closed:
                    return
                held.put(at, batch, file)
                at += batch.num_rows
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"A column of {self._storage.location}/{file} cannot be converted ({error}). Leave it out of columns=, "
                "or cast it and write the table again."
            ) from None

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

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        self._is_closed = True
        # A fork has the pools' locks, and none of their threads.
        if not is_finalizing() and self._pid == os.getpid():
            for pool in (self._decoders, self._fetchers):
                pool.shutdown(wait=False, cancel_futures=True)


class _Footer:
    """A file that is opened once, by the first of its row groups to need it."""

    def __init__(self, files: Files, file: FileId) -> None:
        self._files, self._id, self._lock = files, file, threading.Lock()
        self._file: OpenFile | None = None

    def open(self) -> OpenFile:
        with self._lock:
            self._file = self._file or OpenFile(self._files, self._id)
            return self._file
