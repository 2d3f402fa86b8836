"""One rank's output, kept whole without growing the kernel."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

from ..runtime.system import disk

TAIL_BYTES = 64 * 1024
_LEAST_FREE_BYTES = 4 << 20


class RankLog:
    """Raw bytes, written by the job's thread and read from any.

    All but the tail lives in an unlinked file, so nothing stays on disk however the kernel ends.
    Past `limit`, or when the disk is short, the start and the tail are kept.
    """

    def __init__(self, limit: int) -> None:
        self.size = 0
        self.is_history = False  # Its job has ended, so it is the first to give way on a short disk.
        self._newlines = 0
        self._limit = limit
        self._tail = b""
        self._file: io.FileIO | None = None
        self._stored = 0
        self._lock = threading.Lock()

    @property
    def truncated(self) -> bool:
        return self._stored + len(self._tail) < self.size

    @property
    def line_count(self) -> int:
        return self._newlines + (self._tail[-1:] not in b"\n")

    @property
    def disk_bytes(self) -> int:
        return self._stored

    def append(self, data: bytes) -> None:
        with self._lock:
            recent = self._tail + data
            self._tail = recent[-TAIL_BYTES:]
            self.size += len(data)
            self._newlines += data.count(b"\n")
            if overflow := recent[:-TAIL_BYTES][: self._limit - self._stored]:
                self._store(overflow)

    def _store(self, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                _on_disk.append(weakref.ref(self, _on_disk.remove))
            descriptor = self._file.fileno()
            history = iter(() if self.is_history else [log for log in _stored_logs() if log.is_history])
            while not (has_room := _has_room(descriptor, len(data))) and (oldest := next(history, None)):
                oldest.give_way()
            self._file.seek(self._stored)
            written = self._file.write(data) if has_room else 0
        except OSError:
            written = 0
        self._stored += written
        if written < len(data):
            self._limit = self._stored

    def give_way(self) -> bool:
        """Free all but the start and the tail, and return whether that was anything."""
        with self._lock:
            if self._file is None or self._stored <= TAIL_BYTES:
                return False
            self._limit = self._stored = self._file.truncate(TAIL_BYTES)
            return True

    def read(self, start: int, most: int) -> tuple[bytes, int]:
        """Up to `most` bytes from offset `start`, and the offset after them. Skips what was not kept."""
        with self._lock:
            if self._file is not None and start < self._stored:
                self._file.seek(start)
                data = self._file.read(min(most, self._stored - start))
            else:
                tail_start = self.size - len(self._tail)
                start = max(start, tail_start)
                data = self._tail[start - tail_start :][:most]
            return data, start + len(data)

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes between two offsets, a MiB at a time, with a line in place of those that were not kept."""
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


_on_disk: list[weakref.ref[RankLog]] = []


def _has_room(descriptor: int, size: int) -> bool:
    """Logs together never take more than they leave."""
    status, taken = os.fstatvfs(descriptor), sum(log.disk_bytes for log in _stored_logs())
    return status.f_bavail * status.f_frsize - size >= max(_LEAST_FREE_BYTES, taken)


def _stored_logs() -> list[RankLog]:
    return [log for reference in _on_disk.copy() if (log := reference()) is not None]


disk.reclaimers.append(lambda: sum(log.give_way() for log in _stored_logs()) > 0)
