"""The pieces that earlier jobs wrote, in files with no name: only this kernel has them, and they go when it does.

A segment is never written again once a job has it, so ranks can map it. Dropping one only closes our descriptor.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref

from ...runtime.system import disk
from ...runtime.system.pieced_files import PAGE_BYTES

_MOST_SEGMENTS = 32  # Each is a descriptor that a job may have to pass on.


class Segment:
    """The new pieces of one file. It is closed when nothing refers to it."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.size = 0
        self.offsets: dict[str, int] = {}
        self._stamp: object = None

    def append(self, data: memoryview) -> int:
        offset = self.size + -self.size % PAGE_BYTES
        self.size = offset
        while written := len(data) and os.pwrite(self.descriptor, data, self.size):
            data, self.size = data[written:], self.size + written
        return offset

    def seal(self) -> None:
        os.utime(self.descriptor, (0, 0))  # So that any write shows, however coarse the clock.
        self._stamp = self._stamp_now()

    @property
    def is_whole(self) -> bool:
        return self._stamp == self._stamp_now()

    def _stamp_now(self) -> object:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


_lock = threading.RLock()
_cached: list[Segment] = []  # The last used comes last.
_expiry: threading.Timer | None = None


def usable() -> dict[str, Segment]:
    """Each cached piece's segment."""
    with _lock:
        _cached[:] = [each for each in _cached if each.is_whole]
        return {name: each for each in _cached for name in each.offsets}


def keep(used: list[Segment], limit: int, seconds: float) -> None:
    """Make these the newest, and drop the oldest that do not fit. All go if none is used for this long."""
    global _expiry
    with _lock:
        _cached[:] = [*(each for each in _cached if each not in used), *(each for each in used if each.size <= limit)]
        while len(_cached) > _MOST_SEGMENTS:
            _cached.remove(min(_cached, key=lambda each: each.size))
        excess = max(sum(each.size for each in _cached) - limit, disk.shortfall(tempfile.gettempdir()))
        while _cached and excess > 0:
            excess -= _cached.pop(0).size
        if _expiry is not None:
            _expiry.cancel()
        _expiry = threading.Timer(seconds, drop_all)
        _expiry.name, _expiry.daemon = "cache expiry", True
        _expiry.start()


def drop_all() -> bool:
    """Returns whether there was anything."""
    with _lock:
        had_any = bool(_cached)
        _cached.clear()
        if _expiry is not None:
            _expiry.cancel()
    return had_any


disk.reclaimers.append(drop_all)
os.register_at_fork(after_in_child=_cached.clear)
