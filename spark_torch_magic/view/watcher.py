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
    """Runs a view on a thread of its own."""

    def __init__(self, job: Watched, view: View, *, in_this_cell: bool) -> None:
        self.job = job
        self.view = view
        self.finished = False
        # ipykernel keeps the cell that output belongs to in a context variable.
        self._context = contextvars.copy_context() if in_this_cell else contextvars.Context()
        self._thread = threading.Thread(target=self._run, name=f"torch-distribute-view-{job._state.id}", daemon=True)
        # A bare lock, since an interrupt inside Event.wait can leave the event's own lock held.
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        self._thread.start()

    def wait_a_moment(self) -> None:
        """Return when the view has finished, or soon anyway. It can be interrupted anywhere."""
        self._running.acquire(timeout=JOIN_SLICE)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            self._context.run(self._follow)
        finally:
            self.finished = True
            self._running.release()

    def _follow(self) -> None:
        state = self.job._state
        working = True
        while not state.done:
            self.job._wait(self.view.pause)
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
