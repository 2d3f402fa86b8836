"""An executor's pieces of earlier jobs' files, for each SparkSession. Its warm process removes the folder as it leaves.

A task has hard links to the pieces that it uses, so dropping one from here never harms a job.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from ..system import disk, log

_SEALED = 0  # A piece's time of modification. Any write moves it, and linking moves only the time of change.


def gather(sizes: Mapping[str, int], source: str, target: str, *, may_copy: bool = False) -> dict[str, int]:
    """Bring the whole pieces that `source` has into `target`, and return the sizes of the others."""
    lacking = {}
    for name, size in sizes.items():
        old, new = os.path.join(source, name), os.path.join(target, name)
        try:
            status = os.stat(old)
            if (status.st_size, status.st_mtime_ns) != (size, _SEALED):
                os.unlink(old)
            _link(old, new, may_copy)
        except OSError:
            lacking[name] = size
    return lacking


def _link(old: str, new: str, may_copy: bool) -> None:
    try:
        os.link(old, new)
    except OSError as error:
        if not (may_copy and error.errno == errno.EXDEV):
            raise
        shutil.copy2(old, new)


def seal(sizes: Mapping[str, int], folder: str) -> None:
    for name in sizes:
        os.utime(os.path.join(folder, name), ns=(_SEALED, _SEALED))


def keep(sizes: Mapping[str, int], source: str, cache: str, limit: int) -> None:
    """Add pieces to one session's cache, then drop the least recently used of all that do not fit."""
    with log.ignoring(OSError, doing="adding to the cache"):
        os.makedirs(root := os.path.dirname(cache), 0o700, exist_ok=True)
        os.makedirs(cache, 0o700, exist_ok=True)
        gather(sizes, source, cache)
        held = []
        for path in Path(root).glob("*/*"):
            with contextlib.suppress(FileNotFoundError):  # Another task has dropped it.
                status = path.stat()
                held.append((status.st_ctime_ns, status.st_size, path))
        excess = max(sum(size for _, size, _ in held) - limit, disk.shortfall(root))
        for _, size, path in sorted(held):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size


def drop_all(root: str) -> bool:
    had_any = os.path.exists(root)
    shutil.rmtree(root, ignore_errors=True)
    return had_any
