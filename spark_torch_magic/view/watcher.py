"""The thread that ticks a view. Interrupts reach only the main thread, so none can tear a drawing."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import traceback
from collections.abc import Callable

from .protocols import View, Watched

JOIN_SLICE = 0.05


class Watcher:
    """Runs a view on a thread of its own. `start` and `join` can be interrupted anywhere and called again."""

    def __init__(self, job: Watched, view: View, *, in_this_cell: bool) -> None:
        self.job = job
        self.view = view
        self.finished = False
        # ipykernel keeps the cell that output belongs to in a context variable.
        self._context = contextvars.copy_context() if in_this_cell else contextvars.Context()
        self._thread: threading.Thread | None = None
        self._started = False
        # Bare locks, since an interrupt inside Event.wait can leave the event's own lock held.
        self._claim = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        if not self._started:
            name = f"torch-distribute-view-{self.job._state.id}"
            threading.Thread(target=self._run, name=name, daemon=True).start()
            self._started = True

    def join(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        while not self.finished:
            if not self._running.acquire(timeout=JOIN_SLICE):
                meanwhile()
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return  # An interrupted `start` had already made a thread.
        self._thread = threading.current_thread()
        try:
            self._context.run(self._follow)
        finally:
            self.finished = True
            self._running.release()

    def _follow(self) -> None:
        state = self.job._state
        working = True
        while not state.done:
            self.job.wait(self.view.pause)
            if working and not state.done:
                working = _survives(self.view.tick)
        _survives(self.view.finish)


def _survives(step: Callable[[], None]) -> bool:
    """A broken view must not cost the user the training."""
    try:
        step()
    except BrokenPipeError:
        return False
    except Exception:
        with contextlib.suppress(OSError, ValueError):
            message = f"The view of this job failed; the job is not affected.\n{traceback.format_exc()}"
            print(message, file=sys.stderr)
        return False
    return True
