"""Sees that a background job's last output is not lost when the cell, or the program, ends first."""

from __future__ import annotations

import atexit
import contextlib
from typing import Any

from ..cell.notebook import current_shell
from .watcher import Watcher

_watchers: list[Watcher] = []
_shell: Any = None


def start(watcher: Watcher) -> None:
    global _shell
    if _shell is None and (shell := current_shell()) is not None:
        shell.events.register("post_execute", settle)
        _shell = shell
    atexit.unregister(settle)
    atexit.register(settle)
    settle()
    watcher.start()
    _watchers.append(watcher)


def watcher_of(job: object) -> Watcher | None:
    return next((watcher for watcher in _watchers.copy() if watcher.job is job), None)


def settle() -> None:
    """Wait for the views of jobs that have ended, and forget them."""
    for watcher in [watcher for watcher in _watchers if watcher.job._state.done]:
        watcher.join()
        with contextlib.suppress(ValueError):  # Another thread may have got here first.
            _watchers.remove(watcher)
            watcher.view.repeat()


def uninstall() -> None:
    global _shell
    settle()
    if _shell is not None:
        with contextlib.suppress(ValueError):
            _shell.events.unregister("post_execute", settle)
        _shell = None
