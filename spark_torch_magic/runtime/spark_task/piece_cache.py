"""An executor's cache of the pieces of earlier jobs' input files, with a folder for each SparkSession.

A Spark task has hard links to the pieces that it uses, so evicting one never harms a job. The executor's warm process
removes the cache when it exits.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Mapping

from ..system import executor_cache, log

_COMPLETE_MTIME = 0  # Marks a piece as complete and unchanged. Any write moves its mtime, and linking does not.


def link_pieces(sizes: Mapping[str, int], source: str, target: str, *, may_copy: bool = False) -> dict[str, int]:
    """Hard-link pieces from the folder `source` into `target`, and return the sizes of those that are missing there."""
    missing = {}
    for name, size in sizes.items():
        old, new = os.path.join(source, name), os.path.join(target, name)
        try:
            status = os.stat(old)
            if (status.st_size, status.st_mtime_ns) != (size, _COMPLETE_MTIME):
                os.unlink(old)  # It is damaged, so it counts as missing.
            _link(old, new, may_copy)
        except OSError:
            missing[name] = size
    return missing


def _link(old: str, new: str, may_copy: bool) -> None:
    try:
        os.link(old, new)
    except FileExistsError:  # Two of a task's files have this piece.
        pass
    except OSError as error:
        if not (may_copy and error.errno == errno.EXDEV):
            raise
        shutil.copy2(old, new)


def mark_complete(sizes: Mapping[str, int], folder: str) -> None:
    """Mark those of these pieces that have arrived whole."""
    for name, size in sizes.items():
        with contextlib.suppress(FileNotFoundError):
            if os.stat(path := os.path.join(folder, name)).st_size == size:
                os.utime(path, ns=(_COMPLETE_MTIME, _COMPLETE_MTIME))


def store(sizes: Mapping[str, int], source: str, cache: str, limit: int) -> None:
    """Add pieces to one session's cache, and then trim the executor's cache."""
    with log.ignoring(OSError, doing="adding to the cache"):
        os.makedirs(root := os.path.dirname(cache), 0o700, exist_ok=True)
        os.makedirs(cache, 0o700, exist_ok=True)
        link_pieces(sizes, source, cache)
        executor_cache.trim(os.path.dirname(root), limit)


def drop_all(root: str) -> bool:
    """Remove the whole cache, and return whether there was one."""
    had_any = os.path.exists(root)
    shutil.rmtree(root, ignore_errors=True)
    return had_any
