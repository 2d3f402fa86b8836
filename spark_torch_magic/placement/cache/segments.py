"""The kernel's cache of the pieces that earlier jobs wrote.

They are stored in segments: temporary files with no name, which disappear with the kernel. A segment is never written
again once a job has it, so ranks can map it. Evicting one only closes our descriptor.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref

from ...runtime.system import disk
from ...runtime.system.pieced_files import PAGE_BYTES

_MOST_SEGMENTS = 96  # Each is an open file, and macOS allows a process 256 of those.


class Segment:
    """A file that holds pieces which one `OutgoingFile` added. It is closed when nothing refers to it."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        self.descriptor = descriptor
        weakref.finalize(self, os.close, self.descriptor)
        self.size = 0
        self.offsets: dict[str, int] = {}
        self._state_when_complete: object = None

    def append(self, data: memoryview) -> int:
        offset = self.size + -self.size % PAGE_BYTES
        self.size = offset
        while written := len(data) and os.pwrite(self.descriptor, data, self.size):
            data, self.size = data[written:], self.size + written
        return offset

    def mark_complete(self) -> None:
        os.utime(self.descriptor, (0, 0))  # Any later write then moves the mtime, however coarse the clock.
        self._state_when_complete = self._size_and_mtime()

    @property
    def is_intact(self) -> bool:
        return self._state_when_complete == self._size_and_mtime()

    def _size_and_mtime(self) -> object:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


_lock = threading.RLock()
_cached: list[Segment] = []  # The most recently used comes last.
_expiry: threading.Timer | None = None


def by_piece() -> dict[str, Segment]:
    """Return the segment of each cached piece, by the piece's name. Damaged segments are evicted first."""
    with _lock:
        _cached[:] = [each for each in _cached if each.is_intact]
        return {name: each for each in _cached for name in each.offsets}


def keep(used: list[Segment], limit: int, seconds: float) -> None:
    """Cache these segments as the newest, and evict the oldest over `limit`. All expire after `seconds` unused."""
    global _expiry
    with _lock:
        _cached[:] = [*(each for each in _cached if each not in used), *(each for each in used if each.size <= limit)]
        del _cached[:-_MOST_SEGMENTS]
        excess = max(sum(each.size for each in _cached) - limit, disk.shortfall(tempfile.gettempdir()))
        while _cached and excess > 0:
            excess -= _cached.pop(0).size
        if _expiry is not None:
            _expiry.cancel()
        _expiry = threading.Timer(seconds, drop_all)
        _expiry.name, _expiry.daemon = "cache expiry", True
        _expiry.start()


def drop_all() -> bool:
    """Empty the cache, and return whether it held anything."""
    with _lock:
        had_any = bool(_cached)
        _cached.clear()
        if _expiry is not None:
            _expiry.cancel()
    return had_any


disk.reclaimers.append(drop_all)
os.register_at_fork(after_in_child=_cached.clear)
