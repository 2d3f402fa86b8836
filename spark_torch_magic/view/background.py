"""Keeps the views of background jobs, and sees that they finish before the cell, or the program, ends."""

from __future__ import annotations

import atexit
import contextlib
from typing import Any

from ..cell.notebook import current_shell
from ..job.poller import Poller
from ..job.runner.control import JobControl
from .watcher import Watcher

_MOST_WAITING_DRAWN = 20  # Later ones are drawn from their launch on. A thousand panels would stall the browser.
_poller = Poller("waiting jobs' views")
_waiting: dict[int, Watcher] = {}  # By job id. These share the poller's thread.
_watchers: list[Watcher] = []
_shell: Any = None


def start(watcher: Watcher) -> None:
    global _shell
    if _shell is None and (shell := current_shell()) is not None:
        shell.events.register("post_execute", finish_ended)
        _shell = shell
    atexit.unregister(finish_ended)
    atexit.register(finish_ended)
    finish_ended()
    launched, number = watcher.job.launched, watcher.job.record.id
    _waiting[number] = watcher
    has_waited = not launched.done()
    if has_waited and len(_waiting) <= _MOST_WAITING_DRAWN:
        _poller.add(watcher.tick_while_waiting)
    launched.add_done_callback(lambda _: _on_launch(number, has_waited))  # By id, since a cycle would keep results.


def _on_launch(number: int, has_waited: bool) -> None:
    _watchers.append(watcher := _waiting[number])
    del _waiting[number]
    if not (has_waited and watcher.job.record.done):
        watcher.start()
    if has_waited:
        _poller.add(watcher.tick_while_waiting, now=True)  # That finishes the view, or takes it off the poller.


def watcher_of(job: JobControl) -> Watcher | None:
    return _waiting.get(job.record.id) or next((watcher for watcher in _watchers.copy() if watcher.job is job), None)


def finish_ended() -> None:
    """Wait for the views of jobs that have ended, and forget them."""
    for watcher in [watcher for watcher in _watchers if watcher.job.record.done]:
        watcher.join()
        with contextlib.suppress(ValueError):  # Another thread may have got here first.
            _watchers.remove(watcher)
            watcher.view.repeat()


def uninstall() -> None:
    global _shell
    finish_ended()
    if _shell is not None:
        with contextlib.suppress(ValueError):
            _shell.events.unregister("post_execute", finish_ended)
        _shell = None
