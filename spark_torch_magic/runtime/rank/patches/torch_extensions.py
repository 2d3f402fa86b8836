"""torch compiles an extension under a lock file. A killed rank would leave it, and every later build would hang."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from ...system import imports

_PREFIX = "build-lock-"


def track(folder: str) -> None:
    """While this rank holds a lock, the job's folder has a link to it."""
    imports.when_imported("torch.utils.file_baton", functools.partial(_patch, folder=folder))


def _patch(module: ModuleType, folder: str) -> None:
    real_acquire, real_release = module.FileBaton.try_acquire, module.FileBaton.release

    def link_of(baton: Any) -> Path:
        return Path(folder, _PREFIX + hashlib.sha256(os.fsencode(baton.lock_file_path)).hexdigest())

    def try_acquire(baton: Any) -> Any:
        if acquired := real_acquire(baton):
            with contextlib.suppress(OSError):
                link_of(baton).symlink_to(os.path.abspath(baton.lock_file_path))
        return acquired

    def release(baton: Any) -> None:
        link_of(baton).unlink(missing_ok=True)  # First, since the lock may be somebody else's a moment later.
        real_release(baton)

    module.FileBaton.try_acquire, module.FileBaton.release = try_acquire, release


def release_abandoned(folder: str) -> None:
    """Call when no rank is left."""
    for link in Path(folder).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            lock = link.readlink()
            link.unlink()
            lock.unlink()
