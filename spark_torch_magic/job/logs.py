"""One rank's output, kept whole without growing the kernel."""

from __future__ import annotations

import io
import tempfile
import threading
import weakref

TAIL_BYTES = 64 * 1024


class RankLog:
    """Raw bytes, written by the job's thread and read from any.

    All but the tail lives in an unlinked file, so nothing stays on disk however the kernel ends.
    Past `limit`, or on a full disk, the start and the tail are kept.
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
            self._file.seek(self._stored)
            written = self._file.write(data)
        except OSError:
            written = 0
        self._stored += written
        if written < len(data):
            self._limit = self._stored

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

    def last_lines(self, count: int) -> list[str]:
        lines = self._tail.decode(errors="replace").rstrip().split("\n")[-count:]
        return [line.rstrip("\r").rpartition("\r")[2][-500:] for line in lines if line.strip()]
