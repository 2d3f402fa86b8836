"""One rank's output, kept whole without growing the kernel."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from ...runtime.system import disk

TAIL_BYTES = 64 * 1024
_LEAST_FREE_BYTES = 4 << 20


class RankLog:
    """A rank's raw output, written by the job's thread and read from any.

    The tail is in memory. The rest is in an unlinked temporary file, until `move_to` names a finished copy of it.
    Past `limit`, or when the disk is short, only the start and the tail are kept.
    """

    def __init__(self, limit: int) -> None:
        self.size = self.checksum = 0
        self.disk_bytes = 0  # How much of its start is in a file.
        self.has_ended = False  # Its job has ended, so on a short disk it is shrunk for the logs of running jobs.
        self._newlines = 0
        self._limit = limit
        self._tail = b""
        self._file: io.FileIO | None = None
        self._copy: Path | None = None
        self._lock = threading.Lock()

    def catch_up(self, copy: Path) -> None:
        """Take in what another process has added to its copy of this log. All but the tail is read from there."""
        with copy.open("rb") as file:
            file.seek(self.size)
            while data := file.read(1 << 20):
                with self._lock:
                    self._add_to_tail(data)
                    self._copy = copy
                    self._limit = self.disk_bytes = self.size - len(self._tail)

    def export_end(self, copied: int) -> bytes:
        """Describe the log to a reader whose copy has its first `copied` bytes: a line of figures, and the tail."""
        with self._lock:
            return (
                f"{min(copied, self.disk_bytes)} {self.size} {self._newlines} {self.checksum}\n".encode() + self._tail
            )

    def load_end(self, copy: Path, exported: bytes) -> None:
        figures, _, tail = exported.partition(b"\n")
        with self._lock:
            self.disk_bytes, self.size, self._newlines, self.checksum = map(int, figures.split())
            self._copy, self._limit, self._tail = copy, self.disk_bytes, tail

    @property
    def kept_bytes(self) -> int:
        return self.disk_bytes + len(self._tail)

    @property
    def truncated(self) -> bool:
        with self._lock:
            return self.kept_bytes < self.size

    @property
    def is_mid_line(self) -> bool:
        return self._tail[-1:] not in b"\n"

    @property
    def line_count(self) -> int:
        return self._newlines + self.is_mid_line

    def append(self, data: bytes) -> None:
        with self._lock:
            if overflow := self._add_to_tail(data)[: self._limit - self.disk_bytes]:
                self._store(overflow)

    def _add_to_tail(self, data: bytes) -> bytes:
        """Count new output, and return what it pushes out of the tail."""
        recent = self._tail + data
        self._tail = recent[-TAIL_BYTES:]
        self.size += len(data)
        self.checksum = zlib.crc32(data, self.checksum)
        self._newlines += data.count(b"\n")
        return recent[:-TAIL_BYTES]

    def _store(self, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                _with_files.append(weakref.ref(self, _with_files.remove))
            ended = (log for log in _temporary_logs() if log.has_ended and not self.has_ended)
            while not (has_room := _has_room(self._file.fileno(), len(data))) and (oldest := next(ended, None)):
                oldest.shrink()
            self._file.seek(self.disk_bytes)
            written = self._file.write(data) if has_room else 0
        except OSError:
            written = 0
        self.disk_bytes += written
        if written < len(data):
            self._limit = self.disk_bytes

    def move_to(self, copy: Path) -> None:
        """Close the temporary file of a finished log, and from now on read its start from this copy."""
        with self._lock:
            if self._file is not None:
                self._file.close()
            self._file, self._copy, self._limit = None, copy, self.disk_bytes

    def shrink(self) -> bool:
        """Cut the temporary file down to the log's start, and return whether that freed anything."""
        with self._lock:
            if self._file is None or self.disk_bytes <= TAIL_BYTES:
                return False
            self._limit = self.disk_bytes = self._file.truncate(TAIL_BYTES)
            return True

    def read(self, start: int, most: int) -> tuple[bytes, int]:
        """Return up to `most` bytes from offset `start`, and the offset after them. Skips what was not kept."""
        with self._lock:
            if start < self.disk_bytes and (data := self._read_file(start, min(most, self.disk_bytes - start))):
                return data, start + len(data)
            tail_start = self.size - len(self._tail)
            start = max(start, tail_start)
            data = self._tail[start - tail_start :][:most]
            return data, start + len(data)

    def _read_file(self, start: int, size: int) -> bytes:
        if self._file is not None:
            return os.pread(self._file.fileno(), size, start)
        assert self._copy is not None
        with contextlib.suppress(OSError), self._copy.open("rb") as file:  # It may have been deleted to make room.
            return os.pread(file.fileno(), size, start)
        return b""

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the bytes between two offsets, a MiB at a time, with a line in place of those that were not kept."""
        end = self.size if end is None else end
        while start < end:
            data, after = self.read(start, min(1 << 20, end - start))
            if skipped := min(after - len(data), end) - start:
                yield f"\n[{skipped:,} bytes not kept: past max_log_bytes, or disk full]\n".encode()
            yield data[: max(0, len(data) - (after - end))]
            start = after

    def text(self) -> str:
        return b"".join(self.pieces()).decode(errors="replace")

    def last_lines(self, count: int, since: int) -> list[str]:
        """Return up to `count` lines from the end, but nothing before offset `since`."""
        tail, _ = self.read(max(since, self.size - len(self._tail)), TAIL_BYTES)
        lines = tail.decode(errors="replace").rstrip().split("\n")[-count:]
        return [line.rstrip("\r").rpartition("\r")[2][-500:] for line in lines if line.strip()]


_with_files: list[weakref.ref[RankLog]] = []


def _has_room(descriptor: int, size: int) -> bool:
    """Whether logs may take this much more of the temporary folder. Together they never take more than they leave."""
    status, taken = os.fstatvfs(descriptor), sum(log.disk_bytes for log in _temporary_logs())
    return status.f_bavail * status.f_frsize - size >= max(_LEAST_FREE_BYTES, taken)


def _temporary_logs() -> list[RankLog]:
    return [log for reference in _with_files.copy() if (log := reference()) is not None and log._file is not None]


disk.reclaimers.append(lambda: sum(log.shrink() for log in _temporary_logs()) > 0)
