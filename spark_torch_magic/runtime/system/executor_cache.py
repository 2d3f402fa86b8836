"""Keeps what an executor caches, which is pieces of input files and `--pip` packages, under one limit."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from . import disk, package_folders

PIECES_PREFIX = "stm-cache-"  # Of the folder in which a warm process has pieces, by session.


def scratch_folder() -> str:
    """The folder that Spark was given for scratch data. Spark removes it with the executor."""
    first = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    return os.path.abspath(first if os.path.isdir(first) else tempfile.gettempdir())


def trim(scratch: str, limit: int) -> None:
    """Evict the least recently used pieces and sets of packages, of any session, until the rest fit."""
    held = list(package_folders.held_in(scratch))
    for path in Path(scratch).glob(f"{PIECES_PREFIX}*/*/*"):
        with contextlib.suppress(FileNotFoundError):  # Another task has dropped it.
            status = path.stat()
            held.append((status.st_ctime_ns, status.st_size, path))
    excess = max(sum(size for _, size, _ in held) - limit, disk.shortfall(scratch))
    for _, size, path in sorted(held):
        if excess <= 0:
            return
        if path.is_dir():
            excess -= size * package_folders.evict(path)
        else:
            path.unlink(missing_ok=True)
            excess -= size
