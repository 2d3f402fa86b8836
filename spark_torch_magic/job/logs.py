"""One rank's output, kept whole without growing the kernel."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import weakref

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
        self._limit = limit
        self._tail = b""
        self._file: io.FileIO | None = None
        self._stored = 0
        self._lock = threading.Lock()

    @property
    def truncated(self) -> bool:
        return self._stored + len(self._tail) < self.size

    def append(self, data: bytes) -> None:
        with self._lock:
            recent = self._tail + data
            self._tail = recent[-TAIL_BYTES:]
            self.size += len(data)
            if overflow := recent[:-TAIL_BYTES][: self._limit - self._stored]:
                self._store(overflow)

    def _store(self, data: bytes) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                _on_disk.append(weakref.ref(self, _on_disk.remove))
            # Logs together never take more than they leave.
            status, taken = os.fstatvfs(self._file.fileno()), sum(log._stored for log in _stored_logs())
            has_room = status.f_bavail * status.f_frsize - len(data) >= max(_LEAST_FREE_BYTES, taken)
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

    def text(self) -> str:
        parts, position, size = [], 0, self.size
        while position < size:
            data, end = self.read(position, 1 << 24)
            if skipped := end - len(data) - position:
                parts.append(f"\n[{skipped:,} bytes not kept: past max_log_bytes, or disk full]\n".encode())
            parts.append(data)
            position = end
        return b"".join(parts).decode(errors="replace")

    def last_lines(self, count: int, since: int) -> list[str]:
        """Return up to `count` lines from the end, but nothing before offset `since`."""
        tail, _ = self.read(max(since, self.size - len(self._tail)), TAIL_BYTES)
        lines = tail.decode(errors="replace").rstrip().split("\n")[-count:]
        return [line.rstrip("\r").rpartition("\r")[2][-500:] for line in lines if line.strip()]


_on_disk: list[weakref.ref[RankLog]] = []


def _stored_logs() -> list[RankLog]:
    return [log for reference in _on_disk.copy() if (log := reference()) is not None]


disk.reclaimers.append(lambda: sum(log.give_way() for log in _stored_logs()) > 0)
