"""Redraws a view until its job ends. It does so off the main thread, so that no interrupt can cut a drawing short."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Protocol

from ..job.poller import NextCall
from ..job.runner.control import JobControl

JOIN_SLICE = 0.05


class View(Protocol):
    """A way to show a job. One thread at a time ticks or finishes it."""

    @property
    def pause(self) -> float:
        """Seconds until the next tick."""

    def tick(self) -> None: ...

    def show_here(self) -> None:
        """Show the job in the running cell too. Any thread may call this."""

    def finish(self) -> None:
        """Draw the job's final state, which stays in the output. The job is done."""

    def repeat(self) -> None:
        """Send the final drawing again, if the front end may have dropped it."""


class Watcher:
    """Runs a view on a thread of its own, from `start` on. With `in_this_cell`, output goes to the running cell."""

    def __init__(self, job: JobControl, view: View, *, in_this_cell: bool) -> None:
        self.job = job
        self.view = view
        self.finished = False
        # ipykernel keeps the cell that output belongs to in a context variable.
        self._context = contextvars.copy_context() if in_this_cell else contextvars.Context()
        self._has_thread = self._is_broken = False
        self._drawing = threading.Lock()
        # A bare lock, since an interrupt inside Event.wait can leave the event's own lock held.
        self._running = threading.Lock()
        self._running.acquire()

    def start(self) -> None:
        self._has_thread = True
        threading.Thread(target=self._run, name=f"torch-distribute-view-{self.job.record.id}", daemon=True).start()

    def tick_while_waiting(self) -> NextCall:
        """Redraw a job that waits to launch, and so has no view thread. Returns when the `Poller` should call again."""
        with self._drawing:
            if self._has_thread or self.finished:
                return None
            if self.job.record.done:
                self._finish()
                return None
            self._tick()
        return "rarely"

    def wait_a_moment(self) -> None:
        """Return when the view has finished, or soon anyway. It can be interrupted anywhere."""
        if not self.finished:
            self._running.acquire(timeout=JOIN_SLICE)

    def join(self) -> None:
        while not self.finished:
            self.wait_a_moment()

    def _run(self) -> None:
        with self._drawing:  # Only to wait for the poller's last call. Holding it would stall the poller.
            if self.finished:
                return
        while not (self.job.wait(self.view.pause) or self.job.record.done):
            if not self.job.is_left_running:  # The kernel is closing its sockets, and the last snapshot should stay.
                self._tick()
        self._finish()

    def _tick(self) -> None:
        self._is_broken = self._is_broken or not self._context.run(_try_drawing, self.view.tick)

    def _finish(self) -> None:
        try:
            self._context.run(_try_drawing, self.view.finish)
        finally:
            self.finished = True
            self._running.release()


def _try_drawing(step: Callable[[], None]) -> bool:
    """Run a step of a view, and return whether it worked. An error is printed, not raised, so training goes on."""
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
